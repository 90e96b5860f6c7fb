"""The kind `pool`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from numpy.random import Generator

from gpudnn import ops, reference
from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.tags import channels_last
from gpudnn.descriptors.types import s64
from gpudnn.ops import Op
from gpudnn.reference.values import Array
from gpudnn.tools.kinds.kind import Kind, Spelling, stored, with_post
from gpudnn.tools.kinds.settings import Settings
from gpudnn.tools.notation import CannotRun, PoolProblem

# Whether each counts the padding, if it is an average.
POOLINGS = {
    "max": None,
    "min": None,
    "avg_p": True,
    "avg_np": False,
    "avg_include_padding": True,
    "avg_exclude_padding": False,
}
_WINDOW = "kernel", "stride", "padding", "dilation"


class PoolKind(Kind):
    name, notation = "pool", PoolProblem
    ops = ops.MaxPool, ops.MinPool, ops.AvgPool, ops.MaxPoolBackward, ops.AvgPoolBackward
    small = "mb2ic35_ih29kh3sh2ph1", "mb2ic64_ih7kh7"
    typical = ("mb8ic64_ih112kh3sh2ph1_nresnet50:3x3/2",)

    def read(self, problem: PoolProblem, settings: Settings) -> Op:
        direction, algorithm = settings.direction(self.name, "BWD_D"), settings.algorithm("max")
        if algorithm not in POOLINGS:
            raise CannotRun(f"--alg {algorithm[:40]} is not a pooling; expected one of max, min, avg_p, avg_np")
        src, dst = settings.formats(1, None if settings.is_benchdnn else channels_last(len(problem.src)))
        window = {name: getattr(problem, name) for name in _WINDOW}
        x, dy = src.desc(problem.src), dst._replace(layout=dst.layout or src.layout).desc(problem.dst, src.dtype)
        if algorithm in ("max", "min") and direction == "BWD_D":
            return stored(ops.MaxPoolBackward(dy, dy.dense(s64), x.shape, **window), src)
        if algorithm in ("max", "min"):
            kind = ops.MaxPool if algorithm == "max" else ops.MinPool
            return with_post(kind(x, **window, return_indices=direction == "FWD_D"), dst, settings)
        window["count_include_pad"] = POOLINGS[algorithm]
        if direction == "BWD_D":
            return stored(ops.AvgPoolBackward(dy, x.shape, **window), src)
        return with_post(ops.AvgPool(x, **window), dst, settings)

    def spell(self, op: Any, tensors: Mapping[str, Desc]) -> Spelling:
        is_backward = "diff_dst" in tensors
        src, dst = (tensors[role] for role in (("dst", "diff_dst") if is_backward else ("src", "dst")))
        counts_padding = op.arguments.get("count_include_pad")
        direction = "BWD_D" if is_backward else "FWD_D" if "indices" in tensors else "FWD_I"
        algorithm = op.name[:3] if counts_padding is None else "avg_p" if counts_padding else "avg_np"
        return Spelling(PoolProblem.of(src.shape, op.windows), (src, dst), {"dir": direction, "alg": algorithm})

    def special_values(self, op: Any, name: str, desc: Desc, random: Generator) -> Array | None:
        if name != "indices":
            return None
        src = random.standard_normal((desc.shape[0], *op.src_shape[1:]), "f4")
        window = {name: op.arguments[name] for name in _WINDOW}
        return reference.max_pool(src, return_indices=True, **window)[1]
