"""Where each output of a resized axis lies in the source, by PyTorch's conventions."""

from __future__ import annotations

import math
from dataclasses import dataclass
from fractions import Fraction

MODES = {"nearest": 1, "linear": 2, "cubic": 4}  # with the width of each filter
_F32_COUNTS = 2**24  # up to here an f32 holds every position


@dataclass(frozen=True)
class Resampling:
    size: int
    outputs: int
    mode: str
    scale: float | None = None  # as the caller gave it; otherwise the sizes decide
    aligns_corners: bool = False
    is_antialiased: bool = False

    @property
    def step(self) -> Fraction:
        """The distance in the source between two outputs. Its denominator leaves `line` room in 64 bits."""
        if self.aligns_corners:
            step = Fraction(self.size - 1, self.outputs - 1) if self.outputs > 1 else Fraction(0)
        else:
            step = Fraction(self.size, self.outputs) if self.scale is None else 1 / Fraction(self.scale)
        return step.limit_denominator(2**58 // (self.size + 1))

    @property
    def line(self) -> tuple[int, int, int]:
        """Output `o` lies at `(line[0] * o + line[1]) / line[2]`. An antialiasing filter always aligns centres."""
        n, d = self.step.as_integer_ratio()
        aligns_centres = self.mode != "nearest" and (self.is_antialiased or not self.aligns_corners)
        return 2 * n, (n - d) * aligns_centres, 2 * d

    @property
    def rounds_step(self) -> bool:
        """PyTorch finds the nearest neighbour in f32, which picks another at some sizes."""
        return self.mode == "nearest" and max(self.size, self.outputs) <= _F32_COUNTS

    @property
    def has_rounding_errors(self) -> bool:
        return self.rounds_step and self.step.denominator.bit_count() * self.step.numerator.bit_count() > 1

    @property
    def stretch(self) -> Fraction:
        """Of the filter, so that every source element counts when the axis shrinks."""
        return max(self.step, Fraction(1)) if self.is_antialiased else Fraction(1)

    @property
    def taps(self) -> int:
        return 1 if self.mode == "nearest" else 2 * math.ceil(self.stretch * MODES[self.mode] / 2)

    @property
    def is_identity(self) -> bool:
        return self.size == self.outputs and (self.size == 1 or self.step == 1)
