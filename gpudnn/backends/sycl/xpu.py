"""What dpctl makes of torch's XPU streams and tensors. A stream is a SYCL queue that runs in order."""

from __future__ import annotations

import ctypes
from functools import cache
from typing import Any

import dpctl
import dpctl.memory
import dpnp
import torch

from gpudnn.descriptors.errors import DeviceError

_QUEUE = b"SyclQueueRef"  # dpctl's name for a capsule that holds a `sycl::queue *`
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # dpnp lacks some of torch's types
_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


class Memory(dpctl.memory.MemoryUSMDevice):  # type: ignore[misc]
    """What a tensor lies in."""

    tensor: Any


def memory_of(tensor: Any) -> Memory:
    try:
        view = dpnp.from_dlpack(tensor.detach().view(_INTEGERS[tensor.itemsize]))
    except BufferError as error:
        raise DeviceError(
            f"dpnp cannot see torch's memory on {tensor.device}: {error}. The two must use the same SYCL runtime"
        ) from error
    memory = Memory(view.get_array().usm_data)
    memory.tensor = tensor
    return memory


@cache
def queue_of(stream: Any) -> Any:
    """Another runtime's queue would crash dpctl. Its memory is merely unknown there, so that is tried first."""
    memory_of(torch.empty_strided((1,), (1,), dtype=torch.int8, device=stream.device))
    return dpctl.SyclQueue(_capsule(stream.sycl_queue, _QUEUE, None))
