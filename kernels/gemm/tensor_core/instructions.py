"""All of the PTX that the tensor-core kernel uses.

Shared memory holds lines of 128 bytes. The 16-byte chunks of each are swizzled by the line's number, so that the same
chunk of eight lines covers every bank.
"""

from __future__ import annotations

from collections.abc import Sequence

from gpudnn.kernels.language import Index, Pointer, Truth, Value, index, work_item_id
from gpudnn.kernels.language.ptx import ptx
from gpudnn.kernels.language.target import builder, current_target
from llvmlite import ir

from gpudnn.descriptors.types import DataType, bf16, f8_e4m3, f8_e5m2, f16, f32, s8, u8, u32

LINE_BYTES, CHUNK_BYTES = 128, 16
SLAB_BYTES = 64 * LINE_BYTES
SWIZZLE_BYTES = 8 * LINE_BYTES  # the pattern repeats after this many, and must start at a multiple of them
_SWIZZLES = {128: 1, 64: 2, 32: 3}
_TYPES = {bf16: "bf16", f16: "f16", f32: "tf32", s8: "s8", u8: "u8", f8_e4m3: "e4m3", f8_e5m2: "e5m2"}


def word(x: Index) -> Value:
    return index(x).cast(u32)


def registers(first: int, count: int) -> str:
    return "{" + ", ".join(f"${i}" for i in range(first, first + count)) + "}"


def dynamic_shared_memory() -> Value:
    """The address of the work-group memory that the launch asked for, rounded up for the swizzle."""
    module = builder().module
    array = module.globals.get("dynamic") or ir.GlobalVariable(
        module, ir.ArrayType(ir.IntType(8), 0), "dynamic", addrspace=3
    )
    array.align = 16
    return index(Value(builder().ptrtoint(array, ir.IntType(32)), u32)) + (SWIZZLE_BYTES - 1) & -SWIZZLE_BYTES


def shared_array(dtype: DataType, address: Index) -> Pointer:
    element = current_target().llvm_type(dtype)
    own = builder().inttoptr(word(address).ir, element.as_pointer(3))
    return Pointer(builder().addrspacecast(own, element.as_pointer()), dtype, "shared")


def swizzled(line: Index, chunk: Index) -> Index:
    return line * LINE_BYTES + (chunk ^ line & 7) * CHUNK_BYTES


def copy_async(to: Index, source: Pointer, size: Index, is_reused: bool, nbytes: int = CHUNK_BYTES) -> None:
    """Start copying 4, 8 or 16 bytes. Only `size` are read, and the rest become zero. What is reused stays in L1."""
    text = f"cp.async.{'ca' if is_reused or nbytes < CHUNK_BYTES else 'cg'}.shared.global [$0], [$1], {nbytes}, $2;"
    ptx(text, [], word(to), source.address(), word(size), is_pure=False)


def load_words(source: Pointer, width: int, exists: Truth) -> list[Value]:
    """So many 16-bit elements, or zeros. A lone one gets a register of its own."""
    count = max(width // 2, 1)
    zeros, kind = "".join(f"mov.u32 ${i}, 0; " for i in range(count)), {1: "u16", 2: "u32"}.get(width, f"v{count}.u32")
    load = f"@held ld.global.{kind} {registers(0, count) if count > 1 else '$0'}, [${count}];"
    text = f"{{.reg .pred held; setp.ne.u32 held, ${count + 1}, 0; {zeros}{load}}}"
    return ptx(text, [u32] * count, source.address(), word(exists), is_pure=False)


def commit_copies() -> None:
    ptx("cp.async.commit_group;", [], is_pure=False)


def await_copies(pending: int) -> None:
    """Wait until at most `pending` of this thread's batches of copies are under way."""
    ptx(f"cp.async.wait_group {pending};", [], is_pure=False)


def warp_number(threads: int) -> Value:
    """`work_item_id() // threads`, in a way that tells the compiler that a whole warp agrees on it."""
    return index(ptx("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", [u32], word(work_item_id() // threads), is_pure=False)[0])


def any_in_warp(condition: Truth) -> Truth:
    text = "{.reg .pred held; setp.ne.u32 held, $1, 0; vote.sync.any.pred held, held, -1; selp.u32 $0, 1, 0, held;}"
    return ptx(text, [u32], word(condition), is_pure=False)[0] != 0


# Ampere and later: a warp multiplies from registers.


def load_matrices(address: Index, transposes: bool) -> list[Value]:
    """Four blocks of 8 lines by one chunk. Each thread gives the address of one line."""
    text = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposes}.shared.b16 {registers(0, 4)}, [$4];"
    return ptx(text, [u32] * 4, word(address), is_pure=False)


def warp_multiply(
    sums: Sequence[Value], a: Sequence[Value], b: Sequence[Value], types: Sequence[DataType]
) -> list[Value]:
    """16 rows by 8 columns, over 32 bytes of depth."""
    total, (left, right) = sums[0].dtype, (_TYPES[dtype] for dtype in types)
    shape = f"m16n8k{256 // types[0].bits}.row.col.{total}.{left}.{right}.{total}"
    text = f"mma.sync.aligned.{shape} {registers(0, 4)}, {registers(4, 4)}, {registers(8, 2)}, {registers(0, 4)};"
    return ptx(text, [], *a, *b, updates=sums, is_pure=False)


# Hopper: four warps multiply straight from shared memory, while they go on to other work.


def publish_copies() -> None:
    """Let `group_multiply` see what this thread has copied."""
    ptx("fence.proxy.async.shared::cta;", [], is_pure=False)


def pinned(sums: Sequence[Value]) -> list[Value]:
    """The same registers, whose uses the compiler cannot move across this point."""
    return ptx("", [], updates=sums, is_pure=False)


def begin_multiplies() -> None:
    ptx("wgmma.fence.sync.aligned;", [], is_pure=False)


def group_multiply(
    sums: Sequence[Value],
    a: Index | Sequence[Value],
    b: Index,
    types: Sequence[DataType],
    transposes: Sequence[bool],
    slab_bytes: int = SLAB_BYTES,
    overwrites: bool = False,
    line_bytes: int = LINE_BYTES,
) -> list[Value]:
    """64 rows by `2 * len(sums)` columns, over 32 bytes of depth. A transposed operand's lines run across the depth.

    `a` is an address, or registers as `warp_multiply` takes them. Lines along the depth have `line_bytes`.
    """
    count, total, (left, right) = len(sums), sums[0].dtype, (_TYPES[dtype] for dtype in types)
    addresses, words = ([b], a) if isinstance(a, Sequence) else ([a, b], ())
    # A descriptor holds an address, the distance between slabs, that between groups of 8 lines, and the swizzle's code.
    low, lines = slab_bytes // 16 << 16, (LINE_BYTES if x else line_bytes for x in transposes[-len(addresses) :])
    highs = (8 * line // 16 | _SWIZZLES[line] << 30 for line in lines)
    describe = "".join(
        f"bfe.u32 at, ${count + i}, 4, 14; or.b32 at, at, {low}; mov.b64 d{i}, {{at, {high}}}; "
        for i, high in enumerate(highs)
    )
    flags = "".join(f", {int(x)}" for x in transposes[-len(addresses) :])
    options = ", 1, 1" * total.is_float + flags * (types[0].bits == 16)
    shape = f"m64n{2 * count}k{256 // types[0].bits}.{total}.{left}.{right}"
    factors = f"{registers(count + 1, 4)}, d0" if words else "d0, d1"
    multiply = f"wgmma.mma_async.sync.aligned.{shape} {registers(0, count)}, {factors}, {int(not overwrites)}{options};"
    text, operands = f"{{.reg .b32 at; .reg .b64 d0, d1; {describe}{multiply}}}", (*map(word, addresses), *words)
    return ptx(text, [total] * (count * overwrites), *operands, updates=() if overwrites else sums, is_pure=False)


def commit_multiplies() -> None:
    ptx("wgmma.commit_group.sync.aligned;", [], is_pure=False)


def await_multiplies(pending: int) -> None:
    ptx(f"wgmma.wait_group.sync.aligned {pending};", [], is_pure=False)
