"""An engine that plans for an NVIDIA GPU, and interprets the kernels on NumPy's memory."""

import ctypes
from functools import cache, partial

import numpy as np

import gpudnn as dnn
from gpudnn.backends.cuda import compiler as cuda_compiler
from gpudnn.backends.cuda import engine as cuda
from gpudnn.runtime.arguments import packer, words_of
from gpudnn.runtime.arrays import inspect, lowest_address
from gpudnn.runtime.engine import Engine, Program
from ptx.machine import Code, WorkGroup
from ptx.specialized import SpecializedWorkGroup


@cache
def _code(kernel, device):
    return Code(cuda_compiler.compile_ptx(kernel, device))


class InterpretedGpu(Engine):
    name = hardware = "interpreted"
    memory = "host"

    def __init__(self, capability):
        self.device = cuda.gpu_device(capability, 4, 232448)
        self.toolchain, self.library = cuda.toolchain(self.device), dnn.Engine("host").library

    def program(self, plan):
        return Interpreted(self, plan)


class Interpreted(Program):
    def __init__(self, engine, plan):
        super().__init__(plan)
        self.engine, self.plan = engine, plan

    def __call__(self, arrays, numbers, depends):
        return self.run([arrays[name] for name in self.tensors], numbers)

    def launch(self, addresses, owners, numbers, library, depends):
        return self.run([inspect(owner) for owner in owners], numbers, addresses)

    def run(self, arrays, numbers, addresses=None):
        addresses = addresses or [data.address for data in arrays]
        spans = [(lowest_address(data), data.desc.nbytes) for data in arrays]
        scratch = [np.full(size + 256, 0xFF, np.uint8) for size in self.scratch_sizes]
        for memory in scratch:
            addresses.append(-(-memory.ctypes.data // 256) * 256)
            spans.append((addresses[-1], memory.size - 256))
        tensors = [(at, np.frombuffer((ctypes.c_uint8 * size).from_address(at), np.uint8)) for at, size in spans]
        for launch in self.plan.launches:
            parameters = np.frombuffer(packer(words_of(launch), self.buffers)(addresses, numbers), np.uint64)
            maps = [getattr(x, "tensor_map", None) for x in launch.arguments]
            work_group = partial(SpecializedWorkGroup, maps=maps) if any(maps) else WorkGroup
            for group in range(launch.groups):
                code = _code(launch.kernel, self.engine.device)
                work_group(code, group, launch.kernel.group_size, launch.shared_bytes, parameters, tensors).run()
        return self.engine
