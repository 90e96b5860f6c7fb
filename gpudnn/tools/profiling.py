"""`profile`: where a pipeline's time goes, and how near each of its kernels is to the hardware's limit."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from gpudnn.descriptors.desc import Desc
from gpudnn.planning.primitive import Primitive
from gpudnn.runtime.engine import Event
from gpudnn.runtime.observers import RECORDER, Call, observing, setting
from gpudnn.runtime.runner import extent
from gpudnn.runtime.timeline import COMPILER, OUTSIDE, PYTHON, TIMELINE, Interval, Timeline, spending
from gpudnn.runtime.untraced import untraced
from gpudnn.tools import limits
from gpudnn.tools.kinds import KIND_OF_OP

_MOST_ROWS = 25


class _Work(NamedTuple):
    primitive: Primitive
    tensors: dict[str, tuple[int, Desc]]  # with the address of each

    @property
    def traffic(self) -> int:
        """The bytes read and written. Views that overlap, as those of a stencil do, count once."""
        op = self.primitive.op
        reads = [x for name, x in self.tensors.items() if name not in op.outputs or op.reads_dst]
        return _distinct_bytes(reads) + _distinct_bytes(self.tensors[name] for name in op.outputs)


class Row(NamedTuple):
    """All the calls of one primitive."""

    primitive: Primitive
    calls: int
    seconds: float  # in all
    bound: str  # "memory" or "arithmetic", whichever must take longer
    share_of_limit: float  # that time, over the one taken

    @property
    def name(self) -> str:
        return f"{self.primitive.op.name} {self.primitive.impl}"


@dataclass(frozen=True)
class Profile:
    """What `profile` found. It prints as a table. The times are in seconds, and with the rows' they make `seconds`."""

    result: Any = field(repr=False)  # what the function returned
    rows: tuple[Row, ...]  # the slowest first
    outside: float
    python: float  # gpudnn's own, with the launches and the waits that profiling adds
    compiling: float
    seconds: float
    _intervals: tuple[Interval, ...] = field(repr=False)

    def __str__(self) -> str:
        def line(seconds: float, rest: str) -> str:
            return f"{1e3 * seconds:10.3f} {seconds / self.seconds:5.0%} {rest}"

        lines, hidden = [f"{'ms':>10} {'time':>5} {'calls':>6}  {'of the limit':<17}kernel"], self.rows[_MOST_ROWS:]
        for row in self.rows[:_MOST_ROWS]:
            limit = f"{row.share_of_limit:4.0%} {row.bound:<10}"
            lines.append(line(row.seconds, f"{row.calls:6}  {limit}  {row.name}: {_shapes(row.primitive)}"))
        rest = {f"{len(hidden)} more kernels": sum(row.seconds for row in hidden)} if hidden else {}
        rest |= {OUTSIDE: self.outside, PYTHON: self.python, COMPILER: self.compiling, "in all": self.seconds}
        return "\n".join(lines + [line(seconds, f"{'':25}{name}") for name, seconds in rest.items()])

    def save(self, path: str | PathLike[str]) -> None:
        """Write the timeline in the Trace Event format, which Perfetto and chrome://tracing open."""

        def event(interval: Interval) -> dict[str, Any]:
            activity, start, stop = interval
            times = {"ts": 1e6 * (start - self._intervals[0].start), "dur": 1e6 * (stop - start)}
            if isinstance(activity, str):
                return {"name": activity, "ph": "X", "pid": 1, "tid": 1, **times}
            primitive = activity.primitive
            details = {"problem": repr(primitive), "engine": primitive.engine.name, "bytes": activity.traffic}
            return event(interval._replace(activity=f"{primitive.op.name} {primitive.impl}")) | {"args": details}

        Path(path).write_text(json.dumps({"traceEvents": [*map(event, self._intervals)]}), encoding="utf-8")


def _shapes(primitive: Primitive) -> str:
    shapes = {name: "x".join(map(str, desc.shape)) or "()" for name, desc in primitive.descs.items()}
    inputs = dict.fromkeys(shape for name, shape in shapes.items() if name not in primitive.op.outputs)
    return f"{', '.join(inputs)} -> {primitive.dst.dtype} {shapes['dst']}"


def _distinct_bytes(tensors: Iterable[tuple[int, Desc]]) -> int:
    total, end = 0, 0
    for low, high, size in sorted((*(start + n for n in extent(desc)), desc.dense().nbytes) for start, desc in tensors):
        total, end = total + min(size, max(high - max(low, end), 0)), max(end, high)
    return total


def _timed(call: Call) -> Event:
    if RECORDER.get() is not None:  # a capture is recording it
        return call.run()
    work = _Work(call.primitive.compile(), {name: (x.address, x.desc) for name, x in call.arrays.items()})
    with spending(OUTSIDE):  # the array library's own kernels
        call.wait_for_inputs()
    with spending(work):
        event = call.run()
        event.wait()
    return event


def _row(intervals: list[Interval]) -> Row:
    primitive, traffic = intervals[0].activity.primitive, intervals[0].activity.traffic
    op, engine = primitive.op, primitive.engine
    least = {"memory": traffic / limits.bandwidth(engine, traffic)}
    if type(op) in KIND_OF_OP and (flops := KIND_OF_OP[type(op)].flops(op)):
        factors = next(iter(op.tensors.values())).dtype
        least["arithmetic"] = flops / limits.peak_flops(engine, factors, op.arguments.get("math", "strict"))
    bound, launch = max(least, key=least.__getitem__), limits.launch_seconds(engine)
    seconds = sum(max(stop - start - launch, 0) for _, start, stop in intervals)
    return Row(primitive, len(intervals), seconds, bound, min(least[bound] * len(intervals) / (seconds or 1e-9), 1))


@untraced
def profile(fn: Callable[..., Any], /, *args: Any, **keywords: Any) -> Profile:
    """Run `fn(*args, **keywords)` once, and time each gpudnn call of this thread by waiting for it.

    Call `fn` once beforehand, unless it is the first call that you want to see.
    """
    if RECORDER.get() is not None:
        raise ValueError("inside dnn.fuse or dnn.capture nothing runs yet; give dnn.profile the whole function")
    timeline, by_primitive, others = Timeline(_timed), defaultdict(list), defaultdict[str, float](float)
    with setting(TIMELINE, timeline), observing(_timed):
        result = fn(*args, **keywords)
        for engine in {x.activity.primitive.engine for x in timeline.intervals if isinstance(x.activity, _Work)}:
            engine.wait()
    timeline.turn_to(None)
    for interval in (intervals := tuple(timeline.intervals)):
        if isinstance(interval.activity, _Work):
            by_primitive[interval.activity.primitive.run].append(interval)
        else:
            others[interval.activity] += interval.stop - interval.start
    rows = sorted(map(_row, by_primitive.values()), key=lambda row: -row.seconds)
    seconds = intervals[-1].stop - intervals[0].start
    python = seconds - others[OUTSIDE] - others[COMPILER] - sum(row.seconds for row in rows)
    return Profile(result, tuple(rows), others[OUTSIDE], python, others[COMPILER], seconds, intervals)
