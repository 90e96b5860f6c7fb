"""`capture`: record a sequence of calls once, and replay it with no Python between the kernels."""

from __future__ import annotations

import threading
from collections.abc import Callable
from itertools import compress
from typing import Any

from gpudnn.api.functions import Array, reorder
from gpudnn.graph.recording import Recording
from gpudnn.planning.primitive import Primitive
from gpudnn.runtime.arrays import inspect
from gpudnn.runtime.engine import Event
from gpudnn.runtime.observers import IS_COMPARING, RECORDER, Call, observing, setting
from gpudnn.runtime.untraced import untraced


class Captured:
    """Call it as you would the function. `inputs`, `replay` and `outputs` do that without copies, for one thread.

    `calls` holds the primitive of each recorded call, and `nbytes` is the memory that their results share.
    """

    @untraced
    def __init__(self, function: Callable[..., Any], arrays: tuple[Array, ...]) -> None:
        if not arrays or RECORDER.get() is not None:
            raise ValueError("capture needs an example of at least one argument, and cannot be nested")
        _refuse_comparison()
        self.calls: list[Primitive] = []
        self.inputs = tuple(map(_lasting_copy, arrays))
        recording = Recording([inspect(array) for array in self.inputs])
        with setting(RECORDER, recording):
            with observing(self._note):
                returned = function(*recording.arguments)
            self._is_single = not isinstance(returned, tuple | list)
            results = [_own(result, recording) for result in ([returned] if self._is_single else returned)]
        self._is_written = [recording.writes(argument) for argument in recording.arguments]
        self.engine, self._lock = recording.engine, threading.Lock()
        self._last_copy: Event | None = None
        self._replay, outputs, self.nbytes = recording.finish(results)
        self._written = recording.written
        self.outputs = outputs[0] if self._is_single else tuple(outputs)

    def _note(self, call: Call) -> Event:
        self.calls.append(call.primitive)
        return call.run()

    def explain(self) -> str:
        """A line for each recorded call, with its implementation and its tensors."""
        lines = [f"{len(self.calls)} calls on {self.engine.name}; shared memory: {self.nbytes} bytes"]
        lines += [f"  {number}: {primitive.impl}: {primitive}" for number, primitive in enumerate(self.calls)]
        return "\n".join(lines)

    @untraced
    def replay(self) -> Event:
        """Run again on what `inputs` hold now, and overwrite `outputs`."""
        if RECORDER.get() is not None:
            raise ValueError("a captured function cannot be replayed inside another capture; call the function itself")
        _refuse_comparison()
        for data in self._written:
            data.library.mark_written(data)
        return self._replay()

    @untraced
    def __call__(self, *arrays: Array) -> Any:
        if len(arrays) != len(self.inputs):
            raise TypeError(f"the function was captured with {len(self.inputs)} arguments, got {len(arrays)}")
        for position, (array, own) in enumerate(zip(arrays, self.inputs, strict=True)):
            given, wanted = inspect(array).desc, inspect(own).desc
            if (given.shape, given.dtype) != (wanted.shape, wanted.dtype):
                error = ValueError if given.dtype is wanted.dtype else TypeError
                expected = f"{wanted.dtype} {wanted.shape}"
                raise error(f"argument {position} was captured as {expected}, got {given.dtype} {given.shape}")
        with self._lock:
            if self._last_copy is not None:  # which may be on another stream
                self.engine.follow(self._last_copy, inspect(self.inputs[0]))
            for array, own in zip(arrays, self.inputs, strict=True):
                reorder(array, out=own)
            self.replay()
            for array, own in compress(zip(arrays, self.inputs, strict=True), self._is_written):
                reorder(own, out=array)
            results = reorder(self.outputs) if self._is_single else tuple(map(reorder, self.outputs))
            self._last_copy = self.engine.mark(inspect(self.inputs[0]))
            return results


def _lasting_copy(array: Array) -> Array:
    """Unlike a function's result, it can be written after torch's inference mode has ended."""
    data = inspect(array)
    return reorder(array, out=data.library.empty(data.engine, data.desc.dense()))


def _refuse_comparison() -> None:
    if IS_COMPARING.get():
        raise ValueError("dnn.compare cannot see the calls inside a captured function; give it the function itself")


def _own(result: Any, recording: Recording) -> Any:
    """The result, or a copy if it is an argument, a constant or only a view."""
    if result is None:
        raise TypeError("a captured function must return an array or a tuple of arrays, not None")
    return result if recording.is_whole(result) else reorder(result)


def capture(function: Callable[..., Any], *arrays: Array) -> Captured:
    """Record `function(*arrays)` for replay on arrays of the same shapes and types.

    The function sees placeholders, which only gpudnn takes, so nothing that it does can be left out of the replay.
    Arrays that it closes over are constants: weights are packed now, so capture again after changing them.
    """
    return Captured(function, arrays)
