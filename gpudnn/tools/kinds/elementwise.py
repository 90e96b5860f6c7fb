"""The kinds that work element by element: binary, eltwise, reorder and zeropad."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from gpudnn import ops
from gpudnn.descriptors.attributes import PostOp, Quant
from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.tags import channels_last
from gpudnn.descriptors.types import boolean
from gpudnn.ops import Op
from gpudnn.tools.kinds.kind import Kind, Spelling, scalings, stored, with_post
from gpudnn.tools.kinds.settings import Settings
from gpudnn.tools.notation import BinaryProblem, CannotRun, ShapesProblem
from gpudnn.tools.notation.attributes import masked, parse_post, spell_mask, spell_step, with_rank


class BinaryKind(Kind):
    """The algorithm `select` is `where`."""

    name, notation, ops = "binary", BinaryProblem, (ops.Binary, ops.Where)
    small = "2x35x17x19:2x35x17x19", "2x35x17x19:1x35"
    typical = "8x64x112x112:8x64x112x112", "8x64x112x112:1x64"

    def read(self, problem: BinaryProblem, settings: Settings) -> Op:
        settings.direction(self.name)
        (first, second, dst), algorithm = settings.formats(2), settings.algorithm("add")
        if settings.values.get("stag", "").endswith(":any"):
            second = second._replace(layout=first.layout)
        a, b = first.desc(problem.a), second.desc(problem.b)
        if algorithm == "select":
            condition = Desc(masked(problem.dst, settings.get("mask", "per_tensor")), boolean, first.layout)
            return with_post(ops.Where(condition, a, b), dst, settings)
        given = scalings(settings, "attr-scales", "src", "src1")
        scales = [given[name].operand(x.shape) if name in given else None for name, x in (("src", a), ("src1", b))]
        return with_post(ops.Binary(algorithm, a, b, scales=scales if given else None), dst, settings)

    def spell(self, op: Any, tensors: Mapping[str, Desc]) -> Spelling:
        dst, is_where = tensors["dst"], isinstance(op, ops.Where)
        if "a" in tensors and "b" not in tensors and not is_where:
            return Spelling(ShapesProblem((dst.shape,)), (tensors["a"], dst), {}, [PostOp(op.op, (op.b,))], "eltwise")
        if "a" not in tensors or "b" not in tensors:
            raise ValueError("the notation has no number there")
        a, b = (with_rank(tensors[name], dst.rank) for name in ("a", "b"))
        problem = BinaryProblem.of(a.shape, b.shape)
        if problem.dst != dst.shape:
            raise ValueError("the notation takes the shape from a and b")
        if is_where:
            mask = spell_mask(with_rank(op.condition, dst.rank).shape)
            return Spelling(problem, (a, b, dst), {"alg": "select", "mask": mask})
        return Spelling(problem, (a, b, dst), {"alg": op.op})


class EltwiseKind(Kind):
    name, ops = "eltwise", (ops.Eltwise, ops.EltwiseBackward)
    small, typical = ("2x35x17x19",), ("8x64x112x112",)

    def read(self, problem: ShapesProblem, settings: Settings) -> Op:
        direction, (src, dst), (shape,) = settings.direction(self.name, "BWD_D"), settings.formats(1), problem.shapes
        x, algorithm = src.desc(shape), settings.algorithm("" if "post" in settings.values else "gelu_erf", "relu")
        is_benchdnn = settings.is_benchdnn and ":" not in algorithm
        parameters = f":{settings.get('alpha', '0')}:{settings.get('beta', '0')}" if is_benchdnn else ""
        steps = parse_post(algorithm + parameters, x, is_benchdnn=is_benchdnn)
        if direction != "BWD_D":
            return with_post(ops.Eltwise(x), dst, settings, steps)
        steps += parse_post(settings.get("post"), x)
        if len(steps) != 1 or "_dst" in algorithm:
            raise CannotRun(f"the backward pass takes one op, and its source; got {algorithm[:100]}")
        return stored(ops.EltwiseBackward(dst.desc(shape, src.dtype), x, steps[0]), src)

    def spell(self, op: Any, tensors: Mapping[str, Desc]) -> Spelling:
        problem = ShapesProblem((op.src.shape,))
        if isinstance(op, ops.EltwiseBackward):
            options = {"dir": "BWD_D", "alg": spell_step(op.op, op.src.rank)}
            return Spelling(problem, (tensors["src"], tensors["diff_dst"]), options)
        has_steps = any(not step.formula for step in op.post)
        return Spelling(problem, (tensors["src"], tensors["dst"]), kind="" if has_steps else "reorder")


class ReorderKind(Kind):
    name, ops = "reorder", (ops.Reorder,)
    small, typical = ("2x35x17x19",), ("8x64x112x112",)

    def read(self, problem: ShapesProblem, settings: Settings) -> Op:
        settings.direction(self.name)
        (src, dst), (shape,) = settings.formats(1), problem.shapes
        if settings.is_benchdnn and not dst.strides:
            dst = dst._replace(layout=dst.layout or "abx")
        elif not {"layout", "dtype", "strides"} & settings.values.keys():
            dst = dst._replace(layout=channels_last(len(shape)))
        quant = {
            f"{name}_{field}": scaling.operand(shape)
            for field, option in (("scale", "attr-scales"), ("zero_point", "attr-zero-points"))
            for name, scaling in scalings(settings, option, "src", "dst").items()
        }
        op = stored(ops.Reorder(src.desc(shape)), dst)
        if "attr-post-ops" in settings.values and not quant:
            return with_post(ops.Eltwise(src.desc(shape)), dst, settings)
        return replace(op, quant=Quant(**quant)) if quant else op  # type: ignore[call-arg]

    def spell(self, op: Any, tensors: Mapping[str, Desc]) -> Spelling:
        if tensors["src"].shape != tensors["dst"].shape:
            raise ValueError("the notation cannot add an axis of groups")
        return Spelling(ShapesProblem((op.src.shape,)), (tensors["src"], tensors["dst"]))


class ZeroPadKind(Kind):
    name, ops = "zeropad", (ops.ZeroPad,)
    small, typical = ("2x35x17x19",), ("8x35x112x112",)

    def read(self, problem: ShapesProblem, settings: Settings) -> Op:
        tensor = settings.formats(1)[0]
        return ops.ZeroPad(tensor._replace(layout=tensor.layout or "aBx16b").desc(problem.shapes[0]))

    def spell(self, op: Any, tensors: Mapping[str, Desc]) -> Spelling:
        return Spelling(ShapesProblem((op.dst.shape,)), (op.dst,))

    def traffic(self, op: Any, tensors: Sequence[Desc]) -> int:
        """It writes only the padding."""
        return int(op.dst.nbytes - op.dst.dtype.nbytes(op.dst.size))

    def batched(self, op: Any) -> set[str]:
        return set()
