"""`gpudnn bench --survey`."""

import json
import shlex
from dataclasses import replace

import hardware
import pytest

import gpudnn as dnn
from gpudnn.tools.cli import clocks, main, survey
from gpudnn.tools.cli.bench import Result, Rival
from gpudnn.tools.cli.cases import read_cases
from gpudnn.tools.cli.options import parse
from gpudnn.tools.cli.peers import installed
from gpudnn.tools.kinds import KIND_OF_OP, KINDS

CPU, GPU = dnn.Engine("host").device, hardware.HOPPER.device


def drawn(words, device=CPU):
    return list(survey.cases(parse(["bench", "--survey", *words.split()]), device))


@pytest.mark.parametrize("device", [CPU, GPU], ids=["cpu", "gpu"])
def test_it_covers_every_op_and_size_and_its_words_reproduce_each_problem(device):
    cases = drawn("3 --count 500", device)
    assert {case.kind.name for case in cases} == set(KINDS)
    assert {type(case.op) for case in cases} == set(KIND_OF_OP)
    sizes = sorted(next(iter(case.op.tensors.values())).size for case in cases)
    assert sizes[10] < 1000 and sizes[-10] > (2**24 if device.is_gpu else 2**21)
    for case in cases[:80]:
        assert next(read_cases(parse(["bench", *case.words]))).op == case.op


def test_a_filter_keeps_the_problems_of_the_seed():
    pools = [case.words for case in drawn("7 --count 60") if case.kind.name == "pool"]
    assert pools == [case.words for case in drawn(f"7 pool --count {len(pools)}")]
    assert pools != [case.words for case in drawn(f"8 pool --count {len(pools)}")]
    assert {case.op.src.dtype for case in drawn("7 softmax gnorm --count 9 --dtype bf16")} == {dnn.bf16}
    assert dnn.f64 not in {case.op.src.dtype for case in drawn("7 softmax --count 40", replace(CPU, has_f64=False))}
    assert min(case.op.src.size for case in drawn("7 eltwise --count 20 --min-elements 4000000")) > 2**20


def test_torch_is_a_peer_for_every_op_that_it_has():
    pytest.importorskip("torch")
    functions = installed(["torch"], dnn.Engine("host"))["torch"].FUNCTIONS
    assert {op.name for op in KIND_OF_OP} - functions.keys() == {"zero_pad", "min_pool"}


def test_the_worst_come_first(host):
    (case,) = drawn("1 softmax --count 1")

    def result(error=0, bandwidth=1, **rivals):
        rivals = {name: Rival("", seconds) for name, seconds in rivals.items()}
        return Result(case, host, "any", error, 0, None if error else 1, 1, 0, bandwidth, None, rivals)

    ranked = [
        result(error=1),
        result(torch=3, onnx=0.5),
        result(torch=1),
        result(torch=2),
        result(bandwidth=9),
        result(),
    ]
    assert survey.worst_first(ranked[::-1]) == ranked
    standing = survey.summary(ranked)["all"]
    assert [standing[key] for key in ("problems", "median", "share_slow", "worst")] == [6, 1, 1 / 3, 0.5]


def test_a_survey_lists_commands_that_run(host, capsys, monkeypatch):
    monkeypatch.setitem(survey._BOUNDS, False, survey._Bounds(9, 20, 5))
    words = "bench --survey 2 matmul pad --count 2 --dtype f32 --engine host --peers none --seconds 0"
    assert main(words.split()) == 0
    out = capsys.readouterr().out
    assert "GFLOP/s in f32" in out and out.endswith("2 ok\n")
    command = next(line.partition("gpudnn ")[2] for line in out.splitlines() if "gpudnn bench matmul" in line)
    assert main([*shlex.split(command), "--peers", "none", "--seconds", "0", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["results"][0]["function"] == "matmul"


def test_short_calls_in_a_row_share_a_wait(monkeypatch):
    events = []
    monkeypatch.setattr(clocks, "_ROW", 1e3)
    clocks.wall_times({"": lambda: events.append("call")}, lambda: events.append("wait"), 0, is_queued=True)
    assert events[-52:] == ["wait", *["call"] * 50, "wait"]
