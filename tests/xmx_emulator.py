"""The SYCL CPU device as a GPU with XMX, and its compiler. Only the multiply is emulated, from its specification."""

from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest import mock

from gpudnn.kernels.language import Span, Value, fma, loop, select
from gpudnn.kernels.language.target import builder
from gpudnn.kernels.math.convert import convert
from gpudnn.kernels.math.dot import dot_bytes

import gpudnn as dnn
from gpudnn import s8, s32, u16, u32
from gpudnn.backends.sycl import engine as sycl


def emulated(target, left, right, total, types):
    """A device's features may ask for a fault, to be caught by the self-check."""
    faults = target.device.features

    def from_item(number):
        operands = left.cast(u32).ir, number.cast(u32).ir
        return Value(
            target.builtin("_Z23intel_sub_group_shuffleDv8_jj", operands[0].type, operands, "convergent"), u32, 8
        )

    def widened(words, shift):
        value = convert((words >> shift).cast(u16).view(types[0]), total.dtype)
        return select(abs(value) < 2.0**-126, 0, value) if "flushes" in faults else value

    def step(total, k):
        a = from_item(k) if left.dtype is u32 else from_item(2 * k) | from_item(2 * k + 1) << 16
        b = Value(builder().extract_element(right.ir, (7 - k if "misreads" in faults else k).ir), u32)
        if total.dtype is s32:
            return dot_bytes(total, a, b, (types[0] is s8, types[1] is s8))
        return fma(widened(a, 16), widened(b, 16), fma(widened(a, 0), widened(b, 0), total))

    return loop(Span(0, 8), total, step)


def compile_kernel(kernel, device):
    from gpudnn.backends.sycl import compiler

    if not kernel.sub_group:  # the CPU's driver then picks any of its own sizes, which start at 4
        device = replace(device, sub_group_sizes=(4,))
    with mock.patch.object(compiler.SpirvTarget, "multiply_fragments", emulated, create=True):
        return compiler.compile_kernel(kernel, device)


@cache
def engine(sub_group, *faults):
    import dpctl

    made = sycl.engine_of(dpctl.SyclQueue(dnn.Engine("sycl:cpu").queue.sycl_device)).plan_as_gpu()
    sizes = tuple(size for size in made.device.sub_group_sizes if size >= sub_group)
    made.device = replace(made.device, sub_group_sizes=sizes, features=frozenset({"xmx", *faults}))
    made.toolchain = replace(sycl.toolchain(made.device), compiler=__name__, processor=Path(__file__).read_text())
    return made
