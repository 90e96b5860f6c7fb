"""`benchmarks/tiles.py` times the tiles that compete for a problem, and `fit_tiles.py` fits a model to the times."""

import json
import runpy
from pathlib import Path

import hardware
import pytest
from gpudnn.kernels.gemm.tensor_core_f64.tuning import TILES, Costs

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


def test_a_fit_finds_the_cost_that_the_times_were_made_with(tmp_path):
    pytest.importorskip("scipy")
    fit, log = runpy.run_path(str(SCRIPT.with_name("fit_tiles.py"))), tmp_path / "tiles.jsonl"
    tiles = [["DoubleTile", *tile] for tile in TILES]
    lines = ({"words": f"matmul {n}x{n}:{n}x{n}", "tiles": tiles, "us": [1] * len(tiles)} for n in (300, 1000, 3000))
    log.write_text("\n".join(map(json.dumps, lines)))
    slower = Costs(product=2 * Costs().product)
    data = [x._replace(times=x.predicted(slower)) for x in fit["samples"]("DoubleTile", [log])]
    assert fit["fitted"](data, 20).product == pytest.approx(slower.product, rel=0.1)
