"""Operations as frozen values. Each checks its arguments and infers its results, and knows nothing of a device."""

from gpudnn.ops.attention import Attention
from gpudnn.ops.convolution import (
    Convolution,
    ConvolutionBackwardData,
    ConvolutionBackwardWeights,
    ConvolutionTranspose,
)
from gpudnn.ops.elementwise import Binary, Elementwise, Eltwise, EltwiseBackward, Reorder, Where, ZeroPad
from gpudnn.ops.filters import Filter
from gpudnn.ops.matmul import Matmul
from gpudnn.ops.normalization import BatchNorm, GroupNorm, LayerNorm, LogSoftmax, RmsNorm, Softmax
from gpudnn.ops.op import Op
from gpudnn.ops.pooling import AvgPool, AvgPoolBackward, MaxPool, MaxPoolBackward, MinPool
from gpudnn.ops.reduction import JointReduction, Reduce
from gpudnn.ops.shaping import Concat, Pad, Resize, Take

__all__ = [
    "Attention",
    "AvgPool",
    "AvgPoolBackward",
    "BatchNorm",
    "Binary",
    "Concat",
    "Convolution",
    "ConvolutionBackwardData",
    "ConvolutionBackwardWeights",
    "ConvolutionTranspose",
    "Elementwise",
    "Eltwise",
    "EltwiseBackward",
    "Filter",
    "GroupNorm",
    "JointReduction",
    "LayerNorm",
    "LogSoftmax",
    "Matmul",
    "MaxPool",
    "MaxPoolBackward",
    "MinPool",
    "Op",
    "Pad",
    "Reduce",
    "Reorder",
    "Resize",
    "RmsNorm",
    "Softmax",
    "Take",
    "Where",
    "ZeroPad",
]
