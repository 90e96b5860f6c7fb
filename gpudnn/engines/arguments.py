"""A launch's arguments as a block of bytes, with eight for each."""

from __future__ import annotations

import struct
from collections.abc import Mapping

from gpudnn.descriptors.types import f32, f64, u64
from gpudnn.kernels.language import Launch
from gpudnn.kernels.language.records import Buffer, slots


class Words:
    """The numbers are settled once, and each call adds the addresses. Narrower values fill the low bytes."""

    def __init__(self, launch: Launch) -> None:
        codes = {f32: "f4x", f64: "d", u64: "Q"}
        kinds = slots(launch.kernel.structure)
        self._pack = struct.Struct("<" + "".join("Q" if kind.space else codes.get(kind.dtype, "q") for kind in kinds)).pack
        self._values = list(launch.arguments)
        self._buffers = [(position, x.name) for position, x in enumerate(launch.arguments) if isinstance(x, Buffer)]

    def pack(self, addresses: Mapping[str, int]) -> bytes:
        values = self._values.copy()
        for position, name in self._buffers:
            values[position] = addresses[name]
        return self._pack(*values)
