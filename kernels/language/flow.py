"""Where a work-item stands, how it meets the others, and its branches."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gpudnn.kernels.language.target import builder, current_target, shortcut
from gpudnn.kernels.language.value import Truth, Value, register_bits, vector

from gpudnn.descriptors.types import INDEX, u32, u64


def group_id() -> Value:
    """The number of this work-group. On a CPU a group has one work-item, and a thread runs many groups in turn."""
    group = Value(current_target().group_id(), INDEX)
    return group + Value(builder().function.args[-1], INDEX) if current_target().is_split else group


def work_item_id() -> Value:
    """The number of this work-item in its work-group."""
    return Value(current_target().work_item_id(), INDEX)


def barrier() -> None:
    """Wait for every work-item of the work-group, and see what they wrote to shared memory."""
    current_target().barrier()


def exchange(value: Value, distance: int) -> Value:
    """What the work-item whose number differs in the bit `distance` holds. The whole sub-group must get here."""
    if value.width > 1:
        return vector([exchange(lane, distance) for lane in value.lanes()])
    if register_bits(value.dtype) < 32:
        return exchange(value.cast(u32), distance).cast(value.dtype)
    if register_bits(value.dtype) > 32:
        low, high = (exchange((value.view(u64) >> shift).cast(u32), distance).cast(u64) for shift in (0, 32))
        return (low | high << 32).view(value.dtype)
    return Value(current_target().exchange(value.view(u32).ir, distance), u32).view(value.dtype)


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
