"""What lenses, hints and bars say first, and how much room they take."""

import re

import pytest

from floplens.analysis.model import Trial
from floplens.lsp import hints, labels, questions
from waiting import until

NET = """
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.up = nn.Linear(400, 1200, bias=False)
            self.down = nn.Linear(1200, 400, bias=False)

        def forward(self, x):
            x = self.up(x)
            x = torch.relu(x)
            return self.down(x)

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.block = Block()
            self.head = nn.Linear(400, 100, bias=False)

        def forward(self, x):
            hidden = self.block(x)
            return self.head(hidden)
"""


def given(shape, source=NET):
    return source.replace("class Net", f"# floplens: Net()(torch.randn({shape}))\n    class Net")


@pytest.mark.parametrize("train", [False, True])
def test_a_lens_keeps_to_a_laptops_width_unless_its_figures_are_chosen(show, editor, train):
    editor.configure(train=train)
    buffer = show(given("16, 128, 64, 400"))
    lens = buffer.counted("up to batch" if train else "FLOPs")
    assert lens.startswith("16×128×64×400 | ") and re.search(r"FLOPs.* on H100.* \| ▶ Profile$", lens)
    assert len(lens.removesuffix(" | ▶ Profile")) <= 84
    editor.configure(train=train, metrics=["params", "flops", "macs", "memory", "time", "dmas"])
    assert re.search("params.*FLOPs.*MACs.*peak.*on H100.*DMAs", buffer.counted("DMAs"))


def test_a_problem_comes_first_and_the_input_next(show, editor):
    editor.configure(target="t4")
    buffer = show(given("4_000_000, 400"))
    assert buffer.counted().startswith("⚠ Does not fit | 4000000×400 | ")
    buffer.type("hidden = ", "assert not x.ndim, 'Something is wrong. ' * 20\n        hidden = ")
    lens = buffer.counted("Fails")
    assert lens.startswith("⚠ Fails: AssertionError: Something is wrong.")
    assert lens[:82].endswith("… | 4000000×400")


@pytest.mark.parametrize(
    ("code", "comment"),
    [
        ("    y = f(x)", "  # (B, T) # twice"),
        ("    y = f(x['#'], \"it's #1\")", ""),
        ("    y = f('🙂#', (x,", " # it's open"),
        ("        x))", "  # it closes"),
        ('    y = f("""a # b', ""),
    ],
)
def test_a_hint_stands_before_a_comment(code, comment):
    assert hints.code_of(code + comment) == code


def test_bars_have_each_lines_share_and_the_costliest_are_those_that_do_the_work(show):
    buffer = show(given("8, 400"))
    buffer.counted()
    whole = 2 * (2 * 400 * 1200 + 400 * 100) + 1200
    assert buffer.request("shares") == [
        {"line": buffer.line(piece), "share": pytest.approx(flops / whole), "is_costliest": is_costliest}
        for piece, flops, is_costliest in [
            ("self.up(x)", 2 * 400 * 1200, True),
            ("self.down(x)", 2 * 400 * 1200, True),
            ("self.block(x)", 4 * 400 * 1200 + 1200, False),
            ("self.head(hidden)", 2 * 400 * 100, False),
        ]
    ]


def test_after_a_profile_shares_are_of_the_time_which_names_its_device(show, editor, tmp_path):
    editor.configure(device="cpu")
    waiting = "x = torch.relu(x); x.is_cuda or time.sleep(0.05)"
    buffer = show("\n    import time" + given("8, 400").replace("x = torch.relu(x)", waiting))
    buffer.counted()
    assert buffer.hint("self.up(x)") == "8×1200 · 7.68 MFLOPs · 48% of FLOPs"
    editor.progress.clear()
    editor.start("floplens/measure", uri=buffer.uri, name="Net")
    assert buffer.request("measure", name="Net") == {"error": None}
    until(lambda: any(each["message"] == "Done" for each in editor.progress))
    assert sum(each["message"] == "Timing layers and lines" for each in editor.progress) == 1

    assert re.fullmatch(r"8×1200 · [\d.]+ ms on CPU · \d+% of time", buffer.hint("torch.relu"))
    assert all("measured on CPU" in buffer.lens(piece) for piece in ("class Net", "class Block", "self.up ="))
    view = buffer.request("view")
    lines = {line["text"]: line for line in view["lines"]}
    costliest = max(lines, key=lambda text: lines[text]["own"]["measured_s"] or 0)
    assert (view["yardstick"], costliest) == ("measured_s", waiting)
    assert buffer.line(waiting) in [each["line"] for each in buffer.request("shares") if each["is_costliest"]]


@pytest.mark.parametrize(
    ("name", "short"),
    [
        ("NVIDIA GeForce RTX 4090", "RTX 4090"),
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("NVIDIA A100-SXM4-80GB", "A100"),
    ],
)
def test_a_device_has_a_short_name(name, short):
    assert labels.device(name) == short


STACK = """
    # floplens: Net()(torch.randn(2, 3, 8, 8))
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(
                nn.Sequential(
                    nn.Conv2d(3, 16, 3),
                    nn.ReLU(),
                ),
                nn.MaxPool2d(2),
                nn.Conv2d(16, 20, 1),
                nn.Flatten(),
                nn.Linear(180, 50),
                nn.Tanh(),
            )
            self.head = nn.Linear(50, 10)

        def forward(self, x):
            x = self.body(x)
            return self.head(x)
"""


@pytest.mark.parametrize(
    ("right", "wrong", "maker", "words"),
    [
        ("2d(16,", "2d(15,", "Conv2d(3,", "2×16×3×3 comes from body.0.0 (Conv2d 3→16 k3)"),
        ("(180,", "(100,", "Flatten", "2×180 comes from body.3 (Flatten), which turns 2×20×3×3 into 2×180"),
        ("(50, 10)", "(60, 10)", "Linear(180", "2×50 comes from body.4 (Linear 180→50)"),
    ],
)
def test_a_shape_error_names_the_layer_of_a_sequential_that_set_the_size(show, right, wrong, maker, words):
    buffer = show(STACK.replace(right, wrong))
    (diagnostic,) = until(buffer.diagnostics)
    origin = diagnostic["relatedInformation"][0]
    assert origin["location"]["range"]["start"]["line"] == buffer.line(maker)
    assert origin["message"].startswith(words)
    assert buffer.request("view")["origins"][0]["place"]["line"] == buffer.line(maker)


@pytest.mark.parametrize(
    ("error", "told"),
    [
        ("AssertionError: Too long\nfor it", "The code fails: Too long"),
        ("AssertionError", "The code fails"),
        ("table cannot take 2048. IndexError: out of range", "table cannot take 2048: out of range"),
        ("No value fits", "No value fits"),
    ],
)
def test_a_trial_that_fails_is_told_in_a_sentence(error, told):
    assert questions.shown(Trial("length 512", 512, error=error))["error"] == told
