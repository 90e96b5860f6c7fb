"""The convolution operators.

`sum(conv(src, weights) * diff_dst)` is linear in each of its three factors, and each operator is its gradient with
respect to one of them. So the derivatives of any of these operators are the other two.
"""

from __future__ import annotations

from collections.abc import Collection
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from gpudnn import ops
from gpudnn.api import functions, gradients
from gpudnn.descriptors.desc import Shape
from gpudnn.descriptors.geometry import check_bias, check_channels, forward_geometry, grouped_shape
from gpudnn.descriptors.window import Window, transposed_windows
from gpudnn.torch.operators import SHAPE, WINDOW, Arguments, Operator, inferred_type, like, paired_padding

_OPTIONS = f"{WINDOW}, int groups, str math"
_GROUPED_AXIS = {"src": 1, "diff_dst": 1, "weights": 0, "bias": 0}  # the axis that is divided among the groups


def _geometry(arguments: Arguments, src: Shape, weights: Shape, dst: Shape | None = None) -> Shape:
    """Checks the shapes, and returns that of the forward convolution's result."""
    window = arguments["stride"], paired_padding(arguments["padding"]), arguments["dilation"]
    _, windows = forward_geometry(tuple(src), tuple(weights), arguments["groups"], *window, dst and tuple(dst))
    return src[0], weights[0], *(window.outputs for window in windows)


def _gradient(factor: str, arguments: Arguments) -> Tensor:
    if factor == "weights":
        return CONV_BACKWARD_WEIGHTS(arguments | {"with_bias": False})[0]
    return CONV_BACKWARD_DATA(arguments) if factor == "src" else CONV(arguments | {"bias": None})


def _bias_gradient(diff_dst: Tensor, dtype: torch.dtype) -> Tensor:
    """As a by-product of the cheapest weights gradient there is: that of one channel and one tap."""
    ones = [1] * (diff_dst.ndim - 2)
    window = {"stride": ones, "padding": [0, 0] * len(ones), "dilation": ones, "groups": 1, "math": "strict"}
    result = {"shape": (diff_dst.shape[1], 1, *ones), "with_bias": True, "dtype": dtype, "channels_last": False}
    return CONV_BACKWARD_WEIGHTS({"src": diff_dst[:, :1], "diff_dst": diff_dst} | window | result)[1]


def _along_channels(values: Tensor, shape: Shape) -> Tensor:
    return values.reshape(-1, *[1] * (len(shape) - 2)).expand(shape)


class _Bilinear(Operator):
    factors: tuple[str, str, str]  # which factor each of its first two tensors is, and then its result

    def forward_options(self, arguments: Arguments) -> Arguments:
        """The arguments that differ in the forward convolution."""
        return {}

    def forward(self, ctx: Any, arguments: Arguments, needed: Collection[str]) -> Any:
        results = self(arguments)
        if needed:
            first, second = self.tensors[:2]
            ctx.likes, ctx.changes = {name: like(arguments[name]) for name in needed}, self.forward_options(arguments)
            # Each factor is kept only if the other's gradient needs it.
            ctx.save_for_backward(
                *(arguments[a] if b in needed else None for a, b in [(first, second), (second, first)])
            )
        return results

    def backward(self, ctx: Any, options: Arguments, *gradients: Tensor | None) -> dict[str, Tensor]:
        gradient, likes, found = gradients[0], ctx.likes, {}
        if gradient is None:
            return {}
        arguments = options | ctx.changes | dict(zip(self.factors, (*ctx.saved_tensors, gradient), strict=True))
        if "bias" in likes:
            dtype = likes["bias"]["dtype"]
            if self is CONV and "weights" in likes and likes["weights"]["dtype"] is dtype:
                found["weights"], found["bias"] = CONV_BACKWARD_WEIGHTS(
                    arguments | likes["weights"] | {"with_bias": True}
                )
            else:
                found["bias"] = _bias_gradient(gradient, dtype)
        for name, factor in zip(self.tensors[:2], self.factors[:2], strict=True):
            if name in likes and name not in found:
                found[name] = _gradient(factor, arguments | likes[name])
        return found

    def product_rule(self, arguments: Arguments, tangents: dict[str, Tensor]) -> list[Any]:
        return [self(arguments | {name: tangents[name]}) for name in self.tensors[:2] if name in tangents]

    def jvp(self, arguments: Arguments, tangents: dict[str, Tensor]) -> Any:
        return reduce(torch.add, self.product_rule(arguments, tangents))

    def batched(self, arguments: Arguments, mapped: Collection[str], count: int) -> Any:
        """Calls that share their weights become a larger batch. Otherwise each call becomes a set of groups."""
        first = self.tensors[0]
        if "weights" in self.tensors and list(mapped) == [first]:
            return self.with_larger_batch(arguments, {first: arguments[first]})
        changes = {"groups": count * arguments["groups"]}
        for name, tensor in self.stacked(arguments, mapped, count).items():
            axis = _GROUPED_AXIS[name]
            changes[name] = tensor.movedim(0, axis).flatten(axis, axis + 1)
        axis = _GROUPED_AXIS[self.factors[2]]
        if "shape" in arguments:
            changes["shape"] = [size * count if i == axis else size for i, size in enumerate(arguments["shape"])]

        def split(result: Tensor) -> Tensor:
            return result.unflatten(axis, (count, result.shape[axis] // count)).movedim(axis, 0)

        results = self(arguments | changes)
        return tuple(map(split, results)) if isinstance(results, tuple) else split(results)


class _Convolution(_Bilinear):
    factors = "src", "weights", "diff_dst"
    kind: type[ops.Op] = ops.Convolution

    def compute(self, arguments: Arguments) -> Tensor:
        return functions.conv(**arguments)

    def shape(self, arguments: Arguments) -> Shape:
        return _geometry(arguments, arguments["src"].shape, arguments["weights"].shape)

    def result_type(self, arguments: Arguments) -> torch.dtype:
        return arguments["dtype"] or inferred_type(self.kind, [arguments[name] for name in self.tensors])

    def fake(self, arguments: Arguments) -> Tensor:
        shape = self.shape(arguments)
        if arguments["bias"] is not None:
            check_bias(tuple(arguments["bias"].shape), shape)
        return self.empty(arguments, shape, self.result_type(arguments))

    def jvp(self, arguments: Arguments, tangents: dict[str, Tensor]) -> Tensor:
        dtype = self.result_type(arguments)
        terms = self.product_rule(arguments | {"bias": None, "dtype": dtype}, tangents)
        if "bias" in tangents:
            terms.append(_along_channels(tangents["bias"].to(dtype), self.shape(arguments)))
        return reduce(torch.add, terms)

    def autocast_type(self, device: str, arguments: Arguments) -> torch.dtype:
        return torch.get_autocast_dtype(device)


class _ConvolutionTranspose(_Convolution):
    factors = "diff_dst", "weights", "src"
    kind = ops.ConvolutionTranspose

    def compute(self, arguments: Arguments) -> Tensor:
        return functions.conv_transpose(**arguments)

    def windows(self, arguments: Arguments) -> tuple[Window, ...]:
        geometry = paired_padding(arguments["padding"]), arguments["output_padding"], arguments["dilation"]
        sizes, kernel = arguments["src"].shape[2:], arguments["weights"].shape[2:]
        return transposed_windows(sizes, kernel, arguments["stride"], *geometry)

    def shape(self, arguments: Arguments) -> Shape:
        src, weights = tuple(arguments["src"].shape), tuple(arguments["weights"].shape)
        groups, inputs, outputs, *_ = grouped_shape(src, weights, arguments["groups"])
        check_channels("src", src, weights, groups * inputs)
        return src[0], groups * outputs, *(window.size for window in self.windows(arguments))

    def forward_options(self, arguments: Arguments) -> Arguments:
        return {"padding": [amount for window in self.windows(arguments) for amount in (window.before, window.after)]}


class _BackwardData(_Bilinear):
    factors = "diff_dst", "weights", "src"

    def compute(self, arguments: Arguments) -> Tensor:
        return gradients.conv_backward_data(src_shape=arguments.pop("shape"), **arguments)

    def fake(self, arguments: Arguments) -> Tensor:
        _geometry(arguments, arguments["shape"], arguments["weights"].shape, arguments["diff_dst"].shape)
        return self.empty(arguments, arguments["shape"], arguments["dtype"])


class _BackwardWeights(_Bilinear):
    """Its second result is the gradient of the bias, or is empty without `with_bias`."""

    factors = "src", "diff_dst", "weights"

    def compute(self, arguments: Arguments) -> Any:
        found = gradients.conv_backward_weights(weights_shape=arguments.pop("shape"), **arguments)
        return found if arguments["with_bias"] else (found, found.new_empty(0))

    def fake(self, arguments: Arguments) -> tuple[Tensor, Tensor]:
        _geometry(arguments, arguments["src"].shape, arguments["shape"], arguments["diff_dst"].shape)
        diff_weights = self.empty(arguments, arguments["shape"], arguments["dtype"])
        return diff_weights, diff_weights.new_empty(arguments["shape"][0] if arguments["with_bias"] else 0)

    def backward(self, ctx: Any, options: Arguments, *gradients: Tensor | None) -> dict[str, Tensor]:
        found = super().backward(ctx, options, *gradients)
        if options["with_bias"] and gradients[1] is not None and "diff_dst" in ctx.likes:
            spread = _along_channels(gradients[1], ctx.likes["diff_dst"]["shape"])
            found["diff_dst"] = found["diff_dst"] + spread if "diff_dst" in found else spread
        return found

    def jvp(self, arguments: Arguments, tangents: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        of_weights, of_bias = zip(*self.product_rule(arguments, tangents), strict=True)
        return reduce(torch.add, of_weights), of_bias[-1] if "diff_dst" in tangents else torch.zeros_like(of_bias[0])


CONV = _Convolution("conv", ["src", "weights", "bias"], _OPTIONS)
CONV_TRANSPOSE = _ConvolutionTranspose(
    "conv_transpose", ["src", "weights", "bias"], f"{_OPTIONS}, int[] output_padding"
)
CONV_BACKWARD_DATA = _BackwardData("conv_backward_data", ["diff_dst", "weights"], f"{SHAPE}, {_OPTIONS}")
CONV_BACKWARD_WEIGHTS = _BackwardWeights(
    "conv_backward_weights", ["src", "diff_dst"], f"{SHAPE}, {_OPTIONS}, bool with_bias", "(Tensor, Tensor)"
)
