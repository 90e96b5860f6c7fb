"""Device runtimes do not survive a fork: their threads stay behind, and a child that calls them hangs."""

from __future__ import annotations

import os
import sys

from gpudnn.descriptors.errors import DeviceError

_inherited: set[str] = set()


def _note_runtimes() -> None:
    _inherited.update(name for name in ("dpctl", "cuda.bindings") if name in sys.modules)


def refuse_after_fork(runtime: str) -> None:
    if runtime in _inherited:
        raise DeviceError(
            f"this process was forked after {runtime} was loaded, and cannot use its devices; "
            "start workers with multiprocessing.get_context('spawn')"
        )


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_runtimes)
