"""What must hold for any model, tried on generated ones."""

import copy

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import floplens
from floplens.worker.tracing import shape_cache

ADDITIVE = ("macs", "flops", "madds", "bytes_read", "bytes_written", "dmas")
seeded = settings(max_examples=25, derandomize=True, deadline=None, database=None)


class Residual(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        y = self.inner(x)
        return y + x.mean() if y.shape != x.shape else y + x


class Branches(nn.Module):
    def __init__(self, branches):
        super().__init__()
        self.branches = nn.ModuleList(branches)

    def forward(self, x):
        return sum(nn.functional.adaptive_avg_pool2d(branch(x), 6) for branch in self.branches)


LEAVES = st.one_of(
    st.builds(
        lambda k, s, bias: nn.Conv2d(8, 8, k, s, k // 2, bias=bias),
        st.sampled_from([1, 3]),
        st.integers(1, 2),
        st.booleans(),
    ),
    st.builds(lambda: nn.ConvTranspose2d(8, 8, 2, 1)),
    st.builds(lambda: nn.BatchNorm2d(8)),
    st.builds(lambda: nn.GroupNorm(2, 8)),
    st.builds(lambda: nn.MaxPool2d(3, 1, 1)),
    st.sampled_from([nn.ReLU, nn.GELU, nn.Identity, nn.Dropout, nn.Softmax2d]).map(lambda cls: cls()),
)
MODELS = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        st.lists(inner, min_size=1, max_size=3).map(lambda layers: nn.Sequential(*layers)),
        st.lists(inner, min_size=1, max_size=3).map(Branches),
        inner.map(Residual),
    ),
    max_leaves=8,
).map(lambda body: nn.Sequential(nn.Conv2d(3, 8, 1), body))
SHAPES = st.tuples(st.integers(2, 3), st.just(3), st.integers(5, 60), st.integers(5, 60))


def count(model, shape, train=False):
    (counted,) = floplens.summary(model, input_size=shape, train=train, verbose=False).to_dict()["models"]
    assert counted["error"] is None
    return counted


@seeded
@given(MODELS, SHAPES, st.booleans())
def test_children_and_own_work_make_the_total(model, shape, train):
    counted = count(model, shape, train)
    costs = {layer["path"]: layer["cost"] for layer in counted["layers"]}
    assert all(costs[""][name] == counted["total"][name] for name in ADDITIVE)
    for path, module in model.named_modules():
        children = [costs[f"{path}.{name}".lstrip(".")] for name, _ in module.named_children()]
        only_calls = isinstance(module, (nn.Sequential, nn.ModuleList)) and not (train and not path)
        for name in ADDITIVE if children else ():
            own = costs[path][name] - sum(child[name] for child in children)
            assert own == 0 if only_calls or name == "macs" else own >= 0


@seeded
@given(MODELS, SHAPES, st.booleans())
def test_shapes_alone_agree_with_a_real_run(model, shape, train):
    counted = count(model, shape, train)
    real, shapes = copy.deepcopy(model).train(train), {}
    for path, module in real.named_modules():
        module.register_forward_hook(lambda _, __, out, path=path: shapes.update({path: [list(out.shape)]}))
    with torch.set_grad_enabled(train), FlopCounterMode(display=False) as counter:
        output = real(torch.randn(shape))
        if train:
            output.sum().backward()
    assert {layer["path"]: layer["output_shapes"] for layer in counted["layers"] if layer["calls"]} == shapes
    assert 2 * counted["total"]["macs"] == counter.get_total_flops()
    assert counted["total"]["params"] == sum(parameter.numel() for parameter in real.parameters())


class InMode(nn.Module):
    def __init__(self, inner, mode):
        super().__init__()
        self.inner, self.mode = inner, mode

    def forward(self, x):
        with self.mode():
            return self.inner(x)


@seeded
@given(MODELS, SHAPES)
def test_the_cache_the_grad_mode_and_repetition_change_nothing(model, shape):
    shape_cache.forget()
    first = count(model, shape)
    assert count(model, shape) == first
    for mode in (torch.inference_mode, torch.enable_grad):
        total = count(InMode(model, mode), shape)["total"]
        assert [total[name] for name in ADDITIVE] == [first["total"][name] for name in ADDITIVE]
