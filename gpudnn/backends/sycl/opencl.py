"""Makes the pip-installed OpenCL CPU runtime visible. Its own `.icd` file names a path that does not exist."""

from __future__ import annotations

import os
import sys
from pathlib import Path

_RUNTIMES = ("lib/libintelocl.so", "Library/bin/intelocl64.dll")


def register_cpu_runtime() -> None:
    """It has to run before the first device query. The loader reads this variable beside its usual list of drivers."""
    listed = os.environ.get("OCL_ICD_FILENAMES", "")
    sites = [Path(entry).parents for entry in sys.path if entry.endswith("-packages")]
    prefixes = [Path(sys.prefix), *(parents[2] for parents in sites if len(parents) > 2)]
    found = (str(path) for prefix in prefixes for name in _RUNTIMES if (path := Path(prefix, name)).exists())
    if "intelocl" not in listed and (runtime := next(found, None)):
        os.environ["OCL_ICD_FILENAMES"] = os.pathsep.join(filter(None, [listed, runtime]))
