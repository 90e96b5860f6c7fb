"""Maximum and minimum filters, and grey morphology."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpudnn.kernels.window.filters import Operation, Stage
from gpudnn.ndimage import passes
from gpudnn.ndimage.arguments import Array, Image, on_host
from gpudnn.ndimage.passes import NOTHING, Floats, Then, Weights
from gpudnn.runtime.untraced import untraced


class Element(NamedTuple):
    """A structuring element: a box, or a footprint within one, which may have heights."""

    stages: Sequence[Stage]
    footprint: Floats | None
    heights: Floats | None = None

    @staticmethod
    def of(image: Image, size: Any, footprint: Any, structure: Any, mode: Any, origin: Any, axes: Any) -> Element:
        if size is not None and footprint is not None:
            warnings.warn("ignoring size because footprint is set", UserWarning, stacklevel=4)
        if structure is not None:
            structure = on_host("structure", structure, float)
            footprint = np.ones(structure.shape) if footprint is None else footprint
        if footprint is None and size is None:
            raise _NoElement("size or footprint must be given")
        if footprint is not None:
            footprint = on_host("footprint", footprint, bool)
            if not footprint.any():
                raise ValueError(f"footprint has no element that is set; its shape is {footprint.shape}")
            if structure is not None and structure.shape != footprint.shape:
                raise _NoElement(f"structure has shape {structure.shape}, and footprint {footprint.shape}")
            if structure is not None and not (image.dtype.is_float or np.all(np.abs(structure) < 2**63)):
                raise ValueError(f"structure has a height of {np.abs(structure).max()}, which no integer holds")
            if structure is not None or not footprint.all():
                stages = image.whole_window("footprint", footprint.shape, image.axes(axes), origin, mode)
                return Element(stages, footprint, structure if np.any(structure) else None)
            size = footprint.shape
        return Element(image.box(image.axes(axes), size, origin, mode), None)

    def extremes(self, image: Image, operation: Operation, then: Then = NOTHING) -> Array:
        arrays = (None if x is None else Weights.of(x) for x in (self.footprint, self.heights))
        return passes.extremes(image, self.stages, operation, *arrays, then=then)

    def erode(self, image: Image, then: Then = NOTHING) -> Array:
        return self._replace(heights=None if self.heights is None else -self.heights).extremes(image, "min", then)

    def dilate(self, image: Image, then: Then = NOTHING) -> Array:
        arrays = (None if x is None else np.flip(x) for x in (self.footprint, self.heights))
        return Element([stage.flipped() for stage in self.stages], *arrays).extremes(image, "max", then)

    def open(self, image: Image, then: Then = NOTHING) -> Array:
        return self.dilate(image._replace(array=self.erode(image.intermediate(image.dtype))), then)

    def close(self, image: Image, then: Then = NOTHING) -> Array:
        return self.erode(image._replace(array=self.dilate(image.intermediate(image.dtype))), then)


class _NoElement(RuntimeError, ValueError):
    """SciPy's filters raise the first, and its morphology the second."""


@untraced
def maximum_filter1d(
    input: Array,
    size: int,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: int = 0,
) -> Array:
    """The maximum of `size` neighbours along `axis`, or NaN if one of them is."""
    image = Image.of(input, output, cval)
    return passes.extremes(image, [image.stage(image.axis(axis), size, origin, mode)], "max")


@untraced
def maximum_filter(
    input: Array,
    size: Any = None,
    footprint: Any = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: float = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Array:
    """The maximum under a box or a footprint, or NaN if that holds one."""
    image = Image.of(input, output, cval)
    return Element.of(image, size, footprint, None, mode, origin, axes).extremes(image, "max")


@untraced
def minimum_filter1d(
    input: Array,
    size: int,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: int = 0,
) -> Array:
    """The minimum of `size` neighbours along `axis`, or NaN if one of them is."""
    image = Image.of(input, output, cval)
    return passes.extremes(image, [image.stage(image.axis(axis), size, origin, mode)], "min")


@untraced
def minimum_filter(
    input: Array,
    size: Any = None,
    footprint: Any = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: float = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Array:
    """The minimum under a box or a footprint, or NaN if that holds one."""
    image = Image.of(input, output, cval)
    return Element.of(image, size, footprint, None, mode, origin, axes).extremes(image, "min")


def _operator(name: str, summary: str, compute: Callable[[Element, Image], Array]) -> Callable[..., Array]:
    """They all take the same arguments."""

    def function(
        input: Array,
        size: Any = None,
        footprint: Any = None,
        structure: Any = None,
        output: Any = None,
        mode: Any = "reflect",
        cval: float = 0.0,
        origin: Any = 0,
        *,
        axes: Any = None,
    ) -> Array:
        image = Image.of(input, output, cval)
        return compute(Element.of(image, size, footprint, structure, mode, origin, axes), image)

    function.__name__, function.__qualname__, function.__doc__ = name, name, summary
    return untraced(function)


def _gradient(element: Element, image: Image) -> Array:
    """SciPy ignores an `output` that is only a type, and so does this."""
    image = image if image.out is not None else image.intermediate(image.dtype)
    return element.erode(image, Then(("sub_from",), element.dilate(image.intermediate(image.dtype))))


grey_erosion = _operator("grey_erosion", "The minimum under an element, less its heights.", Element.erode)
grey_dilation = _operator(
    "grey_dilation", "The maximum under the mirror image of an element, plus its heights.", Element.dilate
)
grey_opening = _operator("grey_opening", "The dilation of the erosion.", Element.open)
grey_closing = _operator("grey_closing", "The erosion of the dilation.", Element.close)
morphological_gradient = _operator("morphological_gradient", "The dilation less the erosion.", _gradient)
white_tophat = _operator(
    "white_tophat", "The input less its opening.", lambda element, x: element.open(x, Then(("sub_from",), x.array))
)
black_tophat = _operator(
    "black_tophat", "The closing less the input.", lambda element, x: element.close(x, Then(("sub",), x.array))
)
