"""Branches on a whole vector, which keep the rare cases of a function out of its common path."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gpudnn.kernels.language import Value, either, select, shuffle
from gpudnn.kernels.language.target import builder


def any_lane(mask: Value) -> Value:
    while mask.width > 1:
        half = (mask.width + 1) // 2
        mask = shuffle([mask], range(half)) | shuffle([mask], range(mask.width - half, mask.width))
    return mask


def rarely(mask: Value, rare: Callable[[], list[Value]], common: list[Value]) -> Any:
    """`rare()` in the lanes of `mask`, and `common` in the others, so no lane's result depends on its neighbours."""

    def mixed() -> list[Value]:
        return [select(mask, a, b) for a, b in zip(rare(), common, strict=True)]

    return either(any_lane(mask), mixed, lambda: common)


def while_any(condition: Callable[..., Value], step: Callable[..., list[Value]], *start: Value) -> list[Value]:
    """Replaces the values by `step(*values)` until `condition(*values)` holds in no lane."""
    emit = builder()
    entry, (test, body, done) = emit.block, (emit.append_basic_block(name) for name in ("test", "body", "done"))
    emit.branch(test)
    emit.position_at_end(test)
    values = [x.like(emit.phi(x.ir.type)) for x in start]
    emit.cbranch(any_lane(condition(*values)).ir, body, done)
    emit.position_at_end(body)
    for value, first, following in zip(values, start, step(*values), strict=True):
        value.ir.add_incoming(first.ir, entry)
        value.ir.add_incoming(following.ir, emit.block)
    emit.branch(test)
    emit.position_at_end(done)
    return values
