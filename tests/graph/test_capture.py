"""`dnn.capture`: a replay gives what the calls would, in less memory."""

import numpy as np
import pytest

import gpudnn as dnn
from gpudnn import post

X = np.arange(32 * 32, dtype=np.float32).reshape(32, 32)


def add(a, b, **keywords):
    return dnn.binary("add", a, b, **keywords)


def assert_equal(got, want):
    np.testing.assert_array_equal(dnn.to_numpy(got), want, strict=True)


def test_a_replay_equals_the_calls_on_new_inputs(engine):
    random = np.random.default_rng(0)
    w, *images = (engine.array(random.normal(size=(16, 16, n, n)).astype(np.float32)) for n in (3, 8, 8, 8))

    def net(x):
        y = dnn.conv(x, w, padding=1, post=[post.add(x), post.relu()])
        return dnn.max_pool(dnn.conv(y, w, padding=1, post=[post.add(x), post.relu()]), (2, 2))

    captured = dnn.capture(net, images[0])
    results = [captured(x) for x in images]
    for x, result in zip(images, results, strict=True):
        assert type(result) is type(x)
        assert_equal(result, dnn.to_numpy(net(x)))


def test_replay_runs_from_inputs_to_outputs(engine):
    x = engine.array(X)
    captured = dnn.capture(lambda a, b: (add(a, b), add(a, a)), x, x)
    captured.inputs[1][...] = 1
    captured.replay().wait()
    assert_equal(captured.outputs[0], X + 1)
    assert_equal(captured.outputs[1], X + X)
    assert_equal(x, X)


def test_intermediates_share_memory_unless_both_are_live(host):
    def count(x, keep):
        kept = x = add(x, 1)
        for _ in range(10):
            x = add(x, 1)
        return add(x, kept if keep else x)

    brief, lasting = (dnn.capture(lambda x, keep=keep: count(x, keep), X) for keep in (False, True))
    assert (brief.nbytes, lasting.nbytes) == (2 * X.nbytes, 3 * X.nbytes)
    assert_equal(brief(X), 2 * X + 22)
    assert_equal(lasting(X), 2 * X + 12)


def test_what_depends_on_constants_alone_is_computed_once(engine):
    constant = engine.array(X)
    captured = dnn.capture(lambda x: add(add(add(x, 1), 1), add(add(constant, 1), 1)), constant)
    constant[...] = 0
    for _ in range(2):
        assert_equal(captured(constant), X + 4)


def test_out_may_overwrite_an_intermediate(engine):
    constant = engine.array(X)

    def function(x):
        total = add(constant, 1)  # a constant at first, but each replay must start from it again
        before = add(total, 1)
        add(total, x, out=total)
        return dnn.reorder(total.transpose(), out=total), before

    captured = dnn.capture(function, constant)
    for _ in range(2):
        total, before = captured(constant)
        assert_equal(total, (2 * X + 1).T)
        assert_equal(before, X + 2)


def test_an_intermediate_that_is_updated_in_place_from_constants(host):
    def function(x):
        value = add(X, 1)
        first = add(x, value)
        add(value, 1, out=value)
        return add(first, value)

    captured = dnn.capture(function, X)
    for _ in range(2):
        assert_equal(captured(X), 3 * X + 3)


def test_out_may_be_an_array_that_the_function_closes_over(engine):
    state = engine.array(0 * X)

    def step(x):
        add(state, 1, out=state)
        return add(x, add(state, state))

    captured = dnn.capture(step, engine.array(X))
    assert_equal(state, 0 * X)
    for turn in (1, 2, 3):
        assert_equal(captured(engine.array(X)), X + 2 * turn)


def test_a_call_writes_to_an_argument_as_the_function_would(host):
    x = X.copy()
    captured = dnn.capture(lambda x: add(add(x, 1, out=x), 1), x)
    assert_equal(x, X)
    assert_equal(captured(x), X + 2)
    assert_equal(x, X + 1)


def test_results_may_be_arguments_constants_views_or_repeats(engine):
    constant = engine.array(-X)

    def function(x):
        y = add(x, 1)
        return x, constant, y, y, y.transpose(), y.reshape(-1), add(constant, 1)

    results = dnn.capture(function, constant)(engine.array(X))
    for got, want in zip(results, [X, -X, X + 1, X + 1, X.T + 1, X.ravel() + 1, 1 - X], strict=True):
        assert_equal(got, want)


def test_primitives_and_empty_tensors_are_captured_too(host):
    primitive = dnn.Binary(host, "add", dnn.describe(X), 1)

    def function(x, nothing):
        y = add(x, 1)
        primitive(a=y, dst=y).wait()
        return y, add(nothing, 1)

    y, nothing = dnn.capture(function, X, X[:0])(X, X[:0])
    assert_equal(y, X + 2)
    assert nothing.shape == (0, 32)


def test_explain_lists_each_call(host):
    captured = dnn.capture(lambda x: dnn.reorder(add(x, 1).transpose(), "ab"), X)
    heading, first, second = captured.explain().splitlines()
    assert heading.startswith("2 calls on host")
    assert first.startswith("  0: vector: Binary(a=Desc((32, 32), f32")
    assert second.startswith("  1: transpose: Reorder(")


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: np.sort(x), TypeError, "only gpudnn's functions"),
        (lambda x: x + 1j, TypeError, "only gpudnn's functions"),
        (lambda x: x[np.arange(2)], TypeError, "only gpudnn's functions"),
        (lambda x: x or None, TypeError, "no values"),
        (lambda x: dnn.to_numpy(x), TypeError, "no values"),
        (lambda x: dnn.Engine("host").array(x), TypeError, "no values"),
        (lambda x: dnn.Tensor(dnn.describe(x), x), TypeError, "Placeholder"),
        (lambda x: None, TypeError, "must return an array"),
        (lambda x: {"y": x}, TypeError, "dict"),
        (lambda x: dnn.capture(lambda y: y, x), ValueError, "nested"),
    ],
)
def test_what_cannot_be_recorded_raises(host, function, error, message):
    with pytest.raises(error, match=message):
        dnn.capture(function, X)
    assert_equal(add(X, 1), X + 1)  # and the recording has ended


def test_a_replay_cannot_be_captured(host):
    inner = dnn.capture(lambda x: add(x, 1), X)
    with pytest.raises(ValueError, match="another capture"):
        dnn.capture(inner, X)


def test_a_placeholder_is_of_no_use_after_its_capture(host):
    leaked = []
    dnn.capture(lambda x: leaked.append(x) or x, X)
    with pytest.raises(TypeError, match="capture"):
        add(leaked[0], 1)
    with pytest.raises(TypeError, match="capture"):
        dnn.capture(lambda x: add(x, leaked[0]), X)


def test_a_call_must_match_what_was_captured(host):
    captured = dnn.capture(lambda x: add(x, 1), X)
    assert_equal(captured(X.T), X.T + 1)
    with pytest.raises(ValueError, match=r"\(32, 32\).*\(1, 32\)"):
        captured(X[:1])
    with pytest.raises(TypeError, match=r"f32.*f64"):
        captured(X.astype(np.float64))
    with pytest.raises(TypeError, match="1 arguments, got 2"):
        captured(X, X)
