"""The tree of a model's layers, with their parameters and buffers."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache

from torch import Tensor, nn, strided
from torch.nn.parameter import is_lazy

from floplens.records import Layer, Parameter
from floplens.worker.tracing.descriptions import describe, type_name
from floplens.worker.tracing.hooks import MADE_AT
from floplens.worker.tracing.ledger import ORDINARY, dense_parts
from floplens.worker.tracing.recording import Recording


def _tensors(table: Mapping[str, Tensor | None]) -> list[Tensor]:
    """The tables of a scripted layer have `items` and `len`, but not all of a dict's methods."""
    found = []
    for _, tensor in table.items():
        if tensor is not None and (type(tensor) in ORDINARY or not is_lazy(tensor)):
            found.append(tensor)
    return found


def modules_of(model: nn.Module) -> list[nn.Module]:
    """As `model.modules()`, which is slower for building every path."""
    found: dict[int, nn.Module] = {}
    waiting = [model]
    while waiting:
        module = waiting.pop()
        if (identity := id(module)) not in found:
            found[identity] = module
            if len(children := module._modules):
                waiting += [child for _, child in children.items() if child is not None][::-1]
    return list(found.values())


def parameters_of(module: nn.Module) -> list[Tensor]:
    return _tensors(module._parameters)


def buffers_of(module: nn.Module) -> list[Tensor]:
    return _tensors(module._buffers)


def _nbytes(tensor: Tensor) -> int:
    if type(tensor) in ORDINARY and tensor.layout is strided:
        return tensor.nbytes
    return sum(part.numel() * part.element_size() for part in dense_parts(tensor))


def _walk(recording: Recording, model: nn.Module) -> Iterator[tuple[str, nn.Module, int, int]]:
    """Each layer once, with its path and number. One that ran unregistered also gets its caller."""
    seen: set[nn.Module] = set()
    paths: dict[int, str] = {}
    for path, module in model.named_modules(seen):
        paths[number := recording.layer_number(module)] = path
        yield path, module, number, -1
    if len(paths) == len(recording.modules):
        return
    taken = set(paths.values())
    for call in recording.calls:
        stray = recording.modules[call.layer]
        if stray in seen:
            continue
        caller = recording.calls[max(call.parent, 0)].layer
        prefix, count = f"{paths.get(caller, '')}.<{type_name(stray)}".lstrip("."), 1
        while (name := f"{prefix} {count}>" if count > 1 else f"{prefix}>") in taken:
            count += 1
        taken.add(name)
        for path, module in stray.named_modules(seen, name):
            paths[number := recording.layer_number(module)] = path
            yield path, module, number, caller if module is stray else -1


def take(
    recording: Recording, model: nn.Module, numbers: dict[int, int], is_listed: Callable[[type], bool]
) -> tuple[list[Layer], list[Parameter]]:
    """The layers, indexed as the recording's calls have them. `numbers` indexes parameters by their id."""
    walked = list(_walk(recording, model))
    parameters: dict[int, Parameter] = {}
    layers: dict[int, Layer] = {}
    counted_buffers: set[int] = set()
    file_number, number_of = recording.lines.file_number, recording.layer_number

    @cache
    def of_class(cls: type) -> tuple[list[str], bool]:
        listed = [base.__qualname__ for base in cls.__mro__ if is_listed(base)]
        return listed, getattr(cls, "ignore_model_profiling", False)

    @cache
    def users_lines(made_at: tuple[tuple[str, int], ...]) -> list[tuple[int, int]]:
        return [(file_number(file), line) for file, line in dict.fromkeys(made_at) if file_number(file) >= 0]

    for path, module, number, caller in walked:
        own, buffer_elements, buffer_bytes = [], 0, 0
        for tensor in parameters_of(module):
            own.append(numbers.setdefault(id(tensor), len(numbers)))
            parameters[own[-1]] = Parameter(tensor.numel(), _nbytes(tensor), tensor.requires_grad)
        for tensor in buffers_of(module):
            if id(tensor) not in counted_buffers:
                counted_buffers.add(id(tensor))
                buffer_elements += tensor.numel()
                buffer_bytes += _nbytes(tensor)
        children = []
        if len(module._modules):
            children = [*{number_of(child): 0 for _, child in module._modules.items() if child is not None}]
        attributes, name = vars(module), type_name(module)
        classes, is_hidden = of_class(type(module))  # type: ignore[arg-type]
        layers[number] = Layer(
            path,
            name,
            describe(module, name),
            children,
            own,
            buffer_elements,
            buffer_bytes,
            users_lines(attributes.get(MADE_AT, ())),
            classes,
            bool(attributes.get("ignore_model_profiling", is_hidden)),
        )
        if caller >= 0:
            layers[caller] = layers[caller]._replace(children=[*layers[caller].children, number])
    gone = Parameter(0, 0, False)
    return [layers[n] for n in range(len(layers))], [parameters.get(n, gone) for n in range(len(numbers))]
