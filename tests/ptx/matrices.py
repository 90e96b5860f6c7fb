"""The instructions in which the lanes of a warp, or of four, hold a matrix between them."""

import re

import numpy as np

from ptx.arithmetic import TYPES, typed, untyped


def _elements(raw, kind):
    """Bytes as numbers. TF32 ignores the low 13 bits of an f32."""
    raw = np.ascontiguousarray(raw)
    return ((raw.view(np.uint32) >> 13 << 13).view(np.float32) if kind == "tf32" else raw.view(TYPES[kind])).astype(
        np.float64
    )


def _add_product(sums, kind, product):
    """`product` is (warp, 16 rows, columns). For every 8 columns a lane has two neighbours, and the two 8 rows down."""
    warp, lane = divmod(np.arange(len(sums[0])), 32)
    shares = (product[warp, lane // 4 + i // 2 % 2 * 8, i // 4 * 8 + lane % 4 * 2 + i % 2] for i in range(len(sums)))
    return [
        untyped((typed(total, kind) + share).astype(TYPES[kind])) for total, share in zip(sums, shares, strict=True)
    ]


def load_matrices(lines, transposes):
    """From the 16 bytes at each lane's address to its four registers."""
    blocks = lines.view(np.uint16).reshape(-1, 4, 8, 8)
    words = np.ascontiguousarray(blocks.swapaxes(2, 3) if transposes else blocks).view(np.uint32)
    return [untyped(words[:, block].ravel()) for block in range(4)]


def store_matrices(registers, transposes):
    """From each lane's four registers to the 16 bytes at its address."""
    words = np.stack([typed(x, "u32").reshape(-1, 32) for x in registers], 1)
    blocks = words.view(np.uint16).reshape(-1, 4, 8, 8)
    return np.ascontiguousarray(blocks.swapaxes(2, 3) if transposes else blocks).view(np.uint8).reshape(-1, 16)


def warp_multiply(words, a, b, sums):
    """Each register is a block of 8 outer indices. Those of `a` go down the rows, and then along the depth."""

    def block(register, kind):
        raw = typed(register, "u64" if kind == "f64" else "u32").view(np.uint8)
        return _elements(raw, kind).reshape(len(register) // 32, 8, -1)

    (total, left, right, _), down = words[-4:], len(sums) // 2
    rows = np.block([[block(x, left) for x in a[first::down]] for first in range(down)])
    return _add_product(sums, total, rows @ np.block([block(x, right) for x in b]).swapaxes(1, 2))


def described_bytes(descriptor, size, is_transposed):
    """The addresses of `size` lines by 32 bytes of depth, in the 128-byte swizzle."""
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    assert descriptor >> 46 == 1 << 16, "only the 128-byte swizzle is known"
    line, byte = np.arange(size)[:, None], np.arange(32)
    if is_transposed:
        depth = byte // 2
        plain = line % 64 * 2 + byte % 2 + line // 64 * leading + depth % 8 * 128 + depth // 8 * stride
    else:
        plain = line % 8 * 128 + line // 8 * stride + byte
    return start + plain ^ (start + plain >> 7 & 7) << 4


def group_multiply(words, descriptors, transposes, sums, shared):
    """Returns the sums, and the addresses that must not change until the multiplication is awaited."""
    total, *kinds = words[-3:]
    sizes, products, addresses = (64, int(re.findall(r"n(\d+)", words[-4])[0])), [], []
    for first in range(0, len(sums[0]), 128):
        assert all(len(set(x[first : first + 128])) == 1 for x in descriptors)
        where = [described_bytes(int(x[first]), *rest) for x, *rest in zip(descriptors, sizes, transposes, strict=True)]
        a, b = (_elements(shared[at], kind) for at, kind in zip(where, kinds, strict=True))
        products.append((a @ b.T).reshape(4, 16, -1))
        addresses += where
    return _add_product(sums, total, np.concatenate(products)), np.concatenate(addresses)
