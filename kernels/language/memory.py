"""Pointers, and the loads and stores of numbers and vectors."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from gpudnn.kernels.language.flow import either, when
from gpudnn.kernels.language.target import Space, builder, current_target, shortcut, suffix
from gpudnn.kernels.language.value import (
    Index,
    Truth,
    Value,
    all_of,
    constant,
    index,
    iota,
    maximum,
    minimum,
    register_bits,
    shuffle,
    vector,
    within,
)
from llvmlite import ir

from gpudnn.descriptors.types import UNSIGNED, DataType, s32, u32, u64

Action = Callable[[], Any]


class Lanes(NamedTuple):
    """A vector of `width` lanes, of which those from `start` up to `stop` exist. None leaves a side open."""

    width: int = 1
    stop: Index | None = None
    start: Index | None = None
    only_if: Truth | None = None  # a further condition on them all. With one, a load takes no branch, only a mask

    def has(self, lane: Index) -> Truth:
        bounds = [self.start is None or lane >= self.start, self.stop is None or lane < self.stop]
        return all_of([*bounds, self.only_if is None or self.only_if])

    def is_whole(self) -> Truth:
        bounds = [self.start is None or self.start <= 0, self.stop is None or self.stop >= self.width]
        return self.only_if is None and all_of(bounds)

    def times(self, count: int) -> dict[int, Lanes]:
        """The vectors that hold `count` elements for each of these lanes, by the position of their first."""
        starts = range(0, count * self.width, self.width)
        return {at: Lanes(self.width, None if self.stop is None else self.stop * count - at) for at in starts}

    def each(self, action: Callable[[int], None]) -> None:
        """Run `action` for every lane that exists."""
        for lane in range(self.width):
            when(self.has(lane), partial(action, lane))

    def gather(self, load: Callable[[int], Value], dtype: DataType) -> Value:
        """A vector of `load(lane)` for the lanes that exist, and of zero for the others."""
        zero = partial(constant, 0, dtype)
        return vector([either(self.has(lane), partial(load, lane), zero) for lane in range(self.width)])

    def mask(self) -> Truth:
        def narrow(bound: Index | None) -> Value | None:
            return None if bound is None else index(minimum(maximum(bound, 0), self.width)).cast(s32)

        return self._replace(stop=narrow(self.stop), start=narrow(self.start)).has(iota(self.width, s32))


class Pointer:
    """The address of elements of one type. Offsets count elements."""

    __slots__ = ("dtype", "ir", "space")

    def __init__(self, register: Any, dtype: DataType, space: Space = "global") -> None:
        self.ir, self.dtype, self.space = register, dtype, space

    def __add__(self, offset: Index) -> Pointer:
        return Pointer(builder().gep(self.ir, [index(offset).ir]), self.dtype, self.space)

    def like(self, register: Any) -> Pointer:
        return Pointer(register, self.dtype, self.space)

    def view(self, dtype: DataType) -> Pointer:
        return Pointer(builder().bitcast(self.ir, pointer_type(dtype, self.space)), dtype, self.space)

    def address(self) -> Value:
        return Value(builder().ptrtoint(self.ir, ir.IntType(64)), u64)

    def where(self, mask: Value, otherwise: Pointer) -> Pointer:
        """One of two pointers. They may be into different spaces only on a CPU, where all memory is alike."""
        address = self.address().where(mask, otherwise.address())
        return Pointer(builder().inttoptr(address.ir, self.ir.type), self.dtype, self.space)

    def load(self, offset: Index = 0, lanes: Lanes | int = 1) -> Value:
        """Neighbouring elements. Lanes that do not exist touch no memory, and hold zero."""
        lanes = Lanes(lanes) if isinstance(lanes, int) else lanes
        start, width = self + offset, lanes.width

        def masked() -> Value:
            zeros = constant(0, self.dtype, width)
            return zeros.like(start._masked("load", lanes, zeros))

        def by_words() -> Value:
            words, ends = start._words_and_ends(lanes)
            value = start.view(u32).load(0, words).view(self.dtype)
            for lane, exists in ends:
                is_lane = iota(width, UNSIGNED[self.dtype.bits]) == lane.cast(UNSIGNED[self.dtype.bits])
                value = either(exists, lambda: start.load(lane).where(is_lane, value), lambda: value)  # noqa: B023
            return value

        one_by_one = partial(lanes.gather, start.load, self.dtype)
        return self._access(lanes, partial(load_vector, start, width), masked, by_words, one_by_one)

    def store(self, offset: Index, value: Value, lanes: Lanes | None = None, bypasses_cache: bool = False) -> None:
        lanes = lanes or Lanes(value.width)
        start, value = self + offset, value.spread(lanes.width)

        def masked() -> None:
            start._masked("store", lanes, value)

        def by_words() -> None:
            words, ends = start._words_and_ends(lanes)
            start.view(u32).store(0, value.view(u32), words)
            for lane, exists in ends:
                when(exists, lambda: start.store(lane, value.at(lane)))  # noqa: B023

        self._access(
            lanes,
            partial(stream_vector if bypasses_cache else store_vector, start, value),
            masked,
            by_words,
            lambda: lanes.each(lambda lane: start.store(lane, value[lane])),
        )

    def _access(self, lanes: Lanes, whole: Action, masked: Action, by_words: Action, one_by_one: Action) -> Any:
        """Masks would serve whole vectors too, but AMD's prefetchers ignore masked loads, which costs a stream 40%."""
        has_masks, partly = current_target().has_masks, one_by_one
        if lanes.width > 1 and has_masks(self.dtype):
            partly = masked
        elif lanes.width >= 8 and self.dtype.bits in (8, 16) and has_masks(u32):
            partly = by_words
        return either(lanes.is_whole(), whole, partly)

    def _words_and_ends(self, lanes: Lanes) -> tuple[Lanes, list[tuple[Value, Truth]]]:
        """AVX2 masks only 32-bit words. Returns the whole words among the lanes, and the lanes left at their ends."""
        count = 32 // self.dtype.bits
        stop, start = (x if x is None else index(minimum(maximum(x, 0), lanes.width)) for x in lanes[1:3])
        ends = [] if stop is None else [stop - back for back in range(1, count)]
        ends += [] if start is None else [start + on for on in range(count - 1)]
        words = lanes._replace(
            width=lanes.width // count,
            stop=None if stop is None else stop // count,
            start=None if start is None else (start + (count - 1)) // count,
        )
        return words, [(lane, all_of([within(lane, lanes.width), lanes.has(lane)])) for lane in ends]

    def _to_vector(self, width: int) -> ir.Value:
        return builder().bitcast(self.ir, pointer_type(self.dtype, self.space, width))

    def _alignment(self, width: int) -> int:
        return current_target().alignment(register_bits(self.dtype) // 8, width)

    def _masked(self, access: str, lanes: Lanes, value: Value) -> ir.Value:
        target, kind, mask = current_target(), value.ir.type, lanes.mask()
        assert isinstance(mask, Value)
        where = [self._to_vector(lanes.width), ir.IntType(32)(1), mask.ir]
        name = f"llvm.masked.{access}.{suffix(kind)}.p{target.address_spaces[self.space]}{suffix(kind)}"
        if access == "load":
            return target.call(name, kind, [*where, value.ir])
        return target.call(name, ir.VoidType(), [value.ir, *where])


@shortcut
def load_vector(pointer: Pointer, width: int) -> Value:
    return Value(builder().load(pointer._to_vector(width), align=pointer._alignment(width)), pointer.dtype, width)


@shortcut
def store_vector(pointer: Pointer, value: Value) -> None:
    builder().store(value.ir, pointer._to_vector(value.width), align=pointer._alignment(value.width))


def stream_vector(pointer: Pointer, value: Value) -> None:
    """A store that neither fetches the old line nor keeps the new one. Only an aligned vector can go that way."""
    emit, size = builder(), value.width * register_bits(value.dtype) // 8

    def stream() -> None:
        store = emit.store(value.ir, pointer._to_vector(value.width), align=size)
        store.set_metadata("nontemporal", emit.module.add_metadata([ir.IntType(32)(1)]))

    def in_halves() -> None:
        """The SYCL CPU driver would merge a whole store with the one above, and drop the hint."""
        for first in (0, half := value.width // 2):
            store_vector(pointer + first, shuffle([value], range(first, first + half)))

    either(pointer.address() % size == 0, stream, in_halves)


@shortcut
def prefetch(pointer: Pointer, level: int = 1) -> None:
    """A hint to bring a line into this level of cache. It may point anywhere, and a target may ignore it."""


def pointer_type(dtype: DataType, space: Space, width: int = 1) -> ir.Type:
    target = current_target()
    return target.llvm_type(dtype, width).as_pointer(target.address_spaces[space])


def shared_memory(dtype: DataType, count: int) -> Pointer:
    """Memory of the work-group. Each call in a kernel's source makes an array of its own."""
    target = current_target()
    return Pointer(target.shared_memory(target.llvm_type(dtype), count), dtype, "shared")


def private_memory(dtype: DataType, count: int) -> Pointer:
    """Memory of this work-item alone, on a CPU thread's stack."""
    emit = builder()
    with emit.goto_entry_block():
        array = emit.alloca(ir.ArrayType(current_target().llvm_type(dtype), max(count, 1)))
    array.align = 64
    return Pointer(emit.bitcast(array, pointer_type(dtype, "private")), dtype, "private")
