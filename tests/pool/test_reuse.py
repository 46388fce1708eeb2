"""Without fork a worker counts again, but only if nothing of the last count is left in it."""

import shutil
import sys
import textwrap
import threading
import time
from pathlib import Path

import pytest

import floplens
from floplens.config.options import Options
from floplens.pool import workers
from floplens.pool.counts import Cancelled, Count
from floplens.source import text
from floplens.source.outline import outline
from floplens.source.scenario import Scenario

# Its number of parameters is the worker's process id.
NET = """
import decimal, logging, os, signal, sys, threading, time, warnings
from torch.utils import _pytree

{top}

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(1, os.getpid(), bias=False)

    def forward(self, x):
        y = self.fc(x)
{body}
        return y
"""


@pytest.fixture(scope="module")
def unforked(tmp_path_factory):
    with pytest.MonkeyPatch.context() as environment:
        environment.setenv("FLOPLENS_FORK", "0")
        session = floplens.Session()
    with session:
        path = tmp_path_factory.mktemp("first") / "model.py"
        path.write_text("import torch\nfrom torch import nn\n" + source(), encoding="utf-8")
        for _ in range(2):  # a session's first worker is not kept, and the next may import something
            worker_of(session, path)
        yield session


def source(body="pass", top=""):
    return NET.format(top=textwrap.dedent(top), body=textwrap.indent(body, " " * 8))


def model_of(session, path, **options):
    (model,) = session.profile(path, "Net()", "torch.randn(1, 1)", **options).to_dict()["models"]
    return model


def worker_of(session, path, **options):
    model = model_of(session, path, **options)
    assert model["error"] is None
    return model["total"]["params"]


def twice(session, write, change, sign, **options):
    """Each count finds no sign of the change until it has made it."""
    path = write(source(f"assert not ({sign})\n{change}\nassert {sign}"))
    return [worker_of(session, path, **options) for _ in range(2)]


# fmt: off
UNDONE = [
    ("F.relu = F.gelu", "F.relu is F.gelu"),
    ("vars(F).update(relu=F.gelu)", "F.relu is F.gelu"),
    ("type.__setattr__(nn.Linear, '__len__', lambda _: 3)", "hasattr(self.fc, '__len__') and len(self.fc)"),
    ("del nn.ReLU.forward", "'forward' not in vars(nn.ReLU)"),
    ("nn.ReLU.forward.is_patched = True", "hasattr(nn.ReLU.forward, 'is_patched')"),
    ("nn.Linear.__constants__.append('mine')", "'mine' in nn.Linear.__constants__"),
    ("import builtins; builtins.size = 3", "hasattr(sys.modules['builtins'], 'size')"),
    ("nn.modules.module.register_module_forward_hook(lambda *_: 7)", "nn.Identity()(0) == 7"),
    ("self.extra = type('Extra', (nn.Tanh,), {})", "nn.Tanh.__subclasses__()"),
    ("_pytree._private_register_pytree_node(Net, lambda _: ([], 0), lambda *_: 0)",
     "any(each.__name__ == 'Net' for each in _pytree.SUPPORTED_NODES)"),
    ("torch.library.define('reused::twice', '(Tensor x) -> Tensor'); "
     "torch.library.impl('reused::twice', 'default', lambda x: x + x)", "hasattr(torch.ops.reused, 'twice')"),
    ("logging.getLogger().addHandler(logging.NullHandler())", "logging.getLogger().handlers"),
    ("warnings.filterwarnings('error', 'mine')", "'mine' in str(warnings.filters)"),
    ("sys.modules['stub'] = type(sys)('stub')", "'stub' in sys.modules"),
    ("sys.path.append('elsewhere')", "'elsewhere' in sys.path"),
    ("os.environ['MINE'] = '1'", "'MINE' in os.environ"),
    ("os.chdir('..')", "'.git' not in os.listdir()"),
    ("open('note', 'w').close()", "os.path.exists('note')"),
    ("open(os.environ['TMPDIR'] + '/note', 'w').close()", "os.path.exists(os.environ['TMPDIR'] + '/note')"),
    ("import fnmatch; translate = fnmatch._compile_pattern; missed = translate.cache_info().misses; "
     "translate('mine'); self.missed = translate.cache_info().misses > missed", "vars(self).get('missed')"),
    ("sys.setrecursionlimit(4321)", "sys.getrecursionlimit() == 4321"),
    ("signal.signal(signal.SIGTERM, lambda *_: 0)", "callable(signal.getsignal(signal.SIGTERM))"),
    ("decimal.getcontext().prec = 3", "decimal.getcontext().prec == 3"),
    ("torch.set_default_dtype(torch.float64)", "torch.get_default_dtype() is torch.float64"),
    ("torch.set_default_device('cuda')", "torch.ones(1).is_cuda"),
    ("torch.backends.cuda.matmul.allow_tf32 = True", "torch.backends.cuda.matmul.allow_tf32"),
    ("torch.set_autocast_dtype('cpu', torch.half)", "torch.get_autocast_dtype('cpu') is torch.half"),
    ("torch.backends.cuda.enable_flash_sdp(False)", "not torch.backends.cuda.flash_sdp_enabled()"),
]
# fmt: on


@pytest.mark.parametrize(("change", "sign"), UNDONE)
def test_a_change_is_undone_in_the_same_worker(unforked, write, change, sign):
    first, second = twice(unforked, write, change, sign)
    assert first == second


@pytest.mark.parametrize(
    "change",
    [
        "threading.Thread(target=time.sleep, args=(600,)).start()",
        "nn.ReLU.__init__.__defaults__ = (True,)",
        "import codecs; codecs.register_error('mine', lambda error: ('?', 1))",
        pytest.param("torch.autocast_increment_nesting()", marks=pytest.mark.slow),
        pytest.param("len(b'x' * 1400 * 2**20)", marks=pytest.mark.slow),
    ],
)
def test_a_worker_that_cannot_be_shown_to_be_clean_is_replaced(unforked, write, change):
    assert worker_of(unforked, write(source(change))) != worker_of(unforked, write(source()))


def test_a_new_library_costs_one_worker(unforked, write):
    path = write(source("import tabnanny"))
    first, second, third = (worker_of(unforked, path) for _ in range(3))
    assert first != second == third


def test_an_edited_operator_has_its_new_shape(unforked, write):
    top = """
        @torch.library.custom_op("reused::widen", mutates_args=())
        def widen(x: torch.Tensor) -> torch.Tensor:
            return x.repeat(1, {0})

        @widen.register_fake
        def _(x):
            return x.repeat(1, {0})
    """
    body = "assert widen(torch.empty(5000, 5000)).shape[1] == 5000 * {0}"
    # The first may import a part of torch.
    _, second, third = (worker_of(unforked, write(source(body.format(n), top.format(n)))) for n in (2, 3, 4))
    assert second == third


def test_what_dies_after_the_count_changes_no_file_and_no_library(unforked, write):
    kept = write("kept", "notes.txt")
    top = f"""
        class Late:
            def __del__(self, os=os, F=F):
                F.is_marked = True
                os.remove({str(kept)!r})
    """
    path = write(source("assert not hasattr(F, 'is_marked')\nnn.ReLU.late = Late()", top))
    assert worker_of(unforked, path) == worker_of(unforked, path)
    assert kept.read_text() == "kept"


def test_the_projects_folder_can_be_removed_at_once(unforked, write):
    path = write(source(), "project/model.py")
    write("", "project/pyproject.toml")
    worker_of(unforked, path)
    shutil.rmtree(path.parent)
    assert not path.parent.exists()


def test_the_guard_can_be_lifted_after_a_count_that_had_it(unforked, write, tmp_path):
    path = write(source("open('out.txt', 'w').close()"))
    worker_of(unforked, path)
    assert not (tmp_path / "out.txt").exists()
    write("[tool.floplens]\nguard = false", "pyproject.toml")
    worker_of(unforked, path)
    assert (tmp_path / "out.txt").exists()


@pytest.mark.parametrize(("turn", "is_kept"), [("self.fc(x)", True), ("pass", False)])
def test_a_cancelled_count_stops_at_the_next_layer_or_is_killed(unforked, write, turn, is_kept):
    before = worker_of(unforked, write(source()))
    body = f"open(os.environ['TMPDIR'] + '/running', 'w').close()\nwhile True: time.sleep(0.01); {turn}"
    path, pool = str(write(source(body))), unforked._pool
    scenario = Scenario("Net()", "torch.randn(1, 1)")
    count = Count(outline(path, text.read(path), {}), Options(timeout_s=600), [("", scenario)], False)

    def cancel_once_it_runs():
        while not list(Path(pool.scratch()).glob("*/running")):
            time.sleep(0.05)
        count.cancel()

    threading.Thread(target=cancel_once_it_runs, daemon=True).start()
    with pytest.raises(Cancelled):
        count.run(pool)
    assert (worker_of(unforked, write(source())) == before) == is_kept


def test_a_spare_waits_for_a_pause_unless_it_is_needed(monkeypatch):
    monkeypatch.setenv("FLOPLENS_FORK", "0")
    monkeypatch.setattr(workers, "PAUSE_BEFORE_A_SPARE_S", 3600)
    pool = workers.Pool(sys.executable, workers.KEPT)
    try:
        counting = pool.take_for_count(guarded=True)
        time.sleep(0.2)
        assert pool._starting is counting.worker
        spare = pool.take()
        assert spare.pid != counting.worker.pid
        spare.close()
        counting.worker.close()
    finally:
        pool.close()
