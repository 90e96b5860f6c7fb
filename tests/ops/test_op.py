"""An operation is a frozen value, which knows its results and needs no engine."""

import dataclasses
import inspect
import pickle

import hardware
import numpy as np
import pytest

import gpudnn as dnn
from gpudnn import Desc, ops, post
from gpudnn.planning.planner import IMPLEMENTATIONS, plan
from gpudnn.planning.primitive import Primitive

SRC, WEIGHTS = Desc((2, 8, 9, 9), dnn.bf16, "nhwc"), Desc((16, 8, 3, 3), dnn.bf16)


def test_an_op_knows_its_tensors_and_numbers():
    op = ops.Convolution(SRC, WEIGHTS, stride=2, post=[post.add(Desc((16, 1, 1))), post.clip(0, 6.5)])
    assert list(op.tensors) == ["src", "weights", "post[0]", "dst"]
    assert op.tensors["dst"] == Desc((2, 16, 4, 4), dnn.f32, "nhwc")
    assert op.numbers == {"post[1]": 0, "post[1][1]": 6.5}


def test_an_op_is_frozen_and_keeps_no_list_of_its_caller():
    padding, chain = [1, np.int64(2)], [post.relu()]
    op = ops.Convolution(SRC, WEIGHTS, padding=padding, post=chain)
    padding[0], chain[0] = 5, post.tanh()
    assert op == ops.Convolution(SRC, WEIGHTS, padding=(1, 2), post=(post.relu(),)) == pickle.loads(pickle.dumps(op))
    with pytest.raises(dataclasses.FrozenInstanceError):
        op.stride = 2


def test_ops_tell_apart_the_numbers_that_python_calls_equal():
    assert len({ops.Binary("div", SRC, number) for number in (0, False, 0.0, -0.0, 0.0)}) == 4


def test_planning_is_pure():
    op = ops.Convolution(SRC, WEIGHTS, post=[post.mul(0.5)])
    first, second = (plan(op, hardware.HOPPER.device).plan.launches for _ in range(2))
    assert first and first == second == plan(op.with_operands({"post[0]": 0.75}), hardware.HOPPER.device).plan.launches


@pytest.mark.parametrize("kind", [kind for kind in IMPLEMENTATIONS if hasattr(dnn, kind.name)], ids=lambda x: x.name)
def test_a_function_and_its_primitive_class_take_the_arguments_of_their_op(kind):
    def spelt(callable_):
        parameters = inspect.signature(callable_).parameters.values()
        shared = [x for x in parameters if x.name not in ("engine", "tune", "dst", "out", "tensor", "post", "impl")]
        return [x.name for x in shared if x.kind != x.KEYWORD_ONLY], {x.name: x.default for x in shared}

    primitive = getattr(dnn, kind.__name__)
    assert issubclass(primitive, Primitive) and primitive.kind is kind
    if kind is not ops.ZeroPad:
        assert spelt(getattr(dnn, kind.name)) == spelt(primitive)
