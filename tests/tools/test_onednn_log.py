"""Logs of `ONEDNN_VERBOSE=1`."""

import json
import os
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from surroundings import PYTHON

import gpudnn as dnn
from gpudnn import Desc, post
from gpudnn.tools.cli import main
from gpudnn.tools.cli.cases import Skip, read_cases
from gpudnn.tools.cli.options import parse

START = "onednn_verbose,v1,primitive,exec,cpu,"
CONV = (
    "convolution,jit:avx2,forward_inference,src:u8::blocked:acdb::f0 wei:s8:ap:blocked:Acdb8a::f8:zpm1 "
    "bia:undef::undef::: dst:f32:a:blocked:aBcd8b::f0,attr-scratchpad:user attr-scales:src0:0:f32+wei:1:f32 "
    "attr-post-ops:binary_add:f32:2+eltwise_relu:0.5,alg:convolution_direct,"
    "mb1_ic4oc6_ih5oh5kh3sh1dh0ph1_iw5ow5kw3sw1dw0pw1,"
)
OLD_POOL = (
    "dnnl_verbose,1700000000.5,exec,cpu,pooling_v2,jit:avx,backward_data,diff_src_f32::blocked:acb:f0 "
    "diff_dst_f32::blocked:acb:f0 ws_undef::undef::f0,,alg:pooling_avg_exclude_padding,mb2ic3_iw8ow4kw2sw2dw0pw0,0.01"
)


def cases(path, content):
    path.write_text(content, encoding="utf-8")
    return list(read_cases(parse(["compare", str(path)])))


def test_distinct_problems_are_found_among_other_output(tmp_path):
    lines = ["epoch 1 --lr=3 #", f"{START}{CONV}9", "onednn_verbose,v1,info,cpu", f"[rank 0] {START}{CONV}2 loss 0.3"]
    lines += [f"{START}{CONV}1".replace("exec", "create:cache_hit"), OLD_POOL, f"{START}{CONV}1\r", START + CONV[:70]]
    conv, pool, cut, lrn = cases(tmp_path / "log", "\n".join([*lines, f"{START}lrn,any,undef,,,,mb1ic1,1"]))
    assert (conv.logged.calls, conv.logged.seconds) == (3, 0.002)
    assert conv.op.weights == Desc((6, 4, 3, 3), dnn.s8, "Ohwi8o") and conv.op.bias is None
    assert conv.op.quant == dnn.Quant(Desc((1,)), Desc((6,)))
    assert conv.op.post == (post.add(Desc((1, 6, 1, 1))), post.relu(negative_slope=0.5))
    assert conv.op.tensors["dst"] == Desc((1, 6, 5, 5), dnn.f32, "nChw8c")
    assert (pool.op.name, pool.op.count_include_pad, pool.op.diff_dst) == (
        "avg_pool_backward",
        False,
        Desc((2, 3, 4), layout="nwc"),
    )
    assert "cut short" in cut.reason and "'lrn'" in lrn.reason


def test_a_log_may_be_longer_than_a_list_of_problems(tmp_path):
    conv, _ = cases(tmp_path / "log", f"{START}{CONV}1\n" * 20_000 + OLD_POOL)
    assert conv.logged.calls == 20_000


def test_bench_sets_our_time_beside_the_logged_one(host):
    command = [*PYTHON, "-m", "gpudnn", "bench", "-", "--engine", "host", "--peers", "none", "--seconds", "0", "--json"]
    done = subprocess.run(command, input=OLD_POOL, capture_output=True, text=True, check=True)
    (result,) = json.loads(done.stdout)["results"]
    assert result["ratios"]["log"] == pytest.approx(1e-5 / result["seconds"])


@pytest.mark.slow
def test_a_log_from_torch(tmp_path, host, capsys):
    if not pytest.importorskip("torch").backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    script = """if True:
        import torch
        x = torch.randn(2, 8, 10, 10).contiguous(memory_format=torch.channels_last)
        w = torch.randn(8, 8, 3, 3)
        torch.ops.mkldnn._convolution_pointwise(x, w, None, [1, 1], [2, 2], [1, 1], 1, "relu", [], "")
        print("between")
        torch.ops.mkldnn._linear_pointwise(torch.randn(4, 9), torch.randn(5, 9), torch.randn(5), "gelu", [], "tanh")"""
    with open(tmp_path / "log", "w") as log:
        subprocess.run([*PYTHON, "-c", script], env=os.environ | {"ONEDNN_VERBOSE": "1"}, stdout=log, check=True)
    assert main(["compare", str(tmp_path / "log"), "--engine", "host", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    products = [(x["problem"], x["post"]) for x in report["results"] if x["function"] != "reorder"]
    assert products == [("mb2ic8oc8_ih10oh5kh3sh2ph1", ["relu"]), ("4x9:9x5", ["gelu_tanh"])]
    assert not report["skipped"]


@settings(max_examples=200, derandomize=True, database=None, deadline=None)
@given(
    line=st.sampled_from([f"{START}{CONV}1", OLD_POOL]),
    start=st.integers(40, 330),
    length=st.integers(0, 30),
    patch=st.text(",: x0_an\n", max_size=4),
)
def test_a_damaged_line_is_at_worst_skipped(tmp_path_factory, line, start, length, patch):
    damaged = line[:start] + patch + line[start + length :]
    found = cases(tmp_path_factory.getbasetemp() / "damaged", f"{OLD_POOL}\n{damaged}")
    assert not isinstance(found[0], Skip) and len(found) <= 2
