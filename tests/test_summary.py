"""`floplens.summary` on live modules."""

import copy
import importlib
import random
import sys
import threading
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import floplens


def total(model, *args, **options):
    (counted,) = floplens.summary(model, *args, verbose=False, **options).to_dict()["models"]
    assert counted["error"] is None
    return counted["total"]


class Restless(nn.Module):
    """Changes all that it can reach."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 300), nn.BatchNorm1d(300), nn.Dropout(), nn.Linear(300, 300))
        self.register_buffer("steps", torch.zeros(()))
        self.plain, self.nested, self.seen, self.calls = torch.zeros(2), {"a": [torch.zeros(2)]}, [], 0

    def forward(self, x):
        self.steps += 1
        self.plain.add_(random.random())
        self.nested["a"][0].add_(1)
        self.seen.append(x)
        self.calls += 1
        self.last = self.body(x.mul_(2)) * torch.randint(1, 9, ())
        return self.last


@pytest.mark.parametrize(
    "options", [{}, {"train": True}, {"train": True, "precision": "bf16"}, {"precision": "amp-fp16"}]
)
def test_the_model_is_left_as_it_was(options, monkeypatch):
    monkeypatch.setattr(sys, "_current_frames", dict)  # other tests' fixtures have threads
    model, x = Restless(), torch.ones(4, 8)
    model.body[2].eval()
    model.body[0].weight.grad = gradient = torch.ones(300, 8)
    model.body.register_forward_hook(lambda *_: None)
    before, weight, states = (
        copy.deepcopy(model),
        model.body[3].weight,
        (torch.get_rng_state(), random.getstate()),
    )
    assert total(model, x, **options)["params"] == 9 * 300 + 600 + 301 * 300
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert (model.calls, model.seen, hasattr(model, "last")) == (0, [], False)
    assert not model.plain.any() and not model.nested["a"][0].any() and (x == 1).all()
    assert model.body[3].weight is weight and weight.grad is None and model.body[0].weight.grad is gradient
    assert [m.training for m in model.modules()] == [m.training for m in before.modules()]
    assert [len(m._forward_hooks) for m in model.modules()] == [
        len(m._forward_hooks) for m in before.modules()
    ]
    assert torch.equal(torch.get_rng_state(), states[0]) and random.getstate() == states[1]


def test_torch_is_left_as_it_was():
    def state():
        with torch.autocast("cpu"):
            dtype = torch.ones(2, 2, dtype=torch.bfloat16).softmax(0).dtype
        return (
            torch.compile,
            nn.Module._call_impl,
            nn.Linear.forward,
            torch.jit.script,
            torch.is_grad_enabled(),
            dtype,
        )

    before = state()
    total(nn.Linear(8, 8), input_size=(1, 8), precision="amp-bf16")
    assert state() == before


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "wrap",
    [
        torch.jit.script,
        lambda model: torch.jit.trace(model, torch.ones(4, 8)),
        torch.compile,
        nn.DataParallel,
        lambda model: model.to("meta"),
        lambda model: nn.Sequential(nn.LazyLinear(16)),
        torch.ao.quantization.quantize_dynamic,
    ],
)
def test_wrapped_models_count(wrap):
    assert total(wrap(nn.Sequential(nn.Linear(8, 16))), torch.ones(4, 8))["macs"] == 4 * 8 * 16


def test_a_lazy_layer_stays_lazy():
    layer = nn.LazyLinear(16)
    total(layer, input_size=(4, 8))
    assert layer(torch.ones(1, 3)).shape == (1, 16)


def test_inputs_by_size_and_by_name():
    assert total(nn.Bilinear(3, 4, 5), input_size=[(2, 3), (2, 4)])["macs"] == 2 * 5 * (12 + 4)
    assert total(nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4)), input_size=(2, 3))["macs"] == 6 * 16
    assert total(nn.Linear(3, 4).half(), input_size=(2, 3))["bytes_written"] == 2 * 8
    assert total(nn.MSELoss(), torch.ones(5), kwargs={"target": torch.ones(5)})["flops"] == 3 * 5
    with pytest.raises(ValueError, match="must be a shape"):
        total(nn.Linear(3, 4), input_size="2x3")


def test_the_table_describes_folds_and_hides(capsys):
    helper = nn.Linear(112, 7)
    helper.ignore_model_profiling = True
    blocks = nn.Sequential(*(nn.Sequential(nn.Conv2d(64, 64, 1), nn.ReLU()) for _ in range(5)))
    model = nn.Sequential(nn.Conv2d(3, 64, 7, 2, 3).requires_grad_(False), blocks, helper)
    model.add_module("[bold]\x1b[2J", nn.Identity())
    report = floplens.summary(model, input_size=(1, 3, 224, 224), depth=2)
    table = capsys.readouterr().out
    assert "0 Conv2d 3→64 k7 s2" in table and "0–4 Sequential ×5" in table
    assert "ReLU" not in table and "Linear" not in table
    assert "[bold]" in table and "\x1b" not in table
    assert f"{9472 + 5 * 4160 + 791:,} ({5 * 4160 + 791:,} trainable, 9,472 not)" in table
    assert "150,528 elements, 588 KiB" in table
    assert report.to_dict()["models"][0]["total"]["macs"] == 112 * 112 * 64 * (147 + 5 * 64 + 7)


def test_a_failure_is_part_of_the_report(capsys):
    (model,) = floplens.summary(nn.Linear(3, 4), torch.ones(2, 5)).to_dict()["models"]
    assert (model["status"], model["total"]["macs"]) == ("error", None)
    assert "expects 3 features, but got 5" in capsys.readouterr().out


def test_a_module_that_is_first_imported_meanwhile_is_whole(write, monkeypatch):
    source = """
        from torch import compile
        from torch.distributed import all_reduce

        TABLE = torch.ones(1024, 1024)
    """
    monkeypatch.syspath_prepend(write(source, "imported_late.py").parent)

    class Importing(nn.Module):
        def forward(self, x):
            return x @ importlib.import_module("imported_late").TABLE

    assert total(Importing(), input_size=(2, 1024))["macs"] == 2 * 1024 * 1024
    late = sys.modules.pop("imported_late")
    assert late.TABLE.sum() == 1024 * 1024 and late.all_reduce is torch.distributed.all_reduce
    assert type(late.compile(nn.ReLU())).__module__.startswith("torch._dynamo")


def test_a_thread_that_trains_the_same_model_meanwhile_gets_the_same_weights():
    def train(beside):
        torch.manual_seed(0)
        random.seed(0)
        turns, failures = threading.Barrier(2, timeout=60), []

        class Net(nn.Sequential):
            def forward(self, x):
                if threading.current_thread() is threading.main_thread():
                    turns.wait()  # the other thread trains from here
                    turns.wait()  # to here
                return super().forward(x)

        model = Net(nn.Linear(8, 300), nn.BatchNorm1d(300), nn.Dropout(), nn.Linear(300, 300))

        def work():
            turns.wait()
            try:
                optimizer = torch.optim.SGD([*model.parameters(), *nn.Linear(4, 4).parameters()], 0.1)
                for _ in range(3):
                    with torch.autocast("cpu"):
                        model(torch.randn(4, 8) * random.random()).sum().backward()
                    optimizer.step()
            except Exception as error:
                failures.append(error)
            turns.wait()

        thread = threading.Thread(target=work)
        thread.start()
        beside(model, turns)
        thread.join()
        assert failures == []
        return model.state_dict(), torch.rand(1).item(), random.random()

    alone = train(lambda model, turns: (turns.wait(), turns.wait()))
    watched = train(lambda model, _: total(model, input_size=(4, 8), train=True, precision="amp-bf16"))
    torch.testing.assert_close(watched, alone, rtol=0, atol=0)


@pytest.mark.skipif(torch.__version__ < "2.6", reason="jagged tensors are a prototype")
@pytest.mark.parametrize("target", ["a100", "cpu"])
def test_jagged_attention_trains(target):
    class Attention(nn.Linear):
        def forward(self, x):
            q = super().forward(x).unflatten(-1, (4, 16)).transpose(1, 2)
            return nn.functional.scaled_dot_product_attention(q, q, q).transpose(1, 2).values()

    x = torch.nested.nested_tensor([torch.ones(300, 64), torch.ones(500, 64)], layout=torch.jagged)
    macs = total(Attention(64, 64), x, train=True, target=target)["macs"]
    assert macs == 2 * 800 * 64 * 64 + 3 * 2 * 64 * (300**2 + 500**2)


def test_watching_replaces_no_attribute_and_so_leaves_checkpoints_on():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 256, "num_hidden_layers": 8, "vocab_size": 64, "intermediate_size": 1024}
    model = transformers.MistralModel(transformers.MistralConfig(**sizes))
    classes = {
        base for layer in model.modules() for base in type(layer).__mro__ if "torch" not in base.__module__
    }
    before, seen = {each: dict(vars(each)) for each in classes}, []
    model.norm.register_forward_hook(lambda *_: seen.append({each: dict(vars(each)) for each in classes}))

    def peak():
        report = floplens.summary(model, input_size=(16, 2048), train=True, verbose=False, target="a100")
        return report.to_dict()["models"][0]["memory"]["peak_bytes"]

    plain = peak()
    model.gradient_checkpointing_enable()
    assert peak() < plain / 3 and seen[0] == before


def test_what_a_model_keeps_in_objects_and_closures_is_left_alone():
    class Remembering(nn.Linear):
        def __init__(self):
            super().__init__(300, 300)
            self.cache = SimpleNamespace(entries=[])
            self.apply_weight = lambda x: x @ self.weight

        def forward(self, x):
            self.cache.entries.append(x)
            return self.apply_weight(x)

    model = Remembering()
    assert total(model, input_size=(2, 300), train=True)["macs"] == 2 * 2 * 300 * 300
    assert model.cache.entries == [] and model.weight.grad is None
