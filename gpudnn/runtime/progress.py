"""Compiling many kernels, with a progress bar on a terminal."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterable

from gpudnn.kernels.language import Kernel
from gpudnn.runtime.engine import Engine
from gpudnn.runtime.timeline import COMPILER, spending

_QUIET_SECONDS = 1


@spending(COMPILER)
def compile_all(engine: Engine, kernels: Iterable[Kernel]) -> None:
    """Several processes share the work, so the bar counts what has reached the cache."""
    distinct, toolchain, done = list(dict.fromkeys(kernels)), engine.toolchain, threading.Event()
    if not (sys.stderr and sys.stderr.isatty()):
        return toolchain.build_all(distinct)

    def follow() -> None:
        if done.wait(_QUIET_SECONDS):
            return
        from tqdm import tqdm

        with tqdm(desc=f"compiling for {engine.name}", total=len(distinct), unit="kernel", leave=False) as bar:
            while not done.wait(0.3):
                bar.update(sum(toolchain.cached(kernel) is not None for kernel in distinct) - bar.n)

    follower = threading.Thread(target=follow)
    follower.start()
    try:
        toolchain.build_all(distinct)
    finally:
        done.set()
        follower.join()
