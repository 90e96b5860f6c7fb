"""The log of `GPUDNN_VERBOSE=1`, and the commands in it."""

import logging
import os
import re
import shlex
import subprocess

import numpy as np
import pytest
from surroundings import PYTHON

import gpudnn as dnn
from gpudnn import Desc, bf16, f32, ops, post
from gpudnn.runtime.observers import OBSERVERS, observing
from gpudnn.runtime.offline import OfflineEngine
from gpudnn.tools import verbose
from gpudnn.tools.cli import main
from gpudnn.tools.cli.cases import read_cases
from gpudnn.tools.cli.options import parse
from gpudnn.tools.kinds import KIND_OF_OP, spell

PLANNER = OfflineEngine(dnn.Engine("host").toolchain)
LINE = re.compile(r"(\S+) (\w+), compile ([\d.]+) ms, run ([\d.]+) ms: (.*)")
X, W, Y = Desc((2, 8, 9, 7), bf16, "nhwc"), Desc((6, 8, 3, 2), bf16, "hwio"), Desc((2, 6, 4, 6), f32, "nChw8c")
WINDOW = {"stride": (2, 1), "padding": ((1, 0), (0, 0))}
POOLED = Desc((2, 8, 4, 3), bf16, "nhwc")
CHAIN = [
    post.add(Desc((8, 1, 1), dnn.f16)), post.mul(X), post.prelu(Desc((8,))), post.sum(0.5, 2), post.max(-3),
    post.div(1e20), post.min(np.inf), post.pow(3, scale=0.5), post.relu(negative_slope=0.1), post.clip(-np.inf, 6),
    post.gelu_erf(),
]  # fmt: skip


def pasted(command):
    program, *words = shlex.split(command, comments=True)
    assert program == "gpudnn"
    return words


ROWS, CHANNELS = Desc((3, 5, 8), bf16), Desc((8,))
PRIMITIVES = [
    dnn.Convolution(PLANNER, X, W, Desc((6,), bf16), **WINDOW, dst=Y, math="fast", post=[post.relu()]),
    dnn.Convolution(PLANNER, X, Desc((4, 2, 2, 1, 1), bf16), dilation=2, padding=1, impl="general"),
    dnn.ConvolutionBackwardData(PLANNER, Y, W, X.shape, **WINDOW, dst=X),
    dnn.ConvolutionBackwardWeights(PLANNER, X, Y, W.shape, **WINDOW),
    dnn.ConvolutionBackwardWeights(PLANNER, X, Y, W.shape, **WINDOW, with_bias=False),
    dnn.MaxPool(PLANNER, X, (2, 2), ceil_mode=True, return_indices=True),
    dnn.AvgPool(PLANNER, X, (3, 3), padding=1, count_include_pad=False, dtype=f32),
    dnn.MinPool(PLANNER, X, (5, 5), stride=1),
    dnn.MaxPoolBackward(PLANNER, POOLED, POOLED.dense(dnn.s64), X.shape, (2, 2)),
    dnn.AvgPoolBackward(PLANNER, POOLED, X.shape, (2, 2)),
    dnn.Binary(PLANNER, "sub", X, Desc((2, 1, 9, 1), dnn.u8), layout="nchw"),
    dnn.Reorder(PLANNER, X, "nChw16c", dtype=dnn.s4),
    dnn.EltwiseBackward(PLANNER, X, X, post.swish(2)),
    dnn.Eltwise(PLANNER, X, [post.linear(2, -1), post.mul(X)]),
    dnn.Where(PLANNER, Desc((1, 8, 1, 1), dnn.boolean), X, X),
    dnn.ZeroPad(PLANNER, Y),
    dnn.ConvolutionTranspose(PLANNER, X, Desc((8, 5, 3, 2), bf16), Desc((5,)), stride=2, padding=1, output_padding=1),
    dnn.Matmul(PLANNER, ROWS, Desc((1, 8, 4), bf16, "acb"), Desc((1, 1, 4)), post=[post.add(Desc((1, 5, 1)))]),
    dnn.Reduce(PLANNER, "max", X, (0, -1), keepdims=True),
    dnn.Softmax(PLANNER, X, -1),
    dnn.LogSoftmax(PLANNER, X, 1, dtype=f32),
    dnn.LayerNorm(PLANNER, ROWS, Desc((5, 8)), Desc((5, 8)), axis=(1, 2), eps=1e-12),
    dnn.RmsNorm(PLANNER, ROWS, CHANNELS),
    dnn.GroupNorm(PLANNER, X, 4, bias=CHANNELS),
    dnn.BatchNorm(PLANNER, X, CHANNELS, CHANNELS, post=[post.relu()]),
    dnn.Concat(PLANNER, [X, X.dense(f32)], -1),
    dnn.Pad(PLANNER, ROWS, [(0, 0), (1, 2), (3, 0)], value=-1.5),
    dnn.Attention(PLANNER, *[Desc((2, 3, 5, 8))] * 3, mask=Desc((5, 5), dnn.boolean), causal=True),
    dnn.Take(PLANNER, ROWS, Desc((2, 4), dnn.s64), 1),
    dnn.Resize(PLANNER, X, scale=2, mode="cubic", align_corners=True),
]


def test_every_op_with_a_function_has_a_kind_and_is_spelt_here():
    every = {op for op in map(vars(ops).get, ops.__all__) if hasattr(dnn, getattr(op, "name", ""))}
    assert every == set(KIND_OF_OP) == {type(primitive.op) for primitive in PRIMITIVES}


@pytest.mark.parametrize("primitive", PRIMITIVES, ids=lambda primitive: type(primitive).__name__)
def test_the_command_plans_the_same_problem(primitive):
    command = spell(primitive)
    (case,) = read_cases(parse(pasted(command)))
    again = case.primitive(PLANNER)
    assert (type(again), again.descs, again.impl) == (type(primitive), primitive.descs, primitive.impl)
    assert spell(again) == command


def test_post_ops_are_spelt_with_their_operands():
    (case,) = read_cases(parse(pasted(spell(dnn.Eltwise(PLANNER, X, CHAIN)))))
    assert case.op.post == (post.add(Desc((1, 8, 1, 1), dnn.f16)), CHAIN[1], post.prelu(Desc((1, 8, 1, 1))), *CHAIN[3:])


def test_forms_that_the_notation_lacks_are_spelt_by_an_equal_one():
    def read(primitive):
        return next(read_cases(parse(pasted(spell(primitive)))))

    assert read(dnn.Binary(PLANNER, "mul", X, np.float32(2))).op.post == (post.mul(2.0),)
    assert read(dnn.Binary(PLANNER, "mul", X, Desc((7,)))).inputs["b"] == Desc((1, 1, 1, 7))
    grouped = read(dnn.Convolution(PLANNER, X, Desc((6, 4, 3, 3), bf16, "ohwi"), groups=2))
    assert grouped.inputs["weights"] == Desc((2, 3, 4, 3, 3), bf16, "gohwi")


def test_what_the_command_cannot_say_is_owned_up_to():
    conv = dnn.Convolution(PLANNER, X, W, quant=dnn.Quant(2), padding_mode="reflect", post=[post.custom(abs)])
    assert spell(conv).endswith("  # without quant, padding_mode, custom post-ops")
    assert spell(dnn.Reorder(PLANNER, Desc((4,), strides=(2,)))).endswith("# without the strides of src")
    dot = dnn.Matmul(PLANNER, Desc((4,)), Desc((4,)))
    assert spell(dot) == repr(dot)


def test_a_line_for_each_call_pastes_into_the_command(engine, caplog):
    x = engine.array(np.ones((1, 3, 11, 5), np.float32))
    with caplog.at_level(logging.INFO, "gpudnn"), observing(verbose.log):
        for _ in range(2):
            dnn.max_pool(x, (2, 2))
        dnn.capture(lambda x: dnn.max_pool(x, (2, 2)), x)
    first, second = (LINE.fullmatch(message) for message in caplog.messages[:2])
    assert first.group(1, 2, 5) == second.group(1, 2, 5) == (engine.name, "vector", first[5])
    assert float(first[3]) > float(second[3]) == 0
    assert caplog.messages[-1] == f"{engine.name} vector, captured: {first[5]}"
    assert main([*pasted(first[5]), "--engine", engine.name]) == 0


@pytest.mark.skipif("GPUDNN_VERBOSE" in os.environ, reason="the log may be on")
def test_nothing_watches_calls_by_default():
    assert not OBSERVERS.get()


def test_the_variable_logs_every_thread_once(host):
    script = """if True:
        import logging, threading, numpy, gpudnn
        thread = threading.Thread(target=gpudnn.reorder, args=[numpy.ones(3)])
        thread.start()
        thread.join()
        logging.basicConfig(format="mine %(name)s %(message)s")
        gpudnn.reorder(numpy.ones(5))"""
    result = subprocess.run(
        [*PYTHON, "-c", script], env=os.environ | {"GPUDNN_VERBOSE": "1"}, capture_output=True, text=True
    )
    first, second = result.stderr.splitlines()
    assert LINE.fullmatch(first)[5].startswith("gpudnn compare reorder 3 ")
    assert LINE.fullmatch(second.removeprefix("mine gpudnn "))[5].startswith("gpudnn compare reorder 5 ")
