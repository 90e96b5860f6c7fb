"""Keeps `torch.compile` out of gpudnn's own Python, without importing torch."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from sys import modules
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


def is_traced() -> bool:
    """Where torch has given up tracing a frame, it still traces those that the frame calls."""
    if "torch._dynamo" not in modules:
        return False
    torch = modules["torch"]
    return bool(torch.compiler.is_dynamo_compiling() or torch._C._dynamo.eval_frame.get_eval_frame_callback())


def outside_trace(function: F) -> F:
    """For a function that asks `is_traced` itself, to save the cost of the decorator."""
    return cast(F, modules["torch"].compiler.disable(function))


def untraced(function: F) -> F:
    """`torch.compile` breaks its graph at `function`, and runs it and all that it calls as plain Python.

    Tracing would swap the arrays, NumPy's too, for stand-ins whose addresses mean nothing.
    """

    @wraps(function)
    def entry(*arguments: Any, **keywords: Any) -> Any:
        return (outside_trace(function) if is_traced() else function)(*arguments, **keywords)

    return cast(F, entry)
