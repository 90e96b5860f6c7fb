"""`Scoring`: from the product of a query and a key to the score that the softmax weighs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from math import inf
from typing import Any, NamedTuple

from gpudnn.kernels.attention.problem import KEY, Groups
from gpudnn.kernels.attention.softmax import Softmax
from gpudnn.kernels.language import Index, Lanes, Value, argument, either, fma, minimum, select
from gpudnn.kernels.layout.view import Place, Vectors, View
from gpudnn.kernels.math.convert import convert
from gpudnn.kernels.math.elementary import LOG2_E

from gpudnn.descriptors.types import DataType, boolean


def _scales_first(groups: Groups) -> bool:
    """Otherwise the scale is part of the softmax's rate, and costs nothing."""
    return bool(groups.mask and groups.mask.dtype is not boolean) or not 1e-30 < groups.scale < 1e30


def rate(groups: Groups) -> Value:
    return argument(LOG2_E * (1 if _scales_first(groups) else groups.scale), groups.dtype)


class Scoring(NamedTuple):
    mask: View | None
    keys: Index
    sharers: int  # rows for each query, if it is causal; otherwise 0
    scale: Value | None
    rate: Value

    @staticmethod
    def of(groups: Groups, vectors: Vectors) -> Scoring:
        mask, sharers = vectors.view(groups.mask) if groups.mask else None, groups.sharers * groups.is_causal
        scale = argument(groups.scale, groups.dtype) if _scales_first(groups) else None
        return Scoring(mask, argument(groups.keys), sharers, scale, rate(groups))

    def softmax(self, width: int = 1, narrow: DataType | None = None) -> Softmax:
        """`narrow` is the type that its weights will be rounded to."""
        return Softmax.start(self.rate.dtype, self.rate, width, narrow)

    def seen(self, row: Index) -> Any:
        """How many keys, from the first on, a row sees unless its mask hides them."""
        return minimum(row // self.sharers + 1, self.keys) if self.sharers else self.keys

    def score(self, product: Value, mask: Value | None) -> Any:
        if mask is not None and self.mask and self.mask.dtype is not boolean:
            return fma(product, self.scale, convert(mask, product.dtype))
        scaled = product if self.scale is None else product * self.scale
        return scaled if mask is None else select(mask != 0, scaled, -inf)

    def of_block(self, first_row: Index, stop: Index, scores: Callable[[bool], Any]) -> Any:
        """`scores(is_edge)`, for keys up to `stop`. Only a block at the edge pays for checking each key."""
        return either(stop > self.seen(first_row), partial(scores, True), partial(scores, False))

    def scores(self, at: tuple[Index, Index, Index], products: Sequence[Value], is_edge: bool) -> list[Value]:
        """Of one row and neighbouring keys, on a GPU. Unless `is_edge`, the row sees them all but for its mask."""
        (group, row, key), count = at, len(products)
        masks: Any = [None] * count
        if self.mask and is_edge:
            masks = [self.mask.load(Place((group, row, minimum(key + i, self.keys - 1)), KEY)) for i in range(count)]
        elif self.mask:
            masks = self.mask.load(Place(at, KEY, Lanes(count))).lanes()
        scores = map(self.score, products, masks)
        return [select(not is_edge or key + i < self.seen(row), score, -inf) for i, score in enumerate(scores)]
