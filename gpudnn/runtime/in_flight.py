"""Keeps memory alive until the kernels that use it are done.

A SYCL host task could do that, but it has to take the GIL, which doubles the cost of a small call.
"""

from __future__ import annotations

import atexit
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from gpudnn.runtime.interrupts import Duration

_REST = 0.02  # seconds between two looks, once the calls that usually tidy up have stopped


class InFlight:
    """For one queue or stream, whose events complete in order."""

    def __init__(self, is_done: Callable[[Any], bool]) -> None:
        self._is_done, self._tidying = is_done, threading.Lock()
        self._held: deque[tuple[Any, Any, Any]] = deque()

    def hold(self, event: Any, memory: Any, duration: Duration | None = None) -> None:
        self.release_finished()
        self._held.append((event, memory, duration))
        if self not in _busy:
            _watch(self)

    def release_finished(self) -> bool:
        """Returns whether anything is still held."""
        if self._held and self._tidying.acquire(blocking=False):
            try:
                while self._held and self._is_done(self._held[0][0]):
                    self._held.popleft()
            finally:
                self._tidying.release()
        return bool(self._held)

    def durations(self) -> list[Duration]:
        """Those of the programs that have yet to finish."""
        return [duration for _, _, duration in self._held.copy()] if self.release_finished() else []

    def drain(self) -> None:
        for event, _, _ in self._held.copy():
            event.wait()
        self.release_finished()


_busy: set[InFlight] = set()
_lock = threading.Lock()
_is_closing = False


def _watch(flight: InFlight) -> None:
    with _lock:
        if not _busy and not _is_closing:
            with suppress(RuntimeError):  # no thread can start while Python exits, and `_drain` follows then
                threading.Thread(target=_tidy, name="gpudnn-tidy", daemon=True).start()
        _busy.add(flight)


def _tidy() -> None:
    while True:
        time.sleep(_REST)
        with _lock:
            for flight in list(_busy) if not _is_closing else ():
                _busy.discard(flight)  # first, so that a `hold` from now on comes back to `_watch`
                if flight.release_finished():
                    _busy.add(flight)
            if _is_closing or not _busy:
                return


@atexit.register
def _drain() -> None:
    global _is_closing
    with _lock:
        _is_closing = True
    for flight in list(_busy):
        flight.drain()


def _abandon() -> None:
    """A forked child must neither wait for its parent's events nor free them."""
    global _busy, _lock
    _abandoned.append(_busy)
    _busy, _lock = set(), threading.Lock()


_abandoned: list[set[InFlight]] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon)
