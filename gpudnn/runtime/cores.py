"""How many threads this process should keep busy."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_MEMBERSHIPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def default_threads() -> int:
    """Threads that spin while they wait are many times slower once they outnumber the cores that they get."""
    if setting := os.environ.get("GPUDNN_NUM_THREADS"):
        if not setting.isdecimal():
            raise ValueError(f"GPUDNN_NUM_THREADS must be a whole number, got {setting!r}")
        return int(setting)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    share = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()  # Dask and joblib set it for each worker
    return min([cores, *_quotas(), int(share) or cores if share.isdecimal() else cores])


def _quotas() -> Iterator[int]:
    """In cores, the limits of this process's control group and of those above it, under cgroup v2 or v1."""
    with suppress(OSError):
        for line in _MEMBERSHIPS.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if controllers and "cpu" not in controllers.split(","):
                continue
            mount, files = ("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]) if controllers else ("", ["cpu.max"])
            group = Path(name.lstrip("/"))
            for folder in (group, *group.parents):  # a container sees its own group as the root, whatever its name
                with suppress(OSError, ValueError):  # v2 spells no limit as "max", and v1 as -1
                    words = " ".join((_CGROUPS / mount / folder / file).read_text() for file in files).split()
                    quota, period = map(int, words)
                    if quota > 0:
                        yield math.ceil(quota / period)
