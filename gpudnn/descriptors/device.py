"""What planning and code generation know about a device."""

from __future__ import annotations

from dataclasses import dataclass, replace

from gpudnn.descriptors.types import DataType


@dataclass(frozen=True)
class Device:
    """A kind of hardware. Kernels are chosen and tuned from this alone, so planning needs no device at hand."""

    is_gpu: bool
    units: int  # CPU threads, or GPU multiprocessors
    vector_bytes: int  # the widest access of one thread
    registers: int  # vector registers of a CPU thread; 32-bit registers that a work-item can use without spilling
    largest_group: int = 0  # in work-items; 0 where there are no work-groups
    group_memory: int = 0  # bytes
    has_f64: bool = True
    features: frozenset[str] = frozenset()  # instruction sets: LLVM's names on a CPU, "sm_80" and "sm_90a" on NVIDIA
    sub_group_sizes: tuple[int, ...] = ()  # the work-items that can run in lockstep, ascending; NVIDIA's warp is 32
    argument_bytes: int = 1 << 30  # the most that one launch can pass; a pointer takes up to 16, and a number 8
    allocation_bytes: int = 0  # the largest allocation, where the driver sets a limit

    def lanes(self, dtype: DataType) -> int:
        """Of the widest vector."""
        return self.vector_bytes * 8 // dtype.bits

    def as_gpu(self) -> Device:
        """A CPU that has work-groups, planned for as if it were a GPU. So GPU kernels are tested without one."""
        if self.is_gpu:
            return self
        return replace(self, is_gpu=True, vector_bytes=16, registers=255, features=frozenset())

    @property
    def has_byte_products(self) -> bool:
        """Whether one instruction adds four products of bytes to a sum."""
        return bool({"avx512vnni", "avxvnni"} & self.features)
