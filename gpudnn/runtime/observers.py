"""Watching a thread's calls, as the log and a comparison do, or recording them in place of running them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

from gpudnn.descriptors.numbers import Number
from gpudnn.runtime.engine import Data, Event

T = TypeVar("T")


class Call(NamedTuple):
    """A call that has not started yet. An observer must `run` it once, and return its event."""

    primitive: Any  # whose op has this call's numbers
    arrays: Mapping[str, Data]
    numbers: Mapping[str, Number]
    depends: Sequence[Any]
    run: Callable[[], Event]

    def wait_for_inputs(self) -> None:
        for event in self.depends:  # the `wait` of a CUDA library's own event would not block the host
            next(getattr(event, name) for name in ("synchronize", "sync", "wait") if hasattr(event, name))()
        self.primitive.engine.wait()


Observer = Callable[[Call], Event]
IN_EVERY_THREAD: list[Observer] = []
OBSERVERS: ContextVar[Sequence[Observer]] = ContextVar("observers", default=IN_EVERY_THREAD)
# While this is set, whatever would hide a device's results from the observers must raise.
IS_COMPARING = ContextVar("is_comparing", default=False)
# While this is set, functions and primitives hand their calls to it.
RECORDER: ContextVar[Any] = ContextVar("recorder", default=None)


@contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextmanager
def observing(observer: Observer) -> Iterator[None]:
    """Show `observer` the calls that this thread makes."""
    with setting(OBSERVERS, (*OBSERVERS.get(), observer)):
        yield
