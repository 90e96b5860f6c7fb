"""Chooses the arithmetic of each step of a chain, so that integers stay exact and no float loses digits."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from gpudnn.descriptors.expression import Builder
from gpudnn.descriptors.numbers import SPECIAL_NUMBERS, Number, Scalar, in_halves, nearest, rounded_to_odd
from gpudnn.descriptors.types import MASK, DataType, boolean, f32, holds, s32, s64, s128, s256, u64
from gpudnn.kernels.math.ops import BINARY, OPS

COMPARISONS = frozenset(name for name, op in BINARY.items() if op.is_predicate)
_SELECTIONS = frozenset(["max", "min", "clip", "clip_v2"])  # their result is one of their operands
_INTEGERS = (s32, s64, u64, s128, s256)


@dataclass(frozen=True, eq=False)
class Term:
    """A value of a chain, whose arithmetic is still open: an op on earlier terms, or a leaf."""

    op: str  # of the op table, or "tensor", "number" or "computed"
    operands: tuple[Term, ...] = ()
    dtype: DataType | None = None  # that it would be stored in; None if it takes no part in promotion
    bound: int | None = None  # on its magnitude, if it is an exact integer
    held_by: DataType | None = None  # the type that it comes in
    leaf: Any = None  # an `Operand` or a number
    name: str | None = None  # that a call supplies the number by; without one, it is compiled in

    def fits(self, dtype: DataType) -> bool:
        assert self.bound is not None
        is_held = self.held_by is not None and holds(dtype, self.held_by)
        return is_held or (self.bound <= dtype.highest and bool(dtype.lowest))


def _integer_type(terms: Sequence[Term], bound: int = 0) -> DataType:
    fitting = (t for t in _INTEGERS if all(x.fits(t) for x in terms) and (not bound or bound <= -t.lowest - 1))
    return next(fitting, s256)


def _whole(number: Number) -> Number:
    return int(number) if number == int(number) else number


class Lowering:
    """Adds terms to an expression. All the fractional steps of a chain are in one type, `floating`."""

    def __init__(self, terms: Sequence[Term], floating: DataType, dst: DataType, tensor: Callable[[Any], Any]) -> None:
        self.builder, self._floating, self._dst = Builder(), floating, dst
        self._nodes: dict[Term, int] = {}
        self._last_selections = self._trailing_selections(terms[-1])
        for term in terms:
            if term.op == "tensor":
                self._nodes[term] = self.builder.tensor(tensor(term.leaf))
            elif term.op != "number":
                self._nodes[term] = self.builder.computed() if term.op == "computed" else self._step(term)
        self.result = self._node(terms[-1], floating)

    def _trailing_selections(self, last: Term) -> set[Term]:
        """The last steps, if they only clamp an integer between numbers on its way into an integer type.

        Rounding keeps order, so those numbers can be rounded first, and the integer need not pass through a float.
        """
        found = set()
        while last.op in _SELECTIONS:
            rest = [x for x in last.operands if x.op != "number" or x.leaf != x.leaf]
            if len(rest) != 1:
                break
            found.add(last)
            (last,) = rest
        return found if last.bound is not None and self._dst.kind in ("signed", "unsigned") else set()

    def _node(self, term: Term, dtype: DataType, encode: Callable[[Number, DataType], Number] = nearest) -> int:
        """A number becomes a value of the type that it meets."""
        if term.op != "number":
            return self._nodes[term]
        if dtype is MASK:
            return self._node(term, self._floating)
        if term.name is None:
            return self.builder.constant(encode(term.leaf, dtype), dtype)
        return self.builder.scalar(Scalar(term.name, dtype, encode))

    def _apply(self, op: str, dtype: DataType, operands: Sequence[Term]) -> int:
        def node(term: Term) -> int:
            is_special = term.op == "number" and op in OPS and term.leaf in OPS[op].constants
            is_special &= term.name is None or term.leaf in SPECIAL_NUMBERS
            return self.builder.constant(_whole(term.leaf)) if is_special else self._node(term, dtype)

        return self.builder.apply(op, dtype, *map(node, operands))

    def _step(self, term: Term) -> int:
        op, operands = term.op, term.operands
        if op.startswith("logical"):
            return self._apply(op, MASK, operands)
        if op == "where":
            condition, *operands = operands  # type: ignore[assignment]
            dtype = self._floating if term.bound is None else self._exact(operands)
            return self.builder.apply(op, dtype, self._node(condition, MASK), *(self._node(x, dtype) for x in operands))
        if term in self._last_selections and term.bound is None:
            dtype = next(t for t in _INTEGERS if holds(t, self._dst))
            return self._apply(op, dtype, operands)
        if all(x.bound is not None for x in operands) and term.bound is not None:
            is_closed = op in _SELECTIONS or OPS[op].is_predicate
            return self._exact_step(op, operands, 0 if is_closed else OPS[op].bound(*(x.bound for x in operands)))  # type: ignore[misc]
        return self._comparison(op, *operands) if op in COMPARISONS else self._apply(op, self._floating, operands)

    def _exact(self, operands: Sequence[Term], bound: int = 0) -> DataType:
        for number in (x.leaf for x in operands if x.op == "number" and x.leaf.bit_length() > 64):
            raise ValueError(f"{number} does not fit in 64 bits, so it cannot meet an integer array; pass a float")
        return _integer_type(operands, bound)

    def _exact_step(self, op: str, operands: Sequence[Term], bound: int) -> int:
        """A result that outgrows 128 bits saturates there, so that the next product has room."""
        dtype = self._exact(operands, bound)
        node = self._apply(op, dtype, operands)
        saturates = bound > s128.highest >= max(x.bound or 0 for x in operands)
        return self.builder.apply("convert", s128, node) if saturates else node

    def _comparison(self, op: str, a: Term, b: Term) -> int:
        """Of two terms that are not both integers."""
        apply, floating = self.builder.apply, self._floating
        x, other = (b, a) if a.op == "number" or (a.bound is None and b.op != "number") else (a, b)

        def compared(dtype: DataType, of_x: int, of_other: int) -> int:
            return apply(op, dtype, *((of_x, of_other) if x is a else (of_other, of_x)))

        if other.op == "number" and x.bound is None:  # as in NumPy, the number first takes the array's type
            stored = floating if x.dtype is None else x.dtype if x.dtype.is_float else f32  # a scaled integer is f32
            number = self._node(other, stored) if stored.bits >= 32 else self._node(other, f32, rounded_to_odd)
            return compared(floating, self._node(x, floating), apply("convert", stored, number))
        if x.bound is None or other.leaf != other.leaf or (other.op != "number" and x.bound <= 2 << floating.mantissa):
            return self._apply(op, floating, (a, b))
        wider = _integer_type([], 2 * x.bound + 1)
        integer = self._node(x, wider)
        if other.op == "number":
            return compared(wider, apply("add", wider, integer, integer), self._node(other, wider, in_halves))
        # Rounding keeps order, so only an integer that rounds to the float needs a closer look.
        pair = integer, self._node(other, floating)
        return apply("where", MASK, apply("eq", floating, *pair), compared(wider, *pair), compared(floating, *pair))


def integer_bound(dtype: DataType) -> int | None:
    return None if dtype.is_float else 1 if dtype is boolean else max(dtype.highest, -dtype.lowest)
