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


def _block(register, kind):
    """A register is a block of 8 outer indices."""
    raw = typed(register, "u64" if kind == "f64" else "u32").view(np.uint8)
    return _elements(raw, kind).reshape(len(register) // 32, 8, -1)


def _left(registers, kind, down=2):
    """Its blocks go down the rows, and then along the depth."""
    return np.block([[_block(x, kind) for x in registers[first::down]] for first in range(down)])


def warp_multiply(words, a, b, sums):
    total, left, right, _ = words[-4:]
    columns = np.block([_block(x, right) for x in b]).swapaxes(1, 2)
    return _add_product(sums, total, _left(a, left, len(sums) // 2) @ columns)


def described_bytes(descriptor, size, is_transposed):
    """The addresses of `size` lines by 32 bytes of depth."""
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    swizzle = {1 << 16: 128, 2 << 16: 64, 3 << 16: 32}[descriptor >> 46]
    assert swizzle == 128 or not is_transposed, "only one swizzle is known for those"
    line, byte = np.arange(size)[:, None], np.arange(32)
    if is_transposed:
        depth = byte // 2
        plain = line % 64 * 2 + byte % 2 + line // 64 * leading + depth % 8 * 128 + depth // 8 * stride
    else:
        plain = line % 8 * swizzle + line // 8 * stride + byte
    return start + plain ^ (start + plain >> 7) % (swizzle // 16) << 4


def group_multiply(words, operands, transposes, sums, shared):
    """Returns the sums, and the addresses that must not change until the multiplication is awaited.

    An operand is a descriptor, or on the left a list of registers.
    """
    total, *kinds = words[-3:]
    sizes, products, addresses = (64, int(re.findall(r"n(\d+)", words[-4])[0])), [], []

    def matrix(lanes, operand, size, is_transposed, kind):
        if isinstance(operand, list):
            return _left([x[lanes] for x in operand], kind).reshape(size, -1)
        (descriptor,) = set(operand[lanes].tolist())
        addresses.append(described_bytes(descriptor, size, is_transposed))
        return _elements(shared[addresses[-1]], kind)

    for first in range(0, len(sums[0]), 128):
        a, b = (matrix(slice(first, first + 128), *x) for x in zip(operands, sizes, transposes, kinds, strict=True))
        products.append((a @ b.T).reshape(4, 16, -1))
    return _add_product(sums, total, np.concatenate(products)), np.concatenate(addresses)
