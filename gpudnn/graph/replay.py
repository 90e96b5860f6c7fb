"""`Replay`: a schedule bound to its memory, with all that depends on constants alone computed once."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import groupby

from gpudnn.descriptors.numbers import Number
from gpudnn.graph import folding
from gpudnn.graph.memory import ALIGNMENT
from gpudnn.graph.schedule import Linked, Schedule
from gpudnn.kernels.plan import Plan
from gpudnn.runtime.arrays import bytes_desc, inspect
from gpudnn.runtime.engine import Data, Event
from gpudnn.runtime.index_check import IndexCheck, Verdict
from gpudnn.runtime.observers import Call
from gpudnn.runtime.timeline import PYTHON, TIMELINE, Timeline, spending

_Started = tuple[Verdict, IndexCheck, Data]


def _finish(started: Sequence[_Started]) -> None:
    """Raises for the first check that fails again. That comes last, since it would overwrite the others' verdicts."""
    for check, indices in [(check, indices) for passes, check, indices in started if not passes()]:
        check(indices)


class Replay:
    def __init__(
        self, schedule: Schedule, homes: Mapping[int, Data], numbers: Mapping[str, Number], leader: Data
    ) -> None:
        """`homes` has the memory of every buffer but the temporaries."""
        self.schedule, self.homes, self.numbers, self._leader = schedule, dict(homes), numbers, leader
        constants = folding.constant_buffers(schedule)
        once, always = ([x for x in schedule.launches if (x.writes <= constants) == way] for way in (True, False))
        schedule.compile()
        folded = self._fold({n for linked in always for n in linked.reads if n in constants and n not in homes}, once)
        self._written = sorted({n for linked in always for n in linked.writes if n in homes})
        self.is_pure = all(schedule.graph.buffers[n].role == "result" for n in self._written)
        self._find_checks(constants)
        self._plan, self._arrays, shared = self._bound(always)
        self.nbytes = shared + folded
        self._replay = schedule.engine.replayer(self._plan, self._arrays)
        self._steps = [linked.step for linked in always]  # of each of the plan's launches
        self._users = [n for n in homes if schedule.graph.buffers[n].role != "constant"]

    def _find_checks(self, constants: set[int]) -> None:
        """Constant indices are checked now. Computed ones get memory of their own, so that they outlast the replay."""
        self._checks: list[tuple[IndexCheck, Data]] = []  # of those that a call is given
        self._late_checks: list[tuple[IndexCheck, Data]] = []
        self._needs_steps = False  # whether some can be checked neither before the replay nor after it
        schedule, known = self.schedule, self.homes | self._own
        for number, step in enumerate(schedule.steps):
            for check, data in ((x, step.arrays[x.name]) for x in step.primitive.checks):
                if (buffer := data.owner) in constants and buffer in known:
                    check(schedule.in_home(data, known))
                elif buffer in self.homes and buffer not in self._written:
                    self._checks.append((check, data))
                else:
                    later = (view.buffer for x in schedule.graph.statements[number:] for view in x.writes)
                    self._needs_steps |= not self.is_pure or buffer in constants or buffer in later
                    self._late_checks.append((check, data))
        for buffer in {data.owner for _, data in self._late_checks} - known.keys() - constants:
            self._own[buffer] = self._allocate(schedule.graph.buffers[buffer].desc.nbytes)

    def _fold(self, buffers: set[int], launches: Sequence[Linked]) -> int:
        """Give these buffers their values. Returns the bytes of those that no other capture had."""
        engine, roles = self.schedule.engine, self.schedule.graph.buffers
        constants = {n: data for n, data in self.homes.items() if roles[n].role == "constant"}
        digests, sizes = folding.digests(launches, constants, self.numbers), {n: roles[n].desc.nbytes for n in buffers}
        keys = {n: (engine, self._leader.library, digests.get(n), size) for n, size in sizes.items()}
        found = {n: folding.SHARED.get(key) for n, key in keys.items()}
        self._held = {n: x or folding.Folded(self._allocate(sizes[n]), constants.values()) for n, x in found.items()}
        new = {n for n in buffers if found[n] is None}
        self._own = {n: self._held[n].data for n in new}  # other captures may be reading the rest
        engine.replayer(*self._bound(folding.needed_for(new, launches))[:2])().wait()
        folding.SHARED.update({keys[n]: self._held[n] for n in new})
        self._own = {n: x.data for n, x in self._held.items()}
        return sum(sizes[n] for n in new)

    def _allocate(self, size: int) -> Data:
        block = inspect(self._leader.library.empty(self.schedule.engine, bytes_desc(size + ALIGNMENT)))
        return block._replace(desc=bytes_desc(size), address=block.address + -block.address % ALIGNMENT)

    def _bound(self, launches: Sequence[Linked]) -> tuple[Plan, dict[str, Data], int]:
        homes = self.homes | self._own
        plan, size = self.schedule.joined(launches, homes.__contains__)
        plan.launches = [launch.with_numbers(self.numbers) for launch in plan.launches]
        arrays = {str(n): homes[n] for linked in launches for n in linked.reads | linked.writes if n in homes}
        return plan, {**arrays, "dst": self._leader, "shared": self._allocate(size)}, size

    def prepare(self) -> None:
        """Follow the arrays that the user can reach, should their library have moved their memory."""
        for number in self._users:
            home = self.homes[number]
            if (moved := home.library.relocated(home)) is not home:
                self.homes[number] = self._arrays[str(number)] = moved
                self._replay = self.schedule.engine.replayer(self._plan, dict(self._arrays))
        for number in self._written:
            self.homes[number].library.mark_written(self.homes[number])

    def in_steps(self) -> Event:
        """With Python between the primitives, each of which checks its indices and is shown to the observers."""
        self.prepare()
        return self.schedule.run_in_steps(self.homes, self.numbers, self._leader) or self()

    def checked(self) -> Event:
        """As a call, but an index that is out of range raises, before any array of the caller's is written."""
        if self._needs_steps:
            return self.in_steps()
        self.prepare()
        early = [self._start(*x) for x in self._checks]
        if not self.is_pure:  # otherwise the device stays busy while we wait for them
            _finish(early)
        event = self._launch()
        _finish(early * self.is_pure + [self._start(*x) for x in self._late_checks])
        return event

    def _start(self, check: IndexCheck, indices: Data) -> _Started:
        indices = self.schedule.in_home(indices, self.homes if indices.owner in self.homes else self._own)
        return check.start(indices.address, indices.owner, indices.library, ()), check, indices

    @spending(PYTHON)
    def _profiled(self, timeline: Timeline) -> Event:
        """The very launches of a replay, step by step. `in_steps` would also compute the constants again."""
        calls, engine = [], self.schedule.engine
        for _, group in groupby(zip(self._steps, self._plan.launches, strict=True), lambda pair: id(pair[0])):
            (step, *_), launches = zip(*group, strict=True)
            (plan := Plan(engine.device)).add(*launches)
            calls.append(Call(step.primitive, step.arrays, {}, (), partial(engine.program(plan), self._arrays, {}, ())))
        events: list[Event] = [timeline.observer(call) for call in calls]
        return events[-1]

    def _launch(self) -> Event:
        return self._profiled(timeline) if (timeline := TIMELINE.get()) and self._steps else self._replay()

    def __call__(self) -> Event:
        self.prepare()
        return self._launch()
