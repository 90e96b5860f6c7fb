"""`Fusing`: the trace of one call of a fused function. It computes what is pending whenever values are needed."""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.numbers import Number
from gpudnn.graph import namespaces
from gpudnn.graph.calls import record_primitive
from gpudnn.graph.forms import NotLazy
from gpudnn.graph.fusion import optimize
from gpudnn.graph.lazy import lazy_class
from gpudnn.graph.schedule import Schedule
from gpudnn.graph.trace import State, Storage, Trace, Traced, is_describable, map_tree, overlaps
from gpudnn.planning.primitive import Primitive
from gpudnn.runtime.arrays import Tensor, inspect, lowest_address
from gpudnn.runtime.engine import Data, Engine, Event
from gpudnn.runtime.observers import OBSERVERS, RECORDER, setting
from gpudnn.runtime.runner import snapshot

_PART = 160  # operations after which a trace looks for the end of a loop's turn, to compute what it has
_MOST_STATES = 1 << 16  # that one function remembers
_MOST_COPIED_BYTES = 256 << 20
_PLAIN_RESULTS = (int, float, complex, str, bytes, type(None), np.generic, np.dtype)


class Tree:
    """The states of one function on one engine."""

    def __init__(self) -> None:
        self.root, self.size = State(), 0


class Fusing(Trace):
    is_frozen = False

    def __init__(self, example: Any, leader: Data, tree: Tree) -> None:
        if tree.size > _MOST_STATES:
            tree.root, tree.size = State(), 0
        super().__init__(example, leader, tree.root, lazy_class(leader.library))
        self._tree, self._lock = tree, threading.RLock()
        self._arguments: dict[int, Traced] = {}
        self._written: list[Storage] = []  # those among the arguments and earlier results
        self.storages: list[weakref.ref[Storage]] = []  # that have values
        self.log: list[str] | None = None

    def _start(self) -> None:
        super()._start()
        self._sites: dict[Hashable, int] = {}  # where the function has been of late, and how much was alive there
        self._anchor: Hashable = None
        self._copied_bytes = 0

    # Arrays on their way in and out.

    def is_ours(self, x: Any) -> bool:
        kind = type(x)
        return (kind is self.library.array_class and is_describable(x)) or kind is Tensor

    def argument(self, x: Any) -> Any:
        """A lazy array in place of one that lives where the trace runs."""
        if isinstance(x, Traced):
            x = x._trace.real(x, "another fused function")
        if not self.is_ours(x):
            return x
        lazy = self._arguments.get(id(x))
        if lazy is None:
            data = self.leader if x is self.example else inspect(x)
            if data.library is not self.library or (
                data.engine is not self.engine and data.engine.memory != self.engine.memory
            ):
                return x
            lazy = self._arguments[id(x)] = self.wrap(x, data)
            self.storages.append(weakref.ref(lazy._storage))
        return lazy

    def notice(self, x: Any) -> Any:
        """For an array that the function finds in a variable. It may be an argument, or overlap one."""
        if id(x) in self._arguments:
            return self._arguments[id(x)]
        if self.is_ours(x):
            for lazy in self._overlapping(inspect(x)):
                self.exposed(lazy, "a variable that overlaps an argument")
        return x

    def _overlapping(self, data: Data | None) -> list[Traced]:
        return [x for x in self._arguments.values() if data and x._storage.data and overlaps(x._storage.data, data)]

    def foreign(self, data: Data) -> Traced:
        """Nothing tells the trace when such an array changes, so it takes a copy."""
        self._copied_bytes += data.desc.nbytes
        if self._copied_bytes > _MOST_COPIED_BYTES or any(x.data and overlaps(x.data, data) for x in self._written):
            self.compute("a read of an array that is not an argument")
        return self.wrap(None, snapshot(self.engine, data, self.library, self.leader))

    def real(self, lazy: Traced, reason: str) -> Any:
        if not lazy._storage.is_exposed:
            self.compute(reason)
        changes, x = [], lazy
        while x._origin and x._origin[0] is not None:
            changes.append(x)
            x = x._origin[0]
        array = x._origin[1] if x._origin else x._storage.array[()] if x._form.is_scalar else x._storage.array
        for view in reversed(changes):
            view._origin = None, (array := view._origin[1](array))
        return array

    def exposed(self, lazy: Traced, reason: str) -> Any:
        array = self.real(lazy, reason)
        for x in () if lazy._form.is_scalar else (lazy, *self._overlapping(lazy._storage.data)):
            x._storage.is_exposed = True
        return array

    def unwrapped(self, tree: Any, reason: str = "") -> Any:
        return map_tree(tree, lambda x: x._trace.real(x, reason) if isinstance(x, Traced) else x)

    def eagerly(self, reason: str, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        given: dict[int, Traced] = {}
        others: list[Any] = []

        def unwrap(x: Any) -> Any:
            if not isinstance(x, Traced):
                others.extend([x] * self.is_ours(x))
                return x
            given[id(array := x._trace.real(x, reason))] = x
            return array

        def wrap(x: Any) -> Any:
            if id(x) in given or isinstance(x, _PLAIN_RESULTS):
                return given.get(id(x), x)
            data = inspect(x) if self.is_ours(x) else None
            shared = [y for y in given.values() if data is None or overlaps(y._storage.data, data)]  # type: ignore[arg-type]
            for lazy in shared:
                if data is not None or not isinstance(x, self.library.array_class) or getattr(x, "base", x) is not None:
                    lazy._trace.exposed(lazy, reason)
            is_fresh = data and not shared and not any(overlaps(inspect(other), data) for other in others)
            if not (data and is_fresh and data.library is self.library and data.engine.memory == self.engine.memory):
                return x
            lazy = self.wrap(x, data)
            self.storages.append(weakref.ref(lazy._storage))
            return lazy

        self.compute(reason)
        arguments, keywords = map_tree((arguments, keywords), unwrap)
        with setting(RECORDER, None):
            result = function(*arguments, **keywords)
        return map_tree(result, wrap) if self.thread and given else result

    def check_write(self, lazy: Traced) -> None:
        super().check_write(lazy)
        storage = lazy._storage
        if storage.is_exposed or len(self._overlapping(storage.data)) > 1:
            raise NotLazy("it writes to memory that is known by another name too")
        if storage.data and storage not in self._written:
            self._written.append(storage)

    def stop(self, reason: str) -> None:
        self.compute(reason)
        self.thread = 0

    def namespace(self) -> Any:
        return namespaces.substitute(self.library.namespace)

    # As the library of its lazy arrays, and the recorder of gpudnn's calls.

    def inspect(self, lazy: Any) -> Data:
        if RECORDER.get() is self:
            return super().inspect(lazy)
        return inspect(np.asarray(x) if isinstance(x := self.real(lazy, "a call of gpudnn's"), np.generic) else x)

    def copy(self, data: Data, to: int, source: int, size: int) -> None:
        with setting(RECORDER, None):
            real = inspect(data.owner)
        real.library.copy(real, to, lowest_address(real), size)

    def as_bytes(self, array: Any) -> Any:
        return self.library.as_bytes(self.exposed(array, "a Tensor around it"))

    def empty(self, engine: Engine, desc: Desc, like: Data | None = None) -> Any:
        assert like is not None
        is_here = like.library in (self, self.library) and engine.memory == self.engine.memory and self.thread
        return (
            super().empty(engine, desc, like)
            if is_here
            else (self.library if like.library is self else like.library).empty(engine, desc)
        )

    def record(
        self, primitive: Primitive, arrays: Mapping[str, Data], numbers: Mapping[str, Number], depends: Sequence[Any]
    ) -> Event | None:
        outputs = [arrays[name].owner for name in primitive.op.outputs]
        try:
            if primitive.is_given or not any(
                x.library is self for name, x in arrays.items() if name not in primitive.op.outputs
            ):
                raise NotLazy("it is a primitive, or has no lazy input")
            if primitive.checks:
                raise NotLazy("an index out of range must raise its error here")
            for output in outputs:
                self.writable(output)
            lazy = {name: self.own(x.owner) if x.library is self else self.foreign(x) for name, x in arrays.items()}
            record_primitive(self, primitive, lazy, numbers)
            return None
        except NotLazy as refusal:
            self.compute(f"{primitive.op.name}: {refusal}")
        with setting(RECORDER, None):
            real = {name: inspect(x.owner) if x.library is self else x for name, x in arrays.items()}
            return primitive.execute(real, numbers, depends)

    # Computing.

    def _grown(self, state: State) -> None:
        """A long trace is cut where a loop has the least alive. Later turns then find the same states and kernels."""
        self._tree.size += 1
        if state.depth < _PART:
            return
        site = _stack()
        if self._anchor is None and site in self._sites:
            self._anchor = min(self._sites, key=lambda site: (self._sites[site], site))
        self._sites.setdefault(site, sum(storage() is not None for storage in self.pending))
        state.ends_part = site == self._anchor or state.depth >= 4 * _PART

    def end_part(self) -> None:
        self.compute("the trace has grown long")

    def compute(self, reason: str = "") -> None:
        """Run what is pending, into the arrays that anything still refers to."""
        with self._lock:
            state = self.state
            if state is self.root:
                return
            alive = [storage for reference in self.pending if (storage := reference()) is not None]
            key = tuple([storage.number for storage in alive])
            schedule = state.schedules.get(key)
            if schedule is None:
                optimize(graph := state.graph(key))
                schedule = state.schedules[key] = Schedule(graph, self.engine)
            if self.log is not None:
                self.log += [*schedule.explain(), *[f"computed early, at {_users_line()}: {reason}"] * bool(reason)]

            program, library, leader, buffers = schedule.program, self.library, self.leader, schedule.graph.buffers
            arrays = [library.empty(self.engine, buffers[number].desc, leader) for number in key]
            for storage, array in zip(alive, arrays, strict=True):
                storage.array, storage.data = array, inspect(array)
                self.storages.append(weakref.ref(storage))
            homes, numbers = {"dst": leader}, self.numbers
            for storage in alive + self.entered:
                homes[str(storage.number)], storage.number = storage.data, -1  # type: ignore[assignment]
            self._written = []
            self._start()
            if OBSERVERS.get():
                with setting(RECORDER, None):
                    schedule.run_in_steps({int(name): x for name, x in homes.items() if name != "dst"}, numbers, leader)
            elif schedule.launches:
                program(homes, numbers, ())

    def close(self) -> None:
        try:
            self.compute()
        finally:
            self.thread, self._arguments = 0, {}


def _stack() -> tuple[tuple[int, int], ...]:
    frame: Any = sys._getframe(2)
    found = []
    while frame:
        found.append((id(frame.f_code), frame.f_lasti))
        frame = frame.f_back
    return tuple(found)


def _users_line() -> str:
    frame: Any = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in namespaces.LIBRARIES:
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
