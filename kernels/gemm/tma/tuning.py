"""Chooses the tile of Hopper's pipeline from a model of the problem and the device, with no trial runs."""

from __future__ import annotations

from functools import lru_cache, partial
from math import ceil, prod
from typing import NamedTuple

from gpudnn.kernels.gemm.gpu.sizes import Sizes, overlapped
from gpudnn.kernels.gemm.tensor_core.instructions import SWIZZLE_BYTES
from gpudnn.kernels.gemm.tma.loader import SLAB
from gpudnn.kernels.gemm.tma.pipeline import RESERVED_BYTES
from gpudnn.kernels.gemm.tma.ring import MOST_SLOTS
from gpudnn.kernels.gemm.tma.stages import halo_slots
from gpudnn.kernels.layout.sweep import ceil_div

from gpudnn.descriptors.device import Device

CHUNK = 32  # columns of a buffer
_MOST_STAGES, _BUFFERED_BYTES = 12, 24 << 10


class TmaTile(NamedTuple):
    rows: int
    columns: int
    turns: int  # 2 if the consumers take whole tiles in turn, and 1 if they share each
    has_halo: bool = False
    splits: int = 1

    @property
    def halves_columns(self) -> bool:
        """Consumers that share a tile take half of its slabs each, unless those are an odd number."""
        return self.turns == 1 and self.rows % (2 * SLAB) > 0

    @property
    def slabs(self) -> int:
        """Of each consumer."""
        return self.rows // SLAB if self.halves_columns else self.rows * self.turns // (2 * SLAB)

    @property
    def own_columns(self) -> int:
        return self.columns // 2 if self.halves_columns else self.columns

    @property
    def accumulators(self) -> int:
        """Of each thread."""
        return self.slabs * self.own_columns // 2

    @property
    def chunks(self) -> int:
        """Of each consumer's epilogue."""
        return self.slabs * ceil_div(self.own_columns, CHUNK)


class Rings(NamedTuple):
    """How a work-group's shared memory is spent. The kernel takes the counts as arguments."""

    stages: int
    sources: int  # with a halo
    source_bytes: int
    buffers: int  # of each consumer
    nbytes: int


@lru_cache(4096)
def _rings(tile: TmaTile, step_bytes: int, most: int, buffer_bytes: int, shifts: int, halo: int, memory: int) -> Rings:
    """The buffers get room for a few chunks, but not at the cost of the fourth stage."""
    rows, columns = tile.rows, tile.columns
    wanted = max(min(tile.chunks, _BUFFERED_BYTES // buffer_bytes), 2)
    source_bytes = ceil_div((columns + halo) * step_bytes, SWIZZLE_BYTES) * SWIZZLE_BYTES
    for stages in range(most, 2, -1):
        sources = halo_slots(stages, shifts)
        taken = RESERVED_BYTES + stages * rows * step_bytes + sources * source_bytes
        buffers = min((memory - taken) // (2 * buffer_bytes), MOST_SLOTS)
        if buffers >= (wanted if stages > 4 else 2):
            break
    return Rings(stages, sources, source_bytes, buffers, taken + 2 * buffers * buffer_bytes)


TILES = (
    *(TmaTile(64, columns, 2) for columns in (32, 64, 128, 192, 256)),
    *(TmaTile(128, columns, 2) for columns in (64, 96, 128, 160, 192, 208)),
    *(TmaTile(128, columns, 1) for columns in (32, 64, 96, 128, 160, 192, 224, 256)),
    *(TmaTile(192, columns, 2) for columns in (64, 80, 96, 128)),
    *(TmaTile(192, columns, 1) for columns in (160, 256)),
    *(TmaTile(256, columns, 1) for columns in (96, 128, 144, 192)),
)
_CHANNELS_FIRST = TmaTile(128, 128, 2), TmaTile(128, 192, 2), TmaTile(128, 64, 2)


class Costs(NamedTuple):
    """In cycles of one multiprocessor, fitted by `benchmarks/fit_tiles.py` to 200 varied products on an H200."""

    product: float = 0.0321  # for each accumulator of a tile, in a step
    issue: float = 205  # of a step
    latency: float = 1190  # of a copy
    outside: float = 2.94  # for each line that TMA fills with zeros
    ragged_line: float = 5.86  # and for as many zeros at the ends of lines
    line: float = 0.229  # for each line that it copies
    cache: float = 3.38  # for each line that the L2 cache supplies, if no other tile reads it too
    sharing: float = 1.55  # the power of the number of those that do, by which it falls
    straddle: float = 1.27  # the factor on those two where a line straddles the cache's
    split_sector: float = 12.4  # and where it straddles its sectors
    start: float = 4710
    chunk: float = 163  # for each chunk of a consumer's epilogue
    store: float = 0.00339  # for each byte of the epilogue
    operation: float = 0.00908  # for each of its instructions, and each result
    memory: float = 0.0565  # for each byte that must come from or go to device memory
    reread: float = 0.1  # more of that for factors that several tiles read. Not fitted: it is for products of few rows
    ragged_store: float = 0.208  # more of that, for each degree of the destination's misalignment
    merge: float = 1330  # of the kernel that adds up a split
    merge_byte: float = 0.064
    merge_part: float = 20.3
    overlap: float = 2.79  # the higher, the better two costs hide each other


class CostModel(NamedTuple):
    """What the kernel does with a product, whatever its size. Calling it gives the cycles of each tile that fits."""

    is_swapped: bool  # the product's columns are a tile's rows
    has_transposed_columns: bool
    steps: int
    step_bytes: int
    fill: float  # the share of a whole line that a step multiplies
    unused: float  # the share of the steps that lies past the channels
    has_edges: tuple[bool, ...]  # the left and the right loader
    misalignments: tuple[int, ...]  # of the left and the right `Matrix`, and the destination's
    input_bytes: int  # of an element
    output_bytes: int  # that the epilogue moves for each result
    instructions: int  # that it takes for each, roughly
    buffer_bytes: int  # 0 if TMA cannot address the output
    can_split: bool
    shifts: int  # that could share the source, with a halo; otherwise 1
    halo: int
    gaps: tuple[float, float]  # how much they lengthen the rows; and the columns, with a halo
    costs: Costs = Costs()

    def rings(self, tile: TmaTile, device: Device) -> Rings:
        buffer_bytes = 4 * SLAB * CHUNK if tile.splits > 1 else self.buffer_bytes
        most = min(max(2 * ceil_div(self.steps, tile.splits), 4), _MOST_STAGES)
        halo = (self.shifts, self.halo) if tile.has_halo else (1, 0)
        return _rings(TmaTile(*tile[:3]), self.step_bytes, most, buffer_bytes, *halo, device.group_memory)

    def typical(self) -> CostModel:
        """For images of any size."""
        return self._replace(gaps=(1, 1.15), misalignments=self.misalignments if self.is_swapped else (0, 0, 0))

    def _grid(self, tile: TmaTile, sizes: Sizes) -> list[float]:
        """The tiles down and across one product, with the fraction of the last."""
        rows, columns = (sizes.columns, sizes.rows) if self.is_swapped else (sizes.rows, sizes.columns)
        return [rows * self.gaps[0] / tile.rows, columns * (self.gaps[1] if tile.has_halo else 1) / tile.columns]

    def variants(self, tile: TmaTile, allowed: list[int], sizes: Sizes, device: Device) -> list[TmaTile]:
        """The tile as it is, with a halo, and with splits that fill half a wave, a wave, or the last of several."""
        tiles = sizes.groups * prod(map(ceil, self._grid(tile, sizes)))
        waves = ceil_div(tiles * allowed[0], device.units)
        wanted = (min(max(int(share * device.units / tiles), allowed[0]), allowed[-1]) for share in (0, 0.5, waves))
        counts = sorted({ceil_div(self.steps, ceil_div(self.steps, count)) for count in wanted})
        found = [tile._replace(splits=x) for x in counts if (self.can_split if x > 1 else self.buffer_bytes)]
        return found + [tile._replace(has_halo=True)] * (self.shifts > 1 and counts[0] == 1)

    def __call__(self, sizes: Sizes, device: Device) -> dict[TmaTile, float]:
        shapes = [tile for tile in TILES if tile.own_columns % SLAB == 0 or not self.has_transposed_columns]
        if sizes.is_channels_first and sizes.row_elements:  # its copies and its ragged planes need many kernels already
            shapes = [min(_CHANNELS_FIRST, key=lambda tile: -sizes.columns % tile.columns)]
        allowed = sizes.split_counts(self.steps)
        tiles = (tile for shape in shapes for tile in self.variants(shape, allowed, sizes, device))
        return {tile: self.cycles(tile, sizes, device) for tile in tiles if self.rings(tile, device).buffers >= 2}

    def cycles(self, tile: TmaTile, sizes: Sizes, device: Device) -> float:
        """The busiest work-group is bound by its own steps and epilogues, by the L2 cache, or by device memory."""
        costs, grid, is_split = self.costs, self._grid(tile, sizes), tile.splits > 1
        together = partial(overlapped, costs.overlap)
        counts, area = list(map(ceil, grid)), tile.rows * tile.columns
        tiles, steps = sizes.groups * tile.splits * prod(counts), ceil_div(self.steps, tile.splits)
        copying, caching = costs.issue, 0.0
        for side, lines in enumerate((tile.rows, tile.columns / (self.shifts if tile.has_halo else 1))):
            zeros = lines * (1 - grid[side] / counts[side]) * (not self.has_edges[side])
            requests = lines * (1, costs.straddle, costs.split_sector)[self.misalignments[side]]
            copying += requests * costs.line + zeros * costs.outside + lines * self.unused * costs.ragged_line
            caching += requests * costs.cache / counts[1 - side] ** costs.sharing * tiles * steps / device.units

        waiting = costs.latency / (self.rings(tile, device).stages - 1)
        loop = steps * together(area * self.fill * costs.product, copying, waiting)
        nbytes, instructions = (4, 0) if is_split else (self.output_bytes, self.instructions)
        epilogue = area * tile.turns * (nbytes * costs.store + instructions * costs.operation)
        epilogue += tile.chunks * costs.chunk
        later_tile = loop + epilogue if tile.turns == 1 else together(loop, epilogue / 2)
        computing = loop + epilogue + (ceil_div(tiles, device.units) - 1) * later_tile

        results, inputs = sizes.groups * sizes.rows * sizes.columns / device.units, sizes.stored_elements / device.units
        passes = tile.splits if is_split else 1 + costs.ragged_store * self.misalignments[2]
        inputs *= 1 + costs.reread * (1 - 1 / min(counts))
        moving = (inputs * self.input_bytes + results * nbytes * passes) * costs.memory
        merging = costs.merge + tile.splits * costs.merge_part
        merging += results * (4 * tile.splits + self.output_bytes) * costs.merge_byte
        return costs.start + together(computing, caching, moving) + merging * is_split
