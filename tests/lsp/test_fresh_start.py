"""After any history, the figures are those of a server that has seen only the outcome."""

import random
import re
import shutil

import pytest

from lspclient import Buffer, Editor

FILES = {
    "parts.py": """
        import json
        DEPTH = json.load(open("depth.json"))

        class Block(nn.Module):
            def __init__(self, width=8):
                super().__init__()
                self.layers = nn.Sequential(*(nn.Linear(width, width) for _ in range(DEPTH)))

            def forward(self, x):
                return self.layers(x)
    """,
    "model.py": """
        from parts import Block

        class Net(nn.Module):
            def __init__(self, width=16):
                super().__init__()
                self.stem = nn.Conv1d(3, width, 1)
                self.block = Block(width)

            def forward(self, x):
                return self.block(self.stem(x).mean(-1))

        class Head(nn.Module):
            def __init__(self):
                super().__init__()
                self.fc = nn.Linear(12, 2)

            def forward(self, x):
                # x: (5, 4, features)
                return self.fc(x)
    """,
    "train.py": """
        from model import Net
        net = Net(width=24)
        net(torch.randn(6, 3, 10))
    """,
    "depth.json": "2",
}
NUMBERS = r"(?<=width=)\d+|(?<=Linear\()\d+|(?<=randn\()\d+|(?<=x: \()\d+|^\d+$"
CHOICES = [{"input": "7x3x9"}, {"input": "2x3x50"}, {"model": "Net(5)"}, {"model": "Net(11)"}, {}]
MODELS = ("model.py", "parts.py")


def edited(source, chance):
    number = chance.choice(list(re.finditer(NUMBERS, source)))
    return source[: number.start()] + str(chance.randrange(2, 9)) + source[number.end() :]


def shown(buffer):
    hints = buffer.ask("inlayHint", range={**buffer.span("import"), "end": {"line": 99, "character": 0}})
    return buffer.settled(), [hint["label"] for hint in hints], buffer.request("view")["scenario"]["input"]


@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (0, 2))])
def test_a_history_leaves_no_mark(editor, write, tmp_path, tmp_path_factory, seed):
    chance, paths = random.Random(seed), {name: write(source, name) for name, source in FILES.items()}
    buffers, choices, other = {}, [], Editor(tmp_path_factory.getbasetemp())

    def opened(name):
        return buffers.get(name) or buffers.setdefault(name, Buffer(editor, paths[name]))

    def act():
        name, action = (
            chance.choice(list(paths)),
            chance.choice("edit edit break save close choose wait".split()),
        )
        if name.endswith(".json") or (action == "save" and name not in buffers):
            paths[name].write_text(edited(paths[name].read_text(), chance))
            editor.file_changed(paths[name])
        elif action in ("edit", "break"):
            source = edited(opened(name).text, chance)
            if action == "break":
                buffers[name].set(
                    source.replace(*chance.choice([("return ", ""), ("(x)", "(y)"), ("net", "(")]))
                )
            buffers[name].set(source)
        elif action == "save":
            buffers[name].save()
        elif action == "close" and name in buffers:
            buffers.pop(name).close()
        elif action == "choose":
            choices.append(chance.choice(CHOICES))
            opened("model.py").request("setScenario", name="Net", **choices[-1])
        else:
            opened(chance.choice(MODELS)).settled()

    try:
        for _ in range(4):
            for _ in range(10):
                act()
            copy = shutil.copytree(tmp_path, tmp_path_factory.mktemp("fresh") / "project")
            for name, buffer in buffers.items():
                (copy / name).write_text(buffer.text)
            fresh = {name: Buffer(other, copy / name) for name in MODELS}
            for choice in choices:
                fresh["model.py"].request("setScenario", name="Net", **choice)
            for name in MODELS:
                fresh[name].settled()
                opened(name).settled()
                assert shown(opened(name)) == shown(fresh[name])
            for buffer in fresh.values():
                buffer.close()
    finally:
        other.close()
        for buffer in buffers.values():
            buffer.close()
