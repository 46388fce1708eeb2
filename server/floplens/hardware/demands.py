"""What a kernel asks of a GPU: the seconds that each resource would take if it were used perfectly.

Each demand is named for the efficiency that divides it. A kernel's arithmetic demands add up, and so do
its memory demands; `forecast.py` overlaps the two sums.
"""

from collections.abc import Callable
from math import ceil

from floplens.hardware.device import Device
from floplens.protocol.trace import DENSE, STRIDED, Kernel

Demands = list[tuple[str, float]]

TILE = 64
"""The side of the smallest tile at which a product still runs at full rate."""
SPLIT_DEPTH = 512
"""A sum longer than this is split between multiprocessors when there are too few tiles."""
WARP = 32
_ITEM_BYTES = {
    "float16": 2,
    "bfloat16": 2,
    "float64": 8,
    "int64": 8,
    "complex64": 8,
    "float32": 4,
    "tf32": 4,
    "int32": 4,
}
_LAYOUTS = ("dense", "strided", "transposed")


def _padded(size: int, tile: int) -> int:
    return -(-size // tile) * tile


def _tiled(size: int, least: int) -> int:
    """A short side gets a narrower tile, down to `least`."""
    return _padded(size, WARP) if size > WARP else max(least, 1 << (size - 1).bit_length())


def _sides(kernel: Kernel) -> tuple[int, int, int, int]:
    geometry = kernel.geometry
    return geometry.batch, geometry.rows, geometry.columns, geometry.depth


class Demand:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._lane_rate = device.lane_rate

    def of(self, kernel: Kernel) -> tuple[Demands, Demands]:
        """Arithmetic, and memory."""
        return _BY_KIND.get(kernel.kind, Demand._other)(self, kernel)

    def _traffic(self, name: str, kernel: Kernel, nbytes: float | None = None) -> Demands:
        """Activations that fit the cache are still there from the kernel before. Weights are not."""
        work, device = kernel.work, self._device
        footprint = work.bytes_read + work.bytes_written
        weights = 0
        if nbytes is None:
            nbytes, weights = footprint, min(kernel.weight_bytes, footprint)
        if footprint >= 2 * device.cache_bytes:
            return [(name, nbytes / device.bandwidth)]
        cached = (nbytes - weights) * min(2 - footprint / device.cache_bytes, 1)
        return [(name, (nbytes - cached) / device.bandwidth), ("cache", cached / self._lane_rate)]

    def _waves(self, tiles: float) -> float:
        """How much longer it takes because the last wave of tiles leaves multiprocessors idle."""
        units = self._device.units
        return ceil(tiles / units) * units / tiles if units and tiles else 1.0

    def _product_s(self, kernel: Kernel) -> tuple[float, bool]:
        """With its tiles filled up; and whether it runs on tensor cores."""
        precision = self._device.precision_of(kernel.dtype)
        tensor = precision not in ("fp32", "fp64")
        seconds = 2 * kernel.work.macs / self._device.sustained_flops(precision)
        batch, rows, columns, depth = _sides(kernel)
        if not batch * rows * columns * depth:
            return seconds, tensor
        least = 16 if tensor else 1
        fill = _tiled(rows, least) * _tiled(columns, least) * _padded(depth, least) / (rows * columns * depth)
        tiles = batch * ceil(rows / TILE) * ceil(columns / TILE) * ceil(depth / SPLIT_DEPTH)
        return seconds * fill * self._waves(tiles), tensor

    def _matmul(self, kernel: Kernel) -> tuple[Demands, Demands]:
        seconds, tensor = self._product_s(kernel)
        # Tensor cores load 16 bytes at a time, and only from rows that start on such a boundary.
        size = _ITEM_BYTES.get(kernel.dtype, 1)
        aligned = all(
            side * size % 16 == 0 or side == 1 for side in (kernel.geometry.columns, kernel.geometry.depth)
        )
        name = "matmul_fp32" if not tensor else "matmul" if aligned else "matmul_unaligned"
        return [(name, seconds)], self._traffic("matmul_traffic", kernel)

    def _bias(self, kernel: Kernel) -> Demands:
        """cuDNN leaves a convolution's bias to a pass of its own."""
        added = (kernel.work.flops - 2 * kernel.work.macs) * _ITEM_BYTES.get(kernel.dtype, 1)
        return self._traffic("strided", kernel, 2 * added) if kernel.launches == 2 and added else []

    def _convolution(self, kernel: Kernel) -> tuple[Demands, Demands]:
        seconds, tensor = self._product_s(kernel)
        window = kernel.geometry
        name = "grouped" if window.batch > 1 else "pointwise" if window.taps == 1 else "convolution"
        memory = self._traffic("convolution_traffic", kernel) + self._bias(kernel)
        if tensor and not window.channels_last and window.taps * window.stride > 1:
            # Tensor cores want channels last, so the operands are transposed on the way in and out.
            nbytes = 2 * (kernel.work.bytes_read + kernel.work.bytes_written)
            memory += self._traffic("transposing", kernel, nbytes)
        return [(name, seconds)], memory

    def _depthwise(self, kernel: Kernel) -> tuple[Demands, Demands]:
        taps, channels_last = kernel.geometry.taps, kernel.geometry.channels_last
        # Only small windows have kernels of their own.
        tuned = channels_last or taps in (9, 25)
        arithmetic = [
            ("depthwise_tap" if tuned else "depthwise_wide_tap", kernel.work.macs / self._lane_rate),
            ("depthwise_output", kernel.work.macs / taps / self._lane_rate),
        ]
        return arithmetic, self._traffic("depthwise_traffic", kernel) + self._bias(kernel)

    def _attention(self, kernel: Kernel) -> tuple[Demands, Demands]:
        heads, queries, keys, width = _sides(kernel)
        if not heads * queries * keys * width:
            return [], []
        precision = self._device.precision_of(kernel.dtype)
        visited = _padded(queries, TILE) * _padded(keys, TILE)
        if kernel.geometry.causal:
            # The kernel skips the tiles that lie wholly above the diagonal.
            side = _padded(min(queries, keys), TILE)
            visited = side * (side + TILE) // 2 + (_padded(queries, TILE) - side) * _padded(keys, TILE)
        visited = round(visited * kernel.geometry.density)
        passes = kernel.work.macs / (2 * heads * queries * keys * width)
        # Backward has four products, and works the scores out again in a fifth.
        scores = heads * visited * (passes if passes < 1.5 else passes * 5 / 4)
        scores *= self._waves(heads * ceil(queries / TILE) * ceil(keys / SPLIT_DEPTH))
        name = "matmul_fp32" if precision in ("fp32", "fp64") else "attention"
        arithmetic = [
            (name, 4 * scores * _padded(width, WARP) / self._device.sustained_flops(precision)),
            ("attention_score", scores / self._lane_rate),
        ]
        return arithmetic, self._traffic("attention_traffic", kernel)

    def _recurrent(self, kernel: Kernel) -> tuple[Demands, Demands]:
        """Each step waits for the one before, and passes its gates through memory."""
        steps, batch, gates, hidden = _sides(kernel)
        step = kernel._replace(geometry=kernel.geometry._replace(batch=1))
        nbytes = _ITEM_BYTES.get(kernel.dtype, 1) * steps * gates * (3 * batch + hidden)
        return [("matmul", self._product_s(step)[0])], [("recurrent", nbytes / self._device.bandwidth)]

    def _elementwise(self, kernel: Kernel) -> tuple[Demands, Demands]:
        elements, layout = kernel.geometry.elements, kernel.geometry.layout
        arithmetic = [("elementwise_flop", kernel.work.flops / self._lane_rate)]
        if layout != DENSE:
            arithmetic.append(("indexing", elements / self._lane_rate))
        return arithmetic, self._traffic(_LAYOUTS[layout], kernel)

    def _rows(self, kernel: Kernel) -> tuple[Demands, Demands]:
        """A norm, a softmax or a sum, which pays for each row however short."""
        walk = kernel.geometry
        arithmetic = [(f"{kernel.kind}_row", walk.elements / max(walk.row_length, 1) / self._lane_rate)]
        memory = self._traffic(kernel.kind, kernel)
        if walk.layout == STRIDED and kernel.kind != "reduction":
            memory += self._traffic("transposed", kernel)  # it is made contiguous first
        return arithmetic, memory

    def _window(self, kernel: Kernel) -> tuple[Demands, Demands]:
        elements = kernel.geometry.elements
        arithmetic = [
            ("window_tap", kernel.work.flops / self._lane_rate),
            ("window_output", elements / self._lane_rate),
        ]
        return arithmetic, self._traffic("strided", kernel)

    def _other(self, kernel: Kernel) -> tuple[Demands, Demands]:
        """Sorts, solvers, transforms, sparse products and operators with no formula."""
        return [("window_tap", kernel.work.flops / self._lane_rate)], self._traffic("strided", kernel)


_BY_KIND: dict[str, Callable[[Demand, Kernel], tuple[Demands, Demands]]] = {
    "matmul": Demand._matmul,
    "convolution": Demand._convolution,
    "depthwise": Demand._depthwise,
    "attention": Demand._attention,
    "recurrent": Demand._recurrent,
    **dict.fromkeys(("elementwise", "copy", "fill"), Demand._elementwise),
    **dict.fromkeys(("norm", "softmax", "reduction"), Demand._rows),
    **dict.fromkeys(("pool", "gather"), Demand._window),
}
