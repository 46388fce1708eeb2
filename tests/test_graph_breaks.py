"""Graph breaks of a model, with torch's own `explain` on real tensors as the oracle."""

import runpy

import pytest
import torch

from floplens.protocol.graph_breaks import Explanation, Explanations
from floplens.protocol.results import Failure
from floplens.render import graph_breaks

# Beside its breaks, it has all that a count patches, rewrites or loads lazily.
MODEL = """
from torch.utils.checkpoint import checkpoint
SCALE = 3

class Notes:
    pass

@torch.compile
def activation(x):
    return F.gelu(x) * SCALE

class Net(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(width, 2, width, batch_first=True)
        self.layer.register_forward_hook(lambda layer, inputs, output: output * 2)
        self.inner = torch.compile(nn.Linear(width, width))
        self.notes = Notes()

    def tail(self, x):
        for _ in range(2):
            print(x.shape)  #= print
            x = x + 1
        return x

    def forward(self, x):
        notes = self.notes
        notes.has_gpu = torch.cuda.is_available()
        x = checkpoint(self.inner, self.layer(x), use_reentrant=False)
        if x.sum() > 1e9:  #= branching
            x = x + 1
        x = activation(x) + torch.arange(x.shape[-1], device=x.device)
        return self.tail(x * 2)
"""


@pytest.mark.skipif(torch.__version__ < "2.5", reason="its Dynamo cannot trace this layer on shapes")
def test_a_model_too_large_to_build_has_the_graphs_and_breaks_of_a_small_real_one(session, write):
    path = write(MODEL)
    report = session.profile(path, "Net(65536)", "2x8x65536", graph_breaks=True)
    (model,) = report.to_dict()["models"]
    found = model["graph_breaks"]
    assert model["total"]["params"] > 30e9 and found["error"] is None

    with torch.no_grad():
        real = torch._dynamo.explain(runpy.run_path(str(path))["Net"](16).eval())(torch.randn(2, 8, 16))
    lines = enumerate(path.read_text().splitlines(), 1)
    expected = {at: line.partition("#= ")[2] for at, line in lines if "#= " in line}
    reasons = {each["line"]: each["reason"] for each in found["breaks"] if each["file"] == str(path)}
    assert found["graphs"] == real.graph_count
    assert len(found["breaks"]) == len(expected)
    assert all(word in reasons[at] for at, word in expected.items())
    assert {reason.user_stack[-1].lineno for reason in real.break_reasons} == expected.keys()
    assert f"Net has 2 graph breaks, and compiles to {real.graph_count} graphs" in str(report)


def test_nothing_is_traced_unasked(session, write):
    (model,) = session.profile(write(MODEL), "Net(16)", "2x8x16").to_dict()["models"]
    assert model["status"] == "ok" and "graph_breaks" not in model


def test_only_one_whole_graph_is_called_free_of_breaks():
    whole = Explanation("Net", False, graphs=1)
    assert "no graph breaks" in graph_breaks.verdict(whole)
    assert "0 graphs" in graph_breaks.verdict(whole._replace(graphs=0))
    failed = whole._replace(failure=Failure("Its 30 s were up"))
    assert graph_breaks.verdict(failed) == "Dynamo could not trace Net: Its 30 s were up"
    assert "calls nothing" in graph_breaks.remark(Explanations())


@pytest.mark.slow
def test_a_script_has_the_breaks_of_what_it_compiles(session, write, tmp_path):
    source = """
    def step(x):
        x = x.sin()
        print("here")
        return x.cos()
    torch.compile(step)(nn.Linear(8, 8).cuda()(torch.randn(4, 8, device="cuda")))
    """
    write(source, "train.py")
    found = session.run(["train.py"], tmp_path, "a100", graph_breaks=True).to_dict()["run"]["graph_breaks"]
    (compiled,) = found["compiled"]
    assert (found["error"], compiled["graphs"]) == (None, 2)
    assert [each["line"] for each in compiled["breaks"]] == [7]
