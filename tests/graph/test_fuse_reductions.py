"""Reductions join one another and the elementwise work around them, and borders join their interior's launch."""

import numpy as np
import pytest
from comparing import assert_fused, assert_same, module_of, noise, steps_of
from gpudnn.kernels.elementwise import stencil

import gpudnn as dnn
from gpudnn.graph.schedule import Schedule


def implementations(function, *arrays):
    """Its agreement with the library is checked on the way."""
    return [step.impl for step in steps_of(function, *arrays, tolerance=2e-4)]


@pytest.mark.parametrize(("shape", "axis"), [((37, 50), 1), ((530, 1001), 1), ((3, 2, 200), 0)])
def test_a_row_is_normalized_in_one_kernel(every_engine, shape, axis):
    xp = module_of(every_engine)

    def function(x, scale):
        weights = xp.exp(x - x.max(axis, keepdims=True))
        total = weights.sum(axis)
        return weights / xp.expand_dims(total, axis) * scale, xp.log(total), x.argmax(axis)

    assert implementations(function, *noise(every_engine, shape, shape[-1])) == ["rows"]


def test_a_row_may_be_overwritten_by_its_own_kernel(every_engine):
    def function(x):
        x -= x.mean(1, keepdims=True)
        x /= x.std(1, keepdims=True)

    assert implementations(function, *noise(every_engine, (21, 130))) == ["rows"]


@pytest.mark.parametrize(("shape", "axis"), [((1500, 401), None), ((700, 40), 0)])
def test_a_result_is_stored_while_several_statistics_of_it_are_found(every_engine, shape, axis):
    def function(u, v):
        v[1:] += u[1:] - u[:-1]
        new = v[1:]
        return new.max(axis) - new.min(axis), new.var(axis), (new > 0).sum(axis), new.argmin(axis)

    assert implementations(function, *noise(every_engine, shape, shape)) == ["one_pass"]


def test_dot_products_join_too(host):
    def function(r, image):
        r = r - 0.5 * image
        return r, r @ r / np.dot(r, image)

    assert implementations(function, *noise(host, 100_000, 100_000)) == ["one_pass"]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x - x.sum(1),  # each row needs the sums of them all
        lambda x: x[::-1] - x.sum(1, keepdims=True)[::-1] + x.max(1, keepdims=True),
        lambda x: np.subtract(x, x.mean(1, keepdims=True), out=x[::-1]),
        lambda x: np.add(x[:, 0], x.sum(1), out=x[:, 0]) + x.max(1),
        lambda x: (np.negative(x[1:], out=x[:-1]), x[1:].sum()),
    ],
)
def test_work_that_crosses_the_rows_stays_apart(host, function):
    steps_of(function, *noise(host, (12, 12)))


def test_many_short_running_sums_are_fused(host):
    (x,) = noise(host, (11, 24_000))
    x[3, :2] = np.inf, np.nan
    assert_fused(lambda x: np.cumsum(x * 2, axis=0), x)


def test_compare_knows_joint_reductions(host):
    fused = dnn.fuse(lambda x, y: ((x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True), x.argmax(1) + y[:, 0]))
    report = dnn.compare(fused, *noise(host, (9, 40), (9, 40)), against="reference")
    assert report and [type(call.op).__name__ for call in report.calls] == ["JointReduction"]


@pytest.mark.parametrize("shape", [(1031, 1029), (31, 190, 211)])
def test_the_neighbours_in_a_stencil_share_their_addressing(every_engine, shape, monkeypatch):
    def function(u, v, weights):
        v[..., 1:-1, 1:-1] += (u[..., 2:, 1:-1] - u[..., :-2, 2:]) * weights[1:-1] + u[::-1, ..., 1:-1][..., 1:-1, :]
        return u[2:][..., 1:, 1:] - 2 * u[:-2][..., :-1, :-1] + u[1:-1][..., 1:, 1:]

    found, launch = [], stencil.launch
    monkeypatch.setattr(stencil, "launch", lambda *arguments: found.append(launch(*arguments)) or found[-1])
    steps_of(function, *noise(every_engine, shape, shape, shape[-1]))
    assert len(found) >= 2 and None not in found


def test_borders_share_the_launch_of_their_interior(every_engine, monkeypatch):
    xp, launches, joined = module_of(every_engine), [], Schedule.joined

    def function(u):
        return u + 0.1 * (xp.roll(u, 1, 0) + xp.roll(u, -1, 0) + xp.roll(u, 1, 1) + xp.roll(u, -1, 1))

    monkeypatch.setattr(
        Schedule, "joined", lambda self, each, *rest: launches.extend(each) or joined(self, each, *rest)
    )
    (u,) = noise(every_engine, (300, 290))
    assert_same(dnn.fuse(function)(u), function(u))
    assert len(launches) == 1
