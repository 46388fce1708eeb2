"""What makes tracing quick must change no row, line or byte of a trace."""

import sys
from collections import Counter
from unittest import mock

import pytest
import torch
import torchvision
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import LlamaConfig, LlamaForCausalLM

from floplens.worker.tracing.simulation import Simulation
from longway import check_shortcuts, trace


class Alike(nn.Module):
    """Calls whose arguments have the same shapes, and that run different operators."""

    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(256, 4)
        self.first, self.second = nn.Linear(256, 256), nn.Linear(256, 256)
        self.second.requires_grad_(False)

    def forward(self, x):
        y, z = x + 1, x + 2
        x = self.attention(x, y, z)[0] + self.attention(x, x, x)[0] + self.attention(x, y, y)[0]
        turned = x.transpose(0, 1)
        x = turned @ self.first.weight + turned @ self.second.weight
        heads = x.view(2, 128, 4, 64).transpose(1, 2)
        fused = F.scaled_dot_product_attention(heads, heads, heads)
        with sdpa_kernel(SDPBackend.MATH):
            split = F.scaled_dot_product_attention(heads, heads, heads)
        with torch.autocast("cuda"):
            half = self.first(x)
        return fused * split, half, self.first(x), x * 2, x * 2.0, x.long() * 2, x.long() * 2.0


class Edited(nn.Module):
    """Changes one of two equal layers, and reads the other's values."""

    def __init__(self):
        super().__init__()
        self.first = nn.BatchNorm1d(8)
        nn.init.constant_(self.first.weight, 3)
        self.first.register_buffer("extra", torch.zeros(2000), persistent=False)
        self.first.register_forward_hook(lambda *call: call[2] * 2)
        self.second = nn.BatchNorm1d(8)

    def forward(self, x):
        return self.second(self.first(x)).repeat(int(self.second.weight[0]), int(self.first.weight[0]))


class Twins(nn.Module):
    """Equal layers of torch's, each of which something makes run differently from the first."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Conv1d(64, 64, 3, padding=1) for _ in range(8))
        _, hooked, normed, replaced, reflecting, unbiased, tied, _ = self.layers
        hooked.register_forward_hook(lambda *call: call[2] * 2)
        nn.utils.parametrizations.weight_norm(normed)
        replaced._conv_forward = lambda x, *_: x + 1
        reflecting.padding_mode = "reflect"
        unbiased.bias = None
        tied.weight = self.layers[0].weight
        self.norm, self.drop, self.relu = nn.BatchNorm1d(64), nn.Dropout(), nn.ReLU()

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        for training in (False, False, True, True, False):
            self.relu.inplace = training
            x = self.relu(self.drop.train(training)(self.norm.train(training)(x)))
        first = self.layers[0]
        with mock.patch.object(F, "conv1d", lambda x, *rest: torch.conv1d(x * 2, *rest)):
            x = first(x)
        with mock.patch.object(nn.Conv1d, "_conv_forward", lambda layer, x, *_: x * 3):
            x = first(x)
        with nn.modules.module.register_module_forward_hook(lambda *call: call[2] + 1), Doubling():
            x = first(x)
        with Doubling():
            x = first(x)
        return first(x), first(torch.cat([x, x])[:2]), first(input=x), first.forward(x)


class Doubling(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        return result * 2 if func is torch.conv1d else result


class Types(nn.Module):
    """Results of each kind of layout and type, and casts that do nothing."""

    def forward(self, x):
        kinds = torch.float32, torch.bfloat16, torch.bool, torch.uint8, torch.float8_e4m3fn, torch.complex64
        results = [x.detach().t().to(kind).contiguous().to(kind) for kind in kinds * 2]
        return results, x.to(x.dtype, copy=True), x.sum(), x.sum(), x[:0] * 2, x[:0] * 2, x.max(0), x.max(0)


SCALE = [2]


class Norm(nn.Module):
    def __init__(self, width, centred=False):
        super().__init__()
        self.weight, self.centred = nn.Parameter(torch.ones(width)), centred

    def forward(self, x):
        y = x.to(torch.float32)
        if self.centred:
            y = y - y.mean(-1, keepdim=True)
        unused = y.transpose(0, 1).exp()  # noqa: F841  (it lives until the end)
        y = y * torch.rsqrt(
            y.pow(2).mean(-1, keepdim=True) + 1e-6,
        )
        return self.weight * F.silu(y, inplace=True).to(x.dtype)


class Turning(nn.Module):
    def forward(self, x):
        return (x + 1).transpose(0, 1)


class Switched(nn.Module):
    def __init__(self, is_on):
        super().__init__()
        self.register_buffer("is_on", torch.tensor(is_on))

    def forward(self, x):
        return x.exp() if self.is_on else x + x * 2


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x + 1


class Growing(nn.Module):
    def __init__(self):
        super().__init__()
        self.seen = []

    def forward(self, x):
        seen = self.seen
        seen += (1,)
        return x + 1


class Global(nn.Module):
    def forward(self, x):
        return x.exp() if SCALE[0] == 2 else x + x * 2


class Leaves(nn.Module):
    """The user's own small layers. Only a Norm may be repeated without running it."""

    def __init__(self):
        super().__init__()
        self.norms = nn.Sequential(*(Norm(256, centred=at % 3 == 2) for at in range(9)))
        self.turns = nn.Sequential(*(Turning() for _ in range(4)))
        self.switches = nn.Sequential(*(Switched(at < 4) for at in range(8)))
        self.counting = nn.Sequential(*(Counting() for _ in range(4)))
        self.growing = nn.Sequential(*(Growing() for _ in range(4)))
        self.reading = Global()

    def forward(self, x):
        x = self.growing(self.counting(self.switches(self.turns(self.norms(x)))))
        for SCALE[0] in (2, 2, 2, 2, 3):
            x = self.reading(x)
        x = self.norms[0](x)
        with mock.patch.object(torch, "rsqrt", lambda x: 1 / x.sqrt()):
            x = self.norms[0](x)
        return x.repeat(sum(each.calls for each in self.counting), sum(len(g.seen) for g in self.growing))


def generator():
    """The bias is not cancelled, since a view lies between it and the norm."""
    layers = nn.Linear(8, 32 * 4096), nn.Unflatten(1, (32, 64, 64)), nn.BatchNorm2d(32), nn.Flatten()
    return nn.Sequential(*layers), torch.randn(2, 8)


def llama():
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, **sizes)), torch.zeros(1, 300, dtype=torch.long)


MODELS = {
    "resnet": lambda: (torchvision.models.resnet18(), torch.randn(2, 3, 64, 64)),
    "transformer": lambda: (nn.Transformer(128, 4, 2, 2), torch.randn(90, 2, 128), torch.randn(70, 2, 128)),
    "llama": llama,
    "generator": generator,
    "alike": lambda: (Alike(), torch.randn(128, 2, 256)),
    "edited": lambda: (Edited(), torch.randn(4, 8)),
    "leaves": lambda: (Leaves(), torch.randn(300, 256)),
    "twins": lambda: (Twins(), torch.randn(2, 64, 300)),
    "types": lambda: (Types(), torch.randn(1500, 1000, requires_grad=True)),
}


@pytest.mark.parametrize("options", [{}, {"train": True}, {"precision": "bf16"}, {"target": "cpu"}], ids=str)
@pytest.mark.parametrize("name", MODELS)
def test_shortcuts_change_nothing(name, options):
    check_shortcuts(MODELS[name], **options)


def test_a_function_that_is_put_into_torch_is_counted_though_its_caller_is_known(check):
    source = """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.attention = nn.MultiheadAttention(256, 4)
                {}

            def forward(self, x):
                return self.attention(x, x, x, need_weights=False)  #= macs=4 * 128 * 256 * 256 + {}
    """
    check(source.format("pass", "2 * 128 * 128 * 256"), "Net()", "128x1x256")
    check(source.format("F.scaled_dot_product_attention = lambda q, *_: q", "0"), "Net()", "128x1x256")


def test_a_change_to_how_torch_builds_a_layer_counts_though_the_layer_is_known(check):
    source = """
        def with_gain(layer):
            layer.gain = nn.Parameter(torch.ones(7))

        class Net(nn.Sequential):
            def __init__(self):
                {}
                super().__init__(nn.Linear(64, 64, bias=False), nn.Linear(64, 64, bias=False))
    """
    plain, changed = (
        check(source.format(line), "Net()", "1x64")["total"]["params"]
        for line in ("pass", "nn.Linear.reset_parameters = with_gain")
    )
    assert (plain, changed) == (2 * 64 * 64, 2 * (64 * 64 + 7))


def test_a_padding_that_is_no_integer_fails_though_an_equal_one_is_known(check):
    source = """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.right, self.wrong = (nn.Conv2d(8, 8, 3, padding=p) for p in (1, (3 - 1) / 2))

            def forward(self, x):
                x = self.right(self.right(x))
                return self.wrong(x)  #= error: float
    """
    check(source, "Net()", "1x8x64x64")


def test_a_known_model_runs_none_of_its_operators():
    ran = Counter()

    def count(frame, event, argument):
        ran[frame.f_code] += event == "call"

    def make():
        layers = (layer for _ in range(5) for layer in (nn.Linear(256, 256), Norm(256)))
        return nn.Sequential(*layers), torch.randn(300, 256)

    check_shortcuts(make)
    before = sys.getprofile()
    sys.setprofile(count)
    try:
        trace(make)
    finally:
        sys.setprofile(before)
    assert ran[Norm.forward.__code__] == 5
    assert ran[Simulation.compute.__code__] == 0
