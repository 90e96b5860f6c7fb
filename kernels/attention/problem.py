"""Attention as an op states it, and as the fused kernels take it."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from gpudnn.kernels.epilogue.output import Output
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.layout.sweep import ceil_div

from gpudnn.descriptors.types import DataType, bf16, f16, f32, holds

GROUP, ROW, DEPTH = range(3)  # the axes of q, k and v in `Groups`
KEY = 2  # the last axis of its mask


class Attending(NamedTuple):
    """The tensors are (batch, head, length, depth), and the mask broadcasts to (batch, head, query, key)."""

    q: Operand
    k: Operand
    v: Operand
    mask: Operand | None
    is_causal: bool
    scale: float
    dtype: DataType  # of the scores and the sums
    output: Output

    @property
    def factors(self) -> tuple[Operand, Operand, Operand]:
        return self.q, self.k, self.v

    @property
    def digits(self) -> int:
        """The binary ones that the result keeps of its sums. No weight is rounded to fewer."""
        stored = (x.dtype for x in (self.output.dst, *self.output.more_dsts))
        return min(max(x.mantissa + 1 if x.is_float else f32.bits for x in stored), self.dtype.mantissa + 1)

    @property
    def narrow_type(self) -> DataType | None:
        """Of 16 bits, that holds q, k and v."""
        fitting = (x for x in (f16, bf16) if all(holds(x, operand.dtype) for operand in self.factors))
        return next(fitting, None)

    def grouped(self, shares_keys: bool = True) -> Groups:
        """Unless it `shares_keys`, each head of q is a group."""
        (batch, heads, queries, _), (_, shared, keys, _) = self.q.shape, self.k.shape
        seen, sharers = min(keys, queries) if self.is_causal else keys, heads // shared if shares_keys else 1
        group, row = ((0, 1), (3, 2)) if sharers > 1 else ((0, 1, 2), 3)

        def by_rows(x: Operand) -> Operand:
            return x.split(1, shared).arranged(group, row, 4)

        def by_keys(x: Operand) -> Operand:
            return x.split(1, shared).broadcast((batch, shared, heads // shared, *x.shape[2:])).arranged(group, 3, 4)

        def cut(x: Operand, axis: int) -> Operand:
            return replace(x, shape=(*x.shape[:axis], seen, *x.shape[axis + 1 :]))

        k, v = (cut(by_keys(x), ROW) for x in (self.k, self.v))
        mask = self.mask and cut(by_rows(self.mask.broadcast((batch, heads, queries, keys))), KEY)
        output = self.output.map(by_rows).arranged(GROUP, (), ROW, DEPTH)
        return Groups(by_rows(self.q), k, v, mask, self.is_causal, self.scale, self.dtype, output, sharers, self.digits)


class Groups(NamedTuple):
    """A group is one head of k and v in one batch entry. Its rows are the queries of all the heads that share it.

    The rows of one query follow one another, so a causal tile of them sees few keys that some do not.
    """

    q: Operand  # (group, row, depth)
    k: Operand  # (group, key, depth), as v is
    v: Operand
    mask: Operand | None  # (group, row, key)
    is_causal: bool
    scale: float
    dtype: DataType
    output: Output  # with the axes of a GEMM's
    sharers: int  # rows for each query
    digits: int
    statistics: Operand | None = None  # where the keys are split, each part's peaks and totals: (2, group, row)

    @property
    def factors(self) -> tuple[Operand, Operand, Operand]:
        return self.q, self.k, self.v

    @property
    def count(self) -> int:  # type: ignore[override]
        return self.q.shape[GROUP]

    @property
    def rows(self) -> int:
        return self.q.shape[ROW]

    @property
    def keys(self) -> int:
        return self.k.shape[ROW]

    @property
    def depth(self) -> int:
        return self.q.shape[DEPTH]

    @property
    def columns(self) -> int:
        """Of the result."""
        return self.v.shape[DEPTH]

    @property
    def weight_terms(self) -> int:
        """How many numbers of the type of v must add up to a weight, for it to keep the result's digits."""
        return int(ceil_div(self.digits, self.v.dtype.mantissa + 1))

    def split_counts(self, block_keys: int, most: int) -> set[int]:
        """Into how many parts the keys can be cut so that each has some."""
        blocks = ceil_div(self.keys, block_keys)
        return {ceil_div(blocks, ceil_div(blocks, parts)) for parts in range(1, min(blocks, most) + 1)}
