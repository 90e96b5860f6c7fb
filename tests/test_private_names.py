"""The private names of other libraries that gpudnn depends on. This is the one list of them: a test for each.

`gpudnn bench` also calls some of torch's, to time it at its best; test_cli.py runs those.
"""

import ast
import re
import sys
from operator import attrgetter
from pathlib import Path

import numpy as np
import pytest
from surroundings import python

from gpudnn.backends.sycl import cxx
from gpudnn.runtime.arrays import inspect

ROOT = Path(__file__).parents[1]


def test_numpy_keeps_an_array_s_address_first_in_its_struct():
    array = np.arange(10.0)[7::-2]
    assert inspect(array).address == array.ctypes.data


def test_python_s_getframe_is_the_caller_s_frame():
    assert sys._getframe().f_code is test_python_s_getframe_is_the_caller_s_frame.__code__


def test_dpctl_pointer_is_where_an_allocation_starts(sycl):
    memory = sycl.array(np.zeros(8, np.float32)).get_array().usm_data
    assert memory._pointer == memory.__sycl_usm_array_interface__["data"][0]


def test_dpctl_s_program_module_exports_the_constructor_of_a_kernel(sycl):
    """tests/backends/test_sycl_binaries.py runs it, and the functions of the SYCL runtime that go with it."""
    from dpctl.program import _program

    assert "SyclKernel_Make" in _program.__pyx_capi__


def test_dpctl_s_memory_counts_its_holders_where_we_read_them(sycl):
    from dpctl.memory import MemoryUSMDevice

    count = cxx.holders(memory := MemoryUSMDevice(8, queue=sycl.queue))
    copies = [MemoryUSMDevice(memory) for _ in range(3)]
    assert count.value == 4
    copies.clear()
    assert count.value == 1


def test_dpnp_pointer_is_where_a_view_starts(sycl):
    view = sycl.array(np.zeros(8, np.float32))[5::-2].get_array()
    assert view._pointer == view.usm_data._pointer + 20


def test_dpnp_create_from_usm_ndarray_wraps_without_a_copy(sycl):
    array = sycl.array(np.zeros(8, np.float32))
    assert type(array)._create_from_usm_ndarray(array.get_array()).get_array() is array.get_array()


def test_torch_cuda_getCurrentRawStream_is_the_current_stream(cuda):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a build of torch for CUDA")
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert torch._C._cuda_getCurrentRawStream(cuda.ordinal) == stream.cuda_stream
    assert torch._C._cuda_getDevice() == torch.cuda.current_device()


def test_torch_has_the_hooks_of_its_dispatcher():
    """tests/front_ends shows that they do what gpudnn takes them to do."""
    torch = pytest.importorskip("torch")
    names = """
        _C._AutoDispatchBelowAutograd _C._ExcludeDispatchKeyGuard _C._any_requires_grad
        _C._are_functorch_transforms_active _C._dispatch_keys _C._dispatch_tls_is_dispatch_key_included
        _C._dispatch_tls_local_include_set _C._is_any_autocast_enabled _C._is_tracing _C._len_torch_dispatch_stack
        _functorch.utils.enable_single_level_autograd_function Tensor._is_zerotensor _C._is_fwd_grad_enabled
        autograd.forward_ad._current_level autograd.forward_ad._set_fwd_grad_enabled
        autograd.profiler._is_profiler_enabled _C._dynamo.eval_frame.get_eval_frame_callback
        _C._dynamo.guards.TensorGuards _C._dynamo.guards._empty_strided_cpu _C._dynamo.guards._empty_strided_cuda
    """
    assert None not in attrgetter(*names.split())(torch)


@pytest.mark.parametrize("method", ["_insert_getattr_defn", "_insert_get_constant_defn"])
def test_numba_contexts_take_lowerings_one_by_one(method):
    from numba.core.base import BaseContext

    assert getattr(BaseContext, method).__code__.co_argcount == 2


@pytest.mark.parametrize("name", ["_optimize_functions", "_optimize_final_module", "_final_module"])
def test_numba_libraries_have_the_steps_that_lowering_replaces(name):
    from numba.core import codegen

    assert hasattr(codegen.AOTCPUCodegen("test").create_library("test"), name)


def test_numba_s_struct_proxies_give_their_register():
    from numba.core import cgutils

    assert callable(cgutils.ValueStructProxy._getvalue)


def test_numba_takes_an_object_s_type_from_numba_type():
    import numba

    assert numba.typeof(type("Typed", (), {"_numba_type_": numba.int8})()) == numba.int8


@pytest.fixture
def dpex_adapter(sycl):
    from gpudnn.backends.sycl import dpex_adapter

    return dpex_adapter if dpex_adapter.is_usable() else pytest.skip("needs numba-dpex")


def test_numba_dpex_s_adapter_replaces_only_what_is_there(dpex_adapter):
    """It leaves out `_dpexrt_python` and three modules on dpnp's ufuncs, and patches these."""
    patched = {
        "kernel_api_impl/spirv/target.py": ["replace_dpnp_ufunc_with_ocl_intrinsics"],
        "kernel_api_impl/spirv/codegen.py": ["_optimize_final_module", "_library_class"],
        "kernel_api_impl/spirv/dispatcher.py": ["_get_dispatcher_for_current_target"],
    }
    folder = Path(dpex_adapter.load().__file__).parents[1]
    assert [name for file, names in patched.items() for name in names if name not in (folder / file).read_text()] == []


def test_numba_dpex_still_needs_its_adapter(dpex_adapter):
    """Once this fails, the adapter can go."""
    script = """
        import warnings
        warnings.simplefilter("ignore")
        try:
            import numba_dpex
        except Exception:
            print("cannot be imported")
    """
    assert python(script) == "cannot be imported"


def test_no_other_private_name_is_in_use():
    """Every private attribute that the sources name is either defined in them, or tested above."""
    used, ours = set(), set()
    for path in (path for folder in ("gpudnn", "kernels", "host_fallback") for path in (ROOT / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())) if "peers" not in path.parts else ():
            if isinstance(node, ast.Attribute):
                is_own = isinstance(node.value, ast.Name) and node.value.id in ("self", "cls")
                (ours if is_own else used).add(node.attr)
            elif isinstance(node, ast.FunctionDef | ast.Name):
                ours.add(node.name if isinstance(node, ast.FunctionDef) else node.id)
    of_named_tuples, listed = (
        {"_replace", "_asdict", "_fields", "_make"},
        re.findall(r"\w+", Path(__file__).read_text()),
    )
    assert {name for name in used if re.match("_[^_]", name)} - ours - of_named_tuples - set(listed) == set()
