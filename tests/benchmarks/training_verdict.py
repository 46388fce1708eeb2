"""Times the verdict on a Llama-8B training step, as a class and as a script, beside torch's memory tracker.

Run it alone: `python tests/benchmarks/training_verdict.py`.
"""

import statistics
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil
import torch
import transformers
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker

import floplens

MODEL = """LlamaForCausalLM(LlamaConfig(vocab_size=128256, hidden_size=4096, intermediate_size=14336,
    num_hidden_layers=32, num_attention_heads=32, num_key_value_heads=8))"""
INPUT = "torch.randint(1, 1000, (1, 4096)), labels=torch.randint(1, 1000, (1, 4096))"
RUNS = 3
SCRIPT = f"""
import sys, torch
from transformers import LlamaConfig, LlamaForCausalLM
torch.set_default_dtype(torch.bfloat16)
model = {MODEL}.cuda()
optimizer = torch.optim.AdamW(model.parameters())
ids = torch.randint(1, 1000, (1, 4096), device="cuda")
for step in range(int(sys.argv[1])):
    model(ids, labels=ids).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
with torch.no_grad():
    for batch in range(int(sys.argv[1])):
        model(ids)
"""
QLORA = str(Path(__file__).parents[2] / "samples" / "qlora" / "train.py")


def ours(session):
    report = session.profile("transformers", MODEL, INPUT, train=True, precision="bf16", target="h100")
    return report.to_dict()["models"][0]["memory"]["peak_bytes"]


def dry(session, *words):
    return session.run(words, target="h100").to_dict()["run"]["memory"]["peak_bytes"]


def worker_bytes(run):
    """The most that any process has to itself, which for a forked worker is what it has added."""
    thread, most = threading.Thread(target=run), 0
    thread.start()
    while thread.is_alive():
        with suppress(psutil.Error):
            workers = [worker for parent in psutil.Process().children() for worker in parent.children()]
            most = max([most, *(worker.memory_full_info().uss for worker in workers)])
        time.sleep(0.05)
    return most


def theirs():
    """Two steps, since the optimizer's state exists only after the first."""
    names = {name: getattr(transformers, name) for name in ("LlamaForCausalLM", "LlamaConfig")}
    with FakeTensorMode():
        torch.set_default_dtype(torch.bfloat16)
        model = eval(MODEL, names).train()
        torch.set_default_dtype(torch.float32)
        ids = torch.randint(1, 1000, (1, 4096))
        optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
        tracker = MemTracker()
        tracker.track_external(model, optimizer, ids)
        with tracker:
            for _ in range(2):
                tracker.reset_mod_stats()
                model(ids, labels=ids).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
    return max(snapshot["Total"] for snapshot in tracker.get_tracker_snapshot("peak").values())


def timed(name, run):
    times = []
    for _ in range(1 + RUNS):
        start = time.perf_counter()
        peak_bytes = run()
        times.append(time.perf_counter() - start)
    seconds = statistics.median(times[1:])
    print(f"{name}: {seconds:.2f} s, peak {peak_bytes / 2**30:.1f} GiB", flush=True)


if __name__ == "__main__":
    with floplens.Session() as warm, tempfile.TemporaryDirectory() as folder:
        warm.profile("transformers", "LlamaConfig()", "1x1")  # the warm parent imports transformers
        timed("The class", lambda: ours(warm))
        script = Path(folder, "train.py")
        script.write_text(SCRIPT, encoding="utf-8")
        for words in ((script, "10"), (script, "10000000"), (QLORA, "--batch", "4")):
            timed(f"A dry run of {words}", lambda words=words: dry(warm, *words))
            print(f"  its worker adds {worker_bytes(lambda words=words: dry(warm, *words)) >> 20} MiB")
    timed("mem_tracker", theirs)
