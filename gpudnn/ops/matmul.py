"""Matrix multiplication: a convolution with no window, whose groups are the batch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass

from gpudnn.descriptors.attributes import PostOp, Quant
from gpudnn.descriptors.desc import Desc, broadcast_shapes
from gpudnn.kernels.gemm.problem import IC, OC, Gemm
from gpudnn.kernels.layout.operand import Operand
from gpudnn.ops.chain import Chain
from gpudnn.ops.contraction import Contraction, relabelled


@dataclass(frozen=True, eq=False, repr=False)
class Matmul(Contraction):
    name, operands, channel_axis = "matmul", ("a", "b", "bias", "quant", "post"), -1

    a: Desc
    b: Desc
    bias: Desc | None = None
    _: KW_ONLY
    quant: Quant | None = None
    post: Sequence[PostOp] = ()

    def infer(self, chain: Chain) -> Gemm:
        a, b = chain.tensor("a", self.a), chain.tensor("b", self.b)
        if not a.rank or not b.rank:
            raise ValueError(f"matmul needs at least one axis on each side, got a {a.shape} and b {b.shape}")
        left, right = a if a.rank > 1 else a.arranged((), 0), b if b.rank > 1 else b.arranged(0, ())
        (rows, depth), columns = left.shape[-2:], right.shape[-1]
        batch = broadcast_shapes(left.shape[:-2], right.shape[:-2])
        if right.shape[-2] != depth:
            raise ValueError(f"a {a.shape} has {depth} columns, but b {b.shape} has {right.shape[-2]} rows")
        if batch is None:
            raise ValueError(f"the batch axes of a {a.shape} and b {b.shape} do not broadcast together")
        shape = batch + (rows,) * (a.rank > 1) + (columns,) * (b.rank > 1)
        bias = None if self.bias is None else chain.broadcasting("bias", self.bias, shape)
        output, dtype, zero_point = self._sums(chain, (a, b), depth, shape, None, bias, self.post, self.quant, depth)

        # Where one matrix serves the whole batch, the batch is just more rows.
        count = len(batch)
        shared, folded = ([], [*range(count)]) if right.size == depth * columns else ([*range(count)], [])
        src = left.broadcast((*batch, rows, depth)).arranged(shared, count + 1, [*folded, count])
        weights = right.broadcast((*batch, depth, columns)).arranged(shared, count + 1, count)
        output = output.arranged(shared, folded + [count] * (a.rank > 1), (), [len(shape) - 1] * (b.rank > 1))
        if isinstance(zero_point, Operand):
            zero_point = zero_point.broadcast((src.shape[0], depth))
        return Gemm(src, weights, (), output, dtype, zero_point, has_fixed_channels=False, is_fast=self.is_fast)

    @property
    def free(self) -> tuple[str, ...]:
        return ("b",) * (self.b.is_any and self.b.rank == 2)

    def settled(self, chosen: Mapping[str, Desc]) -> Mapping[str, Desc]:
        return {**self.tensors, **{name: relabelled(desc, (IC, OC)) for name, desc in chosen.items()}}
