"""Joins the plans of many calls into one, with shared memory for what passes between them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import numpy as np

from gpudnn.descriptors.desc import Desc, Shape
from gpudnn.kernels.language import Launch
from gpudnn.kernels.language.records import Buffer
from gpudnn.kernels.plan import Plan
from gpudnn.planning.primitive import Primitive
from gpudnn.runtime.arrays import Library, bytes_desc, inspect, lowest_address, register
from gpudnn.runtime.engine import Data, Engine, Event
from gpudnn.runtime.observers import RECORDER

_ALIGNMENT = 256
_APART = 1 << 56  # between the made-up addresses of placeholders, which all lie above any real one


@dataclass(eq=False)
class Region:
    """Memory that the recording will provide. `home` is where, once that is decided."""

    desc: Desc
    address: int
    home: Data | None = None


def _reshaped_view(array: Any, shape: Shape) -> Any:
    """Raises where NumPy would have to copy."""
    if np.lib.NumpyVersion(np.__version__) >= "2.1.0":
        return array.reshape(shape, copy=False)
    view = array.view()
    view.shape = shape
    return view


def _no_values(*arguments: Any, **options: Any) -> NoReturn:
    raise TypeError("inside dnn.capture an array has no values, and only gpudnn's functions take it")


@dataclass(frozen=True, eq=False)
class Placeholder:
    """Stands for an array while a function is captured. It has a shape, but no values yet."""

    data: Data = field(repr=False)

    @property
    def shape(self) -> Shape:
        return self.data.desc.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.data.desc.dtype.dtype

    def transpose(self, *axes: Any) -> Placeholder:
        return self._view(lambda shadow: shadow.transpose(*axes))

    def reshape(self, *shape: Any) -> Placeholder:
        def reshaped(shadow: Any) -> Any:
            wanted = np.broadcast_to(0, self.shape).reshape(*shape).shape  # checked, and with any -1 worked out
            try:
                return _reshaped_view(shadow, wanted)
            except (AttributeError, ValueError):
                raise ValueError(f"reshaping {self.data.desc} needs a copy; call dnn.reorder first") from None

        return self._view(reshaped)

    def _view(self, change: Callable[[Any], Any]) -> Placeholder:
        """NumPy works out the strides, on an array whose memory is never touched."""
        desc = self.data.desc
        if not desc.is_native:
            raise TypeError(f"{desc} has no views; call dnn.reorder first")
        shadow = change(
            np.lib.stride_tricks.as_strided(np.zeros(1, np.uint8), desc.shape, desc.strides, writeable=False)
        )
        return Placeholder(self.data._replace(desc=Desc(shadow.shape, desc.dtype, strides=shadow.strides)))

    __array__ = __bool__ = __getitem__ = __setitem__ = __neg__ = __matmul__ = _no_values
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _no_values


def _inspect(placeholder: Placeholder) -> Data:
    if placeholder.data.library is not RECORDER.get():  # its address is made up, and must never reach a kernel
        raise TypeError("an array from inside dnn.capture can be used only there, and in the same thread")
    return placeholder.data


register(Placeholder, _inspect)


class _Use(NamedTuple):
    """A launch's access to a region, or to an array of the caller's."""

    data: Data
    is_written: bool

    @property
    def region(self) -> Region | None:
        return self.data.owner if isinstance(self.data.owner, Region) else None


class _Recorded:
    def wait(self) -> None:
        pass


_Step = tuple[Launch, dict[str, _Use]]


class Recording(Library):
    """The library of placeholders, and the recorder that notes each launch on them."""

    copy = _no_values

    def __init__(self, inputs: Sequence[Data]) -> None:
        self._leader = inputs[0]  # as in a function, it decides the engine, the stream and the kind of result
        self.engine, self._library = self._leader.engine, self._leader.library
        self._regions: list[Region] = []
        self._steps: list[_Step] = []
        self.arguments = [self.empty(data.engine, data.desc) for data in inputs]
        for region, data in zip(self._regions, inputs, strict=True):
            region.home = data

    def empty(self, engine: Engine, desc: Desc, like: Data | None = None) -> Placeholder:
        self._regions.append(region := Region(desc, (256 + len(self._regions)) * _APART))
        return Placeholder(Data(desc, region.address, region, engine, self))

    def is_whole(self, result: Any) -> bool:
        data = inspect(result)
        return isinstance(data.owner, Region) and data.owner.desc == data.desc and data.owner.home is None

    def writes(self, placeholder: Placeholder) -> bool:
        uses = (use for _, step in self._steps for use in step.values())
        return any(use.is_written and use.region is placeholder.data.owner for use in uses)

    def record(self, primitive: Primitive, arrays: Mapping[str, Data]) -> Event:
        if primitive.engine.memory != self.engine.memory:
            raise TypeError(f"a capture runs on one engine, {self.engine}, but this call is on {primitive.engine}")

        def temporary(like: Any, size: int) -> Data:
            return self.empty(self.engine, bytes_desc(size)).data

        for runner, its_arrays in primitive.run.through_copies(arrays, primitive.run.awkward(arrays), temporary):
            named = {**its_arrays, **{name: temporary(None, size) for name, size in runner.plan.scratch.items()}}
            for launch in runner.plan.launches:
                buffers = [x for x in launch.arguments if isinstance(x, Buffer)]
                written = {x.name for x in buffers if x.is_written}
                uses = {x.name: _Use(named[x.name], x.name in written) for x in buffers}
                self._steps.append((launch.with_numbers(primitive.op.numbers), uses))
        return _Recorded()

    def finish(self, results: Sequence[Placeholder]) -> tuple[Callable[[], Event], list[Any], int]:
        """Compile, and run what depends on constants alone. Returns the replay, its results, and its shared bytes."""
        engine, constants, outputs = self.engine, self._constant_regions(), {}
        for result in results:
            region = result.data.owner
            if region.home is None:
                outputs[region] = self._library.empty(engine, region.desc)
                region.home = inspect(outputs[region])
        size = self._share_memory(constants)
        engine.toolchain.build_all(launch.kernel for launch, _ in self._steps)

        once: list[_Step] = []
        always: list[_Step] = []
        for step in self._steps:
            is_constant = all(use.region in constants for use in step[1].values() if use.is_written)
            (once if is_constant else always).append(step)
        uses = [use for _, step in always for use in step.values() if use.is_written]
        written = [
            *(inspect(array) for array in outputs.values()),
            *((x.region and x.region.home) or x.data for x in uses),
        ]
        self.written = list({id(data.owner): data for data in written}.values())  # by each replay
        engine.replayer(*self._joined(once))().wait()
        return engine.replayer(*self._joined(always)), [outputs[result.data.owner] for result in results], size

    def _constant_regions(self) -> set[Region]:
        """Those that are computed only from arrays which the function closes over and never writes."""
        uses = [use for _, step in self._steps for use in step.values()]
        changing = [_bytes(use.data) for use in uses if use.is_written and not use.region]

        def is_constant(use: _Use) -> bool:
            low, high = _bytes(use.data)
            return use.region in constants if use.region else not any(low < b and a < high for a, b in changing)

        constants, count = {region for region in self._regions if region.home is None}, -1
        while count != (count := len(constants)):
            seen: set[Region | None] = set()
            for _, step in self._steps:
                written = {use.region for use in step.values() if use.is_written}
                # A region that is written again after it was read has more than one value.
                if not all(map(is_constant, step.values())) or written & seen:
                    constants -= written
                seen |= {use.region for use in step.values()} - written
        return constants

    def _share_memory(self, constants: set[Region]) -> int:
        """Give every region an offset in one block. Regions that are never live together may overlap."""
        lives: dict[Region, tuple[int, int]] = {}
        for time, (_, step) in enumerate(self._steps):
            for region in (use.region for use in step.values() if use.region and use.region.home is None):
                lives[region] = (0, len(self._steps)) if region in constants else (lives.get(region, (time,))[0], time)
        places: dict[Region, tuple[int, int]] = {}
        for region in sorted(lives, key=lambda region: -region.desc.nbytes):
            born, dies = lives[region]
            taken = [place for other, place in places.items() if lives[other][0] <= dies and born <= lives[other][1]]
            start, size = 0, -(-region.desc.nbytes // _ALIGNMENT) * _ALIGNMENT
            for low, high in sorted(taken):
                if start + size > low:
                    start = max(start, high)
            places[region] = start, start + size
        size = max((high for _, high in places.values()), default=0)
        block = inspect(self._library.empty(self.engine, bytes_desc(size + _ALIGNMENT)))
        for region, (start, _) in places.items():
            region.home = block._replace(address=block.address + -block.address % _ALIGNMENT + start)
        return size

    def _joined(self, steps: Sequence[_Step]) -> tuple[Plan, dict[str, Data]]:
        plan, arrays = Plan(self.engine.device), {"dst": self._leader}
        for launch, step in steps:
            names = {}
            for name, use in step.items():
                data, region = use.data, use.region
                if region and region.home:
                    data = region.home._replace(address=region.home.address + data.address - region.address)
                names[name] = hex(data.address)
                arrays[names[name]] = data
            plan.add(launch.renamed(names.__getitem__))
        return plan, arrays


def _bytes(data: Data) -> tuple[int, int]:
    return lowest_address(data), lowest_address(data) + data.desc.nbytes
