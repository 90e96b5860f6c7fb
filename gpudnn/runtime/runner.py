"""Runs a plan on arrays that may overlap one another, or be less aligned than its kernels need."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.numbers import Number
from gpudnn.kernels.elementwise import stream, zero_pad
from gpudnn.kernels.epilogue.output import Output
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.plan import Plan
from gpudnn.runtime.arrays import Library, bytes_desc, inspect
from gpudnn.runtime.engine import Data, Engine, Event, Program

Arrays = Mapping[str, Data]


def extent(desc: Desc) -> tuple[int, int]:
    """The tensor's bytes, counted from the address of its first element."""
    return desc.span[0] * desc.dtype.bits // 8, desc.dtype.nbytes(desc.span[1])


class Overlap(NamedTuple):
    """A tensor shares bytes with an output if its address, less the output's, is strictly between `low` and `high`."""

    output: str
    name: str
    low: int
    high: int
    may_coincide: bool  # whether it is harmless for the two addresses to be equal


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
        self.engine, self.plan, self.outputs, self.reads_dst = engine, plan, outputs, reads_dst
        self._descs, self._pointwise, self.alignments = descs, pointwise, list(plan.alignments().items())
        self.unbound_calls = 0

    @cached_property
    def overlaps(self) -> list[Overlap]:
        extents, found = {name: extent(desc) for name, desc in self._descs.items()}, []
        for output in self.outputs:
            low, high = extents[output]
            for name, (first, stop) in extents.items():
                if name != output:
                    may_coincide = output == "dst" and name in self._pointwise and name not in self.outputs
                    found.append(Overlap(output, name, low - stop, high - first, may_coincide))
        return found

    @cached_property
    def program(self) -> Program:
        """Its first use compiles or loads the kernels."""
        return self.engine.program(self.plan)

    def __call__(
        self, arrays: Arrays, numbers: Mapping[str, Number], depends: Sequence[Any] = (), is_fresh: bool = False
    ) -> Event:
        """`is_fresh` promises that the outputs were allocated for this call."""
        awkward = self.awkward(arrays, is_fresh)
        for name in () if is_fresh else self.outputs:
            arrays[name].library.mark_written(arrays[name])
        if not awkward:
            return self.program(arrays, numbers, depends)
        for runner, its_arrays in self.through_copies(arrays, awkward, self._temporary):
            depends = [runner.program(its_arrays, numbers, depends)]
        return depends[0]  # type: ignore[no-any-return]

    def awkward(self, arrays: Arrays, is_fresh: bool = False) -> list[str]:
        """The tensors that the kernels cannot use where they lie."""
        found = [] if is_fresh else self._overlapping(arrays)
        for name, alignment in self.alignments:
            if arrays[name].address % alignment:
                found.append(name)
        return found

    def _overlapping(self, arrays: Arrays) -> list[str]:
        for output in self.outputs:
            if not arrays[output].is_writable:
                raise ValueError(f"the destination {arrays[output].desc} is read-only")
        found = []
        for output, name, low, high, may_coincide in self.overlaps:
            gap = arrays[name].address - arrays[output].address
            if low < gap < high and (gap or not may_coincide):
                if name in self.outputs:
                    raise ValueError(f"{output} and {name} overlap, and both are written")
                found.append(name)
        return found

    def through_copies(
        self, arrays: Arrays, names: Collection[str], temporary: Callable[[Data, int], Data]
    ) -> Iterator[tuple[Runner, Arrays]]:
        """What to run in turn, with an aligned stand-in for each of these tensors. `temporary` allocates bytes."""

        def copy(src: Data, dst: Data) -> tuple[Runner, Arrays]:
            return copier(self.engine, src.desc, dst.desc), {"src": src, "dst": dst}

        stand_ins = {name: _stand_in(arrays[name], temporary) for name in dict.fromkeys(names)}
        yield from (
            copy(arrays[name], x) for name, x in stand_ins.items() if name not in self.outputs or self.reads_dst
        )
        yield self, {**arrays, **stand_ins}
        yield from (copy(x, arrays[name]) for name, x in stand_ins.items() if name in self.outputs)

    def _temporary(self, like: Data, size: int) -> Data:
        return inspect(like.library.temporary(self.engine, size))


def _stand_in(data: Data, allocate: Callable[[Data, int], Data]) -> Data:
    """New memory with the same strides, whose first element is aligned."""
    low, high = extent(data.desc)
    before = -low + low % 64
    memory = allocate(data, before + high)
    return memory._replace(desc=data.desc, address=memory.address + before)


def snapshot(engine: Engine, data: Data, library: Library, like: Data | None = None) -> Data:
    """A copy with the same descriptor, in one of `library`'s arrays."""
    copy = _stand_in(data, lambda _, size: library.fresh(engine, bytes_desc(size), like)[1])
    copier(engine, data.desc, data.desc).program({"src": data, "dst": copy}, {}, ())
    return copy


@lru_cache(256)
def copier(engine: Engine, src: Desc, dst: Desc) -> Runner:
    """On a GPU it goes element by element, and so needs no alignment."""
    plan, width = Plan(engine.device), 1 if engine.device.is_gpu else 16
    if dst.size:
        plan.add(stream.launch(Output.copying(Operand.of("src", src), Operand.of("dst", dst)), plan.device, width))
        plan.add(*zero_pad.launches("dst", dst, plan.device, width))
    runner = Runner(engine, plan, {"src": src, "dst": dst})
    runner.alignments = []
    return runner
