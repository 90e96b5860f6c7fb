"""Convolution, its transpose, and its gradients."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from math import prod

from gpudnn.descriptors.attributes import PostOp, Quant
from gpudnn.descriptors.desc import Desc, Shape, as_shape
from gpudnn.descriptors.geometry import check_bias, check_channels, forward_geometry, grouped_shape
from gpudnn.descriptors.tags import Layout, channels_last
from gpudnn.descriptors.types import f32, f64
from gpudnn.descriptors.window import Padding, PerAxis, Window, transposed_windows
from gpudnn.kernels.elementwise import pad
from gpudnn.kernels.epilogue.output import Output
from gpudnn.kernels.gemm.problem import GROUP, Conv, Factor, sum_bound
from gpudnn.kernels.gemm.weights_gradient import WeightsGradient
from gpudnn.kernels.layout.operand import Operand
from gpudnn.ops.chain import Chain
from gpudnn.ops.contraction import Contraction, relabelled

Geometry = tuple[Shape, tuple[Window, ...]]  # the weights' shape with an axis for groups, and the windows


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _Convolving(Contraction):
    stride: PerAxis = 1
    padding: Padding = 0
    dilation: PerAxis = 1
    groups: int = 1

    @cached_property
    def _geometry(self) -> Geometry:
        raise NotImplementedError

    @property
    def windows(self) -> tuple[Window, ...]:
        """Of the forward convolution."""
        return self._geometry[1]

    @property
    def group_count(self) -> int:
        """Which an axis of the weights may give in place of `groups`."""
        return self._geometry[0][GROUP]

    def _forward(self, src: Shape, weights: Shape, dst: Shape | None = None) -> Geometry:
        return forward_geometry(src, weights, self.groups, self.stride, self.padding, self.dilation, dst)

    def _transposed(
        self, chain: Chain, src: Operand, weights: Operand, bias: Desc | None = None, post: Sequence[PostOp] = ()
    ) -> tuple[Conv, int]:
        groups, inputs, outputs, *kernel = self._geometry[0]
        check_channels(src.name, src.shape, weights.shape, groups * inputs)
        shape = (src.shape[0], groups * outputs, *(window.size for window in self.windows))
        factors, layout = (src, weights), chain.tensors[src.name].layout
        sums = self._sums(chain, factors, inputs * prod(kernel), shape, layout, _bias(chain, bias, shape), post)
        return Conv(src, weights, self.windows, *sums, self.is_fast), groups


def _bias(chain: Chain, bias: Desc | None, shape: Shape) -> Operand | None:
    if bias is None:
        return None
    operand = chain.tensor("bias", bias)
    check_bias(bias.shape, shape)
    return operand.arranged(0, *[()] * (len(shape) - 2))


@dataclass(frozen=True, eq=False, repr=False)
class Convolution(_Convolving):
    name, operands = "conv", ("src", "weights", "bias", "quant", "post")

    src: Desc
    weights: Desc
    bias: Desc | None = None
    _: KW_ONLY
    padding_mode: str = "zeros"
    quant: Quant | None = None
    post: Sequence[PostOp] = ()

    @cached_property
    def _geometry(self) -> Geometry:
        return self._forward(self.src.shape, self.weights.shape)

    def infer(self, chain: Chain) -> tuple[Conv, int, str]:
        src, weights, mode = chain.image("src", self.src), chain.tensor("weights", self.weights), self.padding_mode
        groups, outputs, inputs, *kernel = self._geometry[0]
        pad.check_mode(mode, src.shape[2:])
        shape = (src.shape[0], groups * outputs, *(window.outputs for window in self.windows))
        factors, layout, bias = (src, weights), chain.tensors["src"].layout, _bias(chain, self.bias, shape)
        sums = self._sums(
            chain, factors, inputs * prod(kernel), shape, layout, bias, self.post, self.quant, src.shape[1]
        )
        return (
            Conv(src, weights, self.windows, *sums, self.is_fast, has_constant_weights="weights" in self.constants),
            groups,
            mode,
        )

    @property
    def free(self) -> tuple[str, ...]:
        return ("weights",) * self.weights.is_any

    def settled(self, chosen: Mapping[str, Desc]) -> Mapping[str, Desc]:
        def without_idle_groups(desc: Desc) -> Desc:
            return relabelled(desc, range(self.group_count == 1 and self.weights.rank < desc.rank, desc.rank))

        return {**self.tensors, **{name: without_idle_groups(desc) for name, desc in chosen.items()}}


@dataclass(frozen=True, eq=False, repr=False)
class ConvolutionTranspose(_Convolving):
    name, operands = "conv_transpose", ("src", "weights", "bias", "post")

    src: Desc
    weights: Desc
    bias: Desc | None = None
    _: KW_ONLY
    output_padding: PerAxis = 0
    post: Sequence[PostOp] = ()

    @cached_property
    def _geometry(self) -> Geometry:
        grouped = grouped_shape(self.src.shape, self.weights.shape, self.groups)
        steps = self.stride, self.padding, self.output_padding, self.dilation
        return grouped, transposed_windows(self.src.shape[2:], grouped[3:], *steps)

    def infer(self, chain: Chain) -> tuple[Conv, int]:
        src, weights = chain.image("src", self.src), chain.tensor("weights", self.weights)
        return self._transposed(chain, src, weights, self.bias, self.post)


@dataclass(frozen=True, eq=False, repr=False)
class ConvolutionBackwardData(_Convolving):
    name, operands = "conv_backward_data", ("diff_dst", "weights")

    diff_dst: Desc
    weights: Desc
    src_shape: Sequence[int]

    @cached_property
    def _geometry(self) -> Geometry:
        return self._forward(as_shape(self.src_shape), self.weights.shape, self.diff_dst.shape)

    def infer(self, chain: Chain) -> tuple[Conv, int]:
        return self._transposed(chain, chain.image("diff_dst", self.diff_dst), chain.tensor("weights", self.weights))


@dataclass(frozen=True, eq=False, repr=False)
class ConvolutionBackwardWeights(_Convolving):
    name, operands, results = "conv_backward_weights", ("src", "diff_dst"), ("dst", "diff_bias")

    src: Desc
    diff_dst: Desc
    weights_shape: Sequence[int]
    _: KW_ONLY
    with_bias: bool = True

    @cached_property
    def _geometry(self) -> Geometry:
        return self._forward(self.src.shape, as_shape(self.weights_shape), self.diff_dst.shape)

    def infer(self, chain: Chain) -> tuple[WeightsGradient, Output | None]:
        """The problem, and where the bias's gradient goes."""
        src, diff_dst = chain.image("src", self.src), chain.image("diff_dst", self.diff_dst)
        windows, shape = self.windows, as_shape(self.weights_shape)
        stored, extra = self._float_type(chain, src.dtype, diff_dst.dtype), len(shape) - src.rank
        is_channels_last = chain.tensors["src"].layout == channels_last(src.rank)
        usual = Layout((*range(extra + 1), *range(extra + 2, len(shape)), extra + 1)) if is_channels_last else None
        bound = sum_bound([Factor(src), Factor(diff_dst)], diff_dst.size)
        output, bias = chain.finish(chain.computed(stored, bound=bound), shape, usual), None
        if self.with_bias:
            bias = Output(chain.tensor("diff_bias", Desc(diff_dst.shape[1:2], output.dst.dtype)))
        dtype = f64 if f64 in (stored, output.dst.dtype) else f32
        return WeightsGradient(src, diff_dst, windows, output, dtype, self.group_count, self.is_fast), bias
