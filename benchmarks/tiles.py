"""Times each GPU tile on real problems, to check the models that choose one.

    python benchmarks/tiles.py --log tiles.jsonl "resnet50 --mb 64 --dtype bf16" "other --mb 64"

Each argument holds the words of a `gpudnn bench` command. Results are not checked here; `gpudnn bench` does that.
`fit_tiles.py` reads the log.
"""

from __future__ import annotations

import argparse
import json
from collections import Counter
from typing import Any

import gpudnn as dnn
from gpudnn.ops import Op
from gpudnn.planning import tuning
from gpudnn.planning.planner import Planned, plan
from gpudnn.runtime.offline import OfflineEngine
from gpudnn.tools.cli.cases import read_cases
from gpudnn.tools.cli.options import parse

ROTATED_BYTES = 150e6  # well past the L2 cache


def contenders(op: Op, engine: dnn.Engine, splits: int) -> list[Planned]:
    """The model's choice first, and then each tile with its most promising splits."""
    first, seen = plan(op, engine.device), Counter[Any]()
    picks = []
    for pick, tile in enumerate(first.plan.candidates):
        kind = tile._replace(splits=1) if hasattr(tile, "splits") else tile
        seen[kind] += 1
        picks += [pick] * (pick > 0 and seen[kind] <= splits)
    return [first, *(plan(op, engine.device, pick=pick) for pick in picks)]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("commands", nargs="+")
    parser.add_argument("--splits", type=int, default=2, help="to try for each tile; 0 times only the model's choice")
    parser.add_argument("--log", type=argparse.FileType("a"), help="gets a line of JSON for each problem")
    parser.add_argument("--engine", help="in place of the default one")
    options = parser.parse_args(arguments)
    engine = dnn.Engine(options.engine)
    cases = [case for words in options.commands for case in read_cases(parse(["bench", *words.split()]))]
    ops = [case.primitive(OfflineEngine(engine.toolchain)).op for case in cases]
    rivals = [contenders(op, engine, options.splits) for op in ops]
    engine.toolchain.build_all(x.kernel for each in rivals for planned in each for x in planned.plan.launches)
    for case, op, plans in zip(cases, ops, rivals, strict=True):
        descs = plans[0].tensors
        traffic = sum(desc.nbytes for desc in descs.values())
        count = min(int(ROTATED_BYTES // traffic) + 2, 16)
        sets = [{name: tuning.filled(engine, desc) for name, desc in descs.items()} for _ in range(count)]
        times = [tuning.seconds(engine, x.plan, sets * (32 // count), op.numbers) * 1e6 for x in plans]
        tiles = [x.plan.tunings[0] if x.plan.tunings else () for x in plans]
        best = times.index(min(times))
        print(
            f"{case.problem!s:.38s} {times[0]:.1f} us {traffic / times[0] / 1e3:.0f} GB/s {tuple(tiles[0])};",
            f"best {times[best]:.1f} us {case.flops / times[best] / 1e6:.0f} TFLOP/s {tuple(tiles[best])}"
            * (len(times) > 1),
            flush=True,
        )
        if options.log:
            line = {"words": " ".join(case.words), "tiles": [[type(x).__name__, *x] for x in tiles], "us": times}
            print(json.dumps(line), file=options.log, flush=True)


if __name__ == "__main__":
    main()
