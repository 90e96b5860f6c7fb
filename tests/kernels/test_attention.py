import hardware
import numpy as np
import pytest
from harness import make_call, stored

import gpudnn as dnn
from gpudnn import Desc, ops, post, reference
from gpudnn.planning import attention as planning
from gpudnn.planning.planner import plan


def tensors(batch, heads, shared, queries, keys, depth, width, dtype=dnn.f32, layout=None):
    random = np.random.default_rng(keys)
    shapes = (batch, heads, queries, depth), (batch, shared, keys, depth), (batch, shared, keys, width)
    return [stored(random.standard_normal(shape), dtype, layout) for shape in shapes]


def mask(*shape):
    return np.random.default_rng(0).random(shape) < 0.6


CALLS = {
    "grouped and causal": lambda: make_call("attention", *tensors(2, 4, 2, 19, 35, 17, 9), causal=True),
    "boolean mask": lambda: make_call(
        "attention", *tensors(2, 2, 2, 35, 2, 16, 16, dnn.f16, "acbd"), mask=stored(mask(2, 1, 35, 2)), dtype=dnn.f16
    ),
    "blocked, added mask": lambda: make_call(
        "attention",
        *tensors(1, 3, 1, 2, 5, 3, 4, layout="nChw8c"),
        mask=stored(np.where(mask(5), 0.5, -np.inf), dnn.f32),
        scale=2,
        post=[post.relu()],
        layout="nChw8c",
    ),
    "no keys": lambda: make_call("attention", *tensors(1, 2, 2, 3, 0, 4, 4)),
}


@pytest.mark.parametrize("name", CALLS)
def test_it_matches_the_reference(request, every_engine, name):
    if (
        every_engine.name in ("sycl:cpu", "sycl:cpu-as-gpu")
        and "causal" not in name
        and not request.config.getoption("--soak")
    ):
        pytest.skip("needs --soak")
    CALLS[name]().check(every_engine)


@pytest.mark.parametrize("rows", [12, 40])
def test_blocks_join_up(host, monkeypatch, rows):
    monkeypatch.setattr(planning, "_SCORES_PER_THREAD", 1)
    monkeypatch.setattr(planning, "_LEAST_ROWS", rows)
    call = make_call(
        "attention", *tensors(2, 4, 2, 19, 15, 4, 4), mask=stored(mask(2, 4, 19, 15)), causal=True, scale=1 / rows
    )
    call.check(host)
    call.check_captured(host)


@pytest.mark.parametrize(
    ("options", "want"), [({"causal": True}, [3, 4.5]), ({"mask": np.array([[1, 1, 0], [0, 0, 0]], bool)}, [4.5, 0])]
)
def test_a_causal_mask_starts_at_the_first_key_and_a_masked_row_is_zero(host, options, want):
    q, k, v = np.zeros((1, 1, 2, 1), "f4"), np.zeros((1, 1, 3, 1), "f4"), np.float32([3, 6, 12]).reshape(1, 1, 3, 1)
    assert dnn.attention(q, k, v, **options).ravel().tolist() == want
    q[0, 0, 0] = np.nan
    assert np.isnan(dnn.attention(q, k, v, **options).ravel()).tolist() == [True, False]


def test_the_reference_agrees_with_torch():
    torch = pytest.importorskip("torch")
    arrays = [x.source for x in tensors(2, 4, 2, 5, 7, 3, 2)]
    function = torch.nn.functional.scaled_dot_product_attention
    for ours, theirs in (
        ({"causal": True}, {"is_causal": True}),
        ({"mask": mask(5, 7)}, {"attn_mask": torch.tensor(mask(5, 7))}),
    ):
        want = function(*map(torch.tensor, arrays), enable_gqa=True, **theirs)
        np.testing.assert_allclose(reference.attention(*arrays, **ours), want.numpy(), atol=1e-12)


def test_memory_is_linear_in_the_length():
    def scratch(length):
        x = Desc((1, 1, length, 64))
        return sum(plan(ops.Attention(x, x, x, causal=True), hardware.HOPPER.device).plan.scratch.values())

    assert scratch(1 << 15) <= 2 * scratch(1 << 14) < (1 << 15) ** 2


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"q": Desc((2, 5, 8))}, ValueError, "batch, heads, length, depth"),
        ({"k": Desc((1, 2, 5, 7))}, ValueError, r"k \(1, 2, 5, 7\)"),
        ({"q": Desc((1, 3, 5, 8))}, ValueError, "must divide"),
        ({"v": Desc((1, 2, 5, 8), dnn.s8)}, TypeError, "s8"),
        ({"mask": Desc((4, 5))}, ValueError, r"\(4, 5\)"),
        ({"mask": Desc((5,), dnn.s64)}, TypeError, "s64"),
        ({"scale": float("nan")}, ValueError, "nan"),
    ],
)
def test_bad_arguments_are_refused(changes, error, words):
    with pytest.raises(error, match=words):
        ops.Attention(**dict.fromkeys("qkv", Desc((1, 2, 5, 8))) | changes)
