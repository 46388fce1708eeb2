"""Which layers are closed: a call depends on its input and the layer alone, and changes no Python object.

Some of torch's are known to be. Any other is if its `forward` has only arithmetic, the attributes of `self`
and the functions listed here, as a norm or an activation has. Whatever is not listed rules a layer out.
"""

import dis
import functools
import hashlib
import marshal
import math
from itertools import pairwise
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from floplens.worker.tracing import purity

_TORCHS = frozenset(
    getattr(nn, name)
    for name in """Linear Conv1d Conv2d Conv3d BatchNorm1d BatchNorm2d BatchNorm3d LayerNorm GroupNorm RMSNorm
    ReLU ReLU6 LeakyReLU GELU SiLU Hardswish Sigmoid Tanh Dropout""".split()
)
_MODULES = (torch, nn, functional, math)
_VALUES = frozenset("nn functional pi shape dtype ndim float32 float16 bfloat16".split())
_FUNCTIONS = frozenset(
    """to float type_as contiguous size dim view reshape permute transpose unsqueeze expand chunk add sub mul
    div pow square sqrt rsqrt exp abs clamp tanh sigmoid erf relu gelu silu softplus mean sum var linear
    layer_norm rms_norm group_norm""".split()
)
_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
# Under the names of several versions of Python. None makes a loop, or stores anything but a local.
_INSTRUCTIONS = frozenset(
    """RESUME NOP NOT_TAKEN PUSH_NULL PRECALL KW_NAMES CALL CALL_KW CALL_FUNCTION CALL_FUNCTION_KW CALL_METHOD
    LOAD_CONST LOAD_SMALL_INT RETURN_VALUE BUILD_TUPLE BUILD_SLICE UNPACK_SEQUENCE COMPARE_OP IS_OP TO_BOOL
    JUMP_FORWARD""".split()
)
_FAMILIES = ("LOAD_FAST", "STORE_FAST", "BINARY_", "UNARY_", "POP_JUMP_")


class Closed(NamedTuple):
    name: str
    """The same in every process, for as long as the code is."""
    path: str
    """The file of `forward`, unless that is torch's."""
    attributes: tuple[str, ...]
    owners: list[object]
    names: list[str]
    members: list[object]
    """What each owner had under its name when the code was read."""
    scope: dict[str, Any]
    modules: dict[str, Any]
    """The part of `scope`, the globals of `forward`, that it reads."""

    def holds(self) -> bool:
        """Whether nothing that it calls has been replaced since."""
        members = [*map(getattr, self.owners, self.names)]
        return members == self.members and (not self.modules or self.modules.items() <= self.scope.items())


def _closed(name: str, path: str, attributes: list[str], read: list[tuple[Any, str]], *scope: Any) -> Closed:
    owners, names = map(list, zip(*read, strict=True))
    return Closed(name, path, tuple(attributes), owners, names, [*map(getattr, owners, names)], *scope)


def _of_torchs(cls: type) -> Closed | None:
    names, read = ["forward"], list[tuple[Any, str]]()
    for name in names:
        member = getattr(cls, name, None)
        if isinstance(member, FunctionType) and purity.is_in_torch(method := purity.unwatched(member)):
            read.append((cls, name))
            names += [other for other in dict.fromkeys(method.__code__.co_names) if other not in names]
        elif member is not None:
            return None  # such as a property in the place of the weight
        elif callable(function := vars(functional).get(name)) and not name.startswith("_"):
            if not purity.name_if_pure(function):
                return None
            read.append((functional, name))
    return _closed(cls.__name__, "", names, read, {}, {})


def _is_plain_load(step: dis.Instruction | None) -> bool:
    return step is not None and step.opname in _LOADS and not step.is_jump_target


@functools.lru_cache(256)
def _names_in(code: CodeType) -> tuple[list[str], list[str], list[str]] | None:
    """The attributes of `self`, the globals and the functions that it reads, if that is all that it does."""
    if code.co_argcount != 2 or code.co_kwonlyargcount:
        return None
    this, attributes, modules, functions = code.co_varnames[0], [], [], []
    is_on_self = False
    for step, following in pairwise([*dis.get_instructions(code), None]):
        assert step is not None
        kind, name = step.opname, step.argval
        if kind in _LOADS and is_on_self:
            attributes.append(name)
        elif kind in _LOADS and name in _FUNCTIONS:
            functions.append(name)
        elif kind == "LOAD_GLOBAL":
            modules.append(name)
        elif not (name in _VALUES if kind in _LOADS else kind in _INSTRUCTIONS or kind.startswith(_FAMILIES)):
            return None
        if (kind == "BINARY_OP" and step.argrepr.endswith("=")) or ("JUMP" in kind and name <= step.offset):
            return None
        local = (name if isinstance(name, tuple) else (name,)) if "_FAST" in kind else ()
        is_on_self = this in local
        if is_on_self and (this in local[:-1] or not _is_plain_load(following)):
            return None
    return attributes, modules, functions


def of(cls: type) -> Closed | None:
    """For a class whose instance has no layers inside it."""
    bases = (base for base in cls.__mro__ if base not in (nn.Module, object))
    if any("__getattr__" in vars(base) or "__getattribute__" in vars(base) for base in bases):
        return None
    if cls in _TORCHS:
        return _of_torchs(cls)
    forward = purity.unwatched(getattr(cls, "forward", None))
    if not isinstance(forward, FunctionType) or (names := _names_in(forward.__code__)) is None:
        return None
    attributes, scope, code = names[0], forward.__globals__, forward.__code__
    modules: dict[str, Any] = {name: scope.get(name) for name in names[1]}
    read = [(owner, name) for name in dict.fromkeys(names[2]) for owner in (torch, functional, Tensor)]
    read = [(owner, name) for owner, name in read if callable(getattr(owner, name, None))]
    if (
        any(hasattr(cls, name) for name in attributes)
        or not all(any(module is known for known in _MODULES) for module in modules.values())
        or not all(purity.name_if_pure(getattr(owner, name)) for owner, name in read)
        or code.co_filename != scope.get("__file__")
    ):
        return None
    spelled = marshal.dumps((code, [each.__name__ for each in (*modules.values(), *cls.__mro__)]), 2)
    name = hashlib.sha256(spelled).hexdigest()
    return _closed(
        name, code.co_filename, ["forward", *attributes], [(cls, "forward"), *read], scope, modules
    )
