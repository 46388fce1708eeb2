from waiting import until

NET = """
    # floplens: Net()(torch.randn(2, 100))
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(
                nn.Linear(100, 50, bias=False),
                nn.Linear(50, 100, bias=False),
            )

        def forward(self, x):
            return self.body(x)
"""
FIRST = "nn.Linear(100, 50, bias=False),"
INSERTED = f"nn.Linear(100, 100, bias=False),\n            {FIRST}"


def test_lenses_show_the_difference_from_head_until_it_is_committed(show, editor, commit, tmp_path):
    buffer = show(NET)
    commit()
    buffer.type(FIRST, INSERTED)
    assert "20.0K params (+100%)" in until(lambda: "(+" in (lens := buffer.lens("class Net")) and lens)
    assert buffer.lens("nn.Linear(100, 100").endswith("| new")
    assert not any(mark in buffer.lens(line) for mark in ("(", "new") for line in (FIRST, "nn.Linear(50"))
    assert [(c["status"], c["label"]) for c in buffer.request("view")["baseline"]["changes"]] == [
        ("added", "body.0")
    ]

    buffer.type("randn(2,", "randn(6,")
    until(lambda: "240 KFLOPs (+100%)" in buffer.lens("class Net"))

    (tmp_path / "model.py").write_text(buffer.text)
    commit()
    buffer.editor.tell("textDocument/didSave", textDocument=buffer.document)
    until(lambda: "(+" not in buffer.lens("class Net"))


def test_a_pinned_baseline_needs_no_git_and_follows_the_input(show):
    buffer = show(NET)
    buffer.type(FIRST, INSERTED)
    assert buffer.request("pin", pinned=True) == {"error": None}
    buffer.type(INSERTED, FIRST)
    buffer.type("randn(2,", "randn(6,")
    until(lambda: "120 KFLOPs (−50%)" in buffer.lens("class Net"))
    buffer.request("pin", pinned=False)
    assert "(−" not in buffer.lens("class Net")


def test_advice_is_a_diagnostic_that_a_setting_removes(show, editor):
    buffer = show(NET.replace("self.body = ", "self.spare = nn.Linear(3, 3)\n            self.body = "))
    (found,) = until(buffer.diagnostics)
    assert (found["code"], found["range"]["start"]["line"]) == (
        "unused-parameters",
        buffer.line("self.spare"),
    )
    editor.configure(advice={"unused-parameters": False})
    until(lambda: not buffer.diagnostics())


def test_a_baseline_that_does_not_exist_says_so(show, editor, commit):
    buffer = show(NET)
    commit()
    editor.configure(baseline="mian")
    buffer.counted("no baseline mian")
    assert "has no revision mian" in buffer.request("view")["baseline"]["obstacle"]
    until(lambda: "has no revision mian" in (editor.statuses[-1]["problem"] or ""))
    editor.configure()
    until(lambda: "no baseline" not in buffer.lens("class Net") and not editor.statuses[-1]["problem"])
