"""Every script in benchmarks/ runs, on the host engine where it takes one, and as little as it can be given."""

import re
import runpy
import sys
from pathlib import Path

import pytest

from gpudnn.tools import cli
from gpudnn.tools.cli.cases import Case, read_cases
from gpudnn.tools.cli.options import parse

FOLDER = Path(__file__).parents[1] / "benchmarks"
# For each script: its words, a pattern for what it prints, and the packages that it needs.
SMOKE = {
    "filters.py": ("2d-u8-maximum-3$ --seconds 0", r"SciPy: geometric mean \d", "scipy"),
    "fusion.py": ("sobel --types f32 --sizes small --peers plain --seconds 0", r"times plain: geometric mean \d", ""),
    "calls.py": ("numpy --rounds 1 --batch 1 --only new", r"add a new number +\d", ""),
    "models.py": ("unet --batch 1 --seconds 0", r"[\d.]+x onnx(.|\n)*geometric mean \d", "onnx onnxruntime torch"),
    "targets.py": ("cpu call-time", r"a new number over a repeated number +<= 1.2 +\d", ""),
    "tiles.py": ("mb1ic8oc8_ih8kh3ph1", r"\d us", ""),
    "unet.py": ("--size 8 --width 8 --levels 1 --math strict --seconds 0", r"strict .* ms +\d", "dpnp torch"),
}

pytestmark = pytest.mark.slow


def test_every_script_has_a_smoke_test():
    scripts = {path.name for path in FOLDER.glob("*.py") if "__main__" in path.read_text()}
    assert scripts == {*SMOKE, "fit_tiles.py"}  # which needs a log, and is in planning/test_tiles_script.py


@pytest.mark.parametrize("script", SMOKE)
def test_a_script_runs(script, host, monkeypatch, capsys):
    words, pattern, packages = SMOKE[script]
    for package in packages.split():
        pytest.importorskip(package)
    monkeypatch.syspath_prepend(FOLDER)
    engine = ["--engine", "host"] * ('"--engine"' in (FOLDER / script).read_text())
    monkeypatch.setattr(sys, "argv", [script, *words.split(), *engine])
    assert not runpy.run_path(str(FOLDER / script))["main"]()
    assert re.search(pattern, capsys.readouterr().out)


@pytest.mark.parametrize("hardware", ["CPU", "GPU"])
def test_every_row_of_the_targets_names_valid_problems(hardware, monkeypatch):
    """The rows take minutes, so their commands are only read."""
    commands = []

    def read(words):
        commands.append(words)
        assert all(isinstance(case, Case) for case in read_cases(parse(words)))
        return []

    monkeypatch.setattr(cli, "measure", read)
    rows = runpy.run_path(str(FOLDER / "targets.py"))[hardware]
    for name in rows.keys() - {"call-time"}:
        before = len(commands)
        try:
            list(rows[name]("host"))
        except ValueError as error:  # a figure of no results
            assert re.search("non-empty|empty|not enough values", str(error)), name
        assert len(commands) > before, name
