"""How the reference holds numbers: floats as float64, and integers as integers for as long as the steps allow."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpudnn.descriptors.types import DataType, as_type, promote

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
        if largest < 2**192:  # past any sum of 64-bit products, yet a chain of squares stops growing
            carrier = np.int64 if largest < 2**30 else object
    return load(function(*(array.astype(carrier, copy=False) for array in arrays)))


def exact_factors(a: Any, b: Any, terms: int) -> tuple[Array, Array, Callable[[Array], Array]]:
    """Two arrays in a type in which a sum of `terms` of their products is exact, if both are integers.

    The function takes such sums to what `load` would give. float64 is tried first, as only it multiplies quickly.
    """
    a, b = load(a), load(b)
    if not (is_integer(a) and is_integer(b)):
        return real(a), real(b), real
    largest = max(magnitude(a), 1) * max(magnitude(b), 1) * max(terms, 1)
    carrier: type = np.float64 if largest <= 2**53 else np.int64 if largest < 2**63 else object
    return (
        a.astype(carrier),
        b.astype(carrier),
        lambda sums: np.asarray(sums, object if carrier is object else np.int64),
    )


def stored_type(*operands: Any) -> DataType | None:
    """The promotion of those that are arrays or types. Numbers take no part."""
    given = (x for x in operands if isinstance(x, np.ndarray | DataType))
    dtypes = [
        x if isinstance(x, DataType) else as_type(x.dtype)
        for x in given
        if getattr(x, "dtype", None) != np.dtype(object)
    ]
    return reduce(promote, dtypes) if dtypes else None


def settle(values: Any) -> Array:
    """A result as the reference returns it: float64, unless that would round an integer."""
    array = load(values)
    return array.astype(object if is_integer(array) and magnitude(array) > 2**53 else np.float64, copy=False)
