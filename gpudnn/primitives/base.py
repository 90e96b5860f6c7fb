"""`Primitive`: a problem that is planned once and run many times."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import fields
from functools import cached_property, partial
from inspect import signature
from time import perf_counter
from typing import Any, ClassVar

from gpudnn.descriptors.attributes import Number, PostOp, Quant, plain
from gpudnn.descriptors.desc import Desc, Shape, broadcast_shapes
from gpudnn.descriptors.limits import MAX_POST_OPS
from gpudnn.descriptors.tags import Layout
from gpudnn.descriptors.types import DataType
from gpudnn.kernels.elementwise import zero_pad
from gpudnn.kernels.epilogue.output import Chain, Computed, Link, Output
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.math.custom import Custom
from gpudnn.kernels.math.ops import OPS, ScalarOp
from gpudnn.kernels.plan import Plan
from gpudnn.planning.selection import Choice, Implementation, choose, named
from gpudnn.planning.tuning import fastest_plan
from gpudnn.primitives import results
from gpudnn.primitives.observers import OBSERVERS, Call
from gpudnn.runtime.arrays import inspect
from gpudnn.runtime.engine import Data, Engine, Event
from gpudnn.runtime.runner import RECORDER, Runner
from gpudnn.runtime.toolchain import Recent

QUANT_FIELDS = tuple(field.name for field in fields(Quant))


class Primitive:
    """Immutable once made, so threads may share it. A call takes arrays by keyword, and returns an event at once."""

    implementations: ClassVar[Sequence[Implementation[Any]]]
    outputs: ClassVar[tuple[str, ...]] = ("dst",)
    channel_axis: ClassVar[int] = 1  # that 1-D scales and prelu weights run along

    engine: Engine
    descs: dict[str, Desc]  # of every tensor that a call supplies
    dst: Desc
    inferred_type: DataType  # that `dst` has unless the caller names one
    impl: str
    plan: Plan
    compile_seconds: float  # spent planning its kernels, and compiling or loading them
    _recipe: tuple[Any, dict[str, Any]]

    def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
        self = super().__new__(cls)
        self._recipe = _snapshot(arguments), {name: _snapshot(value) for name, value in keywords.items()}
        return self

    def __init__(self, engine: Any, tune: bool = False) -> None:
        self.engine, self.descs, self._tunes = Engine(engine), {}, tune
        self._numbers: dict[str, Any] = {}  # the scales and quant that a call may replace
        self._operand_names: list[str] = []
        self._pointwise: set[str] = set()  # inputs that are read only where, and just before, dst is written

    def __getattr__(self, name: str) -> Desc:
        """`primitive.src`, `primitive.weights` and so on are the descriptors that its calls must match."""
        try:
            descs: dict[str, Desc] = vars(self)["descs"]
            return descs[name]
        except KeyError:
            raise AttributeError(f"{type(self).__name__} has no {name!r}") from None

    def __repr__(self) -> str:
        tensors = ", ".join(f"{name}={desc}" for name, desc in self.descs.items())
        return f"{type(self).__name__}({tensors})"

    def explain(self) -> str:
        """The implementation that was chosen, why each earlier one declined, and the kernels that a call launches."""
        lines = [f"{type(self).__name__} on {self.engine.name}: {self.impl}"]
        lines += [f"  not {name}: {reason}" for name, reason in self._declined.items()]
        lines += [f"  tile: {tuning}" for tuning in self.plan.tunings]
        kernels = ", ".join(launch.kernel.body.__name__ for launch in self.plan.launches) or "none"
        return "\n".join([*lines, f"  kernels: {kernels}; scratch memory: {sum(self.plan.scratch.values())} bytes"])

    @cached_property
    def arguments(self) -> dict[str, Any]:
        """What it was made with, by name, defaults included."""
        arguments, keywords = self._recipe
        bound = signature(type(self).__init__).bind(self, *arguments, **keywords)
        bound.apply_defaults()
        return {name: value for name, value in bound.arguments.items() if name not in ("self", "engine")}

    def remade(self, engine: Engine, **changes: Any) -> Primitive:
        """A primitive for the very same tensors, with those of the `changes` that its class has keywords for."""
        changes = {**self.descs, "dtype": None, "layout": None, **changes}
        return type(self)(engine, **{name: changes.get(name, value) for name, value in self.arguments.items()})

    # Planning, for subclasses.

    def _tensor(self, name: str, desc: Desc, usual: Layout | None = None) -> Operand:
        if not isinstance(desc, Desc):
            hint = "; dnn.describe(array) gives an array's" if hasattr(desc, "shape") else ""
            raise TypeError(f"{name} must be an array, or a Desc for a primitive; got {type(desc).__name__}{hint}")
        self.descs[name] = Desc(desc.shape, desc.dtype, usual) if desc.is_any else desc
        return Operand.of(name, self.descs[name])

    def _operand(self, name: str, given: Any, shape: Shape, is_per_channel: bool = False) -> Operand | Number:
        """A number, or a tensor that broadcasts to `shape`."""
        if isinstance(given := plain(given), Number):
            return given
        operand = self._tensor(name, given)
        if is_per_channel and operand.size == 1:
            operand = operand.arranged()
        elif is_per_channel and operand.rank == 1 and shape:
            axis = min(self.channel_axis, len(shape) - 1) % len(shape)
            if operand.size != shape[axis]:
                raise ValueError(
                    f"{name} has {operand.size} values; expected 1, or one for each of {shape[axis]} channels"
                )
            operand = operand.arranged(0, *[()] * (len(shape) - 1 - axis))
        if broadcast_shapes(operand.shape, shape) != shape:
            raise ValueError(f"{name} has shape {given.shape}; expected one that broadcasts to {shape}")
        return operand

    def _post_links(self, post: Sequence[PostOp], shape: Shape) -> list[Link | PostOp]:
        """A sum stays a `PostOp` until the destination is settled."""
        post = [post] if isinstance(post, PostOp) else post
        if not isinstance(post, Sequence) or isinstance(post, str):
            raise TypeError(f"post must be a list like [dnn.post.relu()], got {post!r}")
        if len(post) > MAX_POST_OPS:
            raise ValueError(f"a chain has at most {MAX_POST_OPS} post-ops, got {len(post)}")
        links: list[Link | PostOp] = []
        for position, op in enumerate(post):
            if not isinstance(op, PostOp):
                raise TypeError(f"post[{position}] must be made by a call like dnn.post.relu(), got {op!r}")
            name = f"post[{position}]"
            if op.name not in OPS and not op.formula:
                raise ValueError(f"{name} is {op.name!r}; expected one of {', '.join(OPS)}")
            operands = tuple(self._operand(name, x, shape, op.name == "prelu") for x in op.operands)
            if name in self.descs:
                self._operand_names.append(name)
            scalar = ScalarOp(Custom(op.formula)) if op.formula else OPS[op.name]
            links.append(op if op.name == "sum" else Link(scalar, operands))
        return links

    def _output(
        self,
        first: Computed | Operand | Number,
        links: Sequence[Link | PostOp],
        shape: Shape,
        usual: Layout | None,
        request: Any,
    ) -> Output:
        """Settle `dst` from the `request`, which is the caller's (dtype, layout, dst), and plan the chain into it."""
        has_f64 = self.engine.device.has_f64
        self.inferred_type = Chain(first, tuple(link for link in links if isinstance(link, Link)), has_f64).dtype
        self.dst = self.descs["dst"] = results.settle(shape, self.inferred_type, usual, *request)
        dst, self.reads_dst = Operand.of("dst", self.dst), any(isinstance(link, PostOp) for link in links)
        settled = (link if isinstance(link, Link) else Link(OPS["sum"], (dst, *link.operands)) for link in links)
        output = Chain(first, tuple(settled), has_f64).output(dst)
        self._pointwise = {x.name for x in output.inputs if x.axes == dst.axes and x.dtype.bits == dst.dtype.bits}
        return output

    def _select(self, problem: Any, impl: str | None, free: Sequence[str] = ()) -> None:
        constants = ["weights"] * (RECORDER.get() is not None)

        def planned(pick: int) -> Plan:
            plan = Plan(self.engine.device, free, pick, constants)
            choice = self._plan_problem(plan, problem, impl) if self.dst.size else self._no_work(impl)
            self.impl, self._declined = choice.implementation.name, choice.declined
            for name in self.outputs:
                plan.add(*(zero_pad.launches(name, self.descs[name], plan.device) if name in self.descs else ()))
            return plan

        start = perf_counter()
        pick = fastest_plan(self.engine, planned, lambda plan: self.descs | plan.chosen) if self._tunes else 0
        self.plan = plan = planned(pick)
        self._settle_free(plan.chosen)
        self.run = Runner(self.engine, plan, self.descs, self.outputs, self._pointwise, self.reads_dst)
        self.compile_seconds = perf_counter() - start

    def _plan_problem(self, plan: Plan, problem: Any, impl: str | None) -> Choice:
        choice = choose(self.implementations, problem, plan.device, impl)
        choice.implementation.plan(plan, problem)
        return choice

    def _no_work(self, impl: str | None) -> Choice:
        return Choice(named(self.implementations, impl or self.implementations[-1].name), {})

    def _settle_free(self, chosen: Mapping[str, Desc]) -> None:
        """Note the layouts that the plan chose for "any"."""

    # Running.

    def __call__(self, *, operands: Sequence[Any] = (), depends: Sequence[Any] = (), **arrays: Any) -> Event:
        """Start the work after the events in `depends`. `operands` are the arrays of the post-ops, in their order."""
        if operands or self._operand_names:
            if len(operands) != len(self._operand_names):
                raise ValueError(
                    f"the post-ops take {len(self._operand_names)} arrays in operands=, got {len(operands)}"
                )
            arrays.update(zip(self._operand_names, operands, strict=True))
        primitive = self._with_numbers(arrays) if self._numbers else self
        found: dict[str, Data] = {}
        for name, array in arrays.items():
            if array is not None:
                found[name] = data = inspect(array)
                desc = primitive.descs.get(name)
                if (data.desc is not desc and data.desc != desc) or data.engine.memory != self.engine.memory:
                    raise self._mismatch(name, data, desc)
        if len(found) != len(primitive.descs):
            raise TypeError(
                f"{type(self).__name__} also needs {', '.join(n for n in primitive.descs if n not in found)}"
            )
        return primitive.execute(found, depends)

    def execute(self, arrays: Mapping[str, Data], depends: Sequence[Any] = (), is_fresh: bool = False) -> Event:
        """Run on arrays that are known to match. `is_fresh` promises that the outputs were allocated for this call."""
        observers = OBSERVERS.get()
        if not observers:
            return self.run(arrays, depends, is_fresh)
        run = partial(self.run, arrays, depends, is_fresh)
        for observer in observers:
            run = partial(observer, Call(self, arrays, depends, run))
        return run()

    def _mismatch(self, name: str, data: Data, desc: Desc | None) -> Exception:
        if desc is None:
            return TypeError(f"{type(self).__name__} was made without {name}; it takes {', '.join(self.descs)}")
        if data.engine.memory != self.engine.memory:
            return TypeError(f"{name} is on {data.engine}, not on this primitive's queue or device, {self.engine}")
        return (ValueError if data.desc.dtype is desc.dtype else TypeError)(f"{name} must be {desc}, got {data.desc}")

    def _with_numbers(self, arrays: dict[str, Any]) -> Primitive:
        """Spread a call's `scales` or `quant` into `arrays`. Other numbers make a sibling that shares the kernels."""
        ((keyword, planned),) = self._numbers.items()
        given = arrays.pop(keyword, None)
        if given is None:
            return self
        found: dict[str, Any] = {}
        described = describe_numbers(keyword, given, found)
        arrays.update(found)
        if repr(described) == repr(planned):
            return self
        remake = partial(self.remade, self.engine, **{keyword: described})
        sibling: Primitive = self._siblings.get(repr(described), remake)
        return sibling

    @cached_property
    def _siblings(self) -> Recent:
        return Recent(64)


def _snapshot(value: Any) -> Any:
    """Lists as tuples, so that the caller may go on to change them."""
    return tuple(map(_snapshot, value)) if type(value) in (list, tuple) else value


def describe_numbers(keyword: str, given: Any, arrays: dict[str, Any]) -> Any:
    """`scales` or `quant` with a `Desc` in place of each array. The arrays go into `arrays`."""

    def described(name: str, value: Any) -> Any:
        if value is None or isinstance(value := plain(value), Number | Desc):
            return value
        arrays[name] = value
        return inspect(value).desc

    if keyword == "quant":
        if not isinstance(given, Quant):
            raise TypeError(f"quant must be a dnn.Quant, got {given!r}")
        return Quant(*(described(name, getattr(given, name)) for name in QUANT_FIELDS))
    if not isinstance(given, Sequence) or len(given) != 2:
        raise ValueError(f"scales must be a pair, with one for each source; got {given!r}")
    return tuple(described(f"scales[{position}]", scale) for position, scale in enumerate(given))
