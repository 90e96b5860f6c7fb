"""Hardware that gpudnn can plan and compile for without having it."""

from gpudnn.backends.cuda import engine as cuda
from gpudnn.backends.sycl import engine as sycl
from gpudnn.runtime.offline import OfflineEngine

# Iris Xe has the least of Intel's GPUs: few units, small work-groups, and no float64.
INTEL = OfflineEngine(sycl.toolchain(sycl.gpu_device(12, 512, 64 << 10, has_f64=False)))
INTEL_MAX = OfflineEngine(sycl.toolchain(sycl.gpu_device(128, 1024, 128 << 10, has_f64=True)))
AMPERE = OfflineEngine(cuda.toolchain(cuda.gpu_device(80, 108, 163 << 10)))
HOPPER = OfflineEngine(cuda.toolchain(cuda.gpu_device(90, 132, 227 << 10)))
