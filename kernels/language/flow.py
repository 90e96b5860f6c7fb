"""Where a lane stands, and what it may skip."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gpudnn.kernels.language.target import builder, current_target, shortcut
from gpudnn.kernels.language.value import Truth, Value

from gpudnn.descriptors.types import INDEX


def group_id() -> Value:
    """The number of this work-group. On a CPU a group has one lane, and a thread runs many groups in turn."""
    group = Value(current_target().group_id(), INDEX)
    return group + Value(builder().function.args[-1], INDEX) if current_target().is_split else group


def lane_id() -> Value:
    return Value(current_target().lane_id(), INDEX)


def barrier() -> None:
    """Wait for every lane of the work-group, and see what they wrote to shared memory."""
    current_target().barrier()


@shortcut
def settled(value: Value) -> Value:
    """The value, as a hint that no later load should be scheduled before it is computed."""
    return value


def when(condition: Truth, action: Callable[[], Any]) -> None:
    """`if condition: action()`, for inlined code."""
    if isinstance(condition, Value):
        with builder().if_then(condition.ir):
            action()
    elif condition:
        action()


def either(condition: Truth, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    """`then() if condition else otherwise()`, for inlined code. Unlike `select`, it computes only one of the two."""
    if not isinstance(condition, Value):
        return then() if condition else otherwise()
    emit, arrivals = builder(), []
    with emit.if_else(condition.ir) as branches:
        for branch, compute in zip(branches, (then, otherwise), strict=True):
            with branch:
                arrivals.append((compute(), emit.block))
    results, blocks = zip(*arrivals, strict=True)

    def merged(*ways: Any) -> Any:
        if isinstance(ways[0], list):
            return list(map(merged, *ways))
        if not hasattr(ways[0], "ir"):
            return None
        register = emit.phi(ways[0].ir.type)
        for way, block in zip(ways, blocks, strict=True):
            register.add_incoming(way.ir, block)
        return ways[0].like(register)

    return merged(*results)
