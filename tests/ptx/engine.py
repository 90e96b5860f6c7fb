"""An engine that plans for an NVIDIA GPU, and interprets the kernels on NumPy's memory."""

import ctypes
from functools import cache

import numpy as np

import gpudnn as dnn
from gpudnn.backends.cuda import compiler as cuda_compiler
from gpudnn.backends.cuda import engine as cuda
from gpudnn.runtime.arguments import Arguments, words_of
from gpudnn.runtime.arrays import lowest_address
from gpudnn.runtime.engine import Engine
from ptx.machine import Code, WorkGroup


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
        def run(arrays, numbers, depends):
            addresses = {name: data.address for name, data in arrays.items()}
            spans = [(lowest_address(data), data.desc.nbytes) for data in arrays.values()]
            scratch = {name: np.full(size + 256, 0xFF, np.uint8) for name, size in plan.scratch.items()}
            for name, memory in scratch.items():
                addresses[name] = -(-memory.ctypes.data // 256) * 256
                spans.append((addresses[name], plan.scratch[name]))
            tensors = [(at, np.frombuffer((ctypes.c_uint8 * size).from_address(at), np.uint8)) for at, size in spans]
            for launch in plan.launches:
                parameters = np.frombuffer(Arguments(words_of(launch)).pack(addresses, numbers), np.uint64)
                for group in range(launch.groups):
                    code = _code(launch.kernel, self.device)
                    WorkGroup(code, group, launch.kernel.lanes, launch.shared_bytes, parameters, tensors).run()
            return self

        return run
