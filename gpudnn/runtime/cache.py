"""The kernel cache on disk. It is disposable: whatever cannot be read whole is built again."""

from __future__ import annotations

import hashlib
import os
import sys
import tempfile
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

from gpudnn import kernels
from gpudnn.runtime import registry

MOST_BYTES = 512 << 20
_DECIDE_NO_CODE = ("api", "reference", "tools")  # any other part may hand a kernel a function or a type
_DIGEST = hashlib.sha256().digest_size


def folder() -> Path:
    if chosen := os.environ.get("GPUDNN_CACHE_DIR"):
        return Path(chosen, "kernels")
    usual = os.environ.get("LOCALAPPDATA" if os.name == "nt" else "XDG_CACHE_HOME")
    return Path(
        usual or os.path.expanduser("~/Library/Caches" if sys.platform == "darwin" else "~/.cache"), "gpudnn", "kernels"
    )


def sources() -> set[Path]:
    """The files that may decide a kernel's code. In a checkout, the kernels and an engine may lie outside gpudnn."""
    root = Path(__file__).parents[1]
    engines = (sys.modules[family.module.rpartition(".")[0]] for family in registry.ENGINES.values())
    folders = [root, *(Path(package.__path__[0]) for package in (kernels, *engines))]
    found = {source for folder in folders for source in folder.rglob("*.py")}
    return found - {source for name in _DECIDE_NO_CODE for source in (root / name).rglob("*.py")}


@cache
def versions(*distributions: str) -> str:
    """Changes whenever one of `sources` or of these packages does."""
    digests = {hashlib.sha256(source.read_bytes()).digest() for source in sources()}
    found = [hashlib.sha256(b"".join(sorted(digests))).hexdigest()]
    for name in distributions:
        with suppress(metadata.PackageNotFoundError):
            found.append(f"{name} {metadata.version(name)}")
    return ", ".join(found)


def _path(key: str) -> Path:
    return folder() / f"{hashlib.sha256(key.encode()).hexdigest()}.kernel"


def _seal(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def read(key: str) -> bytes | None:
    with suppress(OSError), _path(key).open("rb") as file:
        status = os.fstat(file.fileno())
        # An entry is code that we are about to run, so nobody else may have been able to write it.
        if hasattr(os, "geteuid") and (status.st_uid != os.geteuid() or status.st_mode & 0o022):
            return None
        entry = file.read()
        if entry[:_DIGEST] == _seal(key, entry[_DIGEST:]):
            with suppress(OSError):
                os.utime(file.name)
            return entry[_DIGEST:]
    return None


def write(key: str, code: bytes) -> None:
    """A cache that cannot be written costs only time, so errors are ignored."""
    with suppress(OSError):
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        handle, draft = tempfile.mkstemp(".draft", dir=folder())
        try:
            with os.fdopen(handle, "wb") as file:
                file.write(_seal(key, code) + code)
            os.replace(draft, _path(key))
        finally:
            Path(draft).unlink(missing_ok=True)
        shrink(MOST_BYTES)


def entries() -> list[tuple[str, os.stat_result]]:
    """Each entry's path and status, and those of drafts that a killed writer left, most recently used first."""
    found = []
    with suppress(OSError), os.scandir(folder()) as listing:
        for entry in listing:
            with suppress(OSError):
                if entry.name.endswith((".kernel", ".draft")):
                    found.append((entry.path, entry.stat()))
    return sorted(found, key=lambda entry: -entry[1].st_mtime)


def shrink(most_bytes: int) -> None:
    """Remove the entries that were used longest ago, until the rest fit."""
    total = 0
    for path, status in entries():
        total += max(status.st_size, 1)
        if total > most_bytes:
            Path(path).unlink(missing_ok=True)
