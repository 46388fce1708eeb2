"""One dry run, seen from the host: for each rank as many attempts as it takes, each in a new worker."""

import json
import os
import re
import subprocess
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from floplens.config.options import Options
from floplens.config.runs import Launch
from floplens.pool import crashes
from floplens.pool.counts import Cancelled, is_users
from floplens.pool.ranks import Rank, Ranks
from floplens.pool.workers import Pool
from floplens.protocol import wire
from floplens.protocol.decoding import decode
from floplens.protocol.graph_breaks import Explanation
from floplens.protocol.reads import Reads, stamp
from floplens.protocol.results import Failure
from floplens.protocol.runs import OUTPUT_FILE, Attempt, RunResult
from floplens.source import notebooks, text

MAX_ATTEMPTS = 8
MAX_OUTPUT_BYTES = 2**18
FETCH_TIMEOUT_S = 300
_FETCH = """
import sys, huggingface_hub
kept = ["*config*.json", "*tokenizer*", "*vocab*", "*merges.txt", "*_tokens*.json", "*.model", "*.tiktoken",
        "*chat_template*", "model_index.json"]
weights = ["*.safetensors", "*.bin", "*.pt", "*.pth", "*.onnx", "*.ckpt"]
huggingface_hub.snapshot_download(sys.argv[1], allow_patterns=kept, ignore_patterns=weights)
"""


def output_of(scratch: str) -> str:
    """Its end, with each progress bar as it was last drawn."""
    try:
        with open(os.path.join(scratch, OUTPUT_FILE), "rb") as file:
            file.seek(max(os.fstat(file.fileno()).st_size - MAX_OUTPUT_BYTES, 0))
            printed = file.read(MAX_OUTPUT_BYTES).decode(errors="replace")
    except OSError:
        return ""
    lines = re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", printed).split("\n")
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines)


def fetch(python: str, repository: str) -> None:
    """Puts a model's config and tokenizer into the Hugging Face cache. Raises ValueError."""
    try:
        done = subprocess.run(
            [python, "-c", _FETCH, repository],
            capture_output=True,
            text=True,
            errors="replace",
            timeout=FETCH_TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        raise ValueError(f"fetching the config of {repository} took more than {FETCH_TIMEOUT_S} s") from None
    if done.returncode:
        reason = next(
            (line for line in done.stderr.splitlines()[::-1] if "Error" in line), done.stderr[-300:]
        )
        raise ValueError(f"the config of {repository} cannot be fetched. {reason.rpartition('errors.')[2]}")


def _with_scripts_words(failure: Failure | None, output: str) -> Failure | None:
    """A script that exits with a number has printed why, as argparse does."""
    if failure is None or failure.exception != "SystemExit" or not output.strip():
        return failure
    return failure._replace(
        message=f"{failure.message}, after printing: {output.strip().splitlines()[-1][:400]}"
    )


@dataclass
class DryRun:
    launch: Launch
    options: Options
    buffers: text.Buffers = field(default_factory=dict)
    on_update: Callable[[str], object] = lambda message: None
    fetches: bool = False
    """Whether it may download the config and tokenizer of a model that is not cached."""
    job: str = "job"
    """The module of `worker/dryrun` that runs it."""
    explained: dict[object, Explanation] = field(default_factory=dict)
    """What the job `graph_breaks` has found."""
    reads: Reads = field(default_factory=Reads)
    """All that could change the result."""
    _ranks: Ranks = field(default_factory=Ranks)

    def cancel(self) -> None:
        """From any thread."""
        self._ranks.cancel()

    def run(self, pool: Pool) -> list[RunResult]:
        """For each rank that was traced, or for one that has failed. Raises Cancelled or Unusable."""
        self.reads = Reads({self.launch.path: stamp(self.launch.path)})
        path, notes = self.launch.path, []
        with suppress(OSError, SyntaxError):  # the run itself says so
            notes = list(notebooks.skipped(text.read(path, self.buffers)))
        results = self._ranks.trace(partial(self._trace, pool))
        return [each._replace(trace=each.trace and each.trace.noting(path, notes)) for each in results]

    def _trace(self, pool: Pool, rank: Rank) -> RunResult:
        """Where no attempt gets through, the first failure is told."""
        attempt, failed, fetched = Attempt(), None, {""}
        for _ in range(MAX_ATTEMPTS):
            result, following = self._attempt(pool, attempt, rank)
            if self.fetches and result.missing_repository not in fetched:
                self.on_update(f"Fetching the config of {result.missing_repository}")
                fetched.add(result.missing_repository)
                fetch(pool.python, result.missing_repository)
                continue
            if result.is_guessed and result.stages and failed is not None:
                return result._replace(failure=failed.failure, output=failed.output)
            if result.stages and not following and (result.failure is None or result.has_done_its_work):
                return result
            if result.failure is not None and (failed is None or (following and following.skips_failures)):
                failed = result
            if following is None:
                break
            attempt = following
        return failed or result

    def _attempt(self, pool: Pool, attempt: Attempt, rank: Rank) -> tuple[RunResult, Attempt | None]:
        launch, imports, done, draft = self.launch, list[str](), wire.Message(), None
        tell = self.on_update if rank.number == 0 else lambda message: None
        tell("Starting")
        worker = rank.worker = pool.take()
        try:
            if not rank.is_dropped:
                request = request_for(self.job, launch, self.options, self.buffers)
                worker.send({**request, "attempt": attempt, "rank": rank.number})
            while not (done or rank.is_dropped) and (message := worker.receive()) is not None:
                if message["event"] == "importing":
                    imports.append(message["module"])
                    tell(f"Running the script, which imports {message['module'].partition('.')[0]}")
                elif message["event"] == "update":
                    tell(message["message"])
                elif message["event"] == "draft":
                    draft = message["text"]
                elif message["event"] == "explanation":
                    found = decode(message["explanation"], Explanation)
                    self.explained[found.name, found.has_gradients, found.compiled_at] = found
                elif message["event"] == "done":
                    done = message
                else:
                    self._ranks.handle(rank, message)
            if rank.is_dropped:
                raise Cancelled
            if "result" in done:
                result = decode(done["result"], RunResult)
                with self._ranks.state:
                    self.reads = self.reads.with_those_of(Reads(*done["reads"]))
            else:
                failure = (
                    Failure(f"FlopLens failed here. {done['fault']}", ours=True)
                    if done
                    else crashes.explain(
                        worker.scratch, self.options.timeout_s, lambda p: is_users(p, launch.path)
                    )
                )
                result = (decode(json.loads(draft)["result"], RunResult) if draft else RunResult())._replace(
                    failure=failure
                )
            output = output_of(worker.scratch)
        finally:
            rank.worker = None
            pool.retire(worker, done.get("learned", ""), imports)
        result = result._replace(
            failure=_with_scripts_words(result.failure, output), output=output, rank=rank.number
        )
        return result, decode(done["next"], Attempt) if done.get("next") else None


def request_for(job: str, launch: Launch, options: Options, buffers: text.Buffers) -> wire.Message:
    return {
        "do": "run",
        "job": f"floplens.worker.dryrun.{job}",
        "launch": launch,
        "options": options,
        "buffers": dict(buffers),
    }
