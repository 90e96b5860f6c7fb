"""The SYCL engine: SPIR-V launched through dpctl, asynchronously, and in order with dpnp's own work."""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, cached_property, lru_cache
from typing import Any

from gpudnn.backends.sycl import barriers, binaries, cxx
from gpudnn.backends.sycl.launches import Call, caller, takes_allocations
from gpudnn.backends.sycl.matrix_units import has_matrix_units
from gpudnn.backends.sycl.opencl import register_cpu_runtime
from gpudnn.descriptors.device import Device
from gpudnn.descriptors.errors import CannotCompile, DeviceError
from gpudnn.descriptors.numbers import Numbers
from gpudnn.descriptors.types import f64
from gpudnn.host_fallback import cpu
from gpudnn.kernels.language import Kernel
from gpudnn.kernels.language.records import ENTRY, uses_type
from gpudnn.kernels.plan import Plan
from gpudnn.runtime import interrupts, registry
from gpudnn.runtime.engine import MAILBOX_BYTES, Data, Engine, Event, Mailbox, Program
from gpudnn.runtime.forks import refuse_after_fork
from gpudnn.runtime.in_flight import InFlight
from gpudnn.runtime.interrupts import Duration
from gpudnn.runtime.pool import MOST_IDLE_BYTES, Allocation, Pool
from gpudnn.runtime.toolchain import Toolchain

_INSTALL = "install gpudnn with its [sycl] extra"
_IS_LINUX = sys.platform == "linux"  # where `cxx.function` knows the runtime's names
ARGUMENT_BYTES = 2048  # what Intel's GPUs take. dpctl has no query for it.
# What the CPU driver leaves out for a value of CL_CONFIG_CPU_TARGET_ARCH. It would crash on such an instruction.
_DRIVER_CAPS = {"skx": cpu.CAPS["avx512"], "core-avx2": cpu.CAPS["avx2"]}
_DRIVER_CAPS |= dict.fromkeys(("cascadelake", "icelake-client", "icelake-server"), ("avx512bf16", "amx"))
_DRIVER_CAPS |= dict.fromkeys(("corei7", "corei7-avx"), ("avx", "f16c", "amx"))


def toolchain(device: Device) -> Toolchain:
    return Toolchain("gpudnn.backends.sycl.compiler", ("numba", "llvmlite", "numba-dpex", "dpcpp-llvm-spirv"), device)


def gpu_device(units: int, largest_group: int, group_memory: int, **reported: Any) -> Device:
    """Intel's threads have 128 registers of 8 or 16 lanes, and their compiler keeps a good part for addresses."""
    return Device(True, units, 16, 72, largest_group, group_memory, **reported)


def build_options(kernel: Kernel, device: Device) -> str:
    options = ["-cl-fp32-correctly-rounded-divide-sqrt"]
    # GPUs with no sub-groups of 8 (Max, Xe2) can trade half of their threads for registers, or the int8 tile spills.
    # So can Arc, and a kernel that sets the size of its sub-groups is written for that.
    is_crowded = 8 not in device.sub_group_sizes and 0 < kernel.residents * kernel.group_size <= 512
    if device.is_gpu and (is_crowded or kernel.sub_group):
        options.append("-ze-opt-large-register-file")
    if device.is_gpu and device.allocation_bytes > 1 << 32:  # Arc and Iris Xe would address it with 32 bits
        options.append("-ze-opt-greater-than-4GB-buffer-required")
    return " ".join(options)


def _describe(device: Any) -> Device:
    limits = device.max_work_group_size, device.local_mem_size
    reported = {
        "has_f64": device.has_aspect_fp64,
        "sub_group_sizes": tuple(sorted(device.sub_group_sizes)),
        "argument_bytes": ARGUMENT_BYTES,
        "allocation_bytes": device.max_mem_alloc_size,
    }
    if not device.is_cpu:  # a compute unit is one of the 8 or 16 vector engines that share work-group memory
        return gpu_device(
            max(1, device.max_compute_units // 8),
            *limits,
            features=frozenset({"xmx"} if has_matrix_units(device) else ()),
            **reported,
        )
    left_out = _DRIVER_CAPS.get(os.environ.get("CL_CONFIG_CPU_TARGET_ARCH", ""), ())
    processor = cpu.describe(device.max_compute_units, cpu.usable_features(left_out))
    return replace(processor, largest_group=limits[0], group_memory=limits[1], **reported)


@cache
def missing_compiler() -> str | None:
    """numba-dpex compiles where it installs. Elsewhere plain Numba does, and so only the translator is a must."""
    return None if importlib.util.find_spec("dpcpp_llvm_spirv") else f"dpcpp-llvm-spirv is not installed; {_INSTALL}"


@contextmanager
def _failures(doing: str) -> Iterator[None]:
    try:
        yield
    except (DeviceError, MemoryError):
        raise
    except Exception as error:
        kind = MemoryError if type(error).__name__ == "USMAllocationError" else DeviceError
        raise kind(f"SYCL could not {doing}: {error}") from error


class _Program(Program):
    def __init__(self, engine: SyclEngine, plan: Plan) -> None:
        refuse_after_fork("dpctl")
        super().__init__(plan)
        self._engine, self.duration = engine, Duration()
        self._callers = [caller(engine, part, self.buffers) for launch in plan.launches for part in launch.parts()]
        self._takes_allocations = takes_allocations(engine.device)

    def launch(
        self, addresses: list[int], owners: list[Any], numbers: Numbers, library: Any, depends: Sequence[Any]
    ) -> Event:
        pool, taken = self._engine.pool, []
        for size in self.scratch_sizes:
            taken.append(allocation := pool.take(size))
            addresses.append(allocation.address)
            owners.append(allocation.memory)
        event = self._engine.submit(self.calls(addresses, owners, numbers), owners, depends, self.duration)
        for allocation in taken:
            pool.give(allocation)
        return event

    def calls(self, addresses: list[int], owners: list[Any], numbers: Numbers) -> list[Call]:
        """It holds a pooled result through the pool's own reference, so the pool may lend it again while kernels run.

        The barrier that ends `submit` makes that safe.
        """
        for position, memory in enumerate(owners):
            if loan := self._engine.pool.lent.get(memory._pointer):
                owners[position] = loan[0].memory
        if self._takes_allocations:
            addresses = [address - memory._pointer for address, memory in zip(addresses, owners, strict=True)]
        calls = []
        for call in self._callers:
            calls.append(call(addresses, owners, numbers))
        return calls


class SyclEngine(Engine):
    def __init__(self, queue: Any) -> None:
        import dpctl.utils

        self.queue = self.memory = queue
        self.name = "sycl:cpu" if queue.sycl_device.is_cpu else "sycl:gpu"
        self.hardware = queue.sycl_device.name.strip()
        self.driver = f"{queue.sycl_device.backend.name} {queue.sycl_device.driver_version}"
        self.device = _describe(queue.sycl_device)
        self.toolchain, self.library = toolchain(self.device), registry.load(registry.ARRAYS["dpnp"]).LIBRARY
        complete = dpctl.event_status_type.complete
        self._in_flight = InFlight(lambda event: event.execution_status is complete)
        self.pool = Pool(self._allocate, min(MOST_IDLE_BYTES, queue.sycl_device.global_mem_size // 8))
        self._orders, self._event_type = dpctl.utils.SequentialOrderManager, dpctl.SyclEvent
        self._is_in_order = queue.is_in_order
        self._submitted_count = 0  # of the order manager, after the last launch. dpnp's work also adds a host task

    def plan_as_gpu(self) -> SyclEngine:
        """Give this queue the kernels that a GPU would get. It is for tests, before the queue's first use."""
        self.device = self.device.as_gpu()
        self.toolchain = toolchain(self.device)
        return self

    def _allocate(self, size: int) -> Allocation:
        import dpctl.memory

        with _failures(f"allocate {size} bytes"):
            memory = dpctl.memory.MemoryUSMDevice(max(size, 1), queue=self.queue, alignment=64)
        return Allocation(size, memory._pointer, memory, cxx.holders(memory))

    def table(self, words: bytes) -> Any:
        """Memory that holds a kernel's arguments."""
        import dpctl.memory

        with _failures(f"allocate {len(words)} bytes"):
            table = dpctl.memory.MemoryUSMShared(len(words), queue=self.queue)
        memoryview(table)[:] = words
        return table

    @cached_property
    def mailbox(self) -> Mailbox:
        import dpctl.memory

        with _failures(f"allocate {MAILBOX_BYTES} bytes"):
            memory = dpctl.memory.MemoryUSMHost(MAILBOX_BYTES, queue=self.queue)
        memoryview(memory)[:] = bytes(MAILBOX_BYTES)
        return Mailbox(memory._pointer, memory)

    def wait(self) -> None:
        self.wait_for(self._orders[self.queue].submitted_events, whole_queue=True)
        self._in_flight.release_finished()

    def wait_for(self, events: list[Any], whole_queue: bool = False) -> None:
        """Block until these events, and every launch of this engine, are complete."""
        pending = self._in_flight.durations()

        def block() -> None:
            if whole_queue or pending:
                self.queue.wait()  # while another thread is in it, it misses host tasks, such as oneMKL's on a CPU
            self._event_type.wait_for(events)

        interrupts.block(block, pending)

    def _code_owner(self) -> Any:
        return self.toolchain, self.queue.sycl_context, self.queue.sycl_device

    def kernel(self, kernel: Kernel) -> Any:
        if reason := missing_compiler():
            raise CannotCompile(reason)
        if not self.device.has_f64 and uses_type(kernel.structure, f64):
            raise CannotCompile(f"{self.hardware} has no float64")
        return super().kernel(kernel)

    def _load(self, code: bytes, kernel: Kernel) -> Any:
        import dpctl.program

        device = _describe(self.queue.sycl_device)  # not one that it only plans as
        options = build_options(kernel, device)

        def build() -> Any:
            return dpctl.program.create_program_from_spirv(self.queue, code, options).get_sycl_kernel(ENTRY)

        with _failures(f"build the {kernel.body.__name__} kernel"):
            keeps_binary = not device.is_gpu and self.queue.backend.name == "opencl" and _IS_LINUX
            return binaries.load(self.queue, code, options, build) if keeps_binary else build()

    def program(self, plan: Plan) -> _Program:
        return _Program(self, plan)

    def replayer(self, plan: Plan, arrays: Mapping[str, Data]) -> Callable[[], Event]:
        program = self.program(plan)
        addresses, owners = program.locate(arrays)
        calls = program.calls(addresses, owners, {})

        def replay(keep_alive: Any = arrays) -> Event:
            return self.submit(calls, owners, (), program.duration)

        return replay

    def submit(self, calls: Sequence[Call], owners: Sequence[Any], depends: Sequence[Any], duration: Duration) -> Event:
        """Launch one after another, after all that dpnp has queued, and before all that anybody queues later.

        dpctl's order manager cannot promise the last: its next release gives each thread its own, and dpnp 0.20's
        `fill` of a strided array ignores it. A barrier holds back the whole queue, without making this thread wait.
        """
        refuse_after_fork("dpctl")
        queue, order = self.queue, self._orders[self.queue]
        # A barrier already orders this after gpudnn's own launches, and listing a backlog of them takes quadratic time.
        is_all_ours = not order.num_host_task_events and order.num_submitted_events == self._submitted_count
        events, event = [] if is_all_ours else order.submitted_events, None
        for other in depends:
            events.append(other) if isinstance(other, self._event_type) else other.wait()
        try:
            for kernel, arguments, work_items, group_size in calls:
                event = queue.submit_async(kernel, arguments, work_items, group_size, events)
                events = [event]
        except Exception as error:
            raise DeviceError(f"SYCL could not launch a kernel: {error}") from error
        finally:
            if event is not None:
                self._in_flight.hold(event, (calls, owners), duration)
                if not self._is_in_order and _IS_LINUX:
                    barriers.hold_back(queue, event)
                order.add_event_pair((), events)
                self._submitted_count = order.num_submitted_events
        if event is None or not (self._is_in_order or _IS_LINUX):  # no barrier stands for this call
            self.wait_for(events)
        return event or self._event_type()  # type: ignore[no-any-return]


engine_of = lru_cache(32)(SyclEngine)


def open_engine(where: Any) -> SyclEngine:
    refuse_after_fork("dpctl")
    if hasattr(where, "wait_stream"):
        from gpudnn.backends.sycl.xpu import queue_of

        where = queue_of(where)
    if not isinstance(where, str):
        return engine_of(where)
    register_cpu_runtime()  # again, in case the environment has changed since gpudnn was imported
    try:
        import dpctl
        import dpnp  # noqa: F401
    except ImportError as error:
        raise DeviceError(f"{error.name or 'dpctl'} is not installed; {_INSTALL}") from error
    if reason := missing_compiler():
        raise CannotCompile(reason)
    for kind in [where[5:]] if ":" in where else ["gpu", "cpu"]:
        for backend in ("level_zero", "opencl"):  # those that take SPIR-V
            if dpctl.get_num_devices(backend, kind):
                return engine_of(dpctl.get_device_cached_queue(f"{backend}:{kind}"))
    if where == "sycl:gpu":
        raise DeviceError("SYCL finds no GPU; an Intel GPU needs its compute runtime (intel-opencl-icd or Level Zero)")
    raise DeviceError("SYCL finds no device; install intel-opencl-rt, and import gpudnn before making any dpnp array")
