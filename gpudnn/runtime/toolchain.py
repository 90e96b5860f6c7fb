"""`Toolchain`: turns a kernel into code for one kind of device, through the disk cache."""

from __future__ import annotations

import importlib
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from gpudnn.descriptors.device import Device
from gpudnn.descriptors.errors import DeviceError
from gpudnn.kernels.language import Kernel
from gpudnn.runtime import cache
from gpudnn.runtime.cores import default_threads
from gpudnn.runtime.forks import COMPILING
from gpudnn.runtime.interrupts import uninterrupted

T = TypeVar("T")
_KERNELS_PER_PROCESS = 4  # a process takes as long to start as several kernels take to compile


@dataclass(frozen=True)
class Toolchain:
    """It needs no device at hand, and can be sent to another process."""

    compiler: str  # a module with `compile_kernel(kernel, device) -> bytes`, imported only on a cache miss
    distributions: tuple[str, ...]  # whose versions decide the code
    device: Device
    processor: str = ""  # whatever else does

    def key(self, kernel: Kernel) -> str:
        """The number of units and the size of memory decide a launch, but never a kernel's code."""
        kind = replace(self.device, units=0, allocation_bytes=0, features=frozenset())
        target = kind, sorted(self.device.features), self.processor
        return f"{cache.versions(*self.distributions)}; {self.compiler}; {target}; {kernel.key}"

    def cached(self, kernel: Kernel) -> bytes | None:
        return cache.read(self.key(kernel))

    def build(self, kernel: Kernel) -> bytes:
        code = self.cached(kernel)
        if code is None:
            try:
                with uninterrupted(), COMPILING:
                    code = importlib.import_module(self.compiler).compile_kernel(kernel, self.device)
            except (DeviceError, MemoryError):
                raise
            except Exception as error:
                raise DeviceError(f"could not compile the {kernel.body.__name__} kernel: {error}") from error
            cache.write(self.key(kernel), code)
        return code

    def build_all(self, kernels: Iterable[Kernel]) -> None:
        """Fill the disk cache, on several cores. Whatever another process fails to build, `build` tries again."""
        missing = [kernel for kernel in dict.fromkeys(kernels) if self.cached(kernel) is None]
        shares = max(1, min(default_threads(), len(missing) // _KERNELS_PER_PROCESS))
        command = [sys.executable, "-c", f"import sys; sys.path[:] = {sys.path!a}; import {__name__} as t; t.work()"]
        with ExitStack() as stack:
            for share in range(1, shares):
                with suppress(OSError):
                    orders = stack.enter_context(tempfile.TemporaryFile())
                    pickle.dump((self, missing[share::shares]), orders)
                    orders.seek(0)
                    stack.enter_context(subprocess.Popen(command, stdin=orders, stderr=subprocess.DEVNULL))
            for kernel in missing[::shares]:
                self.build(kernel)


def work() -> None:
    """The other processes of `build_all` run this. `multiprocessing` would import the user's main script again."""
    toolchain, kernels = pickle.load(sys.stdin.buffer)
    for kernel in kernels:
        toolchain.build(kernel)


class Recent:
    """In memory, the values most recently made, up to `capacity`. Threads may share it; a hit takes no lock."""

    def __init__(self, capacity: float) -> None:
        self._values: dict[Any, Any] = {}
        self._capacity, self.find = capacity, self._values.get

    def __len__(self) -> int:
        return len(self._values)

    def get(self, key: Any, make: Callable[[], T]) -> T:
        """Two threads that miss at once both call `make`; neither waits for the other."""
        value: T | None = self.find(key)
        if value is None:
            value = self._values[key] = make()
            with suppress(KeyError, StopIteration, RuntimeError):  # another thread is evicting too
                while len(self._values) > self._capacity:
                    del self._values[next(iter(self._values))]
        return value
