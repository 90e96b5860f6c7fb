"""The pooling operators."""

from __future__ import annotations

from collections.abc import Collection
from math import prod
from typing import Any

import torch
from torch import Tensor

from gpudnn import ops
from gpudnn.api import functions, gradients
from gpudnn.descriptors.desc import Shape
from gpudnn.descriptors.geometry import pooling_windows
from gpudnn.torch.operators import SHAPE, WINDOW, Arguments, Operator, inferred_type, like, paired_padding

_OPTIONS = f"int[] kernel, {WINDOW}, bool ceil_mode"


def _pooled_shape(arguments: Arguments) -> Shape:
    shape, padding = tuple(arguments["src"].shape), paired_padding(arguments["padding"])
    geometry = arguments["kernel"], arguments["stride"], padding, arguments["dilation"], arguments["ceil_mode"]
    return *shape[:2], *(window.outputs for window in pooling_windows(shape, *geometry))


def _at_winners(values: Tensor, indices: Tensor) -> Tensor:
    """A window that lies wholly in padding has the index -1, and gets a zero."""
    rows = indices.shape[:2]  # torch.autograd's vectorized Jacobians can reshape, but not flatten
    planes = torch.nn.functional.pad(values.reshape(*rows, prod(values.shape[2:])), (1, 0))
    return planes.gather(2, indices.reshape(*rows, prod(indices.shape[2:])) + 1).reshape(indices.shape)


class _Pool(Operator):
    def autocast_type(self, device: str, arguments: Arguments) -> torch.dtype | None:
        """Of torch's own pools, it casts only those over three axes, on the CPU, that return no indices."""
        is_cast = device == "cpu" and len(arguments["kernel"]) == 3 and self is not MAX_POOL_WITH_INDICES
        return torch.float32 if is_cast else None


class _MaxPool(_Pool):
    def compute(self, arguments: Arguments) -> Any:
        return functions.max_pool(**arguments)

    def fake(self, arguments: Arguments) -> Any:
        return self.empty(arguments, _pooled_shape(arguments), arguments["dtype"] or arguments["src"].dtype)

    def forward(self, ctx: Any, arguments: Arguments, needed: Collection[str]) -> Any:
        return MAX_POOL_WITH_INDICES.forward(ctx, arguments, needed)[0] if needed else self(arguments)

    def backward(self, ctx: Any, options: Arguments, *gradients: Tensor | None) -> dict[str, Tensor]:
        return {
            "src": MAX_POOL_BACKWARD(options | ctx.like | {"diff_dst": gradients[0], "indices": ctx.saved_tensors[0]})
        }

    def jvp(self, arguments: Arguments, tangents: dict[str, Tensor]) -> Any:
        dst, indices = MAX_POOL_WITH_INDICES(arguments)
        return _at_winners(tangents["src"], indices).to(dst.dtype)


class _MaxPoolWithIndices(_MaxPool):
    def compute(self, arguments: Arguments) -> Any:
        return functions.max_pool(**arguments, return_indices=True)

    def fake(self, arguments: Arguments) -> tuple[Tensor, Tensor]:
        dst = super().fake(arguments)
        return dst, self.empty(arguments, dst.shape, torch.int64)

    def forward(self, ctx: Any, arguments: Arguments, needed: Collection[str]) -> tuple[Tensor, Tensor]:
        dst, indices = self(arguments)
        if needed:
            ctx.like = like(arguments["src"])
            ctx.save_for_backward(indices)
        return dst, indices

    def jvp(self, arguments: Arguments, tangents: dict[str, Tensor]) -> tuple[Tensor, None]:
        return super().jvp(arguments, tangents), None


class _AvgPool(_Pool):
    def compute(self, arguments: Arguments) -> Tensor:
        return functions.avg_pool(**arguments)

    def fake(self, arguments: Arguments) -> Tensor:
        dtype = arguments["dtype"] or inferred_type(ops.AvgPool, [arguments["src"]], (1,))
        return self.empty(arguments, _pooled_shape(arguments), dtype)

    def forward(self, ctx: Any, arguments: Arguments, needed: Collection[str]) -> Tensor:
        ctx.like = like(arguments["src"]) if needed else None
        return self(arguments)

    def backward(self, ctx: Any, options: Arguments, *gradients: Tensor | None) -> dict[str, Tensor]:
        return {"src": AVG_POOL_BACKWARD(options | ctx.like | {"diff_dst": gradients[0]})}

    def jvp(self, arguments: Arguments, tangents: dict[str, Tensor]) -> Tensor:
        return self(arguments | tangents)


class _PoolBackward(Operator):
    """It is linear in `diff_dst`."""

    def fake(self, arguments: Arguments) -> Tensor:
        return self.empty(arguments, arguments["shape"], arguments["dtype"])

    def forward(self, ctx: Any, arguments: Arguments, needed: Collection[str]) -> Tensor:
        if needed:
            ctx.like = like(arguments["diff_dst"])
            ctx.save_for_backward(arguments.get("indices"))
        return self(arguments)

    def jvp(self, arguments: Arguments, tangents: dict[str, Tensor]) -> Tensor:
        return self(arguments | tangents)


class _MaxPoolBackward(_PoolBackward):
    def compute(self, arguments: Arguments) -> Tensor:
        return gradients.max_pool_backward(src_shape=arguments.pop("shape"), **arguments)

    def backward(self, ctx: Any, options: Arguments, *gradients: Tensor | None) -> dict[str, Tensor]:
        return {"diff_dst": _at_winners(gradients[0], *ctx.saved_tensors)}


class _AvgPoolBackward(_PoolBackward):
    def compute(self, arguments: Arguments) -> Tensor:
        return gradients.avg_pool_backward(src_shape=arguments.pop("shape"), **arguments)

    def backward(self, ctx: Any, options: Arguments, *gradients: Tensor | None) -> dict[str, Tensor]:
        return {"diff_dst": AVG_POOL(options | ctx.like | {"src": gradients[0]})}


MAX_POOL = _MaxPool("max_pool", ["src"], _OPTIONS)
MAX_POOL_WITH_INDICES = _MaxPoolWithIndices("max_pool_with_indices", ["src"], _OPTIONS, "(Tensor, Tensor)")
MAX_POOL_BACKWARD = _MaxPoolBackward("max_pool_backward", ["diff_dst", "indices"], f"{SHAPE}, {_OPTIONS}")
AVG_POOL = _AvgPool("avg_pool", ["src"], f"{_OPTIONS}, bool count_include_pad")
AVG_POOL_BACKWARD = _AvgPoolBackward("avg_pool_backward", ["diff_dst"], f"{SHAPE}, {_OPTIONS}, bool count_include_pad")
