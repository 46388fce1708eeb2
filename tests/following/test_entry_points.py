"""Which of a project's scripts and commands gives a class its size."""

import pytest

from following.projects import MODEL, README, SMOKE, TRAIN

PROFILING = SMOKE.replace(
    "Net(4)(torch.randn(1, 3, 8, 8))", "import absent.ptflops as p; p.count(Net(24), (3, 9, 9))"
)


NAMED_RUN = {"pyproject.toml": '[tool.floplens.runs]\nmine = "train.py --data d --width 48"'}


@pytest.mark.parametrize(
    ("main", "files", "model"),
    [
        (SMOKE, {}, "Net(4)"),
        (SMOKE, {"train.py": TRAIN}, "Net(16)"),
        (PROFILING, {"train.py": TRAIN}, "Net(24)"),
        (PROFILING, {"train.py": TRAIN, **README}, "Net(32)"),
        (PROFILING, {"train.py": TRAIN, **README, **NAMED_RUN}, "Net(48)"),
    ],
)
def test_the_evidence_is_ranked(found, main, files, model):
    own = found(files, MODEL + main)
    assert (own["model"], own["origin"]) == (model, "found")
    assert own["shape"] == {"Net(4)": [1, 3, 8, 8], "Net(24)": [1, 3, 9, 9]}.get(model, [2, 3, 40, 40])


def test_a_shell_script_gives_its_variables_and_the_first_turn_of_its_loop(found):
    shell = (
        "for w in 20 40\ndo\n  CUDA_VISIBLE_DEVICES=$1 python -u train.py --data $DATA --width $w > log\ndone"
    )
    own = found({"train.py": TRAIN, "scripts/all.sh": shell})
    assert (own["model"], own["sources"][0]["line"]) == ("Net(20)", 3)


@pytest.mark.parametrize(
    "page",
    [
        "Run ``` python train.py --width 32 ``` to train.",
        "```\npython train.py --inference_dir demo --width 5\npython train.py --width 32\n```",
    ],
)
def test_a_pages_training_command_is_found(found, page):
    assert found({"train.py": TRAIN, "README.md": page})["model"] == "Net(32)"


def test_hydra_builds_the_model_without_a_documented_command(found):
    pytest.importorskip("hydra")
    script = """
    import hydra
    @hydra.main(version_base="1.3", config_path="configs", config_name="train")
    def main(cfg):
        hydra.utils.instantiate(cfg.model)
    if __name__ == "__main__":
        main()
    """
    config = "model:\n  _target_: model.Net\n  width: 27\n"
    assert found({"train.py": script, "configs/train.yaml": config})["model"] == "Net(width=27)"


def test_a_config_that_has_been_renamed_since_its_page_is_found(found):
    script = "import json, sys\nfrom model import Net\nnet = Net(**json.load(open(sys.argv[2])))"
    files = {"conf/other.json": '{"width": 3}', "conf/train_large.json": '{"width": 19}', "train.py": script}
    assert found({**files, "README.md": "python train.py --opt conf/train.json"})["model"] == "Net(width=19)"


def test_a_class_that_the_script_takes_by_its_name_is_followed(found):
    script = "import importlib\nname = 'mod' + 'el'\nnet = getattr(importlib.import_module(name), 'Net')(17)"
    assert found({"train.py": script})["model"] == "Net(17)"


def test_a_base_that_the_author_builds_is_not_hidden_by_its_subclass(found):
    assert found({}, MODEL + "class Tiled(Net):\n    pass\n" + SMOKE)["model"] == "Net(4)"


@pytest.mark.parametrize("model", [None, "model", "build()[1]"])
def test_a_file_without_a_class_has_its_model(session, write, model):
    path = write("model = nn.Sequential(nn.Linear(5, 7))\ndef build():\n    return 0, nn.Linear(5, 7)")
    (own,) = session.profile(path, model).to_dict()["models"]
    assert own["total"]["params"] == 42


def test_a_wrapper_and_another_modules_smoke_test_do_not_take_the_classs_place(found):
    wrapper = """
    from model import Net
    class System(nn.Module):
        def __init__(self, net):
            super().__init__()
            self.net = net
        def forward(self, x):
            return self.net(x)
    if __name__ == "__main__":
        System(Net(WIDTH))(torch.randn(1, 3, 9, 9)).sum().backward()
    """
    assert (
        found({"extras/__init__.py": "", "extras/system.py": wrapper.replace("WIDTH", "3")}, MODEL + SMOKE)[
            "model"
        ]
        == "Net(4)"
    )
    own = found({"train.py": wrapper.replace("WIDTH", "30")})
    assert (own["model"], own["shape"]) == ("Net(30)", [1, 3, 9, 9])


def test_a_function_that_gives_no_size_comes_after_a_pages_example(found):
    page = "```python\nfrom model import Net\nNet(14)(torch.randn(1, 3, 5, 5))\n```"
    files = {
        "README.md": page,
        "other.py": "from model import Net\ndef again(own):\n    return Net(*own.args)",
    }
    assert found(files, MODEL.replace("width=2", "width"))["model"] == "Net(14)"


@pytest.mark.parametrize(("default", "model"), [(32, "Net(4)"), (512, "Net()")])
def test_a_main_blocks_toy_comes_after_the_classs_own_defaults(found, default, model):
    assert found({}, MODEL.replace("width=2", f"width={default}") + SMOKE)["model"] == model


def test_sizes_that_only_a_test_gives_are_called_so(session, write):
    write("from model import Net\ndef test_it():\n    Net(5)(torch.randn(1, 3, 8, 8))", "tests/test_net.py")
    report = session.profile(write(MODEL.replace("width=2", "width")))
    assert "Net(5)(torch.randn(1, 3, 8, 8))  (a test's sizes)" in str(report)


def test_a_profiler_that_is_only_imported_does_not_put_a_smoke_test_first(found):
    model = "try: import thop\nexcept ImportError: pass\n" + MODEL + SMOKE
    assert found({"evaluate.py": "from model import Net\nnet = Net(12)"}, model)["model"] == "Net(12)"


@pytest.mark.parametrize(
    "files",
    [
        {"README.md": 'cd "src" && python train.py --width 32'},
        {"go.sh": "W=32 && \\\nmkdir -p out && \\\npython src/train.py --width ${W}; echo done"},
        {"README.md": "cd project\ncd src\npython train.py --width 32", "train.py": "print('another')"},
        {
            "README.md": "GPUS=0 ./go.sh 4 --width 32",
            "go.sh": 'N=$1\nshift\ntorchrun --nproc_per_node=$N src/train.py "$@"',
        },
        {
            "README.md": "bash tools/go.sh 32 x --data d",
            "tools/go.sh": "python src/train.py --width $1 ${@:3}",
        },
        {"go.sh": "# cd src; python train.py --width 5\nbash go.sh\npython src/train.py --width 32"},
    ],
)
def test_a_command_is_read_as_a_shell_would(found, files):
    assert found({"src/train.py": TRAIN, **files})["model"] == "Net(32)"


def test_a_script_that_imports_its_model_by_an_argument_is_followed(found):
    script = TRAIN.replace("from model import Net", "import importlib").replace(
        "Net(", "getattr(importlib.import_module('mod' + 'el'), 'net'.title())("
    )
    assert found({"train.py": script})["model"] == "Net(16)"


def test_a_base_that_a_script_trains_is_not_hidden_by_its_subclass(found):
    assert found({"train.py": TRAIN}, MODEL + "class Tiled(Net):\n    pass\n")["model"] == "Net(16)"


def test_an_experiment_with_a_tests_name_outranks_the_scripts_of_a_namesake(found):
    other = {"other/model.py": MODEL, "other/train.py": TRAIN.replace("16", "5")}
    files = {f"{name[:5]}{n}{name[5:]}": text for name, text in other.items() for n in range(3)}
    assert found({**files, "digits_test.py": TRAIN})["model"] == "Net(16)"


@pytest.mark.parametrize("option", ["-c CONFIG_FILE", "--config <config-file>"])
def test_a_placeholder_for_a_config_gets_one_for_training(found, option):
    script = "import json, sys\nfrom model import Net\nnet = Net(json.load(open(sys.argv[2]))['width'])"
    files = {"conf/a_debug.json": '{"width": 3}', "conf/b.json": '{"width": 19}', "train.py": script}
    assert found({**files, "README.md": f"python train.py {option}"})["model"] == "Net(19)"


def test_a_main_block_that_only_tries_backward_is_a_smoke_test(found):
    smoke = SMOKE.replace("8, 8))", "8, 8)).sum().backward()")
    assert found({"train.py": TRAIN}, MODEL + smoke)["model"] == "Net(16)"


def test_a_default_config_that_is_not_there_gives_way_to_the_projects(found):
    script = TRAIN.replace('"--data", required=True', '"--config", default="config.json"')
    script = "import json\n" + script.replace("args.width", "json.load(open(args.config))['width']")
    assert found({"train.py": script, "configs/large.json": '{"width": 19}'})["model"] == "Net(19)"
