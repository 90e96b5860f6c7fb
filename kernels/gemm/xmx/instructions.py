"""The builtins of cl_intel_subgroups and cl_intel_subgroup_matrix_multiply_accumulate."""

from __future__ import annotations

from typing import Any

from gpudnn.kernels.language import Pointer, Value, current_target, shortcut

from gpudnn.descriptors.types import DataType, s32, u8, u32

FRAGMENT = 8  # rows of the left factor that one instruction takes
STEP_WORDS = 8  # its depth


def _builtin(name: str, parameters: str, dtype: DataType, *operands: Value | Pointer) -> Value:
    """`parameters` is their mangled form."""
    target: Any = current_target()
    returns, registers = target.llvm_type(dtype, FRAGMENT), [x.ir for x in operands]
    return Value(target.builtin(f"_Z{len(name)}{name}{parameters}", returns, registers, "convergent"), dtype, FRAGMENT)


def _mangled(*letters: str) -> str:
    """Vectors of these types. C++ spells a repeated one as a reference to its first use."""
    seen = list(dict.fromkeys(letters))
    return "".join(f"Dv8_{x}" if letters.index(x) == i else ("S_", "S0_")[seen.index(x)] for i, x in enumerate(letters))


def block_read(start: Pointer) -> Value:
    """Element `i` of a work-item is `start[i * size + number]`, for its number in a sub-group of that size."""
    suffix, letter = ("", "j") if start.dtype is u32 else ("_us", "t")
    return _builtin(f"intel_sub_group_block_read{suffix}{FRAGMENT}", f"PU3AS1K{letter}", start.dtype, start)


@shortcut
def multiply_fragments(left: Value, right: Value, total: Value, types: tuple[DataType, DataType]) -> Value:
    """`total + left @ right`, by a whole sub-group.

    A work-item holds one column of `right` and of `total`, and a share of each row of `left`: a word in a sub-group
    of 8, and half of one in a sub-group of 16.
    """
    names = "_".join(str(dtype).replace("s8", "i8") for dtype in types)
    name = f"intel_sub_group_{names}_matrix_mad_k{32 * STEP_WORDS // types[0].bits}"
    letters = ("jt" if types[0] is u8 else "is")[left.dtype is not u32], "ij"[types[1] is u8], "fi"[total.dtype is s32]
    return _builtin(name, _mangled(*letters), total.dtype, left, right, total)
