"""A script is followed to its model, past what it lacks and with no harm done."""

from pathlib import Path

import pytest

from following.projects import MODEL, README, SMOKE, TRAIN


@pytest.mark.parametrize(
    "condition", ["cfg.name == 'small'", "'s' in cfg.name", "cfg.name.lower() in ('s', 'xs')"]
)
def test_a_variant_that_a_missing_package_would_choose_is_called_guessed(session, write, condition):
    script = f"""
    from absent_settings import cfg
    from model import Net
    def build():
        if {condition}:
            return Net(8)
        return Net(64)
    build()(torch.randn(2, 3, 40, 40)).sum().backward()
    """
    path, script = write(MODEL), write(script, "train.py")
    write("python train.py --size small", "README.md")
    own = session.profile(path).to_dict()["models"][0]
    assert (own["scenario"]["origin"], own["scenario"]["guessed"]) == ("guessed", ["variant"])
    (note,) = (each["message"] for each in own["assumptions"])
    line = 1 + Path(script).read_text().splitlines().index(f"    if {condition}:")
    assert f"line {line} of train.py" in note and "Not installed: absent_settings." in note


def test_a_missing_package_that_chooses_nothing_leaves_a_model_found(found):
    logging = "import absent\ndef log():\n    return absent.level == 2\nif absent.on or log():\n    pass"
    own = found({"train.py": logging + TRAIN, **README})
    assert (own["model"], own["origin"]) == ("Net(32)", "found")


def test_a_config_reaches_the_class_through_the_authors_own_registry(found):
    script = """
    import sys, yaml, pydoc
    recipe = yaml.load(open(sys.argv[1]))
    pydoc.locate(recipe["model"])(**recipe["options"])
    """
    recipe = "model: model.Net\noptions: {width: 12}\ncrop_size: 72\n"
    own = found({"main.py": script, "configs/Small.YAML": recipe})
    assert (own["model"], own["shape"]) == ("Net(width=12)", [1, 3, 72, 72])


@pytest.mark.parametrize("size", ["len(labels)", "len([labels])"])
def test_a_size_that_comes_from_absent_data_is_named_as_ours(found, size):
    script = f"""
    import cv3, json
    from model import Net
    labels = json.load(open("labels.json"))
    net = Net(96, classes={size})
    """
    own = found({"train.py": script}, MODEL.replace("width=2, classes=3", "width, classes"))
    assert (own["model"], own["origin"]) == ("Net(96, classes=1000)", "guessed")
    assert own["guessed"] == ["classes", "input"]


def test_a_function_that_changes_a_part_is_called_again(found):
    model = MODEL + "\nclass Whole(nn.Sequential):\n    def forward(self, x):\n        return self[0](x)\n"
    building = """
    from model import Net, Whole
    def make(width, classes=4):
        part = Net(width)
        part.body[1] = nn.Conv2d(width, classes, 1, bias=False)
        return Whole(part)
    """
    own = found(
        {"building.py": building, "train.py": TRAIN.replace("Net", "make").replace("model", "building")},
        model,
    )
    assert own["params"] == 4 * 16 + 16 * 4


def test_a_module_beside_the_model_does_not_hide_the_scripts_own_folder(session, write):
    write("WIDTH = 21", "utils/sizes.py")
    write("OTHER = 1", "nets/utils.py")
    script = TRAIN.replace("from model", "from utils import sizes\nfrom nets.model")
    write(script.replace("default=16", "default=sizes.WIDTH"), "train.py")
    (own,) = session.profile(write(MODEL, "nets/model.py")).to_dict()["models"]
    assert own["scenario"]["model"] == "Net(21)"


def test_a_process_that_the_script_starts_is_followed(found):
    script = """
    import multiprocessing
    from model import Net
    def work(rank, width):
        Net(width + rank)
    if __name__ == "__main__":
        multiprocessing.Process(target=input, daemon=True).start()
        for rank in range(2):
            multiprocessing.Process(target=work, args=(rank, 12)).start()
    """
    assert found({"train.py": script})["model"] == "Net(12)"


def test_a_config_keeps_its_class_however_short_it_is(found):
    model = MODEL.replace("width=2,", "h,").replace("super()", "width = h.width; super()")
    files = {
        "env.py": "class Fields(dict):\n    __getattr__ = dict.get",
        "train.py": "from env import Fields\nfrom model import Net\nnet = Net(Fields(width=11))",
    }
    assert found(files, model)["model"] == "Net(import_module('env').Fields({'width': 11}))"


def test_a_script_in_a_package_finds_the_projects_files(found):
    script = "from model import Net\nnet = Net(int(open('sizes/width.txt').read()))"
    files = {"package/__init__.py": "", "package/train.py": script, "sizes/width.txt": "13"}
    assert found(files)["model"] == "Net(13)"


def test_a_file_with_the_name_of_its_folder_can_import_its_neighbours(session, write):
    write("WIDTH = 6", "model/sizes.py")
    path = write(
        "from model.sizes import WIDTH\n" + MODEL.replace("width=2", "width=WIDTH"), "model/model.py"
    )
    (own,) = session.profile(path).to_dict()["models"]
    assert own["total"]["params"] == 4 * 6 + 7 * 3


def test_following_neither_trains_nor_waits_nor_writes(found):
    script = """
    import os, shutil, subprocess, time
    from model import Net
    shutil.rmtree("runs"); open("log.txt", "w").write("x"); subprocess.run(["touch", "made"])
    while not os.path.exists("ready"):
        time.sleep(3600)
        open("ready").read()
    net = Net(10)
    while True:
        try:
            net(torch.randn(1, 3, 6, 6)).sum().backward()
        except BaseException:
            pass
    """
    assert found({"train.py": script, "runs/best.txt": "precious"})["model"] == "Net(10)"


def test_a_package_that_would_open_a_window_is_not_imported(found):
    script = "import gradio\nfrom model import Net\nnet = Net(9 if gradio.IS_IMPORTED else 5)"
    assert found({"train.py": script, "gradio.py": "IS_IMPORTED = True"})["model"] == "Net(5)"


def test_an_argument_keeps_the_attributes_that_it_was_given(found):
    model = """
    class Net(nn.Module):
        def __init__(self, stem):
            super().__init__()
            self.stem, self.head = stem, nn.Conv2d(stem.channels, 1, 1)
        def forward(self, x):
            return self.head(self.stem(x))
    """
    script = (
        "from model import Net\nstem = nn.Sequential(nn.Conv2d(3, 7, 1))\nstem.channels = 7\nnet = Net(stem)"
    )
    assert found({"train.py": script}, model)["params"] == 4 * 7 + 8


def test_a_change_to_a_config_is_followed_again(found):
    script = "import json\nfrom model import Net\nnet = Net(**json.load(open('sizes.json')))"
    assert found({"train.py": script, "sizes.json": '{"width": 5}'})["model"] == "Net(width=5)"
    assert found({"sizes.json": '{"width": 50}'})["model"] == "Net(width=50)"


def test_a_quoted_number_in_a_config_is_that_number(found):
    assert (
        found({"config.JSON": '{"width": "24"}'}, MODEL.replace("width=2", "width"))["model"]
        == "Net(width=24)"
    )


def test_a_script_that_crashes_is_noted_and_not_run_again(session, write):
    path = write(MODEL)
    write("import os\nfrom model import Net\nnet = Net(6)\nos._exit(1)", "train.py")
    (own,) = session.profile(path).to_dict()["models"]
    assert own["scenario"]["model"] == "Net(6)"
    assert "train.py could not be followed" in own["assumptions"][0]["message"]
    kept = list(map(id, session._pool.followed.values()))
    write(MODEL.replace("self.body(x)", "self.body(x).relu()"))
    session.profile(path)
    assert list(map(id, session._pool.followed.values())) == kept


@pytest.mark.parametrize("setting", ["args.head", "vars_of['head']"])
def test_what_a_script_does_to_its_model_has_the_commands_values(found, setting):
    script = TRAIN.replace("args = ", "parser.add_argument('--head', type=int, default=0)\nargs = ").replace(
        "net(torch",
        f"if {setting}:\n    net.body[1] = torch.nn.Conv2d(args.width, {setting}, 1)\nnet(torch",
    )
    script = script.replace("net = ", "vars_of = vars(args)\nnet = ")
    own = found(
        {"train.py": script, "README.md": "Run `python train.py --data d --width 32 --head 7` to train."}
    )
    assert own["params"] == (3 + 1) * 32 + (32 + 1) * 7


@pytest.mark.parametrize(
    ("takes", "passes", "obsolete", "built"),
    [
        ("classes=3", "classes", "", "Net(9, 5)"),
        ("**kwargs", "**kwargs", ", bn_tf=False", "Net(9, classes=5)"),
    ],
)
def test_a_factory_for_an_older_timm_is_followed(found, takes, passes, obsolete, built):
    model = MODEL + "from timm.models import register_model\n@register_model\n"
    model += f"def own_net(pretrained=False, {takes}):\n    return Net(9, {passes})"
    script = f"import timm, model\nnet = timm.create_model('own_net', classes=5{obsolete})"
    assert found({"train.py": script}, model)["model"] == built


def test_a_model_outlives_a_missing_package_that_would_wrap_it(found):
    wrapping = "from absent import amp\nnet, optimizer = amp.initialize(net, None)\nnet(torch"
    assert found({"train.py": TRAIN.replace("net(torch", wrapping)})["shape"] == [2, 3, 40, 40]


def test_a_data_set_that_refuses_to_be_empty_still_gives_its_classes(found):
    script = """
    from model import Net
    class Streets:
        def __init__(self, files):
            if not files:
                raise RuntimeError("no files")
            self.classes = 19
        def __getitem__(self, at): ...
    net = Net(5, Streets([]).classes)
    """
    assert found({"train.py": script})["model"] == "Net(5, 19)"


def test_a_failure_that_the_script_suppresses_leaves_its_value(found):
    script = """
    from contextlib import suppress
    from model import Net
    width = "12"
    with suppress(NameError):
        width = eval("undefined")
    net = Net(int(width))
    """
    assert found({"train.py": script})["model"] == "Net(12)"


def test_an_endless_sampler_without_data_is_cut_short(session, write):
    sampler = "class Endless:\n    def __iter__(self):\n        while True:\n            yield from []\n"
    write(sampler + TRAIN.replace("net(torch", "list(Endless())\nnet(torch"), "train.py")
    (own,) = session.profile(write(MODEL), timeout_s=20).to_dict()["models"]
    assert (own["scenario"]["input_shapes"], own["assumptions"]) == ([[2, 3, 40, 40]], [])


def test_a_model_that_stands_in_for_the_scripts_says_why(session, write):
    write(TRAIN, "train.py")
    model = MODEL.replace("super()", "assert width < 8, 'too wide'; super()")
    (own,) = session.profile(write(model + SMOKE)).to_dict()["models"]
    assert (own["scenario"]["model"], own["scenario"]["guessed"]) == ("Net(4)", ["variant"])
    assert ["too wide" in each["message"] for each in own["assumptions"]] == [True]


def test_no_guess_gets_past_an_error_by_leaving_the_layers_out(session, write):
    model = """
    class Net(nn.Module):
        def __init__(self, n_flows):
            super().__init__()
            self.flows = nn.Sequential(*(nn.Linear(4, 4).gone() for _ in range(n_flows)))

        def forward(self, x):
            return self.flows(x)
    """
    (own,) = session.profile(write(model)).to_dict()["models"]
    assert "gone" in own["error"]["message"]
