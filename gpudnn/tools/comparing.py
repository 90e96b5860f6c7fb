"""`compare`: check a pipeline of one's own on one engine against another, call by call."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from gpudnn.descriptors.desc import Shape
from gpudnn.planning.primitive import Primitive
from gpudnn.reference.comparison import tolerance, typical_magnitude
from gpudnn.reference.conversion import spacing
from gpudnn.reference.values import Array, is_integer, load, real
from gpudnn.runtime.arrays import Tensor, inspect, read_bytes
from gpudnn.runtime.engine import Engine, Event
from gpudnn.runtime.observers import IS_COMPARING, RECORDER, Call, observing, setting
from gpudnn.runtime.untraced import untraced

_FAST_MATH_TOLERANCE = 2.0**-8  # TF32 keeps ten bits of each factor


class Divergence(NamedTuple):
    """Where a call's result left the tolerance: the first such element, and how many there are."""

    call: int  # counted from 0
    primitive: Primitive
    output: str
    index: Shape  # type: ignore[assignment]
    value: float
    expected: float  # what the other engine gave
    elements: int


@dataclass(frozen=True)
class Comparison:
    """What `compare` found. It is true if every call agreed, and prints as a report."""

    result: Any = field(repr=False)  # what the function returned
    against: Engine
    calls: tuple[Primitive, ...]
    divergences: tuple[Divergence, ...]

    @property
    def first(self) -> Divergence | None:
        return next(iter(self.divergences), None)

    def __bool__(self) -> bool:
        return not self.divergences

    def __str__(self) -> str:
        if self.first is None:
            return f"all {len(self.calls)} calls agree with {self.against.name}"
        call, primitive, output, index, value, expected, elements = self.first
        diverging = len({divergence.call for divergence in self.divergences})
        return (
            f"{diverging} of {len(self.calls)} calls diverge. The first is call {call}, by {primitive.impl}:\n"
            f"  {primitive}\n"
            f"  {output}{list(index)} is {value} on {primitive.engine.name} and {expected} on {self.against.name}; "
            f"{elements} of {primitive.descs[output].size} elements differ"
        )


@dataclass
class _Witness:
    """Repeats each call that it sees on its own engine."""

    engine: Engine
    rtol: float | None
    atol: float | None
    calls: list[Primitive] = field(default_factory=list)
    divergences: list[Divergence] = field(default_factory=list)

    def __call__(self, call: Call) -> Event:
        primitive = call.primitive
        if primitive.engine.toolchain == self.engine.toolchain:
            raise ValueError(
                f"this would compare {self.engine.name} with itself, since the arrays of call {len(self.calls)} "
                f"({type(primitive).__name__}) are there; move them, or name another engine in against="
            )
        twin = primitive.on(self.engine)
        call.wait_for_inputs()
        copies = {name: Tensor(data.desc, self.engine.array(read_bytes(data))) for name, data in call.arrays.items()}
        event = call.run()
        event.wait()
        twin.run({name: inspect(copy) for name, copy in copies.items()}, call.numbers).wait()

        for name in primitive.op.outputs:
            got = load(Tensor(call.arrays[name].desc, read_bytes(call.arrays[name])).numpy())
            expected = load(copies[name].numpy())
            wrong = self._differing(primitive, name, got, expected)
            if wrong.any():
                index = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
                values = got[index].item(), expected[index].item()
                self.divergences.append(Divergence(len(self.calls), primitive, name, index, *values, int(wrong.sum())))
        self.calls.append(primitive)
        return event

    @np.errstate(all="ignore")
    def _differing(self, primitive: Primitive, name: str, got: Array, expected: Array) -> Array:
        if is_integer(got):  # exactly, though the difference may not fit the type
            distance = real(np.maximum(got, expected).astype(np.uint64) - np.minimum(got, expected).astype(np.uint64))
        else:
            distance = np.abs(got - expected)
        is_same = (got == expected) | (np.isnan(got) & np.isnan(expected))
        is_close = (distance <= self._allowance(primitive, name, real(expected))) & np.isfinite(distance)
        return np.asarray(~is_same & ~is_close)

    def _allowance(self, primitive: Primitive, name: str, expected: Array) -> Any:
        """By default, the noise of sums made in another order, and the step that it may tip the final rounding by."""
        if name == "indices":
            return 0
        noise, rounding = 0.0, np.zeros(())
        if primitive.op.inferred_type.is_float:
            is_fast = primitive.op.arguments.get("math") == "fast"
            noise = _FAST_MATH_TOLERANCE if is_fast else tolerance(primitive.op.inferred_type)
            rounding = spacing(expected, primitive.descs[name].dtype)
        rtol = noise if self.rtol is None else self.rtol
        atol = noise * typical_magnitude([expected]) + rounding if self.atol is None else self.atol
        return atol + rtol * np.abs(expected)


@untraced
def compare(
    fn: Callable[..., Any], *args: Any, against: Any = "host", rtol: float | None = None, atol: float | None = None
) -> Comparison:
    """Run `fn(*args)` where its arrays live, and repeat each gpudnn call of this thread on the engine `against`.

    Each repeat gets copies of the very same inputs, so an error shows in the call that made it, and in no later one.
    Elements agree if `abs(value - expected) <= atol + rtol * abs(expected)`. The defaults allow for the order of a sum
    and for one step of the result's type, and for nothing where the arithmetic is on integers.
    """
    for name, value in {"rtol": rtol, "atol": atol}.items():
        if value is not None and not value >= 0:
            raise ValueError(f"{name} must be 0 or more, got {value}")
    if RECORDER.get() is not None:
        raise ValueError("inside dnn.capture there are no values to compare")
    witness = _Witness(Engine(against), rtol, atol)
    with setting(IS_COMPARING, True), observing(witness):
        result = fn(*args)
    if not witness.calls:
        raise ValueError("the function made no gpudnn call in this thread, so there is nothing to compare")
    return Comparison(result, witness.engine, tuple(witness.calls), tuple(witness.divergences))
