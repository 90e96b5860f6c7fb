"""What this machine's processor can do."""

from __future__ import annotations

import ctypes
import os
import platform
import sys
from contextlib import suppress
from functools import cache

from gpudnn.descriptors.device import Device

# For each value of GPUDNN_MAX_CPU_ISA, the prefixes of the features that it rules out.
CAPS = {
    "avx512": ("avx512vnni", "avx512bf16", "avx512fp16", "avxvnni", "amx"),
    "avx2": ("avx512", "avx10", "evex", "avxvnni", "avxneconvert", "amx"),
}
# By `platform.machine()`, the features that every such processor has.
_BASELINES = dict.fromkeys(("arm64", "aarch64"), ("neon",)) | dict.fromkeys(("x86_64", "amd64"), ("sse2",))


@cache
def feature_flags() -> dict[str, bool]:
    """Each of LLVM's features, and whether kernels may use it."""
    import llvmlite.binding as llvm

    cap = os.environ.get("GPUDNN_MAX_CPU_ISA", "").lower()
    if cap and cap not in CAPS:
        raise ValueError(f"GPUDNN_MAX_CPU_ISA must be one of {', '.join(CAPS)}, got {cap!r}")
    try:
        found = llvm.get_host_cpu_features()
    except RuntimeError:  # LLVM cannot tell on Apple silicon
        found = {}
    found = found or dict.fromkeys(_BASELINES.get(platform.machine().lower(), ()), True)
    left_out = CAPS.get(cap, ())
    if "amx" not in left_out and not (found.get("amx-tile") and request_amx()):
        left_out += ("amx",)
    return {name: bool(on) and not name.startswith(left_out) for name, on in sorted(found.items())}


def request_amx() -> bool:
    """Linux ends a process that uses AMX without asking. Its consent covers every thread, and forked children."""
    arch_prctl, request_permission, tile_data = map(ctypes.c_long, (158, 0x1023, 18))
    return sys.platform == "linux" and not ctypes.CDLL(None).syscall(arch_prctl, request_permission, tile_data)


def usable_features(left_out: tuple[str, ...] = ()) -> frozenset[str]:
    """Those that kernels may use, but for any that start with one of these prefixes."""
    return frozenset(name for name, on in feature_flags().items() if on and not name.startswith(left_out))


def model() -> str:
    with suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def describe(threads: int, features: frozenset[str] | None = None) -> Device:
    """The vector unit of a processor with these features; by default, of this one."""
    if features is None:
        features = usable_features()
    vector_bytes = 64 if "avx512bw" in features else 32 if "avx2" in features else 16
    registers = 16 if "sse2" in features and vector_bytes < 64 else 32
    return Device(False, threads, vector_bytes, registers, features=features)
