"""`Several`: reducers that go down a line together, each with a term of its own."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain, pairwise
from typing import Any

from gpudnn.kernels.reduce.reducers import Reducer, State

from gpudnn.descriptors.types import DataType


@dataclass(frozen=True)
class Several(Reducer):
    """Its state is theirs, one after another. Its divisor and its result are lists."""

    members: tuple[Reducer, ...]

    @staticmethod
    def of(members: Sequence[Reducer]) -> Several:
        return Several(max((x.dtype for x in members), key=lambda dtype: dtype.bits), tuple(members))

    needs_positions = property(lambda self: any(x.needs_positions for x in self.members))
    drifts = property(lambda self: any(x.drifts for x in self.members))
    cost = property(lambda self: sum(x.cost for x in self.members))

    @property
    def parts(self) -> tuple[Reducer, ...]:
        return self.members

    @property
    def fields(self) -> list[tuple[Any, DataType]]:
        return [field for x in self.members for field in x.fields]

    def for_length(self, is_long: bool) -> Several:
        return replace(self, members=tuple(x.for_length(is_long) for x in self.members))

    def divisor_argument(self, divisor: Any) -> Any:
        return [x.divisor_argument(each) for x, each in zip(self.members, divisor, strict=True)]

    def _split(self, state: State, is_running: bool = False) -> list[State]:
        counts = (len(x.start(1) if is_running else x.fields) for x in self.members)
        return [state[first:stop] for first, stop in pairwise(accumulate(counts, initial=0))]

    def _each(self, method: str, *arguments: Sequence[Any]) -> Iterator[Any]:
        methods: Iterator[Callable[..., Any]] = (getattr(x, method) for x in self.members)
        return (function(*own) for function, *own in zip(methods, *arguments, strict=True))

    def merge(self, a: State, b: State) -> State:
        return [*chain(*self._each("merge", self._split(a), self._split(b)))]

    def result(self, state: State, divisor: Any) -> Any:
        return [*self._each("result", self._split(state), divisor)]

    def empty(self, width: int) -> State:
        return [field for x in self.members for field in x.empty(width)]

    def start(self, width: int) -> State:
        return [field for x in self.members for field in x.start(width)]

    def accumulate(self, running: State, state: State) -> State:
        return [*chain(*self._each("accumulate", self._split(running, True), self._split(state)))]

    def settle(self, running: State) -> State:
        return [*chain(*self._each("settle", self._split(running, True)))]
