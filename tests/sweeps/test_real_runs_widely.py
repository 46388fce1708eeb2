"""Compares our operators with a real run's, for each family in transformers, timm and diffusers."""

from functools import partial

import pytest
import timm
from transformers.models.auto import modeling_auto

import families
from realruns import MODES, compare

_SMALL = ("test_", "atto", "femto", "pico", "nano", "xxs", "tiny", "xs", "small", "18", "_s", "base")


def _smallest(names):
    return next((name for word in _SMALL for name in names if word in name), names[0])


MODELS = [
    *((families.of_transformers, family) for family in modeling_auto.MODEL_MAPPING_NAMES),
    *(
        (families.of_timm, _smallest(names))
        for m in timm.list_modules()
        if (names := timm.list_models(module=m))
    ),
    *((families.of_diffusers, name) for name in families.DIFFUSERS),
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("make", "name"), MODELS)
def test_the_operators_are_those_of_a_real_run(make, name, mode):
    if name.startswith("cpubone"):
        pytest.skip(
            "group norm keeps channels last on the CPU alone, and that decides its attention's kernel"
        )
    train, checkpointed = MODES[mode]
    compare(partial(make, name, checkpointed), train)
