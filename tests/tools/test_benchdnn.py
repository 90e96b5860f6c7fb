"""benchdnn's options and files, read as benchdnn reads them."""

import json
from itertools import islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpudnn as dnn
from gpudnn import Desc, bf16, f32, post, s8, u8
from gpudnn.tools.cli import main
from gpudnn.tools.cli.cases import Skip, read_cases
from gpudnn.tools.cli.options import parse
from gpudnn.tools.kinds import KINDS
from gpudnn.tools.kinds.settings import OPTIONS

CONV = "mb2ic4oc6_ih5kh3ph1"


def cases(words):
    return list(read_cases(parse(["compare", *words.split()])))


def op_of(words):
    (case,) = cases(words)
    assert cases(" ".join(case.words))[0].op == case.op
    return case.op


def test_options_hold_for_what_follows_and_lists_multiply(tmp_path):
    (tmp_path / "shapes").write_text("2x3 # 9x9\n4x5_n" + "x" * 5000)
    (tmp_path / "test_eltwise_mine").write_text(
        "--skip-impl=ref,jit --dt=f32,bf16 --alg=tanh, \\\n  exp\n--batch=shapes\n"
        "--reset 6x7\n--match=^4 --batch=shapes"
    )
    found = [(x.op.src.shape, x.op.src.dtype, x.op.post[0].name) for x in cases(str(tmp_path / "test_eltwise_mine"))]
    listed = [(shape, dtype, alg) for shape in [(2, 3), (4, 5)] for dtype in (f32, bf16) for alg in ("tanh", "exp")]
    assert found == [*listed, ((6, 7), f32, "relu"), ((4, 5), f32, "relu")]


def test_the_command_s_own_options_outlast_a_reset(tmp_path):
    (tmp_path / "file").write_text(f"--reset --mb=8 --dt=bf16 {CONV}")
    assert op_of(f"conv {tmp_path}/file").src == Desc((8, 4, 5, 5), bf16, "nhwc")
    assert op_of(f"conv {tmp_path}/file --mb 1 --dtype f16").src == Desc((1, 4, 5, 5), dnn.f16, "nhwc")


def test_an_option_that_is_set_twice_holds_in_order():
    assert [case.op.name for case in cases("pool --alg=max ic1iw2kw1 --alg=avg_p ic1iw2kw1")] == [
        "max_pool",
        "avg_pool",
    ]


def test_a_quantized_convolution():
    attributes = "--attr-scales=src:common:0.25+wei:per_oc+dst:common:2 --attr-zero-points=src:per_dim_1+dst:common:-3"
    op = op_of(f"--conv --dt=u8:s8:s8 --stag=abx --dtag=aBx8b --wtag=xba {attributes} {CONV}")
    assert op.quant == dnn.Quant(0.25, Desc((6,)), 2, Desc((4,), dnn.s32), -3)
    assert (op.src, op.weights, op.bias) == (Desc((2, 4, 5, 5), u8), Desc((6, 4, 3, 3), s8, "hwio"), Desc((6,)))
    assert op.tensors["dst"] == Desc((2, 6, 5, 5), s8, "nChw8c")


def test_post_ops_have_prefixes_zero_defaults_and_scales():
    chain = "eltwise_linear:2+logistic:0:0:2.5+binary_add:bf16:per_oc+sum:1e+1:0:f32+swish+mul:f32:3:ab:9x1"
    assert op_of(f"--matmul --attr-post-ops={chain} 3x4:4x5").post == (
        *(post.linear(2, 0), post.logistic(), post.mul(2.5), post.add(Desc((1, 5), bf16))),
        *(post.sum(10.0), post.swish(0), post.mul(Desc((3, 5), strides=(9, 1)))),
    )


def test_what_is_not_given_has_benchdnn_s_default():
    assert op_of("--pool ic4ih6kh2").tensors == {
        "src": Desc((2, 4, 6, 6)),
        "dst": Desc((2, 4, 5, 5)),
        "indices": Desc((2, 4, 5, 5), dnn.s64),
    }
    assert op_of("--binary --sdt=u8:s8 --alg=GE 2x3:2x1").tensors["dst"].dtype is f32
    assert op_of("--lnorm 2x3").eps == 1 / 16 and op_of("--bnorm --flags=GR ic3eps0.5").eps == 0.5
    assert op_of("--matmul --bia-dt=f32 2x3x4:1x4x5").bias.shape == (1, 3, 1)


def test_a_deconvolution_s_weights_have_their_outputs_first():
    op = op_of("--deconv --wtag=Acdb8a --dir=FWD_I ic4oc6_ih5kh4sh2ph1")
    assert (op.weights, op.tensors["dst"].shape) == (Desc((4, 6, 4, 4), f32, "Bcda8b"), (2, 6, 10, 10))


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        (f"--conv --attr-post-ops=relu+dw:k3s1p1 {CONV}", "no such post-op"),
        (f"--conv --dt=u8:s8:u8 --attr-post-ops=sum:1:0:s8 {CONV}", "as another type"),
        (f"--conv --dt=u8:s8:u8 --attr-zero-points=wei:common:1 {CONV}", "for wei"),
        (f"--conv --dir=BWD_D --attr-post-ops=relu {CONV}", "takes no --attr-post-ops"),
        ("--conv ic1oc1ih9oh1kh1", "negative padding"),
        ("--matmul --attr-scales=wei:per_ocic:f16:2x1 4x4:4x4", "groups of elements"),
        ("--matmul --attr-scales=src:1 4x4:4x4", "mask 1"),
        ("--matmul --encoding=csr+0.9:: 4x4:4x4", "nothing like '--encoding'"),
        ("--softmax --dir=BWD_D 4x4", "no direction"),
        ("--lnorm --flags=G 4x4", "not G"),
        ("--reduction --alg=norm_lp_sum --p=3 4x4:1x4", "not 3"),
        ("--resampling ic1iw6ow4", "whole factor"),
        ("--eltwise --dir=BWD_D --alg=tanh_dst 4", "its source"),
        ("--eltwise --tag=abcd 4x4", "names 4 axes"),
    ],
)
def test_a_problem_is_skipped_sooner_than_changed(words, reason):
    (skip,) = cases(words)
    assert isinstance(skip, Skip) and reason in skip.reason


@pytest.mark.parametrize(
    "words",
    [
        f"--conv --dt=u8:s8:u8 --attr-scales=src:common:0.5+wei:per_oc --attr-zero-points=src:per_dim_1 {CONV}",
        "--matmul --strides=9x1::7x1 --wtag=any 3x4:4x5",
        "--eltwise --inplace=true --alg=elu --alpha=2 --tag=aBx8b 2x3x4",
        "--reduction --alg=norm_lp_max --p=2 --eps=3 4x5:4x1",
        "--deconv --dir=BWD_W ic4oc6_iw5kw2sw2",
    ],
)
def test_it_runs(words, host, capsys):
    assert main(["compare", *words.split(), "--mode=C", "-v1", "--engine", "host"]) == 0
    assert capsys.readouterr().out.endswith("1 ok\n")


def test_skips_are_counted_and_a_command_of_nothing_else_fails(tmp_path, host, capsys):
    (tmp_path / "file").write_text("--dir=FWD_I,BWD_D 5x4 --dir= 99999x99999")
    assert main(["compare", "softmax", str(tmp_path / "file"), "--engine", "host", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert [result["status"] for result in report["results"]] == ["ok"]
    assert [skip["words"][-1] for skip in report["skipped"]] == ["5x4", "99999x99999"]
    assert main(["compare", "--softmax", "--dt=f33", "5x4", "--engine", "host"]) == 2


def test_a_large_file_is_read_lazily_and_sampled_evenly(tmp_path):
    numbers = ",".join(map(str, range(1, 1001)))
    (tmp_path / "file").write_text(f"--alg=linear --alpha={numbers} --beta={numbers} " + "2 3 " * 500)
    words = ["compare", "eltwise", str(tmp_path / "file")]
    assert [case.op.post[0].operands for case in islice(read_cases(parse(words)), 2)] == [(1, 1), (1, 2)]
    drawn = [case.op for case in read_cases(parse([*words, "--sample", "40"]))]
    assert len(set(drawn)) == 40 and {op.src.shape for op in drawn} == {(2,), (3,)}
    assert min(op.post[0].operands[0] for op in drawn) < 200 < 800 < max(op.post[0].operands[0] for op in drawn)


ATOMS = """f32 u8 s4 bf16 any undef abx axb ab aBx8b 0 1 2 -1 0.5 1e999 nan 99999999999999999999 1x1 2x0 common per_oc
src wei dst sum add relu prelu clip pow max select argmax norm_lp_sum linear BWD_D BWD_WB true GCH M ² ٣"""
atoms = st.sampled_from(ATOMS.split())
values = st.lists(st.tuples(atoms, st.sampled_from(":::+,")).map("".join), max_size=4).map(lambda x: "".join(x)[:-1])
options = st.builds("--{}={}".format, st.sampled_from([*OPTIONS, "match"]), values)
descriptors = st.sampled_from(
    [x for kind in KINDS.values() for x in kind.small] + ["0", "0:0", "1:1:1", "ic0", "ic0iw0ow0"]
)


@settings(max_examples=300, derandomize=True, database=None, deadline=None)
@given(kind=st.sampled_from(list(KINDS)), given_options=st.lists(options, max_size=3), other=descriptors)
def test_any_options_give_cases_or_a_value_error(tmp_path_factory, kind, given_options, other):
    path = tmp_path_factory.getbasetemp() / "fuzzed options"
    path.write_text(" ".join([*given_options, KINDS[kind].small[0], other]), encoding="utf-8")
    try:
        assert all(case.words for case in read_cases(parse(["compare", kind, str(path)])))
    except ValueError as error:
        assert len(str(error)) < 600
