"""The tensor cores on 16-bit operands that `cp.async` cannot copy, since their runs are short or not aligned.

The portable loaders bring them in through registers, element by element if need be, and the portable double buffer
runs the steps. Only the layout of the stages and the multiply unit are the tensor cores' own.
"""

from __future__ import annotations

from typing import NamedTuple

from gpudnn.kernels.gemm.gpu.loaders import RegisterLoader, Share, shares
from gpudnn.kernels.gemm.gpu.pipeline import DoubleBuffer, tiled
from gpudnn.kernels.gemm.gpu.sizes import Sizes
from gpudnn.kernels.gemm.gpu.store import TileStore
from gpudnn.kernels.gemm.gpu.tiling import Corner, make_tiling
from gpudnn.kernels.gemm.problem import Gemm
from gpudnn.kernels.gemm.tensor_core import instructions as ptx
from gpudnn.kernels.gemm.tensor_core.instructions import LINE_BYTES, SWIZZLE_BYTES
from gpudnn.kernels.gemm.tensor_core.setup import multiply_unit, vector_width
from gpudnn.kernels.gemm.tensor_core.store import staged_store
from gpudnn.kernels.gemm.tensor_core.tuning import TensorTile
from gpudnn.kernels.language import Index, Launch, Value, vector
from gpudnn.kernels.layout.sweep import ceil_div

from gpudnn.descriptors.device import Device
from gpudnn.descriptors.types import DataType, u16

DEPTH = 64  # of a step, which is also the elements of a line
TILE = TensorTile(64, 64, 1, 2)
_FEW_LOADS = 40  # of a work-item in a step, with which three work-groups fit a multiprocessor


class SwizzledStage(NamedTuple):
    """As a `CopyLoader` fills it."""

    dtype: DataType
    is_transposed: bool
    offset: int  # of this operand's part of a stage, in bytes
    pitch: int  # from one stage to the next

    def new_stages(self) -> Index:
        return ptx.dynamic_shared_memory() + self.offset

    def stage(self, stages: Index, step: Index) -> Index:
        return stages + (step & 1) * self.pitch

    def write(self, stage: Index, outer: Index, depth: Index, value: Value, runs_along_depth: bool) -> None:
        line, position = (depth + (outer & -DEPTH), outer % DEPTH) if self.is_transposed else (outer, depth)
        address = stage + ptx.swizzled(line, position // 8) + position % 8 * 2
        ptx.shared_array(self.dtype, address).store(0, value)


class RawLoader(RegisterLoader):
    """For elements that need no conversion. The portable loader would pack them in pairs, and so wait for each."""

    def fetch(self, corner: Corner, step: Index) -> list[Value]:
        operand, width = self.share.operand, self.share.width
        places = (operand.locate(corner, anchor, at) for anchor, at in self.share.of_step(step))
        return [word for at, exists in places for word in ptx.load_words(operand.view.data + at, width, exists)]

    def stash(self, stage: Index, fetched: list[Value]) -> None:
        count = self.share.width // 2
        if count:
            loads = [vector(fetched[first : first + count]) for first in range(0, len(fetched), count)]
        else:
            loads = [word.cast(u16) for word in fetched]
        super().stash(stage, [bits.view(self.layout.dtype) for bits in loads])


def _loader(share: Share, stage: SwizzledStage) -> RegisterLoader:
    return (RawLoader if share.operand.view.dtype is stage.dtype else RegisterLoader)(share, stage)


def _merge_cycles(sizes: Sizes, splits: int, device: Device) -> float:
    """What split-K adds: a launch, a chain of loads, and the partial sums' way through memory."""
    nbytes = sizes.dtype.nbytes(sizes.groups * sizes.rows * sizes.columns * splits)
    return 5000 + 40 * splits + 0.08 * nbytes / device.units if splits > 1 else 0


class CostModel(NamedTuple):
    """Calling it gives the cycles of each split, as on an H200."""

    loads: int  # that a work-item makes in a step
    latency: float = 1700  # of a step, since its loads are only one step ahead

    @staticmethod
    def of(gemm: Gemm, device: Device) -> CostModel:
        tiling, _ = make_tiling(gemm, (DEPTH,) * 3, 1)
        return CostModel(sum(share.vectors for share in shares(gemm, tiling, TILE.work_items, 8, device)))

    def __call__(self, sizes: Sizes, device: Device) -> dict[TensorTile, float]:
        steps, times = ceil_div(sizes.depth, DEPTH), {}
        tiles = sizes.groups * ceil_div(sizes.rows, TILE.rows) * ceil_div(sizes.columns, TILE.columns)
        for splits in sizes.split_counts(steps):
            crowd = max(ceil_div(tiles * splits, device.units), 2)  # fewer cannot hide each other's latency
            loop = ceil_div(steps, splits) * max(crowd * (150 + 30 * self.loads), self.latency)
            times[TILE._replace(splits=splits)] = loop + crowd * 300 + _merge_cycles(sizes, splits, device)
        return times


def launch(gemm: Gemm, dtype: DataType, tile: TensorTile, device: Device) -> Launch:
    """Both operands are converted to `dtype`. The source's spatial axes must be plain."""
    rows, columns = (tile.columns, tile.rows) if gemm.stores_along_rows else (tile.rows, tile.columns)
    tiling, groups = make_tiling(gemm, (rows, columns, DEPTH), tile.splits)
    sides = shares(gemm, tiling, tile.work_items, 8, device)[:: -1 if gemm.stores_along_rows else 1]
    stages = [
        SwizzledStage(dtype, not share.runs_along_depth, offset, tile.shared_bytes(1))
        for share, offset in zip(sides, (0, tile.rows * LINE_BYTES), strict=True)
    ]
    width = vector_width(gemm, tile, can_shuffle=False)
    if staged := staged_store(gemm, (rows, columns), tile.splits, tile.work_items, width, device):
        width = 2
    unit = multiply_unit(gemm, tile, stages, width, width == 2, device)
    store = staged or TileStore.of(gemm, columns, tile.splits, width, device)._replace(batch=4)
    record = DoubleBuffer(tiling, tuple(map(_loader, sides, stages)), unit, store)
    memory = max(tile.shared_bytes(2), staged.nbytes if staged else 0) + SWIZZLE_BYTES
    # Each load holds a register, and its address another. `mma.sync` needs more, for its fragments.
    is_light = sum(share.vectors for share in sides) <= _FEW_LOADS and "sm_90a" in device.features
    return Launch.of(tiled, record, groups, tile.work_items, 3 if is_light else 2, memory)
