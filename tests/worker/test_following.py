"""A class gets the size at which the project's own entry points build it."""

from pathlib import Path

import pytest

MODEL = """
class Net(nn.Module):
    def __init__(self, width=2, classes=3):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, width, 1), nn.Conv2d(width, classes, 1))

    def forward(self, x):
        return self.body(x)
"""
TRAIN = """
import argparse
from model import Net
parser = argparse.ArgumentParser()
parser.add_argument("--width", type=int, default=16)
parser.add_argument("--data", required=True)
args = parser.parse_args()
net = Net(args.width)
net(torch.randn(2, 3, 40, 40)).sum().backward()
"""
SMOKE = "if __name__ == '__main__':\n    Net(4)(torch.randn(1, 3, 8, 8))\n"
PROFILING = SMOKE.replace(
    "Net(4)(torch.randn(1, 3, 8, 8))", "import absent.ptflops as p; p.count(Net(24), (3, 9, 9))"
)
README = {"README.md": "```\npython train.py --data <path> \\\n  --width 32\n```"}
NAMED_RUN = {"pyproject.toml": '[tool.floplens.runs]\nmine = "train.py --data d --width 48"'}


@pytest.fixture
def found(session, write, tmp_path):
    def profile(files, model=MODEL):
        path = write(model)
        for name, content in files.items():
            write(content, name)
        before = {each: each.stat().st_mtime_ns for each in tmp_path.rglob("*")}
        own = session.profile(path).to_dict()["models"][0]
        assert own["error"] is None
        assert {each: each.stat().st_mtime_ns for each in tmp_path.rglob("*")} == before
        return {
            **own["scenario"],
            "params": own["total"]["params"],
            "shape": own["scenario"]["input_shapes"][0],
        }

    return profile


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


def test_a_shell_script_gives_its_variables_and_the_first_turn_of_its_loop(found):
    shell = (
        "for w in 20 40\ndo\n  CUDA_VISIBLE_DEVICES=$1 python -u train.py --data $DATA --width $w > log\ndone"
    )
    own = found({"train.py": TRAIN, "scripts/all.sh": shell})
    assert (own["model"], own["sources"][0]["line"]) == ("Net(20)", 3)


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


PHOTOS = """
import os, numpy
from PIL import Image
from torchvision import transforms
from model import Net
def opened(name):
    with open(name, "rb") as file:
        return Image.open(file).convert("RGB")
class Photos(torch.utils.data.Dataset):
    def __init__(self):
        self.names = os.listdir("photos")
    def __len__(self):
        return len(self.names)
    def __getitem__(self, at):
        name = os.path.join("photos", self.names[at])
        tensor = transforms.ToTensor()
        photo = {}
        return photo, 7
net = Net(8)
for step, (photos, labels) in enumerate(torch.utils.data.DataLoader(Photos(), 16, num_workers=4)):
    net(photos.cuda()).sum().backward()
"""


@pytest.mark.parametrize(
    ("photo", "sides", "origin"),
    [
        ("tensor(numpy.array(Image.open(name))[:50, :70])", [50, 70], "found"),
        ("tensor(numpy.load(name)[:48, :48])", [48, 48], "found"),
        ("tensor(transforms.ToPILImage()(tensor(opened(name))).resize((22, 11)))", [11, 22], "found"),
        ("tensor(transforms.Resize(90)(opened(name)))", [90, 90], "guessed"),
        ("tensor(opened(name))", [224, 224], "guessed"),
    ],
)
def test_a_data_sets_own_code_sizes_a_blank_image(found, photo, sides, origin):
    own = found({"train.py": PHOTOS.format(photo)})
    assert (own["shape"], own["origin"]) == ([1, 3, *sides], origin)


def test_a_call_without_its_data_still_gives_its_other_arguments(found):
    model = MODEL.replace("x):", "x, scales=None, repeats=1):").replace("(x)", "(x * scales[1])")
    script = PHOTOS.format("undefined").replace("photos.cuda()", "photos.cuda(), [2, 4], repeats=3")
    own = found({"train.py": script}, model)
    assert own["input"] == "torch.randn(1, 3, 224, 224), scales=[2, 4], repeats=3"


def test_a_batch_for_training_outranks_one_for_validation(found):
    script = TRAIN.replace("net(torch", "with torch.no_grad():\n    net(torch.randn(1, 3, 9, 9))\nnet(torch")
    assert found({"train.py": script})["shape"] == [2, 3, 40, 40]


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


@pytest.mark.parametrize(("channels", "length"), [(1, 8192), (80, 32)])
def test_a_sound_has_the_scripts_samples_or_their_frames(found, channels, length):
    model = MODEL.replace("Conv2d(3", f"Conv2d({channels}").replace("Conv2d", "Conv1d")
    sizes = "h = dict(sampling_rate=22050, segment_size=8192, hop_size=256)"
    assert found({"train.py": f"from model import Net\n{sizes}\nnet = Net(5)"}, model)["shape"] == [
        1,
        channels,
        length,
    ]


def test_a_config_that_has_been_renamed_since_its_page_is_found(found):
    script = "import json, sys\nfrom model import Net\nnet = Net(**json.load(open(sys.argv[2])))"
    files = {"conf/other.json": '{"width": 3}', "conf/train_large.json": '{"width": 19}', "train.py": script}
    assert found({**files, "README.md": "python train.py --opt conf/train.json"})["model"] == "Net(width=19)"


def test_a_class_that_the_script_takes_by_its_name_is_followed(found):
    script = "import importlib\nname = 'mod' + 'el'\nnet = getattr(importlib.import_module(name), 'Net')(17)"
    assert found({"train.py": script})["model"] == "Net(17)"


def test_a_scripts_size_outranks_a_default_that_it_does_not_pass(found):
    model = MODEL.replace("classes=3", "classes=3, img_size=224")
    script = "from model import Net\nconfig = {'input_h': 96, 'input_w': 80}\nnet = Net(5)"
    assert found({"train.py": script}, model)["shape"] == [1, 3, 96, 80]


def test_a_forecasters_series_keeps_the_scripts_shape(found):
    model = """
    class Net(nn.Module):
        def __init__(self, series):
            super().__init__()
            self.values, self.marks = nn.Conv1d(series, 8, 1), nn.Linear(4, 8)

        def forward(self, x, x_mark, x_dec):
            x = torch.cat([x, torch.zeros(1, 24, x_dec.shape[2])], 1)
            return torch.cat([self.values(x.transpose(1, 2)).transpose(1, 2), self.marks(x_mark)], 2)
    """
    own = found({"train.py": "from model import Net\nseq_len, enc_in = 96, 7\nnet = Net(enc_in)"}, model)
    assert own["input_shapes"] == [[1, 96, 7], [1, 120, 4], [1, 96, 7]]


def test_a_series_on_a_graph_has_the_axes_of_its_comment(found):
    model = """
    class Net(nn.Module):
        def __init__(self, num_nodes, dim):
            super().__init__()
            self.mix = nn.Linear(dim, 8)

        def forward(self, source):
            # source: B, T, N, D
            return self.mix(source)
    """
    own = found({"train.py": "from model import Net\nlag = 12\nnet = Net(307, 2)"}, model)
    assert own["shape"] == [1, 12, 307, 2]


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


def test_a_base_that_the_author_builds_is_not_hidden_by_its_subclass(found):
    assert found({}, MODEL + "class Tiled(Net):\n    pass\n" + SMOKE)["model"] == "Net(4)"


@pytest.mark.parametrize(
    ("start", "body", "shape"),
    [
        (
            "self.a, self.b = nn.Conv1d(4, 6, 1), nn.BatchNorm1d(6)",
            "self.b(self.a(x).amax(2).squeeze())",
            [2, 4, 1024],
        ),
        ("self.a = nn.Embedding(9, 6)", "self.a(torch.from_numpy(x))", [1, 128]),
    ],
)
def test_a_guess_takes_a_second_sample_or_an_array_where_it_must(found, start, body, shape):
    model = f"""
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            {start}
        def forward(self, x):
            return {body}
    """
    assert found({}, model)["shape"] == shape


def test_a_quoted_number_in_a_config_is_that_number(found):
    assert (
        found({"config.JSON": '{"width": "24"}'}, MODEL.replace("width=2", "width"))["model"]
        == "Net(width=24)"
    )


@pytest.mark.parametrize("model", [None, "model", "build()[1]"])
def test_a_file_without_a_class_has_its_model(session, write, model):
    path = write("model = nn.Sequential(nn.Linear(5, 7))\ndef build():\n    return 0, nn.Linear(5, 7)")
    (own,) = session.profile(path, model).to_dict()["models"]
    assert own["total"]["params"] == 42


def test_an_encoder_decoder_gets_a_whole_sequence_on_each_side(session):
    model = "T5Model(T5Config(num_layers=1))"
    (own,) = session.profile("transformers", model).to_dict()["models"]
    assert own["scenario"]["input_shapes"] == [[1, 128], [1, 128]]


def test_a_detector_is_trained_on_an_object(session):
    model = "fasterrcnn_mobilenet_v3_large_320_fpn(weights_backbone=None)"
    (own,) = session.profile("torchvision.models.detection", model, train=True).to_dict()["models"]
    assert own["error"] is None and "'boxes'" in own["scenario"]["input"]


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


@pytest.mark.parametrize(("stated", "length"), [(8192, 8192), (131072, 128)])
def test_the_longest_context_that_a_model_allows_is_not_its_input(found, stated, length):
    model = (
        "class Net(nn.Sequential):\n    def __init__(self):\n        super().__init__(nn.Embedding(99, 8))"
    )
    script = f"from model import Net\ncontext_length = {stated}\nnet = Net()"
    assert found({"train.py": script}, model)["shape"] == [1, length]


def test_a_profiler_that_is_only_imported_does_not_put_a_smoke_test_first(found):
    model = "try: import thop\nexcept ImportError: pass\n" + MODEL + SMOKE
    assert found({"evaluate.py": "from model import Net\nnet = Net(12)"}, model)["model"] == "Net(12)"


def test_a_factory_for_an_older_timm_is_followed(found):
    model = MODEL + "from timm.models import register_model\n@register_model\n"
    model += "def own_net(pretrained=False, classes=3):\n    return Net(9, classes)"
    script = "import timm, model\nnet = timm.create_model('own_net', classes=5)"
    assert found({"train.py": script}, model)["model"] == "Net(9, 5)"


def test_a_class_of_settings_gives_the_images_size(found):
    script = "from model import Net\nclass CFG:\n    input_size_h, input_size_w = 96, 80\nnet = Net(5)"
    assert found({"train.py": script})["shape"] == [1, 3, 96, 80]


def test_a_clip_of_poses_has_the_axes_that_its_model_names(found):
    model = """
    class Net(nn.Module):
        def __init__(self, num_point=25, num_person=2, in_channels=3):
            super().__init__()
            self.norm = nn.BatchNorm1d(num_person * in_channels * num_point)

        def forward(self, x):
            if len(x.shape) == 3:
                N, T, VC = x.shape
                x = x.view(N, T, -1, 3).permute(0, 3, 1, 2).unsqueeze(-1)
            N, C, T, V, M = x.size()
            return self.norm(x.permute(0, 4, 3, 1, 2).reshape(N, M * V * C, T))
    """
    script = "from model import Net\nfeeder = {'window_size': 64}\nnet = Net(18)"
    assert found({"train.py": script}, model)["shape"] == [1, 3, 64, 18, 2]


def test_a_waveform_gets_the_samples_that_its_pooling_needs(found):
    model = """
    class Net(nn.Module):
        def forward(self, x):
            x = x.unsqueeze(1).abs().exp().sqrt()
            return F.max_pool1d(F.max_pool1d(x, 100), 100)
    """
    assert found({}, model)["shape"] == [1, 16000]


@pytest.mark.parametrize(("argument", "tokens", "side"), [("img_size=220", 196, 220), ("", 49, 112)])
def test_of_the_sides_that_fit_the_models_own_or_a_usual_one_is_taken(found, argument, tokens, side):
    model = f"""
    class Net(nn.Module):
        def __init__(self, {argument}):
            super().__init__()
            self.embed, self.places = nn.Linear(147, 8), nn.Parameter(torch.zeros(1, {tokens}, 8))

        def forward(self, x):
            return self.embed(F.unfold(x, 7, stride=16, padding=3).transpose(1, 2)) + self.places
    """
    assert found({}, model)["shape"] == [1, 3, side, side]
