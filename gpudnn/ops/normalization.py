"""Softmax and the norms: each element is shifted and scaled by statistics of its line."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any, ClassVar, SupportsIndex

from gpudnn.descriptors.attributes import PostOp
from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.types import f32
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.reduce import rules
from gpudnn.kernels.reduce.problem import Normalization, fractional_type
from gpudnn.ops.chain import Chain
from gpudnn.ops.op import Op
from gpudnn.ops.reduction import Axes, checked_amount, checked_axes, checked_axis


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _Normalizing(Op):
    rule: ClassVar[type[rules.Rule]] = rules.Standardize

    post: Sequence[PostOp] = ()

    @cached_property
    def pointwise(self) -> frozenset[str]:
        """An element's statistics are known before it is written."""
        src, dst = self.problem.src, self.output.dst
        is_alike = src.axes == dst.axes and src.dtype.bits == dst.dtype.bits > 4
        return super().pointwise | ({"src"} if is_alike else set())

    def _parameter(self, chain: Chain, name: str, src: Operand, axes: Sequence[int]) -> Operand | None:
        """A tensor with just these of the source's axes."""
        if getattr(self, name, None) is None:
            return None
        operand, expected = chain.tensor(name, getattr(self, name)), tuple(src.shape[axis] for axis in axes)
        if operand.shape != expected:
            raise ValueError(
                f"{name} must have the shape {expected} of axes {tuple(axes)} of src {src.shape}, got {operand.shape}"
            )
        return operand.arranged(*([axes.index(a)] if a in axes else [] for a in range(src.rank))).broadcast(src.shape)

    def _normalization(
        self, chain: Chain, src: Operand, axes: tuple[int, ...], weighted: Sequence[int] = (), **more: Any
    ) -> Normalization:
        """The weight and the bias have the `weighted` axes."""
        weight, bias = (self._parameter(chain, name, src, weighted) for name in ("weight", "bias"))
        eps = checked_amount("eps", getattr(self, "eps", 0))
        x = chain.post(chain.computed(src.dtype if src.dtype.is_float else f32, src.dtype), self.post, src.shape)
        output = chain.finish(x, src.shape, chain.tensors["src"].layout)
        rule = self.rule(fractional_type(src.dtype, output, self.has_f64))
        return Normalization(src, axes, rule, output, eps, weight, bias, **more)


def _image(chain: Chain, desc: Desc) -> Operand:
    src = chain.image("src", desc)
    if src.rank < 2:
        raise ValueError(f"src must be (batch, channels) and any spatial axes, got {src.shape}")
    return src


@dataclass(frozen=True, eq=False, repr=False)
class Softmax(_Normalizing):
    name, operands, rule = "softmax", ("src", "post"), rules.Softmax

    src: Desc
    axis: int

    def infer(self, chain: Chain) -> Normalization:
        src = chain.tensor("src", self.src)
        return self._normalization(chain, src, (checked_axis(self.axis, src.shape),))


@dataclass(frozen=True, eq=False, repr=False)
class LogSoftmax(Softmax):
    name, rule = "log_softmax", rules.LogSoftmax  # type: ignore[assignment]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _AlongAxes(_Normalizing):
    src: Desc = field(kw_only=False)
    axis: Axes = -1

    def infer(self, chain: Chain) -> Normalization:
        src = chain.tensor("src", self.src)
        axes = checked_axes(self.axis, src.shape)
        return self._normalization(chain, src, axes, axes)


@dataclass(frozen=True, eq=False, repr=False)
class LayerNorm(_AlongAxes):
    name, operands = "layer_norm", ("src", "weight", "bias", "post")

    weight: Desc | None = None
    bias: Desc | None = None
    _: KW_ONLY
    eps: float = 1e-5


@dataclass(frozen=True, eq=False, repr=False)
class RmsNorm(_AlongAxes):
    name, operands, rule = "rms_norm", ("src", "weight", "post"), rules.RootMeanSquare

    weight: Desc | None = None
    _: KW_ONLY
    eps: float = 1e-6


@dataclass(frozen=True, eq=False, repr=False)
class GroupNorm(_Normalizing):
    name, operands = "group_norm", ("src", "weight", "bias", "post")

    src: Desc
    groups: int
    weight: Desc | None = None
    bias: Desc | None = None
    _: KW_ONLY
    eps: float = 1e-5

    def infer(self, chain: Chain) -> Normalization:
        src = _image(chain, self.src)
        if not isinstance(self.groups, SupportsIndex):
            raise TypeError(f"groups must be an integer, got {self.groups!r}")
        groups = operator.index(self.groups)
        if groups < 1 or src.shape[1] % groups:
            raise ValueError(f"groups must divide the {src.shape[1]} channels of src {src.shape}, got {groups}")
        return self._normalization(chain, src, tuple(range(1, src.rank)), [1], groups=groups)


@dataclass(frozen=True, eq=False, repr=False)
class BatchNorm(_Normalizing):
    name, operands = "batch_norm", ("src", "mean", "var", "weight", "bias", "post")

    src: Desc
    mean: Desc | None = None
    var: Desc | None = None
    weight: Desc | None = None
    bias: Desc | None = None
    _: KW_ONLY
    eps: float = 1e-5

    def infer(self, chain: Chain) -> Normalization:
        src = _image(chain, self.src)
        if (self.mean is None) != (self.var is None):
            raise ValueError(f"mean and var go together, but only {'var' if self.mean is None else 'mean'} was given")
        given = tuple(filter(None, (self._parameter(chain, name, src, [1]) for name in ("mean", "var"))))
        return self._normalization(chain, src, (0, *range(2, src.rank)), [1], given=given)
