"""Keeps `torch.compile` out of gpudnn's own Python, without importing torch."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from sys import modules
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


def _is_under_compile(torch: Any) -> bool:
    """Where torch has given up tracing a frame, it still traces those that the frame calls."""
    return bool(torch.compiler.is_dynamo_compiling() or torch._C._dynamo.eval_frame.get_eval_frame_callback())


def untraced(function: F) -> F:
    """`torch.compile` breaks its graph at `function`, and runs it and all that it calls as plain Python.

    Tracing would swap the arrays, NumPy's too, for stand-ins whose addresses mean nothing.
    """

    @wraps(function)
    def entry(*arguments: Any, **keywords: Any) -> Any:
        if "torch._dynamo" in modules and _is_under_compile(modules["torch"]):
            return modules["torch"].compiler.disable(function)(*arguments, **keywords)
        return function(*arguments, **keywords)

    return cast(F, entry)
