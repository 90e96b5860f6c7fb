"""oneDNN's primitives for Python: convolution, pooling and binary operations with fused post-ops.

Import it before making the first dpnp array, so that dpnp finds the CPU device.
"""

import os as _os

from gpudnn import backends, host_fallback, math, post  # noqa: F401 (the first two register their engines)
from gpudnn.api.capture import Captured, capture
from gpudnn.api.functions import (
    avg_pool,
    binary,
    conv,
    conv_transpose,
    describe,
    eltwise,
    matmul,
    max_pool,
    reorder,
    where,
    zero_pad,
)
from gpudnn.api.fuse import fuse
from gpudnn.api.gradients import (
    avg_pool_backward,
    conv_backward_data,
    conv_backward_weights,
    eltwise_backward,
    max_pool_backward,
)
from gpudnn.api.primitives import (
    AvgPool,
    AvgPoolBackward,
    BatchNorm,
    Binary,
    Convolution,
    ConvolutionBackwardData,
    ConvolutionBackwardWeights,
    ConvolutionTranspose,
    Eltwise,
    EltwiseBackward,
    GroupNorm,
    LayerNorm,
    LogSoftmax,
    Matmul,
    MaxPool,
    MaxPoolBackward,
    Reduce,
    Reorder,
    RmsNorm,
    Softmax,
    Where,
    ZeroPad,
)
from gpudnn.api.reductions import batch_norm, group_norm, layer_norm, log_softmax, reduce, rms_norm, softmax
from gpudnn.descriptors.attributes import PostOp, Quant
from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.errors import DeviceError, Unsupported
from gpudnn.descriptors.types import (
    DataType,
    bf16,
    boolean,
    e8m0,
    f4_e2m1,
    f4_e3m0,
    f8_e4m3,
    f8_e5m2,
    f16,
    f32,
    f64,
    s4,
    s8,
    s16,
    s32,
    s64,
    u4,
    u8,
    u16,
    u32,
    u64,
)
from gpudnn.runtime import forks as _forks  # noqa: F401
from gpudnn.runtime.arrays import Tensor, to_numpy
from gpudnn.runtime.engine import Engine
from gpudnn.tools.comparing import Comparison, compare

__all__ = [
    "AvgPool",
    "AvgPoolBackward",
    "BatchNorm",
    "Binary",
    "Captured",
    "Comparison",
    "Convolution",
    "ConvolutionBackwardData",
    "ConvolutionBackwardWeights",
    "ConvolutionTranspose",
    "DataType",
    "Desc",
    "DeviceError",
    "Eltwise",
    "EltwiseBackward",
    "Engine",
    "GroupNorm",
    "LayerNorm",
    "LogSoftmax",
    "Matmul",
    "MaxPool",
    "MaxPoolBackward",
    "PostOp",
    "Quant",
    "Reduce",
    "Reorder",
    "RmsNorm",
    "Softmax",
    "Tensor",
    "Unsupported",
    "Where",
    "ZeroPad",
    "avg_pool",
    "avg_pool_backward",
    "batch_norm",
    "bf16",
    "binary",
    "boolean",
    "capture",
    "compare",
    "conv",
    "conv_backward_data",
    "conv_backward_weights",
    "conv_transpose",
    "describe",
    "e8m0",
    "eltwise",
    "eltwise_backward",
    "f4_e2m1",
    "f4_e3m0",
    "f8_e4m3",
    "f8_e5m2",
    "f16",
    "f32",
    "f64",
    "fuse",
    "group_norm",
    "layer_norm",
    "log_softmax",
    "math",
    "matmul",
    "max_pool",
    "max_pool_backward",
    "post",
    "reduce",
    "reorder",
    "rms_norm",
    "s4",
    "s8",
    "s16",
    "s32",
    "s64",
    "softmax",
    "to_numpy",
    "u4",
    "u8",
    "u16",
    "u32",
    "u64",
    "where",
    "zero_pad",
]  # fmt: skip

if _os.environ.get("GPUDNN_VERBOSE", "0") not in ("", "0"):
    from gpudnn.tools import verbose as _verbose

    _verbose.enable()
