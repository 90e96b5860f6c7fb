"""Hopper's pipeline. One work-group stays on each multiprocessor, and its warps specialize.

A producer fills rings of q, k and v by TMA. Each of the other warp groups is a consumer with 64 rows of every tile.
They multiply in turn, so that one's softmax hides behind another's products. A turn is the products of one block of
keys and the weighted sum of the block before, which may be the last of the previous tile.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from gpudnn.kernels.attention.tensor_core.loader import LINE, Stage
from gpudnn.kernels.attention.tensor_core.rows import Rows
from gpudnn.kernels.gemm.tensor_core.instructions import SWIZZLE_BYTES, dynamic_shared_memory, warp_number
from gpudnn.kernels.gemm.tma import instructions as ptx
from gpudnn.kernels.gemm.tma.instructions import elect, sync_warp
from gpudnn.kernels.gemm.tma.matrix import Matrix
from gpudnn.kernels.gemm.tma.ring import BARRIER_BYTES, Ring
from gpudnn.kernels.language import Index, barrier, group_id, select, when

CONSUMER_REGISTERS = {2: 240, 3: 160}  # by the number of consumers. The producer keeps 24
_FIRST_TURN = 1  # of the barriers at which consumers wait. Number 0 is the whole work-group's


class Stream(NamedTuple):
    """q, k or v on its way through a ring."""

    matrix: Matrix
    stage: Stage
    slots: int
    ring: Any = None

    def fetch(self, group: Index, first: Index) -> Stream:
        ring, stage = self.ring, self.stage.at(self.ring.address)
        ring.await_drained(laps_ago=1)
        ptx.arrive_expecting(ring.filled, stage.nbytes)
        for panel in range(stage.panels):
            self.matrix.load(stage.panel(panel), ring.filled, panel * LINE, first, (group, 0))
        return self._replace(ring=ring.advanced())

    def awaited(self) -> Stage:
        self.ring.await_filled()
        return self.stage.at(self.ring.address)

    def released(self) -> Stream:
        self.ring.release()
        return self._replace(ring=self.ring.advanced())


class Persistent(NamedTuple):
    rows: Rows
    q: Stream
    k: Stream
    v: Stream
    consumers: int
    tiles: Index
    work_groups: Index

    def streams(self) -> tuple[Stream, ...]:
        barriers, streams = dynamic_shared_memory(), []
        memory = barriers + SWIZZLE_BYTES
        for number, stream in enumerate((self.q, self.k, self.v)):
            ring = Ring(memory, barriers + number * BARRIER_BYTES, stream.slots, stream.stage.nbytes)
            streams.append(stream._replace(ring=ring.start()))
            memory += stream.slots * stream.stage.nbytes
        return tuple(streams)

    def start(self) -> Index:
        """Sets the barriers up, and returns the number of this warp."""
        warp = warp_number(32)
        for number, stream in enumerate(self.streams()):

            def init(stream: Stream = stream) -> None:
                ptx.prefetch_map(stream.matrix.map)
                stream.ring.init_barriers(4 * self.consumers)
                ptx.publish_barriers()

            when(warp == number, lambda: when(elect(), init))
        ptx.await_earlier_kernel()
        barrier()
        return warp

    def tile(self, wave: Index) -> Index:
        """Every other wave runs backwards, which evens out the work where the tiles get shorter and shorter."""
        return wave * self.work_groups + select(wave & 1 == 0, group_id(), self.work_groups - 1 - group_id())

    def give_registers(self) -> None:
        ptx.set_registers(24, False)

    def consumer(self, warp: Index) -> Rows:
        ptx.set_registers(CONSUMER_REGISTERS[self.consumers], True)
        rows = self.rows._replace(unit=self.rows.unit._replace(first_slab=warp // 4 - 1))
        when(rows.unit.first_slab == self.consumers - 1, lambda: self.pass_turn(rows))
        return rows

    def await_turn(self, rows: Rows) -> None:
        ptx.await_group(_FIRST_TURN + rows.unit.first_slab)

    def pass_turn(self, rows: Rows) -> None:
        own = rows.unit.first_slab
        ptx.signal_group(_FIRST_TURN + select(own == self.consumers - 1, 0, own + 1))


def persistent_attention(p: Persistent) -> None:
    warp, wave = p.start(), 0
    q, k, v = p.streams()
    if warp < 4:
        p.give_registers()
        if warp == 0:  # noqa: SIM102 (the whole warp must reach `elect`)
            if elect():
                while p.tile(wave) < p.tiles:
                    corner, wave = p.rows.corner(p.tile(wave)), wave + 1
                    q = q.fetch(corner.group, corner.row)
                    for step in range(corner.first_step, corner.stop_step):
                        k = k.fetch(corner.group, step * k.stage.lines)
                        v = v.fetch(corner.group, step * v.stage.lines)
        return

    rows = p.consumer(warp)
    unit, corner, queries, keys = rows.unit, rows.corner(p.tile(0)), q.awaited(), k.awaited()
    p.await_turn(rows)
    products = unit.products(queries, keys)
    p.pass_turn(rows)
    products, k = unit.awaited(products), k.released()
    block = rows.narrowed(rows.softmax(corner, corner.first_step, rows.new_softmaxes(), products))
    while True:
        sums = rows.zeros()
        for step in range(corner.first_step + 1, corner.stop_step):
            keys, values = k.awaited(), v.awaited()
            p.await_turn(rows)
            products = unit.products(queries, keys)
            sums = unit.weigh(sums, block.words, values)
            p.pass_turn(rows)
            products, k = unit.awaited_before_last(products), k.released()
            weighed = rows.softmax(corner, step, block.softmaxes, products)
            sums, v = unit.awaited(sums), v.released()
            sums = rows.shrunk(sums, weighed)
            block = rows.narrowed(weighed)

        q, wave = q.released(), wave + 1
        if p.tile(wave) >= p.tiles:
            break
        following, queries, keys, values = rows.corner(p.tile(wave)), q.awaited(), k.awaited(), v.awaited()
        p.await_turn(rows)
        products = unit.products(queries, keys)
        sums = unit.weigh(sums, block.words, values)
        p.pass_turn(rows)
        products, k = unit.awaited_before_last(products), k.released()
        weighed = rows.softmax(following, following.first_step, rows.new_softmaxes(), products)
        sums, v = unit.awaited(sums), v.released()
        softmaxes, block = block.softmaxes, rows.narrowed(weighed)
        rows.finish(corner, sums, softmaxes)
        sync_warp()  # or the assembler takes the loop for divergent, and keeps no address in a uniform register
        corner = following

    values = v.awaited()
    p.await_turn(rows)
    sums = unit.weigh(sums, block.words, values)
    if unit.first_slab < p.consumers - 1:
        p.pass_turn(rows)
    rows.finish(corner, unit.awaited(sums), block.softmaxes)
