"""The largest problems work, absurd ones are refused at once, and long runs use no more memory than short ones."""

import gc
import random
import sys
from pathlib import Path

import numpy as np
import pytest
from gpudnn.kernels.layout.view import _UNCACHED_BYTES
from harness import make_call, stored
from numpy.testing import assert_array_equal
from surroundings import python

import gpudnn as dnn
from gpudnn import post
from gpudnn.descriptors import limits
from gpudnn.runtime.toolchain import Recent

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.mark.slow
def test_a_tensor_of_more_than_2_to_the_31_elements(every_engine):
    rows, width = (1 << 15) + 2, 1 << 16
    row, column = np.arange(width) % 100, np.arange(rows)[:, None] % 151
    huge = dnn.binary("add", *(every_engine.array(x.astype(np.uint8)) for x in (column, row)))
    assert_array_equal(dnn.to_numpy(huge[-3:]), column[-3:] + row)

    image = huge.reshape(rows // 2, 1, 2, width)
    pooled = dnn.max_pool(image, (2, 1), stride=(2, 4096))
    assert_array_equal(dnn.to_numpy(pooled)[:, 0, 0], column.reshape(-1, 2).max(1, keepdims=True) + row[::4096])
    convolved = dnn.conv(image, every_engine.array(np.ones((1, 1, 2, 1), np.int8)), stride=(2, 4096))
    assert_array_equal(dnn.to_numpy(convolved)[:, 0, 0], column.reshape(-1, 2).sum(1, keepdims=True) + 2 * row[::4096])


@pytest.mark.parametrize("start", [0, 1, 8])
def test_a_result_too_large_for_the_cache_lands_at_any_alignment(every_engine, start):
    values = np.random.default_rng(0).random(_UNCACHED_BYTES // 4 + 5, np.float32)
    expected = np.full(values.size + 16, np.nan, np.float32)
    memory = every_engine.array(expected.copy())
    dnn.binary("add", every_engine.array(values), 1, out=memory[start : start + values.size])
    expected[start : start + values.size] = values + 1
    assert_array_equal(dnn.to_numpy(memory), expected)


@pytest.mark.parametrize("groups", [1, 32], ids=["few channels", "depthwise"])
def test_a_convolution_too_large_for_the_cache(every_engine, groups):
    rng = np.random.default_rng(0)
    src = stored(rng.integers(-3, 4, (1, max(groups, 2), 313, 315)), dnn.f32, "nhwc")
    weights = stored(rng.integers(-3, 4, (32, src.shape[1] // groups, 3, 3)), dnn.f32)
    call = make_call("conv", src, weights, padding=1, groups=groups, layout="nhwc")
    assert call.out.desc.nbytes >= _UNCACHED_BYTES
    call.check(every_engine)


ABSURD = {
    "dnn.Desc((1 << 40, 1 << 40))": "2**48",
    "dnn.Desc((2, 2), strides=(1 << 60, 1))": "2**48",
    "dnn.Desc((1,) * 1000)": "at most 12 axes",
    "dnn.Desc((4, 4), layout='aB' + '9' * 30 + 'b')": "",
    "dnn.Desc((4, 4), layout='aB' + '2b' * 1000)": "",
    "dnn.binary('add', np.ones((1,) * 13), 1)": "at most 12 axes",
    "dnn.binary('add', np.broadcast_to(1, (1 << 30, 1)), np.broadcast_to(1, 1 << 30))": "2**48",
    "dnn.eltwise(x, [dnn.post.relu()] * 100_000)": "at most 32 post-ops",
    "dnn.conv(x, x, stride=1 << 70)": "stride must be",
    "dnn.conv(x, x, dilation=1 << 30)": "does not fit",
    "dnn.conv(x, x, padding=1 << 40)": "padding must be",
    "dnn.conv(x, x, padding=1 << 30)": "2**48",
    "dnn.conv(x, x, padding=1 << 20)": "MemoryError",
    "dnn.conv(x, x, groups=1 << 70)": "groups",
    "dnn.conv_transpose(x, x, stride=1 << 30)": "2**48",
    "dnn.conv_transpose(x, x, stride=1 << 20)": "MemoryError",
    "dnn.max_pool(x, (1 << 40, 1))": "kernel must be",
    "dnn.avg_pool(x, (1 << 30, 1 << 30), padding=1 << 29)": "taps",
    "dnn.Engine('host', threads=1 << 20)": "threads must be",
}


@needs_linux
def test_absurd_problems_are_refused_within_a_cap_on_memory_and_time(host):
    script = """
        import resource
        x = np.ones((1, 1, 4, 4), "f4")
        dnn.Engine("host")
        mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (mapped + (2 << 30),) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
        for attempt in sys.argv[1:]:
            try:
                eval(attempt)
                print("accepted")
            except MemoryError:
                print("MemoryError")
            except ValueError as error:
                print("ValueError:", error)
    """
    for (attempt, wanted), answer in zip(ABSURD.items(), python(script, *ABSURD).splitlines(), strict=True):
        assert answer.startswith("MemoryError" if wanted == "MemoryError" else "ValueError"), attempt
        assert wanted in answer, attempt


def test_the_highest_rank_and_the_longest_chain_work(engine):
    x = np.arange(1 << limits.MAX_RANK, dtype=np.float32).reshape((2,) * limits.MAX_RANK)
    assert_array_equal(dnn.to_numpy(dnn.reorder(engine.array(x.T), "abcdefghijkl")), x.T)
    flat = engine.array(x.reshape(-1))
    assert_array_equal(dnn.to_numpy(dnn.eltwise(flat, [post.add(flat)] * limits.MAX_POST_OPS)), 33 * x.reshape(-1))


def resident_megabytes(engine):
    engine.wait()
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) / 256


@needs_linux
def test_memory_is_level_over_100_000_calls(engine):
    x = engine.array(np.ones(64, np.float32))

    def after(calls):
        for _ in range(calls):
            dnn.binary("add", x, 1)
        return resident_megabytes(engine)

    start = after(5_000)
    assert after(100_000) - start < 5  # 50 bytes a call


@needs_linux
def test_memory_is_level_over_1000_image_sizes(engine, monkeypatch):
    """The cache of primitives is made small, so that it is full before the count starts."""
    monkeypatch.setattr("gpudnn.api.dispatch._PRIMITIVES", Recent(64))
    monkeypatch.setattr("gpudnn.api.dispatch._BOUND", Recent(64))
    image, weights = engine.array(np.ones((1, 66, 66, 16), "f4")), engine.array(np.ones((16, 16, 3, 3), "f4"))
    sizes = random.Random(0).sample([(h, w) for h in range(32, 67) for w in range(32, 67)], 1200)

    def after(sizes):
        for height, width in sizes:
            dnn.conv(image[:, :height, :width].transpose(0, 3, 1, 2), weights, padding=1)
        return resident_megabytes(engine)

    start = after(sizes[:200])
    assert after(sizes[200:]) - start < 20  # the results take 150 in all
