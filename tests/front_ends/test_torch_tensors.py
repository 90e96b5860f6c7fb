"""The plain functions, primitives and captures compute on torch's tensors, or refuse them. They never guess."""

from contextlib import nullcontext

import numpy as np
import pytest
from torch_cases import fast, torch

import gpudnn as dnn

forward_ad, make_fx = torch.autograd.forward_ad, pytest.importorskip("torch.fx.experimental.proxy_tensor").make_fx
pytestmark = pytest.mark.filterwarnings("ignore:.*prototype stage", "ignore::DeprecationWarning")


def doubled(x):
    return dnn.binary("add", x, x)


def by_primitive(x, primitive):
    primitive(a=x, b=x, dst=(y := torch.empty(4, device=x.device)))
    return y


def by_replay(x, captured):
    captured.inputs[0].copy_(x)
    captured.replay()
    return captured.outputs


@pytest.fixture
def doublers(device, engine):
    """Each way in, as a function that doubles four floats."""
    example = torch.ones(4, device=device)
    desc = dnn.describe(example)
    primitive, captured = dnn.Binary(engine, "add", desc, desc), dnn.capture(doubled, example)
    return {
        "function": doubled,
        "post-op": lambda x: dnn.eltwise(example, [dnn.post.mul(x), dnn.post.add(x)]),
        "primitive": lambda x: by_primitive(x, primitive),
        "new primitive": lambda x: by_primitive(x, dnn.Binary(engine.name, "add", dnn.describe(x), desc)),
        "ndimage": lambda x: dnn.ndimage.correlate1d(x, [2]),
        "fuse": dnn.fuse(doubled),
        "capture": captured,
        "new capture": lambda x: dnn.capture(doubled, x)(x),
        "Tensor": lambda x: doubled(dnn.Tensor(desc, x)),
        "to_numpy": lambda x: torch.as_tensor(dnn.to_numpy(x), device=device) * 2,
    }


def with_storage(x, nbytes):
    x.untyped_storage().resize_(nbytes)
    return x


class Wrapper(torch.Tensor):
    """Its storage is real, but its values are whatever it says."""

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments, keywords=None):
        raise NotImplementedError


WITHOUT_MEMORY = {
    "meta": lambda x: x.to("meta"),
    "fake": lambda x: torch._subclasses.FakeTensorMode().from_tensor(x),
    "masked": lambda x: torch.masked.masked_tensor(x, x > 0),
    "nested": lambda x: torch.nested.nested_tensor([x, x]),
    "jagged": lambda x: torch.nested.nested_tensor([x, x], layout=torch.jagged),
    "sparse": lambda x: x.to_sparse(),
    "compressed": lambda x: x[None].to_sparse_csr(),
    "functional": lambda x: torch._to_functional_tensor(x),
    "subclass": lambda x: torch.Tensor._make_subclass(Wrapper, x),
    "freed": lambda x: with_storage(x, 0),
    "freed view": lambda x: with_storage(x.repeat(2)[4:], 0),
    "too small": lambda x: with_storage(x.repeat(2)[4:], 28),
}


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize("kind", WITHOUT_MEMORY)
def test_tensors_without_their_memory_are_refused(device, doublers, kind):
    plain = torch.ones(4, device=device)
    tensor = WITHOUT_MEMORY[kind](plain.clone())
    for call in [*doublers.values(), lambda out: dnn.reorder(plain, out=out)]:
        with pytest.raises(TypeError, match=r"memory of its own|does not fit in its storage"):
            call(tensor)


def test_the_operators_refuse_a_freed_storage_too(device):
    with pytest.raises(TypeError, match="storage of 0 bytes"):
        fast.avg_pool(with_storage(torch.ones(1, 1, 4, device=device), 0), (2,))


def test_a_zero_tensor_is_read_as_zeros_and_never_written(device, doublers):
    zeros = torch._efficientzerotensor(4, device=device)
    for name, call in doublers.items():
        assert call(zeros).tolist() == [0] * 4, name
    with pytest.raises(ValueError, match="read-only"):
        dnn.reorder(torch.ones(4, device=device), out=zeros)


def test_subclasses_that_only_add_methods_and_empty_tensors_are_taken(device):
    x = torch.ones(4, device=device)
    assert doubled(torch.nn.Parameter(x, requires_grad=False)).tolist() == [2] * 4
    assert doubled(x.as_subclass(type("Image", (torch.Tensor,), {}))).tolist() == [2] * 4
    assert doubled(with_storage(x[4:], 0)).shape == (0,)


def with_dual(function, x):
    with forward_ad.dual_level():
        assert function(x).tolist() == [2] * 4  # which has no tangent
        function(forward_ad.make_dual(x, x))


TOOLS = {
    "autograd": lambda function, x: function(x.requires_grad_()),
    "dual": with_dual,
    "grad": lambda function, x: torch.func.grad(lambda x: function(x).sum())(x),
    "jvp": lambda function, x: torch.func.jvp(function, (x,), (x,)),
    "vmap": lambda function, x: torch.func.vmap(function)(x[None]),
    "functionalize": lambda function, x: torch.func.functionalize(function)(x),
    "make_fx": lambda function, x: make_fx(lambda x: function(x))(x),
    "make_fx, before dispatch": lambda function, x: make_fx(lambda x: function(x), pre_dispatch=True)(x),
    "make_fx, fake": lambda function, x: make_fx(lambda x: function(x), tracing_mode="fake")(x),
    "jit.trace": lambda function, x: torch.jit.trace(lambda x: function(x), x),
}


@pytest.mark.parametrize("tool", TOOLS)
def test_what_torch_would_miss_is_refused(device, doublers, tool):
    for call in doublers.values():
        with pytest.raises(TypeError, match=r"gpudnn\.torch"):
            TOOLS[tool](call, torch.ones(4, device=device))


def test_a_replay_is_not_traced(device):
    captured = dnn.capture(doubled, x := torch.ones(4, device=device))
    with pytest.raises(TypeError, match=r"gpudnn\.torch"):
        make_fx(lambda x: by_replay(x, captured))(x)


@pytest.mark.filterwarnings("error::UserWarning")
def test_compile_breaks_its_graph_at_each_call(device, doublers):
    captured = dnn.capture(doubled, x := torch.arange(4.0, device=device))
    doublers["replay"] = lambda x: by_replay(x, captured)
    doublers["out"] = lambda x: dnn.binary("add", x, x, out=x * 0)
    doublers["NumPy"] = lambda x: torch.from_numpy(doubled(x.cpu().numpy())).to(device)
    for name, call in doublers.items():
        torch.compiler.reset()
        compiled = torch.compile(lambda x, call=call: call(x + 1) + 1, backend="aot_eager")
        assert [compiled(x + i).tolist() for i in (0, 1)] == [[3, 5, 7, 9], [5, 7, 9, 11]], name


def written_by_capture(b):
    captured = dnn.capture(lambda x: dnn.binary("add", x, x, out=x), b)
    return b, lambda: captured(b)


def closed_over(b):
    return b, dnn.capture(lambda x: dnn.reorder(x, out=b), b + 1).replay


def replayed_output(b):
    captured = dnn.capture(doubled, b)
    return captured.outputs, captured.replay


def replayed_input(b):
    captured = dnn.capture(lambda x: dnn.binary("add", x, x, out=x), b)
    return captured.inputs[0], captured.replay


def second_output(b):
    src, dst, indices = b.view(1, 1, 4), b.new_empty(1, 1, 4), b.long().view(1, 1, 4)
    primitive = dnn.MaxPool("cuda" if b.is_cuda else "host", dnn.describe(src), (1,), return_indices=True)
    return indices, lambda: primitive(src=src, dst=dst, indices=indices)


def through_tensor(b):
    wrapped = dnn.Tensor(dnn.describe(b), b)
    return b, lambda: dnn.binary("add", b, 1, out=wrapped)


# Each returns a tensor, and a function that writes to it.
WRITERS = {
    "out": lambda b: (b, lambda: dnn.binary("add", b, 1, out=b)),
    "view": lambda b: (b, lambda: dnn.reorder(b[:3], out=b[1:])),
    "fuse": lambda b: (b, lambda: dnn.fuse(lambda x: dnn.binary("add", x, 1, out=x))(b)),
    "Tensor": through_tensor,
    "second output": second_output,
    "argument of a capture": written_by_capture,
    "closed over": closed_over,
    "output of a replay": replayed_output,
    "input of a replay": replayed_input,
}


@pytest.mark.parametrize("name", WRITERS)
def test_autograd_notices_a_write(device, name):
    b, write = WRITERS[name](torch.arange(4.0, device=device))
    loss = (torch.ones(4, device=device, requires_grad=True) * b).sum()
    write()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_reading_is_no_write(device, doublers):
    a, b = torch.ones(4, device=device, requires_grad=True), torch.arange(4.0, device=device)
    loss = (a * b).sum()
    for call in doublers.values():
        call(b)
    loss.backward()
    assert a.grad.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("name", ["out", "view", "Tensor", "argument of a capture", "closed over"])
@pytest.mark.parametrize("is_inside", [False, True], ids=["outside", "inside"])
def test_inference_tensors_are_written_only_in_inference_mode(device, name, is_inside):
    with torch.inference_mode():
        b, write = WRITERS[name](torch.arange(4.0, device=device))
    with (
        torch.inference_mode(is_inside),
        nullcontext() if is_inside else pytest.raises(RuntimeError, match="inference"),
    ):
        write()
    assert np.array_equal(dnn.to_numpy(b), range(4)) != is_inside


def test_a_capture_outlives_inference_mode(device):
    with torch.inference_mode():
        captured = dnn.capture(doubled, x := torch.ones(4, device=device))
        assert captured(x).is_inference()
    assert captured(x).tolist() == [2] * 4
