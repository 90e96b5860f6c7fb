"""Matrix products."""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np

from gpudnn.api import functions
from gpudnn.api.reductions import reduce
from gpudnn.graph.subscripts import axis_labels
from gpudnn.onnx.shapes import gather
from gpudnn.onnx.table import operator
from gpudnn.onnx.values import (
    SETTINGS,
    Value,
    apply,
    lazy,
    reshape,
    swapped,
    transpose,
    type_of,
)


@operator("MatMul")
def matmul(a: Value, b: Value, **options: Any) -> Value:
    options.setdefault("dtype", type_of(a := lazy(a)))
    return functions.matmul(a, lazy(b), math=SETTINGS.get().math, **options)


@operator("Gemm")
def gemm(
    a: Value, b: Value, c: Value = None, *, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0
) -> Value:
    a, b = swapped(lazy(a)) if transA and a.ndim > 1 else lazy(a), swapped(lazy(b)) if transB else b
    if c is not None and alpha == beta == 1 and type_of(a).is_float:
        return matmul(a, b, bias=lazy(c))
    y = matmul(a, b) if alpha == 1 else apply("mul", matmul(a, b), alpha)
    return y if c is None or not beta else apply("add", y, c if beta == 1 else apply("mul", c, beta))


def _arranged(x: Value, labels: str, kept: str) -> Value:
    """With the axes `kept`, in that order. It takes the diagonal of a label that repeats, and sums over the others."""
    while label := next((c for c in labels if labels.count(c) > 1), ""):
        pair = labels.index(label), labels.rindex(label)
        others, size = [axis for axis in range(x.ndim) if axis not in pair], x.shape[pair[0]]
        x = reshape(transpose(x, (*pair, *others)), (-1, *(x.shape[axis] for axis in others)))
        x, labels = gather(x, np.arange(size) * (size + 1)), label + "".join(labels[axis] for axis in others)
    if summed := tuple(axis for axis, label in enumerate(labels) if label not in kept):
        x = reduce("sum", x, summed, dtype=type_of(x))
    return transpose(x, [*map([label for label in labels if label in kept].index, kept)])


@operator("Einsum")
def einsum(*operands: Value, equation: str) -> Value:
    """From left to right, each pair is one batched product."""
    (own, *terms), result = axis_labels(equation, [x.ndim for x in operands])
    x = lazy(operands[0])
    for position, (y, theirs) in enumerate(zip(map(lazy, operands[1:]), terms, strict=True)):
        needed = result + "".join(terms[position + 1 :])
        batch, depth, rows, columns = (
            "".join(c for c in dict.fromkeys(own + theirs) if (c in own, c in theirs, c in needed) == way)
            for way in ((True, True, True), (True, True, False), (True, False, True), (False, True, True))
        )
        x, y, n = _arranged(x, own, batch + rows + depth), _arranged(y, theirs, batch + depth + columns), len(batch)
        m, k = x.shape[n : n + len(rows)], y.shape[n + len(depth) :]
        x = matmul(reshape(x, (*x.shape[:n], prod(m), -1)), reshape(y, (*y.shape[:n], -1, prod(k))))
        x, own = reshape(x, (*x.shape[:n], *m, *k)), batch + rows + columns
    return _arranged(x, own, result)
