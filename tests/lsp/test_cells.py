"""A notebook in the editor: each cell is a document of its own, and all are one script."""

import pytest

from lspclient import Buffer
from waiting import until

MODEL = """class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(10, WIDTH, bias=False)  # 😀\f

    def forward(self, x):
        return self.fc(x)"""
CELLS = [
    "%matplotlib inline\nimport torch\nfrom torch import nn",
    None,
    "WIDTH = 7",
    MODEL,
    "Net()(torch.ones(2, 10))",
]


class Cell(Buffer):
    def __init__(self, editor, notebook, text):
        self.editor, self.notebook, self.text = editor, notebook, text or "# Prose, and no `code`"
        self.uri = notebook.replace("file://", "vscode-notebook-cell:") + f"#{next(editor.numbers)}"
        self.document = {"uri": self.uri}
        self.cell = {"kind": 2 if text else 1, "document": self.uri}
        self.item = {
            **self.document,
            "languageId": "python" if text else "markdown",
            "version": 1,
            "text": self.text,
        }

    def change(self, **cells):
        notebook = {"uri": self.notebook, "version": next(self.editor.numbers)}
        self.editor.tell("notebookDocument/didChange", notebookDocument=notebook, change={"cells": cells})

    def type(self, old, new):
        line = self.line(old)
        start = len(self.text.split("\n")[line].partition(old)[0].encode("utf-16-le")) // 2
        span = {
            "start": {"line": line, "character": start},
            "end": {"line": line, "character": start + len(old)},
        }
        self.text, document = self.text.replace(old, new, 1), {**self.document, "version": 2}
        self.change(textContent=[{"document": document, "changes": [{"range": span, "text": new}]}])

    def insert_at(self, start):
        self.change(
            structure={
                "array": {"start": start, "deleteCount": 0, "cells": [self.cell]},
                "didOpen": [self.item],
            }
        )

    def remove_from(self, start):
        self.change(structure={"array": {"start": start, "deleteCount": 1}, "didClose": [self.document]})


@pytest.fixture
def cells(editor, write):
    uri = write('{"cells": []}', "study.ipynb").as_uri()
    own = [Cell(editor, uri, text) for text in CELLS]
    notebook = {"uri": uri, "notebookType": "jupyter-notebook", "version": 1, "cells": [c.cell for c in own]}
    editor.tell(
        "notebookDocument/didOpen", notebookDocument=notebook, cellTextDocuments=[c.item for c in own]
    )
    own[3].counted()
    yield own
    editor.ask("floplens/clearRun", wait=True)
    editor.tell("notebookDocument/didClose", notebookDocument={"uri": uri}, cellTextDocuments=[])


def shows(cell, flops):
    return until(lambda: f"{flops} FLOPs" in (hint := cell.hint("return")) and "stale" not in hint)


def test_figures_stand_in_their_own_cell_and_follow_the_others(editor, cells):
    top, _, size, model, _ = cells
    assert shows(model, 2 * 2 * 10 * 7) and "280" in model.hover("return")
    assert top.ask("codeLens") == [] and top.hint("import torch") == ""
    size.type("7", "9")
    assert shows(model, 2 * 2 * 10 * 9)
    later = Cell(editor, top.notebook, "!ls\nWIDTH = 11")
    later.insert_at(3)
    assert shows(model, 2 * 2 * 10 * 11)
    later.remove_from(3)
    assert shows(model, 2 * 2 * 10 * 9)
    places = [line["place"] for line in model.request("view", line=0)["lines"]]
    assert {"uri": model.uri, "line": 6, "cell": 4} in places
    assert [each["line"] for each in model.request("shares")] == [6] and size.request("shares") == []
    assert model.request("scenarios", name="Net")["comment"].items() >= {"uri": model.uri, "line": 0}.items()


def test_only_a_half_written_model_makes_its_figures_stale(editor, cells):
    top, _, size, model, _ = cells
    Cell(editor, top.notebook, "for half in (").insert_at(0)
    size.type("7", "8")
    assert shows(model, 2 * 2 * 10 * 8)
    model.type("self.fc(x)", "self.fc(x")
    assert "stale" in model.lens("class Net")
    model.type("self.fc(x", "self.fc(x)")
    assert shows(model, 2 * 2 * 10 * 8)


def test_a_mistake_and_its_fix_are_in_their_cell(cells):
    model = cells[3]
    model.type("Linear(10", "Linear(12")
    (found,) = until(model.diagnostics)
    assert found["range"]["start"]["line"] == model.line("return")
    assert [each["location"]["uri"] for each in found["relatedInformation"]][:1] == [model.uri]
    (fix,) = model.ask("codeAction", range=model.span("return"), context={"diagnostics": []})
    (edit,) = fix["edit"]["changes"][model.uri]
    assert (edit["range"]["start"]["line"], edit["newText"]) == (model.line("nn.Linear"), "10")
    model.type("Linear(12", "Linear(10")
    until(lambda: not model.diagnostics())


def test_its_unsaved_cells_are_what_a_dry_run_runs(editor, cells, tmp_path):
    loop = "net = Net().cuda()\nsgd = torch.optim.SGD(net.parameters())\nfor step in range(9):\n"
    loop += "    net(torch.ones(5, 10).cuda()).sum().backward()\n    sgd.step()"
    Cell(editor, cells[0].notebook, loop).insert_at(5)
    until(lambda: "Dry run" in cells[0].lens("%matplotlib"))
    assert cells[0].request("run", command="study.ipynb", cwd=str(tmp_path))["error"] is None
    assert "Fits" in cells[0].lens("%matplotlib")
    assert cells[0].request("view")["total"]["macs"] == 2 * 5 * 10 * 7


def test_a_pinned_baseline_holds_the_cells_as_they_were(cells):
    assert cells[3].request("pin", pinned=True)["error"] is None
    cells[2].type("7", "14")
    assert cells[3].counted("+100%")
    cells[3].request("pin", pinned=False)
