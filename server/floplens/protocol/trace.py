"""The events of one run of a model, as a worker records them. Every figure is derived from them.

They are tuples of plain values, so that they cross the wire as they are. Indexes refer to the lists of
the same `Trace`, and -1 means none. Time is counted in rows: one for each operator.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Final, NamedTuple

from floplens.source.notebooks import Skipped

FORWARD, BACKWARD, OPTIMIZER = range(3)
PHASES: Final = ("forward", "backward", "optimizer")

DENSE, STRIDED, TRANSPOSED = range(3)
"""How a kernel's operands lie in memory: all alike, with gaps or repeats, or along different axes."""

DEVICE, HOST, LINK, PAGED, PEERS = range(5)
"""Where a storage lies or a kernel runs: on the target, on a GPU's host, or on the way between the two.

The driver keeps a paged storage on the GPU while there is room, and torch's allocator does not know it.
A collective runs between PEERS.
"""

OTHER, INPUT, OUTPUT, GRADIENT, OPTIMIZER_STATE, WEIGHT, CACHE = range(7)
"""What an allocation is to the step."""

EAGER, COMPILED, TUNED = range(3)
"""How an operator runs: by itself, under `torch.compile`, or with its kernels tuned by trials too."""

NEVER = 2**62
ALLOCATOR_BYTES = 512
"""CUDA's allocator rounds each request up to a multiple of this."""

Shape = Sequence[int]
Line = tuple[str, int]
"""A file's path, and a line's number from 1."""


def rounded(nbytes: int) -> int:
    return -(-nbytes // ALLOCATOR_BYTES) * ALLOCATOR_BYTES


class Work(NamedTuple):
    """The counted figures that add up."""

    macs: int = 0
    flops: int = 0
    madds: int = 0
    bytes_read: int = 0
    bytes_written: int = 0
    dma_input: int = 0
    dma_weights: int = 0
    dma_output: int = 0


class Geometry(NamedTuple):
    """What decides a kernel's speed, beside its work.

    The first four are the sides of a batched product. For attention they are heads, queries, keys and
    width; for a recurrent layer, steps, batch, gates and hidden units.
    """

    batch: int = 0
    rows: int = 0
    columns: int = 0
    depth: int = 0
    taps: int = 1
    stride: int = 1
    channels_last: bool = False
    causal: bool = False
    density: float = 1.0
    """The share of attention's scores that a block mask or a window leaves to compute."""
    elements: int = 0
    """That a kernel which is no product walks through."""
    layout: int = DENSE
    row_length: int = 1
    """How many of them it combines at a time."""

    @property
    def has_long_rows(self) -> bool:
        """A kernel cannot hold one while it sums it, and has to read it again."""
        return self.row_length > 16384


class Exchange(NamedTuple):
    """What a collective, a send or a receive moves, and how far."""

    nbytes: int
    """Of its whole buffer: an all-gather's result, a reduce-scatter's input."""
    ranks: int
    nodes: int
    """Over which its ranks are spread."""
    gpus: int
    """In each node, whether they take part or not."""
    group: str = ""
    peer: int = -1
    """The rank at the other end of a send or a receive."""


class Group(NamedTuple):
    """A process group. Each of its ranks knows it by the same name."""

    label: str
    """Its dimension in a device mesh, or what else it was called."""
    ranks: Sequence[int]


class Kernel(NamedTuple):
    """An operator at one set of shapes."""

    name: str
    kind: str
    """How the forecast treats it; "uncounted" if it has no formula."""
    dtype: str
    """The type in which it computes, whatever its weights are stored in. It may be "tf32"."""
    work: Work
    geometry: Geometry = Geometry()
    launches: int = 1
    weight_bytes: int = 0
    """The part of `bytes_read` that is weights."""
    runs_on: int = DEVICE
    repeats: int = 1
    """How many runs each of its rows stands for, in a loop that was not traced to its end."""
    exchange: Exchange | None = None
    is_graphed: bool = False
    """A CUDA graph launches it, at no cost to the host."""
    mode: int = EAGER
    fused_bytes: int | None = None
    """If it is part of a generated kernel, all that this moves. Its own bytes are a share of that."""


FREE = Kernel("free", "free", "float32", Work(), launches=0)
"""For a row that costs nothing."""
COMPILED_CALL = FREE._replace(name="torch.compile", launches=1)
"""A compiled function or its backward starts here."""
EMPTY_CACHE = FREE._replace(name="torch.cuda.empty_cache")


class Rows(NamedTuple):
    """One entry in each column for each operator that ran, collectives included. Views have none."""

    kernel: Sequence[int]
    call: Sequence[int]
    site: Sequence[int]
    phase: Sequence[int]
    stream: Sequence[int]
    reads: Sequence[Sequence[int]]
    writes: Sequence[Sequence[int]]
    """The allocations of its operands, and of its results."""


class Allocation(NamedTuple):
    """A storage's memory, which is there in the rows from `start` up to `end`. A resize makes a new one."""

    nbytes: int
    start: int
    """The row that allocates it, whose stream, layer and line it shares; -1 if it was there before."""
    end: int
    memory: int
    """DEVICE, HOST or PAGED."""
    role: int


class Wait(NamedTuple):
    """From `row` on, a stream does nothing until the operator of an earlier row has finished."""

    row: int
    awaited_row: int
    stream: int
    """-1 if it is the host that waits."""


class Parameter(NamedTuple):
    elements: int
    nbytes: int
    trainable: bool


class Layer(NamedTuple):
    path: str
    type: str
    description: str
    children: Sequence[int]
    parameters: Sequence[int]
    buffer_elements: int
    buffer_bytes: int
    made_at: Sequence[Sequence[int]]
    """File and line of each statement through which its owner built it, innermost first."""
    classes: Sequence[str]
    """Its class and bases that the source defines."""
    hidden: bool
    is_users: bool
    """Whether the user wrote any of its methods."""
    builtin: str
    """The class of torch.nn whose `forward` it runs, if any."""


class Call(NamedTuple):
    """One call of a layer."""

    layer: int
    parent: int
    site: int
    recomputed: bool
    """By a checkpoint: its work counts, the call does not."""
    inputs: Sequence[Shape]
    input_bytes: int
    outputs: Sequence[Shape]
    output_elements: int
    output_bytes: int
    repeats: int = 1


class Site(NamedTuple):
    """A line of the user's, as reached from the line of its parent."""

    parent: int
    file: int
    line: int
    calls: int
    shape: Shape | None
    """Of its result, the last time that it ran."""
    output_bytes: int
    parameters: Sequence[int]


class Assumption(NamedTuple):
    site: int
    message: str
    about_data: bool = False
    """It stands for values, which a real run would have."""
    line: Line | None = None
    """Where it has no site, since that line is no part of the run."""
    may_hide_memory: bool = False
    """The real peak may be higher for it."""


class Finding(NamedTuple):
    """Something on a line that could be done for less."""

    kind: str
    file: int
    line: int
    subject: str = ""
    params: int = 0
    nbytes: int = 0
    rows: Sequence[int] = ()
    instead: Kernel | None = None
    """What would run in the place of those rows."""


class Trace(NamedTuple):
    on_gpu: bool
    files: Sequence[str]
    kernels: Sequence[Kernel]
    parameters: Sequence[Parameter]
    layers: Sequence[Layer]
    calls: Sequence[Call]
    sites: Sequence[Site]
    rows: Rows
    allocations: Sequence[Allocation]
    waits: Sequence[Wait]
    assumptions: Sequence[Assumption]
    input_elements: int
    findings: Sequence[Finding] = ()
    """Those that take the model's code to find. `analysis/findings.py` has the others."""
    rank: int = 0
    groups: Mapping[str, Group] = {}
    """Those that its exchanges name."""
    allocator: str = ""
    """The settings of the GPU's allocator, as `PYTORCH_ALLOC_CONF` has them."""
    is_fused: bool = False
    """Its compiled rows have been turned into the kernels that would run."""

    def line_of(self, site: int) -> Line | None:
        return (self.files[self.sites[site].file], self.sites[site].line) if site >= 0 else None

    def noting(self, path: str, skipped: Iterable[Skipped]) -> "Trace":
        """With what was left out of that file's cells among its assumptions."""
        more = [Assumption(-1, s.message, False, (path, s.line), s.may_hide_memory) for s in skipped]
        return self._replace(assumptions=[*more, *self.assumptions]) if more else self

    @property
    def forward_rows(self) -> int:
        """How many rows come before the first of backward."""
        phases = self.rows.phase
        return phases.index(BACKWARD) if BACKWARD in phases else len(phases)
