"""Time gpudnn.ndimage beside SciPy and OpenCV on a CPU, and beside cupyx.scipy.ndimage on CUDA.

    python benchmarks/filters.py [PATTERN] [--engine E] [--threads N] [--seconds S] [--without PEER]

Every library writes into an array that it is given, and ours is checked against the first peer. A time is the least of
several runs. OpenCV rounds where SciPy truncates, and has no 3-D filters.
"""

import argparse
import os
import re
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from statistics import geometric_mean
from typing import Any, NamedTuple

import numpy as np

IMAGES = {"2d": (2048, 2048), "rgb": (1080, 1920, 3), "3d": (160, 160, 160)}
TYPES = {"u8": np.uint8, "u16": np.uint16, "f32": np.float32, "f64": np.float64}
SIZES = {"gaussian": (3, 15, 101), "uniform": (3, 15, 51), "maximum": (3, 15, 51), "correlate": (5,), "sobel": (3,)}


class Problem(NamedTuple):
    image: str
    dtype: str
    kind: str
    size: int

    def __str__(self) -> str:
        return "-".join(map(str, self))

    @property
    def axes(self) -> tuple[int, ...]:
        return (0, 1, 2) if self.image == "3d" else (0, 1)

    @property
    def weights(self) -> Any:
        weights = np.random.default_rng(0).random([self.size] * len(self.axes))
        return weights / weights.sum()

    def with_ndimage(self, module: Any, x: Any, out: Any, upload: Callable[[Any], Any] = np.asarray) -> Any:
        if self.kind == "sobel":
            return partial(module.sobel, x, 0, out)
        if self.kind == "correlate":
            weights = self.weights[..., None] if self.image == "rgb" else self.weights
            return partial(module.correlate, x, upload(weights), out)
        filtered = [axis in self.axes for axis in range(x.ndim)]
        if self.kind == "gaussian":
            return partial(module.gaussian_filter, x, [self.size // 2 / 4 * flag for flag in filtered], output=out)
        sizes = [self.size if flag else 1 for flag in filtered]
        return partial(getattr(module, f"{self.kind}_filter"), x, sizes, output=out)

    def with_opencv(self, cv: Any, x: Any, out: Any) -> Any:
        box, common = (self.size, self.size), {"dst": out, "borderType": cv.BORDER_REFLECT}
        return {
            "gaussian": partial(cv.GaussianBlur, x, box, self.size // 2 / 4, **common),
            "uniform": partial(cv.blur, x, box, **common),
            "maximum": partial(cv.dilate, x, np.ones(box, np.uint8), **common),
            "correlate": partial(cv.filter2D, x, -1, self.weights, **common),
            "sobel": partial(cv.Sobel, x, -1, 0, 1, **common),
        }[self.kind]


def problems() -> Iterator[Problem]:
    for image in IMAGES:
        for dtype in ("u8", "f32") if image == "rgb" else TYPES:
            for kind, sizes in SIZES.items():
                if kind != "sobel" or (dtype.startswith("f") and image != "rgb"):
                    yield from (Problem(image, dtype, kind, size) for size in sizes)


def least_time(call: Callable[[], Any], wait: Callable[[], Any], seconds: float, clock: Callable[[], float]) -> float:
    """Short calls are timed in a row, with one wait."""
    call()
    wait()
    best, calls, end = float("inf"), 1, time.perf_counter() + seconds
    while best == float("inf") or time.perf_counter() < end:
        start = clock()
        for _ in range(calls):
            call()
        wait()
        best = min(best, (clock() - start) / calls)
        calls = min(max(int(2e-3 / max(best, 1e-6)), 1), 10)
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for names like 2d-u8-maximum-15")
    parser.add_argument("--engine", default="host")
    parser.add_argument("--threads", type=int, help="for the host engine and OpenCV; with 1, CPU time is measured")
    parser.add_argument("--seconds", type=float, default=0.2, help="for each library on each problem")
    parser.add_argument("--without", action="append", default=[], choices=["SciPy", "OpenCV"])
    args = parser.parse_args()
    if args.threads:
        os.environ["GPUDNN_NUM_THREADS"] = str(args.threads)
    dnn = import_module("gpudnn")
    engine, clock = dnn.Engine(args.engine), time.process_time if args.threads == 1 else time.perf_counter
    modules = {"CuPy": "cupyx.scipy.ndimage"} if engine.name == "cuda" else {"SciPy": "scipy.ndimage", "OpenCV": "cv2"}
    peers = {
        name: import_module(module)
        for name, module in modules.items()
        if name not in args.without and find_spec(module.partition(".")[0])
    }
    if "OpenCV" in peers:
        peers["OpenCV"].setNumThreads(args.threads or dnn.Engine("host").device.units)
    upload = engine.array if engine.name == "cuda" else np.array

    ratios: dict[str, list[float]] = {name: [] for name in peers}
    for problem in (x for x in problems() if re.search(args.pattern, str(x))):
        image = np.random.default_rng(0).integers(0, 256, IMAGES[problem.image]).astype(TYPES[problem.dtype])
        ours = problem.with_ndimage(dnn.ndimage, engine.array(image), engine.array(image))
        result = dnn.to_numpy(ours()).astype(float)
        seconds = least_time(ours, engine.wait, args.seconds, clock)
        line = f"{problem!s:22} {1e3 * seconds:8.3f} ms"
        for name, module in peers.items():
            x, out = upload(image), upload(image)
            if name != "OpenCV":
                theirs = problem.with_ndimage(module, x, out, upload)
            elif problem.image == "3d":
                continue
            else:
                theirs = problem.with_opencv(module, x, out)
            ratios[name].append(least_time(theirs, engine.wait, args.seconds, clock) / seconds)
            line += f"  {ratios[name][-1]:7.2f} times {name}"
            if name != "OpenCV" and np.abs(result - dnn.to_numpy(out)).max() > (3 if "u" in problem.dtype else 0.01):
                raise SystemExit(f"{problem}: the result differs from {name}'s")
        print(line, flush=True)
    for name, found in ratios.items():
        if found:
            print(f"{name}: geometric mean {geometric_mean(found):.2f}, least {min(found):.2f}, of {len(found)}")


if __name__ == "__main__":
    main()
