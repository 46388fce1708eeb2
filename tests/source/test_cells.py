"""Notebooks and scripts with cells, read as plain Python."""

import ast

import pytest

from floplens.source import notebooks, text

MODEL = "class Net(nn.Module):\n    def forward(self, x):\n        return x"


@pytest.mark.parametrize(
    ("cell", "python"),
    [
        ("%matplotlib inline\nx = 1", "pass\nx = 1"),
        ("!pip install 'a\n!echo (\nx = 1", "pass\npass\nx = 1"),
        ("!pip install a \\\n   b c\nx = 1", "pass\nx = 1"),
        ("for n in m:\n    !ls {n}", "for n in m:\n    pass"),
        ("files = !ls\nnn.Linear??\n?nn", "files = None\npass\npass"),
        ("%time y = f(x)\nz = %time g(y)", "pass\ny = f(x)\nz = g(y)"),
        ("%%time\ny = f(x)", "y = f(x)"),
        ("%%writefile a.py\ny = f(x)", ""),
        ("%%bash\nfor f in *; do echo $f; done", ""),
        ("%ls\nx = (5\n% 3\n!= 1)\ns = '''\n!a\n'''", "pass\nx = 5 % 3 != 1\ns = '\\n!a\\n'"),
        ("x = 1\nfor n in", ""),
    ],
)
def test_each_line_keeps_its_place_and_only_python_is_left(cell, python):
    script = text.of_cells([cell, None, "last = 1"])
    runnable = notebooks.runnable(script)
    assert ast.unparse(ast.parse(runnable)) == f"{python}\nlast = 1".strip()
    assert runnable.count("\n") == script.count("\n")
    assert notebooks.cell_of(runnable, ast.parse(runnable).body[-1].lineno) == (3, 1)
    assert text.of_cells(notebooks.cells_in(notebooks.file_of(runnable))) == runnable


def test_the_mistake_stays_in_the_cell_of_the_model_that_is_being_written():
    broken = MODEL.replace("return x", "return (")
    both = text.of_cells([broken, MODEL.replace("Net", "Other")])
    assert [node.name for node in ast.parse(notebooks.runnable(both)).body] == ["Other"]
    for script in (notebooks.runnable(both, ("Net",)), notebooks.runnable(text.of_cells([broken]))):
        with pytest.raises(SyntaxError):
            ast.parse(script)


@pytest.mark.parametrize(
    ("cell", "doubts"),
    [
        ("%load_ext autoreload\n!ls", []),
        ("plot(", [(False, False)]),
        ("WIDTH = 8\nplot(", [(True, True)]),
        ("loss.backward(", [(False, True)]),
        ("%run setup.py\n%env A=1", [(True, True), (True, False)]),
    ],
)
def test_what_was_skipped_says_whether_it_may_matter(cell, doubts):
    script = notebooks.runnable(text.of_cells(["WIDTH = 4", cell]))
    assert [(each.is_needed, each.may_hide_memory) for each in notebooks.skipped(script)] == doubts
