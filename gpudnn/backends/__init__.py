"""The engines for devices, and their array libraries. Importing one of these packages registers it."""

from gpudnn.backends import cuda, sycl  # noqa: F401
from gpudnn.runtime.registry import ArrayFamily, register

register(ArrayFamily("torch", f"{__name__}.torch_arrays", ("torch.Tensor",)))
