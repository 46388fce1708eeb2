"""Process groups and their collectives. torch's fake group serves any number of ranks in this one process."""

import os
from importlib import import_module
from typing import Any

import torch.distributed as distributed
from torch import Tensor
from torch.utils._pytree import tree_map_only

from floplens.protocol.trace import LINK, Geometry, Kernel, Work
from floplens.worker.formulas.operands import tensors_in
from floplens.worker.machine.cuda import running
from floplens.worker.tracing import private
from floplens.worker.tracing.operators import Operator
from floplens.worker.tracing.simulation import Simulation
from floplens.worker.tracing.storages import UNKNOWN

NAMESPACES = ("c10d", "_c10d_functional")
ALONE = "Runs as one process. Communication is not counted."
_ONE_RANK = "These are the figures of one rank. The time of communication is not in the forecast."


def init_process_group(
    original: Any, *args: Any, rank: int = -1, world_size: int = -1, **options: Any
) -> None:
    if distributed.is_initialized():
        if running().protective:
            return  # it is the real group of the caller's own job
        distributed.destroy_process_group()
    ranks = world_size if world_size > 0 else int(os.environ.get("WORLD_SIZE", 1))
    store = import_module("torch.testing._internal.distributed.fake_pg").FakeStore()
    with private.without_modes():
        original("fake", store=store, rank=max(rank, 0), world_size=ranks)
    running().assume(ALONE if ranks == 1 else _ONE_RANK)


def _end_group() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()


def default_group(original: Any) -> Any:
    """A model's file may leave starting the group to the script that imports it."""
    if not distributed.is_initialized():
        distributed.init_process_group(world_size=1)
        running().at_end_of_try.append(_end_group)
    if distributed.group.WORLD is not None and distributed.group.WORLD.size() == 1:
        running().assume(ALONE)
    return original()


def new_group(
    original: Any, ranks: Any = None, timeout: Any = None, backend: Any = None, *args: Any, **options: Any
) -> Any:
    return original(ranks, timeout, None, *args, **options)


def _deliver(simulation: Simulation, outputs: list[Tensor], inputs: list[Tensor]) -> None:
    """Every rank is taken to hold what this one does, so that lengths and objects come through."""
    for at, output in enumerate(outputs):
        source, storage = inputs[at % len(inputs)], simulation.storages.of(output)
        repeats = output.numel() // max(source.numel(), 1)
        is_real = simulation.is_real(source) and simulation.is_real(output) and not storage.foreign
        if is_real and repeats * source.numel() == output.numel():
            output.copy_(source.flatten().repeat(repeats).view(output.shape))
            storage.state = max(storage.state, simulation.storages.state(source))
        else:
            storage.state = UNKNOWN


def run(simulation: Simulation, operator: Operator, args: Any, kwargs: Any) -> Any:
    """None reaches a process group, which may be a real one."""
    given = dict(zip(operator.names, operator.values(args, kwargs), strict=True))
    group = given.get("process_group", given.get("group_name"))
    if group is None:
        return args[0] if operator.name.endswith("wait_tensor") else operator.function(*args, **kwargs)
    ranks = private.group_size(group)
    inputs = list(tensors_in([value for name, value in given.items() if not name.startswith("out")]))
    outputs = list(tensors_in([value for name, value in given.items() if name.startswith("out")]))
    made = []
    if "group_name" in given:
        result = given.get("out", args[0])
        if not operator.mutated:
            shaped = operator.function(*tree_map_only(Tensor, lambda t: t.to("meta"), args))
            result = tree_map_only(Tensor, simulation.phantom_like, shaped)
            made = [simulation.storages.of(tensor) for tensor in tensors_in(result)]
    else:
        work = private.finished_work(outputs or inputs)
        result = (None, work, (args[0], work))[len(operator.function._schema.returns)]
    if outputs and inputs:
        _deliver(simulation, outputs, inputs)
    simulation.assume(ALONE if ranks == 1 else _ONE_RANK)
    buffers = (inputs, outputs or list(tensors_in(result)))
    geometry = Geometry(
        ranks,
        depth=max(sum(tensor.nbytes for tensor in side) for side in buffers),
        elements=max(sum(tensor.numel() for tensor in side) for side in buffers),
    )
    dtype = str(inputs[0].dtype).removeprefix("torch.") if inputs else "uint8"
    kernel = Kernel(operator.qualified_name, "collective", dtype, Work(), geometry, launches=0, runs_on=LINK)
    read, changed = (
        [*map(simulation.storages.of, side)] for side in (inputs, outputs or inputs * (not made))
    )
    simulation.record(kernel, None, [*read, *changed * bool(outputs)], made, changed)
    return result
