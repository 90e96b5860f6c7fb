"""The PTX for TMA's copies, and for the barriers in shared memory (mbarriers) that track them.

An mbarrier completes a phase when its count of arrivals, and all the bytes that they announced, have come.
"""

from __future__ import annotations

from collections.abc import Sequence

from gpudnn.kernels.gemm.tensor_core.instructions import registers, word
from gpudnn.kernels.language import Index, Truth, Value, index
from gpudnn.kernels.language.ptx import ptx

from gpudnn.descriptors.types import UNSIGNED, DataType, u16, u32


def _run(text: str, *operands: Value) -> None:
    ptx(text, [], *operands, is_pure=False)


def elect() -> Truth:
    """True in one thread of the warp. The compiler then knows that TMA's operands are uniform, and emits no loop."""
    return ptx("{.reg .pred is; elect.sync _|is, -1; selp.b32 $0, 1, 0, is;}", [u32], is_pure=False)[0] != 0


def sync_warp() -> None:
    _run("bar.warp.sync -1;")


def set_registers(count: int, grows: bool) -> None:
    """Each thread of this warp group gives registers back, or waits to take those that others gave."""
    _run(f"setmaxnreg.{'inc' if grows else 'dec'}.sync.aligned.u32 {count};")


def await_earlier_kernel() -> None:
    """Before this, a kernel must not touch global memory: it may have started while the one before it still runs."""
    _run("griddepcontrol.wait;")


def await_group(barrier: Index) -> None:
    """This warp group waits at one of the hardware's own barriers, until another has called `signal_group`."""
    _run("bar.sync $0, 256;", word(barrier))


def signal_group(barrier: Index) -> None:
    _run("bar.arrive $0, 256;", word(barrier))


def init_barrier(barrier: Index, arrivals: int) -> None:
    _run(f"mbarrier.init.shared::cta.b64 [$0], {arrivals};", word(barrier))


def publish_barriers() -> None:
    _run("fence.mbarrier_init.release.cluster;")


def arrive(barrier: Index) -> None:
    _run("mbarrier.arrive.shared::cta.b64 _, [$0];", word(barrier))


def arrive_expecting(barrier: Index, nbytes: Index) -> None:
    _run("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;", word(barrier), word(nbytes))


def await_phase(barrier: Index, parity: Index) -> None:
    """Wait while the barrier's open phase has this parity. The first phase is even, so 1 passes a new barrier."""
    wait = "mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1;"
    _run(f"{{.reg .pred done; AGAIN: {wait} @!done bra AGAIN;}}", word(barrier), word(parity))


def prefetch_map(tensor_map: Value) -> None:
    _run("prefetch.tensormap [$0];", tensor_map)


def load_box(to: Index, barrier: Index, tensor_map: Value, at: Sequence[Index], offsets: Sequence[Index] = ()) -> None:
    """Start copying the box at these coordinates. In im2col mode, `offsets` move each of its pixels."""
    mode, moved = (".im2col", f", {registers(3 + len(at), len(offsets))}") if offsets else ("", "")
    copy = f"cp.async.bulk.tensor.{len(at)}d.shared::cluster.global{mode}.mbarrier::complete_tx::bytes"
    operands = word(to), word(barrier), tensor_map, *map(word, at), *(index(x).cast(u16) for x in offsets)
    _run(f"{copy} [$0], [$2, {registers(3, len(at))}], [$1]{moved};", *operands)


def store_box(source: Index, tensor_map: Value, at: Sequence[Index], is_im2col: bool) -> None:
    copy = f"cp.async.bulk.tensor.{len(at)}d.global.shared::cta{'.im2col_no_offs' * is_im2col}.bulk_group"
    _run(f"{copy} [$1, {registers(2, len(at))}], [$0];", word(source), tensor_map, *map(word, at))


def await_stores_read() -> None:
    """Wait until none of this thread's stores still needs its shared memory."""
    _run("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;")


def store_matrices(address: Index, words: Sequence[Value]) -> None:
    """The inverse of a `load_matrices` that transposes."""
    _run(f"stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [$0], {registers(1, 4)};", word(address), *words)


def load_shared(address: Index, dtype: DataType) -> Value:
    (bits,) = ptx(f"ld.shared.u{dtype.bits} $0, [$1];", [u32], word(address), is_pure=False)
    return bits.cast(UNSIGNED[dtype.bits]).view(dtype)


def store_shared(address: Index, value: Value) -> None:
    _run(f"st.shared.u{value.dtype.bits} [$0], $1;", word(address), value.view(UNSIGNED[value.dtype.bits]).cast(u32))
