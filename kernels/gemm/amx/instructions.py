"""AMX's instructions. There are eight tile registers, each of 16 rows of 16 words.

They are inline assembly, because LLVM's intrinsics for them change from version to version.
"""

from __future__ import annotations

from gpudnn.kernels.language import Index, Pointer, Value, constant, index, private_memory, shortcut
from gpudnn.kernels.language.target import builder
from llvmlite import ir

from gpudnn.descriptors.types import DataType, bf16, s8, u8

SIDE = 16  # of a tile register


def _emit(text: str, *operands: Value | Pointer) -> None:
    registers = [x.ir for x in operands]
    signature = ir.FunctionType(ir.VoidType(), [x.type for x in registers])
    builder().asm(signature, text, "r," * len(registers) + "~{memory}", registers, side_effect=True)


@shortcut
def configure_tiles() -> None:
    """Gives this thread's registers their full size. Another library may have left them with another."""
    palette, row_bytes, rows = [1] + [0] * 15, [4 * SIDE, 0] * 8 + [0] * 16, [SIDE] * 8 + [0] * 8
    settings = private_memory(u8, 64)
    settings.store(0, constant(palette + row_bytes + rows, u8))
    _emit("ldtilecfg ($0)", settings)


@shortcut
def release_tiles() -> None:
    """Spares the operating system from saving them at each context switch."""
    _emit("tilerelease")


@shortcut
def zero_tile(tile: int) -> None:
    _emit(f"tilezero %tmm{tile}")


@shortcut
def load_tile(tile: int, words: Pointer, pitch: Index, is_streamed: bool) -> None:
    """Streamed words are the first to leave the L1 cache."""
    _emit(f"tileloadd{'t1' * is_streamed} ($0,$1), %tmm{tile}", words, index(4 * pitch))


@shortcut
def store_tile(tile: int, words: Pointer, pitch: int) -> None:
    _emit(f"tilestored %tmm{tile}, ($0,$1)", words, index(4 * pitch))


@shortcut
def multiply_tiles(total: int, left: int, right: int, types: tuple[DataType, DataType]) -> None:
    """`total += left @ right`, where the product of two words is the dot product of what they hold.

    A bf16 factor or sum that is subnormal counts as zero.
    """
    name = "tdpbf16ps" if types[0] is bf16 else "tdpb{}{}d".format(*("us"[dtype is s8] for dtype in types))
    _emit(f"{name} %tmm{right}, %tmm{left}, %tmm{total}")
