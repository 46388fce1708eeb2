import pytest
import torch

from floplens.worker.measure.redirecting import Redirecting


@pytest.mark.parametrize(
    ("code", "needed"),
    [
        (lambda x: x.to("cpu").to(torch.half) + torch.ones(1, device=x.device), False),
        (lambda x: x.cuda(), True),
        (lambda x: x.to("cuda:1"), True),
        (lambda x: x.to(device=0), True),
        (lambda x: x.pin_memory(), True),
        (lambda x: x.type("torch.cuda.FloatTensor"), True),
        (lambda x: torch.ones(1, device="mps"), True),
    ],
)
def test_only_code_that_names_another_device_needs_redirecting(code, needed):
    with Redirecting(torch.device("cpu")) as redirecting:
        assert code(torch.ones(1)).device.type == "cpu"
    assert redirecting.needed == needed
