"""`x[mask]`, whose size is not known until the mask is. Work on it is recorded on all of `x`, and masked at the end."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from gpudnn.graph.forms import NotLazy
from gpudnn.graph.trace import NUMBERS, Trace, Traced


class Selection(NamedTuple):
    """The `_origin` of a lazy array that has no storage or form until something asks for one."""

    values: Any  # a lazy array that nothing else refers to
    mask: Any  # and another
    axis: int  # of the values, at which the mask's axes begin
    key: Any  # equal for selections whose elements correspond

    @property
    def trailing(self) -> int:
        """The number of axes after the mask's."""
        return int(self.values.ndim - self.axis - self.mask.ndim)

    @property
    def spread_mask(self) -> Any:
        """As it broadcasts to the values."""
        return self.mask[(..., *[None] * self.trailing)]

    def lazy(self, trace: Trace) -> Any:
        found = object.__new__(trace.lazy_class)
        found._trace, found._origin, trace.has_selections = trace, self, True
        return found

    def unselected(self, operand: Any) -> Any:
        """What meets the values, if `operand` meets the selected ones."""
        if (other := selection_of(operand)) is not None:
            if other.key != self.key:
                raise NotLazy("the masks differ")
            return other.values
        if type(operand) not in NUMBERS and operand.ndim > self.trailing:
            raise NotLazy("the number of elements that the mask selects is not known")
        return operand


def selection_of(x: Any) -> Selection | None:
    return x._origin if isinstance(x, Traced) and type(x._origin) is Selection else None


def first_selection(operands: Sequence[Any]) -> Selection | None:
    return next(filter(None, map(selection_of, operands)), None)


def materialize(lazy: Any) -> None:
    """Have the library select the elements."""
    trace, (values, mask, axis, _) = lazy._trace, lazy._origin
    reason = "the size of a selection is needed"
    array = trace.real(values, reason)[(*[slice(None)] * axis, trace.real(mask, reason))]
    found = trace.take_over(array, trace.library.inspect(array))
    lazy._storage, lazy._form, lazy._origin = found._storage, found._form, None
