"""`compare`: check a pipeline of one's own call by call, against another engine or the float64 reference."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import tee
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from gpudnn.descriptors.desc import Shape
from gpudnn.descriptors.types import DataType, f32
from gpudnn.planning.primitive import Primitive
from gpudnn.reference.comparison import FAST_MATH_TOLERANCE, tolerance, typical_magnitude
from gpudnn.reference.conversion import convert, spacing
from gpudnn.reference.expressions import Nudge, unmoved
from gpudnn.reference.values import Array, is_integer, load, real
from gpudnn.runtime.arrays import Tensor, inspect, read_bytes
from gpudnn.runtime.engine import Data, Engine, Event
from gpudnn.runtime.observers import IS_COMPARING, RECORDER, Call, observing, setting
from gpudnn.runtime.untraced import untraced
from gpudnn.tools.expecting import expected

Results = dict[str, Array]
_NUDGE = 1 / 16  # of a type's tolerance: some 16 units in the last place
_NUDGED_RUNS = 8


class Reference:
    """Stands where an engine would, for `gpudnn.reference`."""

    name = "the reference"


class Divergence(NamedTuple):
    """Where a call's result left the tolerance: the first such element, and how many there are."""

    call: int  # counted from 0
    primitive: Primitive
    output: str
    index: Shape  # type: ignore[assignment]
    value: float
    expected: float  # what the other engine or the reference gave
    elements: int


@dataclass(frozen=True)
class Comparison:
    """What `compare` found. It is true if every call agreed, and prints as a report."""

    result: Any = field(repr=False)  # what the function returned
    against: Engine | Reference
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


def _copy(data: Data) -> Tensor:
    return Tensor(data.desc, read_bytes(data))


@np.errstate(all="ignore")
def _differing(got: Array, expected: Array, allowance: Any) -> Array:
    if is_integer(got):  # exactly, though the difference may not fit the type
        distance = real(np.maximum(got, expected).astype(np.uint64) - np.minimum(got, expected).astype(np.uint64))
    else:
        distance = np.abs(got - expected)
    is_same = (got == expected) | (np.isnan(got) & np.isnan(expected))
    return np.asarray(~is_same & ~((distance <= allowance) & np.isfinite(distance)))


def _nudger(seed: int, sign: int) -> Nudge:
    """Whole numbers stay as they are, since counts and indices in floats are exact."""
    random = np.random.default_rng(seed)

    def nudge(values: Array, dtype: DataType) -> Array:
        is_exact = (values == np.rint(values)) & (np.abs(values) < 2.0 ** max(dtype.mantissa, f32.mantissa))
        factors = 1 + sign * _NUDGE * tolerance(dtype) * random.standard_normal(np.shape(values))
        return np.where(is_exact, values, values * factors)

    return nudge


@dataclass
class _Witness:
    """Repeats each call that it sees, from copies of its inputs."""

    against: Engine | Reference
    rtol: float | None
    atol: float | None
    calls: list[Primitive] = field(default_factory=list)
    divergences: list[Divergence] = field(default_factory=list)

    def __call__(self, call: Call) -> Event:
        primitive = call.primitive
        if isinstance(self.against, Engine) and primitive.engine.toolchain == self.against.toolchain:
            raise ValueError(
                f"this would compare {self.against.name} with itself, since the arrays of call {len(self.calls)} "
                f"({type(primitive).__name__}) are there; move them, or name another engine or 'reference' in against="
            )
        call.wait_for_inputs()
        before = {name: _copy(data) for name, data in call.arrays.items()}
        event = call.run()
        event.wait()
        runs = _repeated(call, before, self.against) if isinstance(self.against, Engine) else _referred(call, before)
        first = next(runs)
        for (name, wanted), later in zip(first.items(), tee(runs, len(first)), strict=True):
            got = load(_copy(call.arrays[name]).numpy())
            wrong = self._wrong(primitive, name, got, wanted, map(itemgetter(name), later))
            if wrong.any():
                index = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
                values = got[index].item(), wanted[index].item()
                self.divergences.append(Divergence(len(self.calls), primitive, name, index, *values, int(wrong.sum())))
        self.calls.append(primitive)
        return event

    def _wrong(self, primitive: Primitive, name: str, got: Array, wanted: Array, runs: Iterator[Array]) -> Array:
        """The elements that are neither near those `wanted`, nor within the range that further `runs` span."""
        low = high = wanted
        allowance = self._allowance(primitive, name, real(low))
        wrong = _differing(got, low, allowance)
        while wrong.any() and self.atol is None and (run := next(runs, None)) is not None:
            low, high = np.fmin(low, run), np.fmax(high, run)
            nearest = np.where((got == got) & (low == low), np.clip(got, low, high), run)
            wrong &= _differing(got, nearest, allowance)
        return wrong

    @np.errstate(all="ignore")
    def _allowance(self, primitive: Primitive, name: str, expected: Array) -> Any:
        """By default, the noise of sums made in another order, and the step that it may tip the final rounding by."""
        if name == "indices":
            return 0
        op, stored, noise, rounding = primitive.op, primitive.descs[name].dtype, 0.0, np.zeros(())
        if (computed := stored if op.fused else op.inferred_type).is_float:
            noise = FAST_MATH_TOLERANCE if op.arguments.get("math") == "fast" else tolerance(computed)
            largest = np.abs(expected).max(initial=0, where=np.isfinite(expected))
            rounding = spacing(expected, stored) + op.inner_rounding * largest
        rtol = noise if self.rtol is None else self.rtol
        atol = noise * typical_magnitude([expected]) + rounding if self.atol is None else self.atol
        return atol + rtol * np.abs(expected)


def _repeated(call: Call, before: Mapping[str, Tensor], engine: Engine) -> Iterator[Results]:
    copies = {name: inspect(Tensor(x.desc, engine.array(x.raw))) for name, x in before.items()}
    call.primitive.on(engine).run(copies, call.numbers).wait()
    yield {name: load(_copy(copies[name]).numpy()) for name in call.primitive.op.outputs}


def _referred(call: Call, before: Mapping[str, Tensor]) -> Iterator[Results]:
    """The reference's results. Then those with each float nudged, which show how far rounding alone can move them:
    past a threshold, or by much where terms cancel.
    """
    op, descs = call.primitive.op, call.primitive.descs
    values = {name: x.numpy().reshape(op.tensors[name].shape) for name, x in before.items()}
    nudges = (_nudger(seed, sign) for seed in range(_NUDGED_RUNS // 2) for sign in (1, -1))
    for nudge in (unmoved, *nudges):
        results = expected(op, values, call.numbers, nudge)
        yield {name: load(convert(x, descs[name].dtype)).reshape(descs[name].shape) for name, x in results.items()}


@untraced
def compare(
    fn: Callable[..., Any],
    *args: Any,
    against: Any = "host",
    rtol: float | None = None,
    atol: float | None = None,
    **keywords: Any,
) -> Comparison:
    """Run `fn(*args, **keywords)`, and repeat each gpudnn call of this thread on the engine `against`, or "reference".

    Each repeat gets copies of the very same inputs, so an error shows in the call that made it, and in no later one.
    Elements agree if `abs(value - expected) <= atol + rtol * abs(expected)`. The defaults allow for the order of a sum
    and for one step of the result's type, and for nothing where the arithmetic is on integers.
    """
    for name, value in {"rtol": rtol, "atol": atol}.items():
        if value is not None and not value >= 0:
            raise ValueError(f"{name} must be 0 or more, got {value}")
    if RECORDER.get() is not None:
        raise ValueError("inside dnn.fuse or dnn.capture there are no values to compare")
    witness = _Witness(Reference() if against == "reference" else Engine(against), rtol, atol)
    with setting(IS_COMPARING, True), observing(witness):
        result = fn(*args, **keywords)
    if not witness.calls:
        raise ValueError("the function made no gpudnn call in this thread, so there is nothing to compare")
    return Comparison(result, witness.against, tuple(witness.calls), tuple(witness.divergences))
