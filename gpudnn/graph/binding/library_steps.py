"""The calls that a trace leaves to the library, and that a bound call can repeat between its launches.

Each makes a new array whose shape does not depend on the values. So the rehearsal learns it from a trial on zeros.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from gpudnn.graph.binding.script import Doubt
from gpudnn.graph.containers import map_tree
from gpudnn.graph.trace import Trace, Traced, overlaps
from gpudnn.runtime.arrays import inspect
from gpudnn.runtime.observers import RECORDER, setting

GATHERS = frozenset(["getitem", "take", "take_along_axis"])  # which raise for a position that is out of range
_OTHERS = "cumsum cumprod sort argsort median tril triu kron matmul dot convolve correlate interp searchsorted"
REPEATABLE = GATHERS | {*_OTHERS.split()}
_KEYWORDS = frozenset(["axis", "dtype", "k", "mode", "side"])  # none of which lets it write to an argument
_MOST_ARGUMENTS = 3


def trial(trace: Trace, function: Callable[..., Any], arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    """An array that is like the result in all but its values."""
    given = []

    def zeros(x: Any) -> Any:
        if not isinstance(x, Traced):
            return x
        given.append(array := trace.library.empty(trace.engine, x._form.desc, trace.leader))
        array[...] = 0
        return array[()] if x._form.is_scalar else array

    with setting(RECORDER, None):
        arguments = map_tree(tuple(arguments), zeros)
        has_mask = function.__name__ in GATHERS and any(x.dtype == np.bool_ for x in given[1:])
        if has_mask or len(arguments) > _MOST_ARGUMENTS or not keywords.keys() <= _KEYWORDS:
            raise Doubt(f"it calls {function.__name__} with these arguments")
        result = function(*arguments, **keywords)
    is_lazy = trace.takes(result) and trace.is_here(data := inspect(result))
    if not is_lazy or not data.desc.size or any(overlaps(data, inspect(x)) for x in given):
        raise Doubt(f"{function.__name__} does not make a new array")
    return result
