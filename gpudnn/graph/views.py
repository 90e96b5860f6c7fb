"""`View`: an affine map from an index space into a buffer's, and the boxes of indices that passes reason about."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from math import gcd, prod
from typing import NamedTuple

from gpudnn.descriptors.desc import Shape

Index = tuple[int, ...]
Box = tuple[range, ...]  # with steps of 1


def whole_box(shape: Shape) -> Box:
    return tuple(map(range, shape))


def volume(box: Box) -> int:
    return prod(map(len, box))


def intersection(a: Box, b: Box) -> Box | None:
    common = tuple(range(max(x.start, y.start), min(x.stop, y.stop)) for x, y in zip(a, b, strict=True))
    return common if all(common) else None


def without(boxes: Iterable[Box], hole: Box) -> Iterator[Box]:
    """What is left of the boxes. Those that are cut along the first axes come first, and keep their rows whole."""
    for box in boxes:
        if (common := intersection(box, hole)) is None:
            yield box
            continue
        for axis, (outer, inner) in enumerate(zip(box, common, strict=True)):
            sides = range(outer.start, inner.start), range(inner.stop, outer.stop)
            yield from ((*common[:axis], side, *box[axis + 1 :]) for side in sides if side)


def _combination(start: Index, weights: Index, steps: Sequence[Index]) -> Index:
    for weight, step in zip(weights, steps, strict=True):
        if weight:
            start = tuple([at + weight * by for at, by in zip(start, step, strict=True)])
    return start


class View(NamedTuple):
    """Element `i` is the buffer's element `origin + sum(i[axis] * steps[axis])`. So the buffer's layout may change.

    That fails for a reshape that merges axes. Such a view `is_flat`: its indices are offsets in the buffer's memory.
    """

    buffer: int
    shape: Shape
    origin: Index
    steps: tuple[Index, ...]  # all zero along an axis of size 1, so that equal views compare equal
    is_flat: bool = False

    @staticmethod
    def of(buffer: int, shape: Shape, origin: Index, steps: Iterable[Index], is_flat: bool = False) -> View:
        still = (0,) * len(origin)
        moves = tuple(step if size > 1 else still for size, step in zip(shape, steps, strict=True))
        return View(buffer, shape, origin, moves, is_flat)

    @staticmethod
    def of_box(buffer: int, box: Box) -> View:
        units = (tuple(int(other == axis) for other in range(len(box))) for axis in range(len(box)))
        return View.of(buffer, tuple(map(len, box)), tuple(side.start for side in box), units)

    @staticmethod
    @lru_cache(1 << 12)
    def whole(buffer: int, shape: Shape) -> View:
        return View.of_box(buffer, whole_box(shape))

    @property
    def size(self) -> int:
        return prod(self.shape)

    def through(self, inner: View) -> View:
        """The view that `inner` makes of this one, as if this were its buffer."""
        still = (0,) * len(self.origin)
        steps = tuple(_combination(still, step, self.steps) for step in inner.steps)
        return View(self.buffer, inner.shape, _combination(self.origin, inner.origin, self.steps), steps, self.is_flat)

    def cut(self, box: Box) -> View:
        return self if box == whole_box(self.shape) else self.through(View.of_box(0, box))

    def broadcast(self, shape: Shape) -> View:
        """Leading axes of size 1 may also be dropped."""
        steps = ((0,) * len(self.origin),) * len(shape) + self.steps
        return self._replace(shape=shape, steps=steps[len(steps) - len(shape) :])

    @property
    def repeats_elements(self) -> bool:
        return any(size > 1 and not any(step) for size, step in zip(self.shape, self.steps, strict=True))

    def _moves(self, axis: int) -> list[tuple[int, int]]:
        """The view's axes that move along one of the buffer's, each with its step."""
        return [(own, step[axis]) for own, step in enumerate(self.steps) if step[axis]]

    @lru_cache(1 << 12)  # noqa: B019  (a view holds only numbers)
    def bounds(self) -> Box:
        """The smallest box of the buffer that holds it."""
        found = []
        for axis, start in enumerate(self.origin):
            reaches = [(self.shape[own] - 1) * step for own, step in self._moves(axis)]
            found.append(range(start + sum(min(x, 0) for x in reaches), start + sum(max(x, 0) for x in reaches) + 1))
        return tuple(found)

    def may_overlap(self, other: View) -> bool:
        if self.buffer != other.buffer or not self.size or not other.size:
            return False
        if self.is_flat != other.is_flat:
            return True
        for axis, (a, b) in enumerate(zip(self.origin, other.origin, strict=True)):
            common = gcd(*(step[axis] for step in self.steps + other.steps))
            if common and (a - b) % common:  # as red and black points are apart
                return False
        if intersection(self.bounds(), other.bounds()) is None:
            return False
        if 2 in self.shape:  # as opposite borders are, which have much between them
            return any(half.may_overlap(other) for half in self._halves(self.shape.index(2)))
        return 2 not in other.shape or other.may_overlap(self)

    def _halves(self, axis: int) -> list[View]:
        box = whole_box(self.shape)
        return [self.cut((*box[:axis], range(at, at + 1), *box[axis + 1 :])) for at in (0, 1)]

    @property
    def is_separable(self) -> bool:
        """Whether its axes and the buffer's pair off, so that a box of the buffer is a box of the view."""
        by_own = all(len(step) - step.count(0) <= 1 for step in self.steps)
        return not self.is_flat and by_own and all(len(self._moves(axis)) <= 1 for axis in range(len(self.origin)))

    @property
    def is_box(self) -> bool:
        """Whether it holds each element of its `bounds` once."""
        return self.is_separable and not self.repeats_elements and self.size == volume(self.bounds())

    def inverse(self) -> View:
        """Of a view that `is_box`: from the buffer's indices to its own. It has no shape."""
        steps = tuple(tuple(step[axis] for step in self.steps) for axis in range(len(self.origin)))
        return View(self.buffer, (), _combination((0,) * len(self.shape), tuple(-x for x in self.origin), steps), steps)

    def preimage(self, box: Box) -> Box | None:
        """Of a view that `is_separable`: its indices that lie in a box of the buffer."""
        found = list(whole_box(self.shape))
        for axis, (start, side) in enumerate(zip(self.origin, box, strict=True)):
            if not (moves := self._moves(axis)) and start not in side:
                return None
            for own, step in moves:
                low, high = (side[0] - start, side[-1] - start)[:: 1 if step > 0 else -1]
                found[own] = range(-(-low // step), high // step + 1)
        return intersection(tuple(found), whole_box(self.shape))
