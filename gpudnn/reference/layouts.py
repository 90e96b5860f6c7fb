"""Where each element of a tensor lies in memory, by oneDNN's addressing rule, and the bytes that result."""

from __future__ import annotations

from typing import Any

import numpy as np

from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.types import f4_e3m0
from gpudnn.reference.conversion import convert, decode
from gpudnn.reference.values import Array

# No NumPy type has these codes, so they are looked up.
_E3M0 = np.array([sign * decode(code, f4_e3m0) for sign in (1, -1) for code in range(8)], np.float32)


def offsets(desc: Desc) -> Array:
    """Each logical element's distance from the first, in elements. Negative strides give negative offsets."""
    index = list(np.indices(desc.shape, np.int64, sparse=True))
    total, step = np.zeros(desc.shape, np.int64), 1
    for size, axis in reversed(desc.blocks):
        index[axis], within = np.divmod(index[axis], size)
        total += within * step
        step *= size
    for tile, stride in zip(index, desc.strides, strict=True):
        total += tile * stride
    return total


def pack(values: Any, desc: Desc) -> Array:
    """The `desc.nbytes` bytes that hold `values`, from the lowest address on. Padding and gaps are zero."""
    stored, dtype = np.asarray(values), desc.dtype
    if stored.dtype != dtype.dtype or dtype is f4_e3m0:
        stored = convert(stored, dtype)
    if dtype is f4_e3m0:
        codes = np.searchsorted(_E3M0[:8], np.abs(stored)) + 8 * np.signbit(stored)
    else:
        codes = stored.view(_code_type(desc))
    cells = np.zeros(desc.nbytes * 8 // dtype.bits, _code_type(desc))
    cells[_cells(desc)] = codes
    return cells[::2] & 15 | cells[1::2] << 4 if dtype.bits == 4 else cells.view(np.uint8)


def unpack(raw: Any, desc: Desc) -> Array:
    """The logical values in `raw`, which is `bytes` or an array of uint8, as an array of `desc.dtype.dtype`."""
    cells = np.frombuffer(bytes(memoryview(raw)), _code_type(desc))
    if desc.dtype.bits == 4:
        cells = np.stack([cells & 15, cells >> 4], axis=1).ravel()
    codes = np.asarray(cells[_cells(desc)])
    return np.asarray(_E3M0[codes]) if desc.dtype is f4_e3m0 else codes.view(desc.dtype.dtype)


def _cells(desc: Desc) -> Array:
    return offsets(desc) - desc.span[0]


def _code_type(desc: Desc) -> np.dtype[Any]:
    return np.dtype(f"uint{max(desc.dtype.bits, 8)}")
