"""`Operator`: registers one of gpudnn's functions with torch's dispatcher, for each of torch's transforms."""

# torch is optional, so its types are unknown here.
# mypy: allow-subclassing-any

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import cache, partial, reduce
from math import prod
from operator import or_
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import Function, forward_ad

from gpudnn.backends.torch_arrays import TORCH_TYPES, type_of
from gpudnn.descriptors import tags
from gpudnn.descriptors.desc import Desc, Shape
from gpudnn.descriptors.window import Padding, padding_pairs
from gpudnn.ops import Op
from gpudnn.runtime.untraced import untraced

Arguments = dict[str, Any]  # by their names in a schema
SHAPE = "SymInt[] shape"  # of a gradient
WINDOW = "int[] stride, int[]? padding, int[] dilation"

_LIBRARY = torch.library.Library("gpudnn", "DEF")
_AUTOCAST_KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA"}


def _keys(*names: str) -> torch.DispatchKeySet:
    return reduce(or_, (torch.DispatchKeySet(getattr(torch.DispatchKey, name)) for name in names))


_PLAIN_KEYS = _keys(
    "CPU", "CUDA", "BackendSelect", "ADInplaceOrView", "AutogradCPU", "AutogradCUDA", *_AUTOCAST_KEYS.values()
).raw_repr()


def flat_padding(padding: Padding, axes: int) -> list[int] | None:
    """As a schema holds it: before and after for each axis in turn, or None for "same"."""
    if isinstance(padding, str) and padding == "same":
        return None
    return [amount for pair in padding_pairs(padding, axes) for amount in pair]


def paired_padding(flat: Sequence[int] | None) -> Padding:
    return "same" if flat is None else tuple(zip(flat[::2], flat[1::2], strict=True))


def is_channels_last(tensor: Tensor) -> bool:
    """It ignores the strides of axes of size 1, which a compiler is free to change after tracing."""
    return bool(tensor.ndim > 2 and tensor.stride()[1] == 1 and tensor.shape[1] > 1 and prod(tensor.shape[2:]) > 1)


def like(tensor: Tensor) -> Arguments:
    """The arguments that give an operator's result the shape, type and layout of `tensor`."""
    return {"shape": tuple(tensor.shape), "dtype": tensor.dtype, "channels_last": is_channels_last(tensor)}


def inferred_type(kind: type[Op], tensors: Sequence[Tensor | None], *options: Any) -> torch.dtype:
    """Sizes may be symbolic, and do not bear on the type, so this asks an op whose tensors have one element."""
    shapes = zip(tensors, [(1, 1, 1), (1, 1, 1), (1,)], strict=False)  # of a source, weights and a bias
    descs = [Desc(shape, type_of(tensor.dtype)) for tensor, shape in shapes if tensor is not None]
    return TORCH_TYPES[kind(*descs, *options).inferred_type]


@cache
def _layout(rank: int, channels_last: bool) -> str:
    return str(tags.channels_last(rank) if channels_last else tags.channels_first(rank))


def _needs_dispatcher(tensors: Sequence[Tensor | None]) -> bool:
    """Whether any transform, mode, tracer or kind of tensor is involved, other than reverse-mode autograd."""
    keys = torch._C._dispatch_tls_local_include_set().raw_repr()
    for tensor in tensors:
        if tensor is not None:
            keys |= torch._C._dispatch_keys(tensor).raw_repr()
    return bool(
        keys & ~_PLAIN_KEYS
        or torch.overrides.has_torch_function(tensors)
        or torch._C._is_any_autocast_enabled()
        or forward_ad._current_level >= 0
        or torch.autograd.profiler._is_profiler_enabled
    )


class Operator:
    """`torch.ops.gpudnn.NAME`, called with a dictionary that holds at least its arguments.

    Its tensors come first in its schema. It ends with `dtype` and `channels_last`, which are those of the result,
    and are inferred if None. Derivatives are made of operators, so they can be differentiated again.
    """

    def __init__(self, name: str, tensors: Sequence[str], options: str, results: str = "Tensor") -> None:
        typed = [f"Tensor{'?' * (tensor == 'bias')} {tensor}" for tensor in tensors]
        dtype = "ScalarType dtype" if SHAPE in options else "ScalarType? dtype"  # a gradient is told its type too
        parameters = [*typed, *options.split(", "), dtype, "bool? channels_last"]
        self.tensors, self.names = tuple(tensors), tuple(parameter.split()[1] for parameter in parameters)
        _LIBRARY.define(f"{name}({', '.join(parameters)}) -> {results}", tags=[torch.Tag.pt2_compliant_tag])
        self.overload = getattr(torch.ops.gpudnn, name).default
        self._function = type(name.title().replace("_", ""), (_Differentiated,), {})  # which names the grad_fn

        _LIBRARY.impl(name, self._kernel(self._compute), "CompositeExplicitAutograd")
        _LIBRARY.impl(name, self._kernel(self._autograd), "Autograd")
        for device, key in _AUTOCAST_KEYS.items():
            _LIBRARY.impl(name, self._kernel(partial(self._autocast, device, _keys(key))), key)
        torch.library.register_fake(self.overload, self._kernel(self._fake), lib=_LIBRARY)
        torch.library.register_vmap(self.overload, self._vmap, lib=_LIBRARY)

    def __call__(self, arguments: Arguments) -> Any:
        """The dispatcher costs more than a small kernel, so a call that does not need it goes round it."""
        if torch.compiler.is_dynamo_compiling():
            return self.overload(*[arguments[name] for name in self.names])
        own, tensors = {name: arguments[name] for name in self.names}, [arguments[name] for name in self.tensors]
        if _needs_dispatcher(tensors):
            return self.overload(*own.values())
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors):
            return self._record(own)
        return self._compute(own)

    # What each operator defines.

    def compute(self, arguments: Arguments) -> Any:
        """The result, from `arguments` that are spelt as the keywords of gpudnn's function."""
        raise NotImplementedError

    def fake(self, arguments: Arguments) -> Any:
        """Uninitialized results with the shapes, types and strides of the real ones. Sizes may be symbolic."""
        raise NotImplementedError

    def forward(self, ctx: Any, arguments: Arguments, needed: Collection[str]) -> Any:
        """Call the operator, and save what the gradients of the `needed` tensors will take."""
        raise NotImplementedError

    def backward(self, ctx: Any, options: Arguments, *gradients: Tensor | None) -> dict[str, Tensor]:
        """The gradient of each needed tensor, from those of the results. None stands for zeros."""
        raise NotImplementedError

    def jvp(self, arguments: Arguments, tangents: dict[str, Tensor]) -> Any:
        """The tangents of the results, from those that the tensors have."""
        raise NotImplementedError

    def autocast_type(self, device: str, arguments: Arguments) -> torch.dtype | None:
        """The type that autocast gives its tensors, if it casts them."""
        return None

    def batched(self, arguments: Arguments, mapped: Collection[str], count: int) -> Any:
        """The results of `count` calls, stacked. The `mapped` tensors come stacked too, and the others are shared."""
        return self.with_larger_batch(arguments, self.stacked(arguments, mapped, count))

    # Helpers for those.

    def empty(self, arguments: Arguments, shape: Shape, dtype: torch.dtype) -> Tensor:
        order = tags.parse_tag(self._result_layout(arguments), len(shape)).order
        return torch.empty_permuted(shape, order, dtype=dtype, device=arguments[self.tensors[0]].device)

    def stacked(self, arguments: Arguments, mapped: Collection[str], count: int) -> dict[str, Tensor]:
        """Every tensor, with a leading axis for the calls."""
        tensors = {name: arguments[name] for name in self.tensors if arguments[name] is not None}
        return {name: x if name in mapped else x.expand(count, *x.shape) for name, x in tensors.items()}

    def with_larger_batch(self, arguments: Arguments, stacked: dict[str, Tensor]) -> Any:
        """One call, in which the leading axis of the `stacked` tensors joins their batch."""
        count, batch = stacked[self.tensors[0]].shape[:2]
        changes = {name: tensor.flatten(0, 1) for name, tensor in stacked.items()}
        if "shape" in arguments:
            changes["shape"] = (count * batch, *arguments["shape"][1:])
        results = self(arguments | changes)
        if isinstance(results, tuple):
            return tuple(result.unflatten(0, (count, batch)) for result in results)
        return results.unflatten(0, (count, batch))

    # The dispatcher's kernels.

    def _kernel(self, method: Callable[[Arguments], Any]) -> Callable[..., Any]:
        return untraced(lambda *values: method(dict(zip(self.names, values, strict=True))))

    def _result_layout(self, arguments: Arguments) -> str:
        first, wanted = arguments[self.tensors[0]], arguments["channels_last"]
        return _layout(first.ndim, is_channels_last(first) if wanted is None else wanted)

    def _compute(self, arguments: Arguments) -> Any:
        arguments["layout"], arguments["padding"] = self._result_layout(arguments), paired_padding(arguments["padding"])
        arguments["dtype"] = arguments["dtype"] and type_of(arguments["dtype"])
        del arguments["channels_last"]
        return self.compute(arguments)

    def _fake(self, arguments: Arguments) -> Any:
        """torch comes here if any one tensor is meta, so a result on another device would pass for a computed one."""
        devices = {name: str(arguments[name].device) for name in self.tensors if arguments[name] is not None}
        if len(set(devices.values())) > 1:
            raise TypeError(f"the tensors must be on one device, got {devices}")
        return self.fake(arguments)

    def _autograd(self, arguments: Arguments) -> Any:
        """`register_autograd` has no forward mode, and fails under `torch.func`.

        So this does as torch's own operators do: it records one level of differentiation, and leaves the levels
        around it to the dispatcher. `Function.apply` itself would try to handle all of them.
        """
        with enable_single_level_autograd_function():
            return self._record(arguments)

    def _record(self, arguments: Arguments) -> Any:
        tensors = [arguments[name] for name in self.tensors]
        apply = super(Function, self._function).apply  # type: ignore[misc]
        return apply(self, arguments, torch.is_grad_enabled(), *tensors)

    def _autocast(self, device: str, keys: torch.DispatchKeySet, arguments: Arguments) -> Any:
        """A gradient names its own type, and is not cast."""
        dtype = self.autocast_type(device, arguments) if arguments["dtype"] is None else None
        with torch._C._ExcludeDispatchKeyGuard(keys):
            for name in self.tensors if dtype else ():
                tensor = arguments[name]
                if tensor is not None and tensor.is_floating_point() and tensor.dtype is not torch.float64:
                    arguments[name] = tensor.to(dtype)
            return self(arguments)

    def _vmap(self, info: Any, axes: Sequence[Any], *values: Any) -> tuple[Any, int]:
        arguments, mapped = dict(zip(self.names, values, strict=True)), []
        for name, axis in zip(self.tensors, axes, strict=False):
            if axis is not None:
                arguments[name] = arguments[name].movedim(axis, 0)
                mapped.append(name)
        return self.batched(arguments, mapped, info.batch_size), 0


class _Differentiated(Function):
    """A call of an operator, as autograd records it."""

    @staticmethod
    def forward(ctx: Any, operator: Operator, arguments: Arguments, has_grad: bool, *tensors: Tensor | None) -> Any:
        ctx.operator, ctx.options = operator, {name: arguments[name] for name in operator.names[len(tensors) :]}
        ctx.set_materialize_grads(False)
        ctx.save_for_forward(*tensors)
        needs = zip(operator.tensors, ctx.needs_input_grad[3:], strict=True)
        needed = [name for name, is_needed in needs if is_needed and has_grad]
        with torch._C._AutoDispatchBelowAutograd():
            if not torch._C._are_functorch_transforms_active():
                return operator.forward(ctx, arguments, needed)
            # A Function's forward runs with both modes off, and the transforms around this one need them.
            with torch.set_grad_enabled(has_grad), forward_ad._set_fwd_grad_enabled(True):
                return operator.forward(ctx, arguments, needed)

    @staticmethod
    @untraced
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        is_zero = all(gradient is None for gradient in gradients)
        found = {} if is_zero else ctx.operator.backward(ctx, ctx.options, *gradients)
        return None, None, None, *map(found.get, ctx.operator.tensors)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
        names = ctx.operator.tensors
        given = {name: tangent for name, tangent in zip(names, tangents[3:], strict=True) if tangent is not None}
        with forward_ad._set_fwd_grad_enabled(True):  # or a jvp around this one would get zeros
            primals = [x if x is None else forward_ad.unpack_dual(x, level=0).primal for x in ctx.saved_tensors]
            return ctx.operator.jvp(ctx.options | dict(zip(names, primals, strict=True)), given)
