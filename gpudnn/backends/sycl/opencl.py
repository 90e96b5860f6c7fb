"""Makes the pip-installed OpenCL CPU runtime visible. Its own `.icd` file names a path that does not exist."""

from __future__ import annotations

import ctypes
import os
import sys
from contextlib import suppress
from pathlib import Path

_RUNTIMES = ("lib/libintelocl.so", "Library/bin/intelocl64.dll")
# Intel's OpenCL loader links these, but does not say where they are. Each needs those before it.
_LOADER_NEEDS = ("libintlc.so.5", "libimf.so", "libirng.so", "libsvml.so")


def register_cpu_runtime() -> None:
    """It has to run before the first device query. The loader reads this variable beside its usual list of drivers."""
    sites = [Path(entry).parents for entry in sys.path if entry.endswith("-packages")]
    prefixes = [Path(sys.prefix), *(parents[2] for parents in sites if len(parents) > 2)]
    runtime = next((path for prefix in prefixes for name in _RUNTIMES if (path := Path(prefix, name)).exists()), None)
    if runtime is None:
        return
    if "intelocl" not in (listed := os.environ.get("OCL_ICD_FILENAMES", "")):
        os.environ["OCL_ICD_FILENAMES"] = os.pathsep.join(filter(None, [listed, str(runtime)]))
    if os.environ.get("ONEAPI_DEVICE_SELECTOR"):  # it may leave out Level Zero's adapter, which would have loaded them
        for name in _LOADER_NEEDS:
            with suppress(OSError):
                ctypes.CDLL(str(runtime.with_name(name)))
