"""The primitive classes. Each takes an engine, and then its function's arguments with a `Desc` for each array."""

from __future__ import annotations

from gpudnn import ops
from gpudnn.planning.primitive import Primitive


class Binary(Primitive, op=ops.Binary):
    """`dnn.binary`. Call it with `a=`, `b=` (unless they are numbers), `dst=` and perhaps `scales=`."""


class Where(Primitive, op=ops.Where):
    """`dnn.where`. Call it with `condition=`, `a=`, `b=` (unless they are numbers) and `dst=`."""


class Eltwise(Primitive, op=ops.Eltwise):
    """`dnn.eltwise`. Call it with `src=` and `dst=`."""


class Reorder(Primitive, op=ops.Reorder):
    """`dnn.reorder`. Call it with `src=`, `dst=` and perhaps `quant=`."""


class ZeroPad(Primitive, op=ops.ZeroPad):
    """`dnn.zero_pad`. Call it with `dst=`."""


class Concat(Primitive, op=ops.Concat):
    """`dnn.concat`. Call it with `arrays=` and `dst=`."""


class Pad(Primitive, op=ops.Pad):
    """`dnn.pad`. Call it with `src=` and `dst=`."""


class Take(Primitive, op=ops.Take):
    """`dnn.take`. Call it with `src=`, `indices=` and `dst=`."""


class Resize(Primitive, op=ops.Resize):
    """`dnn.resize`. Call it with `src=` and `dst=`."""


class Convolution(Primitive, op=ops.Convolution):
    """`dnn.conv`. Call it with `src=`, `weights=`, `dst=`, and perhaps `bias=` and `quant=`.

    With weights in the layout "any", its `weights` attribute says what to `dnn.reorder` them to, once.
    """


class ConvolutionTranspose(Primitive, op=ops.ConvolutionTranspose):
    """`dnn.conv_transpose`. Call it with `src=`, `weights=`, `dst=` and perhaps `bias=`."""


class Matmul(Primitive, op=ops.Matmul):
    """`dnn.matmul`. Call it with `a=`, `b=`, `dst=`, and perhaps `bias=` and `quant=`.

    With a 2-D `b` in the layout "any", its `b` attribute says what to `dnn.reorder` it to, once.
    """


class Attention(Primitive, op=ops.Attention):
    """`dnn.attention`. Call it with `q=`, `k=`, `v=`, `dst=` and perhaps `mask=`."""


class MaxPool(Primitive, op=ops.MaxPool):
    """`dnn.max_pool`. Call it with `src=`, `dst=`, and `indices=` if it returns them."""


class MinPool(Primitive, op=ops.MinPool):
    """`dnn.min_pool`. Call it as a `MaxPool`."""


class AvgPool(Primitive, op=ops.AvgPool):
    """`dnn.avg_pool`. Call it with `src=` and `dst=`."""


class Softmax(Primitive, op=ops.Softmax):
    """`dnn.softmax`. Call it with `src=` and `dst=`."""


class Reduce(Primitive, op=ops.Reduce):
    """`dnn.reduce`. Call it with `src=` and `dst=`."""


class LogSoftmax(Primitive, op=ops.LogSoftmax):
    """`dnn.log_softmax`. Call it with `src=` and `dst=`."""


class LayerNorm(Primitive, op=ops.LayerNorm):
    """`dnn.layer_norm`. Call it with `src=`, `dst=`, and perhaps `weight=` and `bias=`."""


class RmsNorm(Primitive, op=ops.RmsNorm):
    """`dnn.rms_norm`. Call it with `src=`, `dst=` and perhaps `weight=`."""


class GroupNorm(Primitive, op=ops.GroupNorm):
    """`dnn.group_norm`. Call it with `src=`, `dst=`, and perhaps `weight=` and `bias=`."""


class BatchNorm(Primitive, op=ops.BatchNorm):
    """`dnn.batch_norm`. Call it with `src=`, `dst=`, and perhaps `mean=`, `var=`, `weight=` and `bias=`."""


class ConvolutionBackwardData(Primitive, op=ops.ConvolutionBackwardData):
    """`dnn.conv_backward_data`. Call it with `diff_dst=`, `weights=`, and `dst=` for the result."""


class ConvolutionBackwardWeights(Primitive, op=ops.ConvolutionBackwardWeights):
    """`dnn.conv_backward_weights`. Call it with `src=`, `diff_dst=`, `dst=`, and `diff_bias=` if it has one."""


class MaxPoolBackward(Primitive, op=ops.MaxPoolBackward):
    """`dnn.max_pool_backward`. Call it with `diff_dst=`, `indices=`, and `dst=` for the result."""


class AvgPoolBackward(Primitive, op=ops.AvgPoolBackward):
    """`dnn.avg_pool_backward`. Call it with `diff_dst=`, and `dst=` for the result."""


class EltwiseBackward(Primitive, op=ops.EltwiseBackward):
    """`dnn.eltwise_backward`. Call it with `diff_dst=`, `src=`, and `dst=` for the result."""
