"""The `floplens` command. Each subcommand imports what it needs, since the daemon ships without rich."""

import argparse
import io
import json
import os
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from floplens.config.options import OPTIMIZERS, choose
from floplens.source.scenario import PRECISIONS
from floplens.version import __version__

if TYPE_CHECKING:
    from floplens.api.report import Report

OK, FAILED, MISUSED, INTERRUPTED = 0, 1, 2, 130
_TARGET = "a name from 'floplens targets'; default: the local GPU, else h100"


def _counting_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return {
        name: getattr(arguments, name)
        for name in "model input train precision target timeout_s optimizer".split()
    }


def _profile(arguments: argparse.Namespace) -> int:
    from floplens.api.report import Report
    from floplens.api.session import Session
    from floplens.render.terminal import tables

    show = _shower(arguments)
    options = {
        name: getattr(arguments, name)
        for name in "measure device remedies sweep gpus nodes network_gbps graph_breaks".split()
    }
    options["largest_batch"] = bool(arguments.train or arguments.largest_batch)
    with tables.console(stderr=True).status("Counting") as status, Session() as session:
        session._on_update = lambda message: status.update(tables.plain(message))
        options |= _counting_options(arguments)
        reports = [
            session.profile(arguments.source, **options | {"model": m}) for m in arguments.model or [None]
        ]
    models = [model for each in reports for model in each._models]
    report = Report(models, reports[0]._classes, arguments.depth)
    show(report)
    is_unexplained = any(model.graph_breaks and model.graph_breaks.failure for model in models)
    return OK if models and all(model.ok for model in models) and not is_unexplained else FAILED


def _plan(arguments: argparse.Namespace) -> int:
    from floplens.api import formats
    from floplens.api.session import Session
    from floplens.render.terminal import tables

    names = "model input gpus nodes fewest precision optimizer target network_gbps timeout_s".split()
    with tables.console(stderr=True).status("Counting") as status, Session() as session:
        session._on_update = lambda message: status.update(tables.plain(message))
        report = session.plan(arguments.source, **{name: getattr(arguments, name) for name in names})
    if arguments.json:
        _print(formats.FORMATS["json"](report, None))
    else:
        tables.console().print(report, crop=False)
    return OK if any(model.planning and model.planning.best for model in report._models) else FAILED


def _wants_to_fetch(repository: str) -> bool:
    if not (sys.stdin.isatty() and sys.stderr.isatty()):
        return False
    print(
        f"Fetch the config and tokenizer of {repository}, without its weights? [y/N] ",
        end="",
        file=sys.stderr,
    )
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def _run(arguments: argparse.Namespace) -> int:
    from floplens.api.session import Session
    from floplens.compare import budgets
    from floplens.compare.changes import Comparison, sides_of_run
    from floplens.render.terminal import tables

    show, limits, notes = (
        _shower(arguments),
        list(map(budgets.parse, arguments.budget)),
        tables.console(stderr=True),
    )
    if any(limit.is_growth for limit in limits):
        raise ValueError("a budget of growth needs an earlier run. Use `floplens diff --run`")
    words = [*["-m", *arguments.module] * bool(arguments.module), *arguments.command]
    words = words[words[:1] == ["--"] :]
    names = (
        "cwd target gpus nodes network_gbps timeout_s measure device every_gpu largest remedies graph_breaks"
    )
    options = {name: getattr(arguments, name) for name in names.split()}
    with Session() as session:

        def attempt(fetch: bool) -> "Report":
            with notes.status("Starting") as status:
                session._on_update = lambda message: status.update(tables.plain(message))
                return session.run(words, **options, fetch=fetch)

        report = attempt(arguments.fetch)
        assert report._run is not None
        if (
            (missing := report._run.result.missing_repository)
            and not arguments.fetch
            and _wants_to_fetch(missing)
        ):
            report = attempt(True)
    run, report._depth = report._run, arguments.depth
    assert run is not None
    if arguments.show_output:
        notes.print(tables.plain(run.output), soft_wrap=True)
    show(report)
    if run.result.missing_repository and not arguments.fetch:
        notes.print("With --fetch, FlopLens downloads the config and the tokenizer, and never the weights.")
    sides = sides_of_run(report.to_dict()["run"])[:1] if limits else []
    breaches = [
        breach for side in sides for limit in limits if (breach := limit.breach(Comparison(None, side)))
    ]
    for breach in breaches:
        notes.print(tables.plain(f"Over budget: {breach}", "red"))
    is_unexplained = report._explained and report._explained.has_failed
    return FAILED if run.failure or run.not_measured or breaches or is_unexplained else OK


def _shower(arguments: argparse.Namespace) -> Callable[["Report"], None]:
    """It prints and saves a report. A wrong format is refused before any work."""
    from floplens.api import formats
    from floplens.render.terminal import tables

    for path in arguments.output:
        formats.format_of(path)
    printed = "json" if arguments.json else choose("format", arguments.format, ("table", *formats.FORMATS))

    def show(report: "Report") -> None:
        if printed == "table":
            tables.console().print(report)
        else:
            _print(formats.FORMATS[printed](report, None))
        for path in arguments.output:
            formats.save(path, report, None)

    return show


def _print(document: str) -> None:
    """A document that goes to a file or a pipe is UTF-8, whatever the system's own encoding."""
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")
    sys.stdout.write(document)


def _diff(arguments: argparse.Namespace) -> int:
    from floplens.compare import budgets, markdown
    from floplens.compare.command import compare

    limits = [budgets.parse(written) for written in arguments.budget]
    names = [arguments.source, *arguments.revisions]
    earlier, comparisons = compare(names, _counting_options(arguments), arguments.is_run)
    breaches = [[breach for limit in limits if (breach := limit.breach(each))] for each in comparisons]
    if arguments.json:
        models = [
            {**each.to_dict(), "breaches": own} for each, own in zip(comparisons, breaches, strict=True)
        ]
        _print(json.dumps({"schema": 1, "before": earlier, "models": models}, indent=2) + "\n")
    else:
        _print(markdown.difference(comparisons, earlier, breaches))
    ran = comparisons and all(each.after.error is None for each in comparisons)
    return OK if ran and not any(breaches) else FAILED


def _doctor(arguments: argparse.Namespace) -> int:
    from floplens import doctor, verify

    if arguments.device and not arguments.verify:
        raise ValueError("--device goes with --verify")
    if arguments.verify:
        if arguments.source:
            raise ValueError("--verify runs models of its own, and takes no file")
        return OK if verify.verify(arguments.device, lambda text: print(text, flush=True)) else FAILED
    return OK if doctor.examine(arguments.source, print) else FAILED


def _targets(arguments: argparse.Namespace) -> int:
    from floplens.config import settings
    from floplens.hardware import targets
    from floplens.render.terminal import devices, tables

    custom = settings.for_file(os.path.join(os.getcwd(), "any.py")).devices
    tables.console().print(devices.table(targets.listed(custom)))
    return OK


def _serve(arguments: argparse.Namespace) -> int:
    from floplens.lsp.server import serve

    serve()
    return OK


def _add_counting_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model",
        action="append",
        help="such as 'Net(10)', or only 'Net'; repeat it to compare; default: every model in the source",
    )
    parser.add_argument("--train", action=argparse.BooleanOptionalAction, help="count a whole training step")
    _add_step_options(parser)


def _add_step_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--input", help="such as 1x3x224x224, or 'torch.randn(1, 8), mask=None'")
    parser.add_argument("--precision", help=f"{', '.join(PRECISIONS)}; default: as written")
    parser.add_argument("--optimizer", help=f"{', '.join(OPTIMIZERS)}; default: adamw")
    parser.add_argument("--target", help=_TARGET)
    parser.add_argument(
        "--timeout", type=float, dest="timeout_s", metavar="SECONDS", help="for each model; default: 30"
    )


def _add_cluster_options(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument("--gpus", type=int, help=f"in each node; default: {default}")
    parser.add_argument("--nodes", type=int, help="default: 1")
    parser.add_argument(
        "--network-gbps",
        type=float,
        metavar="GBPS",
        help="of each node; default: as the target's maker builds it",
    )


def _add_run_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "command",
        nargs=argparse.REMAINDER,
        help="the script and its arguments, a launch line, or a run's name",
    )
    parser.add_argument(
        "-m", dest="module", nargs=argparse.REMAINDER, default=[], help="a module and its arguments"
    )
    parser.add_argument("--target", help=_TARGET)
    _add_cluster_options(parser, "1, or as the launch line says")
    parser.add_argument("--cwd", metavar="FOLDER", help="in which the script runs")
    parser.add_argument("--timeout", type=float, dest="timeout_s", metavar="SECONDS", help="default: 120")
    parser.add_argument("--every-gpu", action="store_true", help="also run it for each of the usual GPUs")
    parser.add_argument(
        "--largest", metavar="ARGUMENT", help="find the largest value of it that fits, as: batch"
    )
    parser.add_argument("--remedies", action="store_true", help="say what torch.compile would save")
    parser.add_argument(
        "--budget", action="append", default=[], metavar="LIMIT", help="fail beyond it: peak=24GiB"
    )
    parser.add_argument(
        "--measure", action="store_true", help="also run its first steps for real, and time them"
    )
    parser.add_argument("--device", help="where --measure runs, if the script leaves that open")
    parser.add_argument(
        "--fetch", action="store_true", help="download a model's config and tokenizer if need be"
    )
    parser.add_argument(
        "--graph-breaks", action="store_true", help="list the graph breaks in what it passes to torch.compile"
    )
    parser.add_argument("--show-output", action="store_true", help="print what the script has printed")


def _add_output_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--depth", type=int, help="how many levels of layers the table shows")
    parser.add_argument("--json", action="store_true", help="print the whole report as JSON")
    parser.add_argument(
        "--format", default="table", help="what to print: table, json, csv, markdown, html or trace"
    )
    parser.add_argument(
        "--output",
        action="append",
        default=[],
        metavar="FILE",
        help="also save it, as .json, .csv, .md, .html, .trace or .pickle",
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="floplens", description="What each layer and line of a PyTorch model costs."
    )
    parser.add_argument("--version", action="version", version=f"floplens {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    profile = commands.add_parser("profile", help="count the models in a file or a module")
    profile.set_defaults(run=_profile)
    profile.add_argument("source", help="a .py or .ipynb file, or the name of an importable module")
    _add_counting_options(profile)
    _add_cluster_options(profile, "1, or as the model's own mesh says")
    profile.add_argument("--measure", action="store_true", help="also run it for real, and time it")
    profile.add_argument("--device", help="where --measure runs, such as cuda:1, mps or cpu")
    profile.add_argument(
        "--largest-batch", action="store_true", help="find the largest batch that fits; --train does too"
    )
    profile.add_argument("--remedies", action="store_true", help="trace what each way of saving memory saves")
    profile.add_argument(
        "--sweep", metavar="AXIS[=N,N,...]", help="trace other sizes of batch, length or resolution"
    )
    profile.add_argument(
        "--graph-breaks", action="store_true", help="list where torch.compile's graph breaks"
    )
    _add_output_options(profile)

    run = commands.add_parser(
        "run", help="dry-run a script: does it fit, and how long is a step?", allow_abbrev=False
    )
    run.set_defaults(run=_run)
    _add_run_options(run)
    _add_output_options(run)

    plan = commands.add_parser("plan", help="find how to train a model on several GPUs, or how few will do")
    plan.set_defaults(run=_plan)
    plan.add_argument("source", help="a .py or .ipynb file, or the name of an importable module")
    plan.add_argument("--model", help="such as 'Net(10)', or only 'Net'; default: the largest in the source")
    _add_step_options(plan)
    _add_cluster_options(plan, "find the fewest that will do")
    plan.add_argument("--fewest", action="store_true", help="find the fewest, in nodes of --gpus")
    plan.add_argument("--json", action="store_true", help="print the whole report as JSON")

    diff = commands.add_parser("diff", help="show, as Markdown, what a change did to the figures")
    diff.set_defaults(run=_diff)
    diff.add_argument("source", help="a .py or .ipynb file, or the earlier of two saved .json reports")
    diff.add_argument(
        "revisions",
        nargs="*",
        metavar="BEFORE [AFTER]",
        help="git revisions, a range or a saved report; default: HEAD, and the files as they are",
    )
    _add_counting_options(diff)
    diff.add_argument(
        "--budget",
        action="append",
        default=[],
        metavar="LIMIT",
        help="fail beyond it: flops=+5%%, macs=4G, params=130M, peak=24GiB or time=5ms",
    )
    diff.add_argument(
        "--run",
        action="store_true",
        dest="is_run",
        help="the source is a command to dry-run, in quotes, or a run's name",
    )
    diff.add_argument("--json", action="store_true", help="print JSON instead")

    doctor = commands.add_parser("doctor", help="check the set-up, and say how to mend it")
    doctor.set_defaults(run=_doctor)
    doctor.add_argument("source", nargs="?", help="also check this file, with its project's settings")
    doctor.add_argument(
        "--verify", action="store_true", help="run a few models for real, and print forecast beside measured"
    )
    doctor.add_argument("--device", help="where --verify runs: cuda, mps or cpu; default: the GPU")

    commands.add_parser("targets", help="list the devices for which time is forecast").set_defaults(
        run=_targets
    )

    serve = commands.add_parser("serve", help="run the language server on the standard streams")
    serve.set_defaults(run=_serve)
    serve.add_argument("--stdio", action="store_true", help=argparse.SUPPRESS)  # some editors always pass it
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    from floplens.pool.workers import Unusable

    arguments = _parser().parse_args(argv)
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="replace")
    try:
        status: int = arguments.run(arguments)
    except (ValueError, Unusable) as error:
        print(f"floplens: {error}", file=sys.stderr)
        return MISUSED
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return FAILED
    return status
