"""The real daemon, typed into."""

import random
import sys
from pathlib import Path

import psutil
import torchvision

from lspclient import Buffer, Editor
from waiting import until

NET = """
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.mix = nn.Linear(100, 100, bias=False)
            self.act = nn.ReLU()

        def forward(self, x):
            return self.act(self.mix(x))

    # floplens: Net()(torch.randn(10, 20))
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = nn.Linear(20, 100, bias=False)
            self.blocks = nn.Sequential(Block(), Block())
            self.head = nn.Linear(100, 30, bias=False)

        def forward(self, x):
            hidden = self.blocks(self.stem(x))
            return self.head(hidden)
"""
GUESSED = NET.replace("# floplens: Net()(torch.randn(10, 20))", "")


def test_classes_layers_and_lines_get_their_figures(show):
    buffer = show(NET)
    assert buffer.counted().startswith("10×20 | 25.0K params | 502 KFLOPs | peak ")
    assert buffer.lens("class Net").endswith(" on H100 | ▶ Profile")
    assert buffer.lens("class Block").startswith("10×100 | 20.0K params | 402 KFLOPs, 80% of Net's | ~")
    assert " | all 2 | " in buffer.lens("class Block")
    assert buffer.lens("self.mix =").startswith("20.0K params | 400 KFLOPs | out 8.00 KiB | ~")
    assert buffer.lens("self.act =") == ""
    assert "2.00 KFLOPs" in buffer.hover("self.act =")
    assert buffer.hint("return self.head") == "10×30 · 60.0 KFLOPs · 12% of FLOPs"
    assert "| DMAs | 4.30K: input 1.00K · weights 3.00K · output 300 |" in buffer.hover("self.head =")
    assert "| Traffic | 15.6 KiB read · 1.17 KiB written |" in buffer.hover("return self.head")


def test_figures_follow_the_buffer_and_outlast_a_syntax_error(show):
    buffer = show(NET)
    buffer.counted()
    buffer.type("100, 30", "100, 50")
    assert "stale" in buffer.hint("return self.head") or "10×50" in buffer.hint("return self.head")
    until(lambda: "10×50" in buffer.hint("return self.head"))
    buffer.type("import torch\n", "import torch\nbroken = (\n\n")
    assert "542 KFLOPs" in buffer.lens("class Net") and "(stale)" in buffer.lens("class Net")
    assert buffer.hint("return self.head").endswith("stale")


def test_a_comment_moves_the_figures_without_a_new_trace(show, editor):
    buffer = show(NET)
    buffer.counted()
    before = editor.counts_started()
    buffer.type("class Block", "# A remark 🙂\n\n\nclass Block")
    buffer.type("self.head(hidden)", "self.head(hidden)  # 🙂")
    assert buffer.hint("return self.head").startswith("10×30 · 60.0 KFLOPs")
    (hint,) = buffer.ask("inlayHint", range=buffer.span("return self.head"))
    assert hint["position"]["character"] == len("        return self.head(hidden)")
    assert "stale" not in buffer.lens("class Net") and editor.counts_started() == before


def test_an_unsaved_import_counts(show):
    sizes = show("WIDTH = 30", "sizes.py")
    buffer = show("\n    from sizes import WIDTH" + NET.replace("100, 30", "100, WIDTH"))
    buffer.counted()
    sizes.type("30", "77")
    until(lambda: "10×77" in buffer.hint("return self.head"))


def test_a_shape_error_has_its_origins_and_a_quick_fix(show):
    buffer = show(NET.replace("100, 30", "9 * 10, 30"))
    (diagnostic,) = until(buffer.diagnostics)
    assert diagnostic["message"] == "head (Linear 90→30) expects 90 features, but got 100 in 10×100"
    assert (diagnostic["range"]["start"]["line"], diagnostic["severity"]) == (
        buffer.line("return self.head"),
        1,
    )
    origins = [related["location"]["range"]["start"]["line"] for related in diagnostic["relatedInformation"]]
    assert origins == [buffer.line("return self.act"), buffer.line("self.head =")]
    assert buffer.hint("hidden =").startswith("10×100") and buffer.hint("return self.head") == ""
    (fix,) = buffer.ask("codeAction", range=diagnostic["range"], context={"diagnostics": []})
    (edit,) = fix["edit"]["changes"][buffer.uri]
    line = buffer.text.split("\n")[edit["range"]["start"]["line"]]
    buffer.type(
        line[edit["range"]["start"]["character"] : edit["range"]["end"]["character"]], edit["newText"]
    )
    buffer.counted("502 KFLOPs")
    until(lambda: not buffer.diagnostics())


def test_a_guess_is_kept_only_where_no_other_input_works(show):
    buffer = show(GUESSED)
    assert buffer.counted().startswith("1×20 (guessed) | ")
    buffer.type("Linear(20,", "Linear(21,")
    buffer.counted("1×21 (guessed)")
    buffer.type("Linear(100, 30", "Linear(99, 30")
    (diagnostic,) = until(buffer.diagnostics)
    assert "expects 99 features, but got 100" in diagnostic["message"]
    buffer.type("Linear(21,", "Linear(22,")
    assert "expects 99 features" in until(
        lambda: "No figures yet" in (lens := buffer.lens("class Net")) and lens
    )


def test_the_failure_of_a_first_guess_is_no_diagnostic(show):
    buffer = show(GUESSED.replace("hidden = ", "assert x.sum(9)\n            hidden = "))
    assert "Give it a scenario" in buffer.counted("No figures yet")
    assert buffer.diagnostics() == []
    assert buffer.request("scenarios", name="Net")["comment"]["text"].startswith(
        "# floplens: Net()(torch.randn("
    )


def test_a_typed_shape_applies_and_can_be_written_down(show):
    buffer = show(GUESSED)
    buffer.counted()
    assert "shape" in buffer.request("setScenario", name="Net", input="7 by 20")["error"]
    buffer.request("setScenario", name="Net", input="7x20")
    buffer.counted("7×20 |")
    comment = buffer.request("scenarios", name="Net")["comment"]
    assert comment == {
        "uri": buffer.uri,
        "line": buffer.line("class Net"),
        "replaces": 0,
        "text": "# floplens: Net()(torch.randn(7, 20))\n",
    }
    buffer.type("class Net", comment["text"].replace("7", "8") + "class Net")
    buffer.counted("8×20 |")


def test_a_factory_is_traced_when_its_lens_is_shown(show):
    buffer = show(GUESSED + "\n    def first(): return Net()\n    def second(): return Net().half().float()")
    buffer.counted()
    assert [model["name"] for model in buffer.request("view")["models"]] == ["Net"]
    assert "25.0K params" in buffer.counted(piece="def second")


def test_mistakes_in_comments_and_settings_have_their_places(show, editor, write):
    project = write("[tool.floplens]\ntrain = false\nprecison = 'bf16'", "pyproject.toml")
    buffer = show(NET.replace("(10, 20))", "(10, 20)"))
    assert until(buffer.diagnostics)[0]["range"]["start"]["line"] == buffer.line("# floplens")
    (mistake,) = editor.diagnostics[project.as_uri()]
    assert (mistake["range"]["start"]["line"], "Did you mean precision?" in mistake["message"]) == (2, True)


def test_one_switch_makes_every_figure_a_training_steps(show, editor):
    buffer = show(NET)
    buffer.counted()
    editor.configure(train=True, target="t4", metrics=["macs", "memory"])
    assert f"{10 * (2 * 2000 + 3 * 23_000) // 1000} KMACs" in buffer.counted("fits up to batch ")
    assert "for backward" in buffer.hover("return self.act")
    assert len(buffer.request("remedies", name="Net")["remedies"]) == 6
    assert buffer.request("sweep", name="Net", axis="batch")["points"][0]["value"] == 1
    assert "no resolution" in buffer.request("sweep", name="Net", axis="resolution")["error"]


def test_settings_say_when_code_may_run(show, editor, tmp_path):
    editor.configure(countOn="save")
    buffer = show(NET)
    buffer.counted()
    before = editor.counts_started()
    buffer.type("100, 30", "100, 50")
    assert "(stale)" in buffer.lens("class Net") and editor.counts_started() == before
    (tmp_path / "model.py").write_text(buffer.text)
    editor.tell("textDocument/didSave", textDocument=buffer.document)
    buffer.counted("542 KFLOPs")
    editor.configure(exclude=["**/model.py"])
    assert buffer.ask("codeLens") == []


def test_a_file_outside_the_workspace_waits_for_a_command(write, tmp_path):
    editor = Editor(write("", "inside/empty.py").parent)
    try:
        Buffer(editor, write("import os", "inside/plain.py"))
        buffer = Buffer(editor, write(NET, "outside/model.py"))
        assert buffer.lens("class Net").startswith("Count (runs this file's definitions)")
        assert editor.counts_started() == 0
        buffer.request("count")
        buffer.counted()
    finally:
        editor.close()


def test_an_installed_file_can_be_edited_though_its_package_registers_it(show, editor):
    editor.configure(metrics=["macs"])
    buffer = show(Path(torchvision.models.resnet.__file__))
    buffer.counted("1.81 GMACs", "class ResNet")
    buffer.type("class ResNet(", "# floplens: resnet50()(torch.randn(1, 3, 224, 224))\nclass ResNet(")
    buffer.counted("4.09 GMACs", "class ResNet(")
    buffer.type("num_classes: int = 1000", "num_classes: int = 10")
    until(lambda: buffer.hint("x = self.fc(x)").startswith("1×10 ·"))


def test_the_users_words_stay_text(show):
    name = "[a](command:x) <b>$(zap)</b> `*`"
    buffer = show(
        NET.replace("self.head = ", f"self.add_module({name!r}, nn.Linear(2, 2))\n            self.head = ")
    )
    buffer.counted()
    assert r"\[a\]\(command\:x\) \<b\>" in buffer.hover("add_module")
    buffer.type("hidden = ", f"raise ValueError({name!r})\n        hidden = ")
    assert "$(" not in until(lambda: "Fails" in (lens := buffer.lens("class Net")) and lens)


def test_half_finished_edits_never_show_old_figures_as_current(show):
    buffer, chance = show(NET), random.Random(0)
    original = buffer.text
    for width in range(31, 71):
        text = original.replace("100, 30", f"100, {width}")
        at = chance.randrange(len(text))
        buffer.set(
            text[:at] + chance.choice(["🙂", "(", "\n", "漢", "'''", "\x0c", "\u2028", "x"]) + text[at:]
        )
        buffer.ask("codeLens"), buffer.request("view")
        buffer.set(text)
        hint = buffer.hint("return self.head")
        assert hint.startswith(f"10×{width}") or "stale" in hint or not hint
    buffer.counted(f"{2 * 10 * (2000 + 20_000 + 7000) // 1000 + 2} KFLOPs")


def test_the_daemon_never_imports_torch_and_leaves_no_process(write, tmp_path):
    editor = Editor(tmp_path)
    try:
        Buffer(editor, write(NET)).counted()
        server = psutil.Process(editor.server.pid)
        if sys.platform == "linux":
            assert not any("libtorch" in mapped.path for mapped in server.memory_maps())
        children = server.children()
    finally:
        editor.close()
    assert children and not any(child.is_running() for child in children)


def test_a_layer_that_a_failure_cut_short_says_so(show):
    buffer = show(NET.replace("self.act(self.mix(x))", "self.mix(x).view(7)"))
    buffer.counted("Fails")
    assert buffer.lens("self.mix =").endswith("all 2 | work up to the failure")
    assert "failure" not in buffer.lens("self.stem =")
