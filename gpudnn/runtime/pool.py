"""A bounded pool of memory. The first touch of fresh pages costs several times a whole kernel."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

MOST_IDLE_BYTES = 1 << 30
_MOST_IDLE_ALLOCATIONS = 64


class Allocation(NamedTuple):
    size: int
    address: int
    memory: Any


class Pool:
    """Takes no lock, since a lease may end inside the garbage collector: each step is atomic on a deque."""

    def __init__(self, allocate: Callable[[int], Allocation], most_idle_bytes: int = MOST_IDLE_BYTES) -> None:
        self._allocate, self.most_idle_bytes = allocate, most_idle_bytes
        self._idle: deque[_Idle] = deque(maxlen=_MOST_IDLE_ALLOCATIONS)

    def take(self, size: int) -> Allocation:
        """The most recently used among those that waste at most half of themselves, or else a new one."""
        for idle in reversed(self._idle.copy()):
            if size <= idle.allocation.size <= 2 * max(size, 4096):
                with suppress(ValueError, IndexError, RuntimeError):  # another thread was quicker
                    self._idle.remove(idle)
                    return idle.allocation
        try:
            return self._allocate(size)
        except MemoryError:
            self._idle.clear()
            return self._allocate(size)

    def give(self, allocation: Allocation) -> None:
        if allocation.size > self.most_idle_bytes:  # it would push out all the others before it went itself
            return
        self._idle.append(_Idle(allocation))
        with suppress(IndexError):
            while self.idle_bytes() > self.most_idle_bytes:
                self._idle.popleft()

    def idle_bytes(self) -> int:
        return sum([idle.allocation.size for idle in self._idle.copy()])


class _Idle:
    """Compares by identity."""

    __slots__ = ("allocation",)

    def __init__(self, allocation: Allocation) -> None:
        self.allocation = allocation


class Lease:
    """The base of an array in pooled memory. The allocation goes back when the last view of it is gone."""

    def __init__(self, pool: Pool, size: int) -> None:
        self.pool, self.allocation = pool, pool.take(size)

    def __del__(self) -> None:
        with suppress(Exception):  # the allocation failed, or the interpreter is shutting down
            self.pool.give(self.allocation)
