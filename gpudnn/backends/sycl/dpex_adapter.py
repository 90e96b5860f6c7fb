"""Loads numba-dpex 0.23's kernel compiler beside dpctl 0.22 and dpnp 0.20.

A plain `import numba_dpex` fails there: its launcher links a SYCL runtime of 2024, and its support for dpnp's ufuncs
names functions that have since moved. Compiling kernels needs neither, so they are left out.
"""

from __future__ import annotations

import importlib
import importlib.util
import sys
import warnings
from functools import cache
from types import ModuleType
from typing import Any

import numba
from numba.core import imputils, registry, types
from numba.core.typing import templates

from gpudnn.kernels.language import Kernel, Target, lowering, numba_types


def is_usable() -> bool:
    """It has no wheels after Python 3.11, and fails on Numba 0.61."""
    is_installed = "numba_dpex" in sys.modules or importlib.util.find_spec("numba_dpex") is not None
    return is_installed and numba.version_info.short <= (0, 60)


def _leave_out(name: str, **members: Any) -> None:
    sys.modules[name] = ModuleType(name)
    vars(sys.modules[name]).update(members)


def _module(name: str) -> Any:
    return importlib.import_module(f"numba_dpex.{name}")


@cache
def load() -> Any:
    """numba-dpex's decorators, which turn a Python function into LLVM IR for SPIR-V."""
    import dpctl
    import dpnp.tensor

    registry.cpu_target.target_context.refresh()  # registers the scalar lowerings that the SPIR-V target borrows
    spec = importlib.util.find_spec("numba_dpex")
    assert spec is not None
    package: Any = importlib.util.module_from_spec(spec)
    sys.modules["numba_dpex"] = package
    sys.modules["dpctl.tensor"] = dpctl.tensor = dpnp.tensor
    _leave_out("numba_dpex.core.runtime._dpexrt_python", c_helpers={})
    _leave_out("numba_dpex.core.typing.dpnpdecl", registry=templates.Registry())
    _leave_out("numba_dpex.dpnp_iface.dpnpimpl", registry=imputils.Registry())
    _leave_out("numba_dpex.dpnp_iface.dpnp_ufunc_db", _lazy_init_dpnp_db=lambda: None, _dpnp_ufunc_db={})

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # its translator's package warns about its own syntax
        target = package.spirv_kernel_target = _module("kernel_api_impl.spirv.target")
        target.SPIRVTargetContext.replace_dpnp_ufunc_with_ocl_intrinsics = lambda self: None
        _module("core.dpjit_dispatcher")  # before the decorators, or the package imports in a circle
        decorators, dispatcher = _module("core.decorators"), _module("kernel_api_impl.spirv.dispatcher")
    dispatcher.SPIRVKernelDispatcher._get_dispatcher_for_current_target = lambda self: self  # gone from Numba 0.60

    descriptor, codegen = _module("core.descriptor").dpex_kernel_target, _module("kernel_api_impl.spirv.codegen")
    library = type("Library", (lowering.Unoptimized, codegen.SPIRVCodeLibrary), {})
    descriptor.target_context.codegen()._library_class = library
    numba_types.install(descriptor.typing_context, descriptor.target_context)
    return decorators


def lower(kernel: Kernel, target: Target) -> lowering.Body:
    decorators = load()
    body, record = numba_types.for_numba(kernel, target)
    return lowering.Body.of(decorators.device_func(body).get_compile_result(types.void(record)), "spir_func")
