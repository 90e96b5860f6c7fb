"""A capture owns its constants, and either equals its function or refuses it."""

import numpy as np
import pytest

import gpudnn as dnn
from gpudnn import post
from gpudnn.graph import fusion

X = np.arange(4, dtype=np.float32)


def add(a, b, **keywords):
    return dnn.binary("add", a, b, **keywords)


def values(array):
    return dnn.to_numpy(array).tolist()


@pytest.mark.parametrize("groups", [1, 8])
def test_every_constant_stays_as_it_was_at_capture(engine, groups):
    x, w, bias = (engine.array(np.ones(shape, "f4")) for shape in [(1, 8, 9, 9), (8, 8 // groups, 3, 3), 8])
    scale, skip = engine.array(np.full(8, 2, "f4")), engine.array(np.ones((1, 8, 7, 7), "f4"))

    def net(x):
        return dnn.conv(x, w, bias, groups=groups, quant=dnn.Quant(weights_scale=scale), post=[post.add(skip)]), bias

    captured, wanted = dnn.capture(net, x), [values(y) for y in net(x)]
    for constant in (w, bias, scale, skip):
        constant += 100
    assert [values(y) for y in captured(x)] == wanted


def test_a_constant_that_changes_between_two_reads(host):
    def function(x):
        shift = np.zeros(4, "f4")
        y = add(x, shift)
        shift += 10
        return add(y, shift)

    assert values(dnn.capture(function, X)(X)) == values(X + 10)


def test_arguments_may_be_the_capture_s_own_inputs(engine):
    captured = dnn.capture(lambda a, b: dnn.binary("sub", a, b), *[engine.array(X)] * 2)
    a, b = captured.inputs
    a[...], b[...] = 5, 2
    assert values(captured(b, a)) == [-3] * 4


def test_an_argument_that_overlaps_a_written_one_is_refused(host):
    x, state = X.copy(), X.copy()
    captured = dnn.capture(lambda a, b: add(add(a, state, out=a), add(state, b, out=state)), x, x)
    for arguments in [(x, x), (x, x[::-1]), (x, state)]:
        with pytest.raises(ValueError, match="overlaps"):
            captured(*arguments)
    assert values(x) == values(state) == values(X)


def test_placeholders_take_operators_and_indexing(engine):
    def function(x):
        y = dnn.eltwise(x, [post.mul(x != 0), post.add(1)])
        y[1:] += 2 * x[:-1]
        return y[::-1] / 2, (x**2).sum(keepdims=True), x.reshape(2, 2).T.reshape(-1)

    x = engine.array(X - 1)
    assert [*map(values, dnn.capture(function, engine.array(X))(x))] == [*map(values, function(x))]


def test_an_array_that_the_function_makes_starts_anew_on_each_call(engine):
    def function(x):
        total, scratch = engine.array(np.full(4, 10, "f4")), engine.empty(dnn.describe(x))
        add(x, 1, out=scratch)
        add(total, scratch, out=total)
        return add(total, 0), total

    captured = dnn.capture(function, engine.array(X))
    for _ in range(3):
        assert [*map(values, captured(engine.array(X)))] == [values(X + 11)] * 2


def test_parts_of_a_new_array_may_be_written_and_read_as_one(host):
    def function(x):
        both = np.empty(8, "f4")
        add(x, 1, out=both[:4])
        add(x, 2, out=both[4:])
        return add(both, both[::-1])

    captured = dnn.capture(function, X)
    assert values(captured(2 * X)) == values(function(2 * X))


def local_then_numpy(x):
    return add(x, add(x, 1, out=np.zeros(4, "f4")) * 2)


def local_then_number(x):
    return add(x, float(add(x, 1, out=np.zeros(4, "f4"))[1]))


def local_changed_by_numpy(x):
    y = add(x, 1, out=np.zeros(4, "f4"))
    y += 1
    return add(x, y)


STATE = np.zeros(4, "f4")


def state_read_by_numpy(x):
    return add(add(x, STATE * 2), add(STATE, 1, out=STATE))


def state_cleared_by_numpy(x):
    STATE[...] = 0
    return add(x, add(STATE, x, out=STATE))


@pytest.mark.parametrize(
    "function",
    [local_then_numpy, local_then_number, local_changed_by_numpy, state_read_by_numpy, state_cleared_by_numpy],
)
def test_work_on_a_written_array_that_a_replay_would_miss_is_refused(host, function):
    with pytest.raises(TypeError, match="replay would leave out"):
        dnn.capture(function, X)
    assert not STATE.any()


def test_an_out_that_no_kernel_can_write_is_refused(host):
    swapped, fixed = np.zeros(4, ">f4"), np.broadcast_to(np.zeros(4, "f4"), 4)
    with pytest.raises(TypeError, match=">f4"):
        dnn.capture(lambda x: add(add(x, 1, out=swapped), 1), X)
    with pytest.raises(ValueError, match="read-only"):
        dnn.capture(lambda x: add(x, 1, out=fixed), X)


def test_a_capture_follows_tensors_whose_memory_moves(host):
    torch = pytest.importorskip("torch")
    constant, state, x = torch.ones(4), torch.zeros(4), torch.arange(4.0)
    captured = dnn.capture(lambda x: add(add(x, constant), add(state, 1, out=state)), x)
    for tensor in (constant, state, captured.inputs[0], captured.outputs):
        tensor.share_memory_()
    constant += 5
    assert [captured(x).tolist() for _ in range(2)] == [(x + 2).tolist(), (x + 3).tolist()]
    assert state.tolist() == [2] * 4
    state.untyped_storage().resize_(0)
    with pytest.raises(TypeError, match="storage"):
        captured(x)


def test_the_work_of_capturing_grows_in_line_with_the_calls(host):
    import cProfile
    import pstats

    def python_calls(count):
        def chain(x):
            for _ in range(count):
                x = add(add(x, X), x[::-1] * 0)
            return x

        profile = cProfile.Profile()
        profile.runcall(dnn.capture, chain, X)
        return pstats.Stats(profile).total_calls

    python_calls(2)
    assert python_calls(8 * fusion._REACH) < 2.3 * python_calls(4 * fusion._REACH)


def test_computed_indices_are_checked_without_leaving_the_replay(engine, monkeypatch):
    table = engine.array(np.arange(8, dtype="f4"))
    captured = dnn.capture(lambda i: dnn.take(table, i * 2, 0) + 1, engine.array(np.int32([0, 1])))
    monkeypatch.delattr("gpudnn.graph.replay.Replay.in_steps")
    with pytest.raises(IndexError, match="is 8"):
        captured(engine.array(np.int32([1, 4])))
    assert values(captured(engine.array(np.int32([3, -1])))) == [7, 7]
