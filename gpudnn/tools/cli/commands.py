"""The commands, and what becomes of their errors."""

from __future__ import annotations

import importlib
import importlib.util
import json
import os
import sys
import threading
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from gpudnn.descriptors.errors import DeviceError
from gpudnn.host_fallback import numpy_arrays
from gpudnn.kernels.language import Kernel
from gpudnn.runtime import cache
from gpudnn.runtime.engine import Engine, survey
from gpudnn.tools.cli import report
from gpudnn.tools.cli.cases import Case, read_cases
from gpudnn.tools.cli.options import parse
from gpudnn.tools.cli.runner import Result, Runner

_CHART_FORMATS = (".png", ".svg", ".pdf")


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
    return _measure(parse(words))


def _devices(options: Namespace) -> int:
    for name, found in survey().items():
        print(f"{name:<10}{found.hardware if isinstance(found, Engine) else f'missing: {found}'}")
    return 0


def _cache(options: Namespace) -> int:
    if options.clear:
        cache.shrink(0)
    sizes = [status.st_size for _, status in cache.entries()]
    print(f"{cache.folder()}: {len(sizes)} kernels, {sum(sizes) / 2**20:.1f} of at most {cache.MOST_BYTES >> 20} MiB")
    return 0


def _verdict(options: Namespace) -> int:
    statuses = [result.status for result in _measure(options)]
    if set(statuses) == {"declined"}:
        raise ValueError(f"--impl {options.impl} declined every problem, so nothing was checked")
    if not options.json:
        counts = {status: statuses.count(status) for status in ("ok", "wrong", "declined")}
        print(", ".join(f"{count} {status}" for status, count in counts.items() if count))
    return int("wrong" in statuses)


def _measure(options: Namespace) -> list[Result]:
    if options.plot:
        _check_plot(Path(options.plot))
    cases = read_cases(options)
    host = Engine("host", threads=options.threads)
    with numpy_arrays.LIBRARY.running_on(host):
        results = [
            result for engine in _engines(options, host) for result in _run(Runner(engine, options), cases, options)
        ]
    if options.json:
        print(json.dumps(report.as_json(results), indent=2))
    if options.plot:
        importlib.import_module("gpudnn.tools.cli.chart").save(results, options.plot)
    return results


def _check_plot(path: Path) -> None:
    """Before the work that would be lost."""
    if path.suffix.lower() not in _CHART_FORMATS or not path.parent.is_dir():
        raise ValueError(f"--plot {path}: expected one of {', '.join(_CHART_FORMATS)}, in a folder that exists")
    if not importlib.util.find_spec("matplotlib"):
        raise ValueError("--plot needs matplotlib; install gpudnn with its [bench] extra")


def _engines(options: Namespace, host: Engine) -> list[Engine]:
    engines = list(dict.fromkeys(map(Engine, options.engine))) if options.engine else Engine.available()
    if options.threads and not any(engine.name == "host" for engine in engines):
        raise ValueError("--threads is for the host engine")
    return [host if engine.name == "host" else engine for engine in engines]


def _run(runner: Runner, cases: Sequence[Case], options: Namespace) -> list[Result]:
    engine, table = runner.engine, report.Table(runner, cases, options.command == "bench")

    def show(text: str) -> None:
        if not options.json:
            tqdm.write(text, sys.stdout)
            sys.stdout.flush()

    kernels, results = runner.kernels(cases), []
    show(table.heading())
    _compile(engine, kernels)
    for case in tqdm(cases, f"running on {engine.name}", unit="problem", leave=False, disable=None):
        results.append(runner.run(case))
        show(table.row(results[-1]))
    show(table.footing(results))
    return results


def _compile(engine: Engine, kernels: Sequence[Kernel]) -> None:
    """Several processes share the work, so the bar counts what has reached the cache. It shows only on a terminal."""
    done = threading.Event()

    def follow(bar: tqdm[Any]) -> None:
        while not bar.disable and not done.wait(0.3):
            bar.update(sum(engine.toolchain.cached(kernel) is not None for kernel in kernels) - bar.n)

    with tqdm(desc=f"compiling for {engine.name}", total=len(kernels), unit="kernel", leave=False, disable=None) as bar:
        follower = threading.Thread(target=follow, args=[bar])
        follower.start()
        try:
            engine.toolchain.build_all(kernels)
        finally:
            done.set()
            follower.join()
