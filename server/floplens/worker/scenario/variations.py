"""Changes a model or its input for a question of the form "what if"."""

from collections import Counter
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from floplens.config.options import AXES
from floplens.worker.scenario.subject import Subject
from floplens.worker.tracing.nesting import tensors_within


def _axes(subject: Subject, main: Tensor, what: str) -> list[int]:
    """The axes of the first input that are its batch, its length or its resolution."""
    ordered = (m for m in subject.model.modules() if isinstance(m, (nn.RNNBase, nn.MultiheadAttention)))
    time_first = (
        2 <= main.dim() <= 3
        and main.shape[1] == 1 < main.shape[0]
        and any(not m.batch_first for m in ordered)
    )
    if what == "batch" and main.dim() >= 1:
        return [int(time_first)]
    if what == "resolution" and main.dim() >= 4:
        return [main.dim() - 2, main.dim() - 1]
    if what == "length" and (main.dim() == 3 or (main.dim() == 2 and not main.is_floating_point())):
        first = next(
            (m for m in subject.model.modules() if isinstance(m, (nn.Conv1d, nn.Linear, nn.Embedding))), None
        )
        return [2 if isinstance(first, nn.Conv1d) and main.dim() == 3 else int(not time_first)]
    raise ValueError(f"an input of {main.dim()} axes has no {what}")


def _size_of(subject: Subject, what: str) -> int:
    inputs = tensors_within((subject.args, subject.kwargs))
    if not inputs:
        raise ValueError(f"the model has no input tensor, and so no {what}")
    return int(inputs[0].shape[_axes(subject, inputs[0], what)[-1]])


def _resize(subject: Subject, what: str, size: int) -> None:
    """Inputs that share the first one's size follow it. Known values repeat, so that ids stay valid."""
    old = _size_of(subject, what)
    main = tensors_within((subject.args, subject.kwargs))[0]
    axes = _axes(subject, main, what)

    def resized(tensor: Tensor) -> Tensor:
        if what == "resolution":
            own = [tensor.dim() - 2, tensor.dim() - 1] if tensor.dim() >= 3 else []
        elif what == "length" and not tensor.is_floating_point():
            own = [axis for axis, side in enumerate(tensor.shape) if side == old and (axis or old > 1)]
        else:
            own = [axis for axis in axes if axis < tensor.dim() and tensor.shape[axis] == old]
        for axis in own:
            side = tensor.shape[axis]
            tensor = tensor.index_select(axis, torch.arange(max(side * size // old, 1)) % side)
        return tensor

    subject.map_inputs(resized)


def _checkpoint_blocks(model: nn.Module) -> None:
    """The repeated block is the class whose runs of siblings hold the most parameters."""
    sizes: Counter[type] = Counter()
    blocks: dict[type, list[nn.Module]] = {}
    for container in model.modules():
        kinds = Counter(map(type, container.children()))
        for child in container.children() if isinstance(container, (nn.ModuleList, nn.Sequential)) else ():
            if kinds[type(child)] > 1 and child._modules and not isinstance(child, nn.ModuleList):
                sizes[type(child)] += sum(parameter.numel() for parameter in child.parameters())
                blocks.setdefault(type(child), []).append(child)
    if not sizes:
        raise ValueError("the model has no repeated block")
    for block in blocks[max(sizes, key=sizes.__getitem__)]:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)


def apply(subject: Subject, what: str, value: int) -> None:
    if what == "checkpoint":
        _checkpoint_blocks(subject.model)
    else:
        _resize(subject, what, value)


def sizes(subject: Subject) -> dict[str, int]:
    """The input's batch, length and resolution, as far as it has them."""
    found = {}
    for what in AXES:
        with suppress(ValueError):
            found[what] = _size_of(subject, what)
    return found
