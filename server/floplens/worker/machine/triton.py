"""A Triton launch as a row. Its outputs are allocated beforehand, so skipping it keeps every shape."""

import sys
from typing import Any

from torch import Tensor

from floplens.worker import formulas
from floplens.worker.formulas.operands import Operands
from floplens.worker.machine.cuda import running
from floplens.worker.tracing import private
from floplens.worker.tracing.nesting import tensors_within
from floplens.worker.tracing.simulation import Simulation
from floplens.worker.tracing.storages import UNKNOWN

_OPTIONS = frozenset("grid warmup num_warps num_stages num_ctas maxnreg".split())


def _is_blank(simulation: Simulation, tensor: Tensor) -> bool:
    """Whether it has been allocated, or cleared, and not used since. That makes it an output."""
    recording, storage = simulation.recording, simulation.storages.of(tensor)
    if (
        recording is None
        or storage.recording is not recording
        or not 0 <= storage.start < len(recording.rows)
    ):
        return False
    later = map(recording.row, range(storage.start + 1, len(recording.rows)))
    fresh = recording.kernels[recording.row(storage.start).kernel].kind in ("free", "fill")
    return fresh and not any(storage.number in row.writes for row in later)


def launch(original: Any, kernel: Any, *args: Any, **kwargs: Any) -> None:
    simulation = running()
    kwargs = {
        name: value for name, value in kwargs.items() if name in kernel.arg_names or name not in _OPTIONS
    }
    if simulation.recording is not None:
        simulation.line = simulation.recording.locate(sys._getframe())
    with private.without_modes():
        tensors = list({id(t): t for t in tensors_within((args, kwargs)) if not t.is_meta}.values())
        written = [tensor for tensor in tensors if _is_blank(simulation, tensor)]
        read = [tensor for tensor in tensors if not any(tensor is other for other in written)]
        operands, changed = ([*map(simulation.storages.of, side)] for side in (read, written))
        for tensor, storage in zip((*read, *written), (*operands, *changed), strict=True):
            if tensor.is_floating_point() or storage in changed or simulation.recording is None:
                storage.state = UNKNOWN
        if tensors:
            weights = {id(tensor) for tensor, storage in zip(read, operands, strict=True) if storage.weight}
            call = Operands(list(args), list(kernel.arg_names), written, read, written, weights, False, {})
            counted = formulas.launched(f"triton::{kernel.fn.__name__}", call, args, kwargs)
            simulation.record(counted, written, operands, changed=changed)


def first_configuration(original: Any, tuner: Any, *args: Any, **kwargs: Any) -> Any:
    tuner.best_config = tuner.configs[0]
    return tuner.fn.run(*args, **kwargs, **tuner.best_config.kwargs)
