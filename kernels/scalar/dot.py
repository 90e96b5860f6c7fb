"""Products of several narrow values that share a 32-bit word, added to a sum in one step."""

from __future__ import annotations

from gpudnn.descriptors.types import s32, u32
from gpudnn.kernels.language import Value, shortcut


@shortcut
def dot_bytes(total: Value, a: Value, b: Value, signs: tuple[bool, bool]) -> Value:
    """`total` plus the four products of the bytes of `a` and `b`. `signs` says which of the two are signed."""
    for byte in range(4):
        x, y = ((word.view(s32 if is_signed else u32) << 24 - 8 * byte >> 24).view(s32) for word, is_signed in zip((a, b), signs, strict=True))
        total += x * y
    return total
