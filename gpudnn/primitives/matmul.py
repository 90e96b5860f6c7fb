"""Matrix multiplication: a convolution with no window, whose groups are the batch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from gpudnn.descriptors.attributes import PostOp, Quant
from gpudnn.descriptors.desc import Desc, broadcast_shapes
from gpudnn.kernels.gemm.problem import IC, OC, Gemm
from gpudnn.kernels.layout.operand import Operand
from gpudnn.planning import gemm
from gpudnn.primitives.contraction import Contraction, check_math, relabelled


class Matmul(Contraction):
    """`dnn.matmul` as a primitive. Call it with `a=`, `b=`, `dst=`, and perhaps `bias=` and `quant=`.

    With a 2-D `b` in the layout "any", its `b` attribute says what to `dnn.reorder` it to, once.
    """

    implementations = gemm.IMPLEMENTATIONS
    channel_axis = -1

    def __init__(
        self,
        engine: Any,
        a: Desc,
        b: Desc,
        bias: Desc | None = None,
        *,
        quant: Quant | None = None,
        math: str = "strict",
        post: Sequence[PostOp] = (),
        dtype: Any = None,
        layout: str | None = None,
        dst: Desc | None = None,
        impl: str | None = None,
        tune: bool = False,
    ) -> None:
        super().__init__(engine, tune)
        left, right = self._tensor("a", a), self._tensor("b", b)
        if not a.rank or not b.rank:
            raise ValueError(f"matmul needs at least one axis on each side, got a {a.shape} and b {b.shape}")
        left, right = left if a.rank > 1 else left.arranged((), 0), right if b.rank > 1 else right.arranged(0, ())
        (rows, depth), columns = left.shape[-2:], right.shape[-1]
        batch = broadcast_shapes(left.shape[:-2], right.shape[:-2])
        if right.shape[-2] != depth:
            raise ValueError(f"a {a.shape} has {depth} columns, but b {b.shape} has {right.shape[-2]} rows")
        if batch is None:
            raise ValueError(f"the batch axes of a {a.shape} and b {b.shape} do not broadcast together")
        shape = batch + (rows,) * (a.rank > 1) + (columns,) * (b.rank > 1)

        self._take_quant(quant)
        if bias is not None:
            self._tensor("bias", bias)
        offsets: Any = None if bias is None else self._operand("bias", bias, shape)
        sums = self._sums((a.dtype, b.dtype), depth, depth, offsets, post, shape, None, (dtype, layout, dst))

        # Where one matrix serves the whole batch, the batch is just more rows.
        count = len(batch)
        shared, folded = ([], [*range(count)]) if right.size == depth * columns else ([*range(count)], [])
        src = left.broadcast((*batch, rows, depth)).arranged(shared, count + 1, [*folded, count])
        weights = right.broadcast((*batch, depth, columns)).arranged(shared, count + 1, count)
        output = sums.output.arranged(shared, folded + [count] * (a.rank > 1), (), [len(shape) - 1] * (b.rank > 1))
        zero_point = sums.zero_point
        if isinstance(zero_point, Operand):
            zero_point = zero_point.broadcast((src.shape[0], depth))
        problem = Gemm(
            src, weights, (), output, sums.dtype, zero_point, has_fixed_channels=False, is_fast=check_math(math)
        )
        self._select(problem, impl, ["b"] * (b.is_any and b.rank == 2))

    def _settle_free(self, chosen: Mapping[str, Desc]) -> None:
        if desc := chosen.get("b"):
            self.descs["b"] = relabelled(desc, (IC, OC))
