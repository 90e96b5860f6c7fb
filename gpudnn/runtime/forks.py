"""Device runtimes do not survive a fork: their threads stay behind, and a child that calls them hangs."""

from __future__ import annotations

import os
import sys
import threading

from gpudnn.descriptors.errors import DeviceError

# Held while a kernel is compiled or loaded. A fork waits for it, or the child would inherit the compilers' own locks
# from a thread that is no longer there to release them.
COMPILING = threading.RLock()
INHERITED: set[str] = set()  # the runtimes that a parent had loaded


def _start_child() -> None:
    COMPILING.release()
    INHERITED.update(name for name in ("dpctl", "cuda.bindings") if name in sys.modules)


def refuse_after_fork(runtime: str) -> None:
    if runtime in INHERITED:
        raise DeviceError(
            f"this process was forked after {runtime} was loaded, and cannot use its devices; "
            "start workers with multiprocessing.get_context('spawn')"
        )


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=COMPILING.acquire, after_in_parent=COMPILING.release, after_in_child=_start_child)
