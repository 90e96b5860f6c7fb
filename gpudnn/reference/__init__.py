"""What every primitive should compute, in float64 NumPy. It shares no arithmetic with the kernels.

The functions mirror the public ones, but return unrounded values: float64, or an object array of Python integers
where an exact result needs more than 53 bits. `out` is only read, by the `sum` post-op. `dtype` matters only to
quantization. `convert` stores such values in a type, and `error` measures a stored result against them:

    want = reference.conv(x, w, padding=1)
    assert reference.error(got, want, dnn.f16) <= reference.tolerance(dnn.f16)
"""

from gpudnn.reference.attention import attention
from gpudnn.reference.comparison import error, tolerance
from gpudnn.reference.conversion import convert
from gpudnn.reference.elementwise import binary, eltwise, eltwise_backward, reorder, where, zero_pad
from gpudnn.reference.filters import filter
from gpudnn.reference.layouts import offsets, pack, unpack
from gpudnn.reference.pooling import avg_pool, avg_pool_backward, max_pool, max_pool_backward, min_pool
from gpudnn.reference.products import conv, conv_backward_data, conv_backward_weights, conv_transpose, matmul
from gpudnn.reference.reductions import batch_norm, group_norm, layer_norm, log_softmax, reduce, rms_norm, softmax
from gpudnn.reference.shaping import concat, pad, resize, take

__all__ = [
    "attention",
    "avg_pool",
    "avg_pool_backward",
    "batch_norm",
    "binary",
    "concat",
    "conv",
    "conv_backward_data",
    "conv_backward_weights",
    "conv_transpose",
    "convert",
    "eltwise",
    "eltwise_backward",
    "error",
    "filter",
    "group_norm",
    "layer_norm",
    "log_softmax",
    "matmul",
    "max_pool",
    "max_pool_backward",
    "min_pool",
    "offsets",
    "pack",
    "pad",
    "reduce",
    "reorder",
    "resize",
    "rms_norm",
    "softmax",
    "take",
    "tolerance",
    "unpack",
    "where",
    "zero_pad",
]
