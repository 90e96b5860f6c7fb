"""benchdnn's descriptors that only give shapes, such as `8x16x5x5:1x16` and `mb8ic64ih56`."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from gpudnn.descriptors.desc import Shape, broadcast_shapes
from gpudnn.tools.notation.problem import AXES, CannotRun, Problem, check_shapes, read_keys, read_size, spatial_axes

_SHAPE = re.compile(r"[0-9]+(x[0-9]+)*")
_EPS = re.compile(r"eps([0-9]*\.?[0-9]+(?:e[-+]?[0-9]+)?)_?")


@dataclass(frozen=True)
class ShapesProblem(Problem):
    shapes: tuple[Shape, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        check_shapes(*self.shapes)

    @classmethod
    def read(cls, text: str) -> ShapesProblem:
        if not all(map(_SHAPE.fullmatch, text.split(":"))):
            raise ValueError("expected one shape, as in '8x64x56x56', or several, joined by ':'")
        return cls(tuple(tuple(map(read_size, shape.split("x"))) for shape in text.split(":")))

    def resized(self, batch: int | None, most: int | None) -> ShapesProblem:
        """A shape that does not have the batch keeps its first size."""
        old = max(shape[0] for shape in self.shapes)

        def resized(shape: Shape) -> Shape:
            first = batch if batch and shape[0] == old else shape[0]
            return (first, *shape[1:2], *(min(size, most or size) for size in shape[2:]))

        return replace(self, shapes=tuple(map(resized, self.shapes)))

    def __str__(self) -> str:
        return ":".join("x".join(map(str, shape)) for shape in self.shapes) + self._label()


@dataclass(frozen=True)
class BinaryProblem(ShapesProblem):
    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.shapes) != 2 or len(self.a) != len(self.b):
            raise CannotRun(f"expected two shapes of one rank, as in '8x16x5x5:1x16', got {self.shapes}")
        check_shapes(self.dst)

    @classmethod
    def read(cls, text: str) -> BinaryProblem:
        if ":" not in text:
            raise ValueError("expected two shapes, as in '8x16x5x5:1x16'")
        a, b, *rest = ShapesProblem.read(text).shapes
        return cls((a, b + (1,) * (len(a) - len(b)), *rest))  # on the right, unlike NumPy

    @classmethod
    def of(cls, a: Sequence[int], b: Sequence[int]) -> BinaryProblem:
        """From the shapes that `binary` takes, which NumPy's rule extends on the left."""
        rank = max(len(a), len(b), 1)
        return cls(tuple((1,) * (rank - len(shape)) + tuple(shape) for shape in (a, b)))

    @property
    def a(self) -> Shape:
        return self.shapes[0]

    @property
    def b(self) -> Shape:
        return self.shapes[1]

    @property
    def dst(self) -> Shape:
        shape = broadcast_shapes(self.a, self.b)
        if shape is None:
            raise CannotRun(f"shapes {self.a} and {self.b} do not broadcast")
        return shape


@dataclass(frozen=True)
class ImageProblem(Problem):
    """Of a norm, or of resampling. As in a convolution, `ih` alone is a square and `id` alone a cube."""

    src: Shape
    outputs: Shape = ()  # the spatial sizes after resampling
    groups: int | None = None
    eps: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_shapes(self.src, self.src[:2] + self.outputs)
        if len(self.src) - 2 > len(AXES):
            raise ValueError(f"expected at most 3 spatial axes, got {self.src}")

    @classmethod
    def read(cls, text: str) -> ImageProblem:
        keys, eps = read_keys(_EPS.sub("", text), "mb|ic|g|[io][dhw]", "ic"), _EPS.findall(text)
        present = "".join(axis for axis in AXES if "i" + axis in keys)
        axes = spatial_axes(present)
        if (resampled := "".join(axis for axis in AXES if "o" + axis in keys)) not in ("", present):
            raise ValueError(f"it has input sizes for the axes {present!r}, but output sizes for {resampled!r}")
        src = (keys.get("mb", 2), keys["ic"], *(keys["i" + axis] for axis in axes))
        outputs = tuple(keys["o" + axis] for axis in axes if resampled)
        return cls(src, outputs, keys.get("g"), float(eps[-1]) if eps else None)

    def resized(self, batch: int | None, most: int | None) -> ImageProblem:
        """Both sides of a resampling shrink alike."""
        pairs = zip(self.src[2:], self.outputs or self.src[2:], strict=True)
        shares = [min(1, most / max(*pair, 1)) if most else 1 for pair in pairs]

        def shrunk(sizes: Shape) -> Shape:
            return tuple(min(size, max(1, round(size * share))) for size, share in zip(sizes, shares, strict=False))

        return replace(
            self, src=(batch or self.src[0], self.src[1], *shrunk(self.src[2:])), outputs=shrunk(self.outputs)
        )

    def __str__(self) -> str:
        text = f"{'' if self.groups is None else f'g{self.groups}'}mb{self.src[0]}ic{self.src[1]}"
        for position, axis in enumerate(AXES[len(AXES) + 2 - len(self.src) :]):
            text += f"_i{axis}{self.src[2 + position]}" + (f"o{axis}{self.outputs[position]}" if self.outputs else "")
        return text + ("" if self.eps is None else f"_eps{self.eps!r}") + self._label()
