"""Invalid problems raise the right exception, quote their values, and write nothing."""

import re

import numpy as np
import pytest

import gpudnn as dnn
from gpudnn import Desc, Quant, post


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


X, W, Y = ones(2, 4, 6, 6), ones(8, 4, 3, 3), ones(2, 8, 4, 4)
POOLED, INDICES = ones(2, 4, 3, 3), ones(2, 4, 3, 3, dtype=np.int64)
# A valid call of each function. Each case below changes some of its arguments.
VALID = {
    "binary": {"op": "add", "a": X, "b": X},
    "eltwise": {"src": X, "post": [post.relu()]},
    "reorder": {"src": X},
    "softmax": {"src": X, "axis": 1},
    "reduce": {"op": "var", "src": X, "axis": ()},
    "layer_norm": {"src": X},
    "group_norm": {"src": X, "groups": 2},
    "batch_norm": {"src": X},
    "conv": {"src": X, "weights": W},
    "conv_transpose": {"src": Y, "weights": W},
    "matmul": {"a": ones(2, 3, 5), "b": ones(5, 7)},
    "max_pool": {"src": X, "kernel": (2, 2)},
    "avg_pool": {"src": X, "kernel": (2, 2)},
    "conv_backward_data": {"diff_dst": Y, "weights": W, "src_shape": X.shape},
    "conv_backward_weights": {"src": X, "diff_dst": Y, "weights_shape": W.shape},
    "max_pool_backward": {"diff_dst": POOLED, "indices": INDICES, "src_shape": X.shape, "kernel": (2, 2)},
    "avg_pool_backward": {"diff_dst": POOLED, "src_shape": X.shape, "kernel": (2, 2)},
    "eltwise_backward": {"diff_dst": X, "src": X, "op": post.relu()},
}
SHAPES = {"conv": Y.shape, "matmul": (2, 3, 7), "conv_backward_weights": W.shape}
SHAPES |= dict.fromkeys(["max_pool", "avg_pool"], POOLED.shape)

INVALID = [
    ("binary", {"op": "plus"}, "'plus' ... add"),
    ("binary", {"b": ones(5)}, "(2, 4, 6, 6) ... (5,)"),
    ("binary", {"scales": (1, ones(4))}, "scales[1] ... (4,) ... one value"),
    ("binary", {"scales": (1, 2, 3)}, "pair ... (1, 2, 3)"),
    ("binary", {"a": X.astype(np.int32), "b": 2**64}, str(2**64)),
    ("eltwise", {"post": [post.relu()] * 33}, "32 ... 33"),
    ("eltwise", {"post": [post.add(ones(3, 2, 4, 6, 6))]}, "post[0] ... (3, 2, 4, 6, 6) ... (2, 4, 6, 6)"),
    ("eltwise", {"post": [post.relu(), post.prelu(ones(6))]}, "post[1] ... 6 values ... 4 channels"),
    ("eltwise", {"post": [dnn.PostOp("gelu")]}, "post[0] ... 'gelu'"),
    ("reorder", {"layout": "nhw"}, "'nhw' ... 4"),
    ("reorder", {"quant": Quant(dst_scale=ones(3))}, "dst_scale ... 3 values ... 4 channels"),
    ("reorder", {"quant": Quant(weights_scale=2)}, "no weights"),
    ("softmax", {"axis": 4}, "4 ... (2, 4, 6, 6)"),
    ("softmax", {"axis": -5}, "-5"),
    ("reduce", {"op": "median"}, "sum, mean ... 'median'"),
    ("reduce", {"axis": (1, -3)}, "(1, -3) ... twice"),
    ("reduce", {"correction": -1}, "correction ... -1"),
    ("layer_norm", {"weight": ones(4)}, "weight ... (6,) ... (4,)"),
    ("layer_norm", {"eps": -1}, "eps ... -1"),
    ("group_norm", {"groups": 3}, "4 channels ... 3"),
    ("group_norm", {"src": ones(4)}, "(4,)"),
    ("batch_norm", {"mean": ones(4)}, "only mean"),
    ("conv", {"weights": ones(8, 3, 3, 3)}, "(2, 4, 6, 6) has 4 ... (8, 3, 3, 3) need 3"),
    ("conv", {"src": ones(4, 6)}, "(4, 6)"),
    ("conv", {"weights": ones(8, 4, 3)}, "(8, 4, 3)"),
    ("conv", {"weights": ones(8, 4, 0, 3)}, "(8, 4, 0, 3)"),
    ("conv", {"weights": ones(8, 4, 7, 7)}, "7 ... size 6"),
    ("conv", {"bias": ones(7)}, "bias ... (7,) ... (8,)"),
    ("conv", {"groups": 0}, "groups ... 0"),
    ("conv", {"groups": 3}, "8 ... 3 groups"),
    ("conv", {"stride": 0}, "stride ... got 0"),
    ("conv", {"stride": (1, 1, 1)}, "stride ... 2 ... (1, 1, 1)"),
    ("conv", {"dilation": 0}, "dilation ... got 0"),
    ("conv", {"padding": -1}, "padding ... -1"),
    ("conv", {"padding": "full"}, "'full'"),
    ("conv", {"padding": (1, 1, 1, 1)}, "(1, 1, 1, 1)"),
    ("conv", {"padding": 2**40}, str(2**40)),
    ("conv", {"padding_mode": "wrap"}, "'wrap'"),
    ("conv", {"math": "tf32"}, "'tf32'"),
    ("conv", {"quant": Quant(weights_scale=ones(4))}, "weights_scale ... 4 values ... 8 channels"),
    ("conv", {"quant": Quant(weights_scale=ones(8, 1, 1, 1))}, "weights_scale ... (8, 1, 1, 1) ... expected"),
    ("conv", {"quant": Quant(src_scale=ones(8))}, "src_scale ... (8,) ... one value"),
    ("conv", {"quant": Quant(src_zero_point=ones(8, dtype=np.int32))}, "src_zero_point ... 8 values ... 4 channels"),
    ("conv_transpose", {"src": X}, "4 channels ... need 8"),
    ("conv_transpose", {"output_padding": 1}, "output_padding 1 ... stride 1"),
    ("conv_transpose", {"padding": 3}, "(3, 3)"),
    ("matmul", {"b": ones(4, 7)}, "5 columns ... 4 rows"),
    ("matmul", {"b": ones(3, 5, 7)}, "(2, 3, 5) ... (3, 5, 7)"),
    ("matmul", {"b": ones()}, "b ()"),
    ("matmul", {"bias": ones(3)}, "bias ... (3,) ... (2, 3, 7)"),
    ("matmul", {"quant": Quant(weights_scale=ones(5))}, "5 values ... 7 channels"),
    ("max_pool", {"src": X[0]}, "(4, 6, 6) ... (2, 2)"),
    ("max_pool", {"kernel": (0, 2)}, "kernel ... got 0"),
    ("max_pool", {"kernel": (2, 2), "dilation": 6}, "spans 7 ... size 6"),
    ("avg_pool", {"kernel": ()}, "kernel ()"),
    ("avg_pool", {"stride": -1}, "stride ... -1"),
    ("conv_backward_data", {"src_shape": (2, 4, 7, 7)}, "(2, 8, 5, 5) ... (2, 8, 4, 4)"),
    ("conv_backward_data", {"src_shape": (2, 4, -6, 6)}, "(2, 4, -6, 6)"),
    ("conv_backward_weights", {"diff_dst": Y[:1]}, "(2, 8, 4, 4) ... (1, 8, 4, 4)"),
    ("max_pool_backward", {"indices": INDICES[:1]}, "indices ... (1, 4, 3, 3)"),
    ("avg_pool_backward", {"kernel": (3, 3)}, "(2, 4, 2, 2) ... (2, 4, 3, 3)"),
    ("eltwise_backward", {"op": post.round()}, "round has no gradient"),
    ("eltwise_backward", {"src": X[:1]}, "(2, 4, 6, 6) ... (1, 4, 6, 6)"),
]
MISTYPED = [
    ("binary", {"b": [1, 2]}, "list"),
    ("binary", {"b": None}, "b must be ... NoneType"),
    ("binary", {"b": X.astype(complex)}, "complex128"),
    ("binary", {"b": np.ma.masked_array(X)}, "mask"),
    ("binary", {"a": 1, "b": 2}, "1 and 2"),
    ("binary", {"scales": ("2", 1)}, "str"),
    ("eltwise", {"post": [post.relu]}, "post[0] ... relu()"),
    ("eltwise", {"post": "relu"}, "list ... 'relu'"),
    ("eltwise", {"post": [post.add(None)]}, "post[0] ... NoneType"),
    ("reorder", {"dtype": "f32"}, "'f32'"),
    ("reorder", {"layout": (0, 2, 3, 1)}, "(0, 2, 3, 1)"),
    ("reorder", {"quant": 0.5}, "Quant ... 0.5"),
    ("softmax", {"axis": 1.0}, "axis ... 1.0"),
    ("reduce", {"axis": (0, 1.5)}, "axis ... 1.5"),
    ("layer_norm", {"weight": 2}, "weight ... int"),
    ("group_norm", {"groups": 2.0}, "groups ... 2.0"),
    ("conv", {"weights": 2}, "weights ... int"),
    ("conv", {"stride": 1.5}, "stride ... 1.5"),
    ("conv", {"quant": Quant(src_zero_point=ones(1))}, "src_zero_point ... f32"),
    ("max_pool", {"kernel": 2}, "(2, 2)"),
    ("conv_backward_data", {"src_shape": X}, "shape"),
    ("max_pool_backward", {"indices": POOLED}, "indices ... f32"),
    ("eltwise_backward", {"op": "relu"}, "'relu'"),
]


def poisoned(function):
    return np.full(SHAPES.get(function, X.shape), 7, np.float32)


def assert_refused(error, function, changes, quotes):
    out = changes.get("out", poisoned(function))
    with pytest.raises(error, match=".*".join(map(re.escape, quotes.split(" ... ")))):
        getattr(dnn, function)(**{**VALID[function], **changes, "out": out})
    assert (out == 7).all()


def name(value):
    return ",".join(value) if isinstance(value, dict) else value


@pytest.mark.parametrize(("function", "changes", "quotes"), INVALID, ids=name)
def test_invalid_problems(function, changes, quotes):
    assert_refused(ValueError, function, changes, quotes)


@pytest.mark.parametrize(("function", "changes", "quotes"), MISTYPED, ids=name)
def test_wrong_types(function, changes, quotes):
    assert_refused(TypeError, function, changes, quotes)


@pytest.mark.parametrize("function", VALID)
def test_out_must_suit_the_result(function):
    out = poisoned(function)
    assert_refused(ValueError, function, {"out": out[:1]}, f"{out.shape} ... {out[:1].shape}")
    assert_refused(ValueError, function, {"dtype": np.float16}, "f16 ... f32")
    assert_refused(ValueError, function, {"layout": "bax"}, "'bax'")
    assert_refused(ValueError, function, {"impl": "magic"}, "'magic' ... general")
    overlapping = np.lib.stride_tricks.as_strided(out, strides=(4,) * out.ndim)
    assert_refused(ValueError, function, {"out": overlapping}, "overlap itself")


def test_a_read_only_out_is_refused(host):
    for out in (poisoned("binary"), poisoned("binary").astype(">f4")):
        out.flags.writeable = False
        assert_refused(ValueError, "binary", {"out": out}, "read-only")


def test_a_forced_implementation_gives_its_reason():
    assert_refused(dnn.Unsupported, "conv", {"impl": "depthwise"}, "depthwise ... 4 to 8")
    assert_refused(dnn.Unsupported, "max_pool", {"impl": "global"}, "whole image")


def test_a_sum_post_op_needs_out(host):
    with pytest.raises(ValueError, match="out="):
        dnn.eltwise(X, [post.sum()])


def test_arrays_of_two_engines_do_not_mix(engine):
    if engine.name == "host":
        pytest.skip("needs a second engine")
    assert_refused(TypeError, "binary", {"a": engine.array(X)}, f"{engine.name} ... host")


@pytest.mark.parametrize(
    ("make", "error", "quote"),
    [
        (lambda: post.clip(2, 1), ValueError, "low (2)"),
        (lambda: post.elu(np.nan), ValueError, "alpha"),
        (lambda: post.soft_relu(0), ValueError, "beta"),
        (lambda: post.pow(np.inf), ValueError, "inf"),
        (lambda: post.linear(X), TypeError, "ndarray"),
        (lambda: post.custom(3), TypeError, "3"),
        (lambda: Quant(dst_scale=0), ValueError, "dst_scale"),
        (lambda: Quant(src_scale=np.nan), ValueError, "nan"),
        (lambda: Quant(src_zero_point=0.5), ValueError, "0.5"),
        (lambda: Quant(src_zero_point=10**400), ValueError, "src_zero_point"),
        (lambda: Quant(weights_scale=[1, 2]), TypeError, "list"),
        (lambda: Desc((1,) * 13), ValueError, "13"),
        (lambda: Desc((2**30, 2**30)), ValueError, "2**48"),
        (lambda: Desc((2, 3), strides=(1,)), ValueError, "(1,)"),
        (lambda: Desc((2.0, 3)), TypeError, "(2.0, 3)"),
        (lambda: Desc((2, 3), None), TypeError, "None"),
        (lambda: dnn.zero_pad(None), TypeError, "array"),
    ],
)
def test_values_validate_themselves(make, error, quote):
    with pytest.raises(error, match=re.escape(quote)):
        make()
