"""Only the definitions that a model needs run, and they do no harm."""

import json
import os

import pytest
import torch

NET = """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(8, {width})

        def forward(self, x):
            {statement}
            return self.fc(x)
"""


def width_of(session, path):
    (model,) = session.profile(path, "Net()", "1x8").to_dict()["models"]
    assert model["error"] is None
    return model["total"]["macs"] // 8


@pytest.mark.parametrize(
    ("top", "width"),
    [
        ("WIDTH = 3\nOTHER = WIDTH\nWIDTH = OTHER + 2\nWIDTH *= 2\nprint(1 / 0)", 10),
        (
            "SIZES = {}\nfor n in (1, 2):\n    SIZES[n] = 3 * n\nSIZES.update(a=4)\n"
            "WIDTH = sum(SIZES.values())",
            13,
        ),
        ("try:\n    import absent\n    WIDTH = 1\nexcept ImportError:\n    WIDTH = 2", 2),
        ("import absent, math\nabsent.init()\nWIDTH = math.isqrt(49)\nwhile True:\n    WIDTH = 0", 7),
        ("def main():\n    global WIDTH\n    WIDTH = 5\n    raise SystemExit\nmain()", 5),
        ("if __name__ == '__main__':\n    WIDTH = 6\n    exit()", 6),
        ("def wide():\n    return 9\nWIDTH = globals()['wide']()", 9),
        ("from math import floor as pow\nWIDTH = pow(4.5)", 4),
        (
            "import argparse\np = argparse.ArgumentParser()\np.add_argument('data')\n"
            "g = p.add_argument_group('model')\ng.add_argument('--wi-dth', type=int, default='11')\n"
            "args = p.parse_args()\nargs.extra = 1\nWIDTH = args.wi_dth + args.extra",
            12,
        ),
    ],
)
def test_a_global_gets_the_value_that_the_script_would_give_it(session, write, top, width):
    path = write(NET.format(width="WIDTH", statement="pass"))
    path.write_text(f"{top}\n{path.read_text()}")
    assert width_of(session, path) == width


@pytest.mark.parametrize(
    ("name", "imports"),
    [
        ("pkg/models/net.py", "from ..sizes import WIDTH"),
        ("pkg/models/net.py", "from pkg import *"),
        ("scripts/net.py", "from library.sizes import WIDTH"),
        ("scripts/net.py", "from sibling import WIDTH"),
        ("scripts/net.py", "from .sibling import WIDTH"),
        ("net.py", "from timm import WIDTH"),
        (
            "other/net.py",
            "import sys, os\n    sys.path.append(os.path.dirname(__file__) + '/../scripts')\n"
            "    from sibling import WIDTH",
        ),
    ],
)
def test_project_imports_work_and_their_scripts_do_not_run(session, write, name, imports):
    for empty in ("pkg/models/__init__.py", "src/library/__init__.py"):
        write("", empty)
    write("from .sizes import *\nimport absent", "pkg/__init__.py")
    for sizes in ("pkg/sizes.py", "src/library/sizes.py", "scripts/sibling.py", "timm.py"):
        write("WIDTH = 21\nraise SystemExit", sizes)
    assert (
        width_of(session, write(f"\n    {imports}" + NET.format(width="WIDTH", statement="pass"), name)) == 21
    )


def test_a_file_runs_once_under_its_real_name_and_registries_fill(session, write):
    write("from . import blocks, net", "pkg/__init__.py")
    registry = """
        TABLE = {}
        def register(cls):
            assert cls.__name__ not in TABLE and cls.__module__.startswith("pkg.")
            TABLE[cls.__name__] = cls
            return cls
    """
    write(registry, "pkg/registry.py")
    write("from .registry import register\n@register\nclass Wide:\n    width = 17", "pkg/blocks.py")
    source = NET.format(width="TABLE['Wide'].width", statement="assert TABLE['Net'] is type(self)")
    start = "\n    from .registry import TABLE, register\n    @register"
    assert width_of(session, write(start + source, "pkg/net.py")) == 17


def test_a_module_that_an_installed_package_lacks_is_told_from_a_missing_package(check):
    check(
        """
        from torch._six import inf  #= error: `torch._six`, which this `torch` does not have

        class Net(nn.Module):
            def forward(self, x):
                return x.clamp(max=inf + 1)
        """,
        "Net()",
        "torch.randn(2)",
    )


def test_a_missing_package_is_named_only_if_the_model_needs_it(check):
    check(
        """
        from absent_types import Float
        from absent_registry import MODELS
        import absent_kernels  #= error: needs the package `absent_kernels`

        @MODELS.register_module()
        class Net(nn.Module):
            def forward(self, x: Float["batch"]):
                return absent_kernels.run(x)
        """,
        "Net()",
        "1x8",
    )


def test_pretrained_weights_are_neither_fetched_nor_read(check, tmp_path):
    torch.save({"table": torch.zeros(7, 512)}, tmp_path / "small.pt")
    model = check(
        """
        import timm
        from torchvision.models import resnet18

        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.a = resnet18(weights="DEFAULT")
                self.b = timm.create_model("resnet18", pretrained=True)
                self.c = torch.hub.load("pytorch/vision:v0.10.0", "resnet18", pretrained=True)
                self.a.load_state_dict(torch.load("absent.pt", map_location="cuda")["model"])
                self.table = nn.Embedding.from_pretrained(torch.load("small.pt")["table"])

            def forward(self, x):
                return self.a(x) + self.b(x) + self.c(x)
        """,
        "Net()",
        "1x3x224x224",
    )
    assert model["total"]["params"] == 3 * 11_689_512 + 7 * 512


def test_from_pretrained_uses_a_config_that_is_here_or_says_what_is_missing(check, write):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
    write(json.dumps({"model_type": "bert", **sizes}), "tiny/config.json")
    source = """
        from transformers import AutoModel

        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.bert = AutoModel.from_pretrained({})

            def forward(self, ids):
                return self.bert(ids, attention_mask=torch.ones_like(ids))
    """
    model = check(source.format("'tiny'"), "Net()", "1x10")
    assert model["total"]["macs"] == 10 * (4 * 32 * 32 + 2 * 32 * 64 + 2 * 10 * 32) + 32 * 32
    check(
        source.replace("{})", "'nobody/nothing')  #= error: hf download nobody/nothing config.json"),
        "Net()",
        "1x10",
    )


def test_user_code_sees_none_of_the_hosts_libraries(session, write):
    statement = "import sys; assert not {'pygls', 'rich'} & set(sys.modules) and os.getpid() != HOST"
    path = write(f"\n    import os\n    HOST = {os.getpid()}" + NET.format(width=4, statement=statement))
    with type(session)() as fresh:
        assert width_of(fresh, path) == 4
