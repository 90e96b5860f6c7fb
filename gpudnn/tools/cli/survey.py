"""`gpudnn bench --survey`: problems drawn at random, and ranked by how they stand beside the peers and the hardware."""

from __future__ import annotations

import shlex
from argparse import Namespace
from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from math import ceil, log2
from random import Random
from statistics import median
from typing import Any, NamedTuple

from gpudnn.descriptors.device import Device
from gpudnn.descriptors.types import DataType, f64
from gpudnn.runtime.engine import Engine
from gpudnn.tools.cli.bench import BUSY, Result
from gpudnn.tools.cli.cases import Case, Skip, make_case
from gpudnn.tools.cli.lines import Line
from gpudnn.tools.cli.report import duration
from gpudnn.tools.cli.survey_problems import DRAWS
from gpudnn.tools.cli.trial import sampled_tensors

_SLOW = 0.9  # times the fastest peer
_ATTEMPTS = 200
_MOST_CHECKED = 2**24, 2**32  # the elements and the flops that the reference gets through in a second or two


class _Bounds(NamedTuple):
    """Of a problem's size, as powers of two."""

    elements: int  # of its source
    flops: int
    matrix: int  # the side of a matmul that shows the peak rate


_BOUNDS = {False: _Bounds(23, 33, 10), True: _Bounds(26, 39, 12)}  # on a CPU, and on a GPU


def cases(options: Namespace, device: Device) -> Iterator[Case | Skip]:
    """The kinds take turns. A problem depends on the seed, its kind and its place among those, but on nothing else."""
    if unknown := [word for word in options.problems if word not in DRAWS]:
        raise ValueError(f"a survey takes the names of kinds, not {unknown[0]!r}; they are {', '.join(DRAWS)}")
    names = options.problems or list(DRAWS)
    turns = [name for lap in range(max(x[1] for x in DRAWS.values())) for name in names if lap < DRAWS[name][1]]
    randoms = {name: Random(f"{options.survey} {name}") for name in names}
    for name in islice(cycle(turns), options.count):
        yield _draw(name, randoms[name], options, device)


def _draw(kind: str, random: Random, options: Namespace, device: Device) -> Case:
    bounds, fault = _BOUNDS[device.is_gpu], "all were too large"
    least = log2(options.min_elements)
    bounds = bounds._replace(elements=max(bounds.elements, ceil(least)))
    wanted = random.uniform(least, bounds.elements)
    for attempt in range(_ATTEMPTS):
        elements = max(int(2 ** (wanted - attempt / 20)), 1)
        descriptor, own = DRAWS[kind][0](random, elements)
        values = {name: value for name, value in (own | options.settings).items() if value}
        try:
            case = make_case(Line(descriptor, kind), values, options)
        except ValueError as error:
            fault = str(error)
            continue
        assert isinstance(case, Case)
        if _suits(case, elements, bounds, device):
            return case
    raise ValueError(f"no {kind} problem could be drawn with these options: {fault}")


def _suits(case: Case, elements: int, bounds: _Bounds, device: Device) -> bool:
    tensors, sampled = case.op.tensors, sampled_tensors(case)
    first, size = next(iter(tensors.values())), sum(desc.size for desc in tensors.values())
    share = 3 / first.shape[0] if sampled else 1
    checked = sum(desc.size * (share if name in sampled else 1) for name, desc in tensors.items())
    return (
        (device.has_f64 or all(desc.dtype is not f64 for desc in tensors.values()))
        and first.size <= 4 * elements
        and size <= 4 << bounds.elements
        and case.flops <= 1 << bounds.flops
        and checked <= _MOST_CHECKED[0]
        and case.flops * share <= _MOST_CHECKED[1]
    )


def _multiplied_type(case: Case) -> DataType:
    return next(iter(case.op.tensors.values())).dtype


def peak_cases(drawn: Sequence[Case | Skip], options: Namespace, device: Device) -> list[Case | Skip]:
    """A large matmul for each type that the survey multiplies."""
    types = dict.fromkeys(_multiplied_type(case) for case in drawn if isinstance(case, Case) and case.flops)
    side, plain = 1 << _BOUNDS[device.is_gpu].matrix, Namespace(**vars(options) | {"impl": None, "max_size": None})
    line, math = (
        Line(f"{side * (1 + device.is_gpu)}x{side // 2}:{side // 2}x{side}", "matmul"),
        options.settings.get("math"),
    )
    return [make_case(line, {"dtype": dtype.name, "math": math or "strict"}, plain) for dtype in types]


def set_peaks(results: Sequence[Result]) -> None:
    """For each type, the best rate that gpudnn or a peer reached."""
    rates: dict[DataType, float] = {}
    timed = [result for result in results if result.seconds and result.case.flops]
    for result in timed:
        times, dtype = (
            [result.seconds or 0, *(x.seconds for x in result.rivals.values())],
            _multiplied_type(result.case),
        )
        if result.case.kind.name == "matmul":  # a convolution's flops may be those that padding or Winograd spares it
            rates[dtype] = max(rates.get(dtype, 0), result.case.flops / min(times))
    for result in timed:
        result.peak_flops = rates.get(_multiplied_type(result.case))


def _fastest_peer(result: Result) -> tuple[float, str] | None:
    """Our speed over its own, and its name."""
    return min(((ratio, name) for name, ratio in result.ratios.items() if name in result.rivals), default=None)


def worst_first(results: Sequence[Result]) -> list[Result]:
    """Wrong ones, then those that have a peer by the ratio to it, and then the rest by their share of the limit."""

    def rank(result: Result) -> tuple[int, float]:
        if result.status != "ok":
            return 0 if result.status == "wrong" else 3, 0
        return (1, peer[0]) if (peer := _fastest_peer(result)) else (2, result.share_of_limit or 0)

    return sorted(results, key=rank)


def summary(results: Sequence[Result]) -> dict[str, dict[str, Any]]:
    """For each kind, and for all."""
    groups = {name: [result for result in results if result.case.kind.name == name] for name in DRAWS}
    return {name: _standing(group) for name, group in (groups | {"all": list(results)}).items() if group}


def _standing(results: Sequence[Result]) -> dict[str, Any]:
    ratios = [peer[0] for peer in map(_fastest_peer, results) if peer]
    shares = [result.share_of_limit for result in results if result.share_of_limit]
    return {
        "problems": len(results),
        "with_peer": len(ratios),
        "median": median(ratios) if ratios else None,
        "share_slow": sum(ratio < _SLOW for ratio in ratios) / len(ratios) if ratios else None,
        "worst": min(ratios, default=None),
        "median_share_of_limit": median(shares) if shares else None,
    }


def as_json(results: Sequence[Result]) -> dict[str, Any]:
    engines = dict.fromkeys(result.engine for result in results)
    return {engine.name: summary([x for x in results if x.engine is engine]) for engine in engines}


def table(engine: Engine, results: Sequence[Result], options: Namespace) -> str:
    how = ["--engine", engine.name, *["--queued"] * options.queued]
    how += ["--call", options.call] * (options.call != "function")
    how += [word for name in ("threads", "impl") if (x := getattr(options, name)) for word in (f"--{name}", str(x))]
    lines = [f"{engine.name} ({engine.hardware})", f"  {'vs peer':<14}{'of limit':>8}{'time':>11}  {'impl':<14}command"]
    for result in results:
        verdict, time = _verdict(result), duration(result.seconds) if result.seconds else ""
        command = shlex.join(["gpudnn", "bench", *result.case.words, *how])
        lines.append(f"  {verdict:<14}{_shown(result.share_of_limit, '.0%'):>8}{time:>11}  {result.impl:<14}{command}")

    titles = "problems", "with peer", "median", f"below {_SLOW}", "worst", "of limit"
    lines += ["", f"  {'kind':<12}{''.join(f'{title:>11}' for title in titles)}"]
    for name, standing in summary(results).items():
        cells = map(_shown, standing.values(), ("d", "d", ".2f", ".0%", ".2f", ".0%"))
        lines.append(f"  {name:<12}{''.join(f'{cell:>11}' for cell in cells)}")
    peaks = {_multiplied_type(x.case): x.peak_flops for x in results if x.peak_flops}
    rates = ", ".join(f"{rate / 1e9:,.0f} GFLOP/s in {dtype}" for dtype, rate in peaks.items())
    lines.append(f"  The limit is a copy of as many bytes{f', or the best matmul: {rates}' if rates else ''}.")
    if busy := sum(BUSY in result.notes for result in results):
        lines.append(f"  For {busy} of them, {BUSY}.")
    return "".join(f"{line}\n" for line in lines)


def _verdict(result: Result) -> str:
    if not result.seconds:
        return result.status.replace("wrong", "WRONG")
    return "{:.2f}x {}".format(*peer) if (peer := _fastest_peer(result)) else "-"


def _shown(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)
