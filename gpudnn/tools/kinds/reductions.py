"""The kinds that reduce along axes: reduction, softmax, lnorm, gnorm and bnorm."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from numpy.random import Generator

from gpudnn import ops, post
from gpudnn.descriptors.attributes import PostOp
from gpudnn.descriptors.desc import Desc, Shape
from gpudnn.descriptors.tags import Layout, channels_last
from gpudnn.ops import Op
from gpudnn.ops.reduction import checked_axes
from gpudnn.reference.values import Array
from gpudnn.tools.kinds.kind import Kind, Spelling, scaling_steps, with_post
from gpudnn.tools.kinds.settings import Settings
from gpudnn.tools.notation import CannotRun, ImageProblem, ShapesProblem
from gpudnn.tools.notation.attributes import parse_integers, parse_number, parse_type

_BENCHDNN_EPS = "0.0625"
_FLAGS = {"mean": "G", "var": "G", "weight": "C", "bias": "H"}


class ReductionKind(Kind):
    name, ops, shape_counts = "reduction", (ops.Reduce,), (2,)
    small = "2x35x17x19:2x1x17x19", "2x35x17x19:2x35x1x1", "2x35x17x19:1x1x1x1"
    typical = "8x64x112x112:8x1x112x112", "8x64x112x112:8x64x1x1", "8x64x112x112:1x1x1x1"

    def read(self, problem: ShapesProblem, settings: Settings) -> Op:
        settings.direction(self.name)
        (src, dst), (shape, reduced) = settings.formats(1), problem.shapes
        if len(shape) != len(reduced) or any(new not in (1, old) for old, new in zip(shape, reduced, strict=True)):
            raise CannotRun(f"{reduced} is not {shape} with 1 for each reduced axis")
        axes = tuple(axis for axis, size in enumerate(shape) if size != reduced[axis])
        algorithm, steps = self._algorithm(settings)
        return with_post(ops.Reduce(algorithm, src.desc(shape), axes, keepdims=True), dst, settings, steps)

    @staticmethod
    def _algorithm(settings: Settings) -> tuple[str, list[PostOp]]:
        """oneDNN's norms bound the sum of powers by `eps`, or add it, before they take the root."""
        name, power, eps = settings.algorithm("sum"), settings.get("p", "1"), settings.get("eps", "0")
        if name not in ("norm_lp_max", "norm_lp_sum", "norm_lp_power_p_max", "norm_lp_power_p_sum"):
            return "prod" if name == "mul" else name, []
        step = (post.max if name.endswith("max") else post.add)(parse_number(eps))
        if parse_number(power) not in (1, 2):
            raise CannotRun(f"gpudnn has the norms of p=1 and p=2, not {power[:20]}")
        if parse_number(power) == 1:
            return "l1", [step]
        return "l2", [post.square(), step, *[post.sqrt()] * ("power" not in name)]

    def spell(self, op: Any, tensors: Mapping[str, Desc]) -> Spelling:
        src, dst = tensors["src"], tensors["dst"]
        axes = range(src.rank) if op.axis is None else checked_axes(op.axis, src.shape)
        reduced = tuple(1 if axis in axes else size for axis, size in enumerate(src.shape))
        if (op.op == "var" and op.correction != 1) or (dst.shape != reduced and (dst.blocks or len(op.tensors) > 2)):
            raise ValueError("the notation keeps the reduced axes, and has no correction")
        if dst.shape != reduced:
            kept = [axis for axis in range(src.rank) if axis not in axes]
            dst = Desc(reduced, dst.dtype, Layout((*(kept[axis] for axis in dst.layout.order), *axes)))
        return Spelling(ShapesProblem((src.shape, reduced)), (src, dst), {"alg": op.op})

    def special_values(self, op: Any, name: str, desc: Desc, random: Generator) -> Array | None:
        """A long product must not vanish, and a lone sum must not cancel, since its error is judged by its size."""
        if name != "src" or op.op not in ("prod", "sum", "mean"):
            return None
        if op.op != "prod":
            return (random.standard_normal(desc.shape, "f4") + 0.5) * (1 if desc.dtype.is_float else 16)
        count = op.src.size // max(op.tensors["dst"].size, 1)
        is_factor = random.random(desc.shape) * count < 4  # a few in each product, among 1 and -1
        values: Array = random.choice([-1, 1], desc.shape) * (1 + is_factor * random.uniform(0, 1, desc.shape))
        return values


class SoftmaxKind(Kind):
    name, ops = "softmax", (ops.Softmax, ops.LogSoftmax)
    small, typical = ("37x1003", "2x35x17x19"), ("4096x1000", "8x64x112x112")

    def read(self, problem: ShapesProblem, settings: Settings) -> Op:
        settings.direction(self.name)
        (src, dst), (shape,), algorithm = settings.formats(1), problem.shapes, settings.algorithm("softmax")
        kinds = {"softmax": ops.Softmax, "accurate": ops.Softmax, "logsoftmax": ops.LogSoftmax, "log": ops.LogSoftmax}
        if algorithm not in kinds:
            raise CannotRun(f"--alg {algorithm[:40]} is not a softmax; expected softmax or logsoftmax")
        op = kinds[algorithm](src.desc(shape), settings.integer("axis", 1))
        return with_post(op, dst, settings, *scaling_steps(settings, shape, "src"))

    def spell(self, op: Any, tensors: Mapping[str, Desc]) -> Spelling:
        options = {"alg": op.name.replace("_", ""), "axis": op.axis}
        return Spelling(ShapesProblem((op.src.shape,)), (tensors["src"], tensors["dst"]), options)


def _parameters(settings: Settings, flags: set[str], src: Desc, shape: Shape) -> dict[str, Desc]:
    """The flags C and H ask for a weight and a bias, and G for a mean and a variance."""
    usual = src.dtype.name if src.dtype.is_float and src.dtype.bits > 8 else "f32"
    desc = Desc(shape, parse_type(settings.get("ss_dt", usual, benchdnn="f32")))
    return {name: desc for name, flag in _FLAGS.items() if flag in flags}


def _eps(settings: Settings, given: float | None = None) -> float:
    return parse_number(settings.get("eps", "1e-5", _BENCHDNN_EPS)) if given is None else given


def _norm_options(op: Any, more_flags: str = "") -> dict[str, Any]:
    given = [name for name in _FLAGS if name in op.tensors]
    options = {"flags": "".join(dict.fromkeys(_FLAGS[name] for name in given)) + more_flags or "none", "eps": op.eps}
    return options | ({"ss_dt": op.tensors[given[0]].dtype} if given else {})


class LayerNormKind(Kind):
    """With the flag M, it is `rms_norm`."""

    name, ops = "lnorm", (ops.LayerNorm, ops.RmsNorm)
    small, typical = ("37x1003", "2x35x19"), ("8x512x768",)

    def read(self, problem: ShapesProblem, settings: Settings) -> Op:
        settings.direction(self.name)
        (src, dst), (shape,), flags = settings.formats(1), problem.shapes, settings.flags("CHM", "CH")
        x, axes = src.desc(shape), checked_axes(parse_integers(settings.get("axis", "-1"), ":"), shape)
        given, eps = _parameters(settings, flags, x, tuple(shape[axis] for axis in axes)), _eps(settings)
        if flags >= {"M", "H"}:
            raise CannotRun("rms_norm has no bias")
        op = (ops.RmsNorm if "M" in flags else ops.LayerNorm)(x, **given, axis=axes, eps=eps)  # type: ignore[arg-type]
        return with_post(op, dst, settings, *scaling_steps(settings, shape, "src"))

    def spell(self, op: Any, tensors: Mapping[str, Desc]) -> Spelling:
        options = _norm_options(op, "M" * isinstance(op, ops.RmsNorm))
        options["axis"] = ":".join(map(str, checked_axes(op.axis, op.src.shape)))
        return Spelling(ShapesProblem((op.src.shape,)), (tensors["src"], tensors["dst"]), options)


class GroupNormKind(Kind):
    name, notation, ops = "gnorm", ImageProblem, (ops.GroupNorm,)
    small, typical = ("g7mb2ic35_ih17_iw19",), ("g32mb8ic320_ih64",)

    def read(self, problem: ImageProblem, settings: Settings) -> Op:
        settings.direction(self.name)
        if problem.outputs:
            raise ValueError("a norm has no output sizes")
        src, dst = settings.formats(1, None if settings.is_benchdnn else channels_last(len(problem.src)))
        op, steps = self._norm(problem, src.desc(problem.src), settings)
        first, last = scaling_steps(settings, problem.src, "src")
        return with_post(op, dst, settings, first + steps, last)

    def _norm(self, problem: ImageProblem, x: Desc, settings: Settings) -> tuple[Op, list[PostOp]]:
        given = _parameters(settings, settings.flags("CH", "CH"), x, x.shape[1:2])
        groups = 1 if problem.groups is None else problem.groups
        return ops.GroupNorm(x, groups, **given, eps=_eps(settings, problem.eps)), []  # type: ignore[arg-type]

    def spell(self, op: Any, tensors: Mapping[str, Desc]) -> Spelling:
        problem = ImageProblem(op.src.shape, groups=op.arguments.get("groups"))
        return Spelling(problem, (tensors["src"], tensors["dst"]), _norm_options(op))


class BatchNormKind(GroupNormKind):
    """The flag R fuses a ReLU, and A an add and a ReLU."""

    name, ops = "bnorm", (ops.BatchNorm,)  # type: ignore[assignment]
    small, typical = ("mb2ic35_ih17_iw19",), ("mb8ic64_ih112",)

    def _norm(self, problem: ImageProblem, x: Desc, settings: Settings) -> tuple[Op, list[PostOp]]:
        if problem.groups is not None:
            raise ValueError("bnorm has no g")
        flags = settings.flags("GCHRA", "GCH")
        given = _parameters(settings, flags, x, x.shape[1:2])
        steps = [post.add(x.dense())] * ("A" in flags) + [post.relu()] * bool(flags & {"R", "A"})
        return ops.BatchNorm(x, **given, eps=_eps(settings, problem.eps)), steps  # type: ignore[arg-type]

    def batched(self, op: Any) -> set[str]:
        return super().batched(op) if op.mean else set()

    def special_values(self, op: Any, name: str, desc: Desc, random: Generator) -> Array | None:
        return random.uniform(0.5, 2, desc.shape) if name == "var" else None
