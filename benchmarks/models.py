"""Times whole ONNX models: beside ONNX Runtime and OpenVINO on a CPU, and beside torch.compile in a CUDA graph.

    python benchmarks/models.py --engine host sycl:cpu --math strict fast
    python benchmarks/models.py --engine cuda
    python benchmarks/models.py --engine host sycl:cpu --start-up

A time is that of `model(*arrays)`, with its copies in and out, on arrays that are on the device already. Every
contender must match ONNX Runtime first. `resnet50-int8` is a QDQ model, whose peer on a GPU is the float one.

Compiling takes long, so several processes may each take some models, or one side, and share a `--log`. The table has
all that the log holds, and `--only table` prints just that.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import numpy as np

import gpudnn as dnn
import gpudnn.onnx
from gpudnn.onnx.command import relative_error
from gpudnn.runtime.cores import default_threads
from gpudnn.tools.cli import clocks, peers

IMAGE, INT8 = (3, 224, 224), "-int8"
SHAPES = {  # of one sample
    "resnet50": IMAGE,
    "mobilenetv2": IMAGE,
    "convnext-t": IMAGE,
    "unet": (3, 128, 128),
    "vit-s": IMAGE,
    "minilm": (128,),
    "whisper-tiny": (80, 3000),
    "resnet50-int8": IMAGE,
}
TOLERANCES = {"f32": 1e-4, "fast": 0.01, "f16": 0.01, "bf16": 0.06, "int8": 0.06}
SAMPLES = 2  # distinct ones, which are repeated to fill a batch
START_UP = """
import sys, time, numpy, gpudnn, gpudnn.onnx
engine = gpudnn.Engine(sys.argv[1])
inputs = [*map(engine.array, numpy.load(sys.argv[3]).values())]
start = time.perf_counter()
gpudnn.to_numpy(gpudnn.onnx.load(sys.argv[2])(*inputs)[0])
print(time.perf_counter() - start)
"""

Record = dict[str, Any]


def samples(name: str, batch: int) -> dict[str, np.ndarray]:
    random, shape = np.random.default_rng(0), (SAMPLES, *SHAPES[name])
    inputs = {"x": random.standard_normal(shape, np.float32)}
    if name == "minilm":  # with a padded text
        inputs = {"x": random.integers(0, 30000, shape), "mask": np.int64(np.arange(shape[1]) < [[128], [100]])}
    return {key: x[np.arange(batch) % SAMPLES] for key, x in inputs.items()}


def model_file(name: str, args: argparse.Namespace) -> Path:
    """It is made on first use."""
    path = args.folder / args.exporter / f"{name}.onnx"
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists() and name.endswith(INT8):
        from onnxruntime import quantization

        class Reader(quantization.CalibrationDataReader):
            get_next = partial(next, iter([samples(name, SAMPLES)]), None)

        source, unsigned = model_file(name.removesuffix(INT8), args), quantization.QuantType.QUInt8
        quantization.quantize_static(source, path, Reader(), per_channel=True, activation_type=unsigned)
    elif not path.exists():
        import networks

        networks.export(name, samples(name, SAMPLES), path, args.exporter == "dynamo")
    return path


def contenders(name: str, batch: int, args: argparse.Namespace) -> Iterator[tuple[str, str, clocks.Run]]:
    """Each with the kind of its numbers. gpudnn's are named by their engine and math."""
    inputs, path, is_int8 = samples(name, batch), model_file(name, args), name.endswith(INT8)
    for engine in args.engine if args.only != "peers" else ():
        dtype = None if is_int8 else getattr(dnn, args.dtype)
        arrays = [engine.array(x.astype(dtype.dtype) if dtype and x.dtype.kind == "f" else x) for x in inputs.values()]
        for math in ["strict"] if is_int8 else args.math:
            kind = "int8" if is_int8 else "fast" if (args.dtype, math) == ("f32", "fast") else args.dtype
            model = gpudnn.onnx.load(path, engine, dtype=dtype, math=math)
            yield f"gpudnn {engine.name} {math}", kind, partial(model, *arrays)
    if args.only != "gpudnn" and args.engine[0].name == "cuda" and not is_int8:
        import networks

        kind = "fast" if (args.dtype, args.math[-1]) == ("f32", "fast") else args.dtype
        yield "torch.compile", kind, networks.compiled(name, inputs, args.dtype, args.math[-1])
    for key, peer in peers.installed(["onnx", "openvino"] * (args.only != "gpudnn"), args.engine[0]).items():
        yield key, "int8" if is_int8 else "f32", partial(peer.session(str(path), default_threads()), inputs)


def measure(name: str, args: argparse.Namespace) -> Iterator[Record]:
    from gpudnn.tools.cli.peers.onnx_peer import session

    (wanted,) = session(str(model_file(name, args)), default_threads())(samples(name, SAMPLES))
    is_gpu = args.engine[0].device.is_gpu
    for batch in args.batch or ((1, 64) if is_gpu else (1, 8)):
        runs, errors = {}, {}
        for key, kind, runs[key] in contenders(name, batch, args):
            errors[key] = relative_error(dnn.to_numpy(runs[key]()[0]), wanted[np.arange(batch) % SAMPLES])
            if not errors[key] <= TOLERANCES[kind]:
                sys.exit(f"{name} at batch {batch} is wrong in {key}: its error is {errors[key]:.2g}")
        times = clocks.wall_times(runs, lambda: [x.wait() for x in args.engine], args.seconds, is_gpu, not is_gpu)
        for key, seconds in times.items():
            yield {"model": name, "batch": batch, "contender": key, "seconds": seconds, "error": errors[key]}


def start_up(name: str, args: argparse.Namespace) -> None:
    """From `load` to the first result, in a new process."""
    for engine in args.engine:
        with tempfile.TemporaryDirectory() as folder:
            np.savez(inputs := Path(folder, "inputs.npz"), **samples(name, 1))
            command = [sys.executable, "-c", START_UP, engine.name, model_file(name, args), inputs]
            environment = os.environ | {"GPUDNN_CACHE_DIR": folder}
            empty, full = (float(subprocess.check_output(command, env=environment)) for _ in range(2))
        print(f"{name:<14}{engine.name:<9}{empty:5.1f} s with an empty cache, {full:.2f} s with a full one", flush=True)


def print_table(records: list[Record]) -> None:
    """The last record of each kind counts."""
    times: dict[Any, dict[str, float]] = defaultdict(dict)
    for x in records:
        times[x["setting"], x["model"], x["batch"]][x["contender"]] = x["seconds"]
    ratios: dict[Any, list[float]] = defaultdict(list)
    for (setting, name, batch), found in sorted(times.items()):
        theirs = {key: seconds for key, seconds in found.items() if not key.startswith("gpudnn")}
        floats = times.get((setting, name.removesuffix(INT8), batch), {})
        theirs |= {key: floats[key] for key in floats.keys() & {"torch.compile"}}
        for key in sorted(found.keys() - theirs.keys()):
            line = f"{setting}: {name:<14}{batch:>3}  {key:<23}{1e3 * found[key]:9.3f} ms"
            line += "".join(f"{seconds / found[key]:6.2f}x {peer}" for peer, seconds in theirs.items())
            if name.endswith(INT8) and key in floats:
                line += f"{floats[key] / found[key]:6.2f}x the float model"
            elif theirs and not name.endswith(INT8):
                ratios[setting, key].append(min(theirs.values()) / found[key])
            print(line)
    for (setting, key), found in ratios.items():
        mean, count = geometric_mean(found), len(found)
        print(f"{setting}: {key} over the fastest peer: geometric mean {mean:.2f} of {count}, worst {min(found):.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("models", nargs="*", default=[*SHAPES], metavar="MODEL", help=f"default: {' '.join(SHAPES)}")
    add("--engine", nargs="+", type=dnn.Engine, help="of one device; default: the best that there is")
    add("--batch", nargs="+", type=int, help="default: 1 and 8 on a CPU, 1 and 64 on a GPU")
    add("--dtype", choices=("f32", "bf16", "f16"), help="default: f32 on a CPU, bf16 on a GPU")
    add("--math", nargs="+", choices=("strict", "fast"), default=["strict"])
    add("--exporter", choices=("torchscript", "dynamo"), default="torchscript")
    add("--folder", type=Path, help="keeps the exported models for later runs")
    add("--log", type=Path, help="a file of JSON lines to add to")
    add("--only", choices=("gpudnn", "peers", "table"))
    add("--seconds", type=float, default=0.5, help="for each contender")
    add("--start-up", action="store_true", help="time the first call instead")
    args = parser.parse_args()
    if unknown := set(args.models) - SHAPES.keys():
        parser.error(f"there is no model {', '.join(sorted(unknown))}")
    args.engine = args.engine or [dnn.Engine()]
    engine, records = args.engine[0], []
    args.dtype = args.dtype or ("bf16" if engine.device.is_gpu else "f32")
    setting = f"{engine.hardware}, {args.dtype}"

    scratch = tempfile.TemporaryDirectory()
    args.folder = args.folder or Path(scratch.name)
    for name in args.models if args.only != "table" else ():
        for record in (start_up if args.start_up else measure)(name, args) or ():
            records.append(record := {"setting": setting, **record})
            print("{model} {batch} {contender}: {seconds:.6f} s, error {error:.1e}".format(**record), flush=True)
            if args.log:
                with args.log.open("a") as file:
                    print(json.dumps(record), file=file)
    scratch.cleanup()
    print_table([*map(json.loads, args.log.read_text().splitlines())] if args.log else records)


if __name__ == "__main__":
    main()
