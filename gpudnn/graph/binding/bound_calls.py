"""`BoundCalls`: those of one fused function, and when to rehearse it for another."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from gpudnn.graph.binding.rehearsal import Rehearsal
from gpudnn.graph.binding.sandbox import Sandbox
from gpudnn.graph.binding.script import Bound, Doubt, Script
from gpudnn.graph.fusing import Tree
from gpudnn.runtime.engine import Data
from gpudnn.runtime.observers import RECORDER, setting

_MOST_BOUND = 32
_MAY_VARY = (
    (object,),
    (float, np.floating),
    (),
)  # in turn, since a function may need a number fixed, as it does a size
_LONGEST_PAUSE = 4096  # in calls that no bound call takes


class Invocation(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    keywords: Mapping[str, Any]
    example: Any  # the array that decides where it runs
    leader: Data
    tree: Tree


class Outcome(NamedTuple):
    """Of a rehearsal."""

    bound: Bound | None
    log: list[str]  # the kernels; or else what stood in the way


def rehearse(call: Invocation, varies: Callable[[Any], bool] = lambda number: False) -> Outcome:
    """It has no effect. An error may be the sandbox's own, so it is left to the real call to raise one."""
    script = Script()
    trace = Rehearsal(call.example, call.leader, call.tree, script)
    sandbox = Sandbox(trace, script, varies)
    try:
        with setting(RECORDER, trace), np.errstate(all="raise", under="ignore"):
            function = sandbox.read(script.constant(call.function), call.function)
            result = function(*sandbox.read("arguments", call.arguments), **sandbox.read("keywords", call.keywords))
        return Outcome(script.finish(sandbox.finish(result)), trace.log or [])
    except Doubt as doubt:
        return Outcome(None, [str(doubt)])
    except Exception as error:
        return Outcome(None, [f"its rehearsal raised {type(error).__name__}: {error}"])
    finally:
        sandbox.close()


class BoundCalls:
    def __init__(self) -> None:
        self.known: list[Bound] = []  # the latest first
        self._misses = self._due = 0
        self._first: dict[int, str] = {}  # each number that a rehearsal has read, by its position among them
        self._varying: set[int] = set()

    def learn(self, call: Invocation) -> tuple[Any] | None:
        """For a call that none has taken. If a rehearsal is due and succeeds, its bound call takes this one.

        Rehearsals grow rare while they do not help, since each costs as much as several traces.
        """
        self._misses += 1
        if self._misses < self._due:
            return None
        for kinds in _MAY_VARY:
            bound = rehearse(call, partial(self._varies, call, count(), kinds)).bound
            if bound or not self._varying:
                break
        self._due = self._misses + min(self._misses // 4 if bound else 4 * self._misses, _LONGEST_PAUSE)
        if bound is None or (result := bound(call.arguments, call.keywords)) is None:
            return None
        self.known[:] = bound, *self.known[: _MOST_BOUND - 1]
        return result

    def _varies(self, call: Invocation, positions: Iterator[int], kinds: tuple[type, ...], number: Any) -> bool:
        """A float that is an argument is expected to change, and so is any number that has changed once."""
        is_argument = type(number) is float and any(x is number for x in call.arguments)
        if self._first.setdefault(position := next(positions), repr(number)) != repr(number) or is_argument:
            self._varying.add(position)
        return position in self._varying and isinstance(number, kinds)
