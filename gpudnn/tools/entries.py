"""From an op and the values of its tensors to a call: of its function, or of its primitive."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import gpudnn
from gpudnn.ops import Op
from gpudnn.planning.primitive import Primitive
from gpudnn.tools.expecting import with_arguments


def function_call(op: Op, arrays: Mapping[str, Any], impl: str | None = None) -> Callable[[], Any]:
    """It writes to `arrays["dst"]` if there is one, and returns its results."""
    out = arrays.get("dst")
    return with_arguments(getattr(gpudnn, op.name), op, arrays, out=out, tensor=out, impl=impl)


def primitive_call(primitive: Primitive, arrays: Mapping[str, Any]) -> Callable[[], Any]:
    """`arrays` has the outputs too, which the call returns."""
    keywords = {name: array for name, array in arrays.items() if not name.startswith("post")}
    call = partial(primitive, **keywords, operands=[arrays[name] for name in primitive.descs if name not in keywords])
    results = tuple(arrays[name] for name in primitive.op.outputs)

    def run() -> Any:
        call()
        return results

    return run
