"""Where a thread's time goes while it is profiled."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from time import perf_counter
from typing import Any, NamedTuple

OUTSIDE, COMPILER = "outside gpudnn", "compiling and loading kernels"
PYTHON = "gpudnn's Python, slowed by profiling"


class Interval(NamedTuple):
    activity: Any  # one of the three above, or the call whose kernels ran
    start: float
    stop: float


class Timeline:
    """Its intervals follow one another with no gap."""

    def __init__(self, observer: Callable[[Any], Any]) -> None:
        self.observer = observer  # which times a call
        self.intervals: list[Interval] = []
        self._activity, self._since = OUTSIDE, perf_counter()

    def turn_to(self, activity: Any) -> Any:
        """Returns the activity that ends."""
        ended, now = self._activity, perf_counter()
        self.intervals.append(Interval(ended, self._since, now))
        self._activity, self._since = activity, now
        return ended


TIMELINE: ContextVar[Timeline | None] = ContextVar("timeline", default=None)


@contextmanager
def spending(activity: Any) -> Iterator[None]:
    """It is a decorator too. It takes a microsecond, so bound calls do without it: none runs while it is observed."""
    timeline = TIMELINE.get()
    before = timeline and timeline.turn_to(activity)
    try:
        yield
    finally:
        if timeline:
            timeline.turn_to(before)
