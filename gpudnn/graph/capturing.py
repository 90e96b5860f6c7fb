"""`Capturing`: a trace that is replayed without its function, and so must refuse all that it cannot record."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

import numpy as np

from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.expression import COPY, Built
from gpudnn.descriptors.numbers import Number
from gpudnn.graph.calls import record_primitive
from gpudnn.graph.lazy import lazy_class
from gpudnn.graph.statements import Assign, Graph
from gpudnn.graph.states import State
from gpudnn.graph.trace import Trace, Traced, overlaps
from gpudnn.planning.primitive import Primitive
from gpudnn.runtime.arrays import inspect, lowest_address, read_bytes
from gpudnn.runtime.engine import Data, Engine
from gpudnn.runtime.observers import RECORDER
from gpudnn.runtime.runner import snapshot

UNSEEN_USE = (
    "the function writes to an array with gpudnn, and also uses that array with its own library, which a replay would "
    "leave out; make the array an argument"
)


def _noise(data: Data, seed: int) -> np.ndarray[Any, Any]:
    """Bytes that follow from their addresses, and make small numbers of every float type."""
    pattern = np.random.default_rng(seed).integers(0, 256, 4099, np.uint8) & 0x8F | 0x30
    return np.resize(np.roll(pattern, -(lowest_address(data) % len(pattern))), data.desc.nbytes)


def _write_bytes(data: Data, content: np.ndarray[Any, Any]) -> None:
    if content.size:
        data.library.copy(data, lowest_address(data), content.ctypes.data, content.size)


class _Recorded:
    """The event of a call that has not run."""

    def wait(self) -> None:
        pass


class Reset(NamedTuple):
    """An array that the function makes anew on each call, and the values that it makes it with."""

    buffer: int
    values: Data


class Capturing(Trace):
    """Arrays that are not arguments are copied as constants, but for those that the function writes to.

    The trace cannot see what their own library does with those. So with a `seed` it fills them with noise meanwhile:
    whatever the function derives from them unseen then differs between two traces. `closed_over` is such memory from
    an earlier trace, which this one meets again unless the function makes it anew each time.
    """

    is_frozen = True

    def __init__(self, leader: Data, root: State, seed: int | None = None, closed_over: Sequence[Data] = ()) -> None:
        super().__init__(None, leader, root, lazy_class(leader.library))
        self._seed, self._closed_over = seed, closed_over
        self._known: dict[tuple[int, Desc, bool], Traced] = {}
        self._saved: list[tuple[Data, np.ndarray[Any, Any]]] = []
        self._is_read = False  # whether memory that it writes to has been read
        self.constants: list[Data] = []
        self.written: list[Data] = []
        self.resets: list[Reset] = []
        for data in closed_over:
            self._scramble(data)

    def _refuse(self, reason: str) -> NoReturn:
        raise TypeError(
            f"inside dnn.capture an array is a Placeholder with no values, and only gpudnn's functions and the "
            f"operations that dnn.fuse records take it ({reason})"
        )

    def real(self, lazy: Traced, reason: str) -> NoReturn:
        self._refuse(reason)

    exposed = real

    def eagerly(self, reason: str, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        if function in (repr, str):
            return f"Placeholder({arguments[0]._form.desc})"
        if function is hash:
            return id(arguments[0])
        self._refuse(reason)

    def copy(self, data: Data, to: int, source: int, size: int) -> NoReturn:
        self._refuse("its values are read")

    def as_bytes(self, array: Any) -> NoReturn:
        self._refuse("a Tensor around it")

    def inspect(self, lazy: Any) -> Data:
        if RECORDER.get() is not self:
            raise TypeError("an array from inside dnn.capture can be used only there, and in the same thread")
        return super().inspect(lazy)

    def empty(self, engine: Engine, desc: Desc, like: Data | None = None) -> Any:
        if engine.memory != self.engine.memory:
            raise TypeError(f"a capture runs on one engine, {self.engine}, but this call is on {engine}")
        return super().empty(engine, desc, like)

    # Arrays that are not arguments.

    def _scramble(self, data: Data) -> None:
        if self._seed is not None:
            self._check_noise([x for x, _ in self._saved if overlaps(x, data)])
            self._saved.append((data, read_bytes(data)))
            _write_bytes(data, _noise(data, self._seed))

    def _check_noise(self, scrambled: Sequence[Data]) -> None:
        if not all(np.array_equal(read_bytes(data), _noise(data, self._seed or 0)) for data in scrambled):
            raise TypeError(UNSEEN_USE)

    def restore(self) -> None:
        """Put back what the noise replaced. Raises if something else has written there."""
        try:
            self._check_noise([data for data, _ in self._saved])
        finally:
            for data, content in reversed(self._saved):
                _write_bytes(data, content)
            self.thread, self._saved = 0, []

    def _is_state(self, data: Data) -> bool:
        return any(overlaps(data, other) for other in (*self._closed_over, *self.written))

    def foreign(self, data: Data) -> Traced:
        key = data.address, data.desc, self._is_state(data)
        lazy = self._known.get(key)
        if key[2]:
            self._is_read = True
            return self._known.setdefault(key, self.wrap(None, data))
        if lazy is None or not np.array_equal(read_bytes(data), read_bytes(lazy._storage.data)):
            self.constants.append(snapshot(self.engine, data, self.library))
            lazy = self._known[key] = self.wrap(None, self.constants[-1])
            self.enter(lazy._storage, "constant")
        return lazy

    def _destination(self, data: Data, is_read: bool) -> Traced:
        if not data.is_writable:
            raise ValueError(f"the destination {data.desc} is read-only")
        lazy = self._known.setdefault((data.address, data.desc, True), self.wrap(None, data))
        if not any(other[:2] == data[:2] for other in self.written):
            if lazy._storage.number < 0:
                self.enter(lazy._storage)
            if not any(overlaps(data, other) for other in self._closed_over):
                is_partly_written = any(overlaps(data, other) for other in self.written)
                if is_partly_written and is_read and not self._is_covered(data):
                    raise TypeError("the function adds to parts of a new array that overlap; make it with gpudnn")
                if (is_read or self._is_read) and not is_partly_written and self._seed is not None:
                    self.resets.append(Reset(lazy._storage.number, snapshot(self.engine, data, self.library)))
                self._scramble(data)
            self.written.append(data)
        return lazy

    def _is_covered(self, data: Data) -> bool:
        low, high = lowest_address(data), lowest_address(data) + data.desc.nbytes
        spans = ((lowest_address(x), x.desc.nbytes) for x in self.written if x.desc.is_dense)
        return any(start <= low and high <= start + size for start, size in spans)

    def record(
        self, primitive: Primitive, arrays: Mapping[str, Data], numbers: Mapping[str, Number], depends: Sequence[Any]
    ) -> _Recorded:
        if primitive.engine.memory != self.engine.memory:
            raise TypeError(f"a capture runs on one engine, {self.engine}, but this call is on {primitive.engine}")
        op, lazy = primitive.op, {name: data.owner for name, data in arrays.items() if data.library is self}
        lazy |= {name: self.foreign(x) for name, x in arrays.items() if name not in lazy and name not in op.outputs}
        for name in op.outputs:
            if name not in lazy:
                lazy[name] = self._destination(arrays[name], op.reads_dst)
            elif not lazy[name]._form.is_writable:
                raise ValueError(f"the destination {arrays[name].desc} is read-only")
        record_primitive(self, primitive, lazy, numbers)
        return _Recorded()

    # The outcome.

    def equals(self, other: Capturing) -> bool:
        """Whether two traces from one root do the same."""
        ours, theirs = ([*x.constants, *(reset.values for reset in x.resets)] for x in (self, other))
        if self.state is not other.state or repr(self.numbers) != repr(other.numbers) or len(ours) != len(theirs):
            return False
        return all(np.array_equal(_values(a), _values(b)) for a, b in zip(ours, theirs, strict=True))

    def finish(self, results: Sequence[Traced]) -> tuple[Graph, dict[int, Data]]:
        """The graph, and the memory of each buffer that has some."""
        graph, homes = self.state.graph([x._storage.number for x in results]), dict(self.inputs())
        for buffer, values in self.resets:
            homes[len(graph.buffers)] = values
            graph.buffers.append(replace(graph.buffers[buffer], role="constant", misalignment=0))
            source = graph.whole(len(graph.buffers) - 1)
            graph.statements.insert(0, Assign((graph.whole(buffer),), Built(COPY, (source,))))
        return graph, homes

    def is_whole(self, x: Any) -> bool:
        """Whether it is a result with memory of its own, rather than an argument, a constant or a view."""
        return isinstance(x, Traced) and inspect(x).library is self and x._storage.data is None and not x._origin


def _values(data: Data) -> np.ndarray[Any, Any]:
    """Its bytes, with those of any gaps cleared."""
    content, desc = read_bytes(data), data.desc
    if not desc.is_native:
        return content
    size = desc.dtype.bits // 8
    strides = [*(stride * size for stride in desc.strides), 1]
    return np.ndarray((*desc.shape, size), np.uint8, content, -desc.span[0] * size, strides)
