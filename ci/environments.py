"""Makes virtual environments, with nothing but the standard library of whichever Python runs it.

environments.py develop FOLDER EXTRA   install this checkout there, editable; an existing environment is kept
environments.py sycl                   print the path of a Python that dpnp supports, fetching one if need be
environments.py newest                 print the path of the newest Python at hand
"""

from __future__ import annotations

import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SYCL_PYTHONS = [(3, 11), (3, 10), (3, 14), (3, 13), (3, 12)]  # dpnp has wheels for these, and numba-dpex for two
HAS_SYCL_WHEELS = (platform.system(), platform.machine()) == ("Linux", "x86_64")
PROBE = "import ensurepip, sys; print(*sys.version_info[:2], sys.executable)"


def output(*command: str | Path) -> str:
    """What a command prints, or nothing if it fails."""
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return ""


def pythons() -> dict[tuple[int, int], str]:
    """By version, the interpreters on the PATH or under pyenv that can make an environment."""
    folders = [Path(folder) for folder in os.get_exec_path()]
    if pyenv := output("pyenv", "root"):
        folders += Path(pyenv).glob("versions/*/bin")
    named = (path for folder in folders for path in folder.glob("python3.1*"))
    found: dict[tuple[int, int], str] = {}
    for python in (sys.executable, *(path for path in named if re.fullmatch(r"python3\.1\d", path.name))):
        if answer := output(python, "-c", PROBE):
            major, minor, path = answer.split(maxsplit=2)
            found.setdefault((int(major), int(minor)), path)
    return found


def sycl_python() -> str:
    found = pythons()
    return next((found[version] for version in SYCL_PYTHONS if version in found), None) or fetch_python()


def newest_python() -> str:
    return max(pythons().items())[1]


def fetch_python() -> str:
    """uv keeps the Python that it downloads in its own folder. It comes from PyPI, unless it is installed."""
    version = "{}.{}".format(*SYCL_PYTHONS[0])
    print(f"Fetching Python {version}, since dpnp supports none that is here.", file=sys.stderr)
    with tempfile.TemporaryDirectory() as folder:
        uv = shutil.which("uv")
        if uv is None:
            run(sys.executable, "-m", "pip", "install", "--quiet", "--target", folder, "uv")
            uv = f"{folder}/bin/uv"
        run(uv, "python", "install", "--no-bin", version)
        return output(uv, "python", "find", "--system", version)


def develop(folder: str, extra: str) -> None:
    python = Path(folder, "bin", "python")
    if not python.exists():
        run(sycl_python() if HAS_SYCL_WHEELS else newest_python(), "-m", "venv", folder)
    if extra == "sycl" and not HAS_SYCL_WHEELS:
        print("The SYCL packages are not built for this platform, so gpudnn will use its host engine.")
        extra = ""
    run(python, "-m", "pip", "install", "--quiet", "--no-compile", "--editable", f"{ROOT}[{extra}]" if extra else ROOT)


def run(*command: str | Path) -> None:
    if subprocess.run(command, stdout=sys.stderr).returncode:
        sys.exit(f"This failed: {' '.join(map(str, command))}")


if __name__ == "__main__":
    task, *arguments = sys.argv[1:]
    if task == "develop":
        develop(*arguments)
    else:
        print({"sycl": sycl_python, "newest": newest_python}[task]())
