"""The quick part of `sweeps/test_real_runs_widely.py`."""

from functools import partial

import pytest

from families import of_diffusers, of_timm, of_transformers
from realruns import MODES, compare

MODELS = [
    *((of_transformers, family) for family in "bert llama mistral mixtral t5 vit wav2vec2".split()),
    *((of_timm, name) for name in ("test_resnet", "test_vit", "test_convnext")),
    (of_diffusers, "FluxTransformer2DModel"),
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("make", "name"), MODELS)
def test_the_operators_are_those_of_a_real_run(make, name, mode):
    train, checkpointed = MODES[mode]
    compare(partial(make, name, checkpointed), train, may_skip=False)
