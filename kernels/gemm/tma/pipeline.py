"""Hopper's pipeline. One work-group stays on each multiprocessor, and its warps specialize.

Warp 0 is the producer, which fills a ring of stages by TMA. Warps 1 and 2 are porters (see `store.py`). The two warp
groups after them are the consumers, which multiply. Either each takes half of every tile, or they take whole tiles
in turn (ping-pong), so that one's epilogue hides behind the other's main loop.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from gpudnn.kernels.gemm.gpu.parts import Accumulators
from gpudnn.kernels.gemm.gpu.tiling import Corner
from gpudnn.kernels.gemm.tensor_core.instructions import SWIZZLE_BYTES, dynamic_shared_memory, warp_number
from gpudnn.kernels.gemm.tensor_core.units import Wgmma
from gpudnn.kernels.gemm.tma import instructions as ptx
from gpudnn.kernels.gemm.tma.instructions import elect
from gpudnn.kernels.gemm.tma.loader import BoxLoader
from gpudnn.kernels.gemm.tma.ring import BARRIER_BYTES, Ring, arrive_as_warp
from gpudnn.kernels.gemm.tma.schedule import Portion, Schedule
from gpudnn.kernels.gemm.tma.stages import Halo, Stages
from gpudnn.kernels.gemm.tma.store import BoxStore, Early
from gpudnn.kernels.language import Index, Truth, barrier, either, group_id, index, select, when

WORK_ITEMS = 384
RESERVED_BYTES = 2 * SWIZZLE_BYTES  # of shared memory: for aligning it, and for the barriers
_TURNS, _STARTED = 3 * BARRIER_BYTES, 3 * BARRIER_BYTES + 16  # where the barriers after those of the three rings lie


class Pipeline(NamedTuple):
    schedule: Schedule
    loaders: tuple[BoxLoader, ...]  # left and right
    unit: Wgmma
    store: BoxStore
    stage_count: Index
    buffer_count: Index  # of each consumer
    turns: int  # 2 for ping-pong, and otherwise 1
    last_quarters: int  # of the last step of each tap, that hold channels
    halo: Halo | None

    def stages(self) -> Stages:
        memory = dynamic_shared_memory()
        return Stages.of(self.loaders, memory + SWIZZLE_BYTES, memory, self.stage_count, self.halo)

    def buffers(self, consumer: Index) -> Ring:
        stages, nbytes = self.stages(), self.store.buffer_bytes
        memory = stages.end + consumer * self.buffer_count * nbytes
        return Ring(memory, stages.ring.barriers + (1 + consumer) * BARRIER_BYTES, self.buffer_count, nbytes).start()

    def start(self) -> Index:
        """Sets the barriers up, and returns the number of this warp."""
        warp, memory = warp_number(32), dynamic_shared_memory()

        def for_producer() -> None:
            for tensor_map in (x for loader in self.loaders for x in loader.maps):
                ptx.prefetch_map(tensor_map)
            self.stages().ring.init_barriers(8 // self.turns)

        def for_porter() -> None:
            self.buffers(warp - 1).init_barriers(4)

        def for_others() -> None:
            for tensor in (*self.store.inputs, self.store.dst):
                ptx.prefetch_map(tensor.matrix.map)
            for offset, arrivals in ((_TURNS, 4), (_TURNS + 8, 4), (_STARTED, 1)):
                ptx.init_barrier(memory + offset, arrivals)

        def set_up() -> None:
            either(warp == 0, for_producer, partial(either, warp < 3, for_porter, for_others))
            ptx.publish_barriers()

        when(warp < 4, lambda: when(elect(), set_up))
        barrier()
        ptx.await_earlier_kernel()
        return warp

    def share_registers(self, is_consumer: bool) -> None:
        spare = 24 if self.unit.slabs * self.unit.columns > 384 else 40
        ptx.set_registers((504 - spare) // 2 if is_consumer else spare, is_consumer)

    def give_registers(self) -> None:
        self.share_registers(False)

    def _portion(self, consumer: Index) -> Portion:
        if self.turns > 1:
            return Portion(self.schedule, self.schedule.numbers(consumer, self.turns), 0, 0)
        if self.unit.columns < self.schedule.columns:
            return Portion(self.schedule, self.schedule.numbers(), 0, consumer * self.unit.columns)
        return Portion(self.schedule, self.schedule.numbers(), consumer * self.unit.slabs, 0)

    def carry(self, consumer: Index) -> None:
        if self.store.inputs:  # or they would delay the first stage
            ptx.await_phase(dynamic_shared_memory() + _STARTED, 0)
        self.store.carry(self.buffers(consumer), self._portion(consumer))

    def consumer(self, warp: Index) -> Consumer:
        self.share_registers(True)
        number, stages = warp // 4 - 1, self.stages()
        if self.store.inputs:
            when(warp == 4, stages.ring.await_filled)
            when(warp == 4, partial(arrive_as_warp, stages.ring.barriers + _STARTED))
        if self.turns > 1:
            first = self.schedule.corner(group_id())
            stages = stages.skipped(select(number == 0, 0, first.stop_step - first.first_step))
        portion = self._portion(number)
        unit = self.unit._replace(first_slab=portion.first_slab)
        return Consumer(self, unit, number, portion, stages, stages.ring.slot, self.buffers(number), index(number) ^ 1)


class Consumer(NamedTuple):
    """One of the warp groups that multiply, as far as it has got."""

    pipeline: Pipeline
    unit: Wgmma
    number: Index
    portion: Portion
    stages: Stages
    previous: Index  # the slot of the step before, which the unit may still be reading
    buffers: Ring
    turn_parity: Index

    def _turn(self, number: Index) -> Index:
        return self.stages.ring.barriers + _TURNS + 8 * number

    def await_turn(self) -> None:
        """Besides sharing the tensor cores, this keeps a consumer from getting a lap ahead in the ring."""
        if self.pipeline.turns > 1:
            ptx.await_phase(self._turn(self.number), self.turn_parity)

    def multiply(self, sums: Accumulators, step: Index, shift: Index) -> Accumulators:
        loader, quarters = self.pipeline.loaders[0], self.pipeline.last_quarters
        left, right = self.stages.addresses(shift)
        right += self.portion.first_column * loader.step_bytes
        multiply = partial(self.unit.multiply, sums, left, right, lambda: None)
        is_short = 32 * quarters < loader.step_bytes and loader.ends_tap(step)
        self.stages.ring.await_filled()
        return either(is_short, partial(multiply, quarters), multiply)

    def advanced(self, shift: Index, has_previous: Truth) -> Consumer:
        when(has_previous, self.stages.ring._replace(slot=self.previous).release)
        return self._replace(stages=self.stages.advanced(shift), previous=self.stages.ring.slot)

    def finish(self, sums: Accumulators, tile: Index, corner: Corner, early: Early) -> Consumer:
        pipeline, stages = self.pipeline, self.stages
        if pipeline.turns > 1:
            arrive_as_warp(self._turn(self.number ^ 1))
        sums = self.unit.finish(sums)
        stages.ring._replace(slot=self.previous).release()
        buffers = pipeline.store.finish(self.buffers, sums, corner, early)
        if pipeline.turns > 1:
            other = pipeline.schedule.corner(tile + pipeline.schedule.work_groups)
            stages = stages.skipped(other.stop_step - other.first_step)
        return self._replace(stages=stages, buffers=buffers, turn_parity=self.turn_parity ^ 1)


def tensor_core_tma(p: Pipeline) -> None:
    warp = p.start()
    if warp < 4:
        p.give_registers()
        if warp == 0:
            if elect():
                stages = p.stages()
                for tile in p.schedule.numbers():
                    corner = p.schedule.corner(tile)
                    for step in range(corner.first_step, corner.stop_step):
                        for shift in range(stages.shifts):
                            stages = stages.fetch(corner, step, shift)
        elif warp < 3:  # noqa: SIM102 (the whole warp must reach `elect`)
            if elect():
                p.carry(warp - 1)
    else:
        consumer = p.consumer(warp)
        for tile in consumer.portion.tiles:
            corner = consumer.portion.corner(tile)
            early, sums = p.store.load_early(corner), consumer.unit.zeros()
            consumer.await_turn()
            for step in range(corner.first_step, corner.stop_step):
                for shift in range(consumer.stages.shifts):
                    sums = consumer.multiply(sums, step, shift)
                    consumer = consumer.advanced(shift, step + shift > corner.first_step)
            consumer = consumer.finish(sums, tile, corner, early)
