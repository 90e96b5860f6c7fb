"""Measures gpudnn against its speed targets. With no names it runs every row, which takes many minutes.

    python benchmarks/targets.py cpu --list
    python benchmarks/targets.py cpu pool-nhwc 'resnet50-*' --engine host
    python benchmarks/targets.py gpu 'bf16-*' call-time

Most rows are a `gpudnn bench` command. The others measure what that cannot.
"""

from __future__ import annotations

import argparse
import itertools
import multiprocessing
import shlex
import statistics
import sys
import time
import tracemalloc
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from fnmatch import fnmatch
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

import gpudnn as dnn
from gpudnn.tools import cli
from gpudnn.tools.cli import peers
from gpudnn.tools.cli.bench import BUSY, Result
from gpudnn.tools.cli.cases import read_cases
from gpudnn.tools.cli.lines import read_problems
from gpudnn.tools.cli.options import parse
from gpudnn.tools.cli.report import summaries
from gpudnn.tools.entries import function_call


class Figure(NamedTuple):
    what: str
    value: float | None  # none, where a peer is missing
    least: float | None = None
    most: float | None = None

    def __str__(self) -> str:
        target = f">= {self.least:g}" if self.least else f"<= {self.most:g}" if self.most else ""
        if self.value is None:
            return f"{self.what:<44}{target:>9}{'-':>10}  not measured"
        is_met = (self.least or 0) <= self.value <= (self.most or self.value)
        return f"{self.what:<44}{target:>9}{self.value:>10.2f}  {('met' if is_met else 'MISSED') if target else ''}"


Row = Callable[[str], Iterator[Figure]]  # from an engine's name


@cache
def bench(words: str, engine: str) -> Sequence[Result]:
    command = ["bench", *words.split(), "--engine", engine]
    print("$ gpudnn", shlex.join(command))
    results = cli.measure(command)
    if any(result.status != "ok" for result in results):
        raise ValueError("a result is wrong")
    if sum(BUSY in result.notes for result in results) > len(results) / 4:
        raise ValueError(BUSY)
    return results


def versus(words: str, floor: float | None = None, **means: float) -> Row:
    """The geometric mean of the ratios to each peer or to the copy. With a `floor`, also the worst ratio."""

    def row(engine: str) -> Iterator[Figure]:
        rivals = [name for name in means if name != "dpnp" or engine.startswith("sycl")]
        found = summaries(
            bench(f"{words} --peers {','.join(name for name in rivals if name != 'copy') or 'none'}", engine)
        )
        for name in rivals:
            yield Figure(
                f"times {name}, geometric mean", found[name].geometric_mean if name in found else None, means[name]
            )
            if floor and name in found:
                yield Figure(f"times {name}, worst", found[name].worst, floor)

    return row


def slowdown(words: str, layout: str) -> Row:
    def row(engine: str) -> Iterator[Figure]:
        usual, blocked = (bench(f"{words} --layout {tag} --peers none", engine) for tag in ("nhwc", layout))
        ratios = [a.seconds / b.seconds for a, b in zip(blocked, usual, strict=True)]
        yield Figure("time over NHWC's, geometric mean", statistics.geometric_mean(ratios), most=1.15)

    return row


def strict_rate(engine: str) -> Iterator[Figure]:
    rates = [x.case.flops / x.seconds / 1e12 for x in bench("resnet50-3x3 --mb 64 --call out", engine)]
    yield Figure("TFLOP/s, geometric mean", statistics.geometric_mean(rates), 30)
    yield Figure("TFLOP/s, worst", min(rates))


def scratch_memory(engine: str) -> Iterator[Figure]:
    for layout in ("nhwc", "nchw"):
        results = bench(f"resnet50-3x3 stem --layout {layout} --peers none --seconds 0", engine)
        yield Figure(f"{layout}: scratch over operands, worst", max(x.scratch / x.traffic for x in results), most=1)


def call_time(name: str) -> Iterator[Figure]:
    """The time that the calling thread spends on a tiny array, with no wait for the device."""
    engine = dnn.Engine(name)
    x, y = (engine.array(np.random.default_rng().random(16, np.float32)) for _ in range(2))
    add, numbers = dnn.Binary(engine, "add", dnn.describe(x), dnn.describe(x)), itertools.count(0.5)
    calls = {
        "function": partial(dnn.binary, "add", x, x),
        "primitive": partial(add, a=x, b=x, dst=y),
        "a repeated number": lambda: (next(numbers), dnn.binary("add", x, 0.5)),
        "a new number": lambda: dnn.binary("add", x, next(numbers)),
    }
    ratios = [("a new number", "a repeated number", 1.2)]
    if name.startswith("sycl"):
        import dpnp

        calls["dpnp.add"] = partial(dpnp.add, x, x)
        ratios.append(("function", "dpnp.add", 0.5))
    elif "torch" in peers.installed(["torch"], engine):
        import torch

        tensor = torch.rand(16, device="cuda" if name == "cuda" else "cpu")
        calls["function on tensors"] = partial(dnn.binary, "add", tensor, tensor)
        calls["torch.add"] = partial(torch.add, tensor, tensor)
        ratios.append(("function on tensors", "torch.add", 1.5 if name == "cuda" else None))

    def microseconds(call: Callable[[], Any]) -> float:
        start = time.perf_counter()
        for _ in range(200):
            call()
        elapsed = time.perf_counter() - start
        engine.wait()
        return elapsed / 200 * 1e6

    rounds = [{what: microseconds(call) for what, call in calls.items()} for _ in range(15)]
    times = {what: statistics.median(each[what] for each in rounds) for what in calls}
    limits = {"host": {"function": 25}, "cuda": {"function": 30, "primitive": 10}}
    for what, value in times.items():
        yield Figure(
            f"{what}, us", value, most=limits.get(name, {"function": round(times.get("dpnp.add", 0))}).get(what)
        )
    for what, other, most in ratios:
        yield Figure(f"{what} over {other}", times[what] / times[other], most=most)


def thread_scaling(engine: str) -> Iterator[Figure]:
    if engine != "host":
        return
    counts = [count for count in (1, 2, 4, 8, 16) if count <= dnn.Engine(engine).device.units]
    for batch in (1, 8):
        runs = [bench(f"resnet50-3x3 --mb {batch} --threads {count} --peers torch", engine) for count in counts]
        times = [statistics.geometric_mean(result.seconds for result in results) for results in runs]
        for count, seconds in zip(counts[1:], times[1:], strict=True):
            yield Figure(f"batch {batch}: speed on {count} threads over 1", times[0] / seconds)


def tenfold(engine: str) -> Iterator[Figure]:
    """The usual batch of 8 against one of 80. Python can trace only the host's memory."""
    for kind, problem in (("conv", "ic64oc64_ih56kh3ph1"), ("pool", POOL), ("add", ADD)):
        (usual,), (large,) = (bench(f"{problem} --mb {batch} --peers none", engine) for batch in (8, 80))
        yield Figure(f"{kind}: ms at batch 80", large.seconds * 1e3)
        yield Figure(f"{kind}: that time over batch 8's", large.seconds / usual.seconds)
        yield Figure(f"{kind}: MB of arrays at batch 80", large.traffic / 1e6)
        yield Figure(f"{kind}: MB of scratch memory", large.scratch / 1e6)
        if engine == "host":
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                yield Figure(
                    f"{kind}: peak MB of one call, arrays included",
                    fresh.submit(peak_bytes, large.case.words).result() / 1e6,
                )


def peak_bytes(words: Sequence[str]) -> int:
    """It needs a process of its own, whose pool has no memory to lend yet."""
    (case,) = read_cases(parse(["bench", *words]))
    case.primitive(dnn.Engine("host")).compile()  # the compiler's memory does not count
    tracemalloc.start()
    arrays = {name: dnn.Engine("host").empty(desc) for name, desc in case.inputs.items()}
    function_call(case.op, arrays)()
    return tracemalloc.get_traced_memory()[1]


IMAGE = "8x64x112x112"
ADD = f"{IMAGE}:{IMAGE}"
CHAIN = f"{IMAGE}:1x64 --alg mul --post add:f32:per_oc+relu"
POOL = "ic64_ih112kh3sh2ph1 --mb 8"
POINTWISE = "mb8ic64oc256_ih56kh1"
FUSED = "--mb 64 --dtype bf16 --post add:bf16:per_tensor+relu --call primitive"
# cuDNN has no FFT or Winograd algorithm worth taking for a 1x1 or a strided layer.
DIRECT = " ".join(str(x) for x in read_problems(["resnet50"]) if x.kernel == (1, 1) or x.stride != (1, 1))
LINEAR = " ".join(
    f"{m}x{k}:{k}x{n}" for m, k, n in ((4096, 4096, 4096), (6304, 768, 3072), (6304, 3072, 768), (16384, 1024, 4096))
)
LAYOUTS, TYPES = ("nhwc", "nchw"), ("f32", "bf16")
PRODUCTS = "4096x4096:4096x4096 2048x2048:2048x2048 512x512:512x512 55056x512:512x512 64x4096:4096x4096"
UPSAMPLING = " ".join(
    f"mb16ic128oc64_{x}" for x in ("ih64kh2sh2", "ih64kh3sh2ph1", "ih64kh4sh2ph1", "iw4096kw16sw8pw4")
)
PASSES = {"data": "BWD_D", "weights": "BWD_WB"}
REORDERS = {
    **{f"{a}-{b}": f"--layout {a}:{b}" for other in ("nhwc", "nChw16c") for a, b in (("nchw", other), (other, "nchw"))},
    "f32-bf16": "--dtype f32:bf16",
}


def blocked(batch: int) -> dict[str, Row]:
    return {
        f"blocked-{kind}": slowdown(f"{words} --mb {batch}", "nChw16c")
        for kind, words in (("add", ADD), ("pool", POOL))
    }


def memory_bound(batch: int, types: Sequence[str]) -> dict[str, Row]:
    """The reductions, the norms and the data movers on large tensors, in both layouts where they take images."""

    def row(*commands: str) -> Row:
        def figures(engine: str) -> Iterator[Figure]:
            runs = [bench(f"{words} --dtype {','.join(types)} --peers torch", engine) for words in commands]
            found = summaries([result for results in runs for result in results]).get("torch")
            yield Figure("times torch, geometric mean", found and found.geometric_mean, 1.2)
            yield Figure("times torch, worst", found and found.worst, 0.9)

        return figures

    image, both = f"{batch}x64x112x112", "--layout abx,axb"
    rows = f"{batch * 1024}x768 {batch * 192}x4096 {batch * 24}x32000 {batch * 16384}x50"
    planes = f"mb{batch}ic64ih112 mb{batch * 4}ic320ih32"
    reduced = " ".join(f"{image}:{dst}" for dst in (f"{batch}x1x112x112", f"{batch}x64x1x1", "1x64x1x1", "1x1x1x1"))
    return {
        **{
            name: row(f"softmax {rows} --alg {name}", f"softmax {image} --alg {name} {both}")
            for name in ("softmax", "logsoftmax")
        },
        **{f"reduce-{op}": row(f"reduction {reduced} --alg {op} {both}") for op in ("sum", "max", "var")},
        "layer-norm": row(f"lnorm {rows}", f"lnorm {image} --axis 1 {both}"),
        "rms-norm": row(f"lnorm {rows} --flags CM"),
        "group-norm": row(f"gnorm {planes.replace('mb', 'g32mb')} {both}"),
        "batch-norm": row(f"bnorm {planes} --flags GCH,CH {both}"),
        "where": row(f"{image}:{image} {image}:1x64 --alg select"),
        "concat": row(f"concat {image}:{image} {image}:{batch}x3x112x112 {both}", f"concat {image}:{image} --axis 0,3"),
        "pad": row(f"pad {image}:0x0x1x1:0x0x1x1 {batch}x3x512x512:0x0x3x3:0x0x3x3 --alg constant,reflect {both}"),
        "take": row(f"take 30000x768:{batch * 1024} 100000x16:{batch * 40000}", f"take {image}:64 --axis 1 {both}"),
        "resize": row(
            f"resampling mb{batch}ic64ih56oh112 mb{batch}ic3ih720oh400iw1280ow700 --alg nearest,linear,cubic {both}",
            f"resampling mb{batch}ic3ih720oh224iw1280ow224 --alg linear,cubic --flags S {both}",
        ),
    }


def amx() -> dict[str, Row]:
    """For a Xeon. Both sides pack their weights beforehand, and a fused product has a bias, a residual and a ReLU."""
    sizes = (
        (128, 768, 3072),
        (512, 768, 768),
        (2048, 768, 3072),
        (2048, 3072, 768),
        (32, 4096, 4096),
        (2048, 4096, 4096),
    )
    problems = {"conv": "resnet50 --dir FWD_I", "matmul": "matmul " + " ".join(f"{m}x{k}:{k}x{n}" for m, k, n in sizes)}
    types = {  # with those of the bias and the residual
        "bf16": ("--dtype bf16", "bf16", "bf16"),
        "int8": ("--dtype u8:s8:u8 --attr-scales=wei:common:0.002", "f32", "u8"),
    }
    rows = {}
    for kind, (name, (factors, bias, residual)) in itertools.product(problems, types.items()):
        bare = f"{problems[kind]} {factors} --call primitive"
        fused = f"{bare.replace('FWD_I', 'FWD_B')} --bia-dt {bias} --post add:{residual}:per_tensor+relu"
        rows[f"amx-{name}-{kind}"] = versus(bare, floor=0.7, torch=1)
        rows[f"amx-{name}-{kind}-fused"] = versus(fused, torch=1.2)
    return rows


def attention(tokens: int, longest: int, words: str, target: float) -> dict[str, Row]:
    """The batch makes up this many tokens. The models are ViT, MiniLM and Whisper.

    The others have 512 channels, with their heads counted into the batch, which the reference only samples.
    """
    lengths = [length for length in (128, 512, 2048, 8192) if length <= longest]
    models = (197, 12, 64), (128, 12, 32), (1500, 6, 64)
    shapes = {
        "attention": [f"{tokens * 512 // (n * depth)}x1x{n}x{depth}" for n in lengths for depth in (32, 64, 128)],
        "attention-models": [f"{max(tokens // n, 1)}x{heads}x{n}x{depth}" for n, heads, depth in models],
    }
    problems = {name: " ".join(f"{x}:{x}:{x}" for x in each) for name, each in shapes.items()}
    problems["attention-causal"] = f"{problems['attention']} --flags C"
    caches = (f"1x{shared}x{keys}x128" for shared in (8, 32) for keys in (longest // 2, 2 * longest))
    problems["attention-one-query"] = " ".join(f"1x32x1x128:{cache}:{cache}" for cache in caches)
    return {name: versus(f"attention {text} {words}", floor=0.9, torch=target) for name, text in problems.items()}


CPU: dict[str, Row] = {
    "resnet50-out": versus("resnet50 --call out", torch=0.7),
    **{f"resnet50-nhwc-{n}": versus(f"resnet50 --mb {n}", floor=0.75, torch=1) for n in (1, 8)},
    **{f"resnet50-nchw-{n}": versus(f"resnet50 --mb {n} --layout nchw", torch=1.3) for n in (1, 8)},
    "other-nhwc": versus("other", floor=0.75, torch=1),
    "other-nchw": versus("other --layout nchw", torch=1.3),
    **{suite: versus(suite, torch=1) for suite in ("depthwise", "large-depthwise")},
    "add": versus(f"{ADD} --call out", torch=0.85),
    "broadcast-chain": versus(CHAIN, copy=0.85, dpnp=20),
    **{f"{op}-alone": versus(f"eltwise {IMAGE} --alg {op}", torch=1) for op in ("gelu_erf", "swish")},
    **{f"{op}-fused": versus(f"{POINTWISE} --post {op}", torch=1) for op in ("gelu_erf", "swish")},
    "pool-nhwc": versus(POOL, torch=1.2),
    "pool-global": versus("ic2048_ih7kh7 --mb 8 --alg avg_p", torch=1.2),
    "pool-nchw": versus(f"{POOL} --layout nchw", torch=8),
    **{f"reorder-{name}": versus(f"reorder {IMAGE} {words} --call out", copy=0.7) for name, words in REORDERS.items()},
    **blocked(8),
    **{f"backward-{name}": versus(f"resnet50 --dir {word}", torch=0.9) for name, word in PASSES.items()},
    **memory_bound(8, ["f32"]),
    **amx(),
    **attention(1024, 2048, "--dtype f32", 1.2),
    "scratch-memory": scratch_memory,
    "call-time": call_time,
    "thread-scaling": thread_scaling,
    "tenfold": tenfold,
}

GPU: dict[str, Row] = {
    "bf16-resnet50": versus(f"resnet50 {FUSED}", floor=1, torch=1.25),
    "bf16-other": versus(f"other {FUSED}", floor=1, torch=1.25),
    "bf16-matmul": versus(f"matmul {LINEAR} --dtype bf16", torch=1),
    "bf16-matmul-gelu": versus(f"matmul {LINEAR} --dtype bf16 --bia-dt=bf16 --post gelu_tanh", torch=1.25),
    "bf16-matmul-residual": versus(f"matmul {LINEAR} --dtype bf16 --post add:bf16:per_tensor", torch=1.25),
    "bf16-stem": versus(f"ic3oc64_ih224kh7sh2ph3 {FUSED}", torch=2),
    **{f"bf16-{suite}": versus(f"{suite} {FUSED}", torch=2) for suite in ("depthwise", "large-depthwise")},
    "f64-matmul": versus(f"matmul {PRODUCTS} --dtype f64", torch=0.9),
    "f64-conv": versus("resnet50-3x3 --mb 64 --dtype f64 --dir FWD_B,BWD_D,BWD_WB", torch=2),
    "f32-matmul": versus(f"matmul {PRODUCTS}", torch=1),
    "matrix-vector": versus(
        "matmul 1x4096:4096x4096 1x11008:11008x4096 --dtype f32,bf16 --layout ab:ab,ab:ba", torch=1
    ),
    "odd-attention": versus("matmul 64x12x197x64:64x12x64x197 64x12x197x197:64x12x197x64 --dtype f32,bf16", torch=1),
    "transposed": versus(f"deconv {UPSAMPLING} --dtype f32,bf16 --layout abx,axb", torch=1),
    "f32-3x3": strict_rate,
    "f32-direct": versus(f"{DIRECT} --mb 64 --call primitive", torch=1),
    **{
        f"{kind}-{dtype}-{layout}": versus(f"{words} --mb 64 --dtype {dtype} --layout {layout}", copy=0.9)
        for kind, words in (("add", ADD), ("broadcast-chain", CHAIN), ("pool", POOL))
        for dtype in TYPES
        for layout in LAYOUTS
    },
    **{f"reorder-{name}": versus(f"reorder {IMAGE} {words} --mb 64", copy=0.9) for name, words in REORDERS.items()},
    "reorder-bf16": versus(f"reorder {IMAGE} --mb 64 --dtype bf16 --layout nchw:nhwc", copy=0.9),
    **blocked(64),
    **{
        f"backward-{suite}-{name}": versus(f"{suite} --mb 64 --dtype bf16 --dir {word}", torch=least)
        for suite, least in (("resnet50", 1.1), ("other", 1.1), ("depthwise", 1.2))
        for name, word in PASSES.items()
    },
    **{f"backward-pool-{alg}": versus(f"{POOL} --mb 64 --dir BWD_D --alg {alg}", copy=0.7) for alg in ("max", "avg_p")},
    **memory_bound(32, TYPES),
    **attention(16384, 8192, "--dtype bf16 --call primitive", 0.9),
    "call-time": call_time,
}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("hardware", choices=["cpu", "gpu"])
    parser.add_argument("names", nargs="*", metavar="NAME", help="rows to run; * matches anything")
    parser.add_argument("--engine", action="append", help="in place of all of that hardware's")
    parser.add_argument("--list", action="store_true", help="print the names of the rows")
    options = parser.parse_intermixed_args(arguments)
    rows = GPU if options.hardware == "gpu" else CPU
    if unknown := [pattern for pattern in options.names if not any(fnmatch(name, pattern) for name in rows)]:
        parser.error(f"no row is called {unknown[0]}; see --list")
    names = [name for name in rows if any(fnmatch(name, pattern) for pattern in options.names or ["*"])]
    if options.list:
        print(*names, sep="\n")
        return 0
    engines = options.engine or [x.name for x in dnn.Engine.available() if x.device.is_gpu == (rows is GPU)]
    if not engines:
        parser.error("there is no GPU; see gpudnn devices")

    lines, has_failed = [], False
    try:
        for name, engine in itertools.product(names, engines):
            label = f"{name:<28}{engine:<10}"
            try:
                lines += [f"{label}{figure}" for figure in rows[name](engine)]
            except (ValueError, dnn.DeviceError) as error:  # the other rows are still worth having
                lines.append(f"{label}FAILED: {error}")
                has_failed = True
    finally:
        print(f"{'row':<28}{'engine':<10}{'figure':<44}{'target':>9}{'measured':>10}", *lines, sep="\n")
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
