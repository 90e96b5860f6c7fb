"""Runs a plan on arrays that may overlap one another, or be less aligned than its kernels need."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from contextvars import ContextVar
from functools import lru_cache
from typing import Any

from gpudnn.descriptors.desc import Desc
from gpudnn.kernels.elementwise import stream, zero_pad
from gpudnn.kernels.epilogue.output import Chain
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.plan import Plan
from gpudnn.runtime.arrays import inspect
from gpudnn.runtime.engine import Data, Engine, Event, Program

# While this is set, plans are handed to it, and are neither compiled nor run.
RECORDER: ContextVar[Any] = ContextVar("recorder", default=None)


def _extent(desc: Desc) -> tuple[int, int]:
    """The tensor's bytes, counted from the address of its first element."""
    return desc.span[0] * desc.dtype.bits // 8, desc.dtype.nbytes(desc.span[1])


class Runner:
    def __init__(
        self,
        engine: Engine,
        plan: Plan,
        descs: Mapping[str, Desc],
        outputs: Sequence[str] = ("dst",),
        pointwise: Collection[str] = (),
        reads_dst: bool = False,
    ) -> None:
        self.engine, self.plan, self.reads_dst = engine, plan, reads_dst
        self.outputs = [name for name in outputs if name in descs]
        self._extents = {name: _extent(desc) for name, desc in descs.items()}
        self._pointwise, self.alignments = pointwise, list(plan.alignments().items())
        self._program: Program | None = None if RECORDER.get() else engine.program(plan)

    def __call__(self, arrays: Mapping[str, Data], depends: Sequence[Any] = (), is_fresh: bool = False) -> Event:
        """`is_fresh` promises that the outputs were allocated for this call."""
        awkward = [] if is_fresh else self._overlapping(arrays)
        for name, alignment in self.alignments:
            if arrays[name].address % alignment:
                awkward.append(name)
        if not is_fresh and RECORDER.get() is None:
            for name in self.outputs:
                arrays[name].library.mark_written(arrays[name])
        if awkward:
            return self._through_copies(arrays, set(awkward), depends)
        if (recorder := RECORDER.get()) is not None:
            return recorder(self, arrays)  # type: ignore[no-any-return]
        if self._program is None:
            self._program = self.engine.program(self.plan)
        return self._program(arrays, depends)

    def _overlapping(self, arrays: Mapping[str, Data]) -> list[str]:
        found = []
        for output in self.outputs:
            written, (low, high) = arrays[output], self._extents[output]
            if not written.is_writable:
                raise ValueError(f"the destination {written.desc} is read-only")
            low, high = written.address + low, written.address + high
            for name, (first, stop) in self._extents.items():
                address = arrays[name].address
                if address + first < high and low < address + stop and name != output:
                    if name in self.outputs:
                        raise ValueError(f"{output} and {name} overlap, and both are written")
                    if not (address == written.address and name in self._pointwise and output == "dst"):
                        found.append(name)
        return found

    def _through_copies(self, arrays: Mapping[str, Data], names: Collection[str], depends: Sequence[Any]) -> Event:
        def copy(src: Data, dst: Data, depends: Sequence[Any]) -> Event:
            return copier(self.engine, src.desc, dst.desc)({"src": src, "dst": dst}, depends, is_fresh=True)

        stand_ins = {name: _stand_in(self.engine, arrays[name]) for name in names}
        for name, stand_in in stand_ins.items():
            if name not in self.outputs or self.reads_dst:
                depends = [copy(arrays[name], stand_in, depends)]
        event = self({**arrays, **stand_ins}, depends, is_fresh=True)
        for name in stand_ins.keys() & self.outputs:
            event = copy(stand_ins[name], arrays[name], [event])
        return event


def _stand_in(engine: Engine, data: Data) -> Data:
    """New memory with the same strides, whose first element is aligned."""
    low, high = _extent(data.desc)
    before = -low + low % 64
    memory = inspect(data.library.temporary(engine, before + high))
    return memory._replace(desc=data.desc, address=memory.address + before)


@lru_cache(256)
def copier(engine: Engine, src: Desc, dst: Desc) -> Runner:
    """On a GPU it goes element by element, and so needs no alignment."""
    plan, width = Plan(engine.device), 1 if engine.device.is_gpu else 16
    if dst.size:
        plan.add(stream.launch(Chain(Operand.of("src", src)).output(Operand.of("dst", dst)), plan.device, width))
        plan.add(*zero_pad.launches("dst", dst, plan.device, width))
    runner = Runner(engine, plan, {"src": src, "dst": dst})
    runner.alignments = []
    return runner
