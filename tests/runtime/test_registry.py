"""An engine or an array library joins with one registration, and other libraries' arrays keep their flags."""

import ctypes
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from surroundings import Foreign

import gpudnn as dnn
from gpudnn.runtime import arrays, dlpack, registry
from gpudnn.runtime.engine import survey


@pytest.fixture
def module(monkeypatch):
    """For a family's engines and arrays. What a test registers is forgotten after it."""
    for owner, name in ((registry, "ENGINES"), (registry, "ARRAYS"), (arrays, "_inspectors")):
        monkeypatch.setattr(owner, name, getattr(owner, name).copy())
    monkeypatch.setitem(sys.modules, "abacus", SimpleNamespace())
    return sys.modules["abacus"]


def test_a_new_engine_is_opened_by_name_by_queue_and_by_default(host, module):
    opened = []
    module.open_engine = lambda where, **options: opened.append((where, options)) or host
    registry.register(registry.EngineFamily("abacus", "abacus", {"abacus:0": 0}, "a rod", lambda x: x == 7, ("beads",)))
    assert [dnn.Engine(), dnn.Engine("abacus", beads=3), dnn.Engine(7)] == [host] * 3
    assert opened == [("abacus:0", {}), ("abacus", {"beads": 3}), (7, {})]
    assert next(iter(survey())) == "abacus:0"
    with pytest.raises(ValueError, match=r"beads= is for Engine\('abacus'\), not for 'host'"):
        dnn.Engine("host", beads=3)
    with pytest.raises(TypeError, match="a rod or an engine's name, got 8"):
        dnn.Engine(8)


def test_a_new_array_library_is_taken(host, module):
    class Beads(SimpleNamespace):
        pass

    module.LIBRARY = SimpleNamespace(inspect=lambda beads: arrays.inspect(beads.values))
    registry.register(registry.ArrayFamily("Beads", "abacus", (f"{__name__}.Beads",)))
    assert dnn.binary("add", Beads(values=np.ones(2, np.float32)), 1).tolist() == [2, 2]


def test_an_engine_refuses_to_drop_a_mask(engine):
    masked = np.ma.array([1, 2], np.float32, mask=[True, False])
    for values in (masked, [masked, masked], [[1, np.ma.masked]]):
        with pytest.raises(TypeError, match="mask would be ignored"):
            engine.array(values)


@pytest.mark.parametrize(("flags", "is_writable"), [(0, True), (1, False), (2, False), (4, True)])
def test_dlpack_s_flags_for_read_only_memory_and_for_a_copy_are_seen(flags, is_writable):
    header, name = (ctypes.c_uint64 * 4)(1, 0, 0, flags), b"dltensor_versioned"
    new = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
    capsule = new(("PyCapsule_New", ctypes.pythonapi))(header, name, None)
    export = dlpack.Export(SimpleNamespace(__dlpack__=lambda **_: capsule, __dlpack_device__=None))
    assert export.__dlpack__(max_version=(1, 0)) is capsule
    assert export.is_writable is is_writable


def test_a_read_only_array_of_another_library_is_read_and_never_written(engine):
    if engine.name == "cuda" or (engine.name == "host" and np.lib.NumpyVersion(np.__version__) < "2.1.0"):
        pytest.skip("its library exports no read-only array")
    x = engine.array(np.ones(4, np.float32))
    x.flags["W"] = False
    assert_array_equal(dnn.to_numpy(dnn.binary("add", Foreign(x), 1)), 2)
    for out in (Foreign(x), dnn.Tensor(dnn.describe(x), Foreign(x))):
        with pytest.raises(ValueError, match="read-only"):
            dnn.binary("add", x, 1, out=out)
    assert_array_equal(dnn.to_numpy(x), 1)
