"""`benchmarks/tiles.py` plans, compiles and times the tiles that compete for a problem."""

import json
import runpy
from pathlib import Path

import hardware
import pytest

import gpudnn as dnn

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "tiles.py"


@pytest.fixture
def script():
    return runpy.run_path(str(SCRIPT))


def test_the_model_s_choice_comes_first_and_every_tile_competes(script):
    src, weights = dnn.Desc((8, 64, 28, 28), dnn.bf16, "nhwc"), dnn.Desc((64, 64, 3, 3), dnn.bf16)
    conv = dnn.Convolution(hardware.HOPPER, src, weights)
    tiles = [planned.plan.tunings[0] for planned in script["contenders"](conv.op, hardware.HOPPER, 1)]
    assert tiles[0] == conv.plan.tunings[0]
    assert sorted(tile[:-1] for tile in tiles) == sorted({tile[:-1] for tile in conv.plan.candidates})


def test_it_times_a_problem_and_logs_it(script, host, tmp_path, capsys):
    log = tmp_path / "tiles.jsonl"
    script["main"](["--engine", "host", "--log", str(log), "mb1_ic8oc8_ih8kh3ph1"])
    (line,) = map(json.loads, log.read_text().splitlines())
    assert line["us"][0] > 0 and line["words"].split()[1] in capsys.readouterr().out
