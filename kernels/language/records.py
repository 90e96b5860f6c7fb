"""A kernel's one parameter: a record that mixes constants with arguments.

Records are named tuples, nested freely. A plan fills their fields with plain constants, `argument(number)` and
`buffer(name)`. The constants are compiled in and make the cache key; the kernel sees the other two as `Value`s and
`Pointer`s. So whether a field is compiled in is the plan's choice, and changes no kernel source.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from gpudnn.kernels.language.memory import Pointer
from gpudnn.kernels.language.target import Space
from gpudnn.kernels.language.value import Value

from gpudnn.descriptors.expression import Expression
from gpudnn.descriptors.numbers import Number, Scalar
from gpudnn.descriptors.types import INDEX, TENSOR_MAP, DataType

# Sums and products of indices must not wrap, so 32 bits serve only well below 2**31.
_NARROW_LIMIT = 2**30
MOST_WORK_ITEMS = 2**31 - 1  # in one launch: SYCL counts them with an int, and CUDA its work-groups
ENTRY = "gpudnn_kernel"  # every compiled kernel's symbol


class TensorMap(NamedTuple):
    """How the copy engine of NVIDIA's Hopper addresses a tensor. Axes run from the contiguous one outwards."""

    start: int  # in bytes, from the tensor's address
    element_bytes: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes, of all axes but the first
    box: tuple[int, int]  # that one copy moves: elements, and lines of them. Its lines are swizzled in shared memory
    # In im2col mode, for each spatial axis: the first window's start, and the last's, counted from the last pixel.
    corners: tuple[tuple[int, int], ...] = ()
    steps: tuple[int, ...] = ()  # between windows


class Buffer(NamedTuple):
    """A tensor that a call supplies by name. `reach` is how far from its first element the kernel may address."""

    name: str
    reach: int
    alignment: int  # in bytes, that the kernel needs of its address
    is_written: bool
    offset: int = 0  # in bytes, from the address that the call supplies
    tensor_map: TensorMap | None = None  # that the kernel gets in place of the address


def argument(number: Number | Scalar, dtype: DataType = INDEX) -> Any:
    """A number that is passed at launch, so that a change to it compiles nothing. A `Scalar` comes from each call."""
    return Value(number, dtype)


def buffer(name: str, dtype: DataType, reach: int, alignment: int = 1, is_written: bool = False) -> Pointer:
    return Pointer(Buffer(name, reach, alignment, is_written), dtype)


def tensor_map(name: str, geometry: TensorMap, is_written: bool = False) -> Value:
    return Value(Buffer(name, 0, 16, is_written, tensor_map=geometry), TENSOR_MAP)


class Slot(NamedTuple):
    """Where a structure holds a value, or a pointer into `space`."""

    dtype: DataType
    width: int = 1
    space: Space | None = None


class Node(NamedTuple):
    """A container of `kind`; or, if `children` is None, a constant, whose type's name tells 1 from True."""

    kind: Any
    children: tuple[Structure, ...] | None
    constant: Any = None


Structure = Slot | Node


def flatten(record: Any, leaves: list[Any]) -> Structure:
    """Everything about `record` but its registers, which are appended to `leaves`."""
    if isinstance(record, Value):
        leaves.append(record.ir)
        return Slot(record.dtype, record.width)
    if isinstance(record, Pointer):
        leaves.append(record.ir)
        return Slot(record.dtype, 1, record.space)
    if isinstance(record, tuple | list):
        return Node(type(record), tuple([flatten(item, leaves) for item in record]))
    if isinstance(record, MethodType):
        return Node(MethodType, (flatten(record.__self__, leaves),), record.__func__)
    return Node(type(record).__name__, None, record)


def rebuild(structure: Structure, leaves: Iterator[Any]) -> Any:
    """The inverse of `flatten`."""
    if isinstance(structure, Slot):
        dtype, width, space = structure
        return Pointer(next(leaves), dtype, space) if space else Value(next(leaves), dtype, width)
    kind, children, constant = structure
    if children is None:
        return constant
    items = [rebuild(child, leaves) for child in children]
    if kind is MethodType:
        return MethodType(constant, items[0])
    return kind(items) if kind in (tuple, list) else kind(*items)


def slots(structure: Structure) -> list[Slot]:
    if isinstance(structure, Slot):
        return [structure]
    return [slot for child in structure.children or () for slot in slots(child)]


def uses_type(structure: Structure, dtype: DataType) -> bool:
    if isinstance(structure, Slot):
        return structure.dtype is dtype
    if isinstance(structure.constant, Expression):
        return dtype in structure.constant.dtypes
    return structure.constant is dtype or any(uses_type(child, dtype) for child in structure.children or ())


def spell(thing: Any) -> str:
    """A structure as text that is the same in every process."""
    if isinstance(thing, type | FunctionType):
        return f"{thing.__module__}.{thing.__qualname__}"
    if not isinstance(thing, Node):
        return repr(thing)
    if thing.children is None:
        return spell(thing.constant)
    return f"{spell(thing.kind)}({', '.join(map(spell, thing.children))})"


@dataclass(frozen=True)
class Kernel:
    """All that decides a kernel's code, apart from the device."""

    body: Callable[[Any], None]
    structure: Structure
    group_size: int  # in work-items
    index_bits: int
    residents: int = 0  # work-groups that should fit a multiprocessor at once, which caps registers; 0 for no cap
    is_split: bool = False  # whether it runs as several launches, whose last argument is their first work-group
    sub_group: int = 0  # the work-items that must run in lockstep, on SYCL; 0 leaves that to the driver

    @property
    def slots(self) -> list[Slot]:
        """One for each argument of a launch."""
        return slots(self.structure) + [Slot(INDEX)] * self.is_split

    @cached_property
    def key(self) -> str:
        launch = self.group_size, self.index_bits, self.residents, self.is_split, self.sub_group
        return f"{spell(self.body)}{launch}({spell(self.structure)})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Kernel) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)


class Launch(NamedTuple):
    """A kernel, how many work-groups run it, and a number, a `Scalar` or a `Buffer` for each of its slots."""

    kernel: Kernel
    groups: int
    arguments: tuple[Any, ...]
    shared_bytes: int = 0  # of work-group memory that is sized at launch

    def parts(self) -> list[Launch]:
        """The same work as launches that a GPU's driver accepts."""
        most = MOST_WORK_ITEMS // self.kernel.group_size
        if self.groups <= most:
            return [self]
        kernel = replace(self.kernel, index_bits=64, is_split=True)
        return [
            self._replace(kernel=kernel, groups=min(most, self.groups - first), arguments=(*self.arguments, first))
            for first in range(0, self.groups, most)
        ]

    def renamed(self, rename: Callable[[str], str]) -> Launch:
        return self._replace(
            arguments=tuple(x._replace(name=rename(x.name)) if isinstance(x, Buffer) else x for x in self.arguments)
        )

    def with_numbers(self, numbers: Mapping[str, Number]) -> Launch:
        """With a value for each `Scalar` that `numbers` has."""
        known = (x.value(numbers[x.name]) if isinstance(x, Scalar) and x.name in numbers else x for x in self.arguments)
        return self._replace(arguments=tuple(known))

    @classmethod
    def of(
        cls,
        body: Callable[[Any], None],
        record: Any,
        groups: int,
        group_size: int = 1,
        residents: int = 0,
        shared_bytes: int = 0,
        sub_group: int = 0,
    ) -> Launch:
        leaves: list[Any] = []
        structure = flatten(record, leaves)
        pairs = zip(slots(structure), leaves, strict=True)
        reaches = [leaf.reach if slot.space else abs(leaf) for slot, leaf in pairs if slot.space or slot.dtype is INDEX]
        narrow = group_size > 1 and max(groups * group_size, *reaches) < _NARROW_LIMIT
        kernel = Kernel(body, structure, group_size, 32 if narrow else 64, residents, sub_group=sub_group)
        return cls(kernel, groups, tuple(leaves), shared_bytes)
