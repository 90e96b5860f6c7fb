"""A barrier that cannot deadlock with dpnp.

dpctl's own barrier also waits for the queue's host tasks. dpnp's take the GIL to let go of an array from DLPack or
another queue, and dpnp holds the GIL while oneMKL waits for a kernel. So no kernel may stand behind such a task.
"""

from __future__ import annotations

from ctypes import c_void_p
from typing import Any

from gpudnn.backends.sycl import cxx

_BARRIER = "_ZN4sycl3_V15queue25ext_oneapi_submit_barrierERKSt6vectorINS0_5eventESaIS3_EERKNS0_6detail13code_locationE"
_Vector, _NO_LOCATION = c_void_p * 3, (c_void_p * 4)()  # a `std::vector` is its start, its end, and its room's end


def hold_back(queue: Any, event: Any) -> None:
    """Make whatever is queued later wait for this event. SYCL's barrier with a wait list waits for nothing else."""
    start, barrier = event.addressof_ref(), cxx.new()
    events = _Vector(start, end := start + cxx.OBJECT_BYTES, end)
    cxx.function(_BARRIER, True)(barrier, c_void_p(queue.addressof_ref()), events, _NO_LOCATION)
    cxx.function("DPCTLEvent_Delete")(barrier)
