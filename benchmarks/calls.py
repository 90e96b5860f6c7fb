"""The time that the calling thread spends on a call with tiny arrays, beside the arrays' own library.

    python benchmarks/calls.py                       # every kind of array that this machine has
    python benchmarks/calls.py torch:cuda dpnp

The calls take turns, so that a busy machine slows them alike. Nothing waits for the device inside a batch.
"""

import argparse
import importlib
import itertools
import statistics
import time

import numpy as np

import gpudnn as dnn

ENGINES = {"numpy": "host", "torch:cpu": "host", "dpnp": "sycl", "torch:cuda": "cuda", "cupy": "cuda"}


def calls_on(kind):
    """The engine, and the calls by name. The first is the library's own."""
    name, _, device = kind.partition(":")
    library, engine = importlib.import_module(name), dnn.Engine(ENGINES[kind])

    def ones(*shape):
        return library.asarray(np.ones(shape, np.float32), **({"device": device} if device else {}))

    x, y, matrix, product = ones(16), ones(16), ones(4, 4), ones(4, 4)
    image, weights, result = ones(1, 4, 5, 5), ones(4, 4, 3, 3), ones(1, 4, 5, 5)
    describe, numbers = dnn.describe, itertools.count(0.5)
    add = dnn.Binary(engine, "add", describe(x), describe(x))
    conv = dnn.Convolution(engine, describe(image), describe(weights), padding=1, post=[dnn.post.relu()])
    return engine, {
        f"{name}.add": lambda: library.add(x, x),
        "add": lambda: dnn.binary("add", x, x),
        "add, out=": lambda: dnn.binary("add", x, x, out=y),
        "add a number": lambda: dnn.binary("add", x, 2.5),
        "add a new number": lambda: dnn.binary("add", x, next(numbers)),
        "add, primitive": lambda: add(a=x, b=x, dst=y),
        "conv, relu": lambda: dnn.conv(image, weights, padding=1, post=[dnn.post.relu()]),
        "conv, relu, primitive": lambda: conv(src=image, weights=weights, dst=result),
        "max_pool": lambda: dnn.max_pool(image, (2, 2)),
        "reduce": lambda: dnn.reduce("sum", matrix, 1),
        "matmul": lambda: dnn.matmul(matrix, matrix),
        "matmul, out=": lambda: dnn.matmul(matrix, matrix, out=product),
    }


def microseconds(engine, call, batch):
    start = time.perf_counter()
    for _ in range(batch):
        call()
    elapsed = time.perf_counter() - start
    engine.wait()
    return elapsed / batch * 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kinds", nargs="*", help=f"of {', '.join(ENGINES)}")
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--batch", type=int, default=100, help="calls between two waits for the device")
    parser.add_argument("--only", default="", help="time only the calls whose names contain this")
    options = parser.parse_args()
    for kind in options.kinds or ENGINES:
        try:
            engine, calls = calls_on(kind)
        except (ImportError, dnn.DeviceError) as error:
            print(f"{kind}: {error}\n")
            continue
        peer = next(iter(calls))
        calls = {name: call for name, call in calls.items() if name == peer or options.only in name}
        _, *rounds = (
            {name: microseconds(engine, call, options.batch) for name, call in calls.items()}
            for _ in range(options.rounds + 1)
        )
        medians = {name: statistics.median(each[name] for each in rounds) for name in calls}
        print(f"{kind} on {engine.hardware}\n{'us for a call':24}{'least':>8}{'median':>8}{f'/ {peer}':>13}")
        for name, median in medians.items():
            print(f"{name:24}{min(each[name] for each in rounds):8.2f}{median:8.2f}{median / medians[peer]:13.2f}")
        print()


if __name__ == "__main__":
    main()
