"""From an op and the values of its tensors to a call: of its function, of its primitive, or of its reference."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from inspect import signature
from typing import Any

import gpudnn
from gpudnn import reference
from gpudnn.ops import Op
from gpudnn.planning.primitive import Primitive
from gpudnn.reference.values import Array


def _bound(function: Callable[..., Any], op: Op, values: Mapping[str, Any], **more: Any) -> Callable[..., Any]:
    """With those arguments that it takes. The reference has no layouts, and neither has what a graph adds."""
    given = op.arguments | op.map_operands(values.get) | more
    return partial(function, **{name: given[name] for name in signature(function).parameters if name in given})


def expected(op: Op, values: Mapping[str, Any], **changes: Any) -> dict[str, Array]:
    """By name, the reference's results. `values` are NumPy arrays by name, with the old `dst` if the op reads it."""
    results = _bound(getattr(reference, op.name), op, values, dtype=op.tensors["dst"].dtype, out=values.get("dst"))
    found = results(**changes)
    return dict(zip(op.outputs, found if isinstance(found, tuple) else (found,), strict=False))


def function_call(op: Op, arrays: Mapping[str, Any], impl: str | None = None) -> Callable[[], Any]:
    """It writes to `arrays["dst"]` if there is one, and returns its results."""
    out = arrays.get("dst")
    return _bound(getattr(gpudnn, op.name), op, arrays, out=out, tensor=out, impl=impl)


def primitive_call(primitive: Primitive, arrays: Mapping[str, Any]) -> Callable[[], Any]:
    """`arrays` has the outputs too, which the call returns."""
    keywords = {name: array for name, array in arrays.items() if not name.startswith("post")}
    call = partial(primitive, **keywords, operands=[arrays[name] for name in primitive.descs if name not in keywords])
    results = tuple(arrays[name] for name in primitive.op.outputs)

    def run() -> Any:
        call()
        return results

    return run
