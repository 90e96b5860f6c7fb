"""The operation under `gpudnn.ndimage`, which checks the user's arguments."""

from __future__ import annotations

from dataclasses import dataclass

from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.expression import Builder
from gpudnn.descriptors.numbers import Number, Scalar
from gpudnn.descriptors.types import DataType, boolean, f32, f64, u8
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.window import filters
from gpudnn.ops.chain import Chain
from gpudnn.ops.op import Op


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Filter(Op):
    """Its fields are those of `filters.Filter`.

    `steps` then apply to the result in its own type, where integers wrap: "square", "sqrt", and with `other` "add",
    "sub" and "sub_from".
    """

    name, operands = "filter", ("src", "weights", "taps", "other", "fill")

    src: Desc
    stages: tuple[filters.Stage, ...]
    operation: filters.Operation
    computing_type: DataType
    result_type: DataType
    fill: Number = 0
    weights: Desc | None = None
    taps: Desc | None = None
    commutes: bool = False
    is_bounded: bool = False
    steps: tuple[str, ...] = ()
    other: Desc | None = None

    def infer(self, chain: Chain) -> filters.Filter:
        src, result = chain.tensor("src", self.src), self.result_type
        given = {"weights": self.weights, "taps": self.taps, "other": self.other}
        weights, taps, other = (None if desc is None else chain.tensor(name, desc) for name, desc in given.items())
        stored = f32 if result.is_float and result.bits < 32 else result
        output = chain.finish(chain.computed(result, src.dtype), src.shape, self.src.layout)
        if self.steps:
            output = output.starting_from(lambda builder: self._steps(builder, stored, other))
        types, fill = (self.computing_type, stored), Scalar("fill", filters.fill_type(self.computing_type))
        known = self.commutes, self.is_bounded
        return filters.Filter(src, self.stages, self.operation, *types, fill, output, weights, taps, *known)

    def _steps(self, builder: Builder, stored: DataType, other: Operand | None) -> int:
        dtype = u8 if stored is boolean else stored
        cast, x = "convert" if dtype.is_float else "truncate", builder.computed()
        for step in self.steps:
            if step == "square":
                x = builder.apply("mul", dtype, x, x)
            elif step == "sqrt":
                x = builder.apply(cast, dtype, builder.apply("sqrt", f64 if self.computing_type is f64 else f32, x))
            else:
                y = builder.apply(cast, dtype, builder.tensor(other))
                x = builder.apply("sub", dtype, y, x) if step == "sub_from" else builder.apply(step, dtype, x, y)
        return builder.apply("convert", stored, x)
