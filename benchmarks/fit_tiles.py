"""Fits the costs in a tensor-core pipeline's model to the times that `tiles.py` has logged. It needs SciPy, but no GPU.

    python benchmarks/fit_tiles.py TmaTile tiles.jsonl

It prints the `Costs` to put into that pipeline's `tuning.py`, and how much slower than the best tile the model's is.
"""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
from gpudnn.kernels.gemm.gpu.sizes import Sizes, ranked
from gpudnn.kernels.gemm.tensor_core.tuning import TensorTile
from gpudnn.kernels.gemm.tensor_core_f64.tuning import DoubleTile
from gpudnn.kernels.gemm.tma.tuning import TmaTile
from scipy.optimize import least_squares

from gpudnn.backends.cuda.engine import gpu_device, toolchain
from gpudnn.runtime.offline import OfflineEngine
from gpudnn.tools.cli.cases import read_cases
from gpudnn.tools.cli.options import parse

# For each kind of tile, the field of the planner's model that has its own, if that joins several.
KINDS = {"TmaTile": (TmaTile, "tma"), "TensorTile": (TensorTile, "copying"), "DoubleTile": (DoubleTile, "")}
HOPPER = OfflineEngine(toolchain(gpu_device(90, 132, 227 << 10)))
CYCLES_PER_MICROSECOND = 1750
SHARED_ERROR = 0.6  # of what all the tiles of a problem are off by, which is forgiven: it changes no choice
FARTHEST = 2.5  # that the logarithm of a cost may move in one fit
PRIOR = 0.03  # how firmly a cost that the data say little about is held where it was


class Sample(NamedTuple):
    words: str
    model: Any
    sizes: Sizes
    tiles: list[Any]
    times: Any

    def predicted(self, costs: Any) -> Any:
        model = self.model._replace(costs=costs)
        return np.array([model.cycles(x, self.sizes, HOPPER.device) for x in self.tiles]) / CYCLES_PER_MICROSECOND

    def errors(self, costs: Any) -> Any:
        """The tiles that come near the best count the most."""
        errors, weights = np.log(self.predicted(costs) / self.times), (self.times.min() / self.times) ** 2
        return weights * (errors - SHARED_ERROR * np.average(errors, weights=weights))

    def regret(self, costs: Any) -> float:
        return float(self.times[self.predicted(costs).argmin()] / self.times.min())


def samples(name: str, logs: list[Path]) -> Iterator[Sample]:
    kind, field = KINDS[name]
    for line in (json.loads(line) for log in logs for line in log.read_text().splitlines()):
        timed = {kind(*tile[1:]): us for tile, us in zip(line["tiles"], line["us"], strict=True) if tile[0] == name}
        if len(timed) > 1:
            (case,) = read_cases(parse(["bench", *line["words"].split()]))
            with mock.patch("gpudnn.planning.gemm.gpu.ranked", wraps=ranked) as ranking:
                case.primitive(HOPPER)
            model, sizes, *_ = ranking.call_args.args
            yield Sample(line["words"], getattr(model, field, model), sizes, [*timed], np.array([*timed.values()]))


def fitted(data: list[Sample], evaluations: int) -> Any:
    costs = data[0].model.costs
    start = np.log(costs)

    def errors(logs: Any) -> Any:
        return np.concatenate([*(x.errors(costs._make(np.exp(logs))) for x in data), PRIOR * (logs - start)])

    bounds = start - FARTHEST, start + FARTHEST
    best = least_squares(
        errors, start, bounds=bounds, loss="soft_l1", f_scale=0.1, max_nfev=evaluations, diff_step=1e-3
    ).x
    return costs._make(float(f"{cost:.3g}") for cost in np.exp(best))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=KINDS)
    parser.add_argument("logs", nargs="+", type=Path)
    parser.add_argument("--evaluations", type=int, default=20)
    options = parser.parse_args(arguments)
    if not (data := list(samples(options.kind, options.logs))):
        parser.error(f"no problem in these logs has times for several of {options.kind}")
    costs = fitted(data, options.evaluations)
    for title, each in (("before", data[0].model.costs), ("after", costs)):
        regrets = [x.regret(each) for x in data]
        print(f"{title}: {geometric_mean(regrets):.3f} over {len(data)} problems, and {max(regrets):.2f} at worst")
    for sample in sorted(data, key=lambda x: -x.regret(costs))[:10]:
        print(f"  {sample.regret(costs):.2f} {sample.words}")
    print(costs)


if __name__ == "__main__":
    main()
