"""Loops: those that a kernel's body runs over, and those that inlined code emits for itself."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from gpudnn.kernels.language.records import flatten, rebuild
from gpudnn.kernels.language.target import builder
from gpudnn.kernels.language.value import Index, Truth, Value, constant, index

from gpudnn.descriptors.types import MASK

State = TypeVar("State")
Advance = Callable[[], tuple[Any, Value]]  # emits the top of a loop, and returns the next item and whether there is one


class Span(NamedTuple):
    """What inlined code returns in place of a `range`, for a kernel to loop over. Its step is positive."""

    start: Index
    stop: Index
    step: Index = 1


class _Variable:
    """A value that a loop of the kernel's body carries. The compiler moves it into a register."""

    def __init__(self, first: Value) -> None:
        emit, self._like = builder(), first.like
        with emit.goto_entry_block():
            self._slot = emit.alloca(first.ir.type)
        self.set(first)

    def get(self) -> Value:
        return self._like(builder().load(self._slot))

    def set(self, value: Value) -> None:
        builder().store(value.ir, self._slot)


class Grid(NamedTuple):
    """Two loops that a kernel writes as one `for`, which yields `line(row)(column)`. They are really nested."""

    rows: Span
    columns: Span
    line: Any  # a function or a method, which runs once for each row

    def open(self) -> Advance:
        emit, (rows, columns, line) = builder(), self
        next_row, next_column, exists = (_Variable(x) for x in (index(rows.start), index(0), constant(0, MASK)))
        row_header, row_body, found = (emit.append_basic_block(f"grid.{x}") for x in ("header", "row", "found"))
        emit.branch(row_header)
        emit.position_at_end(row_header)
        row = next_row.get()
        item = line(row)
        exists.set(row < rows.stop)
        emit.cbranch((row < rows.stop).ir, row_body, found)
        emit.position_at_end(row_body)
        next_row.set(row + rows.step)
        next_column.set(index(columns.start))

        def advance() -> tuple[Any, Value]:
            exists.set(constant(1, MASK))
            emit.cbranch((next_column.get() < columns.stop).ir, found, row_header)
            emit.position_at_end(found)
            column = next_column.get()
            next_column.set(column + columns.step)
            return item(column), exists.get()

        return advance


class Once(NamedTuple):
    """A `for` that yields `item` if `condition` holds, and compiles to an `if`."""

    item: Any
    condition: Truth

    def open(self) -> Advance:
        is_due = _Variable(constant(1, MASK) & self.condition)

        def advance() -> tuple[Any, Value]:
            exists = is_due.get()
            is_due.set(constant(0, MASK))
            return self.item, exists

        return advance


def loop(span: Span, state: State, step: Callable[[State, Index], State]) -> State:
    """`for i in span: state = step(state, i)`, for inlined code. Unlike a Python loop, it does not unroll.

    The state is any nest of tuples and lists. Only its values and pointers may change from trip to trip.
    """
    emit, entering = builder(), list[Any]()
    structure, entry = flatten((index(span.start), state), entering), emit.block
    header, body, end = (emit.append_basic_block(f"loop.{name}") for name in ("header", "body", "end"))
    emit.branch(header)
    emit.position_at_end(header)
    carried = [emit.phi(register.type) for register in entering]
    position, current = rebuild(structure, iter(carried))
    emit.cbranch((position < span.stop).ir, body, end)

    emit.position_at_end(body)
    following, repeating = step(current, position), list[Any]()
    if flatten((position + span.step, following), repeating) != structure:
        raise TypeError("a loop's step must return a state with the types, widths and constants that it was given")
    for phi, first, later in zip(carried, entering, repeating, strict=True):
        phi.add_incoming(first, entry)
        phi.add_incoming(later, emit.block)
    emit.branch(header)
    emit.position_at_end(end)
    return rebuild(structure, iter(carried))[1]


def each(span: Span, action: Callable[[Index], None]) -> None:
    """A `loop` that carries no state."""
    loop(span, None, lambda _, position: action(position))
