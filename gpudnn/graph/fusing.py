"""`Fusing`: the trace of one call of a fused function. It computes what is pending whenever values are needed."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from threading import get_ident
from types import ModuleType
from typing import Any

import numpy as np

from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.numbers import Number
from gpudnn.graph.calls import record_primitive
from gpudnn.graph.containers import PLAIN, Copy, is_record, map_tree, replace_within
from gpudnn.graph.eager import EagerCall
from gpudnn.graph.forms import NotLazy
from gpudnn.graph.fusion import optimize
from gpudnn.graph.lazy import lazy_class
from gpudnn.graph.library.dispatch import ARRAY_LIBRARIES
from gpudnn.graph.namespaces import is_opaque
from gpudnn.graph.parts import PART, Cutter
from gpudnn.graph.schedule import Schedule
from gpudnn.graph.states import State
from gpudnn.graph.trace import Describe, Storage, Trace, Traced, is_describable, overlaps
from gpudnn.planning.primitive import Primitive
from gpudnn.runtime.arrays import Library, Tensor, inspect, lowest_address
from gpudnn.runtime.engine import Data, Engine, Event
from gpudnn.runtime.observers import OBSERVERS, RECORDER, setting
from gpudnn.runtime.runner import snapshot
from gpudnn.runtime.timeline import PYTHON, spending

_MOST_STATES = 1 << 16  # that one function remembers
_MOST_COPIED_BYTES = 256 << 20
_COPIED_BY_NUMPY = 1 << 16  # bytes, below which that is quicker than a launch
_LIBRARIES = ARRAY_LIBRARIES | {"gpudnn", "contextlib"}


class Tree:
    """The states of one function on one engine."""

    def __init__(self) -> None:
        self.root, self.size = State(), 0


class Fusing(Trace):
    is_frozen = False
    log: list[str] | None = None

    def __init__(self, example: Any, leader: Data, tree: Tree) -> None:
        if tree.size > _MOST_STATES:
            tree.root, tree.size = State(), 0
        super().__init__(example, leader, tree.root, lazy_class(leader.library))
        self._tree = tree
        self._arguments: dict[int, Traced] = {}
        self._variables: weakref.WeakValueDictionary[int, Traced] | None = None  # arrays that are not arguments
        self._searched: set[int] = set()
        self.copies: dict[int, Copy] = {}  # of the lists and dicts among the arguments
        self.storages: list[weakref.ref[Storage]] = []  # that have values

    def _start(self) -> None:
        super()._start()
        self._written: list[Storage] = []  # those with values, to which a write is pending
        self._cutter: Cutter | None = None
        self._copied_bytes = 0

    # Arrays on their way in.

    def takes(self, x: Any) -> bool:
        kind = type(x)
        return (kind is self.library.array_class and is_describable(x)) or kind is Tensor

    def is_here(self, data: Data) -> bool:
        """The kind of USM that holds a result follows from those of its operands, so a trace keeps to one."""
        return type(data.owner) is type(self.leader.owner) and (data.engine is self.engine or super().is_here(data))

    def take_over(self, array: Any, data: Data) -> Traced:
        lazy = self.wrap(array, data)
        self.storages.append(weakref.ref(lazy._storage))
        return lazy

    def argument(self, x: Any) -> Any:
        """With lazy arrays in place of those that live where the trace runs."""
        kind = type(x)
        if kind is self.library.array_class:
            return self._array_argument(x)
        if kind in PLAIN or kind is ModuleType:
            return x
        found = map_tree(x, self._leaf_argument, self.copies)
        self._searched.update(id(x.copy) for x in self.copies.values() if x.holds_only(self.lazy_class))
        return found

    def _leaf_argument(self, x: Any) -> Any:
        for field in vars(x).values() if is_record(x) else ():
            self._array_argument(field)  # which the function then finds through `notice`
        return self._array_argument(x._trace.real(x, "another fused function") if isinstance(x, Traced) else x)

    def _array_argument(self, x: Any) -> Any:
        lazy = self._arguments.get(id(x))
        if lazy is None and (x is self.example or self.takes(x)):
            data = self.leader if x is self.example else inspect(x)
            if data is self.leader or (data.library is self.library and self.is_here(data)):
                lazy = self._arguments[id(x)] = self.take_over(x, data)
        return x if lazy is None else lazy

    def notice(self, x: Any, /, is_searched: bool = True) -> Any:
        """It may be an argument. Other arrays are lazy too, but exposed, unless they are NumPy's.

        dpnp's own operations are slow, and CuPy's `dot` takes no lazy operand.
        """
        if isinstance(x, Traced) and not x._trace.thread:
            x = x._trace.real(x, "")
        if id(x) in self._arguments:
            return self._arguments[id(x)]
        if id(x) in self.copies:
            return self.copies[id(x)].copy
        if is_searched:
            self.watch(x)
        if not (self.thread and self.library.array_class is not np.ndarray and self.takes(x)):
            return x
        if self._variables is None:
            self._variables = weakref.WeakValueDictionary()
        lazy = self._variables.get(id(x))
        if lazy is None and (data := inspect(x)).library is self.library and self.is_here(data):
            lazy = self._variables[id(x)] = self.take_over(x, data)
            lazy._storage.is_exposed = True
        return x if lazy is None else lazy

    def watch(self, value: Any) -> None:
        """Expose the arguments whose memory can be reached from it."""

        def check(x: Any) -> Any:
            if is_opaque(x):
                for lazy in self._overlapping(inspect(x)) if self.takes(x) else ():
                    self.exposed(lazy, "a variable that overlaps an argument")
                return x

        if self._arguments:
            replace_within(value, check, self._searched)

    def _overlapping(self, data: Data) -> list[Traced]:
        return [x for x in self._arguments.values() if overlaps(x._storage.data, data)]

    def foreign(self, data: Data) -> Traced:
        """Nothing tells the trace when such an array changes, so it takes a copy."""
        self._copied_bytes += data.desc.nbytes
        if self._copied_bytes > _MOST_COPIED_BYTES or any(overlaps(x.data, data) for x in self._written):
            self.compute("a read of an array that is not an argument")
        if type(data.owner) is np.ndarray and data.desc.nbytes < _COPIED_BY_NUMPY and data.desc.is_c_contiguous:
            copy = data.owner.copy()
            return self.wrap(copy, data._replace(address=inspect(copy).address, owner=copy))
        return self.wrap(None, snapshot(self.engine, data, self.library, self.leader))

    # Arrays on their way out.

    def real(self, lazy: Traced, reason: str) -> Any:
        if not lazy._storage.is_exposed and (self.thread or self.state is not self.root):
            self.compute(reason)
        return _values(lazy)

    def settled(self, lazy: Traced) -> Any:
        storage = lazy._storage
        return None if storage.array is None or storage in self._written else _values(lazy)

    def exposed(self, lazy: Traced, reason: str) -> Any:
        array = self.real(lazy, reason)
        for x in () if lazy._form.is_scalar else (lazy, *self._overlapping(lazy._storage.data)):
            x._storage.is_exposed = True
        return array

    def eagerly(self, reason: str, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        return EagerCall(self, reason)(function, arguments, keywords)

    # Writes.

    def _check_sole_name(self, storage: Storage) -> None:
        is_checked = storage.data is None or storage in self._written
        if storage.is_exposed or not (is_checked or len(self._overlapping(storage.data)) < 2):
            raise NotLazy("it writes to memory that is known by another name too")

    def write(self, head: Any, operands: Sequence[Any], out: Any, describe: Describe) -> None:
        self.check_writable(out)
        if out._storage.is_exposed:
            array = _values(out)
            self.step(head, (*operands, self.wrap(array, inspect(array))), describe)
            self.compute("a write to an array that other code may read")
        else:
            self._check_sole_name(out._storage)
            self.step(head, (*operands, out), describe)
            self.wrote(out._storage)

    def wrote(self, storage: Storage) -> None:
        super().wrote(storage)
        if storage.data and storage.number >= 0 and storage not in self._written:
            self._written.append(storage)

    # As the library of its lazy arrays, and the recorder of gpudnn's calls.

    def inspect(self, lazy: Any) -> Data:
        if RECORDER.get() is self:
            return super().inspect(lazy)
        array = self.real(lazy, "a call of gpudnn's")
        return inspect(np.asarray(array) if isinstance(array, np.generic) else array)

    def copy(self, data: Data, to: int, source: int, size: int) -> None:
        with setting(RECORDER, None):
            real = inspect(data.owner)
        real.library.copy(real, to, lowest_address(real), size)

    def as_bytes(self, array: Any) -> Any:
        return self.library.as_bytes(self.exposed(array, "a Tensor around it"))

    def empty(self, engine: Engine, desc: Desc, like: Data | None = None) -> Any:
        assert like is not None
        if like.library is self:
            like = self.leader
        if like.library is self.library and self.is_here(like) and self.thread == get_ident():
            return super().empty(engine, desc, like)
        return like.library.empty(engine, desc, like)

    def record(
        self, primitive: Primitive, arrays: Mapping[str, Data], numbers: Mapping[str, Number], depends: Sequence[Any]
    ) -> Event | None:
        outputs = [arrays[name].owner for name in primitive.op.outputs]
        numbers = {name: self.real(x, "a number") if isinstance(x, Traced) else x for name, x in numbers.items()}
        try:
            if primitive.is_given:
                raise NotLazy("a primitive returns its event at once")
            if primitive.checks:
                raise NotLazy("an index out of range must raise its error here")
            if all(x.library is not self or name in primitive.op.outputs for name, x in arrays.items()):
                raise NotLazy("it has no lazy input")
            for output in outputs:
                self.check_writable(output)
                self._check_sole_name(output._storage)
            lazy = {name: self.own(x.owner) if x.library is self else self.foreign(x) for name, x in arrays.items()}
            record_primitive(self, primitive, lazy, numbers)
            return None
        except NotLazy as refusal:
            self.compute(f"{primitive.op.name}: {refusal}")
        finally:
            for output in (x for x in outputs if isinstance(x, Traced)):
                self.wrote(output._storage)
        with setting(RECORDER, None):
            real = {name: inspect(x.owner) if x.library is self else x for name, x in arrays.items()}
            return primitive.execute(real, numbers, depends)

    # Computing.

    def _grown(self, state: State) -> None:
        self._tree.size += 1
        if state.depth >= PART:
            self._cutter = self._cutter or Cutter()
            state.ends_part = self._cutter.cuts(state.depth, sum(storage() is not None for storage in self.pending))

    def _end_part(self) -> None:
        self.compute("the trace has grown long")

    def compute(self, reason: str = "") -> None:
        """Run what is pending, into the arrays that anything still refers to."""
        with self.lock:
            state = self.state
            if state is self.root:
                return
            alive = [storage for reference in self.pending if (storage := reference()) is not None]
            results = tuple([storage.number for storage in alive])
            schedule = state.schedules.get(results) or self._schedule(results)
            if self.log is not None:
                self.log += schedule.explain()
                self.log += [f"computed early, at {_users_line()}: {reason}"] if reason and schedule.steps else []

            arrays = [self._allocate(schedule.graph.buffers[number].desc) for number in results]
            for storage, array in zip(alive, arrays, strict=True):
                storage.array, storage.data = array
                self.storages.append(weakref.ref(storage))
            homes, numbers = {}, self.numbers
            for storage in alive + self.entered:
                homes[storage.number], storage.number = storage, -1
            self._start()
            self._launch(schedule, homes, numbers)

    def _allocate(self, desc: Desc) -> tuple[Any, Data]:
        library: Library = self.library
        return library.fresh(self.engine, desc, self.leader)

    def _launch(self, schedule: Schedule, homes: Mapping[int, Storage], numbers: Mapping[str, Number]) -> None:
        program = schedule.program
        if OBSERVERS.get():
            schedule.compile()
            with setting(RECORDER, None):
                schedule.run_in_steps({n: x.data for n, x in homes.items()}, numbers, self.leader)
        elif schedule.launches:
            used = [homes[int(name)].data for name in program.tensors]
            program.launch([x.address for x in used], [x.owner for x in used], numbers, self.library, ())

    @spending(PYTHON)
    def _schedule(self, results: tuple[int, ...]) -> Schedule:
        optimize(graph := self.state.graph(results), self.engine.device)
        return self.state.schedules.setdefault(results, Schedule(graph, self.engine))

    def stop(self, reason: str = "") -> None:
        """Compute what is pending, and record no more."""
        try:
            self.compute(reason)
        finally:
            self.thread, self._arguments = 0, {}
            self.stand_ins.clear()


def _values(lazy: Traced) -> Any:
    """The library's own array or view, once its storage has values. Each view is made once."""
    views, x = [], lazy
    while x._origin and x._origin[0] is not None:
        views.append(x)
        x = x._origin[0]
    array = x._origin[1] if x._origin else x._storage.array[()] if x._form.is_scalar else x._storage.array
    for view in reversed(views):
        array = view._origin[1](array)
        view._origin = None, array
    return array


def _users_line() -> str:
    frame: Any = sys._getframe()
    while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] in _LIBRARIES:
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
