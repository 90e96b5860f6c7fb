"""Send a sound wave through a lens: a finite-difference solver in plain dpnp, with and without `dnn.fuse`.

python examples/waves.py [--size N] [--steps N]
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import dpnp
import numpy as np

import gpudnn as dnn  # before the first dpnp array is made, so that dpnp finds the CPU device

Field = dpnp.ndarray


def step(u: Field, old: Field, courant: Field) -> tuple[Field, Field]:
    """One leapfrog step. The walls stay at zero."""
    laplacian = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]
    new = dpnp.zeros_like(u)
    new[1:-1, 1:-1] = (2 * u - old)[1:-1, 1:-1] + courant[1:-1, 1:-1] ** 2 * laplacian
    return new, u


def solve(step: Callable[..., Any], pulse: Field, courant: Field, steps: int) -> tuple[Field, float]:
    """The last field, and the seconds that a step took."""
    u, old = step(pulse, pulse, courant)  # a fused step compiles here
    u.sycl_queue.wait()
    start = time.perf_counter()
    for _ in range(steps):
        u, old = step(u, old, courant)
    u.sycl_queue.wait()
    return u, (time.perf_counter() - start) / steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", type=int, default=1000, help="of the square grid; default: %(default)s")
    parser.add_argument("--steps", type=int, default=100, help="default: %(default)s")
    args = parser.parse_args()

    y, x = np.mgrid[-1 : 1 : args.size * 1j, -1 : 1 : args.size * 1j]
    pulse = dpnp.asarray(np.exp(-400 * ((x + 0.4) ** 2 + y**2)).round(6), dtype="f4")
    courant = dpnp.asarray(np.where(x**2 + y**2 < 0.1, 0.35, 0.6), dtype="f4")  # sound is slower in the lens

    plain, plain_time = solve(step, pulse, courant, args.steps)
    fused, fused_time = solve(dnn.fuse(step), pulse, courant, args.steps)
    print(dnn.fuse(step).explain(pulse, pulse, courant))
    print(f"a step takes {plain_time * 1e3:.2f} ms in dpnp, and {fused_time * 1e3:.2f} ms fused")
    print(f"the highest crest is {float(fused.max()):.4f}; the fields differ by {float(abs(fused - plain).max()):.1e}")


if __name__ == "__main__":
    main()
