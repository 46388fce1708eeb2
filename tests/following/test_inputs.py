"""The input that a script gives its model, with or without its data."""

import pytest

from following.projects import MODEL, TRAIN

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


@pytest.mark.parametrize(("channels", "length"), [(1, 8192), (80, 32)])
def test_a_sound_has_the_scripts_samples_or_their_frames(found, channels, length):
    model = MODEL.replace("Conv2d(3", f"Conv2d({channels}").replace("Conv2d", "Conv1d")
    sizes = "h = dict(sampling_rate=22050, segment_size=8192, hop_size=256)"
    assert found({"train.py": f"from model import Net\n{sizes}\nnet = Net(5)"}, model)["shape"] == [
        1,
        channels,
        length,
    ]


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


def test_an_encoder_decoder_gets_a_whole_sequence_on_each_side(session):
    model = "T5Model(T5Config(num_layers=1))"
    (own,) = session.profile("transformers", model).to_dict()["models"]
    assert own["scenario"]["input_shapes"] == [[1, 128], [1, 128]]


def test_a_detector_is_trained_on_an_object(session):
    model = "fasterrcnn_mobilenet_v3_large_320_fpn(weights_backbone=None)"
    (own,) = session.profile("torchvision.models.detection", model, train=True).to_dict()["models"]
    assert own["error"] is None and "'boxes'" in own["scenario"]["input"]


@pytest.mark.parametrize(("stated", "length"), [(8192, 8192), (131072, 128)])
def test_the_longest_context_that_a_model_allows_is_not_its_input(found, stated, length):
    model = (
        "class Net(nn.Sequential):\n    def __init__(self):\n        super().__init__(nn.Embedding(99, 8))"
    )
    script = f"from model import Net\ncontext_length = {stated}\nnet = Net()"
    assert found({"train.py": script}, model)["shape"] == [1, length]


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


@pytest.mark.parametrize(
    ("old", "new", "sides"),
    [
        ("Photos", "Cityscapes", [64, 128]),
        ("num_workers=4", "collate_fn=lambda items: (items[0][0][None, :, :20, :30], 7)", [20, 30]),
    ],
)
def test_a_blank_has_a_known_data_sets_sides_and_meets_the_scripts_collation(found, old, new, sides):
    script = PHOTOS.format("tensor(transforms.Resize(64)(opened(name)))").replace(old, new)
    assert found({"train.py": script})["shape"] == [1, 3, *sides]


def test_a_sample_gives_its_size_to_a_script_that_wants_whole_batches(found):
    script = PHOTOS.format("tensor(opened(name).resize((22, 11)))")
    script = script.replace("    net(photos", "    if len(photos) < 16: break\n    net(photos")
    assert found({"train.py": script})["shape"] == [1, 3, 11, 22]


def test_a_projects_own_transforms_give_the_size(found):
    script = """
    from model import Net
    class Compose:
        def __init__(self, steps): self.steps = steps
    class RandomCrop:
        def __init__(self, size): self.size = size
    for_testing, augment = Compose([RandomCrop((50, 50))]), Compose([RandomCrop((32, 44)), print])
    net = Net(5)
    """
    assert found({"train.py": script})["shape"] == [1, 3, 32, 44]


def test_a_script_that_gives_no_argument_still_gives_the_input(found):
    script = "import absent\nfrom model import Net\ncrop_size = 72\nnet = Net(absent.width)"
    assert found({"train.py": script})["shape"] == [1, 3, 72, 72]


def test_a_forward_gets_as_many_inputs_as_it_takes_from_its_tuple(found):
    model = MODEL.replace("self, x", "self, *pair").replace("(x)", "(pair[0] + pair[1])")
    assert found({}, model)["input_shapes"] == [[1, 3, 224, 224]] * 2


@pytest.mark.parametrize(("width", "shape"), [(48, [1, 128, 48]), (12, [1, 48])])
def test_a_first_layer_that_keeps_its_width_takes_a_sequence(found, width, shape):
    model = MODEL.replace("nn.Conv2d(3, width, 1), nn.Conv2d(width, classes, 1)", f"nn.Linear(48, {width})")
    assert found({}, model)["shape"] == shape


def test_a_docstrings_length_is_the_scripts(found):
    model = (
        MODEL.replace("Conv2d(3", "Conv2d(c_in")
        .replace("Conv2d", "Conv1d")
        .replace("width=2", "c_in, width=2")
    )
    model = model.replace("x):", 'x):\n        """x: (N, C_in, L_in)"""')
    own = found({"train.py": "from model import Net\nseq_length = 784\nnet = Net(1, 5)"}, model)
    assert (own["shape"], own["origin"]) == ([1, 1, 784], "guessed")


def test_a_latent_has_the_size_that_its_model_names(found):
    model = """
    class Net(nn.Module):
        def __init__(self, dim_z=120):
            super().__init__()
            self.first = nn.Linear(dim_z // 6, 8)

        def forward(self, z):
            return sum(map(self.first, z.split(20, -1)))
    """
    assert found({}, model)["shape"] == [1, 120]


def test_a_clip_is_as_long_as_neither_its_joints_nor_a_layers_window(found):
    model = """
    class Net(nn.Module):
        def __init__(self, num_point=25, num_person=2, window_size=3):
            super().__init__()
            self.norm = nn.BatchNorm1d(num_person * num_point * 3)

        def forward(self, x):
            N, C, T, V, M = x.size()
            return self.norm(x.permute(0, 4, 3, 1, 2).reshape(N, M * V * C, T))
    """
    assert found({}, model)["shape"] == [1, 3, 128, 25, 2]
