"""Windows that slide over a source: what pooling and convolution read for each output."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from gpudnn.kernels.elementwise.gather import permute
from gpudnn.kernels.language import (
    Index,
    Lanes,
    Truth,
    Value,
    all_of,
    argument,
    constant,
    current_target,
    either,
    index,
    iota,
    maximum,
    minimum,
    select,
    vector,
    within,
)
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.layout.sweep import ceil_div
from gpudnn.kernels.layout.view import Place, View
from gpudnn.kernels.math.convert import convert, is_narrow_float
from gpudnn.kernels.reduce.reducers import Element

from gpudnn.descriptors.device import Device
from gpudnn.descriptors.types import DataType, e8m0, s32
from gpudnn.descriptors.window import Window

_BYTES_AHEAD = 4096
_FAR = 2**24
_OVERHANG = 16  # the most outputs past the last for which a vector or a block computes positions
Loaded = dict[tuple[Any, ...], tuple[Value, Any]]
FIRST_SPATIAL = 2  # tensors are (batch, channel, *spatial)


class Slide(NamedTuple):
    """A `Window`, as a kernel sees it."""

    size: Index  # less what negative padding crops
    outputs: Index
    kernel: Index
    stride: Index
    dilation: Index
    before: Index
    # Past any position that a kernel computes. Where it is large it is an argument, which `Launch` weighs
    # when it chooses between 32-bit and 64-bit indices.
    limit: Index = 0

    @staticmethod
    def of(window: Window, is_constant: bool = True) -> Slide:
        shape = window.kernel, window.stride, window.dilation
        kernel, stride, dilation = shape if is_constant else map(argument, shape)
        size, outputs, before = map(argument, (window.uncropped, window.outputs, window.before))
        limit = (window.outputs + _OVERHANG) * window.stride + window.extent + abs(window.before)
        return Slide(size, outputs, kernel, stride, dilation, before, argument(limit) if limit >= _FAR else 0)

    def position(self, output: Index, tap: Index = 0) -> Index:
        return output * self.stride - self.before + tap * self.dilation

    def taps_below(self, first: Index, limit: Index) -> Index:
        """How many taps of the window that starts at `first` lie below `limit`."""
        return minimum(ceil_div(maximum(limit - first, 0), self.dilation), self.kernel)


def taps_reaching(slide: Any, shift: int) -> list[tuple[int, int]]:
    """Those that lie `shift` past a multiple of the stride, each with its window counted from that multiple's.

    The kernel, stride, dilation and padding must be constants.
    """
    steps = (divmod(shift + slide.before - tap * slide.dilation, slide.stride) for tap in range(slide.kernel))
    return [(tap, window) for tap, (window, between) in enumerate(steps) if not between]


def period_of(mode: str, size: int, pixel: int = 1) -> int | None:
    """After how many elements the padding's images of the source repeat, in a mode in which they do."""
    return {"reflect": max(2 * (size - pixel), pixel), "symmetric": 2 * size, "circular": size}.get(mode)


def shown(at: Index, size: Index, mode: str, pixel: int = 1) -> Index:
    """The position that shows at one less than a period from the source. It always exists. Both count elements."""
    last = size - pixel
    if mode == "circular":
        at = select(at < 0, at + size, select(at > last, at - size, at))
    elif mode in ("reflect", "symmetric"):
        edge = pixel * (mode == "symmetric")
        at = select(at < 0, -edge - at, select(at > last, 2 * last + edge - at, at))
    return minimum(maximum(at, 0), last)


def shows_in_place(src: Operand, axis: int, windows: Sequence[Window], mode: str, device: Device) -> bool:
    """Whether a `Sliding` with vectors along `axis` can read padding of this mode from the source itself."""
    spans = [max(window.before, window.reach - window.size) for window in windows]
    is_near = all(
        span < w.size and min(w.before, w.after) >= 0 and w.extent <= 2 * w.size
        for span, w in zip(spans, windows, strict=True)
    )
    if device.is_gpu or not is_near or src.dtype.bits == 4:
        return False
    if axis < FIRST_SPATIAL:
        return True
    row, span = windows[axis - FIRST_SPATIAL], spans[axis - FIRST_SPATIAL]
    has_vectors = src.is_plain(axis) and src.stride(axis) == 1 and row.stride <= 2 and row.size >= 16 * row.stride
    return has_vectors and mode != "circular" and span < device.vector_bytes // 8


def ravel(entries: Sequence[Index], sizes: Sequence[Index]) -> Index:
    number: Index = 0
    for entry, size in zip(entries, sizes, strict=True):
        number = number * size + entry
    return number


class Sliding(NamedTuple):
    """A place covers a block of `runs` outputs along each axis, whose windows share their loads."""

    src: View
    slides: tuple[Slide, ...]
    runs: tuple[int, ...]
    dtype: DataType  # that values are converted to
    fill: Any  # the value of padding
    tests_interior: bool  # a CPU skips the bounds checks away from the border; a GPU would diverge
    plane: tuple[Index, ...] = ()  # the source's spatial sizes, where taps must know their position
    mode: str = "zeros"  # which pads with `fill`. Any other needs `shows_in_place`

    @property
    def block(self) -> list[tuple[int, ...]]:
        return list(itertools.product(*map(range, self.runs)))

    def is_interior(self, place: Place) -> Truth:
        """Whether every window of this place lies wholly inside the source."""
        conditions: list[Truth] = [self.tests_interior]
        for slide, first, count in zip(self.slides, place.at[FIRST_SPATIAL:], self.covered(place), strict=True):
            conditions += [slide.position(first) >= 0, slide.position(first + count - 1, slide.kernel - 1) < slide.size]
        return all_of(conditions)

    def by_region(self, place: Place, compute: Callable[[bool], Any]) -> Any:
        """`compute(is_interior)`, compiled once for the interior and once for the border."""
        return either(self.is_interior(place), partial(compute, True), partial(compute, False))

    def covered(self, place: Place) -> list[Index]:
        """How many outputs a place has along each spatial axis."""
        return [run * (place.lanes.width if a == place.axis else 1) for a, run in enumerate(self.runs, FIRST_SPATIAL)]

    def taps(self, place: Place, is_interior: bool) -> Iterator[tuple[int, int, Element]]:
        """For a constant size: each output's number in the block, each tap's in the window, and what it reads.

        They come in the order of memory, so an output sees its taps in order, and few values are live at once.
        """
        window = list(itertools.product(*(range(slide.kernel) for slide in self.slides)))
        readers: dict[tuple[Any, ...], list[tuple[int, int]]] = {}
        for (output, shift), (tap, steps) in itertools.product(enumerate(self.block), enumerate(window)):
            distances = (
                (o and o * s.stride) + (k and k * s.dilation) for s, o, k in zip(self.slides, shift, steps, strict=True)
            )
            readers.setdefault(tuple(distances), []).append((output, tap))
        loaded: Loaded = {}
        for distances_from_first in sorted(readers):
            read = self._read(place, distances_from_first, is_interior, loaded)
            for output, tap in readers[distances_from_first]:
                yield output, tap, read

    def _read(self, place: Place, distances: Sequence[Index], is_interior: bool, loaded: Loaded) -> Element:
        firsts = [s.position(o) + d for s, o, d in zip(self.slides, place.at[FIRST_SPATIAL:], distances, strict=True)]
        source = place._replace(at=(*place.at[:FIRST_SPATIAL], *firsts))
        if self.mode != "zeros" and not is_interior:
            return Element(self._load_shown(source))
        checks = [is_interior or within(first, slide.size) for first, slide in zip(firsts, self.slides, strict=True)]
        if place.axis < FIRST_SPATIAL or place.lanes.width == 1:
            value, is_inside = self._load(source, all_of(checks), self._is_new(distances)), all_of(checks)
        elif self.tests_interior:
            value, is_inside = self._pick_from_row(source, checks, is_interior, self._is_new(distances))
        else:
            value, is_inside = self._pick_from_chunks(source, checks, distances, loaded)
        return Element(value, ravel(self.by_lane(place, firsts), self.plane) if self.plane else 0, is_inside)

    def _load(self, source: Place, is_inside: Truth, is_new: bool, step: Index = 1) -> Value:
        """Only the load is guarded. Were its conversion too, a GPU would finish each load before it began the next."""

        def load() -> Value:
            for part in range(step if isinstance(step, int) and step <= 4 else 1) if is_new else ():
                self.src.prefetch(source.moved(source.axis, part * source.lanes.width), _BYTES_AHEAD)
            return self.src.load(source, step)

        code = _stored_form(self.fill, self.src.dtype)
        stored = either(is_inside, load, partial(constant, code or 0, self.src.dtype, source.lanes.width))
        return select(code is not None or is_inside, convert(stored, self.dtype), self.fill)

    def _load_shown(self, source: Place) -> Value:
        """Along a row, all that the lanes show lies in the nearest whole vectors of the source."""
        axes = zip(source.at[FIRST_SPATIAL:], self.slides, strict=True)
        inside = source._replace(at=(*source.at[:FIRST_SPATIAL], *(shown(x, s.size, self.mode) for x, s in axes)))
        if source.axis < FIRST_SPATIAL or (width := source.lanes.width) == 1:
            return self._load(
                inside._replace(lanes=source.lanes if source.axis < FIRST_SPATIAL else Lanes()), True, False
            )
        slide, first = self.slides[source.axis - FIRST_SPATIAL], source.at[source.axis]
        start = minimum(maximum(first, 0), slide.size - slide.stride * width)
        parts = (inside.at_position(source.axis, start + part * width) for part in range(slide.stride))
        picks = index(shown(iota(width) * slide.stride + first, slide.size, self.mode) - start).cast(s32)
        return permute([self._load(part._replace(lanes=Lanes(width)), True, False) for part in parts], picks)

    def _pick_from_row(
        self, source: Place, checks: list[Truth], is_interior: bool, is_new: bool
    ) -> tuple[Value, Truth]:
        """On a CPU, for lanes that are outputs along a row. Masks keep each lane's window within the row."""
        along, width = source.axis - FIRST_SPATIAL, source.lanes.width
        slide, checks[along] = self.slides[along], True
        start, stop = (ceil_div(maximum(edge - source.at[source.axis], 0), slide.stride) for edge in (0, slide.size))
        lanes = Lanes(width) if is_interior else Lanes(width, stop, start)
        if not is_interior and self.src.access == "vector" and current_target().has_masks(self.src.dtype):
            # Without branches, all rows share their masks. That is most of the work on a small plane.
            # A missing row points at the first, since a masked load from an unmapped page takes hundreds of cycles.
            rows = map(select, checks, source.at[FIRST_SPATIAL:], itertools.repeat(0))
            source = source._replace(at=(*source.at[:FIRST_SPATIAL], *rows))
            lanes, checks = lanes._replace(only_if=all_of(checks)), []
        value = self._load(source._replace(lanes=lanes), all_of(checks), is_new, slide.stride)
        return select(lanes.mask(), value, self.fill), all_of([*checks, lanes.mask()])

    def _pick_from_chunks(
        self, source: Place, checks: list[Truth], distances: Sequence[Any], loaded: Loaded
    ) -> tuple[Value, Truth]:
        """The same on a GPU, which loads only aligned vectors. Those tile the row, so each is in it or out of it."""
        width, slide, values, flags = source.lanes.width, self.slides[-1], [], []
        skew = distances[-1] - slide.before
        for lane in range(width):
            chunk, position = divmod(skew + lane * slide.stride, width)
            if (key := (*distances[:-1], chunk)) not in loaded:
                aligned = source.moved(source.axis, chunk * width - skew)._replace(lanes=Lanes(width))
                is_inside = all_of([*checks[:-1], within(aligned.at[-1], slide.size)])
                loaded[key] = self._load(aligned, is_inside, False), is_inside
            values.append(loaded[key][0][position])
            flags.append(loaded[key][1])
        return vector(values), vector(flags)

    def _is_new(self, distances: Sequence[Index]) -> bool:
        """Whether no earlier block has read this far from a block's first tap, so that it comes from memory."""
        overlaps = ((slide.kernel - 1) * slide.dilation + 1 - slide.stride for slide in self.slides)
        return all(
            isinstance(d, int) and isinstance(o, int) and d >= o for d, o in zip(distances, overlaps, strict=True)
        )

    def by_lane(self, place: Place, firsts: Sequence[Index]) -> list[Index]:
        """Source positions for every lane, from those of the first."""
        pairs = enumerate(zip(self.slides, firsts, strict=True), FIRST_SPATIAL)
        return [
            first + iota(place.lanes.width) * s.stride if axis == place.axis else first for axis, (s, first) in pairs
        ]

    def outputs(self, place: Place) -> Iterator[tuple[Place, Truth]]:
        """The place of each output in the block, and whether it exists. If not, it repeats the last that does."""
        for shift in self.block:
            axes = list(zip(place.at[FIRST_SPATIAL:], shift, self.slides, strict=True))
            at = (minimum(o + by, slide.outputs - 1) if by else o for o, by, slide in axes)
            exists = all_of(o + by < slide.outputs for o, by, slide in axes if by)
            yield place._replace(at=(*place.at[:FIRST_SPATIAL], *at)), exists


def _stored_form(fill: Any, dtype: DataType) -> Any:
    """What `constant` takes for a fill of zero or of either infinity, if the type has that."""
    if not is_narrow_float(dtype):
        return fill
    if fill == 0:
        return None if dtype is e8m0 else 0
    if dtype.specials != "ieee":
        return None
    return -1 << dtype.mantissa if fill < 0 else (1 << dtype.exponent) - 1 << dtype.mantissa
