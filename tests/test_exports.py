import csv
import json
import re
from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt

from floplens.api import formats
from floplens.cli import main
from floplens.compare.changes import Comparison, side_of
from floplens.compare.markdown import difference as difference_as_markdown

NAMES = [
    "=HYPERLINK(1)",
    " +1",
    "@someone;=2",
    "<img src=x onerror=alert(1)></table><script>",
    "[link](command:x) | `tick` ``two`` **bold**",
    "\x1b[31m\n# heading",
]
NET = f"""
    # floplens: Net()(torch.randn(2, 4))
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.width = WIDTH
            for name in {NAMES!r}:
                self.add_module(name, nn.Linear(4, 4, bias=self.width > 1))

        def forward(self, x):
            for layer in self.children():
                x = layer(x)
            return x
"""


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def rendered(text):
    return Page(MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(text))


@pytest.fixture
def report(session, write):
    return session.profile(write(NET.replace("WIDTH", "1")))


def test_a_folded_row_is_the_sum_of_its_blocks_in_every_table(session, write):
    source = """
        # floplens: Net()(torch.randn(1, 10))
        class Net(nn.Sequential):
            def __init__(self):
                block = lambda: nn.Sequential(*(nn.Linear(10, 10, bias=False) for _ in range(2)))
                super().__init__(*(block() for _ in range(3)))
    """
    report = session.profile(write(source))
    all_six = f"{3 * 2 * 10 * 10}"
    for text in (
        str(report),
        Page(formats.FORMATS["html"](report, None)).text,
        rendered(formats.FORMATS["markdown"](report, None)).text,
    ):
        squeezed = "".join(text.split())
        assert re.search(rf"0–2\D*×3\D*1×10{all_six}{all_six}.*0–1.*×2.*1×10{all_six}{all_six}", squeezed)


def test_the_sheet_has_whole_numbers_and_no_formula(report):
    rows = list(csv.DictReader(formats.FORMATS["csv"](report, None).splitlines()))
    assert [int(row["macs"]) for row in rows if row["kind"] != "line"] == [6 * 2 * 16, *[2 * 16] * 6]
    assert [row["name"] for row in rows[1:4]] == [f"'{name}" for name in NAMES[:3]]
    assert not any(cell.lstrip().startswith(tuple("=+-@")) for row in rows for cell in row.values())


def test_the_page_shows_names_as_text_and_loads_nothing(report):
    page = Page(formats.FORMATS["html"](report, None))
    assert all(name in page.text for name in NAMES[:5]) and "192 MACs" in page.text
    assert page.tags.isdisjoint({"script", "img", "a", "link"})
    assert page.attributes.isdisjoint({"src", "href", "onerror"})


def test_markdown_shows_names_as_text(report, session, write):
    (after,) = session.profile(write(NET.replace("WIDTH", "2")))._models
    difference = difference_as_markdown([Comparison(side_of(report._models[0]), side_of(after))], "<b>", [[]])
    for text in (formats.FORMATS["markdown"](report, None), difference):
        page = rendered(text)
        assert all(name.strip() in page.text for name in NAMES[:5]) and "\x1b" not in text
        assert page.tags <= {"h2", "h3", "p", "code", "table", "thead", "tbody", "tr", "th", "td"}


def test_an_error_stays_text_in_every_format(session, write):
    source = NET.replace("WIDTH", "1").replace("return x", f"raise ValueError({' '.join(NAMES)!r})")
    report = session.profile(write(source))
    for page in (
        Page(formats.FORMATS["html"](report, None)),
        rendered(formats.FORMATS["markdown"](report, None)),
    ):
        assert NAMES[3] in page.text and page.tags.isdisjoint({"script", "img", "a"})
    (row,) = csv.DictReader(formats.FORMATS["csv"](report, None).splitlines())
    assert NAMES[3] in row["note"] and row["flops"] == ""


def test_the_command_saves_by_the_files_ending(write, tmp_path, capsys):
    source, saved = str(write(NET.replace("WIDTH", "1"))), [tmp_path / name for name in ("a.json", "a.HTML")]
    assert main(["profile", source, "--format", "csv", *(f"--output={path}" for path in saved)]) == 0
    assert capsys.readouterr().out.startswith('"model","kind"')
    assert json.loads(saved[0].read_text())["models"][0]["total"]["macs"] == 6 * 2 * 16
    assert saved[1].read_text(encoding="utf-8").startswith("<!DOCTYPE html>")
    assert main(["profile", source, "--output", source]) == 2
    assert (
        "must end in one of" in capsys.readouterr().err and "class Net" in (tmp_path / "model.py").read_text()
    )
