"""Reads the subscripts of an einsum, which NumPy and ONNX spell alike."""

from __future__ import annotations

from collections.abc import Sequence
from string import digits


def axis_labels(subscripts: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """Those of each operand's axes and of the result's, with digits in place of an ellipsis."""
    left, arrow, right = subscripts.replace(" ", "").partition("->")
    terms = left.split(",")
    hidden = [rank - len(term) + 3 if "..." in term else 0 for term, rank in zip(terms, ranks, strict=True)]
    broadcast = digits[: max(hidden)]
    once = "".join(sorted(label for label in left if label.isalpha() and left.count(label) == 1))
    operands = [term.replace("...", broadcast[len(broadcast) - n :]) for term, n in zip(terms, hidden, strict=True)]
    return operands, right.replace("...", broadcast) if arrow else broadcast + once
