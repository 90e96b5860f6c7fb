"""CPU engines, and their compilers, on which only AMX's instructions are emulated."""

from dataclasses import replace
from functools import cache
from importlib import import_module
from pathlib import Path
from unittest import mock

from gpudnn.host_fallback.engine import HostEngine
from gpudnn.kernels.language import Pointer, Span, constant, fma, loop, select
from gpudnn.kernels.language.target import builder
from gpudnn.kernels.math.dot import dot_bytes
from llvmlite import ir

from gpudnn import bf16, f32, s8, s32
from gpudnn.backends.sycl import engine as sycl

FEATURES = frozenset({"amx-tile", "amx-bf16", "amx-int8", "avx512bf16"})


def flushed(x):
    return select(abs(x) < 2.0**-126, 0, x)


def each_row(action):
    loop(Span(0, 16), None, lambda _, row: action(row))
    return True  # None would ask for the real instruction


class Emulating:
    def configure_tiles(self):
        return True

    def release_tiles(self):
        return True

    def _row(self, tile, row):
        emit = builder()
        if not hasattr(emit.function, "tiles"):
            with emit.goto_entry_block():
                emit.function.tiles = emit.alloca(ir.ArrayType(ir.IntType(32), 8 * 256))
        return Pointer(emit.function.tiles, s32, "private").view(s32) + (row * 16 + tile * 256)

    def zero_tile(self, tile):
        return each_row(lambda row: self._row(tile, row).store(0, constant(0, s32, 16)))

    def load_tile(self, tile, words, pitch, is_streamed):
        return each_row(lambda row: self._row(tile, row).store(0, words.view(s32).load(row * pitch, 16)))

    def store_tile(self, tile, words, pitch):
        return each_row(lambda row: words.view(s32).store(row * pitch, self._row(tile, row).load(0, 16)))

    def multiply_tiles(self, total, left, right, types):
        def multiply(row):
            def step(sums, k):
                a, b = self._row(left, row).load(k), self._row(right, k).load(0, 16)
                if types[0] is not bf16:
                    return dot_bytes(sums, a, b, (types[0] is s8, types[1] is s8))
                for x, y in ((a << 16, b << 16), (a & -0x10000, b & -0x10000)):
                    sums = flushed(fma(flushed(x.view(f32)), flushed(y.view(f32)), sums.view(f32))).view(s32)
                return sums

            self._row(total, row).store(0, loop(Span(0, 16), self._row(total, row).load(0, 16), step))

        return each_row(multiply)


def compile_kernel(kernel, device):
    is_sycl = bool(device.largest_group)
    compiler = import_module("gpudnn.backends.sycl.compiler" if is_sycl else "gpudnn.host_fallback.compiler")
    name = "SpirvCpuTarget" if is_sycl else "HostTarget"
    with mock.patch.object(compiler, name, type(name, (Emulating, getattr(compiler, name)), {})):
        return compiler.compile_kernel(kernel, device)


@cache
def emulating(real):
    """Its kernels are built for this processor, but planned for one with AMX."""
    made = HostEngine(2) if real.name == "host" else sycl.engine_of(type(real.queue)(real.queue.sycl_device))
    made.device = replace(made.device, features=made.device.features | FEATURES)
    source = made.toolchain.processor + Path(__file__).read_text()
    made.toolchain = replace(made.toolchain, compiler=__name__, processor=source)
    return made
