"""The values worth trying for each argument of `forward`, from its name and what the code does with it."""

import ast
import inspect
import re
from contextlib import suppress
from keyword import iskeyword
from typing import Any

from torch import nn

from floplens.source import vocabulary as words
from floplens.source.shapes import written_shapes
from floplens.worker.guess.facts import Facts
from floplens.worker.guess.guesses import (
    FLOAT,
    FULL,
    INDEX,
    MASK,
    RANGE,
    Argument,
    Guess,
    Option,
    literally,
    one,
)
from floplens.worker.guess.usage import Usage, source_of, usage_of


def _by_name(name: str, facts: Facts, annotation: str, first: bool) -> list[Option]:
    length, table = facts.length, facts.table
    scalar = re.fullmatch(r"(?:<class ')?(int|float|bool|str)(?:'>)?", annotation)
    if words.SIDE.match(name) and not first and (name.isupper() or len(name) > 1 or scalar):
        return [Option("14"), Option("56")]
    if scalar:
        return [
            Option(text)
            for text in {
                "int": ("1", "0", str(length)),
                "float": ("1.0",),
                "bool": ("False", "True"),
                "str": ("''",),
            }[scalar[1]]
        ]
    if words.MASK.search(name) and not first:
        shapes = [(1, length), (1, 1, length), (length, length), (1, 1, length, length), (1, length, length)]
        return [Option("None"), *(one(MASK, *shape) for shape in shapes), one(FLOAT, 1, 1, *facts.sides)]
    if words.TIMESTEP.match(name):
        return [
            one(INDEX, 1, high=min(table, 1000)),
            one(FLOAT, 1),
            one(FLOAT, 1, 1),
            one(FLOAT, 1, facts.width),
        ]
    if words.LENGTHS.search(name):
        return [one(FULL, 1, high=length), Option(str(length))][:: 1 if "max" not in name else -1]
    if words.POSITIONS.search(name) and not first:
        return [one(RANGE, length), one(RANGE, 1, length), Option("0"), Option("None")]
    if words.SIZE.search(name):
        return [Option("(14, 14)"), Option("(56, 56)"), Option("14")]
    if words.STATE.match(name) and not first:
        starting = [
            method for method in ("init_hidden", "initHidden", "init_state") if hasattr(facts.model, method)
        ]
        return [
            *(Option(f"model.{method}({batch})") for method in starting for batch in ("1", "")),
            Option("None"),
        ]
    if words.TOKENS.search(name) and facts.has_table:
        return facts.of_kind("ids", table)
    if name.endswith("_ids") and not first:
        return [one(FLOAT, length, 3)]  # with no table to look them up in, they are coordinates
    if re.search("edge_?(index|idx)", name):
        return [one(INDEX, 2, 4 * length, high=length)]
    if re.match("adj", name):
        return [one(FLOAT, length, length), one(FLOAT, 1, length, length)]
    if words.HEADS.match(name) and not facts.first:
        return [one(FLOAT, 1, 8, length, 64)]
    if re.search("xyz|points?$|^pts|^coords?$", name) and not facts.first:
        return [one(FLOAT, 1, 1024, 3), one(FLOAT, 1, 3, 1024)]
    if re.match("(pred|logit|score)", name) and not facts.first:
        return [one(FLOAT, 1, words.USUAL_COUNT)]
    if words.LABEL.match(name) and not first and (facts.has_table or len(name) > 1):
        return [one(INDEX, 1, high=table), one(INDEX, 1, length, high=table)]
    if re.search("im(g|age)|pixel", name) and "emb" not in name:
        return facts.of_kind("2d", next((size for kind, size in facts.first if kind == "2d"), 3))
    if re.search("emb|cond|context|style|latent|noise|^z$", name):
        named = (size for key, size in facts.named.items() if words.LATENT.search(key) and type(size) is int)
        latent = [one(FLOAT, 1, size) for size in named if words.LATENT.search(name) and size > 1]
        return latent[:1] + facts.of_kind("features", facts.width)
    return [Option(text) for text in words.others_for(name) if text in ("False", "True", "0.5", "'cpu'")]


def _containers(
    usage: Usage, annotation: str, tensors: list[Option], facts: Facts, classifies: bool
) -> list[Option]:
    if usage.keys or (usage.attributes and not hasattr(nn.Parameter, usage.attributes[0][0])):
        keys = list(dict.fromkeys(path[0] for path in usage.keys or usage.attributes))
        fields = [next((o for o in _by_name(key, facts, "", False) if o.tensors), None) for key in keys]
        form = (
            "{{" + ", ".join(f"{key!r}: {{}}" for key in keys) + "}}"
            if usage.keys
            else f"SimpleNamespace({', '.join(f'{key}={{}}' for key in keys)})"
        )
        return [Option(form, tuple((field or plain).tensors[0] for field in fields)) for plain in tensors[:4]]
    if usage.item_names:
        fields = [next(iter(_by_name(item, facts, "", False)), None) for item in usage.item_names]
        fields = [
            Option("{}", (Guess(MASK, (1, facts.length)),)) if f and f.template == "None" else f
            for f in fields
        ]
        wholes = [[field or plain for field in fields] for plain in tensors[:3]]
        if classifies and words.LABEL.match(usage.item_names[-1]) and not facts.has_table:
            wholes[:0] = [[*items[:-1], one(INDEX, 1, high=2)] for items in wholes[:1]]
        return [
            Option(f"({', '.join(o.template for o in items)},)", tuple(t for o in items for t in o.tensors))
            for items in wholes
        ]
    if usage.item_keys:
        entries = {key: [*_by_name(key, facts, "", False), tensors[0]][0] for key in usage.item_keys}
        form = "[{{" + ", ".join(f"{key!r}: {entry.template}" for key, entry in entries.items()) + "}}]"
        batched = tuple(tensor for entry in entries.values() for tensor in entry.tensors)
        return [Option(form, tuple(t._replace(shape=t.shape[1:]) for t in batched)), Option(form, batched)]
    if not usage.items and not re.search(r"list|tuple|sequence", annotation, re.IGNORECASE):
        return []
    options = []
    channels: Any = next(
        (
            v
            for k, v in facts.named.items()
            if type(v) is not int and words.size_for(k.removesuffix("_list")) == 64
        ),
        [],
    )
    if channels and all(type(size) is int for size in channels):  # a feature pyramid
        maps = tuple(
            Guess(FLOAT, (1, size, max(64 >> at, 1), max(64 >> at, 1))) for at, size in enumerate(channels)
        )
        options.append(Option(f"[{', '.join(['{}'] * len(maps))}]", maps))
    for count in (
        [usage.items] if usage.exactly else dict.fromkeys((max(usage.items, 2), max(usage.items, 4)))
    ):
        options += [Option(f"[{', '.join(['{}'] * count)}]", plain.tensors * count) for plain in tensors[:3]]
    return options


def forward_of(model: nn.Module, method: str) -> Any:
    """The function that takes the input, looking through wrappers that only pass it on."""
    while method == "forward" and (inner := model._modules.get("_orig_mod") or model._modules.get("module")):
        model = inner
    function = getattr(model, method)
    return getattr(function, "__func__", function), list(inspect.signature(function).parameters.values())


def _usage(model: nn.Module, function: Any, name: str) -> Usage:
    """A batch is often handed straight to another method, which takes it apart."""
    usage = usage_of(function, name)
    helpers = (inspect.getattr_static(model, path, None) for path in usage.fed_to)
    for helper in filter(inspect.isfunction, () if usage.keys or usage.items else helpers):
        for parameter in list(inspect.signature(helper).parameters)[1:2]:
            if (inner := usage_of(helper, parameter)).keys or inner.item_names:
                return inner
    return usage


def arguments_for(model: nn.Module, method: str, facts: Facts) -> list[Argument]:
    function, parameters = forward_of(model, method)
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    for rest in (p for p in parameters if p.kind is p.VAR_KEYWORD):
        keys = dict.fromkeys(path[0] for path in usage_of(function, rest.name).keys if path[0].isidentifier())
        named += [
            inspect.Parameter(key, rest.KEYWORD_ONLY, default=None) for key in keys if not iskeyword(key)
        ]
    source, written = source_of(function), {}
    if source is not None:
        with suppress(IndexError):
            written = written_shapes(
                source[0], source[2], ast.get_docstring(source[1]) or "" if source[1] else ""
            )
    owner = ast.unparse(source[1]) if source and source[1] and method.endswith("_step") else ""
    classifies = bool(re.search("cross_?entropy|nll", owner, re.IGNORECASE))
    tensors = facts.tensors()
    if not parameters:
        return []
    if not named:
        return [Argument("input", False, tensors)] * max(usage_of(function, parameters[0].name).items, 1)
    feeding = (path for parameter in named for path in usage_of(function, parameter.name).fed_to[:1])
    if any(option.tensors[0].kind == INDEX for path in feeding for option in facts.for_layer(path)):
        # It is plain to see which argument holds the indices, so the others do not.
        tensors = [option for option in tensors if option.tensors[0].kind != INDEX]
    arguments = []
    for position, parameter in enumerate(named):
        name, usage = parameter.name, _usage(model, function, parameter.name)
        annotation = "" if parameter.annotation is parameter.empty else str(parameter.annotation)
        optional = parameter.default is not parameter.empty and (
            position > 0 or parameter.default is not None
        )
        if optional and parameter.default is not None:
            continue
        options = [facts.written(written[name], name)] if name in written else []
        options += facts.poses(usage.axes) + facts.scripts * (position == 0)
        options += [Option("0")] if method != "forward" and words.STEP_NUMBER.match(name) else []
        options += [literally(repr(value)) for value in usage.strings[:3]]
        containers = _containers(usage, annotation, tensors, facts, classifies)
        certain = (
            usage.keys
            or usage.item_keys
            or usage.exactly
            or (
                "Tensor" in annotation
                and "[" in annotation
                and not re.search(r"Optional\[(torch\.)?\w*Tensor", annotation)
            )
        )
        options += containers if certain else []
        by_layer = [option for path in usage.fed_to[:1] for option in facts.for_layer(path)]
        by_layer.sort(key=lambda option: usage.rank not in (None, len(option.tensors[0].shape)))
        by_word = _by_name(name, facts, annotation, position == 0)
        if by_layer and by_layer[0].tensors[0].kind == INDEX:
            table = by_layer[0].tensors[0].high
            by_word = [
                o._replace(tensors=(o.tensors[0]._replace(high=table),)) if o.tensors else o for o in by_word
            ]
        if position == 0 and any(words.GRAPH.search(other.name) for other in named):
            options.append(one(FLOAT, facts.length, facts.width))  # a row for each node
        options += by_word + by_layer + facts.scripts
        ranked = [option for option in tensors if len(option.tensors[0].shape) == usage.rank]
        options += [
            *ranked,
            *tensors[:3],
            *containers,
            *tensors[3:],
            *([Option("None"), Option("1")] if position else []),
        ]
        options = (
            [Option(""), *(option for option in options if option.template != "None")]
            if optional
            else options
        )
        if optional and name == "decoder_input_ids":  # an encoder-decoder needs both sides
            options = [*options[1:2], options[0], *options[2:]]
        by_name = optional or parameter.kind is parameter.KEYWORD_ONLY
        arguments.append(Argument(name, by_name, list(dict.fromkeys(options))))
    return arguments
