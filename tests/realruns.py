"""Runs a small model for real on the CPU, and compares its operators with those of our trace."""

from collections import Counter

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import longway
from floplens.protocol.trace import OPTIMIZER
from floplens.worker import formulas
from floplens.worker.scenario.losses import default_loss
from floplens.worker.tracing.operators import Operator

MOST_PARAMETERS = 60_000_000
MODES = {"inference": (False, False), "training": (True, False), "checkpointed": (True, True)}
COPIES_SHARE = 0.05
"""The CPU lays some gradients out otherwise than the meta kernels do, which adds or saves a copy."""


class _SlowPaths(TorchFunctionMode):
    """Any mode keeps torch's layers off their fused fast paths, which FlopLens does not count."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


class _Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.kernels = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result, operator = func(*args, **kwargs), Operator(func)
        if formulas.find(func) and not operator.is_view:
            self.kernels.append(operator.kernel(args, kwargs, result, set()))
        return result


def _for_real(make, train):
    torch.manual_seed(0)
    np.random.seed(0)
    model, inputs = make()
    operators = _Operators()
    with _SlowPaths(), operators, torch.set_grad_enabled(train):
        output = model.train(train)(**inputs) if isinstance(inputs, dict) else model.train(train)(inputs)
        if train:
            default_loss(output).backward()
    return operators.kernels


def _tally(kernels):
    return Counter((each.name, each.work.macs, each.work.flops) for each in kernels if each.work.flops)


def compare(make, train, may_skip=True):
    """`make` returns a model, and its one input or its inputs by name."""
    try:
        with torch.device("meta"):
            if sum(each.numel() for each in make()[0].parameters()) > MOST_PARAMETERS:
                pytest.skip("it is too large to run")
        real = _for_real(make, train)
    except Exception as error:
        if not may_skip:
            raise
        pytest.skip(f"it does not run for real: {type(error).__name__}: {error}"[:200])
    trace = longway.trace(make, "cpu", train=train)
    rows = zip(trace.rows.kernel, trace.rows.phase, strict=True)
    ours = [trace.kernels[number] for number, phase in rows if phase != OPTIMIZER]
    uncounted = {each.name for each in ours if each.kind == "uncounted"}
    assert not uncounted, uncounted
    macs, real_macs = (sum(each.work.macs for each in side) for side in (ours, real))
    if any(each.kind == "recurrent" for each in ours):
        pytest.skip("a recurrent layer counts as one kernel on the CPU too")
    if _tally(ours) != _tally(real):
        real = _for_real(make, train)  # the first run may have filled a cache, which ours then found
    if any(each.about_data or "data" in each.message for each in trace.assumptions):
        assert macs == pytest.approx(real_macs, rel=0.1), (macs, real_macs)
    else:
        extra, missing = _tally(ours) - _tally(real), _tally(real) - _tally(ours)
        assert not extra and not missing, f"only ours: {extra}; only real: {missing}"
        written, really = (sum(each.work.bytes_written for each in side) for side in (ours, real))
        assert written == pytest.approx(really, rel=COPIES_SHARE), (written, really)
