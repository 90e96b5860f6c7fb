"""Checks the arguments that the filters share. An error has SciPy's class, and its key words."""

from __future__ import annotations

import operator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from gpudnn.descriptors.desc import Shape
from gpudnn.descriptors.types import DataType, as_type
from gpudnn.descriptors.window import Window, is_sequence
from gpudnn.kernels.window.filters import Stage
from gpudnn.runtime.arrays import inspect, refuse_masks, to_numpy
from gpudnn.runtime.engine import Engine

Array = Any  # of NumPy, dpnp, CuPy or torch
_PADDING_MODES = {
    "reflect": "symmetric",
    "mirror": "reflect",
    "nearest": "replicate",
    "wrap": "circular",
    "constant": "zeros",
    "grid-mirror": "symmetric",
    "grid-wrap": "circular",
    "grid-constant": "zeros",
}


def _is_array(x: Any) -> bool:
    has_shape = hasattr(type(x), "shape") or hasattr(x, "shape")  # a nested tensor's own raises
    return has_shape and not isinstance(x, type | np.dtype | np.generic)


def _check_real(name: str, x: Any) -> None:
    if "complex" in type(x).__name__ or getattr(getattr(x, "dtype", None), "kind", "") == "c":
        raise TypeError(f"{name} is complex, which is not supported; filter the real and imaginary parts one by one")


def on_host(name: str, values: Any, dtype: Any) -> np.ndarray[Any, Any]:
    """Weights or a footprint, from a list or from an array of any engine."""
    refuse_masks(values)
    values = values if _is_array(values) else np.asarray(values)
    _check_real(name, values)
    return np.asarray(values if type(values) is np.ndarray else to_numpy(values), dtype)


def for_each(name: str, value: Any, count: int) -> list[Any]:
    """One value for each of `count` axes."""
    if isinstance(value, str | int | float | None) or not np.iterable(value):
        return [value] * count
    values = list(value)
    if len(values) != count:
        raise RuntimeError(
            f"{name} is {value!r}; a sequence argument must have length equal to input rank or len(axes): {count}"
        )
    return values


@lru_cache(1024)
def _stage(axis: int, length: int, size: int, origin: int, mode: str) -> Stage:
    if size < 1:
        raise RuntimeError(f"a filter's size must be at least 1, got {size}")
    if not 0 <= (before := size // 2 + origin) < size:
        raise ValueError(f"origin must be from {-(size // 2)} to {(size - 1) // 2} for size {size}, got {origin}")
    return Stage(axis, Window(length, size, before=before, after=size - 1 - before), _PADDING_MODES[mode])


class Image(NamedTuple):
    """The input, and the result that the caller asked for."""

    array: Array
    shape: Shape
    dtype: DataType
    engine: Engine
    result_type: DataType
    out: Array
    cval: float

    @staticmethod
    def of(input: Any, output: Any, cval: Any) -> Image:
        refuse_masks(input)
        array = input if _is_array(input) else np.asarray(input)
        _check_real("input", array)
        _check_real("cval", cval)
        data, out = inspect(array), output if _is_array(output) else None
        shape, result_type = data.desc.shape, data.desc.dtype
        if out is not None:
            _check_real("output", out)
            if (desc := inspect(out).desc).shape != shape:
                raise RuntimeError(f"output has shape {desc.shape}, but input has {shape}")
            result_type = desc.dtype
        elif output is not None:
            try:
                result_type = as_type(np.dtype(output) if isinstance(output, str | type) else output)
            except (TypeError, ValueError):
                raise TypeError(f"output must be an array or a real type, got {output!r}") from None
        number = int(cval) if isinstance(cval, int | np.integer) else float(cval)
        return Image(array, shape, data.desc.dtype, data.engine, result_type, out, number)

    def intermediate(self, result_type: DataType | None = None) -> Image:
        """The same, for a result that the caller does not get."""
        return self._replace(out=None, result_type=result_type or self.result_type)

    def axis(self, axis: int) -> int:
        if not -len(self.shape) <= operator.index(axis) < len(self.shape):
            raise np.exceptions.AxisError(f"axis {axis} is out of range for an input of shape {self.shape}")
        return operator.index(axis) % len(self.shape)

    def axes(self, axes: Any) -> list[int]:
        if axes is None:
            return list(range(len(self.shape)))
        found = list(map(self.axis, axes if np.iterable(axes) else [axes]))
        if len(set(found)) < len(found):
            raise ValueError(f"axes must be unique, got {axes!r}")
        return found

    def stage(self, axis: int, size: int, origin: int, mode: str) -> Stage:
        if not isinstance(mode, str) or mode not in _PADDING_MODES:
            raise RuntimeError(f"mode must be one of {', '.join(_PADDING_MODES)}; got {mode!r}")
        return _stage(axis, self.shape[axis], operator.index(size), operator.index(origin), mode)

    def box(self, axes: list[int], size: Any, origin: Any, mode: Any) -> list[Stage]:
        """A stage for each axis along which the box is more than one element."""
        columns = (for_each(name, x, len(axes)) for name, x in (("size", size), ("origin", origin), ("mode", mode)))
        return [self.stage(axis, int(n), *rest) for axis, n, *rest in zip(axes, *columns, strict=True) if n > 1]

    def whole_window(self, name: str, shape: Shape, axes: list[int], origin: Any, mode: Any) -> list[Stage]:
        """For weights or a footprint. As in SciPy, their axes go to `axes` in ascending order."""
        if len(shape) != len(axes) or 0 in shape:
            raise RuntimeError(
                f"{name}.ndim ({len(shape)}) must match len(axes) ({len(axes)}), with no size 0: {shape}"
            )
        if is_sequence(mode) and not isinstance(mode, str):
            raise RuntimeError(f"A sequence of modes is not supported with {name}, got mode={mode!r}")
        origins = for_each("origin", origin, len(axes))
        if len(axes) < len(self.shape):
            origins = [origin for _, origin in sorted(zip(axes, origins, strict=True))]
        return [self.stage(*row, mode) for row in zip(sorted(axes), shape, origins, strict=True)]
