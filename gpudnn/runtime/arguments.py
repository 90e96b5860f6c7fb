"""Launch arguments as a block of bytes, with eight for each."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Mapping
from typing import Any

from gpudnn.descriptors.numbers import Number, Scalar
from gpudnn.descriptors.types import f32, f64, u64
from gpudnn.kernels.language import Launch
from gpudnn.kernels.language.records import Buffer

Word = tuple[str, Any]  # a format of the `struct` module, and a number or a `Buffer`


def words_of(launch: Launch) -> list[Word]:
    """Narrower values fill the low bytes of their word."""
    formats = {f32: "f4x", f64: "d", u64: "Q"}
    kinds = launch.kernel.slots
    return [
        ("Q" if kind.space else formats.get(kind.dtype, "q"), x)
        for kind, x in zip(kinds, launch.arguments, strict=True)
    ]


class Arguments:
    """The numbers are settled once, and each call adds its addresses and scalars."""

    def __init__(self, words: Iterable[Word]) -> None:
        formats, values = zip(*words, strict=True)
        self._pack, self._values = struct.Struct("<" + "".join(formats)).pack, list(values)
        self._buffers = [(position, x.name, x.offset) for position, x in enumerate(values) if isinstance(x, Buffer)]
        self.scalars = [(position, x) for position, x in enumerate(values) if isinstance(x, Scalar)]

    def pack(self, addresses: Mapping[str, int], numbers: Mapping[str, Number] = {}) -> bytes:
        values = self._values.copy()
        for position, name, offset in self._buffers:
            values[position] = addresses[name] + offset
        for position, scalar in self.scalars:
            values[position] = scalar.value(numbers[scalar.name])
        return self._pack(*values)
