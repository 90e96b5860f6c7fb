"""The kinds that sum products: conv, deconv and matmul."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from math import prod
from typing import Any

from gpudnn import ops
from gpudnn.descriptors.attributes import Quant
from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.tags import Block, Layout, channels_last, parse_tag
from gpudnn.descriptors.types import DataType, f32, s8, s32, u8
from gpudnn.ops import Op
from gpudnn.tools.kinds.kind import Kind, Spelling, scaling_steps, scalings, stored, with_post
from gpudnn.tools.kinds.settings import Format, Settings
from gpudnn.tools.notation import CannotRun, ConvProblem, DeconvProblem, ShapesProblem
from gpudnn.tools.notation.attributes import Scaling, masked, parse_type, spell_mask, with_rank


def _formats(settings: Settings, usual: Layout | None) -> list[Format]:
    src, weights, dst = settings.formats(2, usual, has_weights=True)
    is_lone_u8 = settings.values.get("dtype") == u8.name
    return [src, weights._replace(dtype=s8) if is_lone_u8 else weights, dst]


def _math(settings: Settings, is_winograd: bool = False) -> str:
    """oneDNN's math modes allow less exact arithmetic, and do not demand it."""
    is_allowed = settings.get("attr-fpmath", "strict").partition(":")[0] != "strict"
    return settings.get("math", "fast" if is_allowed or is_winograd else "strict")


def _bias_type(settings: Settings, src: Desc, is_implied: bool) -> DataType | None:
    if (name := settings.get("bia-dt", "undef")) != "undef":
        return parse_type(name)
    if src.dtype.is_float:
        return (src.dtype if src.dtype.bits > 8 else f32) if is_implied else None
    return (f32 if settings.is_benchdnn else s32) if is_implied else None


def _per_channel(scaling: Scaling, name: str, channels: int, masks: tuple[str, ...]) -> Any:
    """A scale or zero point that is common, or has one of these `masks`, which mean one for each channel."""
    if not scaling.is_common and scaling.mask not in masks:
        raise CannotRun(f"gpudnn has no {name} with the mask {scaling.mask[:20]} here")
    return scaling.operand((1,)) if scaling.is_common else Desc((channels,), scaling.dtype)


def _quantized(op: Any, settings: Settings, channels: int, weights_mask: int) -> Op:
    """`channels` are the source's, and `weights_mask` picks the weights' output channels."""
    scales = scalings(settings, "attr-scales", "src", "wei", "dst")
    zeros = scalings(settings, "attr-zero-points", "src", "dst")
    shape, axis = op.tensors["dst"].shape, op.channel_axis
    quant = {
        f"dst_{x}": y["dst"].operand(shape, axis) for x, y in (("scale", scales), ("zero_point", zeros)) if "dst" in y
    }
    if "src" in scales:
        quant["src_scale"] = _per_channel(scales["src"], "source scale", 1, ())
    if "wei" in scales:
        quant["weights_scale"] = _per_channel(
            scales["wei"], "weights scale", shape[axis], ("per_oc", str(weights_mask))
        )
    if "src" in zeros:
        masks = "per_dim_1", "per_oc", str(1 << axis % len(shape))
        quant["src_zero_point"] = _per_channel(zeros["src"], "source zero point", channels, masks)
    quantized: Op = replace(op, quant=Quant(**quant)) if quant else op
    return quantized


def _permuted(layout: Layout, axes: Mapping[int, list[int]]) -> Layout:
    """With these new axes in place of each old one. A block goes to the last of them."""
    order = tuple(new for axis in layout.order for new in axes[axis])
    return Layout(order, tuple(Block(size, axes[axis][-1]) for size, axis in layout.blocks))


class ConvKind(Kind):
    name, notation = "conv", ConvProblem
    ops = ops.Convolution, ops.ConvolutionBackwardData, ops.ConvolutionBackwardWeights
    small = "mb2ic32oc64_ih28kh3ph1", "mb2ic67oc35_ih15kh1", "mb2ic3oc32_ih45kh7sh2ph3", "g48mb2ic48oc48_ih19kh3ph1"
    typical = ("resnet50-3x3",)

    def read(self, problem: ConvProblem, settings: Settings) -> Op:
        direction, (src, weights, dst), geometry = self._common(problem, settings, "BWD_WB")
        x, w, dy = src.desc(problem.src), weights.desc(problem.weights), dst.desc(problem.dst, src.dtype)
        bias = _bias_type(settings, x, direction in ("FWD_B", "BWD_WB"))
        if direction == "BWD_D":
            return stored(ops.ConvolutionBackwardData(dy, w, x.shape, **geometry), src)
        if direction in ("BWD_W", "BWD_WB"):
            return stored(ops.ConvolutionBackwardWeights(x, dy, w.shape, with_bias=bool(bias), **geometry), weights)
        op = ops.Convolution(x, w, Desc(problem.dst[1:2], bias) if bias else None, **geometry)
        return _quantized(with_post(op, dst, settings), settings, x.shape[1], 3 if problem.has_group_axis else 1)

    def _common(self, problem: ConvProblem, settings: Settings, *more: str) -> tuple[str, list[Format], dict[str, Any]]:
        direction, rank = settings.direction(self.name, "BWD_D", "BWD_W", *more, benchdnn="FWD_B"), len(problem.src)
        if (algorithm := settings.algorithm("auto")) not in ("auto", "direct", "wino", "winograd"):
            raise CannotRun(f"--alg {algorithm[:40]} is not a convolution's; expected auto, direct or wino")
        src, weights, dst = _formats(settings, channels_last(rank))
        if not weights.strides and (weights.layout is None or (weights.layout == "any" and "BWD_W" in direction)):
            order = list(range(len(problem.weights)))
            if src.layout and parse_tag(str(src.layout), rank) == channels_last(rank):
                order.append(order.pop(1 - rank))  # as in torch, they have their channels last if the source has
            weights = weights._replace(layout=Layout(tuple(order)))
        geometry = {name: getattr(problem, name) for name in ("stride", "padding", "dilation", "groups")}
        return direction, [src, weights, dst], geometry | {"math": _math(settings, algorithm.startswith("wino"))}

    def spell(self, op: Any, tensors: Mapping[str, Desc]) -> Spelling:
        if isinstance(op, ops.ConvolutionBackwardData):
            direction, roles = "BWD_D", ("dst", "weights", "diff_dst")
        elif isinstance(op, ops.ConvolutionBackwardWeights):
            direction, roles = "BWD_WB" if op.with_bias else "BWD_W", ("src", "dst", "diff_dst")
        else:
            direction, roles = "FWD_B" if op.bias else "FWD_I", ("src", "weights", "dst")
        src, weights, dst = (tensors[role] for role in roles)
        notation, forward = (DeconvProblem, dst) if isinstance(op, ops.ConvolutionTranspose) else (ConvProblem, src)
        problem = notation.of(forward.shape, weights.shape, op.windows, op.group_count)
        if weights.shape != problem.weights:  # the notation gives groups an axis of their own
            axes = {axis: [axis + 1] if axis else [0, 1] for axis in range(weights.rank)}
            weights = Desc(problem.weights, weights.dtype, _permuted(weights.layout, axes))
        options = {"dir": direction}
        if "bias" in tensors and tensors["bias"].dtype is not _bias_type(Settings({}), src, True):
            options["bia-dt"] = tensors["bias"].dtype.name
        return Spelling(problem, (src, weights, dst), options)

    def flops(self, op: Any) -> int:
        weights = op.weights_shape if isinstance(op, ops.ConvolutionBackwardWeights) else op.weights.shape
        batch = next(iter(op.tensors.values())).shape[0]
        return 2 * int(batch * prod(weights) * prod(window.outputs for window in op.windows))

    def batched(self, op: Any) -> set[str]:
        """A weights' gradient sums over the batch, so its reference can count each sampled image many times."""
        return (
            {"src", "diff_dst"} if isinstance(op, ops.ConvolutionBackwardWeights) else super().batched(op) - {"weights"}
        )


class DeconvKind(ConvKind):
    """Its gradients are convolutions, and are spelt as such."""

    name, notation, ops = "deconv", DeconvProblem, (ops.ConvolutionTranspose,)  # type: ignore[assignment]
    small = "mb2ic35oc19_ih9kh4sh2ph1", "g2mb2ic6oc10_ih7oh20kh3sh3ph1"  # type: ignore[assignment]
    typical = "mb8ic256oc128_ih28kh2sh2_nunet:up", "mb8ic128oc64_ih32kh4sh2ph1_ndcgan"  # type: ignore[assignment]

    def read(self, problem: ConvProblem, settings: Settings) -> Op:
        direction, (src, weights, dst), geometry = self._common(problem, settings)
        if weights.strides:
            raise CannotRun("deconv takes no strides for its weights")
        if weights.layout == settings.values.get("wtag", "") != "any":  # oneDNN's weights have their outputs first
            outputs, rank = int(problem.has_group_axis), len(problem.weights)
            axes = {axis: [axis] for axis in range(rank)} | {outputs: [outputs + 1], outputs + 1: [outputs]}
            weights = weights._replace(layout=_permuted(parse_tag(str(weights.layout), rank), axes))
        x, w, dy = src.desc(problem.dst), weights.desc(problem.weights), dst.desc(problem.src, src.dtype)
        bias = _bias_type(settings, x, direction == "FWD_B")
        if direction == "BWD_D":
            return stored(ops.Convolution(dy, w, **geometry), src)
        if direction == "BWD_W" and not bias:
            return stored(ops.ConvolutionBackwardWeights(dy, x, w.shape, with_bias=False, **geometry), weights)
        if direction == "BWD_W":
            raise CannotRun("deconv has no gradient for its bias")
        first, last = scaling_steps(settings, problem.src, *(() if bias else ("src", "wei")))
        if any(isinstance(step.operands[0], Desc) for step in first) and "wei:per_oc" not in settings.get(
            "attr-scales"
        ):
            raise CannotRun("deconv takes common scales, or wei:per_oc")
        op = ops.ConvolutionTranspose(x, w, Desc(problem.src[1:2], bias) if bias else None, **geometry)
        return with_post(op, dst, settings, first, last)


class MatmulKind(Kind):
    name, ops, shape_counts = "matmul", (ops.Matmul,), (2, 3)
    small = "37x67:67x35", "2x3x17x19:2x1x19x33"
    typical = "1024x768:768x3072_nbert:up", "8x12x128x64:8x12x64x128_nbert:scores", "1x4096:4096x4096_nllama:decode"

    def resized(self, problem: ShapesProblem, batch: int | None, most: int | None) -> ShapesProblem:
        """Any axis may shrink. The batch of two matrices is the rows of the first."""
        a, b = (tuple(min(size, most or size) for size in shape) for shape in problem.shapes[:2])
        if batch:
            a, b = (batch, *a[1:]), (batch, *b[1:]) if len(b) > 2 and b[0] > 1 else b
        return replace(problem, shapes=(a, b))

    def read(self, problem: ShapesProblem, settings: Settings) -> Op:
        (src, weights, dst), (left, right) = _formats(settings, None), problem.shapes[:2]
        if weights.layout is None and not weights.strides and "layout" in settings.values:
            weights = weights._replace(layout=src.layout)
        if len(left) != len(right) or len(left) < 2:
            raise CannotRun(f"expected two shapes of one rank, with at least 2 axes; got {left} and {right}")
        settings.direction(self.name)
        a, b = src.desc(left), weights.desc(right)
        op = ops.Matmul(a, b, math=_math(settings))
        shape, mask = op.tensors["dst"].shape, settings.get("bia_mask", "per_oc", benchdnn="2")
        if problem.shapes[2:] not in ((), (shape,)):
            raise CannotRun(f"the result has shape {shape}, not {problem.shapes[2]}")
        if bias := _bias_type(settings, a, is_implied=False):
            op = replace(op, bias=Desc(masked(shape, mask, op.channel_axis), bias))
        return _quantized(with_post(op, dst, settings), settings, left[-1], 1 << len(shape) - 1)

    def spell(self, op: Any, tensors: Mapping[str, Desc]) -> Spelling:
        if min(op.a.rank, op.b.rank) < 2:
            raise ValueError("the notation has no vectors")
        dst = tensors["dst"]
        a, b = (with_rank(tensors[name], dst.rank) for name in ("a", "b"))
        bias = {"bia-dt": op.bias.dtype, "bia_mask": spell_mask(with_rank(op.bias, dst.rank).shape)} if op.bias else {}
        return Spelling(ShapesProblem((a.shape, b.shape)), (a, b, dst), bias)

    def flops(self, op: Any) -> int:
        return 2 * int(op.tensors["dst"].size * op.a.shape[-1])

    def batched(self, op: Any) -> set[str]:
        return super().batched(op) - ({"b"} if op.b.rank == 2 else set())
