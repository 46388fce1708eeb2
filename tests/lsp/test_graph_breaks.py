"""The graph breaks of what a script compiles, in the editor."""

from waiting import until

MODEL = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.device = torch.device("cuda")
        self.layers = nn.ModuleList(nn.Linear(1000, 1000) for _ in range(3))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x) + torch.ones(1000, device=self.device)
        return x

def loss_of(y):
    y = y.float()
    if y.sum() > 0:
        y = y * 2
    return y.mean()
"""
TRAIN = """
from model import Net, loss_of
model, loss_of = torch.compile(Net().cuda()), torch.compile(loss_of)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(999):
    with torch.autocast("cuda", torch.bfloat16):
        loss = loss_of(model(torch.randn(500, 1000, device="cuda")))
    loss.backward()
    optimizer.step()
"""


def breaks(buffer):
    own = (each for each in buffer.diagnostics() if each.get("code") == "graph-break")
    return [(each["range"]["start"]["line"], each["message"].partition(":")[0]) for each in own]


def test_breaks_stand_on_their_lines_until_an_edit_makes_them_stale(editor, show, tmp_path):
    editor.configure(target="t4")
    model, script = show(MODEL), show(TRAIN, "train.py")
    assert "dry-run it first" in script.request("graphBreaks")["error"]
    assert script.request("run", command="train.py", cwd=str(tmp_path))["error"] is None
    try:
        found = script.request("graphBreaks", line=0)
        assert found["error"] is None
        assert "Net (" in found["verdict"] and "has no graph breaks" in found["verdict"]
        assert "has 1 graph break, and compiles to 2 graphs" in found["verdict"]
        assert found["first"] == {"uri": model.uri, "line": model.line("if y.sum()")}
        until(lambda: breaks(model) == [(model.line("if y.sum()"), "Graph break")])

        model.type("y = y.float()", "y = y.float()\n    y = y + 1")
        until(lambda: breaks(model) == [(model.line("if y.sum()"), "Graph break (stale)")])
        script.request("clearGraphBreaks")
        until(lambda: not breaks(model))
    finally:
        script.request("clearRun")
