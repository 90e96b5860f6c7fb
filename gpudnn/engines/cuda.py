"""The CUDA engine. It launches on the caller's current stream, unless it was given a stream of its own."""

from __future__ import annotations

import ctypes
import importlib
import importlib.util
import math
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property
from typing import Any, cast

from gpudnn.descriptors.device import Device
from gpudnn.descriptors.errors import DeviceError
from gpudnn.engines.arguments import Block, words_of
from gpudnn.engines.base import Data, Engine, Event, Program
from gpudnn.engines.forks import refuse_after_fork
from gpudnn.engines.in_flight import InFlight
from gpudnn.engines.toolchain import Recent, Toolchain
from gpudnn.kernels.language import Kernel, Launch
from gpudnn.kernels.plan import Plan

ENTRY = "gpudnn_kernel"
_INSTALL = "install gpudnn with its [cuda] extra"
_OUT_OF_MEMORY = 2


def gpu_device(capability: int, units: int, group_memory: int) -> Device:
    """`capability` is 90 for Hopper. Features name its own architecture, and the earlier ones that kernels ask about."""
    features = {f"sm_{older}" for older in (80, 89, capability) if older <= capability}
    return Device(
        True,
        units,
        16,
        255,
        1024,
        group_memory,
        True,
        frozenset(features | ({"sm_90a"} if capability == 90 else set())),
    )


def architecture(device: Device) -> str:
    return max(device.features, key=lambda name: (int(name[3:].rstrip("a")), name))


def toolchain(device: Device) -> Toolchain:
    return Toolchain("gpudnn.engines.cuda_compiler", ("numba", "numba-cuda", "nvidia-nvvm", "nvidia-nvjitlink"), device)


@cache
def driver() -> Any:
    try:
        from cuda.bindings import driver as bindings
    except ImportError as error:
        raise DeviceError(f"CUDA's Python packages are not installed; {_INSTALL}") from error
    try:
        check(bindings.cuInit(0))
    except Exception as error:
        raise DeviceError("no NVIDIA GPU with a working driver was found; install the driver for CUDA 13") from error
    return bindings


def check(result: Sequence[Any]) -> Any:
    """What a driver call returned, or the error that it reported."""
    if result[0]:
        raise (MemoryError if result[0] == _OUT_OF_MEMORY else DeviceError)(f"CUDA failed with {result[0].name}")
    return result[1] if len(result) > 1 else None


class CudaEvent:
    """Marks a point on a stream. The mark is made when it is first needed, so a call that ignores it pays nothing."""

    __slots__ = ("_engine", "_mark", "stream")

    def __init__(self, engine: CudaEngine, stream: int) -> None:
        self._engine, self.stream, self._mark = engine, stream, None

    @property
    def handle(self) -> Any:
        if self._mark is None:
            with self._engine.current():
                self._mark = check(driver().cuEventCreate(driver().CUevent_flags.CU_EVENT_DISABLE_TIMING))
                check(driver().cuEventRecord(self._mark, self.stream))
        return self._mark

    def wait(self) -> None:
        check(driver().cuEventSynchronize(self.handle))

    def is_done(self) -> bool:
        return not driver().cuEventQuery(self.handle)[0]

    def __del__(self) -> None:
        if self._mark is not None:
            self._engine.bindings.cuEventDestroy(self._mark)


class _Current:
    """Makes a GPU's context the current one for a block, if it is not already."""

    def __init__(self, context: Any) -> None:
        self._context, self._is_pushed = context, int(driver().cuCtxGetCurrent()[1]) != int(context)

    def __enter__(self) -> None:
        if self._is_pushed:
            check(driver().cuCtxPushCurrent(self._context))

    def __exit__(self, *error: object) -> None:
        if self._is_pushed:
            driver().cuCtxPopCurrent()


class _Bound:
    """A launch with a block for its arguments. The driver copies them, so the lock is held only for the call."""

    def __init__(self, function: Any, launch: Launch) -> None:
        self.words, self.lock, count = Block(words_of(launch)), threading.Lock(), len(launch.arguments)
        self.block = ctypes.create_string_buffer(8 * count)
        self.table = (ctypes.c_void_p * count)(*(ctypes.addressof(self.block) + 8 * i for i in range(count)))
        self.shape = function, launch.groups, 1, 1, launch.kernel.lanes, 1, 1, launch.shared_bytes
        self.parameters = ctypes.addressof(self.table)


class CudaEngine(Engine):
    name = "cuda"
    # A user's CUDA graph may hold a kernel for as long as it likes, so none is ever unloaded.
    _kernels = Recent(math.inf)

    def __init__(self, ordinal: int, stream: Any = None) -> None:
        self.bindings = cu = driver()
        gpu, names = check(cu.cuDeviceGet(ordinal)), cu.CUdevice_attribute

        def attribute(name: str) -> int:
            return int(check(cu.cuDeviceGetAttribute(getattr(names, f"CU_DEVICE_ATTRIBUTE_{name}"), gpu)))

        capability = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
        limits = attribute("MULTIPROCESSOR_COUNT"), attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self.device, self.ordinal, self.memory = gpu_device(capability, *limits), ordinal, ("cuda", ordinal)
        self.hardware = check(cu.cuDeviceGetName(128, gpu)).partition(b"\0")[0].decode()
        self.toolchain, self.context = toolchain(self.device), check(cu.cuDevicePrimaryCtxRetain(gpu))
        self._stream_object, self.stream = stream, None if stream is None else _stream_handle(stream)
        self._in_flight = InFlight(CudaEvent.is_done)

    @cached_property
    def library(self) -> Any:  # type: ignore[override]
        given = type(self._stream_object).__module__.partition(".")[0]
        for package in (given, "cupy", "torch"):
            if package in ("cupy", "torch") and importlib.util.find_spec(package):
                return importlib.import_module(f"gpudnn.engines.{package}_arrays").LIBRARY
        raise DeviceError(f"CUDA arrays need CuPy or torch; {_INSTALL}")

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.stream or 0

    def current(self) -> _Current:
        return _Current(self.context)

    def wait(self) -> None:
        with self.current():
            check(driver().cuCtxSynchronize() if self.stream is None else driver().cuStreamSynchronize(self.stream))
        self._in_flight.release_finished()

    def _code_owner(self) -> Any:
        return self.ordinal

    def _load(self, code: bytes, kernel: Kernel) -> Any:
        cu = driver()
        with self.current():
            function = check(cu.cuModuleGetFunction(check(cu.cuModuleLoadData(code)), ENTRY.encode()))
            names = cu.CUfunction_attribute
            spare = self.device.group_memory - check(
                cu.cuFuncGetAttribute(names.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function)
            )
            check(cu.cuFuncSetAttribute(function, names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, spare))
        return function

    def program(self, plan: Plan) -> Program:
        refuse_after_fork("cuda.bindings")
        launches = [_Bound(self.kernel(launch.kernel), launch) for launch in plan.launches]
        return lambda arrays, depends: self._submit(launches, plan.scratch, arrays, depends)

    def _submit(
        self, launches: Sequence[_Bound], scratch: Mapping[str, int], arrays: Mapping[str, Data], depends: Sequence[Any]
    ) -> Event:
        """Scratch memory comes from the arrays' own library, whose allocator knows about streams and graphs."""
        refuse_after_fork("cuda.bindings")
        library: Any = arrays["dst"].library
        stream = own = library.current_stream(self)
        addresses, held = {}, [arrays]
        for name, data in arrays.items():
            addresses[name] = data.address
            if data.library is not library and self.stream is None and data.library.current_stream(self) != own:  # type: ignore[attr-defined]
                raise TypeError("these arrays belong to libraries whose current streams differ; make them the same")
        if self.stream is not None:
            stream = self.stream
        for name, size in scratch.items():
            addresses[name], owner = library.scratch(self, size, stream)
            held.append(owner)

        with _Current(self.context):
            for event in depends:
                _follow(stream, event)
            self._launch(launches, addresses, stream)
        event = CudaEvent(self, stream)
        if stream != own:
            self._hold(event, held)
        return event

    def mark(self, data: Any) -> CudaEvent:
        return CudaEvent(self, data.library.current_stream(self))

    def follow(self, event: Any, data: Any) -> None:
        if event.stream != (stream := data.library.current_stream(self)):
            _follow(stream, event)

    def replayer(self, plan: Plan, arrays: Mapping[str, Data]) -> Callable[[], Event]:
        cu, program, library = driver(), self.program(plan), cast(Any, arrays["dst"].library)
        launches = [_Bound(self.kernel(launch.kernel), launch) for launch in plan.launches]
        with self.current():
            stream = check(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
            try:
                check(cu.cuStreamBeginCapture(stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
                self._launch(launches, {name: data.address for name, data in arrays.items()}, stream)
                graph = check(cu.cuStreamEndCapture(stream))
                executable = check(cu.cuGraphInstantiate(graph, 0))
                cu.cuGraphDestroy(graph)
            finally:
                cu.cuStreamDestroy(stream)

        def replay() -> Event:
            stream = library.current_stream(self)
            with self.current():
                if int(check(cu.cuStreamIsCapturing(stream))):  # a graph cannot be launched into another
                    return program(arrays, ())
                check(cu.cuGraphLaunch(executable, stream))
            return CudaEvent(self, stream)

        weakref.finalize(replay, cu.cuGraphExecDestroy, executable).atexit = False
        return replay

    def _launch(self, launches: Sequence[_Bound], addresses: Mapping[str, int], stream: Any) -> None:
        for launch in launches:
            with launch.lock:
                launch.block.raw = launch.words.pack(addresses)
                check(self.bindings.cuLaunchKernel(*launch.shape, stream, launch.parameters, 0))

    def _hold(self, event: CudaEvent, arrays: Any) -> None:
        """A library would reuse a dropped array's memory as soon as its own stream allows, not knowing of ours."""
        if not int(check(driver().cuStreamIsCapturing(self.stream))):
            event.is_done()  # makes its mark now
            self._in_flight.hold(event, arrays)


def _follow(stream: int, event: Any) -> None:
    """Our own events, and those of cuda.core, torch and CuPy, are awaited by the GPU; any other by this thread."""
    handle = next((getattr(event, name) for name in ("handle", "cuda_event", "ptr") if hasattr(event, name)), None)
    if handle is None:
        event.wait()
    elif int(handle):
        check(driver().cuStreamWaitEvent(stream, int(handle), 0))


def _stream_handle(stream: Any) -> int:
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    return int(stream.cuda_stream if hasattr(stream, "cuda_stream") else stream.ptr)


engine_of = cache(CudaEngine)


def open_engine(where: Any) -> CudaEngine:
    refuse_after_fork("cuda.bindings")
    cu = driver()
    if not importlib.util.find_spec("numba_cuda"):
        raise DeviceError(f"numba-cuda is not installed; {_INSTALL}")
    stream = None if isinstance(where, str) else where
    error, context = cu.cuCtxGetCurrent() if stream is None else cu.cuStreamGetCtx(_stream_handle(stream))
    ordinal = 0
    if not error and int(context):
        with _Current(context):
            ordinal = int(check(cu.cuCtxGetDevice()))
    return engine_of(ordinal) if stream is None else CudaEngine(ordinal, stream)


def copy(data: Any, to: int, source: int, size: int) -> None:
    """Copy between the host and `data`, in order with its library's current stream."""
    stream = data.library.current_stream(data.engine)
    with data.engine.current():
        check(driver().cuMemcpyAsync(to, source, size, stream))
        check(driver().cuStreamSynchronize(stream))
