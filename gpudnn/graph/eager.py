"""Calls a function that cannot be recorded on the library's own arrays, and works out what its results share."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from gpudnn.graph.containers import PLAIN, map_tree
from gpudnn.graph.namespaces import StandIn, substitute
from gpudnn.graph.trace import Trace, Traced, overlaps
from gpudnn.runtime.arrays import inspect
from gpudnn.runtime.engine import Data
from gpudnn.runtime.observers import RECORDER

FEW = 256  # elements. NumPy is quicker than a kernel with a table so small, and it often holds shifts or sizes


class EagerCall:
    def __init__(self, trace: Trace, reason: str) -> None:
        self._trace, self._reason = trace, reason
        self._given: dict[int, tuple[Traced, Any]] = {}  # lazy arrays and their values, by the identity of those
        self._others: list[Any] = []  # arrays whose memory a result must not share if it is to be lazy
        self._adopted: list[tuple[Traced, Data]] = []

    def __call__(self, function: Callable[..., Any], arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        arguments, keywords = map_tree((arguments, keywords), self._argument)
        token = RECORDER.set(None)
        try:
            result = function(*arguments, **keywords)
        finally:
            RECORDER.reset(token)
        return map_tree(result, self._result) if self._trace.thread else result

    def _argument(self, x: Any) -> Any:
        if isinstance(x, Traced):
            array = x._trace.real(x, self._reason)
            self._given[id(array)] = x, array
            x._storage.identity = None
            return array
        if issubclass(type(x), StandIn):
            x = x.__wrapped__
        self._trace.watch(x)
        if not isinstance(x, type | np.dtype) and not type(x).__module__.startswith("dpctl"):
            self._others.append(x)
        return x

    def _result(self, x: Any) -> Any:
        trace = self._trace
        if id(x) in self._given:
            return self._given[id(x)][0]
        if type(x) in PLAIN or isinstance(x, np.generic | np.dtype | Traced):
            return x
        if isinstance(x, ModuleType):
            return substitute(x)
        if not trace.takes(x):  # an iterator, say, which may write to them later
            if not isinstance(x, trace.library.array_class) or getattr(x, "base", x) is not None:
                self._expose([lazy for lazy, _ in self._given.values()])
            return x
        data = inspect(x)
        lazies = [(lazy, lazy._storage.data) for lazy, _ in self._given.values()] + self._adopted
        if shared := [lazy for lazy, other in lazies if overlaps(other, data)]:
            self._expose(shared)
        elif self._is_new(data) and (self._given or trace.library.namespace is not np or data.desc.size > FEW):
            self._adopted.append((trace.take_over(x, data), data))
            return self._adopted[-1][0]
        return trace.notice(x)

    def _is_new(self, data: Data) -> bool:
        """An argument that is no array, such as a buffer, may own the memory."""
        trace = self._trace
        is_apart = all(trace.takes(x) and not overlaps(inspect(x), data) for x in self._others)
        return is_apart and data.library is trace.library and trace.is_here(data)

    def _expose(self, lazies: Sequence[Traced]) -> None:
        for lazy in lazies:
            lazy._trace.exposed(lazy, self._reason)
