import json
import subprocess

import pytest

from floplens.cli import main
from floplens.compare import budgets
from floplens.compare.changes import Comparison, Side
from floplens.compare.matching import Node

NET = """
    from sizes import WIDTH

    class Net(nn.Module):
        def __init__(self, classes):
            super().__init__()
            self.body = nn.Sequential(nn.Linear(8, WIDTH), nn.Linear(WIDTH, 8))
            self.head = nn.Linear(8, classes)

        def forward(self, x):
            return self.head(self.body(x))

    if __name__ == "__main__":
        Net(10)(torch.randn(2, 8))
"""


def macs(width=16, classes=10, batch=2):
    return batch * (2 * 8 * width + 8 * classes)


@pytest.fixture
def diff(write, commit, capsys, session, monkeypatch):
    """In a repository whose one commit has NET."""
    monkeypatch.setattr("floplens.compare.command.Session", lambda: Borrowed(session))
    write("import json\nWIDTH = json.load(open('sizes.json'))['width']", "sizes.py")
    write('{"width": 16}', "sizes.json")
    path = write(NET)
    commit()

    def run(*arguments, status=0, source=path):
        assert main(["diff", str(source), *map(str, arguments)]) == status
        output = capsys.readouterr()
        return json.loads(output.out)["models"][0] if "--json" in arguments else output.out + output.err

    return run


class Borrowed:
    def __init__(self, session):
        self.session = session

    def __enter__(self):
        return self.session

    def __exit__(self, *exception):
        pass


def figures(model):
    return model["before"]["macs"], model["after"]["macs"]


def test_a_change_of_configuration_shows(diff, write):
    assert "No layer has changed" in diff()
    write('{"width": 32}', "sizes.json")
    assert figures(diff("--json")) == (macs(), macs(width=32))


def test_the_earlier_model_has_its_own_arguments_and_the_present_input(diff, write):
    write(NET.replace("Net(10)(torch.randn(2, 8))", "Net(20)(torch.randn(5, 8))"))
    model = diff("--json")
    assert figures(model) == (macs(batch=5), macs(classes=20, batch=5))
    assert [(change["status"], change["label"]) for change in model["changes"]] == [("changed", "head")]
    assert figures(diff("--json", "--model", "Net(7)")) == (macs(classes=7, batch=5),) * 2


def test_revisions_are_compared_whatever_is_on_disk(diff, write, commit, tmp_path):
    write(NET.replace("from sizes import WIDTH", "WIDTH = 64"))
    (tmp_path / "sizes.py").unlink()
    commit()
    write("this is no Python")
    for revisions in (["HEAD~1", "HEAD"], ["HEAD~1..HEAD"], ["HEAD~1...HEAD"]):
        assert figures(diff(*revisions, "--json")) == (macs(), macs(width=64))
    assert "has no revision nowhere" in diff("nowhere", status=2)
    assert "It fails" in diff(status=1)
    assert subprocess.check_output(["git", "status", "--short"], cwd=tmp_path) == b" M model.py\n"


def test_a_budget_fails_the_command(diff, write):
    write('{"width": 32}', "sizes.json")
    assert "+76%" in diff("--budget", "macs=+80%", "--budget", "params=1K")
    assert "is over the budget macs=+5%" in diff("--budget", "macs=+5%", status=1)
    assert "Did you mean flops" in diff("--budget", "flop=1G", status=2)


def test_a_new_file_has_nothing_to_grow_from(diff, write):
    assert "It is new" in diff("--budget", "flops=+1%", source=write(NET, "other.py"))


@pytest.mark.parametrize("how", ["renamed", "moved", "renamed and moved", "wrapped"])
def test_a_model_under_a_new_name_is_held_to_its_budget(diff, write, tmp_path, how):
    source = NET.replace("Net(10)", "Net(100)")
    if "moved" in how:
        (tmp_path / "model.py").unlink()
    if "renamed" in how:
        source = source.replace("Net", "Classifier")
    if how == "wrapped":
        wrapper = """
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.nets = nn.ModuleList([Net(10), Net(10)])

        def forward(self, x):
            return self.nets[0](x) + self.nets[1](x)

    if __name__"""
        source = NET.replace("Net(10)(", "Twice()(").replace("\n    if __name__", wrapper)
    path = write(source, "nets/other.py" if "moved" in how else "model.py")
    model = diff("--json", "--budget", "macs=+5%", status=1, source=path)
    assert model["before"]["macs"] == macs() and "is over the budget" in model["breaches"][0]


@pytest.mark.parametrize("name", ["sizes.yaml", "SIZES.YML", "sizes.conf"])
def test_a_configuration_of_any_name_is_compared_as_it_was(diff, write, commit, name):
    write(f"import yaml\nWIDTH = yaml.safe_load(open({name!r}))['width']", "sizes.py")
    write("width: 16", name)
    commit()
    write("width: 64", name)
    assert figures(diff("--json", "--budget", "macs=+5%", status=1)) == (macs(), macs(width=64))


def test_a_change_that_the_counts_cannot_see_fails_the_budget(diff, write, commit, tmp_path):
    write(f"import json\nWIDTH = json.load(open({str(tmp_path / 'sizes.json')!r}))['width']", "sizes.py")
    write("classes: 10\nepochs: 3", "job.yaml")
    commit()
    write("classes: 10\nepochs: 30", "job.yaml")
    diff("--budget", "macs=+5%")
    write("classes: 40\nepochs: 3", "job.yaml")
    assert "job.yaml changes classes" in diff("--budget", "params=1M", status=1)
    write('{"width": 64}', "sizes.json")
    assert "reads sizes.json as it is now" in diff("--budget", "macs=+5%", status=1)


def test_operators_without_a_formula_fail_a_budget_on_work(diff, write):
    operator = """
    @torch.library.custom_op("budget::mix", mutates_args=())
    def mix(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    mix.register_fake(lambda x: torch.empty_like(x))
    """
    write(operator + NET.replace("self.body(x)", "mix(self.body(x))"))
    for budget in ("flops=+5%", "macs=1G", "time=1s"):
        assert "There is no formula for budget" in diff("--budget", budget, status=1)
    diff("--budget", "params=+0%")


def test_each_of_several_models_is_compared(diff, write):
    write('{"width": 32}', "sizes.json")
    shown = diff("--model", "Net(1000)", "--model", "Net(3)", "--budget", "macs=+50%", status=1)
    large, small = shown.split("### `Net(3)`")
    assert "### `Net(1000)`" in large and "Over budget" not in large and "Over budget" in small


def test_saved_reports(diff, write, session, tmp_path):
    def save(name, **options):
        return write(json.dumps(session.profile(tmp_path / "model.py", **options).to_dict()), name)

    old, other_input = save("old.json"), save("other.json", input="3x8")
    write('{"width": 32}', "sizes.json")
    assert figures(diff(save("new.json"), "--json", source=old)) == (macs(), macs(width=32))
    assert figures(diff(old, "--json")) == (macs(), macs(width=32))
    assert "The input was 3×8, and is now 2×8" in diff(other_input, "--budget", "flops=+90%", status=1)
    assert "is not a report" in diff(tmp_path / "sizes.json", status=2)
    assert "cannot be read" in diff(write("{", "cut.json"), status=2)


def changes(before, after):
    """Each layer is `name:size`."""

    def side(layers):
        nodes = [
            Node(name, "L", f"L {n}", int(n), int(n)) for name, n in (x.split(":") for x in layers.split())
        ]
        total = sum(node.params for node in nodes)
        return Side("Net", "", None, {}, {}, [Node("", "Net", "Net", total, total), *nodes], ())

    return {f"{c.status} {c.label} {c.flops:+}" for c in Comparison(side(before), side(after)).changes}


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ("0:1 1:2 2:3", "0:9 1:1 2:2 3:3", {"added 0 +9"}),
        ("0:1 1:2 2:3", "0:1 1:3", {"removed 1 -2"}),
        ("0:1 1:2 2:3", "0:2 1:3 2:7", {"removed 0 -1", "added 2 +7"}),
        ("0:1 1:2 2:3", "0:1 1:5 2:3", {"changed 1 +3"}),
        ("0:4 1:4", "0:4 1:4 2:4 3:4", {"added * +8"}),
        ("fc1:1 fc2:2", "fc1:1 fc2:8 fc3:2", {"added fc2 +8"}),
        ("fc1:1 fc2:2", "fc1:2 fc2:4", {"changed fc1 +1", "changed fc2 +2"}),
        ("q:1 k:1 v:1", "v:1 k:2 q:1", {"changed k +1"}),
        ("head:5", "classifier:5", set()),
    ],
)
def test_only_the_layers_that_changed_are_marked(before, after, expected):
    assert changes(before, after) == expected


@pytest.mark.parametrize(
    ("written", "amount"),
    [
        ("params=1.5B", 1.5e9),
        ("FLOPs = 2 GFLOPs", 2e9),
        ("peak=2GiB", 2**31),
        ("peak=2GB", 2e9),
        ("time=5ms", 0.005),
    ],
)
def test_the_units_of_a_budget(written, amount):
    assert budgets.parse(written).amount == amount
