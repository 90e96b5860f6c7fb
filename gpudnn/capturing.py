"""`capture`: record a sequence of calls once, and replay it with no Python between the kernels."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from gpudnn.engines.arrays import inspect
from gpudnn.engines.base import Event
from gpudnn.functions import Array, reorder
from gpudnn.primitives.recording import Placeholder, Recording
from gpudnn.primitives.runner import RECORDER


class Captured:
    """Call it as you would the function. `inputs`, `replay` and `outputs` do the same without copies, for one thread."""

    def __init__(self, function: Callable[..., Any], arrays: tuple[Array, ...]) -> None:
        if not arrays or RECORDER.get() is not None:
            raise ValueError("capture needs an example of at least one argument, and cannot be nested")
        self.inputs = tuple(reorder(array) for array in arrays)
        recording = Recording([inspect(array) for array in self.inputs])
        token = RECORDER.set(recording)
        try:
            returned = function(*recording.arguments)
            self._is_single = not isinstance(returned, tuple | list)
            results = [_own(result, recording) for result in ([returned] if self._is_single else returned)]
        finally:
            RECORDER.reset(token)
        self.engine, self._lock = recording.engine, threading.Lock()
        self._last_copy: Event | None = None
        self._replay, outputs, self.nbytes = recording.finish(results)
        self.outputs = outputs[0] if self._is_single else tuple(outputs)

    def replay(self) -> Event:
        """Run again on what `inputs` hold now, and overwrite `outputs`."""
        return self._replay()

    def __call__(self, *arrays: Array) -> Any:
        if len(arrays) != len(self.inputs):
            raise TypeError(f"the function was captured with {len(self.inputs)} arguments, got {len(arrays)}")
        for position, (array, own) in enumerate(zip(arrays, self.inputs, strict=True)):
            given, wanted = inspect(array).desc, inspect(own).desc
            if (given.shape, given.dtype) != (wanted.shape, wanted.dtype):
                error = ValueError if given.dtype is wanted.dtype else TypeError
                raise error(
                    f"argument {position} was captured as {wanted.dtype} {wanted.shape}, got {given.dtype} {given.shape}"
                )
        with self._lock:
            if self._last_copy is not None:  # which may be on another stream
                self.engine.follow(self._last_copy, inspect(self.inputs[0]))
            for array, own in zip(arrays, self.inputs, strict=True):
                reorder(array, out=own)
            self.replay()
            results = reorder(self.outputs) if self._is_single else tuple(map(reorder, self.outputs))
            self._last_copy = self.engine.mark(inspect(self.inputs[0]))
            return results


def _own(result: Any, recording: Recording) -> Placeholder:
    """The result, or a copy if it is an argument, a constant or only a view."""
    if result is None:
        raise TypeError("a captured function must return an array or a tuple of arrays, not None")
    return result if recording.is_whole(result) else reorder(result)  # type: ignore[no-any-return]


def capture(function: Callable[..., Any], *arrays: Array) -> Captured:
    """Record `function(*arrays)` for replay on arrays of the same shapes and types.

    The function sees placeholders, which only gpudnn takes, so nothing that it does can be left out of the replay.
    Arrays that it closes over are constants: weights are packed now, so capture again after changing them.
    """
    return Captured(function, arrays)
