"""`Kind`: one of benchdnn's drivers. It reads a problem into an `Op`, and spells an `Op` back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

from numpy.random import Generator

from gpudnn.descriptors.attributes import PostOp
from gpudnn.descriptors.desc import Desc, Shape
from gpudnn.descriptors.types import f32, s32
from gpudnn.ops import Op
from gpudnn.reference.values import Array
from gpudnn.tools.kinds.settings import Format, Settings
from gpudnn.tools.notation import CannotRun, Problem, ShapesProblem, excerpt
from gpudnn.tools.notation.attributes import Scaling, parse_post, parse_scalings


class Spelling(NamedTuple):
    problem: Problem
    tensors: Sequence[Desc]  # in the order of --dtype and --layout
    options: Mapping[str, Any] = {}
    first_steps: Sequence[PostOp] = ()  # before the op's own post-ops
    kind: str = ""  # if another one says it


class Kind:
    name: ClassVar[str]
    ops: ClassVar[tuple[type[Op], ...]]  # that it spells
    notation: ClassVar[type[Problem]] = ShapesProblem
    shape_counts: ClassVar[Sequence[int]] = (1,)  # in a `ShapesProblem`
    small: ClassVar[Sequence[str]]  # awkward problems, that `compare` runs by default
    typical: ClassVar[Sequence[str]]  # and those of `bench`

    def parse(self, text: str) -> Problem:
        problem = self.notation.parse(text)
        if type(problem) is ShapesProblem and len(problem.shapes) not in self.shape_counts:
            raise CannotRun(f"descriptor {excerpt(text)}: expected a {self.name} problem, such as {self.small[0]!r}")
        return problem

    def resized(self, problem: Any, batch: int | None, most: int | None) -> Problem:
        resized: Problem = problem.resized(batch, most)
        return resized

    def read(self, problem: Any, settings: Settings) -> Op:
        raise NotImplementedError

    def spell(self, op: Any, tensors: Mapping[str, Desc]) -> Spelling:
        """`tensors` have the layouts that a plan chose. It raises ValueError where the notation has no words."""
        raise NotImplementedError

    def flops(self, op: Any) -> int:
        """Two for each multiply-add. With none, a problem is judged by the bytes that it moves."""
        return 0

    def traffic(self, op: Any, tensors: Sequence[Desc]) -> int:
        """The fewest bytes that it can move, given those that it reads and then those that it writes."""
        return sum(desc.dense().nbytes for desc in tensors)

    def special_values(self, op: Any, name: str, desc: Desc, random: Generator) -> Array | None:
        """Test data for a tensor that cannot hold just any."""
        return None

    def batched(self, op: Any) -> set[str]:
        """The tensors whose first axis is the batch. There are none if its entries bear on each other."""
        first, axis = next(iter(op.tensors.values())), op.arguments.get("axis", ())
        axes = axis if isinstance(axis, tuple) else (axis,)
        if None in axes or any(each % max(first.rank, 1) == 0 for each in axes):
            return set()
        dst = op.tensors["dst"]
        return {name for name, x in op.tensors.items() if (x.rank, x.shape[:1]) == (dst.rank, dst.shape[:1])}


def stored(op: Op, dst: Format) -> Op:
    """`op`, with its result in this format."""
    if dst.strides:
        return replace(op, dst=dst.desc(op.tensors["dst"].shape, op.inferred_type))
    return replace(op, dtype=dst.dtype, layout=dst.layout_for(op.tensors["dst"].rank))


def with_post(op: Op, dst: Format, settings: Settings, first: Sequence[PostOp] = (), last: Sequence[PostOp] = ()) -> Op:
    """`op`, with its result in this format, after the post-ops that the settings give."""
    op, theirs = stored(op, dst), settings.get("attr-post-ops")
    is_benchdnn = "post" not in settings.values
    chain = parse_post(settings.get("post", theirs), op.tensors["dst"], op.channel_axis, is_benchdnn)
    return replace(op, post=(*first, *chain, *last)) if first or chain or last else op  # type: ignore[call-arg]


def scalings(settings: Settings, option: str, *arguments: str) -> dict[str, Scaling]:
    """The scales or zero points of some of these `arguments`."""
    found = parse_scalings(settings.get(option), f32 if option == "attr-scales" else s32)
    for argument in found.keys() - set(arguments):
        raise CannotRun(f"gpudnn takes no --{option} for {argument[:40]} here")
    return found


def scaling_steps(settings: Settings, shape: Shape, *inputs: str) -> tuple[list[PostOp], list[PostOp]]:
    """For an op that has no `quant`: the scales of `inputs` as its first post-ops, and the result's as its last."""
    scales = scalings(settings, "attr-scales", *inputs, "dst")
    steps = {name: PostOp("div" if name == "dst" else "mul", (x.operand(shape),)) for name, x in scales.items()}
    return [steps[name] for name in inputs if name in steps], [steps["dst"]] if "dst" in steps else []
