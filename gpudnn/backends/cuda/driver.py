"""What gpudnn needs of CUDA's driver: errors, contexts, streams and events."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from gpudnn.descriptors.errors import DeviceError
from gpudnn.runtime.interrupts import poll

INSTALL = "install gpudnn with its [cuda] extra"
_OUT_OF_MEMORY, _NOT_READY = 2, 600
_PER_THREAD = 2  # the handle that means another stream in each thread


@cache
def driver() -> Any:
    try:
        from cuda.bindings import driver as bindings
    except ImportError as error:
        raise DeviceError(f"CUDA's Python packages are not installed; {INSTALL}") from error
    try:
        check(bindings.cuInit(0))
    except Exception as error:
        raise DeviceError("no NVIDIA GPU with a working driver was found; install the driver for CUDA 13") from error
    return bindings


def refuse_if_too_old(hardware: str, capability: int, driver_version: int, toolkit_version: int) -> None:
    """Versions are CUDA's own: 13000 is 13.0. A driver runs the machine code of any toolkit of its major version."""
    major = toolkit_version // 1000
    if capability < (oldest := 75 if major >= 13 else 50):
        raise DeviceError(f"{hardware} is sm_{capability}, and CUDA {major} needs sm_{oldest} or later")
    if driver_version // 1000 < major:
        has = f"{driver_version // 1000}.{driver_version % 1000 // 10}"
        raise DeviceError(f"the NVIDIA driver supports CUDA {has}; install the driver for CUDA {major}")


def check(result: Sequence[Any]) -> Any:
    """What a driver call returned, or the error that it reported."""
    if result[0]:
        raise (MemoryError if result[0] == _OUT_OF_MEMORY else DeviceError)(f"CUDA failed with {result[0].name}")
    return result[1] if len(result) > 1 else None


class Current:
    """Makes a GPU's context the current one for a block, if it is not already."""

    def __init__(self, context: Any) -> None:
        self._context, self._is_pushed = context, int(check(driver().cuCtxGetCurrent())) != int(context)

    def __enter__(self) -> None:
        if self._is_pushed:
            check(driver().cuCtxPushCurrent(self._context))

    def __exit__(self, *error: object) -> None:
        if self._is_pushed:
            driver().cuCtxPopCurrent()


@contextmanager
def outside_capture() -> Iterator[None]:
    """For calls that are no part of a graph. While any thread captures one, even a look at an event would spoil it."""
    cu = driver()
    before = check(cu.cuThreadExchangeStreamCaptureMode(cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
    try:
        yield
    finally:
        cu.cuThreadExchangeStreamCaptureMode(before)


class Stream:
    """Its methods need its context to be the current one."""

    __slots__ = ("handle", "owner")

    def __init__(self, handle: int, owner: Any = None) -> None:
        self.handle, self.owner = handle, owner  # CuPy destroys a stream together with its object

    @staticmethod
    def of(owner: Any) -> Stream:
        if hasattr(owner, "__cuda_stream__"):
            return Stream(int(owner.__cuda_stream__()[1]), owner)
        return Stream(int(owner.cuda_stream if hasattr(owner, "cuda_stream") else owner.ptr), owner)

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle

    def is_capturing(self) -> bool:
        return bool(int(check(driver().cuStreamIsCapturing(self.handle))))

    def wait(self) -> None:
        poll(lambda: driver().cuStreamQuery(self.handle)[0] != _NOT_READY)
        check(driver().cuStreamSynchronize(self.handle))

    def holds(self, event: Any) -> bool:
        return isinstance(event, CudaEvent) and event.stream.handle == self.handle != _PER_THREAD

    def follow(self, event: Any) -> None:
        """Our own events, and those of cuda.core, torch and CuPy, are awaited by the GPU; any other by this thread."""
        if self.holds(event):
            return
        handle = next((getattr(event, name) for name in ("handle", "cuda_event", "ptr") if hasattr(event, name)), None)
        if handle is None:
            event.wait()
        elif int(handle):  # torch's is 0 until it is recorded
            check(driver().cuStreamWaitEvent(self.handle, int(handle), 0))


class GraphMemory:
    """Memory of the graph that `stream` is capturing, from this point of it until the object is dropped."""

    def __init__(self, context: Any, stream: Stream, size: int) -> None:
        self._context, self._stream = context, stream
        with Current(context):
            self.address = int(check(driver().cuMemAllocAsync(max(size, 1), stream.handle)))

    def __del__(self) -> None:
        with suppress(Exception), Current(self._context):  # the allocation may have failed
            driver().cuMemFreeAsync(self.address, self._stream.handle)


class _Mark:
    """A recorded event of the driver's."""

    def __init__(self, stream: Stream) -> None:
        self.handle = check(driver().cuEventCreate(int(driver().CUevent_flags.CU_EVENT_DISABLE_TIMING)))
        check(driver().cuEventRecord(self.handle, stream.handle))

    def __del__(self) -> None:
        with suppress(Exception):  # it was never made, or the interpreter is shutting down
            driver().cuEventDestroy(self.handle)


class CudaEvent:
    """Marks a point on a stream. The mark is made when it is first needed, so a call that ignores it pays nothing."""

    __slots__ = ("_context", "_mark", "stream")

    def __init__(self, context: Any, stream: Stream) -> None:
        self._context, self.stream = context, stream
        self._mark: Any = None
        if stream.handle == _PER_THREAD:
            self.recorded()

    def recorded(self) -> CudaEvent:
        if self._mark is None:
            with Current(self._context):
                self._mark = _Mark(self.stream)
        return self

    @property
    def handle(self) -> Any:
        return self.recorded()._mark.handle

    def wait(self) -> None:
        with Current(self._context):
            poll(lambda: driver().cuEventQuery(self.handle)[0] != _NOT_READY)
            check(driver().cuEventSynchronize(self.handle))

    def is_done(self) -> bool:
        """Work that has failed is over too."""
        with Current(self._context), outside_capture():
            return bool(driver().cuEventQuery(self.handle)[0] != _NOT_READY)
