"""The PTX that the f64 kernel uses beside that of the other tensor-core kernels."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from operator import or_

from gpudnn.kernels.language import Value, current_target
from gpudnn.kernels.language.ptx import ptx

from gpudnn.descriptors.types import u32, u64

SLICE = 4  # of the depth, that one instruction multiplies


def warp_multiply(sums: Sequence[Value], a: Sequence[Value], b: Value) -> list[Value]:
    """16 rows by 8 columns, over a depth of 4. Before Hopper, an instruction takes only 8 rows."""
    name = "mma.sync.aligned.m{}n8k4.row.col.f64.f64.f64.f64 "
    if "sm_90" in current_target().device.features:
        text = name.format(16) + "{$0, $1, $2, $3}, {$4, $5}, {$6}, {$0, $1, $2, $3};"
        return ptx(text, [], *a, b, updates=sums, is_pure=False)
    text = name.format(8) + "{$0, $1}, {$2}, {$3}, {$0, $1};"
    return [x for i in (0, 1) for x in ptx(text, [], a[i], b, updates=sums[2 * i : 2 * i + 2], is_pure=False)]


def await_sums(sums: Sequence[Value]) -> None:
    """Wait for the multiplications that give these, by a test that reads them all and can never hold.

    In one kernel of twenty, the ptxas of CUDA 13 let a loop's first multiplication start before the last one of the
    trip before had written its accumulators. So none may be under way when a trip ends.
    """
    bits = reduce(or_, (x.view(u64).cast(u32) for x in sums))
    test = "mov.u32 bits, %dynamic_smem_size; or.b32 bits, bits, $0; setp.eq.u32 never, bits, 0;"
    ptx(f"{{.reg .pred never; .reg .b32 bits; {test} @never st.shared.u32 [bits], bits;}}", [], bits, is_pure=False)
