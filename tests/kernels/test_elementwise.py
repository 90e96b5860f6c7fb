"""The ways of sweeping that only particular shapes reach."""

import numpy as np
import pytest
from harness import make_call, stored

import gpudnn as dnn
from gpudnn import post

random = np.random.default_rng(0)


@pytest.mark.parametrize(("columns", "dtype"), [(2, dnn.f64), (3, dnn.f32), (3, dnn.u8), (4, dnn.f16)])
def test_short_rows_take_operands_that_are_dense_broadcast_or_transposed(engine, columns, dtype):
    if engine.device.is_gpu:
        pytest.skip("the kernel is for CPUs")
    for rows in (16, 37):
        shapes = [(2, rows, columns), (columns,), (2, rows, 1), (2, 1, columns)]
        x, by_column, by_row, by_image = (stored(random.integers(0, 9, shape), dtype) for shape in shapes)
        transposed = stored(random.integers(0, 9, shapes[0]), dtype, "acb")
        steps = [post.add(by_row), post.sub(by_image), post.add(transposed)]
        call = make_call("binary", "mul", x, by_column, post=steps, dtype=dtype)
        assert "short_rows" in call.primitive(engine, "broadcast").explain()
        call.check(engine, "broadcast")


@pytest.mark.parametrize("shape", [(1030, 1031), (5, 400_003)])
def test_a_gpu_work_item_takes_several_elements_of_a_misaligned_view(every_engine, shape):
    x, y = random.random((2, *shape), np.float32)
    out = every_engine.array(y)
    dnn.binary("add", every_engine.array(x)[1:-1, 2:], out[1:-1, 1:-1], out=out[1:-1, 1:-1])
    y[1:-1, 1:-1] += x[1:-1, 2:]
    np.testing.assert_array_equal(dnn.to_numpy(out), y)


@pytest.mark.parametrize(("shape", "other"), [((3, 5, 9), (5, 1)), ((7, 3), (7, 1)), ((5, 13), (13,))])
def test_rows_of_an_odd_length_meet_a_broadcast_operand(gpu_engine, shape, other):
    a, b = (stored(np.arange(np.prod(each)).reshape(each), dnn.f16) for each in (shape, other))
    make_call("binary", "sub", a, b, dtype=dnn.f16).check(gpu_engine)


@pytest.mark.parametrize("shape", [(1, 1, 1028), (17, 2, 6)], ids=["a lone row", "rows"])
def test_a_gpu_takes_several_places_at_once(gpu_engine, shape, monkeypatch):
    monkeypatch.setattr("gpudnn.kernels.elementwise.gather._LEAST_REPEATED", 0)
    src = stored(random.integers(-3, 4, shape), dnn.f32)
    make_call("eltwise", src, [post.tanh()]).check(gpu_engine)
    make_call("concat", [src, stored(random.integers(9, size=(*shape[:2], 7)), dnn.f32)], 2).check(gpu_engine)
