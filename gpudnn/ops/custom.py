"""Records a user's function of a few values as an `Expression`, which pickles and makes a cache key."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from gpudnn.descriptors.expression import Builder, Expression
from gpudnn.descriptors.limits import MAX_CUSTOM_STEPS
from gpudnn.descriptors.numbers import NUMBER_TYPES
from gpudnn.kernels.math.ops import UFUNCS

# Its values are floats, so & | ^ ~ are logical, and there are no shifts.
_OPS = {ufunc: op for ufunc, op in UFUNCS.items() if "shift" not in ufunc}
_OPS |= {f"bitwise_{word}": f"logical_{word}" for word in ("and", "or", "xor")} | {"invert": "logical_not"}


class Symbol(NDArrayOperatorsMixin):
    """What the function sees in place of a number."""

    def __init__(self, builder: Builder, node: int) -> None:
        if node > 2 * MAX_CUSTOM_STEPS:  # each step may bring a constant
            raise ValueError(f"a custom post-op has at most {MAX_CUSTOM_STEPS} steps")
        self._builder, self._node = builder, node

    def apply(self, op: str, *operands: Any) -> Symbol:
        return Symbol(self._builder, self._builder.apply(op, None, *map(self.node_of, operands)))

    def node_of(self, x: Any) -> int:
        if isinstance(x, Symbol) and x._builder is self._builder:
            return x._node
        if not isinstance(x, NUMBER_TYPES):
            raise TypeError(f"it met a {type(x).__name__}; pass an array to custom() after the function")
        return self._builder.constant(float(x))

    def __array_ufunc__(self, ufunc: Any, method: Any, *operands: Any, **options: Any) -> Symbol:
        if options.get("out", [None])[0] is operands[0]:  # `x += 1` makes a new value
            del options["out"]
        if ufunc.__name__ not in _OPS or method != "__call__" or options:
            raise TypeError(f"numpy.{ufunc.__name__} cannot be fused")
        return self.apply(_OPS[ufunc.__name__], *operands)

    def __array_function__(self, function: Any, kinds: Any, operands: Any, options: Any) -> Symbol:
        if function is not np.where or len(operands) != 3:
            raise TypeError(f"numpy.{function.__name__} cannot be fused")
        return self.apply("where", *operands)

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "it branches on its argument, as `if`, `and`, `or`, min() and max() do; use select, &, |, minimum, maximum"
        )

    def __float__(self) -> NoReturn:
        raise TypeError("its argument is a whole vector, which float() and Python's math module cannot take")


def record(function: Callable[..., Any], count: int) -> Expression:
    """Each tensor leaf has the position of the argument that it stands for."""
    builder = Builder()
    arguments = [Symbol(builder, builder.tensor(position)) for position in range(count)]
    try:
        built = builder.finish(arguments[0].node_of(function(*arguments)))
    except (TypeError, AttributeError) as error:
        raise TypeError(
            f"{getattr(function, '__name__', function)} cannot be a post-op: {error}. "
            "It may use operators, NumPy's real ufuncs, and the functions of dnn.math"
        ) from error
    if len(built.expression.steps) > MAX_CUSTOM_STEPS:
        raise ValueError(f"a custom post-op has at most {MAX_CUSTOM_STEPS} steps")
    nodes = (x._replace(leaf=built.tensors[x.leaf]) if isinstance(x.leaf, int) else x for x in built.expression.nodes)
    return Expression(tuple(nodes), built.expression.results)
