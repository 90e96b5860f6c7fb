"""An interpreter for the PTX that gpudnn emits, so that NVIDIA's kernels are tested where there is no GPU.

It is written from the PTX manual, not from the kernels. It refuses stray and misaligned accesses, and makes
asynchronous copies land as late as they may. It says nothing of speed, and is no stand-in for a run on the hardware.
"""

from ptx.engine import InterpretedGpu

__all__ = ["InterpretedGpu"]
