"""The real engine, on the CPU. Nothing here depends on how long a run takes."""

import os
import signal
import threading

import pytest

from floplens.pool.counts import Cancelled
from floplens.pool.engines import Engine, MeasuringFailed
from floplens.source import text
from measure.bench import NET

END = "return x  # end"


def failure_of(bench, *args, **kwargs):
    with pytest.raises(MeasuringFailed) as raised:
        bench.measure(*args, **kwargs)
    return raised.value.failure


def test_a_profile_has_times_memory_and_rates(bench):
    bench.count(NET.replace(END, "return x * x.sum().item()"))
    report = bench.session.profile(bench.path, "Net()", "torch.randn(8, 64)", target="cpu", measure=True)
    (model,) = report.to_dict()["models"]
    times = {layer["path"]: layer["cost"]["measured_s"] for layer in model["layers"]}
    lines = {line["line"]: line["cost"]["measured_s"] for line in model["lines"]}
    found, total = model["measurement"], model["total"]
    assert times["layers"] == pytest.approx(times["layers.0"] + times["layers.1"])
    assert 0 < times["layers"] <= lines[bench.line("layer(x)")] < total["measured_s"]
    assert found["peak_bytes"] == pytest.approx(model["memory"]["peak_bytes"], rel=0.05)
    assert found["flops_per_s"]["achieved"] == pytest.approx(total["flops"] / total["measured_s"])
    assert found["flops_per_s"]["peak"] == bench.engine.calibrate("cpu").rates["fp32"]
    assert 0 < found["launch_overhead_s"] < total["measured_s"]
    assert [event["line"] for event in found["events"]] == [bench.line(".item()")]
    for start in ("Python between", "Peak memory", "Achieved", f"net.py:{bench.line('.item()')}"):
        assert any(note.startswith(start) for note in found["notes"])


def test_a_training_step_has_its_phases_and_the_optimizers_memory(bench):
    found = bench.count(train=True).measure()
    assert [name for name, seconds in found.phases if seconds > 0] == ["forward", "backward", "optimizer"]
    assert sum(seconds for _, seconds in found.phases) == pytest.approx(found.total_s)
    assert found.peak_bytes > 4 * 2 * 65 * 64 * 4


def test_the_same_process_runs_the_current_buffers(bench, tmp_path):
    helper = tmp_path / "helper.py"
    helper.write_text("def check():\n    pass\n")
    bench.count("from helper import check\n" + NET.replace(END, "check()\n        " + END))
    first = failure_of(bench, (END, "raise ValueError('first')"))
    pid = bench.engine.pid
    second = failure_of(bench, buffers={text.canonical(helper): "def check():\n    raise KeyError(2)\n"})
    assert (first.message, first.line) == ("ValueError: first", bench.line(END))
    assert (second.message, os.path.basename(second.file), second.line) == ("KeyError: 2", "helper.py", 2)
    assert bench.engine.pid == pid


def test_nothing_of_one_run_reaches_the_next(bench):
    bench.count()
    state = "raise ValueError((torch.get_default_dtype(), nn.functional.relu.__module__, {}))"
    kept = "torch.__dict__.setdefault('last', __import__('weakref').ref(self))() is self"
    failure_of(bench, (END, f"torch.set_default_dtype(torch.double); {state.format(kept)}"))
    after = failure_of(bench, (END, state.format("torch.__dict__.pop('last')()")))
    assert after.message == "ValueError: (torch.float32, 'torch.nn.functional', None)"
    failure_of(bench, (END, "nn.functional.relu = lambda x: x; raise ValueError"))
    after = failure_of(bench, (END, state.format(0)))
    assert after.message == "ValueError: (torch.float32, 'torch.nn.functional', 0)"


def test_a_module_that_cannot_run_twice_gets_a_fresh_process(bench):
    once = "assert 'DEFINED' not in os.environ; os.environ['DEFINED'] = '1'; super().__init__()"
    bench.count(NET.replace(END, "assert not hasattr(self, 'real'), 'it ran'\n        " + END))
    edit = ("super().__init__()", f"{once}; self.real = 1")
    assert [failure_of(bench, edit).message for _ in range(2)] == ["AssertionError: it ran"] * 2


def test_code_that_names_cuda_runs_on_the_cpu(bench):
    found = bench.count(NET.replace(END, "return x.cuda() + torch.ones(64, device='cuda:1')")).measure()
    assert any("names another device" in note for note in found.notes)


def test_what_cannot_fit_is_refused_with_a_batch_that_would(bench):
    bench.count(input="torch.randn(2**30, 2**4, 64)")
    message = failure_of(bench, ("super().__init__()", "os.abort()")).message
    assert "it needs 12.0 TiB" in message
    assert 0 < int(message.partition("A batch of ")[2].split()[0]) < 2**30


def test_running_out_of_memory_is_explained_and_the_engine_lives_on(bench):
    failure = failure_of(bench.count(), (END, "torch.empty(2**60)"))
    assert failure.message.startswith("CPU ran out of memory here.")
    assert failure.line == bench.line(END)
    assert bench.engine.pid is not None


def test_an_unknown_device_names_those_that_there_are(bench):
    bench.device = "cuda:99"
    assert "There is no device 'cuda:99'" in failure_of(bench.count()).message


def test_cancelling_ends_the_running_job_and_the_waiting_one(bench):
    outcomes = []

    def waiting():
        with pytest.raises(Cancelled):
            bench.measure(on_update=lambda *update: outcomes.append("ran beside the other"))
        outcomes.append("cancelled")

    def on_update(message, fraction, measurement):
        if message == "Warming up":
            other.start()
            while len(bench.engine._jobs) < 2:
                other.join(0.01)
            bench.engine.cancel()

    other = threading.Thread(target=waiting)
    with pytest.raises(Cancelled):
        bench.count().measure(on_update=on_update)
    other.join()
    assert outcomes == ["cancelled"]


def test_a_run_that_never_ends_can_be_cancelled(bench, tmp_path):
    started = tmp_path / "started"

    def on_update(message, fraction, measurement):
        while message.startswith("Building") and not started.exists():
            threading.Event().wait(0.01)
        if started.exists():
            bench.engine.cancel()

    with pytest.raises(Cancelled):
        bench.count().measure((END, f"open({str(started)!r}, 'w'); __import__('time').sleep(600)"), on_update)
    assert bench.engine.pid is None


def test_a_crash_is_blamed_on_its_line_and_a_killed_engine_is_replaced(bench):
    failure_of(bench.count(), (END, "raise ValueError"))
    os.kill(bench.engine.pid, signal.SIGTERM)
    failure = failure_of(bench, (END, "os.abort()"))
    assert (failure.message, failure.line) == ("The code crashed Python: Aborted", bench.line(END))


def test_an_idle_engine_ends(bench):
    engine = Engine(bench.session._pool, idle_s=0.5)
    failure_of(bench.count(), (END, "raise ValueError"), engine=engine)
    if timer := engine._timer:
        timer.join()
    assert engine.pid is None


def test_a_run_that_outlasts_the_time_limit_is_blamed_on_its_line(bench):
    model = bench.count().model
    model.options = model.options._replace(timeout_s=0.5)
    failure = failure_of(bench, (END, "__import__('time').sleep(600)"))
    assert "still running here when its 0.5 s were up" in failure.message
    assert failure.line == bench.line(END)
