"""What may be fused into a primitive: post-ops and quantization."""

from __future__ import annotations

import math
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np

from gpudnn.descriptors.formula import Formula

Number = int | float
NUMBER_TYPES = (int, float, np.integer, np.floating, np.bool_)


def plain(value: Any) -> Any:
    """A NumPy scalar as a Python number, since all numbers promote alike. Anything else as it is."""
    if isinstance(value, np.generic) and value.dtype.kind in "biufV":
        return float(value) if value.dtype.kind == "f" else value.item()  # type: ignore[arg-type]
    return value


class PostOp(NamedTuple):
    """One step of a post-op chain; `dnn.post` makes them. Each operand is a number, an array or a `Desc`."""

    name: str
    operands: tuple[Any, ...] = ()
    formula: Formula | None = None  # of a custom post-op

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
            name, value = field.name, plain(getattr(self, field.name))
            if not isinstance(value, Number):
                if not hasattr(value, "shape"):
                    raise TypeError(f"{name} must be a number or an array, got {type(value).__name__}")
            elif not math.isfinite(value) or (name == "dst_scale" and value == 0):
                raise ValueError(f"{name} must be finite{' and not 0' * (name == 'dst_scale')}, got {value}")
            elif name.endswith("zero_point"):
                if value != int(value) or abs(value) >= 2**31:
                    raise ValueError(f"{name} must be a 32-bit integer, got {value}")
                value = int(value)
            vars(self)[name] = value
