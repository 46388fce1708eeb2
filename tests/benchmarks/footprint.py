"""What the daemon costs an editor: waits, memory and idle CPU time. Linux only."""

import statistics
import sys
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parent.parent))
from floplens.pool.workers import forks
from lspclient import Buffer, Editor
from waiting import until

LLAMA = """import torch
from transformers import LlamaConfig, LlamaForCausalLM

def config():
    return LlamaConfig(vocab_size=128256, hidden_size=8192, intermediate_size=28672, num_hidden_layers=80,
                       num_attention_heads=64, num_key_value_heads=8)

# floplens: Llama(config())(torch.zeros(1, 2048, dtype=torch.long))
class Llama(LlamaForCausalLM):
    pass
"""
SAMPLE = Path(__file__).parents[2] / "samples" / "transformer.py"
IDLE_S = 10


def seconds(action):
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def opened(editor, folder, name, source):
    (folder / name).write_text(source, encoding="utf-8")
    return Buffer(editor, folder / name)


def is_current(buffer, piece):
    lens = buffer.lens(piece)
    return "FLOPs" in lens and "stale" not in lens


def keystroke_s(buffer, piece, template):
    """`template` is the text, with SIZE in place of a size."""

    def edit(size):
        time.sleep(0.5)
        buffer.set(template.replace("SIZE", str(size)))
        return seconds(lambda: until(lambda: is_current(buffer, piece)))

    return statistics.median([edit(size) for size in range(1000, 1088, 8)])


def own_bytes_while_counting(daemon, buffer):
    """The most memory that a forked worker does not share with its warm parent."""
    most = 0
    time.sleep(1)
    worker = daemon.children(recursive=True)[-1]
    buffer.set(LLAMA)
    with suppress(psutil.Error):
        while worker.status() != psutil.STATUS_ZOMBIE:
            most = max(most, worker.memory_full_info().uss)
    return most


def main(folder):
    started = time.perf_counter()
    with closing(Editor(folder)) as editor:
        daemon = psutil.Process(editor.server.pid)
        opened(editor, folder, "plain.py", "import json\n\n\nclass Plain(dict):\n    pass\n").ask("codeLens")
        print(f"Workers for a file with no model: {len(daemon.children())}")
        sample = opened(editor, folder, "transformer.py", SAMPLE.read_text(encoding="utf-8"))
        until(lambda: sample.ask("codeLens"))
        print(f"From the daemon's start to the first lenses: {time.perf_counter() - started:.2f} s")
        until(lambda: is_current(sample, "class GPT"))
        print(f"To the first figures: {time.perf_counter() - started:.1f} s")
        waited = keystroke_s(sample, "class GPT", sample.text.replace("50257", "SIZE"))
        print(f"From an edit to new figures, in the sample: {waited * 1e3:.0f} ms")
        llama = opened(editor, folder, "llama.py", LLAMA)
        until(lambda: is_current(llama, "class Llama"))
        waited = keystroke_s(llama, "class Llama", LLAMA.replace("28672", "2SIZE"))
        print(f"The same in Llama 70B: {waited * 1e3:.0f} ms")
        if not forks():
            return
        print(f"A worker's own memory for Llama 70B: {own_bytes_while_counting(daemon, llama) / 1e6:.0f} MB")
        time.sleep(2)
        everyone = [daemon, *daemon.children(recursive=True)]
        before = sum(sum(process.cpu_times()[:2]) for process in everyone)
        time.sleep(IDLE_S)
        used = sum(sum(process.cpu_times()[:2]) for process in everyone) - before
        print(f"CPU time of all processes in {IDLE_S} idle seconds: {used:.2f} s")
        print(f"The idle daemon: {daemon.memory_info().rss / 1e6:.0f} MB")
        print(f"The idle workers: {sum(p.memory_full_info().pss for p in everyone[1:]) / 1e6:.0f} MB")


def reopening(folder):
    for window in ("first", "second"):
        started = time.perf_counter()
        with closing(Editor(folder)) as editor:
            sample = opened(editor, folder, "again.py", SAMPLE.read_text(encoding="utf-8"))
            until(lambda sample=sample: is_current(sample, "class GPT"))
            print(f"To the figures in a {window} window: {time.perf_counter() - started:.1f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
        reopening(Path(scratch))
