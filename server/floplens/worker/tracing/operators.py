"""What tracing needs to know of an operator, read once from its schema."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map

from floplens.protocol.trace import Kernel, Work
from floplens.worker import formulas
from floplens.worker.formulas.operands import Operands, tensors_in
from floplens.worker.tracing import private

# They return a view or change only the metadata, though their schemas do not say so.
_VIEWS = frozenset(
    """_unsafe_view unsafe_split unsafe_split_with_sizes lift set shallow_copy_data _coalesced
    _nested_view_from_jagged""".split()
)
_SHAPE_ONLY = frozenset(
    """empty_like zeros_like ones_like full_like rand_like randn_like randint_like new_empty new_empty_strided
    new_zeros new_ones new_full _new_zeros_with_same_feature_meta""".split()
)
_OVERWRITING = frozenset(("fill", "zero", "copy"))
_RANDOM_INTEGERS = frozenset(("randint", "randint_like", "randperm", "random"))
_TAKING_DEVICE = _SHAPE_ONLY | {"_to_copy"}
_INDEXING = frozenset(("index", "index_put", "_index_put_impl", "_pack_padded_sequence"))

RealRun = Callable[[torch.Generator, Any, Any], Any]


def _histogram(source: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    return torch.histc(source.double(), *args, **kwargs).to(source.dtype)


ON_THE_CPU: dict[str, Callable[..., Any]] = {"histc": _histogram}
"""By name: what gives the values of an operator whose kernel for the CPU is missing, or takes fewer types."""


def _seeded(function: Any) -> RealRun:
    """Draws from the simulation's generator. The process's own may be in use on another thread."""
    names = [argument.name for argument in function._schema.arguments if argument.name != "generator"]
    for name in function.overloadpacket.overloads():
        overload = getattr(function.overloadpacket, name)
        own = [argument.name for argument in overload._schema.arguments]
        types = [str(each.type) for each in overload._schema.arguments if each.name != "generator"]
        same = types == [str(each.type) for each in function._schema.arguments if each.name != "generator"]
        if same and "generator" in own and [each for each in own if each != "generator"] == names:
            at = own.index("generator")
            return lambda generator, args, kwargs: overload(*args[:at], **{**kwargs, "generator": generator})

    def lent(generator: torch.Generator, args: Any, kwargs: Any) -> Any:
        state = torch.default_generator.get_state()
        torch.default_generator.set_state(generator.get_state())
        try:
            return function(*args, **kwargs)
        finally:
            generator.set_state(torch.default_generator.get_state())
            torch.default_generator.set_state(state)

    return lent


class Operator:
    def __init__(self, function: Any) -> None:
        schema = function._schema
        self.function = function
        self.key = f"{schema.name}.{schema.overload_name}"
        self.name = formulas.table_name(function)
        self.qualified_name: str = schema.name
        self.builtin = schema.name.startswith(("aten::", "floplens::"))
        """Its shapes stay right from one edit to the next."""
        self.arguments = schema.arguments
        self.names = [argument.name for argument in schema.arguments]
        self.mutated = [
            (position, argument.name)
            for position, argument in enumerate(schema.arguments)
            if argument.alias_info is not None and argument.alias_info.is_write
        ]
        aliases = any(result.alias_info is not None for result in schema.returns)
        metadata = torch.Tag.inplace_view in function.tags and not self.name.startswith("resize")
        self.is_view = (aliases and not self.mutated) or metadata or self.name in _VIEWS
        self.returns_tensors = any("Tensor" in str(result.type) for result in schema.returns)
        self.shape_only = self.name in _SHAPE_ONLY
        """It does not read its first operand's values."""
        self.overwrites = self.name in _OVERWRITING and bool(self.mutated)
        self.uninitialised = "empty" in self.name
        self.takes_device = self.name in _TAKING_DEVICE
        self.indexes = self.name in _INDEXING
        """Its integers may be on the host, wherever it runs."""
        real = ON_THE_CPU.get(self.name, function)
        self.random = torch.Tag.nondeterministic_seeded in function.tags and real is function
        self.random_integers = self.name in _RANDOM_INTEGERS
        self.is_repeatable = schema.name.startswith("aten::") and real is function and not self.random
        """Calling it again outside the simulation gives the same values."""
        self.run_for_real: RealRun | None = None
        """None if nothing can compute its values here."""
        if real is not function or private.runs_on_cpu(function):
            self.run_for_real = (
                _seeded(function) if self.random else lambda _, args, kwargs: real(*args, **kwargs)
            )
        self.run: Callable[..., Any]
        """How the simulation runs it."""

    def written(self, args: Any, kwargs: Any) -> list[torch.Tensor]:
        values = [args[at] if at < len(args) else kwargs.get(name) for at, name in self.mutated]
        return list(tensors_in(values))

    def values(self, args: Any, kwargs: Any) -> list[Any]:
        rest = self.arguments[len(args) :]
        return [*args, *(kwargs.get(argument.name, argument.default_value) for argument in rest)]

    def kernel(self, args: Any, kwargs: Any, result: Any, weights: set[int], facts: Any = ()) -> Kernel:
        """`weights` are ids. A nested tensor has no shape, so each part counts as a batch of one."""
        nested = {id(each): each.unbind() for each in tensors_in([args, result]) if each.is_nested}
        if not nested:
            return formulas.kernel(
                self.function, self._operands(args, kwargs, result, weights, facts), args, kwargs
            )
        kernels = []
        for parts in zip(*nested.values(), strict=True):
            own = dict(zip(nested, (part[None] for part in parts), strict=True))
            one = tree_map(lambda each, own=own: own.get(id(each), each), (args, kwargs, result))
            kernels.append(self.kernel(one[0], one[1], one[2], weights))
        return kernels[0]._replace(
            work=Work._make(map(sum, zip(*(each.work for each in kernels), strict=True)))
        )

    def _operands(self, args: Any, kwargs: Any, result: Any, weights: set[int], facts: Any) -> Operands:
        values = self.values(args, kwargs)
        inputs = [
            value for value, argument in zip(values, self.arguments, strict=True) if not argument.is_out
        ]
        outputs = list(tensors_in(result))
        mutated = self.written(args, kwargs)
        written = outputs + [tensor for tensor in mutated if not any(tensor is out for out in outputs)]
        in_place = bool(self.mutated) and self.mutated[0][0] == 0
        return Operands(
            values, self.names, outputs, list(tensors_in(inputs)), written, weights, in_place, dict(facts)
        )
