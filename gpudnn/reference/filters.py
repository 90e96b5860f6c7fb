"""The passes that `gpudnn.ndimage` makes of a filter."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from gpudnn.descriptors.types import DataType, boolean, u8
from gpudnn.reference.conversion import convert, truncate
from gpudnn.reference.expressions import Nudge, unmoved
from gpudnn.reference.taps import NUMPY_MODES
from gpudnn.reference.values import Array, is_integer, load, real, settle

_COMBINE: dict[str, Any] = {"dot": np.add, "sum": np.add, "max": np.maximum, "min": np.minimum}


def _padded(x: Array, stage: Any, fill: Array) -> Array:
    widths = [(0, 0)] * x.ndim
    widths[stage.axis] = stage.window.before, stage.window.after
    return (
        np.pad(x, widths, constant_values=fill) if stage.mode == "zeros" else np.pad(x, widths, NUMPY_MODES[stage.mode])
    )


def _window(
    x: Array, stages: Sequence[Any], taps: Any, weights: Any, operation: str, fill: Array, dtype: DataType
) -> Array:
    """Combines `x` over the `taps`, each of which has a position for each stage."""
    padded = reduce(lambda so_far, stage: _padded(so_far, stage, fill), stages, x)

    def term(number: int) -> Array:
        index = [slice(None)] * x.ndim
        for stage, position in zip(stages, taps[number], strict=True):
            index[stage.axis] = slice(position, position + x.shape[stage.axis])
        values = np.asarray(padded[tuple(index)])
        if weights is None:
            return values
        return np.asarray(values * weights[number] if operation == "dot" else _stored(values + weights[number], dtype))

    return reduce(_COMBINE[operation], map(term, range(len(taps)))) if len(taps) else np.zeros_like(x)


def _stored(x: Array, dtype: DataType) -> Array:
    """SciPy stores each pass as a C cast does."""
    if dtype.is_float:
        return real(x)
    return load(truncate(x, u8) != 0 if dtype is boolean else truncate(x, dtype))


@np.errstate(all="ignore")
def filter(
    src: Any,
    stages: Sequence[Any],
    operation: str,
    computing_type: DataType,
    result_type: DataType,
    fill: float = 0,
    weights: Any = None,
    taps: Any = None,
    steps: Sequence[str] = (),
    other: Any = None,
    nudge: Nudge = unmoved,
) -> Array:
    """The arguments are those of `ops.Filter`."""
    if not np.size(src):
        return settle(src)
    carried = real if computing_type.is_float else load
    x, outside = load(src), carried(convert(fill, computing_type))
    for group in [[stage] for stage in stages] if taps is None and stages else [stages]:
        positions = np.ndindex(*(stage.window.kernel for stage in group)) if taps is None else taps
        own = None if weights is None else carried(weights)[group[0].first_weight if group else 0 :]
        x = _window(carried(x), group, list(positions), own, operation, outside, computing_type)
        if operation == "sum":
            x = x // group[0].window.kernel if is_integer(x) else x * group[0].scale
        x = _stored(nudge(x, computing_type) if operation in ("dot", "sum") and not is_integer(x) else x, result_type)
    for step in steps:
        if step in ("square", "sqrt"):
            x = x * x if step == "square" else np.sqrt(real(x))
        else:
            y = _stored(load(other), result_type)
            x = x + y if step == "add" else x - y if step == "sub" else y - x
        x = _stored(x, u8 if result_type is boolean else result_type)
    return settle(x)
