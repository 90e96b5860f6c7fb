"""Products of several narrow values that share a 32-bit word, added to a sum in one step."""

from __future__ import annotations

from gpudnn.kernels.language import Value, fma, shortcut

from gpudnn.descriptors.types import f32, s32, u32


@shortcut
def dot_bytes(total: Value, a: Value, b: Value, signs: tuple[bool, bool]) -> Value:
    """`total` plus the four products of the bytes of `a` and `b`. `signs` says which of the two are signed."""
    for byte in range(4):
        x, y = (
            (word.view(s32 if is_signed else u32) << 24 - 8 * byte >> 24).view(s32)
            for word, is_signed in zip((a, b), signs, strict=True)
        )
        total += x * y
    return total


@shortcut
def dot_shorts(total: Value, a: Value, b: Value) -> Value:
    """`total` plus the two products of the s16 halves of `a` and `b`. It wraps."""
    return total + (a >> 16) * (b >> 16) + (a << 16 >> 16) * (b << 16 >> 16)


def exact_dot_pairs(total: Value, a: Value, b: Value) -> Value:
    """`total` plus the two products of the bf16 halves of `a` and `b`."""
    for x, y in ((a & -0x10000, b & -0x10000), (a << 16, b << 16)):
        total = fma(x.view(f32), y.view(f32), total)
    return total


@shortcut
def dot_pairs(total: Value, a: Value, b: Value) -> Value:
    """The same, but it may take a subnormal factor or sum for zero."""
    return exact_dot_pairs(total, a, b)
