"""The commands, and what becomes of their errors."""

from __future__ import annotations

import importlib
import importlib.util
import json
import os
import shlex
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, tee
from pathlib import Path

from tqdm import tqdm

from gpudnn.descriptors.errors import DeviceError
from gpudnn.host_fallback import numpy_arrays
from gpudnn.runtime import cache
from gpudnn.runtime import engine as engines
from gpudnn.runtime.engine import Engine
from gpudnn.runtime.progress import compile_all
from gpudnn.tools.cli import acceptance, report, survey
from gpudnn.tools.cli.bench import Bench, Result
from gpudnn.tools.cli.cases import Case, Skip, read_cases
from gpudnn.tools.cli.files import names_a_file
from gpudnn.tools.cli.options import parse

_CHART_FORMATS = (".png", ".svg", ".pdf")
_COMPILED_TOGETHER = 256  # cases. No more of a large file are read before the first is run


def main(words: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    try:
        options = parse(sys.argv[1:] if words is None else words)
        status = {"devices": _devices, "cache": _cache}.get(options.command, _verdict)(options)
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # the reader has seen enough, and Python must not try to flush again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, DeviceError, MemoryError, OSError) as error:
        print("gpudnn:", " ".join(str(error).split()) or "out of memory", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def measure(words: Sequence[str]) -> list[Result]:
    """Run `compare` or `bench` as `main` does, but return the results and raise the errors."""
    return _measure(parse(words))[0]


def _devices(options: Namespace) -> int:
    for name, found in engines.survey().items():
        print(f"{name:<10}{found.hardware if isinstance(found, Engine) else f'missing: {found}'}")
    return 0


def _cache(options: Namespace) -> int:
    if options.clear:
        cache.shrink(0)
    sizes = [status.st_size for _, status in cache.entries()]
    print(f"{cache.folder()}: {len(sizes)} kernels, {sum(sizes) / 2**20:.1f} of at most {cache.MOST_BYTES >> 20} MiB")
    return 0


def _verdict(options: Namespace) -> int:
    if any(word.endswith(".onnx") for word in options.problems):
        return _models(options)
    if options.list:
        for case in _cases(options, Engine(options.engine[0]) if options.engine else Engine("host")):
            print(f"# {case}" if isinstance(case, Skip) else shlex.join(case.words))
        return 0
    results, skips = _measure(options)
    statuses = [result.status for result in results]
    if set(statuses) == {"declined"}:
        raise ValueError(f"--impl {options.impl} declined every problem, so nothing was checked")
    if not results and not any(map(names_a_file, options.problems)):
        raise ValueError(f"nothing was checked: {skips[0]}")
    if not options.json:
        counts = {status: statuses.count(status) for status in ("ok", "wrong", "declined")} | {"skipped": len(skips)}
        print(", ".join(f"{count} {status}" for status, count in counts.items() if count))
    return int("wrong" in statuses)


def _models(options: Namespace) -> int:
    if not importlib.util.find_spec("onnx"):
        raise ValueError("a model needs the onnx package; install gpudnn with its [onnx] extra")
    engines = _engines(options, Engine("host", threads=options.threads))
    return int(importlib.import_module("gpudnn.onnx.command").run(engines, options))


def _cases(options: Namespace, engine: Engine) -> Iterator[Case | Skip]:
    return read_cases(options) if options.survey is None else survey.cases(options, engine.device)


def _measure(options: Namespace) -> tuple[list[Result], list[Skip]]:
    if options.plot:
        _check_plot(Path(options.plot))
    host = Engine("host", threads=options.threads)
    chosen = _engines(options, host)
    # A survey's problems suit each engine's hardware. Others are read only once, since they may come from a pipe.
    streams = (
        tee(_cases(options, host), len(chosen)) if options.survey is None else [_cases(options, x) for x in chosen]
    )
    results: list[Result] = []
    skips: dict[Skip, None] = {}
    with numpy_arrays.LIBRARY.running_on(host):
        for engine, cases in zip(chosen, streams, strict=True):
            cases = acceptance.cases(engine) if acceptance.applies(options, engine) else cases
            outcomes = (_run if options.survey is None else _survey)(Bench(engine, options), cases, options)
            results += [outcome for outcome in outcomes if isinstance(outcome, Result)]
            skips |= {outcome: None for outcome in outcomes if isinstance(outcome, Skip)}
    if options.json:
        surveyed = {} if options.survey is None else {"survey": survey.as_json(results)}
        print(json.dumps(report.as_json(results, list(skips)) | surveyed, indent=2))
    if options.plot and results:
        importlib.import_module("gpudnn.tools.cli.chart").save(results, options.plot)
    return results, list(skips)


def _check_plot(path: Path) -> None:
    """Before the work that would be lost."""
    if path.suffix.lower() not in _CHART_FORMATS or not path.parent.is_dir():
        raise ValueError(f"--plot {path}: expected one of {', '.join(_CHART_FORMATS)}, in a folder that exists")
    if not importlib.util.find_spec("matplotlib"):
        raise ValueError("--plot needs matplotlib; install gpudnn with its [bench] extra")


def _engines(options: Namespace, host: Engine) -> list[Engine]:
    chosen = dict.fromkeys(engine for name in options.engine or [""] for engine in _named(name))
    if options.threads and not any(engine.name == "host" for engine in chosen):
        raise ValueError("--threads is for the host engine")
    return [host if engine.name == "host" else engine for engine in chosen]


def _named(name: str) -> list[Engine]:
    """benchdnn's "cpu" and "gpu" stand for all such engines, and "" for all."""
    if name not in ("", "cpu", "gpu"):
        return [Engine(name)]
    found = [engine for engine in Engine.available() if not name or engine.device.is_gpu == (name == "gpu")]
    if not found:
        raise DeviceError(f"there is no {name}; see gpudnn devices")
    return found


def _run(bench: Bench, cases: Iterator[Case | Skip], options: Namespace) -> list[Result | Skip]:
    def show(text: str) -> None:
        if not options.json:
            tqdm.write(text, sys.stdout)
            sys.stdout.flush()

    outcomes: list[Result | Skip] = []
    table = None
    while some := list(islice(cases, _COMPILED_TOGETHER)):
        running = _outcomes(bench, some)
        if table is None:
            table = report.ResultTable(
                bench, [case for case in some if isinstance(case, Case)], options.command == "bench"
            )
            show(table.heading())
        for outcome in running:
            outcomes.append(outcome)
            show(f"  {outcome}" if isinstance(outcome, Skip) else table.row(outcome))
    if table:
        show(table.footing([outcome for outcome in outcomes if isinstance(outcome, Result)]))
    return outcomes


def _survey(bench: Bench, cases: Iterator[Case | Skip], options: Namespace) -> list[Result | Skip]:
    drawn = list(cases)
    outcomes = list(_outcomes(bench, drawn + survey.peak_cases(drawn, options, bench.engine.device)))
    survey.set_peaks([outcome for outcome in outcomes if isinstance(outcome, Result)])
    results = survey.worst_first([outcome for outcome in outcomes[: len(drawn)] if isinstance(outcome, Result)])
    if not options.json:
        print(survey.table(bench.engine, results, options), flush=True)
    return [*results, *(outcome for outcome in outcomes[: len(drawn)] if isinstance(outcome, Skip))]


def _outcomes(bench: Bench, cases: Sequence[Case | Skip]) -> Iterable[Result | Skip]:
    """All are planned at once. They are compiled together, and run, as the outcomes are asked for."""
    planned = [case if isinstance(case, Skip) else bench.kernels(case) for case in cases]

    def running() -> Iterator[Result | Skip]:
        kernels = (kernel for each in planned if not isinstance(each, Skip) for kernel in each)
        compile_all(bench.engine, kernels)
        bar = tqdm(planned, f"running on {bench.engine.name}", unit="problem", leave=False, disable=None)
        valid = (x for x, plan in zip(cases, planned, strict=True) if isinstance(x, Case) and isinstance(plan, list))
        results = bench.results(valid)
        for plan in bar:
            yield plan if isinstance(plan, Skip) else next(results)

    return running()
