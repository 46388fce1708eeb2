"""Writes extension/src/protocol.ts from the records in floplens/protocol/editor.py."""

import ast
import json
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SOURCE = ROOT / "server" / "floplens" / "protocol" / "editor.py"
TARGET = ROOT / "extension" / "src" / "protocol.ts"
_NAMES = {"int": "number", "float": "number", "str": "string", "bool": "boolean"}


def _type(node: ast.expr) -> str:
    match node:
        case ast.Name(name):
            return _NAMES.get(name, name)
        case ast.Constant(value):
            return json.dumps(value)
        case ast.BinOp(left, ast.BitOr(), right):
            return f"{_type(left)} | {_type(right)}"
        case ast.Subscript(ast.Name("Literal"), ast.Tuple(values)):
            return " | ".join(map(_type, values))
        case ast.Subscript(ast.Name("list"), item):
            return f"{_type(item)}[]"
        case ast.Tuple(items):
            return f"[{', '.join(map(_type, items))}]"
    raise ValueError(f"line {node.lineno}: {ast.unparse(node)} has no form in TypeScript")


def _fields(record: ast.ClassDef) -> Iterator[str]:
    for statement, following in pairwise([*record.body, None]):
        if isinstance(statement, ast.AnnAssign):
            if isinstance(following, ast.Expr):
                yield f"  /** {ast.literal_eval(following.value)} */"
            match statement.annotation:
                case ast.Subscript(ast.Name("NotRequired"), inner):
                    yield f"  {ast.unparse(statement.target)}?: {_type(inner)};"
                case annotation:
                    yield f"  {ast.unparse(statement.target)}: {_type(annotation)};"


def _declarations(module: ast.Module) -> Iterator[list[str]]:
    yield [
        "// scripts/write_protocol.py writes this file from floplens/protocol/editor.py. Lines count from 0."
    ]
    for statement in module.body:
        match statement:
            case ast.Assign([ast.Name(name)], value):
                yield [f"export type {name} = {_type(value)};"]
            case ast.ClassDef(name, [ast.Name(base)]):
                comment = [f"/** {text} */" for text in [ast.get_docstring(statement)] if text]
                extends = f" extends {base}" * (base != "TypedDict")
                yield [*comment, f"export interface {name}{extends} {{", *_fields(statement), "}"]
            case ast.AnnAssign(ast.Name(name), _, ast.Dict(keys, values)):
                entries = [f"  {_type(k)}: {_type(v)};" for k, v in zip(keys, values, strict=True) if k]
                yield [f"export interface {name.capitalize()} {{", *entries, "}"]


def typescript() -> str:
    module = ast.parse(SOURCE.read_text(encoding="utf-8"))
    return "\n\n".join(map("\n".join, _declarations(module))) + "\n"


if __name__ == "__main__":
    TARGET.write_text(typescript(), encoding="utf-8", newline="\n")
