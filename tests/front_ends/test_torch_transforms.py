"""`gpudnn.torch` under torch's transforms, tracers and checkers, against `torch.nn.functional`."""

import io
from functools import partial

import pytest
from torch_cases import F, fast, leaves, torch

func, forward_ad, assert_close = torch.func, torch.autograd.forward_ad, torch.testing.assert_close
SHAPES = (2, 2, 7), (4, 1, 3), (4,)
WINDOW = {"stride": 2, "padding": 1}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def ours(x, w, bias):
    y = fast.max_pool(fast.conv(x, w, bias, padding=1, groups=2).sin(), (2,), stride=1)
    y = fast.conv_transpose(y.sin(), w, bias[:2], **WINDOW, groups=2)
    return fast.avg_pool(y.sin(), (3,), **WINDOW, ceil_mode=True).sin()


def theirs(x, w, bias):
    y = F.max_pool1d(F.conv1d(x, w, bias, padding=1, groups=2).sin(), 2, 1)
    y = F.conv_transpose1d(y.sin(), w, bias[:2], **WINDOW, groups=2)
    return F.avg_pool1d(y.sin(), 3, **WINDOW, ceil_mode=True).sin()


class Net(torch.nn.Module):
    def forward(self, x, w, bias):
        return ours(x, w, bias)


def with_gradients(net, *tensors):
    y = net(*tensors)
    return y, torch.autograd.grad(y.square().sum(), tensors)


def total(net):
    return lambda *tensors: net(*tensors).sum()


def tangents(tensors):
    return tuple(x.detach().cos() for x in tensors)


def jvp(net):
    return lambda *tensors: func.jvp(net, tensors, tuple(x.cos() for x in tensors))[1]


def gradient_penalty(net):
    def run(*tensors):
        gradients = torch.autograd.grad(net(*tensors).sum(), tensors, create_graph=True)
        return torch.autograd.grad(sum(x.square().sum() for x in gradients), tensors)

    return run


def dual_gradients(net):
    def run(*tensors):
        with forward_ad.dual_level():
            y, gradients = with_gradients(net, *map(forward_ad.make_dual, tensors, tangents(tensors)))
            return [forward_ad.unpack_dual(x).tangent for x in (y, *gradients)]

    return run


def mapped(net, axes):
    def run(*tensors):
        stacked = [
            x if axis is None else torch.stack([x, -x, 2 * x], axis) for x, axis in zip(tensors, axes, strict=True)
        ]
        return func.vmap(net, axes)(*stacked)

    return run


ALL = (0, 1, 2)
TRANSFORMS = {
    "grad": lambda net: func.grad(total(net), ALL),
    "jvp": jvp,
    "jvp of the bias": lambda net: lambda x, w, bias: jvp(partial(net, x, w))(bias),
    "jvp of jvp": lambda net: jvp(jvp(net)),
    "grad of jvp": lambda net: func.grad(total(jvp(net)), ALL),
    "third derivative": lambda net: func.grad(total(func.grad(total(func.grad(total(net), 1)), 0)), ALL),
    "jacrev": lambda net: func.jacrev(net, ALL),
    "jacfwd": lambda net: func.jacfwd(net, ALL),
    "hessian": lambda net: func.hessian(total(net), ALL),
    "vmap of the source": lambda net: mapped(net, (2, None, None)),
    "vmap of the weights": lambda net: mapped(net, (None, 1, None)),
    "vmap of the bias": lambda net: mapped(net, (None, None, 1)),
    "vmap of vmap": lambda net: mapped(mapped(net, (None, 0, 0)), (0, None, None)),
    "gradients of each sample": lambda net: mapped(func.grad(total(net), ALL), (0, None, None)),
    "linearize": lambda net: lambda *xs: func.linearize(net, *(x.detach() for x in xs))[1](*tangents(xs)),
    "functionalize": func.functionalize,
    "gradient penalty": gradient_penalty,
    "dual tensors": dual_gradients,
    "autograd's jvp": lambda net: lambda *xs: torch.autograd.functional.jvp(net, xs, tangents(xs)),
    "autograd's hessian": lambda net: lambda *xs: torch.autograd.functional.hessian(total(net), xs, vectorize=True),
    "checkpoint": lambda net: partial(with_gradients, partial(checkpoint, net, use_reentrant=False)),
}


def checkpoint(*arguments, **keywords):
    return pytest.importorskip("torch.utils.checkpoint").checkpoint(*arguments, **keywords)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_match_torch(device, name):
    tensors = leaves(device, *SHAPES)
    assert_close(TRANSFORMS[name](ours)(*tensors), TRANSFORMS[name](theirs)(*tensors))


def make_fx(tensors, **options):
    return pytest.importorskip("torch.fx.experimental.proxy_tensor").make_fx(ours, **options)(*tensors)


def exported(tensors):
    sizes = {0: torch.export.Dim("batch"), 2: torch.export.Dim.DYNAMIC}
    torch.export.save(
        torch.export.export(Net(), tuple(tensors), dynamic_shapes=(sizes, None, None)), file := io.BytesIO()
    )
    file.seek(0)
    return torch.export.load(file).module()


TRACERS = {
    "make_fx": make_fx,
    "make_fx, symbolic": partial(make_fx, tracing_mode="symbolic"),
    "make_fx, before dispatch": partial(make_fx, pre_dispatch=True),
    "jit.trace": lambda tensors: torch.jit.trace(ours, tuple(tensors)),
    "export": exported,
    "strict export": lambda tensors: (
        torch.export.export(Net(), tuple(tensors), strict=True).run_decompositions().module()
    ),
    "compile": lambda tensors: torch.compile(ours, fullgraph=True, backend="aot_eager"),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "error::torch.jit.TracerWarning")
@pytest.mark.parametrize("name", TRACERS)
def test_a_trace_computes_on_other_values(device, name):
    tensors = leaves(device, *SHAPES)
    traced = TRACERS[name]([torch.zeros_like(x) for x in tensors])
    assert_close(with_gradients(traced, *tensors), with_gradients(theirs, *tensors))


def test_dynamic_sizes_take_one_trace(device):
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    loaded = exported([x.detach() for x in leaves(device, (5, 2, 9), *SHAPES[1:])])
    for count, shape in enumerate([(5, 2, 9), (6, 2, 12)]):
        tensors = leaves(device, shape, *SHAPES[1:])
        with torch.compiler.set_stance("fail_on_recompile" if count else "default"):
            assert_close(with_gradients(compiled, *tensors), with_gradients(theirs, *tensors))
        assert_close(loaded(*tensors), theirs(*tensors))


def test_a_window_may_come_from_dynamic_numbers(device):
    def pooled(x, padding):
        return fast.avg_pool(x, x.shape[2:], padding=[padding])

    (x,) = leaves(device, SHAPES[0])
    compiled = torch.compile(pooled, fullgraph=True, dynamic=True, backend="eager")
    for padding in (2, 3):
        assert_close(compiled(x, padding), F.avg_pool1d(x, 7, padding=padding))


def test_vmap_takes_no_calls(device):
    x, w = leaves(device, (0, 2, 2, 7), SHAPES[1])
    assert func.vmap(lambda x: fast.conv(x, w, groups=2))(x).shape == (0, 2, 4, 5)


@pytest.mark.parametrize("name", ["grad", "jvp", "gradients of each sample"])
def test_transforms_compile(device, name):
    tensors = [x.detach() for x in leaves(device, *SHAPES)]
    compiled = torch.compile(TRANSFORMS[name](ours), fullgraph=True, backend="aot_eager")
    assert_close(compiled(*tensors), TRANSFORMS[name](theirs)(*tensors))


@pytest.mark.slow
def test_inductor_finds_the_strides_that_it_was_promised(device):
    x, w = (
        x.detach().to(memory_format=torch.channels_last).requires_grad_()
        for x in leaves(device, (2, 3, 6, 5), (4, 3, 2, 2))
    )
    compiled = torch.compile(lambda x, w: fast.max_pool(fast.conv(x, w), (2, 2)), fullgraph=True)
    results = compiled(x, w), F.max_pool2d(F.conv2d(x.cpu(), w.cpu()), 2).to(device)  # cuDNN's f64 is channels-first
    assert_close(*((y, torch.autograd.grad(y.sum(), (x, w))) for y in results), check_stride=True)


def operator_calls(device):
    """For each operator, its tensors and its other arguments."""
    x, w, bias, dy, pooled = leaves(device, *SHAPES, (2, 4, 4), (2, 2, 4))
    window, conv, inferred, given = ([2], [1, 1], [1]), (2, "strict"), (None, None), (torch.float64, True)
    pool, indices = ([3], *window, False), F.max_pool1d(x, 3, 2, 1, return_indices=True)[1]
    return {
        "conv": ((x, w, bias), (*window, *conv, *inferred)),
        "conv_transpose": ((dy, w, bias.detach()[:2].requires_grad_()), (*window, *conv, [1], *inferred)),
        "conv_backward_data": ((dy, w), (x.shape, *window, *conv, *given)),
        "conv_backward_weights": ((x, dy), (w.shape, *window, *conv, True, *given)),
        "max_pool": ((x,), (*pool, *inferred)),
        "max_pool_with_indices": ((x,), (*pool, *inferred)),
        "max_pool_backward": ((pooled,), (indices, x.shape, *pool, *given)),
        "avg_pool": ((x,), (*pool, False, *inferred)),
        "avg_pool_backward": ((pooled,), (x.shape, *pool, False, *given)),
    }


@pytest.mark.parametrize("name", sorted(torch.ops.gpudnn))
def test_torch_s_own_checks_pass(device, name):
    operator, (tensors, options) = getattr(torch.ops.gpudnn, name).default, operator_calls(device)[name]
    torch.library.opcheck(operator, (*tensors, *options))

    def function(*tensors):
        return operator(*tensors, *options)

    # torch's gather adds with atomics on CUDA.
    checks = {"fast_mode": True, "check_batched_grad": True, "nondet_tol": 1e-12 * (device == "cuda")}
    assert torch.autograd.gradcheck(function, tensors, check_forward_ad=True, **checks)
    assert torch.autograd.gradgradcheck(function, tensors, check_fwd_over_rev=True, **checks)


@pytest.mark.parametrize(
    "types",
    [["float32"] * 3, ["float16", "float16", "float32"], ["uint8", "int8", "int32"], ["int16"] * 3],
    ids="-".join,
)
def test_fake_results_are_like_the_real_ones(device, types):
    def results(device):
        x, w, bias = (
            torch.ones(shape, dtype=getattr(torch, t), device=device)
            for shape, t in zip([(2, 5, 3), (3, 3, 2), (3,)], types, strict=True)
        )
        x = x.transpose(1, 2)
        found = (
            fast.conv(x, w, bias, padding="same"),
            fast.avg_pool(x, (2,)),
            *fast.max_pool(x, (2,), return_indices=True),
        )
        return [(y.shape, y.dtype, y.stride()) for y in found]

    assert results("meta") == results(device)


@pytest.mark.parametrize("place", ["cpu", "meta"])
def test_bad_arguments_get_gpudnn_s_errors(place):
    x, w, bias = leaves(place, *SHAPES)
    for error, message, call in [
        (ValueError, "has 2 channels", lambda: fast.conv(x, w)),
        (ValueError, "has 2 channels", lambda: fast.conv_transpose(x, w)),
        (ValueError, "bias has shape", lambda: fast.conv(x, w, bias[:3], groups=2)),
        (ValueError, "spatial axes", lambda: fast.conv(x[0], w)),
        (ValueError, "does not fit", lambda: fast.avg_pool(x, (8,))),
        (TypeError, "one entry for each", lambda: fast.max_pool(x, 2)),
        (TypeError, "must be a torch tensor", lambda: fast.conv(x, [1.0])),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_one_meta_tensor_gives_no_uninitialized_result(device):
    x, w, _ = leaves(device, *SHAPES)
    with pytest.raises(TypeError, match="one device"):
        fast.conv(x, w.to("meta"), groups=2)


def test_autocast_matches_torch(device):
    tensors = [(x.detach() * 2).round().float().requires_grad_() for x in leaves(device, *SHAPES)]
    x, w, bias = tensors
    volume = x.detach().bfloat16()[..., None, None]

    def check(a, b, inputs=()):
        assert_close(*((y, inputs and torch.autograd.grad(y.sum(), inputs)) for y in (a, b)))

    convolve = torch.compile(fast.conv, fullgraph=True, backend="aot_eager")
    with torch.autocast(device, torch.bfloat16):
        for conv in (fast.conv, convolve):
            check(conv(x, w, bias, groups=2), F.conv1d(x, w, bias, groups=2), tensors)
        check(fast.conv_transpose(x, w[:2]), F.conv_transpose1d(x, w[:2]), [x, w])
        check(fast.conv(x.double(), w.double(), groups=2), F.conv1d(x.double(), w.double(), groups=2))
        check(fast.max_pool(x, (2,)), F.max_pool1d(x, 2))
        check(fast.avg_pool(x, (2,)), F.avg_pool1d(x, 2))
        check(fast.max_pool(volume, (2, 1, 1)), F.max_pool3d(volume, (2, 1, 1)))
        check(fast.avg_pool(volume, (2, 1, 1)), F.avg_pool3d(volume, (2, 1, 1)))
