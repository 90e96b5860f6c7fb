"""The CUDA engine. It launches on the caller's current stream, unless it was given a stream of its own."""

from __future__ import annotations

import ctypes
import importlib.util
import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property
from itertools import accumulate
from typing import Any

from gpudnn.backends.cuda.driver import (
    INSTALL,
    CudaEvent,
    Current,
    Stream,
    check,
    driver,
    outside_capture,
    refuse_if_too_old,
)
from gpudnn.backends.cuda.launcher import OTHER_CONTEXT, STREAM, jobs_of, launcher
from gpudnn.backends.cuda.tensor_maps import Templates
from gpudnn.descriptors.device import Device
from gpudnn.descriptors.errors import DeviceError
from gpudnn.descriptors.numbers import Numbers
from gpudnn.kernels.language import Kernel
from gpudnn.kernels.language.records import ENTRY
from gpudnn.kernels.plan import Plan
from gpudnn.runtime import registry
from gpudnn.runtime.arguments import packer, packing
from gpudnn.runtime.engine import MAILBOX_BYTES, Data, Engine, Event, Mailbox, Program, Spelt, leader_of
from gpudnn.runtime.forks import INHERITED, refuse_after_fork
from gpudnn.runtime.in_flight import InFlight
from gpudnn.runtime.interrupts import poll
from gpudnn.runtime.source import Source
from gpudnn.runtime.toolchain import Recent, Toolchain

_SCRATCH_ALIGNMENT = 512  # as that of the allocators of torch and CuPy
_QUICK_LOOKS = 200  # at the mailbox, which outlast a launch on an idle GPU


def gpu_device(capability: int, units: int, group_memory: int, f64_slowdown: int = 2) -> Device:
    """`capability` is 90 for Hopper. Features name its architecture, and the earlier ones that kernels ask about.

    `f64_slowdown` is the rate of f32 over that of f64. Chips of one architecture differ in it.
    """
    features = {f"sm_{older}" for older in (80, 89, capability) if older <= capability}
    features |= {"sm_90a"} if capability == 90 else set()
    features |= {"fast_f64"} if f64_slowdown <= 2 else set()
    return Device(True, units, 16, 255, 1024, group_memory, True, frozenset(features), (32,), 32764)


def architecture(device: Device) -> str:
    names = (name for name in device.features if name.startswith("sm_"))
    return max(names, key=lambda name: (int(name[3:].rstrip("a")), name))


def starts_early(device: Device) -> bool:
    """Whether kernels start while the one before them ends (programmatic dependent launch), which hides the launch."""
    return "sm_90" in device.features


def toolchain(device: Device) -> Toolchain:
    return Toolchain(
        "gpudnn.backends.cuda.compiler", ("numba", "numba-cuda", "nvidia-nvvm", "nvidia-nvjitlink"), device
    )


class _Program(Program):
    def __init__(self, engine: CudaEngine, plan: Plan) -> None:
        refuse_after_fork("cuda.bindings")
        super().__init__(plan)
        self._templates = Templates(engine.context)
        launches = ((int(engine.kernel(part.kernel)), part) for launch in plan.launches for part in launch.parts())
        self._jobs = jobs_of(launches, self._templates.address, starts_early(engine.device))
        self._engine, self._launch = engine, _launcher(engine.ordinal)
        self._pack = packer(self._jobs, [*self.buffers, STREAM.name])
        sizes = (size + -size % _SCRATCH_ALIGNMENT for size in self.scratch_sizes)  # it is all one allocation
        *self._scratch_starts, self._scratch_bytes = accumulate(sizes, initial=0)

    def __call__(self, arrays: Mapping[str, Data], numbers: Numbers, depends: Sequence[Any]) -> Event:
        """In order with the streams that some of the arrays name. A graph cannot be ordered with work outside it."""
        refuse_after_fork("cuda.bindings")
        engine, library, others = self._engine, leader_of(arrays).library, []
        for data in arrays.values():
            if data.library is library:
                continue
            if (other := data.library.current_stream(engine)).handle != library.current_stream(engine).handle:
                if not (library.own_stream or data.library.own_stream):
                    raise TypeError("these arrays belong to libraries whose current streams differ; make them the same")
                others.append(other)
        if not others:
            return self.launch(*self.locate(arrays), numbers, library, depends)
        with engine.current():
            stream = engine.stream or library.current_stream(engine)
            others = [] if stream.is_capturing() else others
            for other in others:
                stream.follow(CudaEvent(engine.context, other))
            event = self.launch(*self.locate(arrays), numbers, library, depends)
            for other in others:
                other.follow(CudaEvent(engine.context, stream))
        return event

    def launch(
        self, addresses: list[int], owners: list[Any], numbers: Numbers, library: Any, depends: Sequence[Any]
    ) -> Event:
        """Scratch memory comes from the arrays' own library, whose allocator knows about streams and graphs."""
        refuse_after_fork("cuda.bindings")
        engine = self._engine
        engine.last_library, usual = library, library.current_stream(engine)
        stream = engine.stream or usual
        if self._scratch_starts:
            address, owner = library.scratch(engine, self._scratch_bytes, stream)
            addresses += [address + start for start in self._scratch_starts]
            owners.append(owner)
        if not depends and stream.handle == usual.handle:
            error = self._launch(self._pack([*addresses, stream.handle], numbers))
            if not (error and _is_other_context(error)):
                return CudaEvent(engine.context, stream)

        with engine.current():
            for event in depends:
                stream.follow(event)
            # The library may still be writing these arrays, or using their memory for arrays that were dropped. And
            # it would reuse that memory as soon as its own stream allows, not knowing of ours.
            is_apart = stream.handle != usual.handle and not stream.is_capturing()
            if is_apart:
                stream.follow(CudaEvent(engine.context, usual))
            self.start(addresses, numbers, stream.handle)
            event = CudaEvent(engine.context, stream)
            if is_apart and not stream.is_capturing():
                engine.in_flight.hold(event.recorded(), owners)
        return event

    def spell_quick_launch(self, source: Source, call: Spelt) -> str:
        engine, usual, c = self._engine, self.spell_launch(source, call), source.constant
        if engine.stream or self._scratch_starts:
            return usual
        addresses = {**call.addresses, STREAM.name: f"{c(call.library.stream_handles(engine))}()"}
        launch = f"{c(self._launch)}({packing(source, self._jobs, addresses, call.numbers.__getitem__)})"
        is_unusual = f"{c(INHERITED)} or {c(engine)}.last_library is not {c(call.library)}"
        return f"if {is_unusual} or (error := {launch}) and {c(_is_other_context)}(error): {usual}"

    def start(self, addresses: list[int], numbers: Numbers, stream: int) -> None:
        """In the engine's context."""
        if error := self._launch(self._pack([*addresses, stream], numbers)):
            _raise(error)


def _raise(error: int) -> None:
    check([driver().CUresult(error)])


def _is_other_context(error: int) -> bool:
    """After which a launch can be made again. Any other error is raised."""
    if error != OTHER_CONTEXT:
        _raise(error)
    return True


@cache
def _mailbox(ordinal: int) -> Mailbox:
    """In page-locked memory. It is never freed, since that would wait for the GPU."""
    with engine_of(ordinal).current(), outside_capture():
        address = int(check(driver().cuMemHostAlloc(MAILBOX_BYTES, driver().CU_MEMHOSTALLOC_PORTABLE)))
    return Mailbox(ctypes.memset(address, 0, MAILBOX_BYTES), None)


@cache
def _launcher(ordinal: int) -> Callable[[bytes], int]:
    versions = {b"cuCtxGetCurrent": 4000, b"cuTensorMapReplaceAddress": 12000, b"cuLaunchKernelEx": 11060}
    get_context, replace_address, launch_kernel = (
        int(check(driver().cuGetProcAddress(*x, 0))) for x in versions.items()
    )
    return launcher(get_context, replace_address, launch_kernel, int(engine_of(ordinal).context))


class CudaEngine(Engine):
    name = "cuda"
    # A user's CUDA graph may hold a kernel for as long as it likes, so none is ever unloaded.
    _kernels = Recent(math.inf)

    def __init__(self, ordinal: int, stream: Any = None) -> None:
        cu = driver()
        gpu, names = check(cu.cuDeviceGet(ordinal)), cu.CUdevice_attribute

        def attribute(name: str) -> int:
            return int(check(cu.cuDeviceGetAttribute(getattr(names, f"CU_DEVICE_ATTRIBUTE_{name}"), gpu)))

        capability = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
        limits = attribute("MULTIPROCESSOR_COUNT"), attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self.device = gpu_device(capability, *limits, attribute("SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO"))
        self.ordinal, self.memory = ordinal, ("cuda", ordinal)
        self.hardware = check(cu.cuDeviceGetName(128, gpu)).partition(b"\0")[0].decode()
        refuse_if_too_old(self.hardware, capability, int(check(cu.cuDriverGetVersion())), int(cu.CUDA_VERSION))
        self.toolchain, self.context = toolchain(self.device), check(cu.cuDevicePrimaryCtxRetain(gpu))
        self.stream = None if stream is None else Stream.of(stream)
        self.in_flight = InFlight(CudaEvent.is_done)
        self.last_library: Any = None  # of the latest call's arrays

    @cached_property
    def library(self) -> Any:
        given = type(self.stream and self.stream.owner).__module__.partition(".")[0]
        families = {"cupy": "CuPy", "torch": "torch"}
        for package in (given, *families):
            if package in families and importlib.util.find_spec(package):
                return registry.load(registry.ARRAYS[families[package]]).LIBRARY
        raise DeviceError(f"CUDA arrays need CuPy or torch; {INSTALL}")

    def current(self) -> Current:
        return Current(self.context)

    def wait(self) -> None:
        with self.current():
            if self.stream:
                self.stream.wait()
            else:
                if self.last_library:  # a stream can be polled, so that Ctrl-C gets through, and a context cannot
                    self.last_library.current_stream(self).wait()
                check(driver().cuCtxSynchronize())
        self.in_flight.release_finished()

    def _code_owner(self) -> Any:
        return self.ordinal

    def _load(self, code: bytes, kernel: Kernel) -> Any:
        cu = driver()
        with self.current(), outside_capture():
            function = check(cu.cuModuleGetFunction(check(cu.cuModuleLoadData(code)), ENTRY.encode()))
            names = cu.CUfunction_attribute
            spare = self.device.group_memory - check(
                cu.cuFuncGetAttribute(names.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function)
            )
            check(cu.cuFuncSetAttribute(function, names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, spare))
        return function

    @cached_property
    def mailbox(self) -> Mailbox:
        return _mailbox(self.ordinal)

    def await_mail(self, event: Any, has_come: Callable[[], bool]) -> None:
        """Watching the memory takes 4 µs less than an event does on an H200, and needs none ahead of later launches."""
        for _ in range(_QUICK_LOOKS):
            if has_come():
                return
        poll(lambda: has_come() or event.is_done())
        if not has_come():
            event.wait()  # which reports a failure

    def program(self, plan: Plan) -> _Program:
        return _Program(self, plan)

    def _stream_of(self, data: Data) -> Stream:
        return data.library.current_stream(self)  # type: ignore[no-any-return]

    def mark(self, data: Data) -> CudaEvent:
        return CudaEvent(self.context, self._stream_of(data))

    def is_capturing(self, data: Data) -> bool:
        with self.current():
            return self._stream_of(data).is_capturing()

    def follow(self, event: Event, data: Data) -> None:
        if not (stream := self._stream_of(data)).holds(event):
            with self.current():
                if not stream.is_capturing():  # a graph cannot wait for work outside it
                    stream.follow(event)

    def replayer(self, plan: Plan, arrays: Mapping[str, Data]) -> Callable[[], Event]:
        cu, leader, program = driver(), leader_of(arrays), self.program(plan)
        home, self.last_library = self._stream_of(leader), leader.library
        with self.current():
            stream = check(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
            try:
                check(cu.cuStreamBeginCapture(stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
                program.start(program.locate(arrays)[0], {}, int(stream))
                graph = check(cu.cuStreamEndCapture(stream))
                executable = check(cu.cuGraphInstantiate(graph, 0))
                cu.cuGraphDestroy(graph)
            finally:
                cu.cuStreamDestroy(stream)

        def replay() -> Event:
            stream = self.stream or self._stream_of(leader)
            with self.current():
                if stream.is_capturing():  # a graph cannot be launched into another
                    return program(arrays, {}, ())
                check(cu.cuGraphLaunch(executable, stream.handle))
                event = CudaEvent(self.context, stream)
                if stream.handle != home.handle:
                    self.in_flight.hold(event.recorded(), arrays)
            return event

        weakref.finalize(replay, cu.cuGraphExecDestroy, executable).atexit = False
        return replay


engine_of = cache(CudaEngine)


def open_engine(where: Any) -> CudaEngine:
    refuse_after_fork("cuda.bindings")
    cu = driver()
    if not importlib.util.find_spec("numba_cuda"):
        raise DeviceError(f"numba-cuda is not installed; {INSTALL}")
    stream = None if isinstance(where, str) else where
    error, context = cu.cuCtxGetCurrent() if stream is None else cu.cuStreamGetCtx(Stream.of(stream).handle)
    ordinal = 0
    if not error and int(context):
        with Current(context):
            ordinal = int(check(cu.cuCtxGetDevice()))
    return engine_of(ordinal) if stream is None else CudaEngine(ordinal, stream)


def copy(data: Any, to: int, source: int, size: int) -> None:
    """Copy between the host and `data`, in order with its library's current stream."""
    stream = data.library.current_stream(data.engine)
    with data.engine.current():
        stream.wait()  # the copy would wait too, but deaf to Ctrl-C
        check(driver().cuMemcpyAsync(to, source, size, stream.handle))
        check(driver().cuStreamSynchronize(stream.handle))
