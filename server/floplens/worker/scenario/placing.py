"""Puts a model and its input on the target's GPU, as `.cuda()` would before the first call."""

import torch
from torch import Tensor, nn

from floplens.protocol.trace import DEVICE
from floplens.worker.tracing.simulation import Simulation
from floplens.worker.tracing.storages import ORDINARY, Storage


def move_special_weights(simulation: Simulation, modules: list[nn.Module]) -> None:
    """Those whose class does something of its own on the way, as bitsandbytes quantises."""
    for module in modules if simulation.shows_gpu else ():
        for _, tensor in module._parameters.items() if len(module._parameters) else ():
            if tensor is not None and type(tensor) not in ORDINARY and type(tensor).to is not Tensor.to:
                if tensor.device.type != "cuda":
                    module._apply(lambda each: each.to(torch.device("cuda", 0)), recurse=False)
                break


def place(weights: list[Storage], inputs: list[Storage]) -> None:
    """What the code has itself sent to the CPU stays there, unless that is the whole model."""
    is_split = not all(storage.pinned for storage in weights if storage.parameter >= 0)
    for storage in (*weights, *inputs):
        if not (storage.pinned and is_split):
            storage.memory = DEVICE
