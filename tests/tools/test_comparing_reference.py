"""`dnn.compare(..., against="reference")`: it finds faults that all engines share, and passes mere rounding."""

import os
import subprocess
import sys
from textwrap import dedent

import numpy as np
import pytest
from comparing import module_of, noise
from test_comparing import X, compare_spoilt

import gpudnn as dnn
from gpudnn import ndimage, post


def agrees(function, *arguments, **keywords):
    report = dnn.compare(function, *arguments, against="reference", **keywords)
    assert report, str(report)
    return report


def test_a_fault_in_a_shared_kernel_is_caught(tmp_path):
    """Its kernels must stay out of the other tests' cache, so it has a process of its own."""
    program = """
        import numpy as np, gpudnn as dnn
        from gpudnn.kernels.math.ops import OPS

        right = OPS["tanh"].function
        OPS["tanh"] = OPS["tanh"]._replace(function=lambda x: right(x) * 1.001)
        x = np.random.default_rng(0).normal(size=(8, 16)).astype("f4")
        plain = lambda x: dnn.eltwise(dnn.binary("add", x, x), [dnn.post.tanh()])
        for function in (plain, dnn.fuse(lambda x: np.tanh(x) + 1), dnn.fuse(lambda x: np.tanh(x).max(1))):
            print(dnn.compare(function, x, against="reference").first.call)
    """
    environment = os.environ | {"GPUDNN_CACHE_DIR": str(tmp_path)}
    found = subprocess.run([sys.executable, "-c", dedent(program)], env=environment, cwd=tmp_path, capture_output=True)
    assert found.stdout.split() == [b"1", b"0", b"0"], found.stderr.decode()


@pytest.mark.parametrize(("value", "is_right"), [(9.00001, True), (9.01, False), (np.nan, False), (np.inf, False)])
def test_a_spoilt_element(engine, value, is_right):
    report = compare_spoilt(engine.array(X + np.float32(1e-5)), value, against="reference")
    assert [(x.call, x.index) for x in report.divergences] == [(1, (1, 2))] * (not is_right)
    assert "the reference" in str(report)


def test_keywords_reach_the_function():
    assert agrees(dnn.binary, "add", b=2, a=X).result.tolist() == (X + 2).tolist()


def test_packed_weights_and_results_in_place(host):
    x, w = noise(host, (2, 8, 9, 9), (8, 4, 3, 3))
    conv = dnn.Convolution(host, dnn.describe(x), dnn.Desc(w.shape, dnn.f32, "any"), padding=1, groups=2)

    def net(x):
        conv(src=x, weights=dnn.reorder(w, conv.weights), dst=(y := host.empty(conv.dst))).wait()
        return dnn.max_pool(dnn.eltwise(x, [post.sum(), post.log()], out=y), (2, 2), return_indices=True)

    assert str(agrees(net, x)) == "all 4 calls agree with the reference"


def test_what_a_graph_fuses(engine):
    xp, (x, w) = module_of(engine), noise(engine, (1, 8, 9, 9), (8, 8, 3, 3))

    def net(x):
        y = xp.sin(dnn.conv(x, w, padding=1)) * 0.3
        counts = (y[..., 1:] - y[..., :-1] > 0).astype("i1") * 100 + 100  # which wraps
        return counts, (y * y + 1).sum(-1)

    assert len(agrees(dnn.fuse(net), x).calls) > 1


def test_rounding_that_cancellation_or_a_threshold_magnifies_is_no_fault(host):
    field = (1e4 + np.random.default_rng(0).normal(size=(1, 1, 200, 200))).astype("f4")
    laplace = np.array([[[[0, 0.3, 0], [0.3, -1.2, 0.3], [0, 0.3, 0]]]], "f4")
    for steps in ([], [post.gt(0)]):
        agrees(dnn.conv, field, laplace, post=steps)
        assert not dnn.compare(dnn.conv, field, laplace, post=steps, against="reference", atol=1e-4)


@pytest.mark.parametrize("dtype", ["f4", "u1"])
def test_filters(host, dtype):
    image = np.random.default_rng(0).uniform(0, 255, (21, 70)).astype(dtype)
    agrees(ndimage.gaussian_gradient_magnitude, image, 1.5)
    agrees(ndimage.uniform_filter, image, (4, 9), mode="constant", cval=7)
    agrees(ndimage.maximum_filter, image, footprint=np.eye(3), mode="wrap")


def test_an_index_outside_its_window_is_ignored_by_both(host):
    indices = np.int64([[[[1, 0], [99, 15]]]])
    report = agrees(dnn.max_pool_backward, np.ones((1, 1, 2, 2), "f4"), indices, (1, 1, 4, 4), (2, 2))
    assert np.flatnonzero(report.result).tolist() == [1, 15]
