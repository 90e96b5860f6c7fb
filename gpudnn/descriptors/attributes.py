"""What may be fused into a primitive: post-ops and quantization."""

from __future__ import annotations

import sys
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from gpudnn.descriptors.expression import Expression
from gpudnn.descriptors.numbers import NUMBER_TYPES, Number, plain


class PostOp(NamedTuple):
    """One step of a post-op chain; `dnn.post` makes them. Each operand is a number, an array or a `Desc`."""

    name: str
    operands: tuple[Any, ...] = ()
    formula: Expression | None = None  # of a custom post-op, whose tensor leaves are the running value and `operands`

    def __repr__(self) -> str:
        shown = (
            repr(x) if isinstance(x, NUMBER_TYPES) else f"<{tuple(getattr(x, 'shape', ()))}>" for x in self.operands
        )
        return f"{self.name}({', '.join(shown)})"


@dataclass(frozen=True)
class Quant:
    """Scales and zero points: a stored value `q` stands for `scale * (q - zero_point)`.

    Each is a number or an array (a `Desc`, when making a primitive). A 1-D array has one value per channel.
    """

    src_scale: Any = 1
    weights_scale: Any = 1
    dst_scale: Any = 1
    src_zero_point: Any = 0
    dst_zero_point: Any = 0

    def __post_init__(self) -> None:
        for field in fields(self):
            vars(self)[field.name] = _checked(field.name, plain(getattr(self, field.name)))


def _checked(name: str, value: Any) -> Any:
    """One field of a `Quant`."""
    if not isinstance(value, Number):
        if not hasattr(value, "shape"):
            raise TypeError(f"{name} must be a number or an array, got {type(value).__name__}")
        return value
    if name.endswith("zero_point"):
        if not -(2**31) <= value < 2**31 or value != int(value):
            raise ValueError(f"{name} must be a 32-bit integer, got {value}")
        return int(value)
    if not abs(value) <= sys.float_info.max:
        raise ValueError(f"{name} must be finite, got {value}")
    if name == "dst_scale" and value == 0:
        raise ValueError("dst_scale must not be 0")
    return value
