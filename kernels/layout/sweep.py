"""`Sweep`: shares the elements of a tensor among a device's threads or work-items, a vector at a time.

A kernel that sweeps begins `for place in p.sweep.places()`. That is two loops, over rows and columns. A CPU thread gets
a stretch of each. A GPU work-item gets at most one trip of each, so its loops compile away.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple, cast

from gpudnn.kernels.language import (
    Grid,
    Index,
    Lanes,
    Launch,
    Once,
    Span,
    Truth,
    argument,
    divisor,
    each,
    group_id,
    index,
    maximum,
    minimum,
    select,
    when,
    work_item_id,
)
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.layout.view import Place, Vectors

from gpudnn.descriptors.device import Device

GROUP_SIZE = 256
# Below this many vector operations, handing work to another CPU thread costs more than it saves.
_THREAD_WORK = 4096


def ceil_div(a: Any, b: Any) -> Any:
    return (a + (b - 1)) // b


def power_of_two_above(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def unravel(number: Index, sizes: Sequence[Any]) -> list[Index]:
    """The index that has this position in C order. Its first entry is not bounded."""
    entries: list[Index] = []
    for size in reversed(sizes[1:]):
        number, entry = divmod(number, size)
        entries.insert(0, entry)
    return [number, *entries][: len(sizes)]


class Loop(NamedTuple):
    axis: int
    trips: Any
    step: int


class Box(NamedTuple):
    """The indices from `starts` up to `stops`, for a loop to step through in C order without dividing."""

    starts: list[Index]
    stops: list[Index]

    @property
    def size(self) -> Index:
        return prod(maximum(stop - start, 0) for start, stop in zip(self.starts, self.stops, strict=True))

    def first(self) -> list[Index]:
        """An axis that is known to have one index stays a constant."""
        axes = zip(self.starts, self.stops, strict=True)
        return [start if isinstance(stop, int) and stop == 1 else index(start) for start, stop in axes]

    def after(self, at: list[Index]) -> list[Index]:
        following, carries = list(at), cast(Truth, True)
        for axis in [axis for axis in reversed(range(len(at))) if not isinstance(at[axis], int)]:
            stepped = select(carries, at[axis] + 1, at[axis])
            carries = stepped >= self.stops[axis]
            following[axis] = select(carries, self.starts[axis], stepped)
        return following


class Team(NamedTuple):
    """The work-items of a GPU that share one place."""

    size: int = 1
    count: int = 1  # type: ignore[assignment]  # of teams in a work-group
    is_interleaved: bool = False  # whether neighbouring work-items belong to neighbouring teams, or to the same

    @property
    def spacing(self) -> int:
        """Between the numbers of its members in the work-group."""
        return self.count if self.is_interleaved else 1

    def number(self) -> Index:
        """Of this work-item's team in the work-group."""
        if self.count == 1:
            return 0
        return work_item_id() % self.count if self.is_interleaved and self.size > 1 else work_item_id() // self.size

    def member(self) -> Index:
        """This work-item's number in its team."""
        return work_item_id() // self.spacing % self.size if self.size > 1 else 0


ALONE = Team()


class Stretches(NamedTuple):
    """How many rows and columns each CPU work-group takes, and how many groups share a row."""

    rows: Index
    columns: Index
    across: Index


class Sweep(NamedTuple):
    loops: tuple[Loop, ...]  # fastest first. The first makes the columns, and all the others the rows
    row_count: Index
    rank: int
    axis: int
    width: int
    size: Index | None  # of `axis`, where the last vector may overhang it
    share: Stretches | Team  # what a CPU's work-group takes, or who takes a place on a GPU
    first_group: Index = 0  # where it shares its launch with other sweeps

    def places(self) -> Iterable[Any]:
        share = self.share
        if isinstance(share, Stretches):
            down, across = divmod(self._group(), share.across)
            row, column = down * share.rows, across * share.columns
            rows = Span(row, minimum(row + share.rows, self.row_count))
            return Grid(rows, Span(column, minimum(column + share.columns, self.loops[0].trips)), self._line)
        row, column = self._own()
        if share.size == 1:
            return Once(self._line(row)(column), self._has_row())
        # A whole team must reach its barriers, so a spare one repeats the last row.
        return Once(self._line(row if share.count == 1 else minimum(row, self.row_count - 1))(column), True)

    def visit(self, action: Callable[[Place], None]) -> None:
        """`for place in places(): action(place)`, for inlined code."""
        places: Any = self.places()
        if isinstance(places, Once):
            return when(places.condition, partial(action, places.item))

        def visit_row(row: Index) -> None:
            place = places.line(row)
            each(places.columns, lambda column: action(place(column)))

        return each(places.rows, visit_row)

    def _group(self) -> Index:
        return group_id() - self.first_group

    def _own(self) -> Any:
        """A GPU work-item's row and column."""
        assert isinstance(self.share, Team)
        return divmod(self._group() * self.share.count + self.share.number(), self.loops[0].trips)

    def _has_row(self) -> Truth:
        return cast(Team, self.share).count == 1 or self._own()[0] < self.row_count

    def is_live(self) -> Truth:
        """False in the last work-group's spare teams, which must store nothing."""
        return isinstance(self.share, Stretches) or self.share.size == 1 or self._has_row()

    def _line(self, row: Index) -> Callable[[Index], Place]:
        """The places of a row, by column."""
        first: list[Index] = [0] * self.rank
        inner, *outer = self.loops
        for (axis, _, step), trip in zip(outer[::-1], unravel(row, [x.trips for x in outer[::-1]]), strict=True):
            first[axis] += trip * step

        def place(column: Index) -> Place:
            at = Place(tuple(first)).moved(inner.axis, column * inner.step).at
            return Place(at, self.axis, Lanes(self.width, None if self.size is None else self.size - at[self.axis]))

        return place


class Schedule(NamedTuple):
    """A sweep, and the grid that runs it."""

    sweep: Sweep
    groups: int
    work_items: int  # in each group

    def launch(self, body: Callable[[Any], None], record: Any, residents: int = 0) -> Launch:
        return Launch.of(body, record, self.groups, self.work_items, residents)


def schedule(
    like: Operand,
    vectors: Vectors,
    *,
    steps: Mapping[int, int] = {},
    work: int = 1,
    team: Team = ALONE,
    order: Sequence[int] | None = None,
    is_size_fixed: bool = False,
) -> Schedule:
    """Visit the elements of `like` in the order that they lie in memory.

    A place covers `steps` elements along the axes named there, and takes about `work` vector operations.
    On a GPU it gets one work-item, or a `team`.
    """
    device, axis, width = vectors[:3]
    steps = {axis: width, **steps}
    counts = [(a, ceil_div(like.shape[a], steps.get(a, 1)), steps.get(a, 1)) for a in order or like.order()]
    loops = [Loop(a, divisor(trips, device.is_gpu), step) for a, trips, step in counts]
    trips, size, block = [count for _, count, _ in counts], like.shape[axis], like.block(axis)
    covered = ceil_div(size, steps[axis]) * steps[axis]
    if block and block % steps[axis] == 0 and loops[0].axis == axis and len(loops) > 1:
        # Finish each block before moving on, and come to the next block when its turn comes in memory.
        outer_stride, blocks = abs(like.axes[axis][1].stride), ceil_div(size, block)  # type: ignore[arg-type]
        turn = 1 + sum(0 < abs(like.stride(x.axis)) < outer_stride and like.shape[x.axis] > 1 for x in loops[1:])
        loops[0], trips[0], covered = (
            Loop(axis, block // steps[axis], steps[axis]),
            block // steps[axis],
            blocks * block,
        )
        if blocks > 1:
            loops.insert(turn, Loop(axis, divisor(blocks, device.is_gpu), block))
            trips.insert(turn, blocks)
        if trips[0] == 1:
            del loops[0], trips[0]

    columns, rows = trips[0], prod(trips[1:])
    share: Stretches | Team
    if device.is_gpu:
        share = team if team.size > 1 else Team(1, min(GROUP_SIZE, device.largest_group))
        groups, work_items = ceil_div(rows * columns, share.count), share.count * share.size
    else:
        share, groups, work_items = *_stretches(rows, columns, cpu_groups(device, rows * columns * work)), 1
    # On a CPU, sizes that happen to divide get no kernel of their own: a tail is nearly free there.
    is_exact = covered == size and (width == 1 or device.is_gpu or is_size_fixed)
    sweep = Sweep(tuple(loops), argument(rows), like.rank, axis, width, None if is_exact else argument(size), share)
    return Schedule(sweep, groups, work_items)


def cpu_groups(device: Device, work: int) -> int:
    """Into how many pieces to cut `work` vector operations: several for each thread, so that a late one is no loss."""
    return 1 if device.units == 1 else max(1, min(work // _THREAD_WORK, 16 * device.units))


def _stretches(rows: int, columns: int, groups: int) -> tuple[Stretches, int]:
    rows_each = ceil_div(rows, groups)
    columns_each = ceil_div(columns, max(1, groups // rows))
    across = ceil_div(columns, columns_each)
    return Stretches(*map(argument, (rows_each, columns_each, across))), ceil_div(rows, rows_each) * across


def widest(device: Device, axis: int, operands: Sequence[Operand], limit: int = 16) -> Vectors:
    """The widest useful vectors along `axis`. The first operand is the one whose layout the sweep follows."""
    streams = [x for x in operands if x.stride(axis) == 1 and not x.is_broadcast]
    if not streams:
        return Vectors(device, axis, 1 if device.is_gpu else min(limit, 4))
    bits = [x.dtype.bits for x in streams]
    if device.is_gpu:  # a full access for the widest type, and at least half of one for the narrowest
        width = max(device.vector_bytes * 8 // max(bits), min(8, device.vector_bytes * 8 // min(bits)))
    else:
        width = device.vector_bytes * 8 // max(32, *bits)
    blocks = [block for x in streams if (block := x.block(axis))]
    if blocks and not device.is_gpu:
        width = 16
    vectors = Vectors(device, axis, min(width, limit))
    while vectors.width > 1 and vectors.access(streams[0]) != "vector":
        vectors = vectors._replace(width=vectors.width // 2)
    while any(block % vectors.width for block in blocks if block in (4, 8)):
        vectors = vectors._replace(width=vectors.width // 2)
    return vectors


def merged_axes(operands: Sequence[Operand], keep: Sequence[int] = (), order: Sequence[int] = ()) -> list[list[int]]:
    """Groups of axes that are as good as one in every operand, slowest first, leaving out `keep` and axes of size 1.

    They follow the first operand's order, unless another is given.
    """
    like = operands[0]
    groups: list[list[int]] = []
    for axis in reversed(order or like.order()):
        if axis in keep or like.shape[axis] == 1:
            continue
        if groups and all(x.arranged([*groups[-1], axis]).is_plain(0) for x in operands):
            groups[-1].append(axis)
        else:
            groups.append([axis])
    return groups or [[]]
