"""What the server says beyond plain LSP. Lines count from 0.

`scripts/write_protocol.py` turns this file into `extension/src/protocol.ts`, which the panel shares.
"""

from typing import Any, Literal

from typing_extensions import NotRequired, TypedDict

Verdict = Literal["fits", "fits so far", "marginal", "does not fit"]
Axis = Literal["batch", "length", "resolution"]
Origin = Literal["given", "found", "guessed"]
Phase = Literal["forward", "backward", "optimizer"]
ChangeStatus = Literal["added", "removed", "changed"]
Yardstick = Literal["flops", "forecast_s", "measured_s"]


class FileLine(TypedDict):
    uri: str
    line: int
    cell: NotRequired[int]
    """Of a notebook, counted from 1."""


class Cost(TypedDict):
    params: int
    trainable_params: int
    macs: int
    flops: int
    madds: int
    bytes_read: int
    bytes_written: int
    dmas: int
    output_bytes: int
    forecast_s: float | None
    measured_s: float | None


class Folded(TypedDict):
    """The layers of the same structure whose figures one entry sums."""

    siblings: int
    members: int


class Layer(TypedDict):
    path: str
    name: str
    description: str
    parent: int
    """An index into the view's layers, which are listed depth first; -1 for the root."""
    calls: int
    cost: Cost
    shape: str
    place: FileLine | None
    repeat: int
    """n on the first of n identical siblings, 0 on the rest of them, otherwise 1."""
    folded: NotRequired[Folded]
    """Only in a model that is too large to send whole."""
    earlier_flops: NotRequired[int | None]
    """In the baseline; null if it is new, and absent if there is no baseline."""


class LineCosts(TypedDict):
    place: FileLine
    text: str
    calls: int
    cost: Cost
    own: Cost
    """The cost without that of the user's lines beneath it."""


class LineShare(TypedDict):
    line: int
    share: float
    """Of its model's cost, from 0 to 1."""
    is_costliest: bool


class Moment(TypedDict):
    row: int
    bytes: int
    phase: Phase
    place: FileLine | None


class Memory(TypedDict):
    peak_bytes: int
    weights_bytes: int
    inputs_bytes: int
    gradients_bytes: int
    optimizer_bytes: int
    cache_bytes: int
    activations_bytes: int
    temporaries_bytes: int
    place: FileLine | None
    timeline: list[Moment]


class Target(TypedDict):
    name: str
    label: str


class TargetLimits(Target):
    peak_flops: float
    """Each second, at the model's main precision."""
    bandwidth: float
    memory_bytes: int
    is_calibrated: bool
    """Until it is, no cost has a forecast, and all other times are provisional."""


class Remark(TypedDict):
    message: str
    place: FileLine | None


class Scenario(TypedDict):
    model: str
    input: str
    origin: Origin


class ShownScenario(Scenario):
    label: str
    """Its origin, with the sizes that are ours."""
    shapes: str
    preparation: list[str]
    """What is done to the model before its call, and the precision that the code asks for."""
    sources: list[Remark]
    """The lines of the author's code from which its values come."""


class Change(TypedDict):
    """`params` and `flops` are what the `times` layers that it stands for have gained together."""

    status: ChangeStatus
    label: str
    description: str
    times: int
    params: int
    flops: int
    place: FileLine | None


class Growth(TypedDict):
    """Such as "+3.1%"; empty where nothing has changed."""

    params: str
    flops: str
    macs: str
    peak: str
    time: str


class Baseline(TypedDict):
    label: str
    obstacle: str | None
    """Why the two cannot be compared."""
    growth: Growth
    changes: list[Change]


class ModelName(TypedDict):
    name: str
    line: int


class Sureness(TypedDict):
    """Of the forecast time."""

    brief: str
    text: str


class Fit(TypedDict):
    verdict: Verdict
    text: str
    details: str
    """What the verdict adds to the peak."""
    largest_batch: int | None


class Measurement(TypedDict):
    device: str
    runs: int
    spread_s: float
    stale: bool
    final: bool
    notes: list[str]


class Fact(TypedDict):
    name: str
    text: str


class ShownRun(TypedDict):
    """The dry run of which a view is one stage."""

    script: str
    """Its URI."""
    command: str
    rate: str
    """Of this stage, in samples or tokens a second."""
    facts: list[Fact]
    place: FileLine | None
    """Of the peak, or of the line that would run out of memory."""
    doubts: list[Remark]
    """Why it may need more memory."""
    arguments: list[str]
    """Those of the script that have a whole number."""


class View(TypedDict):
    uri: str
    name: str
    models: list[ModelName]
    stale: bool
    status: Literal["ok", "error"]
    error: Remark | None
    origins: list[Remark]
    """Where the tensors and the layer of the error come from."""
    scenario: ShownScenario
    train: bool
    precision: str | None
    optimizer: str
    target: TargetLimits | None
    total: Cost
    yardstick: Yardstick
    """What the hints and bars in the editor are shares of."""
    uncounted: list[str]
    assumptions: list[Remark]
    advice: list[Remark]
    baseline: Baseline | None
    pinned: bool
    layers: list[Layer]
    lines: list[LineCosts]
    memory: Memory | None
    fit: Fit | None
    sureness: Sureness | None
    measurement: Measurement | None
    run: ShownRun | None


class ModelRef(TypedDict):
    """The named model, else the one at the line, else the file's main one."""

    uri: str
    name: NotRequired[str]
    line: NotRequired[int]


class ClassRef(TypedDict):
    uri: str
    name: str


class Choice(TypedDict):
    label: str
    detail: str
    model: str
    input: str | None


class Comment(TypedDict):
    """Whole lines, to put at `line`."""

    uri: str
    line: int
    replaces: int
    """How many lines they take the place of."""
    text: str


class Variant(TypedDict):
    name: str
    command: str


class Scenarios(TypedDict):
    current: Scenario | None
    choices: list[Choice]
    variants: list[Variant]
    comment: Comment


class NewScenario(ClassRef):
    """A half that is left out stays as it is. With neither, the choice is forgotten."""

    model: NotRequired[str]
    input: NotRequired[str]
    variant: NotRequired[str]
    """By its name, in the place of both."""


class Trial(TypedDict):
    """The model traced with one thing changed. Its figures are null if it failed."""

    label: str
    value: int | None
    """The size along a sweep's axis."""
    peak_bytes: int | None
    saved_bytes: int | None
    forecast_s: float | None
    verdict: Verdict | None
    error: str | None


class Outcome(TypedDict):
    error: str | None


class Remedies(Outcome):
    remedies: list[Trial]


class SweepAlong(ModelRef):
    axis: Axis


class Sweep(Outcome):
    points: list[Trial]


class PlanFor(ModelRef):
    gpus: NotRequired[int]
    """In all. Without it, the fewest that will do."""


class Plan(TypedDict):
    label: str
    fits: bool
    rate: str
    details: str


class Plans(Outcome):
    verdict: str
    plans: list[Plan]
    assumptions: list[str]
    code: str


class Stretch(ModelRef):
    start_s: NotRequired[float]
    end_s: NotRequired[float]


class Span(TypedDict):
    start_s: float
    end_s: float
    name: str
    others: int
    """How many shorter operators it also stands for."""
    layer: str
    phase: Phase
    place: FileLine | None


class Lane(TypedDict):
    name: str
    is_transfer: bool
    spans: list[Span]


class Timeline(TypedDict):
    total_s: float
    rank: int | None
    """Whose lanes come first, if there are others'."""
    lanes: list[Lane]


class ExportTo(ModelRef):
    path: str


class Launch(TypedDict):
    command: str
    cwd: str


class OfferedLaunch(Launch):
    origin: str
    """Where the project has it; empty for the script with no arguments."""


class DryRun(Launch):
    uri: str
    fetch: NotRequired[bool]


class DryRunOutcome(Outcome):
    missing_repository: str
    """The Hugging Face model whose config it needs, which `fetch` would download."""


class RunQuestion(TypedDict):
    """The largest value of that argument, or the run under `torch.compile`, or else on every GPU."""

    argument: NotRequired[str]
    compiled: NotRequired[bool]


class GraphBreaks(Outcome):
    verdict: str
    """Empty if it was cancelled."""
    first: FileLine | None


class Pin(TypedDict):
    uri: str
    pinned: bool


class Progress(TypedDict):
    uri: str
    message: str
    fraction: float | None


class Status(TypedDict):
    busy: bool
    message: str
    problem: str | None
    calibrating: NotRequired[str | None]
    """The device, as torch names it."""


REQUESTS: dict[str, tuple[Any, Any]] = {
    "floplens/view": (ModelRef, View | None),
    "floplens/shares": (ModelRef, list[LineShare]),
    "floplens/measure": (ModelRef, Outcome),
    "floplens/count": (ModelRef, None),
    "floplens/scenarios": (ClassRef, Scenarios | None),
    "floplens/setScenario": (NewScenario, Outcome),
    "floplens/remedies": (ModelRef, Remedies),
    "floplens/sweep": (SweepAlong, Sweep),
    "floplens/plan": (PlanFor, Plans),
    "floplens/timeline": (Stretch, Timeline | None),
    "floplens/export": (ExportTo, Outcome),
    "floplens/pin": (Pin, Outcome),
    "floplens/launches": (ModelRef, list[OfferedLaunch]),
    "floplens/run": (DryRun, DryRunOutcome),
    "floplens/varyRun": (RunQuestion, Sweep),
    "floplens/runOutput": (object, str),
    "floplens/clearRun": (object, None),
    "floplens/graphBreaks": (ModelRef, GraphBreaks),
    "floplens/clearGraphBreaks": (object, None),
    "floplens/calibrate": (ModelRef, Outcome),
    "floplens/cancelCalibration": (object, None),
    "floplens/targets": (object, list[Target]),
}
"""Each request's parameters and result."""
