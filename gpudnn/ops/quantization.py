"""Scales and zero points as steps of a chain."""

from __future__ import annotations

from typing import Any

from gpudnn.descriptors.attributes import Quant
from gpudnn.descriptors.desc import Desc, Shape
from gpudnn.descriptors.numbers import Number
from gpudnn.ops.arithmetic import Term
from gpudnn.ops.chain import Chain

_STEPS = {"src_zero_point": "sub", "src_scale": "mul", "weights_scale": "mul", "dst_scale": "div"}


def quant_field(quant: Quant | None, name: str) -> Any:
    """One field, or None where it changes nothing."""
    if quant is not None and not isinstance(quant, Quant):
        raise TypeError(f"quant must be a dnn.Quant, got {quant!r}")
    given, is_scale = getattr(quant, name, None), name.endswith("scale")
    if isinstance(given, Desc) and given.dtype.is_float and not is_scale:
        raise TypeError(f"{name} must hold integers, got {given.dtype}")
    return None if isinstance(given, Number) and given == int(is_scale) else given


def _term(chain: Chain, quant: Quant | None, name: str, shape: Shape) -> Term | None:
    given = quant_field(quant, name)
    if isinstance(given, Number) and name.endswith("scale"):
        given = float(given)
    return None if given is None else chain.operand(name, given, shape, is_per_channel=True, is_typed=False)


def dequantized(chain: Chain, x: Term, quant: Quant | None, shape: Shape, *names: str) -> Term:
    """`x` after the steps of these fields."""
    chain.is_quantized = quant is not None
    for name in names:
        if operand := _term(chain, quant, name, shape):
            x = chain.apply(_STEPS[name], x, operand)
    return x


def quantized(chain: Chain, x: Term, quant: Quant | None, shape: Shape) -> Term:
    """ONNX's order: divide, round, add the zero point. The store then saturates."""
    x, stored = dequantized(chain, x, quant, shape, "dst_scale"), chain.requested_type
    if zero_point := _term(chain, quant, "dst_zero_point", shape):
        x = chain.apply("add", chain.apply("round", x) if stored and not stored.is_float else x, zero_point)
    return x
