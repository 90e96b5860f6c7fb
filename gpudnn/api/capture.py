"""`capture`: record a function once, and replay it with no Python between the kernels."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from itertools import combinations, zip_longest
from typing import Any, cast

from gpudnn.api.functions import Array, reorder
from gpudnn.graph.capturing import UNSEEN_USE, Capturing
from gpudnn.graph.fusion import optimize
from gpudnn.graph.namespaces import call, package_of
from gpudnn.graph.replay import Replay
from gpudnn.graph.schedule import Schedule
from gpudnn.graph.states import State
from gpudnn.graph.trace import overlaps
from gpudnn.planning.primitive import Primitive
from gpudnn.runtime.arrays import inspect
from gpudnn.runtime.engine import Data, Engine, Event
from gpudnn.runtime.observers import IS_COMPARING, RECORDER, setting
from gpudnn.runtime.timeline import PYTHON, spending
from gpudnn.runtime.untraced import untraced


class _Run:
    """One trace of the function."""

    def __init__(self, function: Callable[..., Any], inputs: Sequence[Data], root: State, *checks: Any) -> None:
        self.trace = trace = Capturing(inputs[0], root, *checks)
        trace.package = package_of(function)
        try:
            arguments = [trace.wrap(None, data) for data in inputs]
            for argument in arguments:
                trace.enter(argument._storage)
            with setting(RECORDER, trace):
                returned = call(function, arguments, {})
                self.is_single = not isinstance(returned, tuple | list)
                self.results = [self._own(result) for result in ([returned] if self.is_single else returned)]
        finally:
            trace.restore()

    def _own(self, result: Any) -> Any:
        if result is None:
            raise TypeError("a captured function must return an array or a tuple of arrays, not None")
        return result if self.trace.is_whole(result) else reorder(result)


def _traced(function: Callable[..., Any], inputs: Sequence[Data]) -> _Run:
    """A function that writes to arrays other than its arguments runs twice more, to see what else it does to them."""
    first = _Run(function, inputs, State())
    if not first.trace.written:
        return first
    root = State()
    second, third = (_Run(function, inputs, root, seed, first.trace.written) for seed in (1, 2))
    if not second.trace.equals(third.trace):
        raise TypeError(UNSEEN_USE)
    return third


class Captured:
    """Call it as you would the function. `inputs`, `replay` and `outputs` do that without copies, for one thread.

    `calls` holds the primitive of each step of a replay, and `nbytes` is the memory that their results share.
    """

    @untraced
    @spending(PYTHON)
    def __init__(self, function: Callable[..., Any], arrays: tuple[Array, ...], engine: Engine | None = None) -> None:
        if not arrays or RECORDER.get() is not None:
            raise ValueError("capture needs an example of at least one argument, and cannot be nested")
        if IS_COMPARING.get():
            raise ValueError(
                "inside dnn.capture there are no values to compare; give dnn.compare the captured function"
            )
        self.inputs = tuple(map(_lasting_copy, arrays))
        leader, *_ = inputs = [inspect(array) for array in self.inputs]
        self.engine, self._lock, run = engine or leader.engine, threading.Lock(), _traced(function, inputs)
        self._last_copy: Event | None = None

        graph, homes = run.trace.finish(run.results)
        self._state = [x for n, x in homes.items() if n >= len(inputs) and graph.buffers[n].role == "input"]
        is_aliased = any(overlaps(*pair) for pair in combinations(self._state, 2))
        if not is_aliased:
            optimize(graph, self.engine.device)
        addresses = {n: x.address for n, x in homes.items() if graph.buffers[n].role == "input" and is_aliased}
        schedule, numbers = Schedule(graph, self.engine, addresses), [x._storage.number for x in run.results]
        outputs = {n: leader.library.empty(self.engine, graph.buffers[n].desc) for n in numbers}
        self._replay = Replay(schedule, homes | {n: inspect(x) for n, x in outputs.items()}, run.trace.numbers, leader)
        self._is_single, self.nbytes = run.is_single, self._replay.nbytes
        self._is_written = [any(n in linked.writes for linked in schedule.launches) for n in range(len(inputs))]
        self.outputs = outputs[numbers[0]] if run.is_single else tuple(map(outputs.__getitem__, numbers))
        self.calls: list[Primitive] = [step.primitive for step in schedule.steps]

    def explain(self) -> str:
        """A line for each step of a replay, with its implementation, its tensors, and what was fused into it."""
        heading = f"{len(self.calls)} calls on {self.engine.name}; shared memory: {self.nbytes} bytes"
        return "\n".join([heading, *self._replay.schedule.explain()])

    @untraced
    def replay(self) -> Event:
        """Run again on what `inputs` hold now, and overwrite `outputs`."""
        if (recorder := RECORDER.get()) is not None:
            return cast(Event, _outside(recorder, self.replay))
        return self._replay.in_steps() if IS_COMPARING.get() else self._replay()

    @untraced
    def __call__(self, *arrays: Array) -> Any:
        if (recorder := RECORDER.get()) is not None:
            return _outside(recorder, self, *arrays)
        if len(arrays) != len(self.inputs):
            raise TypeError(f"the function was captured with {len(self.inputs)} arguments, got {len(arrays)}")
        given, owns = ([*map(inspect, each)] for each in (arrays, self.inputs))
        for position in range(len(given)):
            self._check(position, given, owns[position])
        # An argument may be one of `inputs`, which the copies overwrite.
        is_moved = [any(overlaps(x, own) for own in owns if own is not its) for x, its in zip(given, owns, strict=True)]
        return self.call_unchecked(arrays, is_moved)

    def call_unchecked(self, arrays: Sequence[Array], is_moved: Sequence[bool] = ()) -> Any:
        """A call whose shapes are known to be right. It converts types, and copies twice what `is_moved` marks."""
        leader = self._replay.homes[0]
        with self._lock:
            if self._last_copy is not None:  # which may be on another stream
                self.engine.follow(self._last_copy, leader)
            sources = [reorder(x) if moved else x for x, moved in zip_longest(arrays, is_moved)]
            for source, own in zip(sources, self.inputs, strict=True):
                reorder(source, out=own)
            self._replay.in_steps() if IS_COMPARING.get() else self._replay.checked()
            results = reorder(self.outputs) if self._is_single else tuple(map(reorder, self.outputs))
            written = [n for n, is_written in enumerate(self._is_written) if is_written]
            for n, source in [(n, reorder(self.inputs[n]) if any(is_moved) else self.inputs[n]) for n in written]:
                reorder(source, out=arrays[n])
            self._last_copy = self.engine.mark(leader)
            return results

    def _check(self, position: int, given: Sequence[Data], own: Data) -> None:
        data, wanted = given[position], own.desc
        if (data.desc.shape, data.desc.dtype) != (wanted.shape, wanted.dtype):
            error, got = (
                ValueError if data.desc.dtype is wanted.dtype else TypeError,
                f"{data.desc.dtype} {data.desc.shape}",
            )
            raise error(f"argument {position} was captured as {wanted.dtype} {wanted.shape}, got {got}")
        if self._is_written[position] and not data.is_writable:
            raise ValueError(f"the function writes to argument {position}, which is read-only")
        written = [x for n, x in enumerate(given) if n != position and self._is_written[n]]
        if any(overlaps(data, other) for other in (*written, *self._state)):
            raise ValueError(f"argument {position} overlaps an array that the function writes to; pass a copy")


def _outside(recorder: Any, function: Callable[..., Any], *arrays: Array) -> Any:
    if recorder.is_frozen:
        raise ValueError("a captured function cannot be replayed inside another capture; call the function itself")
    recorder.compute("a captured function")  # which may read or write an argument that it closes over
    return recorder.eagerly("a captured function", function, *arrays)


def _lasting_copy(array: Array) -> Array:
    """Unlike a function's result, it can be written after torch's inference mode has ended."""
    data = inspect(array)
    return reorder(array, out=data.library.empty(data.engine, data.desc.dense()))


def capture(function: Callable[..., Any], *arrays: Array) -> Captured:
    """Record `function(*arrays)` for replay on arrays of the same shapes and types.

    The function sees placeholders, which take gpudnn's functions and whatever `fuse` records, and refuse all else.
    Arrays that it closes over are copied as constants, so capture again after changing them.
    """
    return Captured(function, arrays)
