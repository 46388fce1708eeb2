"""What is typed or picked for a model fixes only that, and belongs to the model."""

from waiting import until

GPT = """
    from dataclasses import dataclass

    @dataclass
    class Config:
        width: int = 16
        vocabulary: int = 100

    class Net(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.table = nn.Embedding(config.vocabulary, config.width)
            self.head = nn.Linear(config.width, config.vocabulary, bias=False)

        def forward(self, ids, targets=None):
            hidden = self.table(ids)
            if targets is None:
                return self.head(hidden[:, -1])
            return F.cross_entropy(self.head(hidden).flatten(0, 1), targets.flatten())

    class Other(nn.Module):
        def forward(self, x):
            return x + 1
"""
BENCH = """
    from model import Config, Net

    model = Net(Config(width=32))
    model(torch.randint(100, (2, 8)), torch.randint(100, (2, 8)))
"""
PARTS = """
    class Block(nn.Module):
        def __init__(self, channels=3):
            super().__init__()
            self.conv = nn.Conv2d(channels, 8, 1, bias=False)

        def forward(self, x):
            return self.conv(x)
"""
WHOLE = """
    from parts import Block

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.block = Block(3)

        def forward(self, x):
            return self.block(x)
"""


def macs(buffer):
    buffer.settled()
    return buffer.request("view", name="Net")["total"]["macs"]


def write_comment(buffer):
    comment, lines = buffer.request("scenarios", name="Net")["comment"], buffer.text.splitlines(keepends=True)
    lines[comment["line"] : comment["line"] + comment["replaces"]] = [comment["text"]]
    buffer.set("".join(lines))


def test_a_typed_shape_keeps_the_labels_and_leaves_the_constructor_to_the_code(show, write, commit):
    bench, buffer = show(BENCH, "bench.py"), show(GPT)
    commit()
    buffer.request("setScenario", name="Net", input="12x64")
    assert macs(buffer) == 12 * 64 * 32 * 100
    bench.type("width=32", "width=64")
    buffer.counted("(+100%)")
    assert macs(buffer) == 12 * 64 * 64 * 100


def test_the_classs_own_defaults_are_offered(show, write):
    write(BENCH, "bench.py")
    buffer = show(GPT)
    buffer.counted()
    assert "bench" in buffer.hover("class Net")
    (own,) = [c for c in buffer.request("scenarios", name="Net")["choices"] if "own defaults" in c["detail"]]
    buffer.request("setScenario", name="Net", model=own["model"], input="")
    buffer.type("width: int = 16", "width: int = 20")
    buffer.counted("4.00K params")


def test_a_typed_constructor_and_a_typed_input_keep_each_other(show, write):
    write(BENCH, "bench.py")
    buffer = show(GPT)
    buffer.request("setScenario", name="Net", input="3x5")
    assert "Python" in buffer.request("setScenario", name="Net", model="Net(")["error"]
    buffer.request("setScenario", name="Net", model="Net(Config(7))")
    assert macs(buffer) == 3 * 5 * 7 * 100
    buffer.request("setScenario", name="Net", input="3x6")
    assert macs(buffer) == 3 * 6 * 7 * 100
    buffer.request("setScenario", name="Net")
    assert macs(buffer) == 2 * 8 * 32 * 100


def test_a_choice_outlasts_the_tab_and_another_classs_comment(show):
    buffer = show(GPT)
    buffer.request("setScenario", name="Net", input="3x5")
    buffer.type("class Other", "# floplens: Other()(torch.randn(9))\nclass Other")
    buffer.counted("3×5")
    buffer.close()
    show(buffer.path).counted("3×5")


def test_a_second_comment_replaces_the_first(show):
    buffer = show(GPT)
    for shape in ("3x5", "4x6"):
        buffer.request("setScenario", name="Net", input=shape)
        buffer.counted(shape.replace("x", "×"))
        write_comment(buffer)
        buffer.counted(shape.replace("x", "×"))
        assert buffer.text.count("# floplens:") == 1
        if "setup" not in buffer.text:
            buffer.type("class Net", "# floplens.setup: model.half()\nclass Net")
    assert buffer.text.count("model.half()") == 1


def test_a_choice_and_a_pin_hold_in_the_models_other_files(show):
    parts, whole = show(PARTS, "parts.py"), show(WHOLE)
    parts.counted("224 (guessed)", "class Block")
    whole.request("setScenario", name="Net", input="4x3x64x95")
    parts.counted("4×3×64×95 | ", "class Block")
    assert whole.request("pin", pinned=True) == {"error": None}
    whole.close()
    parts.type("channels, 8", "channels, 16")
    assert "4×3×64×95" in parts.counted("(+100%)", "class Block")
    parts.request("pin", pinned=False)
    until(lambda: "(+" not in parts.lens("class Block"))


SIZED = """
class Net(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.fc = nn.Linear(width, width, bias=False)

    def forward(self, x):
        return self.fc(x)
"""


def test_the_picker_has_the_authors_variants_by_their_names(show, write):
    write("import sys, json\nfrom model import Net\nnet = Net(**json.load(open(sys.argv[1])))", "train.py")
    write("python train.py configs/base.json", "README.md")
    for name, width in (("tiny", 10), ("base", 100)):
        write(f'{{"width": {width}}}', f"configs/{name}.json")
    buffer = show(SIZED)
    buffer.counted("10.0K params")
    assert "README.md#L1" in buffer.hover("class Net")
    assert [each["name"] for each in buffer.request("scenarios", name="Net")["variants"]] == ["base", "tiny"]
    assert buffer.request("setScenario", name="Net", variant="tiny") == {"error": None}
    buffer.counted("100 params")
    buffer.request("setScenario", name="Net")
    buffer.counted("10.0K params")


def test_invented_sizes_are_asked_for_in_the_place_of_figures(show):
    buffer = show(SIZED)
    until(lambda: "Give width to see figures" in buffer.lens("class Net"))
    assert "params" not in buffer.lens("class Net") and not buffer.hint("self.fc(x)")
    buffer.request("setScenario", name="Net", model="Net(10)")
    buffer.counted("100 params")


def test_a_variable_that_holds_a_model_has_a_lens(show):
    assert show("model = nn.Sequential(nn.Linear(5, 7))").counted(piece="model =").count("42 params") == 1
