"""Results as tables and as JSON."""

from __future__ import annotations

import math
import platform
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from importlib import metadata
from statistics import geometric_mean
from typing import Any, NamedTuple

from gpudnn.runtime.engine import Engine
from gpudnn.tools.cli.bench import Bench, Result
from gpudnn.tools.cli.cases import Case, Skip

_WIDEST_LABEL = 60
_DISTRIBUTIONS = "gpudnn numpy numba llvmlite numba-dpex dpcpp-llvm-spirv dpctl dpnp intel-sycl-rt numba-cuda torch"


class Summary(NamedTuple):
    geometric_mean: float
    worst: float
    problems: int


def summaries(results: Sequence[Result]) -> dict[str, Summary]:
    """Of the ratios to the copy and to each peer, over the problems that have one."""
    ratios: dict[str, list[float]] = {}
    for result in results:
        for name, ratio in result.ratios.items():
            ratios.setdefault(name, []).append(ratio)
    return {name: Summary(geometric_mean(each), min(each), len(each)) for name, each in ratios.items()}


class ResultTable:
    """One engine's results. Its widths are settled first, so that each row can be shown as soon as it is known."""

    def __init__(self, bench: Bench, cases: Sequence[Case], is_bench: bool) -> None:
        self._engine = bench.engine
        self._ratios = ["copy", *bench.peers, *["log"] * any(case.logged for case in cases)] if is_bench else []
        self._width = min(max([len("geometric mean"), *(len(case.label) for case in cases)]), _WIDEST_LABEL)
        are_alike = len({case.label for case in cases}) < len(cases)
        self._shows_options = are_alike or any(case.words[0].startswith("--") for case in cases)

    def heading(self) -> str:
        ratios = [f"{'of' if name == 'copy' else 'vs'} {name}" for name in self._ratios]
        columns = self._line("problem", "impl", "error", "time", "rate", ratios, "")
        return f"{self._engine.name} ({self._engine.hardware})\n{columns}"

    def row(self, result: Result) -> str:
        time = duration(result.seconds) if result.seconds else ""
        ratios = [_ratio(name, result.ratios.get(name)) for name in self._ratios]
        error = f"{result.error:.1e}" if result.impl else ""
        status = f"WRONG, above {result.tolerance:.1e}" if result.status == "wrong" else result.status
        status += f"  {shlex.join(_options(result.case))}" * self._shows_options
        return self._line(result.case.label, result.impl, error, time, _rate(result), ratios, status)

    def footing(self, results: Sequence[Result]) -> str:
        lines, found = [], summaries(results)
        for position, title in enumerate(["geometric mean", "worst"] if found and len(results) > 1 else []):
            ratios = [_ratio(name, found[name][position] if name in found else None) for name in self._ratios]
            lines.append(self._line(title, "", "", "", "", ratios, ""))
        if rates := [round(result.copy_bandwidth / 1e9) for result in results if result.copy_bandwidth]:
            span = f"{min(rates)}" if min(rates) == max(rates) else f"{min(rates)} to {max(rates)}"
            lines.append(f"  A copy moves {span} GB/s. A ratio above 1x means that gpudnn is faster.")
        lines += [f"  {result.case.label}: {note}" for result in results for note in result.notes]
        return "".join(f"{line}\n" for line in lines)

    def _line(self, label: str, impl: str, error: str, time: str, rate: str, ratios: Sequence[str], end: str) -> str:
        rest = f"{rate:>16}{''.join(f'{ratio:>12}' for ratio in ratios)}" if ratios else ""
        return f"  {label:<{self._width}}  {impl:<14}{error:>8}{time:>11}{rest}  {end}".rstrip()


def _options(case: Case) -> list[str]:
    return [word for word in case.words if word != str(case.problem)]


def duration(seconds: float) -> str:
    scale, unit = (1, "s ") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:.{1 if unit == 'us' else 2}f} {unit}"


def _rate(result: Result) -> str:
    if not result.seconds:
        return ""
    work, unit = (result.case.flops, "GFLOP/s") if result.case.flops else (result.traffic, "GB/s")
    rate = work / result.seconds / 1e9
    return f"{rate:,.{int(rate < 100)}f} {unit:<7}"


def _ratio(name: str, ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.0%}" if name == "copy" else f"{ratio:.2f}x"


def as_json(results: Sequence[Result], skips: Sequence[Skip]) -> dict[str, Any]:
    engines = {result.engine.name: summaries([x for x in results if x.engine is result.engine]) for result in results}
    return {
        "results": [_record(result) for result in results],
        "skipped": [{"words": skip.words, "reason": skip.reason} for skip in skips],
        "summary": {engine: {name: x._asdict() for name, x in found.items()} for engine, found in engines.items()},
        "engines": {x.name: _engine_record(x) for x in dict.fromkeys(result.engine for result in results)},
        "versions": _versions(),
    }


def _engine_record(engine: Engine) -> dict[str, Any]:
    device = asdict(engine.device) | {"features": sorted(engine.device.features)}
    return {"hardware": engine.hardware, "driver": engine.driver, **device}


def _versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "platform": platform.platform()}
    for name in _DISTRIBUTIONS.split():
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def _record(result: Result) -> dict[str, Any]:
    case = result.case
    return {
        "problem": str(case.problem),
        "name": case.problem.name,
        "kind": case.kind.name,
        "words": case.words,
        "function": case.op.name,
        "inputs": {name: repr(desc) for name, desc in case.inputs.items()},
        "post": [op.name for op in case.op.arguments.get("post", ())],
        "engine": result.engine.name,
        "hardware": result.engine.hardware,
        "impl": result.impl,
        "status": result.status,
        "error": result.error if math.isfinite(result.error) else None,  # JSON has no infinity
        "tolerance": result.tolerance,
        "seconds": result.seconds,
        "flops": case.flops,
        "bytes": result.traffic,
        "scratch_bytes": result.scratch,
        "copy_bytes_per_second": result.copy_bandwidth,
        "share_of_limit": result.share_of_limit,
        "peers": {name: rival._asdict() for name, rival in result.rivals.items()},
        "ratios": result.ratios,
        "notes": result.notes,
    }
