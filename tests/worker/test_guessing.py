"""With no configuration, a model gets its author's scenario, or else a sensible guess."""

import pytest

MLP = """
    class Net(nn.Module):
        def __init__(self, inputs, width):
            super().__init__()
            self.fc = nn.Linear(inputs, width, bias=False)

        def forward(self, x):
            return self.fc(x)
"""


def scenarios(session, path):
    report = session.profile(path).to_dict()
    assert [cls["name"] for cls in report["classes"] if cls["status"] != "ok"] == []
    return report["models"]


MAIN_BLOCK = """
    if __name__ == "__main__":
        n = 7
        net = Net(n, 11).cuda()
        net(torch.rand(3, n).cuda())
"""
TEST_FUNCTION = """
    def make():
        return Net(7, 11)

    def test():
        x = torch.randn(3, 7)
        net = make()
        net(x)
"""
DOCSTRING = '''):
        """>>> net = Net(7, 11)
        >>> net(torch.ones(3, 7))"""
'''
README = """
    ```sh
    pip install
    ```
    ```python
    from model import Net
    net = Net(7, width=11)
    net(torch.randn(3, 7))
    ```
"""
TRAINING_SCRIPT = """
    import argparse
    from model import Net as N

    def main(args):
        net = N(args.size, 11)
        net(torch.randn(3, args.size))

    parser = argparse.ArgumentParser()
    parser.add_argument("--size", default=7)
    main(parser.parse_args())
"""
EXAMPLE = MLP.replace("False)", "False)\n            self.example_input_array = torch.zeros(3, 7)")
AUTHORS = {
    "main block": {"model.py": MLP + MAIN_BLOCK},
    "test function": {"model.py": MLP + TEST_FUNCTION},
    "docstring": {"model.py": MLP.replace("):\n", DOCSTRING, 1)},
    "README": {"model.py": MLP, "README.md": README},
    "tests": {"model.py": MLP, "tests/test_net.py": "import model\nmodel.Net(7, 11)(torch.randn(3, 7))"},
    "command line": {"model.py": MLP, "train.py": TRAINING_SCRIPT},
    "example input": {"model.py": EXAMPLE + "    def make(width=11): return Net(7, width)"},
}


@pytest.mark.parametrize("where", AUTHORS)
def test_the_authors_own_sizes_are_found(session, write, where):
    paths = {name: write(source, name) for name, source in AUTHORS[where].items()}
    (model,) = scenarios(session, paths["model.py"])
    assert (model["scenario"]["origin"], model["total"]["macs"]) == ("found", 3 * 7 * 11)


def test_a_class_of_the_same_name_elsewhere_is_no_evidence(session, write):
    write(MLP, "other.py")
    write("from other import Net\nNet(7, 11)(torch.randn(3, 7))", "train.py")
    (model,) = scenarios(session, write(MLP))
    assert model["scenario"]["origin"] == "guessed"


def test_the_users_scenario_comes_before_the_authors(session, write):
    source = AUTHORS["main block"]["model.py"]
    (model,) = scenarios(
        session,
        write(source.replace("    class", "    # floplens: Net(2, 5)(4, 2)\n    class")),
    )
    assert (model["scenario"]["origin"], model["total"]["macs"]) == ("given", 4 * 2 * 5)
    (model,) = scenarios(
        session, write(source.replace("    class", "    # floplens: Net(...)(torch.randn(9, 7))\n    class"))
    )
    assert (model["scenario"]["origin"], model["total"]["macs"]) == ("found", 9 * 7 * 11)


def test_a_scenario_can_set_up_and_call_another_method(check):
    check(
        """
        # floplens: Net().encode(torch.randn(2, 8))
        # floplens.setup: model.prepare(5)
        class Net(nn.Module):
            def prepare(self, width):
                self.fc = nn.Linear(8, width)

            def encode(self, x):
                return self.fc(x)  #= macs=2 * 8 * 5

        # floplens: off
        class Ignored(nn.Module):
            pass
        """
    )


def test_an_inner_class_takes_its_figures_from_a_parent_in_another_file(session, write):
    parent = """
        from model import Net

        class Whole(nn.Module):
            def __init__(self, width=11):
                super().__init__()
                self.part = Net(7, width)

            def forward(self, x):
                return self.part(x)
    """
    write(parent, "whole.py")
    (model,) = scenarios(session, write(MLP))
    assert (model["name"], model["total"]["macs"]) == ("Whole", 7 * 11)


def test_only_enough_factories_run_to_cover_each_class(session):
    models = scenarios(session, "torchvision.models.resnet")
    assert [model["scenario"]["model"] for model in models] == ["resnet18()", "resnet50()"]
    assert models[1]["total"]["macs"] == 4_089_184_256


def test_a_config_class_or_file_gives_the_sizes(session, write):
    body = MLP.replace("inputs, width):", "config):").replace("inputs, width", "config.inputs, config.width")
    dataclass = """
    from dataclasses import dataclass

    @dataclass
    class NetConfig:
        inputs: int = 7
        width: int = 11
    """
    assert scenarios(session, write(body + dataclass))[0]["total"]["macs"] == 7 * 11
    write("model:\n  inputs: 5\n  width: 13\n", "configs/base.yaml")
    assert scenarios(session, write(body))[0]["total"]["macs"] == 5 * 13


def test_a_size_computed_from_absent_data_is_guessed_and_said_to_be(session, write):
    top = "\n    words = open('corpus.txt').read().split()\n    vocab_size = len(set(words))"
    (model,) = scenarios(
        session, write(top + MLP.replace(", inputs, width", "").replace("inputs, width", "4, vocab_size"))
    )
    assert model["scenario"]["origin"] == "guessed"
    assert "vocab_size = 32000 is a guess" in model["assumptions"][0]["message"]


GUESSES = {
    "any image": ("self.a = nn.Conv2d(5, 8, 3)", "x", "self.a(x)", "torch.randn(1, 5, 224, 224)"),
    "the smallest image that fits": (
        "self.a = nn.Conv2d(1, 4, 5); self.b = nn.Linear(4 * 6 * 6, 2)", "x",
        "self.b(F.max_pool2d(self.a(x), 2).flatten(1))", "torch.randn(1, 1, 16, 16)"),
    "one sample stays one": (
        "self.a = nn.Conv2d(3, 4, 1); self.b = nn.Linear(4 * 28 * 28, 2)", "x",
        "self.b(self.a(x).view(-1, 4 * 28 * 28))", "torch.randn(1, 3, 28, 28)"),
    "no leaning on broadcasting": (
        "self.a = nn.Conv2d(3, 8, 16, 16); self.p = nn.Parameter(torch.zeros(1, 36, 8))", "x",
        "self.a(x).flatten(2).mT + self.p", "torch.randn(1, 3, 96, 96)"),
    "a larger image": (
        "self.a = nn.Conv2d(3, 8, 4, 4); self.p = nn.Parameter(torch.zeros(1, 8, 96, 96))", "x",
        "self.a(x) + self.p", "torch.randn(1, 3, 384, 384)"),
    "an asserted size": (
        "self.a = nn.Conv2d(3, 8, 1); self.n = 40", "x",
        "torch._assert(x.shape[-1] == self.n, 'no') or self.a(x)", "torch.randn(1, 3, 40, 40)"),
    "time first": ("self.a = nn.LSTM(6, 8)", "x", "self.a(x)", "torch.randn(128, 1, 6)"),
    "tokens within the table of positions": (
        "self.a = nn.Embedding(90, 8); self.p = nn.Embedding(20, 8)", "ids",
        "self.a(ids) + self.p(torch.arange(ids.shape[1]))", "torch.randint(0, 90, (1, 20))"),
    "several inputs": (
        "self.t = nn.Embedding(50, 8); self.a = nn.Conv1d(2, 8, 1); self.c = nn.Linear(9, 8)", "x, t, style",
        "self.a(x) + (self.t(t) + self.c(style))[..., None]",
        "torch.randn(1, 2, 1024), torch.randint(0, 50, (1,)), torch.randn(1, 9)"),
    "channels last": (
        "self.a = nn.Conv1d(7, 8, 3); self.seq_len = 96", "x", "self.a(x.mT)", "torch.randn(1, 96, 7)"),
    "a graph": (
        "self.a = nn.Linear(6, 8)", "x, adj", "adj @ self.a(x)",
        "torch.randn(128, 6), torch.randn(128, 128)"),
    "a dict": ("self.a = nn.Linear(6, 8)", "batch", "self.a(batch['state'])", "{'state': torch.randn(1, 6)}"),
    "a mask": (
        "self.a = nn.Conv2d(3, 1, 1)", "x, mask",
        "self.a(x)[:, 0].masked_fill(~mask, 0).sum() * mask.flatten(2)",
        "torch.randn(1, 3, 224, 224), torch.ones(1, 224, 224, dtype=torch.bool)"),
    "an annotated shape": (
        "self.a = nn.Conv2d(3, 8, 1)", "x,  # (B, 3, 30, 50)\n", "self.a(x)",
        "torch.randn(1, 3, 30, 50)"),
}  # fmt: skip


@pytest.mark.parametrize("case", GUESSES)
def test_the_guessed_input(check, case):
    layers, arguments, result, expected = GUESSES[case]
    source = f"class Net(nn.Module):\n    def __init__(self):\n        super().__init__()\n        {layers}\n"
    model = check(f"{source}    def forward(self, {arguments}):\n        return {result}")
    assert model["scenario"]["input"] == expected


def test_arguments_that_are_modules_lists_and_untyped_configs_are_guessed(check):
    model = check(
        """
        class Net(nn.Module):
            def __init__(self, encoder, dims, norm_layer, cfg):
                super().__init__()
                self.encoder = encoder
                self.layers = nn.Sequential(*(nn.Conv2d(a, b, 3) for a, b in zip(dims, dims[1:])))
                self.norm = norm_layer(dims[-1])
                self.head = nn.Linear(dims[-1], cfg.head.num_classes)

            def forward(self, x):
                return self.head(self.norm(self.layers(self.encoder(x))).mean((2, 3)))
        """
    )
    assert model["scenario"]["origin"] == "guessed"
    assert model["total"]["params"] > 10**6


def test_a_set_up_method_is_called_when_the_model_needs_it(check):
    model = check(
        """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.embed, self.cache = nn.Embedding(10, 8), None

            def setup_caches(self, max_batch_size, max_seq_length):
                self.cache = torch.zeros(max_batch_size, max_seq_length, 8)

            def forward(self, ids):
                return self.embed(ids) + self.cache
        """
    )
    assert model["scenario"]["input"] == "torch.randint(0, 10, (1, 128))"


def test_one_class_that_fails_leaves_the_others_their_figures(session, write):
    broken = (
        "    class Broken(nn.Module):\n        def forward(self, x):\n            import os; os._exit(1)\n"
    )
    report = session.profile(write("\n" + broken + MLP)).to_dict()
    assert [(cls["name"], cls["status"]) for cls in report["classes"]] == [("Broken", "error"), ("Net", "ok")]


def test_a_state_for_one_sample_turns_the_sequence_and_does_not_shorten_it(check):
    model = check("""
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.embed = nn.Embedding(50, 16)
                self.rnn = getattr(nn, "GRU")(16, 16)

            def forward(self, tokens, hidden):
                return self.rnn(self.embed(tokens), hidden)

            def init_hidden(self, batch):
                return torch.zeros(1, batch, 16)
    """)
    assert model["scenario"]["input_shapes"] == [[128, 1], [1, 1, 16]]


def test_a_guessed_input_has_the_type_of_the_weights(check):
    source = """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.norm = nn.RMSNorm(32{})
                self.head = nn.Linear(32, 8, dtype=torch.bfloat16)

            def forward(self, x):
                return self.head(self.norm(x))  #= macs=32 * 8
    """
    for norms_type in (", dtype=torch.bfloat16", ""):
        model = check(source.format(norms_type))
        assert model["scenario"]["input"] == "torch.randn(1, 32, dtype=torch.bfloat16)"
    assert check(source.format(", dtype=torch.bfloat16"), "Net()", "1x32")["scenario"]["origin"] == "given"


def test_a_keyword_that_forward_looks_up_is_an_input(check):
    model = check("""
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.image, self.kind = nn.Linear(32, 8), nn.Linear(40, 8)

            def forward(self, x, **kwargs):
                return self.image(x) + self.kind(kwargs["labels"].float())
    """)
    assert model["scenario"]["input"].endswith("labels=torch.randn(1, 40)")


def test_arguments_come_from_the_section_of_a_config_that_has_them_together(check, write):
    write("data:\n  width: 7\n" + "# padding\n" * 60, "configs/a.yaml")
    write("net:\n  width: 48\n  outputs: 5\n  depth: 2\n", "configs/b.yaml")
    model = check("""
        class Net(nn.Sequential):
            def __init__(self, width, outputs, depth):
                super().__init__(*(nn.Linear(width, width) for _ in range(depth)), nn.Linear(width, outputs))
    """)
    assert model["scenario"]["model"] == "Net(width=48, outputs=5, depth=2)"


STEPS = {
    "classes": ("x, y = batch", "F.cross_entropy(self.fc(x), y)", "torch.randint(0, 2, (1,))"),
    "numbers": ("x, y = batch", "F.mse_loss(self.fc(x), y)", "torch.randn(1, 5)"),
    "keys": ("x = batch['features']", "self.fc(x).sum()", "{'features': torch.randn(1, 20)}"),
}


@pytest.mark.parametrize("case", STEPS)
def test_a_lightning_module_without_forward_runs_its_training_step(check, write, case):
    base = """
        class LightningModule(nn.Module):
            def forward(self, *args, **kwargs):
                return super().forward(*args, **kwargs)
    """
    write(base, "framework.py")
    unpacking, loss, expected = STEPS[case]
    source = f"""
        from framework import LightningModule

        class Net(LightningModule):
            def __init__(self):
                super().__init__()
                self.fc = nn.Linear(20, 5)

            def shared(self, batch):
                {unpacking}
                return {loss}  #= macs=20 * 5

            def training_step(self, batch, batch_idx):
                return self.shared(batch)
    """
    scenario = check(source)["scenario"]
    assert (scenario["method"], scenario["origin"]) == ("training_step", "guessed")
    assert expected in scenario["input"]
    assert scenario["input"].endswith(", 0")
