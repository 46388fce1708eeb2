"""`profile`, `diff` and `run` on a notebook."""

import json

import pytest

from floplens import cli

CELLS = [
    "%pip install -q torch\n%matplotlib inline\nimport json, torch\nfrom torch import nn",
    None,
    "WIDTH = json.load(open('sizes.json'))['width']\n!nvidia-smi",
    "class Net(nn.Module):\n    def __init__(self, depth):\n        super().__init__()\n"
    "        self.fc = nn.Linear(10, WIDTH * depth, bias=False)\n\n"
    "    def forward(self, x):\n        return self.fc(x)",
    "for half in",
    "%%time\nmodel = Net(3).cuda()\ndisplay(model)\noptimizer = torch.optim.SGD(model.parameters(), 0.1)\n"
    "for step in range(9):\n    model(torch.randn(5, 10, device='cuda')).sum().backward()\n"
    "    optimizer.step()",
]
MACS = 5 * 10 * 7 * 3


@pytest.fixture
def notebook(write):
    def save(old="", new="", name="study/My model (1).ipynb", outputs=()):
        cells = [
            {"cell_type": "markdown", "source": "class A(nn.Module): # %% is prose"}
            if cell is None
            else {"cell_type": "code", "source": cell.replace(old, new).splitlines(True), "outputs": outputs}
            for cell in CELLS
        ]
        write('{"width": 7}', "study/sizes.json")
        return write(json.dumps({"cells": cells, "nbformat": 4}), name)

    return save


@pytest.mark.parametrize(
    ("old", "new", "name"), [("", "", "study/a.ipynb"), ("\n", "\r\n", "study/A b.IPYNB")]
)
def test_its_class_is_counted_as_its_cells_build_it(session, notebook, old, new, name):
    (model,) = session.profile(notebook(old, new, name)).to_dict()["models"]
    assert (model["total"]["macs"], model["assumptions"]) == (MACS, [])


def test_a_script_with_cells_is_read_alike(session, write, tmp_path):
    write('{"width": 7}', "sizes.json")
    path = write("".join(f"# %%\n{cell}\n" for cell in CELLS if cell))
    assert session.profile(path).to_dict()["models"][0]["total"]["macs"] == MACS


def test_a_skipped_cell_that_may_change_the_model_is_named(session, notebook):
    printed = str(session.profile(notebook("for half in", "WIDTH = 9\nfor half in")))
    assert "(1).ipynb, cell 5:1: This cell has a syntax error, and was skipped" in printed


@pytest.mark.parametrize("mistake", ["self.fc(x.T)", "self.fc(x"])
def test_a_mistake_is_placed_in_its_cell(session, notebook, mistake):
    assert "(1).ipynb, cell 4:7: " in str(session.profile(notebook("self.fc(x)", mistake)))


@pytest.mark.parametrize("content", ["{", "[]", '{"worksheets": []}'])
def test_a_file_that_is_no_notebook_is_called_so(session, write, content):
    (model,) = session.profile(write(content, "a.ipynb")).to_dict()["models"]
    assert "is no notebook that can be read" in model["error"]["message"]


def test_a_dry_run_has_its_training_step(session, notebook, tmp_path):
    run = session.run([str(notebook())], cwd=tmp_path, target="t4").to_dict()["run"]
    assert (run["status"], run["stages"][0]["cost"]["macs"]) == ("ok", 2 * MACS)
    assert [each["message"] for each in run["assumptions"]] == [
        "This cell has a syntax error, and was skipped"
    ]


@pytest.mark.slow
def test_it_is_compared_with_its_commit_however_large_its_outputs(notebook, commit, capsys):
    path = notebook(outputs=["x" * 2**20])
    commit()
    assert cli.main(["diff", str(path), "--budget", "macs=+0%"]) == 0
    notebook("Net(3)", "Net(6)")
    assert cli.main(["diff", str(path), "--budget", "macs=+0%"]) == 1
    assert "+100%" in capsys.readouterr().out
