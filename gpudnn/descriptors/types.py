"""Element types: NumPy's real types and the narrow ones of oneDNN."""

from __future__ import annotations

import importlib
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Literal

import numpy as np


@dataclass(frozen=True, eq=False, repr=False)
class DataType:
    """How one element is stored. The constants `dnn.f32`, `dnn.bf16`, `dnn.u8`, ... are its only instances."""

    name: str
    numpy_name: str | None
    kind: Literal["float", "signed", "unsigned", "bool"]
    bits: int
    exponent: int = 0
    mantissa: int = 0
    # What the topmost codes of a float mean: infinity and NaN as in IEEE 754, one NaN, or ordinary numbers.
    specials: Literal["ieee", "nan", "none"] = "ieee"

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> str:
        return self.name

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_native(self) -> bool:
        """Whether NumPy has this type without ml_dtypes."""
        return self in _NATIVE

    @property
    def lowest(self) -> int:
        """The least value of an integer type."""
        return -(1 << self.bits - 1) if self.kind == "signed" else 0

    @property
    def highest(self) -> int:
        """The greatest value of an integer type."""
        return 1 if self.kind == "bool" else (1 << self.bits - (self.kind == "signed")) - 1

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        """The NumPy type that holds these values, one to an element. f4_e3m0 has none of its own, and gets float32."""
        if self.numpy_name and not self.is_native:
            return np.dtype(getattr(importlib.import_module("ml_dtypes"), self.numpy_name))
        return np.dtype(self.numpy_name or "float32")

    def nbytes(self, elements: int) -> int:
        return -(-elements * self.bits // 8)


f64 = DataType("f64", "float64", "float", 64, 11, 52)
f32 = DataType("f32", "float32", "float", 32, 8, 23)
f16 = DataType("f16", "float16", "float", 16, 5, 10)
bf16 = DataType("bf16", "bfloat16", "float", 16, 8, 7)
f8_e5m2 = DataType("f8_e5m2", "float8_e5m2", "float", 8, 5, 2)
f8_e4m3 = DataType("f8_e4m3", "float8_e4m3fn", "float", 8, 4, 3, "nan")
e8m0 = DataType("e8m0", "float8_e8m0fnu", "float", 8, 8, 0, "nan")
f4_e2m1 = DataType("f4_e2m1", "float4_e2m1fn", "float", 4, 2, 1, "none")
f4_e3m0 = DataType("f4_e3m0", None, "float", 4, 3, 0, "none")
s64 = DataType("s64", "int64", "signed", 64)
s32 = DataType("s32", "int32", "signed", 32)
s16 = DataType("s16", "int16", "signed", 16)
s8 = DataType("s8", "int8", "signed", 8)
s4 = DataType("s4", "int4", "signed", 4)
u64 = DataType("u64", "uint64", "unsigned", 64)
u32 = DataType("u32", "uint32", "unsigned", 32)
u16 = DataType("u16", "uint16", "unsigned", 16)
u8 = DataType("u8", "uint8", "unsigned", 8)
u4 = DataType("u4", "uint4", "unsigned", 4)
boolean = DataType("boolean", "bool", "bool", 8)

# These exist only inside kernels. An index has 32 bits where that reaches every element.
INDEX = DataType("INDEX", None, "signed", 64)
MASK = DataType("MASK", None, "bool", 1)
TENSOR_MAP = DataType("TENSOR_MAP", None, "unsigned", 64)  # the address of one
s128 = DataType("s128", None, "signed", 128)
s256 = DataType("s256", None, "signed", 256)

_NATIVE = (boolean, u8, s8, u16, s16, u32, s32, u64, s64, f16, f32, f64)
ALL_TYPES = (*_NATIVE, bf16, f8_e5m2, f8_e4m3, e8m0, f4_e2m1, f4_e3m0, s4, u4)
UNSIGNED = {4: u4, 8: u8, 16: u16, 32: u32, 64: u64}
SIGNED = {4: s4, 8: s8, 16: s16, 32: s32, 64: s64}
WIDE = {128: s128, 256: s256}
BY_NUMPY_NAME = {dtype.numpy_name: dtype for dtype in ALL_TYPES if dtype.numpy_name}


def as_type(dtype: Any) -> DataType:
    """The type named by one of the constants, or by anything that `numpy.dtype` takes."""
    if isinstance(dtype, DataType):
        return dtype
    if isinstance(dtype, str) and dtype in BY_NUMPY_NAME:
        return BY_NUMPY_NAME[dtype]
    with suppress(TypeError, KeyError):
        if dtype is not None:  # which NumPy would take for float64
            return BY_NUMPY_NAME[np.dtype(dtype).name]
    raise TypeError(f"{dtype!r} is not a supported type: expected a real NumPy type or one like dnn.bf16")


@cache
def promote(a: DataType, b: DataType) -> DataType:
    """NumPy's promotion, extended to the narrow types: one wins if it holds all of the other, else f32 does."""
    if a is b:
        return a
    if a.is_native and b.is_native:
        return as_type(np.promote_types(a.dtype, b.dtype))
    for wide, narrow in ((a, b), (b, a)):
        if holds(wide, narrow):
            return wide
    a, b = (t if t.is_native else f32 if t.is_float else SIGNED[8] if t.lowest else u8 for t in (a, b))
    return promote(a, b)


def holds(wide: DataType, narrow: DataType) -> bool:
    """Whether every value of `narrow` is a value of `wide`."""
    if wide is narrow:
        return True
    if not wide.is_float:
        return not narrow.is_float and wide.lowest <= narrow.lowest and narrow.highest <= wide.highest
    if not narrow.is_float:
        return wide.bits > 4 and wide is not e8m0 and max(narrow.highest, -narrow.lowest) <= 2 << wide.mantissa
    return (
        wide.bits > narrow.bits
        and wide.exponent >= narrow.exponent
        and wide.mantissa >= narrow.mantissa
        and wide is not e8m0
    )
