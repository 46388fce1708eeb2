"""`[tool.floplens]`, and the editor's settings on top of it."""

import codecs

import pytest

from floplens.config import settings

NET = """
    class Net(nn.Linear):
        pass

    class Other(nn.Linear):
        pass
"""


def test_the_project_gives_settings_and_scenarios(session, write):
    project = """
        [tool.floplens]
        train = true
        precision = "BF16"

        [[tool.floplens.scenarios]]
        file = "models/net.py"
        scenario = "Net(8, 4)(torch.randn(2, 8))"

        [[tool.floplens.scenarios]]
        file = "models/net.py"
        class = "Other"
        scenario = "off"
    """
    file = write(project, "pyproject.toml")
    file.write_bytes(codecs.BOM_UTF8 + file.read_bytes().replace(b"\n", b"\r\n"))
    path = write(NET, "models/net.py")
    (model,) = session.profile(path).to_dict()["models"]
    assert (model["total"]["macs"], model["precision"], model["scenario"]["origin"]) == (
        2 * 64,
        "bf16",
        "given",
    )
    assert session.profile(path, train=False).to_dict()["models"][0]["total"]["macs"] == 64


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ("train = 'yes'", "true or false"),
        ("count-on = 'sav'", "Did you mean save?"),
        ("trian = true", "Did you mean train?"),
        ("timeout = ", "cannot be read"),
        ("scenarios = [{file = 'absent.py', scenario = 'Net()'}]", "absent.py does not exist"),
    ],
)
def test_a_mistake_is_named_with_its_place(session, write, entry, words):
    file = write(f"[project]\nname = 'x'\n[tool.floplens]\n{entry}\n", "pyproject.toml")
    with pytest.raises(ValueError, match=words) as raised:
        session.profile(write(NET))
    assert str(raised.value).startswith(f"{file}:4: ")


def test_names_in_the_editors_style_work_too():
    applied = settings.apply(
        settings.Settings(), {"countOn": "save", "LINE_HINTS": False, "exclude": ["vendor"]}
    )
    assert (applied.count_on, applied.line_hints, applied.mistakes) == ("save", False, [])
    assert applied.excludes("/work/vendor/a/b.py", "/work") and not applied.excludes(
        "/work/vendors.py", "/work"
    )
