"""A script that fails, hangs or meddles gets a useful answer, and leaves nothing behind."""

import pytest

from waiting import has_ended, until

TRAIN = """
model = nn.Linear(64, 64).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(999):
    model(torch.randn(8, 64).cuda()).sum().backward(); optimizer.step()
"""


def test_a_failure_names_the_users_line(dry):
    error = dry(TRAIN.replace("randn(8, 64)", "randn(8, 65)"), status="error")["error"]
    assert (error["line"], error["message"]) == (8, "Linear 64→64 expects 64 features, but got 65 in 8×65")


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (
            "import argparse; p = argparse.ArgumentParser(); p.add_argument('data'); p.parse_args()",
            "required: data",
        ),
        ("print('nothing to see')", "without calling a model"),
        ("import not_installed", "`not_installed`, which is not installed"),
        ("for x in", "SyntaxError"),
        ("import os; os._exit(3)", "ended Python"),
    ],
)
def test_a_script_that_never_gets_to_a_model_says_why(dry, source, words):
    assert words in dry(source, status="error")["error"]["message"]


def test_a_script_that_hangs_is_ended_with_its_line_and_its_output(dry):
    run = dry("import os, time\nprint(os.getpid())\ntime.sleep(999)", status="error", timeout_s=1)
    assert run["error"]["line"] == 6
    until(lambda: has_ended(int(run["output"])))


def test_figures_outlast_a_crash_after_the_steps(dry):
    run = dry(TRAIN + "import os; os.abort()")
    assert (run["train"]["cost"]["macs"], run["verdict"]) == (2 * 8 * 64 * 64, "fits so far")


def test_logs_checkpoints_and_programs_change_nothing(dry, write):
    write("precious", "runs/last.pt")
    meddling = """
import os, shutil, subprocess, multiprocessing
shutil.rmtree("runs"); os.makedirs("runs/new"); os.chdir("runs/new")
open("log.txt", "w").write("kept"); torch.save(model.state_dict(), "last.pt")
model.load_state_dict(torch.load("last.pt"))
os.system("touch made"); subprocess.check_output(["touch", "made"])
print(open("log.txt").read(), multiprocessing.Pool(4).map(abs, [-1]), os.environ["WANDB_MODE"])
"""
    run = dry(TRAIN + meddling)
    assert (run["output"], run["verdict"]) == ("kept [1] disabled\n", "fits")
    assert "`touch made` was not started" in run["notes"]


def test_a_condition_that_stops_the_script_gets_its_other_answer(dry):
    guarded = TRAIN.replace(
        "optimizer.step()",
        "\n    if model.weight.grad.isfinite().all(): optimizer.step()\n    else: raise ValueError",
    )
    assert dry(guarded)["train"]["cost"]["macs"] == 2 * 8 * 64 * 64


def test_without_its_data_it_gives_the_model_with_its_optimizer_and_a_guessed_batch(dry):
    source = """
    import argparse, numpy
    parser = argparse.ArgumentParser(); parser.add_argument("--batch-size", type=int)
    def main(args):
        data = numpy.load("data/train.npy")
        num_classes = int(data.max())
        model = nn.Sequential(nn.Linear(100, 512), nn.Linear(512, num_classes)).cuda()
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        while True:
            model(torch.tensor(data[: args.batch_size])).sum().backward()
            optimizer.step()
    main(parser.parse_args())
    """
    run = dry(source, "--batch-size", "48", status="error")
    assert (run["error"]["line"], run["error"]["message"]) == (
        8,
        "The script's data is not here: data/train.npy",
    )
    assert (run["guessed"], run["verdict"], run["train"]["input_shapes"][0][0]) == (True, "fits so far", 48)
    assert run["memory"]["optimizer_bytes"] == run["memory"]["weights_bytes"]
    assert "is a guess, but its size is the script's" in run["notes"] and "num_classes = " in run["notes"]


@pytest.mark.parametrize(
    ("steps", "side"), [("", 32), ("transforms.Resize(96), transforms.RandomCrop(64), ", 64)]
)
def test_a_guessed_batch_has_the_images_that_the_script_would_load(dry, steps, side):
    source = f"""
    from torchvision import datasets, transforms
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten()).cuda()
    loader = torch.utils.data.DataLoader(
        datasets.CIFAR10("data", transform=transforms.Compose([{steps}transforms.ToTensor()])), batch_size=128
    )
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for images, labels in loader:
        F.cross_entropy(model(images.cuda()), labels.cuda()).backward(); optimizer.step()
    """
    assert dry(source, status="error")["train"]["input_shapes"] == [[128, 3, side, side]]


def test_a_model_that_is_not_cached_is_named(session, write, tmp_path):
    write("from transformers import AutoModel\nAutoModel.from_pretrained('nobody/no-model')", "train.py")
    report = session.run(["train.py"], tmp_path)
    assert report._run.result.missing_repository == "nobody/no-model"
    assert report.to_dict()["run"]["error"]["line"] == 5
