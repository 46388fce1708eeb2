"""Installs FlopLens outside the checkout, beside torch and nothing that only the tests need."""

import json
import subprocess
import sys
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from lspclient import Buffer, Editor
from waiting import until

ROOT = Path(__file__).parents[2]
NEEDED = ["torch", "cattrs", "msgpack", "pathspec", "platformdirs", "pygls", "rich"]
TRAIN = """
model = nn.Linear(8, 4).cuda()
optimizer = torch.optim.SGD(model.parameters())
for step in range(99):
    model(torch.randn(2, 8).cuda()).sum().backward()
    optimizer.step()
"""


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", *map(str, arguments)], check=True, capture_output=True)


def needed(name, found):
    """That distribution, with all that it requires here."""
    if name not in found:
        found[name] = metadata.distribution(name)
        for requirement in map(Requirement, found[name].requires or ()):
            if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
                needed(requirement.name, found)
    return found


def environment(folder, packages):
    """Links them from this environment, since torch is too large to copy."""
    venv.create(folder, symlinks=True)
    (site,) = folder.glob("lib/*/site-packages")
    found = {}
    for package in packages:
        needed(package, found)
    for distribution in found.values():
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(distribution.locate_file(top))
    return folder / "bin"


def counts_in_an_editor(command, write, folder):
    editor = Editor(folder, command)
    try:
        buffer = Buffer(editor, write((ROOT / "samples" / "transformer.py").read_text(), header=False))
        assert until(lambda: "124M params" in buffer.lens("class GPT"))
        assert buffer.request("measure", name="GPT") == {"error": None}
        script = Buffer(editor, write(TRAIN, "train.py"))
        assert script.request("run", command="train.py", cwd=str(folder))["error"] is None
        assert "Fits" in script.lens("import torch")
    finally:
        editor.close()


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_package(source, write, tmp_path, tmp_path_factory):
    scripts = environment(tmp_path_factory.mktemp("environment"), NEEDED)
    pip("wheel", "--no-deps", "--wheel-dir", scripts, ROOT if source == "wheel" else f"git+{ROOT.as_uri()}")
    pip("--python", scripts / "python", "install", "--no-deps", *scripts.glob("*.whl"))
    model = write("class Net(nn.Linear): pass", "net.py")
    command = [scripts / "floplens", "profile", model, "--model=Net(8, 4)", "--json", "--output=page.html"]
    done = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    assert json.loads(done.stdout)["models"][0]["total"]["macs"] == 8 * 4
    assert "<style>" in (tmp_path / "page.html").read_text()
    command = [scripts / "floplens", "run", "--json", write(TRAIN, "train.py")]
    done = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    assert json.loads(done.stdout)["run"]["stages"][0]["cost"]["macs"] == 2 * 2 * 8 * 4
    counts_in_an_editor([scripts / "floplens", "serve"], write, tmp_path)


def test_the_extensions_server_needs_only_torch(write, tmp_path, tmp_path_factory):
    subprocess.run(["node", "scripts/package.mjs"], cwd=ROOT, check=True, capture_output=True)
    assert (ROOT / "dist" / "floplens.vsix").stat().st_size < 3_000_000
    scripts = environment(tmp_path_factory.mktemp("environment"), ["torch"])
    counts_in_an_editor([scripts / "python", ROOT / "build/extension/bundled/serve.py"], write, tmp_path)
