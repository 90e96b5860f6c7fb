"""`FUNCTIONS`: what records each of the libraries' functions other than ufuncs, by its name.

Each takes the trace and then the library's arguments. One that raises, as for a keyword that it lacks, is left to the
library. So none writes to an existing array before its last step.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, TypeVar

from gpudnn.graph.forms import NotLazy
from gpudnn.graph.trace import Trace, Traced

F = TypeVar("F", bound=Callable[..., Any])
FUNCTIONS: dict[str, Callable[..., Any]] = {}


def records(*names: str) -> Callable[[F], F]:
    """Enter a function in the table, under its own name unless others are given."""

    def register(function: F) -> F:
        FUNCTIONS.update(dict.fromkeys(names or [function.__name__], function))
        return function

    return register


def require(condition: Any, what: str = "these arguments are not recorded") -> None:
    if not condition:
        raise NotLazy(what)


def lazy(trace: Trace, x: Any) -> Any:
    """One of the trace's own, since a view of any other array must share that array's memory."""
    require(isinstance(x, Traced) and x._trace is trace, "the array is not lazy")
    return x


def floats(trace: Trace, x: Any) -> Any:
    require(lazy(trace, x).dtype.kind == "f", f"it is not recorded for {x.dtype}")
    return x


def checked_axis(axis: Any, rank: int) -> int:
    if not -rank <= operator.index(axis) < rank:
        raise ValueError(f"axis {axis} is out of range for {rank} axes")
    return operator.index(axis) % rank
