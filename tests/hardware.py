"""Hardware that gpudnn can plan and compile for without having it."""

from gpudnn.backends.cuda import engine as cuda
from gpudnn.backends.sycl import engine as sycl
from gpudnn.runtime.offline import OfflineEngine

# The implementations that no GPU takes, and those that only NVIDIA's do.
FOR_CPUS = {"amx", "direct", "reduction", "scatter", "register_tile", "winograd"}
FOR_NVIDIA = {"tensor_core", "tensor_core_f64", "tensor_core_gather", "joined_groups"}


def _intel(units, largest_group, group_memory, **reported):
    device = sycl.gpu_device(units, largest_group, group_memory, argument_bytes=sycl.ARGUMENT_BYTES, **reported)
    return OfflineEngine(sycl.toolchain(device))


# Iris Xe has the least of Intel's GPUs: few units, small work-groups, and no float64.
INTEL = _intel(12, 512, 64 << 10, has_f64=False, sub_group_sizes=(8, 16, 32), allocation_bytes=(4 << 30) - 8192)
INTEL_MAX = _intel(128, 1024, 128 << 10, has_f64=True, sub_group_sizes=(16, 32), allocation_bytes=64 << 30)
# Arc's sub-groups multiply on 8 work-items, and those of Max and Xe2 on 16.
ARC_XMX = _intel(64, 1024, 64 << 10, has_f64=False, sub_group_sizes=(8, 16, 32), features=frozenset({"xmx"}))
MAX_XMX = _intel(128, 1024, 128 << 10, has_f64=True, sub_group_sizes=(16, 32), features=frozenset({"xmx"}))
AMPERE = OfflineEngine(cuda.toolchain(cuda.gpu_device(80, 108, 163 << 10)))
HOPPER = OfflineEngine(cuda.toolchain(cuda.gpu_device(90, 132, 227 << 10)))
