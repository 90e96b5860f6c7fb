"""A bounded pool of memory. The first touch of fresh pages costs several times a whole kernel."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from ctypes import c_int32
from dataclasses import dataclass, field
from typing import Any

MOST_IDLE_BYTES = 1 << 30
_MOST_IDLE_ALLOCATIONS = 64


@dataclass(eq=False, slots=True)
class Allocation:
    size: int
    address: int
    memory: Any
    holders: c_int32 = field(default_factory=lambda: c_int32(1))  # it is free when only the pool holds it


class Pool:
    """Takes no lock, since a lease may end inside the garbage collector: each step is atomic on a deque.

    It is on the path of every large result, where `contextlib.suppress` would cost as much as all the rest.
    """

    def __init__(self, allocate: Callable[[int], Allocation], most_idle_bytes: int = MOST_IDLE_BYTES) -> None:
        self._allocate, self.most_idle_bytes = allocate, most_idle_bytes
        self._idle: deque[Allocation] = deque(maxlen=_MOST_IDLE_ALLOCATIONS)  # the most recently used first
        self._counted_bytes = 0  # at least `idle_bytes`: it still counts those that a full deque has dropped
        self.lent: dict[int, tuple[Allocation, Any]] = {}  # by address

    def take(self, size: int) -> Allocation:
        """The most recently used among those that waste at most half of themselves, or else a new one."""
        most = 2 * size if size > 4096 else 8192
        try:
            allocation = self._idle.popleft()
            while not size <= allocation.size <= most or allocation.holders.value > 1:  # checked once it is ours
                self._idle.appendleft(allocation)
                fitting = (x for x in self._idle.copy() if size <= x.size <= most and x.holders.value == 1)
                self._idle.remove(allocation := next(fitting))
        except (StopIteration, ValueError, IndexError, RuntimeError):  # none fits, or another thread was quicker
            pass
        else:
            self._counted_bytes -= allocation.size
            return allocation
        try:
            return self._allocate(size)
        except MemoryError:
            self._idle.clear()
            return self._allocate(size)

    def give(self, allocation: Allocation) -> None:
        if allocation.size > self.most_idle_bytes:  # it would push out all the others before it went itself
            return
        self._idle.appendleft(allocation)
        self._counted_bytes += allocation.size
        if self._counted_bytes > self.most_idle_bytes:
            with suppress(IndexError):
                while self.idle_bytes() > self.most_idle_bytes:
                    self._idle.pop()
            self._counted_bytes = self.idle_bytes()

    def lend(self, allocation: Allocation, array: Any) -> None:
        """It comes back when this array is gone. Whatever else uses it must count among its holders."""
        address = allocation.address
        self.lent[address] = allocation, weakref.ref(array, lambda _: self.give(self.lent.pop(address)[0]))

    def idle_bytes(self) -> int:
        return sum([allocation.size for allocation in self._idle.copy()])


class Lease:
    """The base of an array in pooled memory. The allocation goes back when the last view of it is gone."""

    pool: Pool
    allocation: Allocation

    def __del__(self) -> None:
        try:  # noqa: SIM105
            self.pool.give(self.allocation)
        except Exception:  # the allocation failed, or the interpreter is shutting down
            pass
