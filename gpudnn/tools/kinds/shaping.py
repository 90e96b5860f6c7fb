"""The kinds that move data to other positions: concat, pad, take and resampling."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from numpy.random import Generator

from gpudnn import ops
from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.tags import channels_last
from gpudnn.descriptors.types import s64
from gpudnn.ops import Op
from gpudnn.reference.values import Array
from gpudnn.tools.kinds.kind import Kind, Spelling, with_post
from gpudnn.tools.kinds.settings import Settings
from gpudnn.tools.notation import CannotRun, ImageProblem, ShapesProblem
from gpudnn.tools.notation.attributes import parse_number, spell_number


class ConcatKind(Kind):
    name, ops, shape_counts = "concat", (ops.Concat,), range(1, 2**16)
    small = ("2x35x17x19:2x3x17x19:2x16x17x19",)
    typical = ("8x64x112x112:8x64x112x112",)

    def read(self, problem: ShapesProblem, settings: Settings) -> Op:
        settings.direction(self.name)
        *sources, dst = settings.formats(len(problem.shapes))
        arrays = [source.desc(shape) for source, shape in zip(sources, problem.shapes, strict=True)]
        return with_post(ops.Concat(arrays, settings.integer("axis", 1)), dst, settings)

    def spell(self, op: Any, tensors: Mapping[str, Desc]) -> Spelling:
        return Spelling(
            ShapesProblem(tuple(x.shape for x in op.arrays)), (*op.arrays, tensors["dst"]), {"axis": op.axis}
        )


class _OfOneSource(Kind):
    """The shapes after the first are no inputs' to shrink."""

    def resized(self, problem: ShapesProblem, batch: int | None, most: int | None) -> ShapesProblem:
        source = ShapesProblem(problem.shapes[:1]).resized(batch, most)
        return replace(problem, shapes=source.shapes + problem.shapes[1:])


class PadKind(_OfOneSource):
    """The source's shape, the padding before each axis, and the padding after."""

    name, ops, shape_counts = "pad", (ops.Pad,), (3,)
    small, typical = ("2x35x17x19:0x0x1x2:0x0x3x0",), ("8x64x112x112:0x0x1x1:0x0x1x1",)

    def read(self, problem: ShapesProblem, settings: Settings) -> Op:
        settings.direction(self.name)
        (src, dst), (shape, before, after) = settings.formats(1), problem.shapes
        if not len(shape) == len(before) == len(after):
            raise ValueError(f"expected a padding before and after each of {len(shape)} axes")
        mode, value = settings.algorithm("constant"), parse_number(settings.get("value", "0"))
        return with_post(
            ops.Pad(src.desc(shape), [*zip(before, after, strict=True)], mode=mode, value=value), dst, settings
        )

    def spell(self, op: Any, tensors: Mapping[str, Desc]) -> Spelling:
        options = {"alg": op.mode, "value": spell_number(op.value) if op.value else ""}
        return Spelling(
            ShapesProblem((op.src.shape, *zip(*op.padding, strict=True))), (op.src, tensors["dst"]), options
        )

    def batched(self, op: Any) -> set[str]:
        return set() if any(op.padding[0]) else super().batched(op)


class TakeKind(_OfOneSource):
    """The source's shape, and that of the indices."""

    name, ops, shape_counts = "take", (ops.Take,), (2,)
    small, typical = ("67x35:2x19",), ("30000x768:8x512",)

    def read(self, problem: ShapesProblem, settings: Settings) -> Op:
        settings.direction(self.name)
        (src, dst), (shape, indices), axis = settings.formats(1), problem.shapes, settings.integer("axis", 0)
        if 0 in shape:
            raise CannotRun(f"there is nothing to take from {shape}")
        if len(indices) > 1 and not settings.is_for_each("layout"):
            dst = dst._replace(layout=None)  # it has more axes than the source's tag
        return with_post(ops.Take(src.desc(shape), Desc(indices, s64), axis), dst, settings)

    def spell(self, op: Any, tensors: Mapping[str, Desc]) -> Spelling:
        if op.axis is None or not op.indices.rank:
            raise ValueError("the notation needs an axis, and a shape for the indices")
        return Spelling(ShapesProblem((op.src.shape, op.indices.shape)), (op.src, tensors["dst"]), {"axis": op.axis})

    def traffic(self, op: Any, tensors: Sequence[Desc]) -> int:
        """It reads no more of the source than it takes."""
        unread = max(op.src.size - op.tensors["dst"].size, 0)
        return super().traffic(op, tensors) - int(op.src.dtype.nbytes(unread))

    def special_values(self, op: Any, name: str, desc: Desc, random: Generator) -> Array | None:
        return random.integers(op.src.shape[op.axis], size=desc.shape) if name == "indices" else None

    def batched(self, op: Any) -> set[str]:
        return super().batched(op) - {"indices"}


class ResamplingKind(Kind):
    """It is `resize`. The flag A aligns the corners, and S smooths, which is to antialias."""

    name, notation, ops = "resampling", ImageProblem, (ops.Resize,)
    small, typical = ("mb2ic35_ih17oh34_iw19ow12",), ("mb8ic64_ih56oh112",)

    def read(self, problem: ImageProblem, settings: Settings) -> Op:
        settings.direction(self.name)
        if not problem.outputs or problem.groups or problem.eps:
            raise ValueError(f"expected input and output sizes, as in {self.typical[0]!r}")
        src, dst = settings.formats(1, None if settings.is_benchdnn else channels_last(len(problem.src)))
        mode, flags = settings.algorithm("nearest"), settings.flags("AS", "")
        is_multiple = all(
            size and outputs % size == 0 for size, outputs in zip(problem.src[2:], problem.outputs, strict=True)
        )
        if settings.is_benchdnn and mode == "nearest" and not is_multiple:
            raise CannotRun(
                "oneDNN's nearest and gpudnn's pick the same elements only if each size grows by a whole factor"
            )
        op = ops.Resize(
            src.desc(problem.src), problem.outputs, mode=mode, align_corners="A" in flags, antialias="S" in flags
        )
        return with_post(op, dst, settings)

    def spell(self, op: Any, tensors: Mapping[str, Desc]) -> Spelling:
        dst, scales = tensors["dst"], op.scale if isinstance(op.scale, tuple) else (op.scale or 1,)
        if any(size * scale % 1 for size, scale in zip(op.src.shape[2:], scales * 3, strict=False)):
            raise ValueError("the notation takes the scale from the sizes")
        options = {"alg": op.mode, "flags": "A" * bool(op.align_corners) + "S" * bool(op.antialias)}
        return Spelling(ImageProblem(op.src.shape, dst.shape[2:]), (op.src, dst), options)
