"""Scales and zero points as links of a chain."""

from __future__ import annotations

from typing import Any

from gpudnn.descriptors.attributes import Number, Quant
from gpudnn.descriptors.desc import Desc, Shape
from gpudnn.descriptors.types import as_type
from gpudnn.kernels.epilogue.output import Link
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.math.ops import OPS
from gpudnn.primitives.base import Primitive, describe_numbers


class Quantized(Primitive):
    """A primitive that takes `quant=`, when it is made and at each call."""

    def _take_quant(self, quant: Quant | None) -> None:
        self._numbers = {"quant": None if quant is None else describe_numbers("quant", quant, {})}

    def _quant_value(self, name: str, shape: Shape) -> Operand | Number | None:
        """One field of `quant`, or None where it changes nothing."""
        given, is_scale = getattr(self._numbers.get("quant"), name, None), name.endswith("scale")
        if given is None or (isinstance(given, Number) and given == int(is_scale)):
            return None
        if isinstance(given, Desc) and given.dtype.is_float and not is_scale:
            raise TypeError(f"{name} must hold integers, got {given.dtype}")
        return self._operand(name, float(given) if is_scale and isinstance(given, Number) else given, shape, True)

    def _quant_links(self, shape: Shape, **steps: str) -> list[Link]:
        """For each field, the op that applies it."""
        values = {name: self._quant_value(name, shape) for name in steps}
        return [Link(OPS[steps[name]], (value,), False) for name, value in values.items() if value is not None]

    def _quantizing_links(self, shape: Shape, dtype: Any, dst: Desc | None) -> list[Link]:
        """ONNX's order: divide, round, add the zero point. The store then saturates."""
        stored = dst.dtype if isinstance(dst, Desc) else None if dtype is None else as_type(dtype)
        shift = self._quant_links(shape, dst_zero_point="add")
        rounding = [Link(OPS["round"])] if shift and stored and not stored.is_float else []
        return self._quant_links(shape, dst_scale="div") + rounding + shift
