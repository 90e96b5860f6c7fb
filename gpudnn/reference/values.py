"""How the reference holds numbers: floats as float64, and integers as integers for as long as the steps allow."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpudnn.descriptors.types import as_type

Array = NDArray[Any]


@np.errstate(all="ignore")
def real(values: Any) -> Array:
    """Any array or number as float64."""
    return np.asarray(values).astype(np.float64, copy=False)


def load(values: Any) -> Array:
    """Any array or number with its exact values: as float64, as 64-bit integers or as Python integers."""
    array = np.asarray(values)
    if array.dtype.kind in "uO":
        return array if array.dtype.itemsize == 8 else array.astype(np.int64)
    return real(array) if as_type(array.dtype).is_float else array.astype(np.int64, copy=False)


def is_integer(loaded: Array) -> bool:
    return loaded.dtype.kind != "f"


def magnitude(integers: Array) -> int:
    return max(-int(integers.min(initial=0)), int(integers.max(initial=0)))


def exactly(function: Callable[..., Any], *operands: Any) -> Array:
    """A step that takes integers to integers, with at most one multiplication: exact on those, else in float64."""
    arrays = [load(operand) for operand in operands]
    carrier: type = np.float64
    if all(map(is_integer, arrays)):
        largest = max(map(magnitude, arrays))
        if largest < 2**128:  # Far past every integer type, and a chain of squares stops growing.
            carrier = np.int64 if largest < 2**30 else object
    return load(function(*(array.astype(carrier, copy=False) for array in arrays)))


def settle(values: Any) -> Array:
    """A result as the reference returns it: float64, unless that would round an integer."""
    array = load(values)
    return array.astype(object if is_integer(array) and magnitude(array) > 2**53 else np.float64, copy=False)
