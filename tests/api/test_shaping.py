"""Concat, pad, take and resize: known results, empty tensors and bad input. Random calls are in test_properties.py."""

import re

import numpy as np
import pytest
from harness import make_call, stored
from numpy.testing import assert_array_equal

import gpudnn as dnn
from gpudnn import post, reference
from gpudnn.runtime.arrays import inspect
from gpudnn.runtime.index_check import IndexCheck

IMAGE = np.ones((1, 2, 3, 4), np.float32)


def test_a_given_scale_is_not_recomputed(engine):
    got = dnn.resize(engine.array(np.float32([[[0, 6, 12]]])), scale=1.5, mode="linear")
    np.testing.assert_allclose(dnn.to_numpy(got), [[[0, 3, 7, 11]]], rtol=1e-6)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("channels", [1, 3])
def test_a_vector_finds_all_of_its_taps_at_any_ratio(host, mode, channels):
    """A CPU permutes one to five vectors of the source, or else loads lane by lane."""
    x = np.random.default_rng(0).normal(size=(1, 211, channels)).astype(np.float32).transpose(0, 2, 1)
    for size in (*range(30, 330, 7), 422, 1, 2000):
        got, want = dnn.resize(x, size, mode=mode), reference.resize(x, size, mode=mode)
        assert reference.error(got, want, dnn.f32) < 2e-6, size


def test_a_long_axis_is_resized_at_exact_positions(host):
    """In f32 they would be off by a tenth of an element."""
    x = (np.arange(1_500_001, dtype=np.float32) % 2).reshape(1, 1, -1)
    got = dnn.resize(x, 4_500_001, mode="linear", align_corners=True)
    np.testing.assert_allclose(got.ravel()[-7:], np.array([0, 1, 2, 3, 2, 1, 0]) / 3, atol=1e-6)


def test_antialiasing_spreads_a_nan_no_further_than_its_filter(host):
    x = np.ones((1, 1, 30), np.float32)
    x[..., 14] = np.nan
    got = dnn.resize(x, 12, mode="linear", antialias=True)
    assert np.flatnonzero(np.isnan(got)).tolist() == [5, 6]


def test_concat_promotes(engine):
    got = dnn.to_numpy(dnn.concat([engine.array(np.int8([1, -2])), engine.array(np.int32([70000]))], 0))
    assert (got.dtype, got.tolist()) == (np.int32, [1, -2, 70000])


def test_concat_takes_any_number_of_arrays_and_may_write_over_them(host):
    x = np.arange(600.0)
    want = np.concatenate(parts := np.split(x, 300)[::-1])
    assert_array_equal(dnn.concat(parts, 0, out=x), want)


def test_a_concat_primitive_takes_its_arrays_as_a_list(host):
    a, b, dst = np.float32([1, 2]), np.float32([3]), np.zeros(3, np.float32)
    dnn.Concat(host, [dnn.describe(a), dnn.describe(b)], -1)(arrays=[a, b], dst=dst).wait()
    assert dst.tolist() == [1, 2, 3]


@pytest.mark.parametrize("mode", ["constant", "reflect", "symmetric", "replicate", "circular"])
def test_padding_may_be_longer_than_the_array(host, mode):
    for size in (1, 2, 5, 21):
        x = stored(np.arange(size * 3).reshape(size, 3), dnn.f32)
        for pair in ((size - 1, size - 1), (size, 0), (0, size), (47, 50), (-size, size + 3), (30, -size - 2)):
            make_call("pad", x, [pair, (0, 0)], mode=mode).check(host)


def test_a_padding_value_takes_the_type_of_the_array(host):
    assert dnn.pad(np.int64([1]), [(1, 0)], value=2**62 + 1).tolist() == [2**62 + 1, 1]
    assert [dnn.pad(np.uint8([1]), [(0, 1)], value=value)[1] for value in (300, -1, 2.5)] == [255, 0, 2]
    assert dnn.pad(np.float16([1]), [(0, 1)], value=-np.inf, post=[post.exp()])[1] == 0


def test_convolution_pads_symmetrically(host):
    got = dnn.conv(np.float32([[[1, 2, 3]]]), np.ones((1, 1, 1), np.float32), padding=2, padding_mode="symmetric")
    assert got.ravel().tolist() == [2, 1, 1, 2, 3, 3, 2]


def test_an_index_out_of_range_is_an_error_before_anything_is_written(every_engine):
    x, out = every_engine.array(np.int32([10, 20, 30])), every_engine.array(np.zeros(37, np.int32))
    for stray in (3, -4, 2**32, -(2**63)):
        with pytest.raises(IndexError, match=rf"indices\[36\] is {stray}, .* size 3"):
            dnn.take(x, every_engine.array(np.int64([0] * 36 + [stray])), 0, out=out)
    assert not dnn.to_numpy(out).any()
    assert dnn.to_numpy(dnn.take(x, every_engine.array(np.int64([-1] * 37)), 0)).tolist() == [30] * 37


@pytest.mark.parametrize("shape", [(300_001,), (601, 500)], ids=["plain", "strided"])
def test_every_work_group_s_stretch_of_the_indices_is_checked(every_engine, shape):
    x, indices = every_engine.array(np.int8([1, 2, 3])), every_engine.array(np.zeros(shape, np.int32))
    indices = indices[:, ::2] if len(shape) > 1 else indices
    size = int(np.prod(indices.shape))
    for at in (np.unravel_index(position, tuple(indices.shape)) for position in (0, size // 3, size - 1)):
        at = tuple(map(int, at))
        indices[at] = 3
        with pytest.raises(IndexError, match=re.escape(f"{list(at)} is 3")):
            dnn.take(x, indices, 0)
        indices[at] = -3
        assert (dnn.to_numpy(dnn.take(x, indices, 0)) == 1).all()
    valid = inspect(indices)  # a false alarm would only be slow, since the host then looks for itself
    assert IndexCheck(every_engine, "indices", valid.desc, 3).start(valid.address, valid.owner, valid.library, ())()


def test_checks_that_share_a_slot_of_the_mailbox_hide_no_stray_index(every_engine, monkeypatch):
    monkeypatch.setattr("gpudnn.runtime.index_check.MAILBOX_BYTES", 8)
    stray, valid = (inspect(every_engine.array(np.int64([0, last]))) for last in (3, 2))
    check = IndexCheck(every_engine, "indices", valid.desc, 3)
    verdicts = [check.start(x.address, x.owner, x.library, ()) for x in (valid, stray, valid)]
    every_engine.wait()
    assert [verdict() for verdict in verdicts[1:]] == [False, True]


def test_a_capture_of_many_takes_checks_each_once(engine, monkeypatch):
    x, indices, repeated = engine.array(np.int32([10, 20, 30])), engine.array(np.int64([0, 2])), []
    captured = dnn.capture(lambda *each: [dnn.take(x, i, 0) for i in each], *[indices] * 40)
    monkeypatch.setattr(IndexCheck, "__call__", lambda *_: repeated.append(1))
    assert dnn.to_numpy(captured(*[indices] * 40)[-1]).tolist() == [10, 30]
    assert not repeated


def test_a_take_primitive_checks_its_indices_too(host):
    arrays = {"src": np.zeros(3), "indices": np.uint64([2**64 - 1])}
    with pytest.raises(IndexError, match=str(2**64 - 1)):
        dnn.Take(host, *map(dnn.describe, arrays.values()), 0)(**arrays, dst=np.zeros(1))


@pytest.mark.parametrize(("size", "dtype"), [(29, np.float32), (7, np.int16)])
def test_take_permutes_a_short_axis(engine, size, dtype):
    x, indices = np.arange(5 * size, dtype=dtype).reshape(5, size), np.arange(-size, size)[::-1].copy()
    np.testing.assert_array_equal(dnn.to_numpy(dnn.take(engine.array(x), engine.array(indices), 1)), x[:, indices])


def test_a_captured_take_never_reads_astray(host):
    x = np.int32([10, 20, 30])
    captured = dnn.capture(lambda indices: dnn.take(x, indices, 0), np.int64([0, 1, 2]))
    captured.inputs[0][...] = [-3, 2**40, -(2**40)]
    captured.replay().wait()
    assert captured.outputs.tolist() == [10, 30, 30]


def test_a_capture_and_a_fused_function_raise_as_the_function_does(engine):
    x, valid, stray = (engine.array(np.int32(values)) for values in ([10, 20, 30], [0, 1], [0, 7]))
    for function in (lambda i: dnn.take(x, i, 0), lambda i: dnn.take(x, dnn.binary("add", i, 1), 0)):
        for faster in (dnn.capture(function, valid), dnn.fuse(function)):
            assert_array_equal(dnn.to_numpy(faster(valid)), dnn.to_numpy(function(valid)))
            with pytest.raises(IndexError, match="out of range"):
                faster(stray)
    with pytest.raises(IndexError, match="is 7"):
        dnn.capture(lambda src: dnn.take(src, stray, 0), x)


def test_they_take_part_in_a_fused_function(engine):
    def function(x):
        large = dnn.resize(x + 1, scale=2, mode="linear") * 2
        return dnn.concat([dnn.pad(x, [(0, 0), (0, 0), (2, 1), (0, 4)], value=3) - 1, dnn.take(large, [1], 1)], 1) * 3

    x = engine.array(np.arange(24, dtype=np.float32).reshape(IMAGE.shape))
    for faster in (dnn.fuse(function), dnn.capture(function, x)):
        assert_array_equal(dnn.to_numpy(faster(x)), dnn.to_numpy(function(x)))


def test_indices_may_be_python_integers(engine):
    x = np.arange(6, dtype=np.int32).reshape(2, 3)
    for indices, axis in ((1, 0), ([[2, 0]], 1), ([], 1), (range(5), None)):
        assert_array_equal(
            dnn.to_numpy(dnn.take(engine.array(x), indices, axis)), np.take(x, indices, axis), strict=True
        )


def test_empty_tensors(host):
    empty = np.zeros((2, 0, 3), np.float32)
    assert dnn.concat([empty, empty], 2).shape == (2, 0, 6)
    assert_array_equal(dnn.concat([empty, IMAGE[0, :, :, :3], empty], 1), IMAGE[0, :, :, :3])
    assert_array_equal(dnn.pad(empty, [(0, 0), (1, 1), (0, 0)], value=7), np.full((2, 2, 3), 7))
    assert dnn.pad(empty, [(1, 1), (0, 0), (0, -3)], mode="reflect").shape == (4, 0, 0)
    assert dnn.take(empty, np.int32([2, 0]), 2).shape == (2, 0, 2)
    assert dnn.take(empty, np.int32([]), 1).shape == (2, 0, 3)
    assert dnn.resize(empty, scale=2, mode="cubic").shape == (2, 0, 6)
    assert dnn.resize(IMAGE, scale=0.3).shape == (1, 2, 0, 1)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: dnn.concat([], 0), ValueError, "at least one"),
        (lambda: dnn.concat(IMAGE, 0), TypeError, "list or a tuple"),
        (lambda: dnn.concat([IMAGE, 1.0], 0), TypeError, r"arrays\[1\] must be an array"),
        (lambda: dnn.concat([IMAGE, IMAGE[..., :2]], 1), ValueError, r"\(1, 2, 3, 2\) .* only along axis 1"),
        (lambda: dnn.concat([IMAGE], 4), ValueError, "axis 4 is out of range"),
        (lambda: dnn.concat([IMAGE], (0, 1)), TypeError, "axis must be an integer"),
        (lambda: dnn.pad(IMAGE, [1, 1, 1, 1]), ValueError, "pair for each axis"),
        (lambda: dnn.pad(IMAGE[0, 0], [(1, 1)]), ValueError, "pair for each axis"),
        (lambda: dnn.pad(IMAGE[0, 0, 0], [(1.5, 1)]), TypeError, "1.5"),
        (lambda: dnn.pad(IMAGE[0, 0, 0], [(-3, -2)]), ValueError, "crops more"),
        (lambda: dnn.pad(IMAGE[0, 0, 0], [(1, 1)], mode="edge"), ValueError, "replicate"),
        (lambda: dnn.pad(IMAGE[0, 0, 0], [(1, 1)], mode="reflect", value=1), ValueError, "'constant'"),
        (lambda: dnn.pad(IMAGE[0, 0, 0], [(1, 1)], value=IMAGE), TypeError, "must be a number"),
        (lambda: dnn.pad(np.zeros(0), [(1, 1)], mode="circular"), ValueError, "empty axis"),
        (lambda: dnn.pad(np.int8([1]), [(1, 1)], value=np.nan), ValueError, "NaN"),
        (lambda: dnn.take(IMAGE, IMAGE, 0), TypeError, "must be integers"),
        (lambda: dnn.take(np.zeros(0), [0], 0), IndexError, "no index is in range"),
        (lambda: dnn.take(np.zeros((0, 2)), [2], 1), IndexError, "is 2"),
        (lambda: dnn.resize(IMAGE), ValueError, "either size or scale"),
        (lambda: dnn.resize(IMAGE, 2, scale=2), ValueError, "either size or scale"),
        (lambda: dnn.resize(IMAGE[0, 0], 2), ValueError, "spatial axes"),
        (lambda: dnn.resize(IMAGE, (1, 2, 3)), ValueError, "2 entries"),
        (lambda: dnn.resize(IMAGE, -1), ValueError, "cannot be resized"),
        (lambda: dnn.resize(IMAGE[..., :0], 2), ValueError, "cannot be resized"),
        (lambda: dnn.resize(IMAGE, scale=np.nan), ValueError, "positive, finite"),
        (lambda: dnn.resize(IMAGE, scale="2"), TypeError, "must be a number"),
        (lambda: dnn.resize(IMAGE, 2, mode="bilinear"), ValueError, "nearest, linear, cubic"),
        (lambda: dnn.resize(IMAGE, 2, antialias=True), ValueError, "not for 'nearest'"),
    ],
)
def test_bad_input_is_refused(host, call, error, message):
    with pytest.raises(error, match=message):
        call()
