"""Operations as frozen values. Each checks its arguments and infers its results, and knows nothing of a device."""

from gpudnn.ops.convolution import (
    Convolution,
    ConvolutionBackwardData,
    ConvolutionBackwardWeights,
    ConvolutionTranspose,
)
from gpudnn.ops.elementwise import Binary, Elementwise, Eltwise, EltwiseBackward, Reorder, Where, ZeroPad
from gpudnn.ops.matmul import Matmul
from gpudnn.ops.op import Op
from gpudnn.ops.pooling import AvgPool, AvgPoolBackward, MaxPool, MaxPoolBackward
from gpudnn.ops.softmax import Softmax

__all__ = [
    "AvgPool",
    "AvgPoolBackward",
    "Binary",
    "Convolution",
    "ConvolutionBackwardData",
    "ConvolutionBackwardWeights",
    "ConvolutionTranspose",
    "Elementwise",
    "Eltwise",
    "EltwiseBackward",
    "Matmul",
    "MaxPool",
    "MaxPoolBackward",
    "Op",
    "Reorder",
    "Softmax",
    "Where",
    "ZeroPad",
]
