"""A model is the one that plain Python would build, whatever was built before it."""

import subprocess
import sys
import textwrap

import pytest

NET = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(8, {width}, bias=False)

    def forward(self, x):
        return self.fc(x)
"""
CONFIG = """
    import json

    class Config:
        width = 2

        def load(self, path):
            self.__dict__.update(json.load(open(path)))

    config = Config()
    WIDTH = 2

    def set_width(width):
        global WIDTH
        WIDTH = width
"""


def models(session, path, *arguments, **options):
    return session.profile(path, *arguments, **options).to_dict()["models"]


@pytest.mark.parametrize(
    ("top", "width"),
    [
        ("from settings import config\nconfig.load('configs/a.json')", "config.width"),
        ("width = 2\nexec(open('configs/a.py').read())", "width"),
        ("import settings\nsettings.set_width(7)", "settings.WIDTH"),
        ("SIZES = {'a': 2}\nalias = SIZES\nalias['a'] = 7", "SIZES['a']"),
        ("SIZES = [2]\ndef grow(sizes):\n    sizes.append(5)\ngrow(SIZES)", "sum(SIZES)"),
        ("import os\nos.environ['WIDTH'] = '7'", "int(os.getenv('WIDTH', 2))"),
        ("import settings\nimport patches", "settings.config.width"),
        ("import settings\nsetattr(settings.Config, 'width', 7)", "settings.config.width"),
        ("import random\nrandom.seed(3)", "random.randrange(1, 1000)"),
    ],
)
def test_the_top_level_has_the_effect_that_an_import_gives_it(session, write, tmp_path, top, width):
    write(CONFIG, "settings.py", header=False)
    write("import settings\nsettings.config.width = 7", "patches.py", header=False)
    write('{"width": 7}', "configs/a.json")
    write("width = 7", "configs/a.py", header=False)
    path = write(top + NET.format(width=width), "nets/a.py")
    # Without torch, which would only take time.
    plain = subprocess.check_output([sys.executable, "-B", "-c", f"{top}\nprint({width})"], cwd=tmp_path)
    (model,) = models(session, path, "Net()", "1x8")
    assert (model["total"]["params"], model["assumptions"]) == (8 * int(plain), [])


def test_a_skipped_line_that_may_matter_is_named(session, write):
    top = """
        import urllib.request
        SIZES = {"width": 2}
        SIZES.update(eval(urllib.request.urlopen("http://sizes.invalid").read()))
    """
    path = write(textwrap.dedent(top) + NET.format(width="SIZES['width']"))
    (model,) = models(session, path, "Net()", "1x8")
    lines = [note["line"] for note in model["assumptions"]] + [model["error"] and model["error"]["line"]]
    assert 7 in lines


@pytest.mark.parametrize(
    "shared",
    [
        "def width(seen=[]):\n    seen.append(1)\n    return len(seen)",
        "class Tally:\n    n = 0\ndef width():\n    Tally.n += 1\n    return Tally.n",
        "import itertools\nwidth = itertools.count(1).__next__",
        "import functools\n@functools.cache\ndef table(): return []\n"
        "def width():\n    table().append(1)\n    return len(table())",
        "from settings import config\ndef width():\n    config.width *= 2\n    return config.width // 4",
        "import os\ndef width():\n    os.environ['Z9'] = os.getenv('Z9', '') + 'x'\n"
        "    return len(os.environ['Z9'])",
        "import os\ndef width():\n    print(end='x', file=open('n', 'a'), flush=True)\n"
        "    return os.path.getsize('n')",
    ],
)
def test_no_trial_and_no_other_model_leaves_a_mark(session, write, shared):
    write(CONFIG, "settings.py", header=False)
    source = NET.format(width="width()")
    counted = models(session, write(shared + source + source.replace("Net", "Second")))
    assert [model["total"]["params"] for model in counted] == [8, 8]


@pytest.mark.parametrize(
    "statement",
    [
        "nn.modules.module.register_module_forward_hook(lambda module, args, out: out @ out.T @ out)",
        "torch.set_default_dtype(torch.float16)",
        "nn.Linear.forward = lambda self, x: x",
    ],
)
def test_what_one_model_does_to_torch_does_not_reach_the_next(session, write, statement):
    plain = NET.format(width=4)
    (alone,) = models(session, write(plain))
    first = plain.replace("Net", "First").replace("self.fc =", f"{statement}\n        self.fc =")
    after = {model["name"]: model for model in models(session, write(first + plain))}["Net"]
    assert (after["total"], after["memory"]["peak_bytes"]) == (alone["total"], alone["memory"]["peak_bytes"])


def test_what_can_be_registered_only_once_still_gives_each_model_a_clean_state(session, write):
    top = """
        import itertools
        width = itertools.count(1).__next__
        library = torch.library.Library("only_once", "DEF")
        library.define("twice(Tensor x) -> Tensor")
        library.impl("twice", lambda x: x + x, "CompositeImplicitAutograd")
    """
    source = NET.format(width="width()").replace("self.fc(x)", "torch.ops.only_once.twice(self.fc(x))")
    counted = models(session, write(textwrap.dedent(top) + source + source.replace("Net", "Second")))
    assert [model["total"]["params"] for model in counted] == [8, 8]


@pytest.mark.parametrize(
    ("between", "expected"),
    [
        ("for p in model.parameters():\n    p.requires_grad = False\nmodel(x)", {"trainable_params": 0}),
        ("model.fc = nn.Linear(8, 100, bias=False)\nmodel(x)", {"params": 800}),
        ("model = model.half()\nmodel(x.half())", {"bytes_written": 2 * 64 * 2}),
        (
            "with torch.autocast('cuda', torch.bfloat16):\n    model(x)",
            {"bytes_written": (2 * 8 + 8 * 64 + 2 * 64) * 2},
        ),
        (
            "from peft import LoraConfig, get_peft_model\n"
            "model = get_peft_model(model, LoraConfig(r=2, target_modules=['fc']))\nmodel(x)",
            {"trainable_params": 2 * (8 + 64)},
        ),
    ],
)
def test_what_the_script_does_before_the_call_is_part_of_the_scenario(session, write, between, expected):
    write(f"from model import Net\nmodel = Net().cuda()\nx = torch.randn(2, 8).cuda()\n{between}", "train.py")
    (model,) = models(session, write(NET.format(width=64)))
    assert model["scenario"]["origin"] == "found"
    assert {name: model["total"][name] for name in expected} == expected


@pytest.mark.parametrize("kind", ["files", "folders"])
def test_a_crowd_of_data_does_not_hide_the_authors_call(session, write, tmp_path, kind):
    for number in range(5100):
        folder = tmp_path / "data" / (str(number) if kind == "folders" else "")
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.json").write_text("{}")
    path = write(NET.format(width="width").replace("(self):", "(self, width=2):"))
    assert "stopped at its limit of 5,000" in models(session, path)[0]["assumptions"][0]["message"]
    train = write("from model import Net\nNet(50)(torch.randn(1, 8))", "tools/deep/train.py")
    assert models(session, path)[0]["total"]["params"] == 8 * 50
    train.unlink()
    write("data/\r\n", ".gitignore")
    assert models(session, path)[0]["assumptions"] == []
