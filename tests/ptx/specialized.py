"""Work-groups whose warps have different jobs, and meet at mbarriers. A wait that can never end fails the test."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from ptx import matrices, tensor_maps
from ptx.arithmetic import typed
from ptx.machine import WorkGroup

_TOGETHER = dict.fromkeys(("shfl", "vote", "elect", "ldmatrix", "stmatrix"), 32) | {"wgmma": 128, "setmaxnreg": 128}


@dataclass
class Barrier:
    count: int
    arrived: int = 0
    awaited_bytes: int = 0
    phase: int = 0


class SpecializedWorkGroup(WorkGroup):
    """Each warp group runs ahead until it has to wait. A TMA load lands only when nothing else can happen."""

    def __init__(self, *launch, maps):
        super().__init__(*launch)
        self.maps, self.barriers, self.passed, self.loads = maps, {}, set(), []
        self.stored = set()  # addresses
        self.stores, self.is_waiting = defaultdict(lambda: [[]]), np.zeros(len(self.counters), bool)

    def run(self):
        lanes = np.arange(len(self.counters))
        teams = [(lanes // 128 == team, [[]]) for team in range(len(lanes) // 128)]
        with np.errstate(all="ignore"):
            while (self.counters < len(self.code.instructions)).any():
                is_stuck = True
                for team, self.multiplies in teams:
                    while (at := self._next(team)) is not None:
                        self.execute(at)
                        is_stuck = False
                if is_stuck:
                    assert self.loads, "deadlock"
                    self._land(*self.loads.pop(0))
        assert not self.loads and not any(map(any, self.stores.values())), "the work-group ended before its copies"

    def _next(self, team):
        """The earliest instruction that all the lanes which it needs have reached. It makes them the active ones."""
        ready = team & ~self.is_waiting
        for at in sorted(set(self.counters[ready].tolist()) - {len(self.code.instructions)}):
            words, self.active = self.code.instructions[at][1], ready & (self.counters == at)
            is_named = words[0] == "bar" and len(self.code.instructions[at][2]) == 2
            if words[:2] == ["bar", "sync"] and not is_named:
                self.active = self.counters == at
            elif words[0] == "cp":
                self.active &= self.active.cumsum() == 1
            meeting = 32 if "warp" in words else 128 if is_named else len(team)
            size = meeting if words[0] == "bar" else _TOGETHER.get(words[0], 1)
            if size > 1:
                self.active = self.active.reshape(-1, size).all(axis=1).repeat(size)
            if self.active.any():
                return at
        return None

    def _numbers(self, operand, kind="u32"):
        return np.asarray(typed(np.asarray(self.get(operand)), kind)).tolist()

    def _ignore(self, *_):
        pass

    _setmaxnreg = _prefetch = _ignore

    def _bar(self, words, number=None, count=None):
        """At a named barrier, one warp group waits for another that only arrives."""
        if count is None:
            return
        (number,) = set(self._numbers(number))
        if words[1] == "arrive":
            assert number not in self.passed, "an arrival came before its phase"
            self.passed.add(number)
            self.is_waiting[:] = False
        elif number in self.passed:
            self.passed.remove(number)
        else:
            self.is_waiting[self.active] = True
            self.counters[self.active] -= 1

    def _elect(self, words, to, _):
        self.set(to.removeprefix("_|"), np.flatnonzero(self.active) % 32 == 0)

    def _stmatrix(self, words, address, sources):
        memory, indices = self._locate(words, self.get(address), 16, 16)
        memory[indices] = matrices.store_matrices(self.get(sources), "trans" in words)

    def _update(self, address, arrivals, nbytes):
        barrier = self.barriers[address]
        barrier.arrived, barrier.awaited_bytes = barrier.arrived + arrivals, barrier.awaited_bytes + nbytes
        assert barrier.arrived <= barrier.count, "an arrival came before its phase"
        if (barrier.arrived, barrier.awaited_bytes) == (barrier.count, 0):
            barrier.arrived, barrier.phase = 0, barrier.phase + 1
            self.is_waiting[:] = False

    def _mbarrier(self, words, *operands):
        if words[1] == "init":
            self.barriers |= dict(
                zip(self._numbers(operands[0]), map(Barrier, self._numbers(operands[1])), strict=True)
            )
        elif words[1] == "arrive":
            _, address, nbytes = (*operands, "0")[:3]
            for one in zip(self._numbers(address), self._numbers(nbytes), strict=True):
                self._update(one[0], 1, one[1])
        else:
            done, address, parity = operands
            phases = np.array([self.barriers[x].phase for x in self._numbers(address)])
            self.is_waiting[self.active] = must_wait = phases % 2 == self._numbers(parity)
            self.counters[self.active] -= must_wait
            self.set(done, 1)

    def _box(self, words, shared, tensor_map, at, offsets=()):
        """The shared memory of a box's bytes, a tensor's memory, their indices in it, and which of them exist."""
        (number,), (start,) = self._numbers(tensor_map[1:]), self._numbers(shared)
        geometry, at = self.maps[number], [x for (x,) in self._numbers(at, "s32")]
        assert words[4] == f"{len(geometry.sizes)}d" and bool(geometry.corners) == any("im2col" in x for x in words)
        distances, exists = tensor_maps.box(geometry, at, [self._numbers(x, "u16")[0] for x in offsets])
        addresses = np.where(exists, distances, 0) + int(self.parameters[number])
        assert int(self.parameters[number]) % 16 == 0
        memory, indices = self._locate(["global"], addresses.ravel(), 1, 1)
        return tensor_maps.swizzled(start, distances.shape), memory, indices.reshape(exists.shape), exists

    def _land(self, where, content, barrier):
        self.shared[where] = content
        self._update(barrier, 0, -content.size)

    def _cp(self, words, *operands):
        (lane,) = np.flatnonzero(self.active)
        batches = self.stores[lane]
        if words[3] == "commit_group":
            batches.append([])
        elif words[3] == "wait_group":
            while len(batches) > int(operands[0]) + 1:
                for where, content in batches.pop(0):
                    assert (self.shared[where] == content).all(), "a buffer changed while TMA was storing it"
        elif words[5] == "global":
            tensor_map, at, _, source = operands
            where, memory, indices, exists = self._box(words, source, tensor_map, at)
            assert all(x >= 0 for (x,) in self._numbers(at, "s32")), "a store starts outside its tensor"
            assert not np.any(self.maps[self._numbers(tensor_map[1:])[0]].corners), "a store has padding"
            targets = set((memory.ctypes.data + indices[exists]).tolist())
            assert self.stored.isdisjoint(targets), "two stores, whose order is open, write the same bytes"
            self.stored |= targets
            memory[indices[exists]] = self.shared[where][exists]
            batches[-1].append((where, self.shared[where]))
        else:
            to, tensor_map, at, _, barrier, *offsets = operands
            where, memory, indices, exists = self._box(words, to, tensor_map, at, *offsets)
            self.shared[where] = 0xFF
            self.loads.append((where, memory[indices] * exists, *self._numbers(barrier)))
