"""The routes of a CPU. Its prefetching was tuned on one core of an AMD EPYC (Zen 5)."""

from __future__ import annotations

from dataclasses import replace
from math import prod

from gpudnn.kernels.layout.sweep import ceil_div, cpu_groups
from gpudnn.kernels.layout.view import MOST_INTERLEAVED
from gpudnn.kernels.reduce.reducers import Reducer
from gpudnn.planning.reduce.lines import GATHERED_LINE, MOST_BUNDLES, Lines, Route

_HELD_VECTORS = 4
_AHEAD, _AHEAD_IN_ROW = 8192, 512  # bytes to prefetch: in a stream, and in each of many rows that lie far apart
_L2_BYTES = 256 << 10  # that are worked on while as many again are prefetched
_CACHED_BYTES = 4 << 20  # of a source whose rows are read faster without prefetches
_STRIDED_ROWS = 64  # that are read side by side before moving on along them


def _power_of_two_below(n: int) -> int:
    return 1 << max(n.bit_length() - 1, 0)


def _neighbours(lines: Lines, most: int) -> int:
    """As few as leave a row with the least number of places."""
    axis = lines.vectors.axis
    has_runs = all(x.is_plain(axis) and x.stride(axis) in (0, 1) for x in lines.tensors)
    places = ceil_div(lines.columns, max(most, 1))
    return ceil_div(lines.columns, places) if has_runs and lines.steps > _HELD_VECTORS else 1


def _bundle(lines: Lines) -> int:
    return 8 if lines.steps >= 32 else _HELD_VECTORS


def _is_strided(lines: Lines, neighbours: int) -> bool:
    """Whether a place reads runs with gaps between them."""
    run = neighbours * lines.vectors.width
    return not lines.is_along and any(abs(x.stride(lines.last)) > run for x in lines.streams)


def _ahead(lines: Lines, neighbours: int = 1) -> int:
    return _AHEAD_IN_ROW if _is_strided(lines, neighbours) else _AHEAD


def _dense_row_bytes(lines: Lines) -> int:
    """Of a row across the lines, if such rows follow one another and enough of them fit in the cache. Else 0."""
    axis, size = lines.vectors.axis, lines.shape[lines.vectors.axis]
    is_dense = all(x.is_plain(axis) and x.stride(axis) == 1 and x.stride(lines.last) == size for x in lines.tensors)
    row_bytes = lines.tensors[0].dtype.nbytes(size)
    return row_bytes if is_dense and not lines.is_along and row_bytes * _STRIDED_ROWS <= 2 * _L2_BYTES else 0


def reducing_route(lines: Lines, reducer: Reducer) -> Route:
    """Lines are cut into segments where they are too few for the threads, or where rows would be read too far apart."""
    device, fields = lines.device, len(reducer.fields)
    if fields > 1 and len(lines.streams) == len(lines.tensors) == 1:
        is_interleaved = 0 < lines.tensors[0].stride(lines.last) <= MOST_INTERLEAVED and lines.shape[-1] > GATHERED_LINE
        lines = replace(lines, short=GATHERED_LINE, few=MOST_INTERLEAVED if is_interleaved else 1)
    unrolled = min(16, 320 // lines.cost)
    neighbours = _neighbours(lines, min(8 if unrolled == 16 else unrolled // 4, device.registers // 4 // fields))
    bundle = min(_bundle(lines), _power_of_two_below(unrolled // neighbours))
    row_bytes, is_strided = _dense_row_bytes(lines), _is_strided(lines, neighbours)

    groups = min(cpu_groups(device, lines.places * lines.steps * lines.cost), 4 * device.units)
    segments = [1, min(ceil_div(groups * neighbours, lines.places), lines.steps // 64)]
    if reducer.drifts:
        segments.append(ceil_div(lines.steps, MOST_BUNDLES * bundle))
    rows = max(_STRIDED_ROWS, _L2_BYTES // row_bytes if row_bytes else 0)
    if is_strided and lines.steps >= 2 * rows:
        segments.append(ceil_div(lines.steps, rows))
    route = lines.route(bundle, neighbours=neighbours, segments=max(segments))
    if is_strided and sum(x.dtype.nbytes(x.size) for x in lines.streams) <= _CACHED_BYTES:
        return route
    if row_bytes and is_strided:
        return route.prefetching(ceil_div(lines.steps, route.segments) * row_bytes, cache_level=2, is_dense=True)
    return route.prefetching(_ahead(lines, neighbours), is_dense=row_bytes > 0) if lines.streams else route


def are_too_few(lines: Lines) -> bool:
    """Whether whole lines would leave threads idle that the work is worth."""
    device, work = lines.device, prod(lines.shape) // lines.vectors.width * lines.cost
    return lines.places < min(device.units * 2, cpu_groups(device, work) // 8) and lines.places % device.units > 0


def holding_route(lines: Lines) -> Route | None:
    """One on which each line stays in registers, if there is one."""
    return lines.route(_HELD_VECTORS).prefetching(_ahead(lines)) if lines.steps <= _HELD_VECTORS else None


def passes_route(lines: Lines, most_neighbours: int) -> Route:
    """It prefetches the next line, unless that is very near or would fill the cache."""
    neighbours = _neighbours(lines, min(lines.device.registers // 8, most_neighbours))
    route = lines.route(max(_bundle(lines) // neighbours, 2), neighbours=neighbours, may_be_short=False)
    (src,), (axis, _, step) = lines.tensors, route.schedule.sweep.loops[0]
    fits = src.dtype.nbytes(prod(src.shape[-2:])) <= 2 * _L2_BYTES
    return route.prefetching(max(src.dtype.nbytes(src.stride(axis) * step) * fits, _ahead(lines, neighbours)), 2)


def rows_route(lines: Lines) -> Route:
    """For several passes down each line, the last of which prefetches the next."""
    route = lines.route(min(_HELD_VECTORS, _power_of_two_below(320 // lines.cost)), may_be_short=False)
    line_bytes = lines.tensors[0].dtype.nbytes(lines.shape[-1]) if lines.is_along else 0
    return route.prefetching(max(line_bytes if line_bytes <= _L2_BYTES else 0, _ahead(lines)), 2)
