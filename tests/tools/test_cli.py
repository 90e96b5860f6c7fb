"""The command line, on the host engine and tiny problems."""

import json
import math
import platform
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from gpudnn.host_fallback.threads import Team
from surroundings import PYTHON, python

import gpudnn as dnn
from gpudnn.planning.primitive import Primitive
from gpudnn.runtime.engine import Engine
from gpudnn.tools.cli import main, measure, trial
from gpudnn.tools.cli.cases import read_cases
from gpudnn.tools.cli.lines import read_problems
from gpudnn.tools.cli.options import parse
from gpudnn.tools.cli.suites import SUITES
from gpudnn.tools.notation.attributes import parse_post

CONV, POOL, BINARY = "mb5ic4oc6_ih7kh3sh2ph1", "mb5ic4_ih7kh3sh2ph1", "5x4x3x3:1x4"
PROBLEMS = [
    f"{CONV} --post add:f32:per_tensor+relu",
    f"{CONV} --dir BWD_D",
    f"g2{CONV} --dir BWD_W",
    f"g2{CONV} --dir BWD_WB",
    f"{POOL} --dir FWD_D",
    f"{POOL} --dir BWD_D",
    f"{POOL} --alg avg_np --dir BWD_D",
    f"{BINARY} --alg mul --post sum+clip:0:1",
    "eltwise 5x4x3x3 --alg swish",
    "reorder 5x4x3x3 --layout abx:axb --dtype f32:bf16",
]
MORE_PROBLEMS = [
    "deconv g2mb5ic4oc6_ih4oh8kh3sh2ph1 --post relu",
    "matmul 5x7:7x6 --bia-dt f32 --post add:f32:per_oc+gelu_erf",
    "matmul 5x7:7x6 --dtype u8:s8:u8 --attr-scales src:common:0.125+wei:per_oc+dst:common:4",
    f"{CONV} --dtype u8:s8:f32 --attr-scales wei:common:0.5 --attr-zero-points src:common:3 --post relu",
    "matmul 5x2x3x7:5x1x7x6",
    f"{BINARY} --alg select",
    "eltwise 5x4x3x3 --alg tanh --dir BWD_D",
    "pool mb5ic4_iw7kw3sw2pw1 --dir BWD_D",
    "reduction 5x4x3x3:5x1x3x3 --alg argmax",
    "reduction 5x4x3x3:1x4x1x1 --alg l2",
    "softmax 5x4x3x3 --layout axb",
    "softmax 5x4 --alg logsoftmax --axis 0",
    "lnorm 5x4x3x3 --axis 1",
    "lnorm 5x9 --flags CM",
    "gnorm g2mb5ic4ih3",
    "bnorm mb5ic4ih3 --flags GCHR",
    "bnorm mb5ic4ih3 --flags CH",
    "concat 5x4x3:5x2x3 --layout axb",
    "pad 5x4x3x3:0x0x1x2:0x0x2x0 --alg reflect",
    "attention 5x2x3x4:5x1x6x4:5x1x6x2 --flags C",
    "take 5x7x3:9 --axis 1",
    "resampling mb5ic4_ih6oh4 --alg linear --flags S",
]


@pytest.fixture
def gpudnn(capsys):
    def run(words):
        return main(words.split()), *capsys.readouterr()

    return run


def case_of(words):
    (case,) = read_cases(parse(["compare", *words.split()]))
    return case


def test_the_module_runs_quietly():
    command = [*PYTHON, "-m", "gpudnn", "compare", BINARY, "--engine", "host"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.endswith("1 ok\n")


def test_devices_lists_every_engine(gpudnn):
    status, out, err = gpudnn("devices")
    assert (status, err) == (0, "")
    assert {line.split()[0] for line in out.splitlines()} == {"sycl:gpu", "cuda", "sycl:cpu", "host"}


def test_cache_counts_and_clears_only_kernels(gpudnn, tmp_path, monkeypatch):
    monkeypatch.setenv("GPUDNN_CACHE_DIR", str(tmp_path))
    (tmp_path / "kernels").mkdir()
    for name in ("a.kernel", "b.kernel", "notes"):
        (tmp_path / "kernels" / name).write_text("x")
    assert " 2 kernels" in gpudnn("cache")[1]
    assert " 0 kernels" in gpudnn("cache --clear")[1]
    assert (tmp_path / "kernels" / "notes").exists()


@pytest.mark.parametrize(
    "words",
    [
        *PROBLEMS,
        f"{CONV} --dtype u8 --layout aBx8b:any:axb",
        f"{BINARY} --alg eq --dtype s8:bf16 --layout aBx8b:abx",
        "zeropad 5x3x2",
        "reorder 3x5 --dtype f32:s4",
        "0x4:1x4",
    ],
)
def test_compare_passes(gpudnn, words):
    status, out, err = gpudnn(f"compare {words} --engine host --json")
    assert (status, err) == (0, "")
    assert [result["status"] for result in json.loads(out)["results"]] == ["ok"]


@pytest.mark.parametrize("command", ["compare", "bench --call primitive --peers none"])
def test_a_primitive_that_writes_nothing_is_wrong_and_not_timed(gpudnn, monkeypatch, command):
    monkeypatch.setattr(Primitive, "__call__", lambda self, **arrays: None)
    status, out, _ = gpudnn(f"{command} {BINARY} --engine host --json")
    (result,) = json.loads(out)["results"]
    assert (status, result["status"], result["error"], result["seconds"]) == (1, "wrong", None, None)


@pytest.mark.parametrize("image", [0, 2, 4])
def test_sampling_sees_the_first_middle_and_last_image(monkeypatch, image):
    monkeypatch.setattr(trial, "_SAMPLED_FROM", 0)
    case, engine = case_of(BINARY), dnn.Engine("host")
    work = trial.Trial(case, case.primitive(engine), may_sample=True)
    a, b = work.inputs(engine, engine.library).values()
    assert np.array_equal(a[1], a[3])
    result = a + b
    assert work.error(result) == 0
    result[image, -1, -1, -1] += 1
    assert work.error(result) > work.tolerance()


@pytest.mark.parametrize(
    ("words", "call"),
    [*((words, "function") for words in PROBLEMS + MORE_PROBLEMS), (PROBLEMS[0], "primitive"), (PROBLEMS[-2], "out")],
)
def test_bench_checks_and_times_torch_too(monkeypatch, words, call):
    pytest.importorskip("torch")
    monkeypatch.setattr(trial, "_SAMPLED_FROM", 0)
    (result,) = measure(f"bench {words} --call {call} --engine host --peers torch --seconds 0".split())
    assert (result.status, result.notes, set(result.ratios)) == ("ok", [], {"copy", "torch"})


@pytest.mark.parametrize("words", [PROBLEMS[0], f"{POOL} --alg avg_np --layout nchw"])
@pytest.mark.parametrize(("peer", "package"), [("onnx", "onnxruntime"), ("openvino", "openvino")])
def test_bench_times_the_runtimes_of_onnx(words, peer, package):
    pytest.importorskip(package)
    (result,) = measure(f"bench {words} --engine host --peers {peer} --seconds 0".split())
    assert (result.notes, set(result.rivals)) == ([], {peer})


@pytest.mark.parametrize("call", ["function", "out", "primitive"])
def test_threads_reach_every_kind_of_call(monkeypatch, call):
    used, run = set(), Team.run
    monkeypatch.setattr(Team, "run", lambda team, *rest: used.add(team) or run(team, *rest))
    measure(f"bench {BINARY} --call {call} --engine host --threads 3 --peers none --seconds 0".split())
    assert used == {Engine("host", threads=3).team}


def test_a_peer_that_computes_something_else_does_not_count():
    pytest.importorskip("torch")
    words = "bench eltwise 5x4x3x3 --alg swish:3 --engine host --peers torch --seconds 0"
    (result,) = measure(words.split())
    assert (result.rivals, result.notes) == ({}, ["torch eager is left out: it disagrees with the reference"])


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is glibc that gives large blocks back")
def test_a_peer_does_not_pay_for_fresh_pages():
    script = """
        import resource
        from gpudnn.tools.cli.clocks import wall_times

        faults = []

        def peer():
            b"x" * (48 << 20)
            faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt)

        wall_times({"peer": peer}, lambda: None, seconds=float(sys.argv[1]))
        print(faults[-1] - faults[-2])
    """
    assert int(python(script, 0.01)) < int(python(script, 0)) / 4


def test_a_name_in_a_chart_stays_text(gpudnn, tmp_path):
    pytest.importorskip("matplotlib")
    name, chart = r"$\nonsense$<b>", tmp_path / "chart.svg"
    status, _, err = gpudnn(f"bench {BINARY}_n{name} --engine host --peers none --seconds 0 --plot {chart}")
    assert (status, err) == (0, "")
    assert r"$\nonsense$&lt;b&gt;" in chart.read_text()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("", "required"),
        ("compare nonsense", "neither a file nor"),
        ("compare pool resnet50", "suite resnet50: "),
        ("compare eltwise 3x", "expected one shape"),
        ("compare --engine tpu", "'tpu'"),
        ("compare --mb 0", "above 0"),
        ("compare --dtype float", "'float' is not a type"),
        ("compare --dtype f32:f32:f32:f32", "4 parts"),
        (f"compare {CONV} --layout ncw", "names 3 axes"),
        (f"compare {CONV} --post rulu", "post-op 'rulu'"),
        (f"compare {CONV} --post clip:0", "expected clip:LOW:HIGH"),
        (f"compare {CONV} --post relu:x", "'x' is not a number"),
        (f"compare {CONV} --post add:f32:sometimes", "MASK"),
        (f"compare {CONV} --post relu --dir BWD_D", "no --post"),
        (f"compare {CONV} --engine host --impl best", "impl='best'"),
        (f"compare {CONV} --engine host --impl depthwise", "declined every problem"),
        (f"compare {POOL} --dir BWD_W", "no direction BWD_W"),
        (f"compare {POOL} --alg add", "not a pooling"),
        (f"compare {BINARY} --engine host --alg avg_p", "not a binary op"),
        (f"compare {BINARY} --engine host --mb 50000000", "too many to check"),
        ("bench --plot chart.doc", "expected one of .png"),
        ("bench --peers jax", "'jax'"),
    ],
)
def test_bad_input_gets_one_line(gpudnn, words, cause):
    status, _, err = gpudnn(words)
    assert status == 2
    assert cause in err
    assert err.count("\n") == 1


def test_post_ops_follow_benchdnn():
    shape = (2, 3, 4, 5)
    assert parse_post(
        "sum:0.5+pow:2:3+relu:0.1+add:s8:per_oc+mul:f32:15+prelu+div:-4", dnn.Desc(shape, layout="nhwc")
    ) == (
        dnn.post.sum(0.5),
        dnn.post.pow(3, scale=2),
        dnn.post.relu(negative_slope=0.1),
        dnn.post.add(dnn.Desc((1, 3, 1, 1), dnn.s8)),
        dnn.post.mul(dnn.Desc(shape, dnn.f32, "nhwc")),
        dnn.post.prelu(dnn.Desc((1, 1, 1, 1))),
        dnn.post.div(-4),
    )


def test_images_are_channels_last_unless_a_layout_is_given():
    assert case_of(f"{CONV} --dir BWD_D").op.diff_dst == dnn.Desc((5, 6, 4, 4), layout="nhwc")
    assert case_of("ic1oc4ih5kh1").op.tensors["dst"] == dnn.Desc((2, 4, 5, 5), layout="nhwc")
    assert case_of(f"{CONV} --dir BWD_D --layout nchw").op.diff_dst == dnn.Desc((5, 6, 4, 4))
    assert case_of(f"{CONV} --layout nchw:any").op.weights.is_any


def test_resizing_keeps_padding_and_broadcasts():
    assert str(case_of("ic3oc8_ih224kh7sh2ph3 --mb 1 --max-size 21").problem) == "mb1ic3oc8_ih20oh10kh7sh2ph3"
    assert str(case_of("ic3_ih7kh7 --max-size 2").problem) == "mb2ic3_ih7oh1kh7ph0"
    assert str(case_of("8x64x50x1:1x64x50x9 --mb 2 --max-size 4").problem) == "2x64x4x1:1x64x4x4"


@pytest.mark.parametrize(("suite", "count"), [("resnet50", 23), ("resnet50-3x3", 7), ("other", 20)])
def test_suites_have_distinct_layers(suite, count):
    assert len({replace(problem, name="") for problem in read_problems([suite])}) == count == len(SUITES[suite])


def test_the_resnet50_suite_adds_up_to_the_network():
    """torchvision counts 4.089 billion multiplications, of which the classifier has 2048 by 1000."""
    blocks, total = {"2": 3, "3": 4, "4": 6, "5": 3}, 2048 * 1000
    for layer in read_problems(["resnet50"]):
        stage, _, role = layer.name.removeprefix("resnet50:res").partition("_")
        count, is_first = blocks.get(stage, 1), stage == "2"
        uses = {"reduce": count - 1, "3x3": count - 1 + is_first, "expand": count + is_first}.get(role, 1)
        total += uses * math.prod(layer.dst[1:]) * math.prod(layer.weights[1:])
    assert round(total / 1e9, 3) == 4.089


def test_every_package_is_listed_for_the_wheel():
    tomllib, root = pytest.importorskip("tomllib"), Path(__file__).parents[2]
    settings = tomllib.loads((root / "pyproject.toml").read_text())["tool"]["setuptools"]
    found = {
        ".".join([package, *source.parent.relative_to(root / folder).parts])
        for package, folder in settings["package-dir"].items()
        for source in (root / folder).rglob("*.py")
    }
    assert found == set(settings["packages"])
