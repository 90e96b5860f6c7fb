"""torch's tensors, on the CPU and on CUDA."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch

from gpudnn.backends.cuda import engine as cuda
from gpudnn.backends.cuda.driver import Stream
from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.types import ALL_TYPES, DataType
from gpudnn.runtime.arrays import Library, bytes_desc, strided_desc
from gpudnn.runtime.engine import Data, Engine, new_data

_TORCH_TYPES = {
    t: getattr(torch, str(t.numpy_name)) for t in ALL_TYPES if t.bits > 4 and hasattr(torch, str(t.numpy_name))
}
_OUR_TYPES = {theirs: ours for ours, theirs in _TORCH_TYPES.items()}
_host = cache(lambda: Engine("host"))


class _OutOfMemory(MemoryError, torch.cuda.OutOfMemoryError):  # type: ignore[misc]
    """Code that was written for either library catches it."""


def _wrapped(stream: Stream, ordinal: int) -> Any:
    return torch.cuda.ExternalStream(stream.handle, ordinal) if stream.handle else torch.cuda.default_stream(ordinal)


class Torch(Library):
    def inspect(self, tensor: torch.Tensor) -> Data:
        if tensor.requires_grad and torch.is_grad_enabled():
            raise TypeError("this would cut a tensor off from autograd; use gpudnn.torch, torch.no_grad() or detach()")
        if (
            tensor.dtype not in _OUR_TYPES
            or tensor.layout is not torch.strided
            or not (tensor.is_cuda or tensor.is_cpu)
        ):
            raise TypeError(
                f"expected a real, strided tensor on the CPU or on CUDA; got {tensor.dtype} on {tensor.device}"
            )
        engine = cuda.engine_of(tensor.get_device()) if tensor.is_cuda else _host()
        is_plain = not tensor.is_neg()
        tensor = tensor if is_plain else tensor.resolve_neg()
        desc = strided_desc(tensor.shape, tensor.stride(), _OUR_TYPES[tensor.dtype])
        return new_data((desc, tensor.data_ptr(), tensor, engine, self, is_plain))

    def mark_written(self, data: Data) -> None:
        """Autograd notices by the version counter that a tensor which it saved has changed."""
        if data.owner.is_inference() and not torch.is_inference_mode_enabled():
            raise RuntimeError("an inference tensor cannot be written outside torch.inference_mode(); write to a clone")
        torch.autograd.graph.increment_version(data.owner)

    def has_type(self, engine: Engine, dtype: DataType) -> bool:
        return dtype in _TORCH_TYPES

    def current_stream(self, engine: Any) -> Stream:
        """torch never destroys its streams. Its public call takes several microseconds."""
        return Stream(torch._C._cuda_getCurrentRawStream(engine.ordinal))

    def allocate(self, engine: Any, desc: Desc, like: Data | None = None) -> Any:
        if like is None and torch.is_inference_mode_enabled():  # gpudnn's own memory outlives the mode
            with torch.inference_mode(False):
                return self.allocate(engine, desc)
        device = getattr(engine, "ordinal", "cpu")
        try:
            return torch.empty_strided(desc.shape, desc.strides, dtype=_TORCH_TYPES[desc.dtype], device=device)
        except RuntimeError as error:
            if isinstance(error, torch.cuda.OutOfMemoryError) or "allocate memory" in str(error):
                raise _OutOfMemory(str(error)) from error
            raise

    def scratch(self, engine: Any, size: int, stream: Stream) -> tuple[int, Any]:
        """An address, and its owner. The memory is free for work on `stream`."""
        if stream.handle == self.current_stream(engine).handle:
            memory = self.allocate(engine, bytes_desc(size))
        else:
            with torch.cuda.stream(_wrapped(stream, engine.ordinal)):
                memory = self.allocate(engine, bytes_desc(size))
        return memory.data_ptr(), memory

    def as_bytes(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.reshape(-1).view(torch.uint8)

    def copy(self, data: Data, to: int, source: int, size: int) -> None:
        (cuda.copy if data.owner.is_cuda else super().copy)(data, to, source, size)


LIBRARY = Torch()
