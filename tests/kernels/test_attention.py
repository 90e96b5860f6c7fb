from itertools import product

import hardware
import numpy as np
import pytest
import xmx_emulator
from gpudnn.kernels.attention.cpu import setup as cpu
from gpudnn.kernels.attention.gpu import setup as gpu
from gpudnn.kernels.attention.tensor_core import setup as tensor_core
from gpudnn.kernels.attention.tensor_core.tuning import Tile
from harness import make_call, stored
from random_attention import attention_call
from test_amx import amx, with_amx  # noqa: F401
from test_tensor_core import interpret  # noqa: F401

import gpudnn as dnn
from gpudnn import Desc, ops, post, reference
from gpudnn.planning.attention import blocks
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


def test_random_calls_match_the_reference(request, every_engine):
    """A soak draws more kernels, and more sizes for each."""
    keys, seeds = (80, 4) if request.config.getoption("--soak") else (1, 2)
    for key, seed in product(range(keys), range(seeds)):
        attention_call(key, seed, every_engine.device.has_f64).check(every_engine)


def awkward(dtype, heads=1, queries=20, keys=150, result=None):
    """The first rows have special values, the lowest finite mask, or scores that are large, or rise or fall steeply."""
    q, k, v = (x.source for x in tensors(1, heads, heads, queries, keys, 16, 16))
    added = np.zeros((queries, keys))
    added[0], added[1], added[2, :-1], added[3, 1:] = -np.inf, np.finfo("f4").min, -np.inf, -np.inf
    added[4, -2], added[5, 70], added[6], added[7] = np.inf, np.nan, np.arange(keys) / 2, -np.arange(keys) / 2
    q[:, :, 8], q[:, :, 9, 3] = 0, np.nan
    added[8] = 2.0**40
    operands = (stored(x, dtype) for x in (q, k, v))
    return make_call("attention", *operands, mask=stored(added, dnn.f32), dtype=result or dtype)


def test_special_scores(every_engine):
    awkward(dnn.bf16).check(every_engine)


def test_huge_scores_pick_one_key_and_an_infinite_value_stays_infinite(engine):
    q, k, v = (x.source for x in tensors(1, 1, 1, 20, 150, 16, 16))
    make_call("attention", *(stored(x, dnn.bf16) for x in (q * 2**30, k * 2**30, v)), dtype=dnn.bf16).check(engine)
    v[0, 0, 100, 5] = -np.inf
    make_call("attention", *(stored(x, dnn.bf16) for x in (q, k, v))).check(engine)


def force(monkeypatch, setup, tile):
    def tiles(problem, *_, **__):
        return {tile: problem.grouped(not tile.is_persistent) if setup is tensor_core else problem}

    monkeypatch.setattr(setup, "tiles", tiles)


def test_parts_of_the_keys_merge(every_engine, monkeypatch):
    force(monkeypatch, cpu, cpu.Job(96, 64, splits=3))
    force(monkeypatch, gpu, gpu.Tile(32, 4, 16, splits=3))
    force(monkeypatch, tensor_core, Tile(64, 64, 2, 1, splits=3))
    call = awkward(dnn.bf16, queries=21)
    assert call.primitive(every_engine).plan.launches[-1].kernel.body.__name__ == "merge_parts"
    call.check(every_engine)


def test_a_causal_part_can_be_empty(every_engine, monkeypatch):
    if not every_engine.device.is_gpu:
        pytest.skip("a CPU splits no causal keys")
    force(monkeypatch, gpu, gpu.Tile(32, 4, 16, splits=3))
    make_call("attention", *tensors(1, 2, 1, 170, 160, 8, 8), causal=True).check(every_engine, "tiled")


def test_a_few_rows_read_the_keys_in_place(host):
    call = make_call("attention", *tensors(2, 4, 2, 1, 203, 40, 150, dnn.f16), mask=stored(mask(2, 4, 1, 203)))
    assert call.primitive(host).plan.launches[0].kernel.body.__name__ == "attention_of_few_rows"
    call.check(host)


def narrow(*shape, dtype=dnn.bf16, result=None, layout=None, **options):
    return lambda: make_call(
        "attention", *tensors(*shape, dtype, layout), dtype=result or dtype, layout=layout, **options
    )


def test_amx_on_the_sycl_cpu_device(sycl):
    awkward(dnn.bf16).check(with_amx(sycl), "amx")


def test_amx(amx):  # noqa: F811
    narrow(1, 4, 2, 77, 171, 40, 40, causal=True, mask=stored(mask(77, 171)))().check(amx, "amx")
    awkward(dnn.bf16).check(amx, "amx")


@pytest.mark.parametrize("factors", [(2.0**-130, 2.0**125, 1), (2.0**125, 2.0**-130, 1), (1, 1, 2.0**-128)])
def test_amx_flushes_nothing(amx, factors):  # noqa: F811
    q, k, v = (
        stored(x.source * by, dnn.bf16) for x, by in zip(tensors(1, 1, 1, 20, 150, 16, 16), factors, strict=True)
    )
    make_call("attention", q, k, v, mask=stored(np.zeros((20, 150)), dnn.f32), dtype=dnn.bf16, scale=8).check(
        amx, "amx"
    )


def test_xmx_emulated(sycl):
    narrow(1, 4, 2, 37, 71, 40, 20, dtype=dnn.f16, causal=True)().check(xmx_emulator.engine(8), "xmx")
    awkward(dnn.bf16, keys=300, result=dnn.f32).check(xmx_emulator.engine(16), "xmx")


# The interpreter has four multiprocessors, so each persistent work-group takes several tiles.
ON_TENSOR_CORES = {
    "two consumers": (Tile(128, 32, 2, 1, 2), narrow(1, 6, 3, 130, 70, 80, 72, layout="acbd", causal=True)),
    "three consumers": (Tile(192, 32, 3, 1, 1), lambda: awkward(dnn.bf16, heads=5, keys=90, result=dnn.f32)),
    "grouped, in parts": (Tile(64, 32, 3, 1, splits=2), narrow(1, 4, 2, 3, 100, 20, 24, dtype=dnn.f16)),
    "wide": (Tile(128, 32, 2, 1), narrow(1, 1, 1, 70, 50, 8, 272, mask=stored(mask(70, 50)), post=[post.relu()])),
}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "capability"), [*((name, 90) for name in ON_TENSOR_CORES), ("grouped, in parts", 80)])
def test_tensor_cores_interpreted(interpret, monkeypatch, name, capability):  # noqa: F811
    tile, call = ON_TENSOR_CORES[name]
    force(monkeypatch, tensor_core, tile)
    call().check(interpret(capability), "tensor_core")


@pytest.mark.parametrize("depth", [64, 80, 256])
def test_every_tile_of_the_tensor_cores(cuda, monkeypatch, depth):
    """Each has other lengths, so that it is planned anew."""
    x = Desc((1, 1, 64, depth), dnn.bf16)
    tiles = {tile._replace(splits=1) for tile in tensor_core.tiles(ops.Attention(x, x, x).problem, cuda.device)}
    for number, tile in enumerate(sorted(tiles)):
        force(monkeypatch, tensor_core, tile)
        narrow(1, 2, 1, 250 + number, 230, depth, depth, causal=number % 2 == 1)().check(cuda, "tensor_core")


@pytest.mark.parametrize("causal", [False, True])
def test_more_tiles_than_multiprocessors(cuda, causal):
    narrow(3, 50, 25, 400, 300, 16, 16, causal=causal)().check(cuda, "tensor_core")


@pytest.mark.parametrize("rows", [12, 40])
def test_blocks_join_up(host, monkeypatch, rows):
    monkeypatch.setattr(blocks, "_SCORES_PER_THREAD", 1)
    monkeypatch.setattr(blocks, "_LEAST_ROWS", rows)
    call = make_call(
        "attention", *tensors(2, 4, 2, 19, 15, 4, 4), mask=stored(mask(2, 4, 19, 15)), causal=True, scale=1 / rows
    )
    call.check(host, "general")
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


@pytest.mark.parametrize("impl", ["tiled", "general"])
def test_memory_is_linear_in_the_length(impl):
    def scratch(length):
        x = Desc((1, 1, length, 64))
        return sum(plan(ops.Attention(x, x, x, causal=True), hardware.HOPPER.device, impl).plan.scratch.values())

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
