"""Time the captured ResNet-50 of `examples/resnet.py` beside ONNX Runtime on a CPU, or torch.compile on CUDA.

    python benchmarks/resnet.py --engine host --batch 1 8 --dtype f32 int8
    python benchmarks/resnet.py --engine cuda --batch 1 64 --dtype bf16 int8 --weights random

Every contender starts from images that are on the device in its own type and layout. Its logits must match a float64
reference before it is timed. Then the contenders take turns, so that a change in the machine's load reaches them all.
"""

import argparse
import math
import os
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

import gpudnn as dnn

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))

import imagenet
import resnet
from pretrained import Layer
from resnet_peers import Contender, ReferenceSteps, onnx_runtime, torch_compile

PHOTOS = ("chelsea.png", "coffee.png", "rocket.jpg")  # repeated to fill a batch
# On an image's root-mean-square error, as a share of the spread of its logits.
TOLERANCES = {"f32": 1e-4, "fast": 0.03, "f16": 0.03, "bf16": 0.15, "int8": 0.5}
RANDOM_STRICTNESS = 4  # random weights have no outliers, so rounding costs them far less
TURN_SECONDS = 0.25
PAUSE_SECONDS = 0.15  # for the last contender's threads to stop spinning


def random_layers() -> dict[str, Layer]:
    """ResNet-50's shapes, scaled so that activations neither vanish nor overflow f16."""
    random, layers = np.random.default_rng(0), {}

    def add(name: str, inputs: int, outputs: int, size: int, gain: float = 2) -> None:
        weights = random.standard_normal((outputs, inputs, size, size), np.float32)
        bias = random.standard_normal(outputs, np.float32) / 10
        layers[name] = Layer(weights * math.sqrt(gain / weights[0].size), bias)

    add("conv1", 3, channels := 64, 7)
    for stage, (blocks, width) in enumerate([(3, 64), (4, 128), (6, 256), (3, 512)], start=1):
        add(f"layer{stage}.0.downsample.0", channels, 4 * width, 1, gain=1)
        for index in range(blocks):
            add(f"layer{stage}.{index}.conv1", channels, width, 1)
            add(f"layer{stage}.{index}.conv2", width, width, 3)
            add(f"layer{stage}.{index}.conv3", width, channels := 4 * width, 1, gain=0.2)
    add("fc", channels, 1000, 1)
    return layers


def ours(engine: dnn.Engine, layers: dict[str, Layer], images: np.ndarray, dtype: str, math: str) -> Contender:
    net = resnet.capture(engine, layers, images, dtype, math)
    return Contender("gpudnn", dtype, net.replay, engine.wait, lambda: dnn.to_numpy(net.outputs))


def peers(
    engine: dnn.Engine, layers: dict[str, Layer], images: np.ndarray, args: argparse.Namespace
) -> Iterator[Contender]:
    if engine.name == "cuda":
        for dtype in [dtype for dtype in args.dtype if dtype != "int8"] or ["bf16"]:
            yield torch_compile(resnet.resnet, layers, images, dtype, args.math, args.torch_mode)
    elif not engine.device.is_gpu:
        yield onnx_runtime(resnet.resnet, layers, images, engine.device.units)


def checked_error(contender: Contender, expected: np.ndarray, args: argparse.Namespace) -> float:
    """The error of its worst image. A wrong answer ends the run."""
    contender.start()
    contender.wait()
    errors = contender.logits().reshape(expected.shape) - expected
    error = float(np.max(np.sqrt(np.mean(errors**2, axis=1)) / expected.std(axis=1)))
    tolerance = TOLERANCES["fast" if (contender.dtype, args.math) == ("f32", "fast") else contender.dtype]
    tolerance /= RANDOM_STRICTNESS if args.weights == "random" else 1
    if not error <= tolerance:
        sys.exit(f"{contender.name} in {contender.dtype} is wrong: its error is {error:.2g}, over {tolerance}")
    return error


def seconds_per_pass(contender: Contender, passes: int) -> float:
    contender.start()  # wakes its threads, and brings its weights back into the caches
    contender.wait()
    began = time.perf_counter()
    for _ in range(passes):
        contender.start()
    contender.wait()
    return (time.perf_counter() - began) / passes


def take_turns(contenders: Sequence[Contender], rounds: int) -> list[list[float]]:
    """Each contender's seconds for a pass, in each round."""
    counts = [math.ceil(TURN_SECONDS / seconds_per_pass(contender, 1)) for contender in contenders]
    times: list[list[float]] = [[] for _ in contenders]
    for _ in range(rounds):
        for contender, passes, samples in zip(contenders, counts, times, strict=True):
            time.sleep(PAUSE_SECONDS)
            samples.append(seconds_per_pass(contender, passes))
    return times


def report(batch: int, contenders: Sequence[Contender], errors: Sequence[float], times: list[list[float]]) -> None:
    """Speeds are relative to the first row, which is a peer if there is one."""
    print(f"\n{f'batch {batch}':<30}{'type':<6}{'median ms':>10}{'range':>18}{'images/s':>10}{'speed':>8}{'error':>10}")
    for contender, error, samples in zip(contenders, errors, times, strict=True):
        median, spread = statistics.median(samples), f"{1e3 * min(samples):.3f}-{1e3 * max(samples):.3f}"
        print(
            f"{contender.name:<30}{contender.dtype:<6}{1e3 * median:>10.3f}{spread:>18}{batch / median:>10.1f}"
            f"{statistics.median(times[0]) / median:>7.2f}x{error:>10.1e}",
            flush=True,
        )


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def command_line() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--engine", help="default: the best that there is")
    parser.add_argument("--dtype", nargs="+", choices=resnet.DTYPES, default=["f32"])
    parser.add_argument("--batch", nargs="+", type=count, default=[1])
    parser.add_argument("--math", choices=("strict", "fast"), default="strict")
    parser.add_argument("--threads", type=count, help="run on this many cores (Linux only); default: all")
    parser.add_argument("--weights", metavar="FILE|random", help="default: the pretrained ones, from Hugging Face")
    parser.add_argument("--rounds", type=count, default=7)
    parser.add_argument("--no-peer", action="store_true", help="time gpudnn alone")
    parser.add_argument("--torch-mode", choices=("default", "max-autotune-no-cudagraphs"), default="default")
    return parser


def main() -> None:
    args = command_line().parse_args()
    if args.threads:  # both CPU engines start a thread for each core that the process may use
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: args.threads])
    engine = imagenet.open_engine(args.engine)
    layers = random_layers() if args.weights == "random" else resnet.load("resnet50", args.weights)
    photos = imagenet.load_photos([imagenet.sample(name) for name in PHOTOS[: max(args.batch)]], resnet.CROP)
    expected = resnet.resnet(ReferenceSteps(layers), photos)[:, :, 0, 0]

    threads = "" if engine.device.is_gpu else f", threads={engine.device.units}"
    print(f"ResNet-50 on {engine.name} ({engine.hardware}), math={args.math}{threads}", flush=True)
    for batch in args.batch:
        chosen = np.arange(batch) % len(photos)
        images = photos.transpose(0, 2, 3, 1)[chosen].transpose(0, 3, 1, 2)  # still channels last
        contenders = [ours(engine, layers, images, dtype, args.math) for dtype in args.dtype]
        try:
            contenders[:0] = () if args.no_peer else peers(engine, layers, images, args)
        except ModuleNotFoundError as error:
            print(f"no peer: {error.name} is not installed")
        errors = [checked_error(contender, expected[chosen], args) for contender in contenders]
        report(batch, contenders, errors, take_turns(contenders, args.rounds))


if __name__ == "__main__":
    main()
