"""The reference's reductions and norms, against PyTorch in float64."""

import numpy as np
import pytest

from gpudnn import reference as ref

torch = pytest.importorskip("torch")
F = torch.nn.functional
RNG = np.random.default_rng(0)
X = RNG.normal(1, 2, (3, 6, 4, 5))
T = torch.tensor(X)
PEERS = {
    "sum": torch.sum,
    "mean": torch.mean,
    "max": torch.amax,
    "min": torch.amin,
    "var": torch.var,
    "logsumexp": torch.logsumexp,
    "l1": lambda x, axes, **keep: torch.linalg.vector_norm(x, 1, axes, **keep),
    "l2": lambda x, axes, **keep: torch.linalg.vector_norm(x, 2, axes, **keep),
}


def close(got, want):
    np.testing.assert_allclose(got, want.double().numpy(), rtol=1e-10, atol=1e-12, strict=True)


@pytest.mark.parametrize("axes", [(1,), (-1, 0), (0, 1, 2, 3)])
@pytest.mark.parametrize("op", PEERS)
def test_reductions_over_several_axes(op, axes):
    for keep in (False, True):
        close(ref.reduce(op, X, axes, keepdims=keep), PEERS[op](T, axes, keepdim=keep))


@pytest.mark.parametrize("op", ["prod", "argmax", "argmin", "any", "all"])
def test_reductions_over_one_axis_or_all(op):
    x = X.round()
    x[1, 2:4, 0, 0] = np.nan
    close(ref.reduce(op, x, 1), getattr(torch.tensor(x), op)(1))
    close(ref.reduce(op, x), getattr(torch.tensor(x), op)())


def test_a_variance_takes_a_correction():
    close(ref.reduce("var", X, 2, correction=0.5), T.var(2, correction=0.5))


def test_integer_sums_and_products_are_exact():
    assert ref.reduce("sum", np.array([2**63 - 1] * 3)).item() == 3 * (2**63 - 1)
    assert ref.reduce("l1", np.array([-(2**63), 1])).item() == 2**63 + 1
    assert ref.reduce("prod", np.full(41, -3, np.int8)).item() == -(3**41)


def test_infinities_and_nan():
    x = X * 100
    x[0, 0, 0], x[1, :, 1], x[2, 2, 2] = np.nan, -np.inf, np.inf
    close(ref.log_softmax(x, 1), torch.tensor(x).log_softmax(1))
    close(ref.reduce("logsumexp", x, 1), torch.tensor(x).logsumexp(1))


def test_norms():
    plane, (weight, bias, mean, var) = RNG.normal(size=(2, 4, 5)), RNG.random((4, 6))
    w, b, m, v = map(torch.tensor, (weight, bias, mean, var))
    close(ref.layer_norm(X, *plane, axis=(-2, -1)), F.layer_norm(T, (4, 5), *torch.tensor(plane)))
    close(
        ref.layer_norm(X, weight, bias, axis=1, eps=0.5), F.layer_norm(T.movedim(1, -1), (6,), w, b, 0.5).movedim(-1, 1)
    )
    close(ref.rms_norm(X, plane[0, 0]), F.rms_norm(T, (5,), torch.tensor(plane[0, 0]), 1e-6))
    close(ref.group_norm(X, 2, weight, bias), F.group_norm(T, 2, w, b))
    close(ref.batch_norm(X, mean, var, weight, bias), F.batch_norm(T, m, v, w, b))
    close(ref.batch_norm(X, weight=weight), F.batch_norm(T, None, None, w, training=True))
