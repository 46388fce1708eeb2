"""Builds and counts five models with FlopLens and with its peers, and prints a Markdown table.

Each tool has a process of its own for each model, in which it is timed after a first run. `peers.py BERT`
runs one model.
"""

import gc
import json
import statistics
import sys
import time
from contextlib import ExitStack, nullcontext
from subprocess import DEVNULL, PIPE, Popen

import psutil
import torch
from subjects import SUBJECTS

ROUNDS = 15
TOLERANCE = 0.02


def floplens(build, make_input, forget):
    """What a worker does for a scenario, without its guard, and the sums that the host then takes."""
    from floplens.analysis.costs import Figures
    from floplens.config.options import Options
    from floplens.hardware.datasheets import DEVICES
    from floplens.worker.machine import modes
    from floplens.worker.scenario import retries
    from floplens.worker.scenario.subject import Subject
    from floplens.worker.tracing import shape_cache
    from floplens.worker.tracing.inventory import Scope
    from floplens.worker.tracing.simulation import Simulation

    if forget:
        shape_cache.forget()
    scope = Scope(lambda path: path.endswith(("resnet.py", "_transformer.py", "_bert.py", "_llama.py")), bool)
    with modes.simulating(Simulation(DEVICES["h100"].gpu)) as simulation:
        outcome = retries.count(simulation, lambda: Subject(build(), (make_input(),), {}), Options(), scope)
    if outcome.error:
        raise outcome.error
    figures = Figures(outcome.trace, DEVICES["h100"])
    assert figures.memory.peak_bytes
    return figures.total.macs


def flop_counter(model, x):
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False) as counter:
        model(x)
    return counter.get_total_flops() / 2


def thop(model, x):
    from thop import profile

    return profile(model, (x,), verbose=False)[0]


def fvcore(model, x):
    from fvcore.nn import FlopCountAnalysis

    return (
        FlopCountAnalysis(model, x).unsupported_ops_warnings(False).uncalled_modules_warnings(False).total()
    )


def torchinfo(model, x):
    from torchinfo import summary

    return summary(model, input_data=x, verbose=0, device=x.device).total_mult_adds


PEERS = {
    f"{label}, {where}": (count, where)
    for label, count, places in (
        ("FlopCounterMode", flop_counter, ("meta", "real")),
        ("thop", thop, ("meta", "real")),
        ("fvcore", fvcore, ("meta", "real")),
        ("torchinfo", torchinfo, ("meta", "real")),
    )
    for where in places
}
OURS = {"FlopLens, seen shapes": False, "FlopLens, new shapes": True}


def once(tool, subject):
    build, make_input, _, _ = SUBJECTS[subject]
    if tool in OURS:
        return floplens(build, make_input, OURS[tool])
    count, where = PEERS[tool]
    with torch.device("meta") if where == "meta" else nullcontext():
        model, x = build().eval(), make_input()
    with torch.no_grad():
        return count(model, x)


def serve(tool, subject):
    """Reports a first run, and then times one more for each line that it reads."""
    import resource

    answers, sys.stdout = sys.stdout, sys.stderr
    if tool in OURS:
        from floplens.worker.machine import patches, patching

        patching.apply(ExitStack(), [*patches.GPU, *patches.TRACING, *patches.EAGER])
    before = psutil.Process().memory_info().rss
    macs = once(tool, subject)
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
    gc.freeze()
    gc.disable()
    print(json.dumps({"macs": macs, "bytes": grown}), file=answers, flush=True)
    for _ in sys.stdin:
        once(tool, subject)  # the other tools have emptied the processor's caches
        gc.collect()
        started = time.perf_counter()
        once(tool, subject)
        seconds = time.perf_counter() - started
        gc.collect()
        print(seconds, file=answers, flush=True)


def race(tools, subject, rounds):
    """The tools take turns, so that a slow spell of the machine meets them all."""
    found, processes = {}, {}
    with ExitStack() as stack:
        for tool in tools:
            command = [sys.executable, __file__, "--serve", tool, subject]
            process = stack.enter_context(Popen(command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, text=True))
            if first := process.stdout.readline():
                found[tool], processes[tool] = {**json.loads(first), "times": []}, process
        for _ in range(rounds):
            for tool, process in processes.items():
                print(file=process.stdin, flush=True)
                found[tool]["times"].append(float(process.stdout.readline()))
    return found


def column(subject):
    _, _, macs, is_small = SUBJECTS[subject]
    on_meta, real = ([tool for tool in PEERS if tool.endswith(where)] for where in ("meta", "real"))
    found = race([*OURS, *on_meta], subject, ROUNDS)
    for tool in real if is_small else ():
        found |= race([tool], subject, 3)
    cells, right = {}, {}
    for tool in (*OURS, *on_meta, *real):
        if tool not in found:
            cells[tool] = "too large" if tool in real and not is_small else "fails"
            continue
        seconds, error = statistics.median(found[tool]["times"]), found[tool]["macs"] / macs - 1
        cells[tool] = f"{seconds * 1e3:,.0f} ms, {found[tool]['bytes'] / 1e6:,.0f} MB"
        if abs(error) <= TOLERANCE:
            right[tool] = seconds
        else:
            cells[tool] += f", **{error:+.0%}**"
    best = min((seconds for tool, seconds in right.items() if tool in PEERS), default=None)
    ratios = [f"{best / right[tool]:.1f}×" if best and tool in right else "–" for tool in OURS]
    return cells | {"Faster than the fastest right peer: seen, new": ", ".join(ratios)}


def main(names):
    columns = {subject: column(subject) for subject in names or SUBJECTS}
    print(f"| | {' | '.join(columns)} |\n|---{'|---' * len(columns)}|")
    for row in next(iter(columns.values())):
        print(f"| {row} | {' | '.join(cells[row] for cells in columns.values())} |")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--serve"]:
        serve(*sys.argv[2:])
    else:
        main(sys.argv[1:])
