"""`Primitive`: an operation that is planned once for an engine, and run many times."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from inspect import Signature, signature
from time import perf_counter
from typing import Any, ClassVar

from gpudnn.descriptors.attributes import Quant
from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.numbers import Number
from gpudnn.kernels.plan import Plan
from gpudnn.ops import Op
from gpudnn.ops.operands import map_operands
from gpudnn.planning import planner
from gpudnn.planning.binding import Bound, bind, is_due, operand_names, plan_key
from gpudnn.planning.selection import Implementation
from gpudnn.planning.self_check import checked_device
from gpudnn.planning.tuning import fastest_plan
from gpudnn.runtime.arrays import inspect
from gpudnn.runtime.engine import Data, Engine, Event
from gpudnn.runtime.index_check import IndexCheck
from gpudnn.runtime.observers import OBSERVERS, RECORDER, Call
from gpudnn.runtime.runner import Runner
from gpudnn.runtime.timeline import PYTHON, spending
from gpudnn.runtime.toolchain import Recent
from gpudnn.runtime.untraced import is_traced, outside_trace, untraced

_CLASSES: dict[type[Op], type[Primitive]] = {}
_INTERNAL_FIELDS = ("has_f64", "fused", "constants", "prologue", "wraps")


class Primitive:
    """Immutable once made, so threads may share it. A call takes arrays by keyword, and returns an event at once.

    The constructor takes an engine and then the arguments of the op, with `impl=` and `tune=`.
    """

    kind: ClassVar[type[Op]]
    implementations: ClassVar[Sequence[Implementation[Any]]]

    op: Op
    engine: Engine
    descs: Mapping[str, Desc]  # of every tensor that a call supplies
    impl: str
    plan: Plan
    run: Runner
    is_given = False  # whether the user made it, rather than a function
    compile_seconds: float  # spent planning its kernels, and compiling or loading them

    def __init_subclass__(cls, op: type[Op] | None = None) -> None:
        if op is not None:
            cls.kind, cls.implementations, _CLASSES[op] = op, planner.IMPLEMENTATIONS[op], cls
            shared = signature(Primitive.__init__).parameters
            own = [
                x
                for x in signature(op).parameters.values()
                if x.name not in _INTERNAL_FIELDS and x.kind != x.VAR_KEYWORD
            ]
            cls.__signature__ = Signature([shared["engine"], *own, shared["impl"], shared["tune"]])  # type: ignore[attr-defined]

    @untraced
    def __init__(
        self, engine: Any, *arguments: Any, impl: str | None = None, tune: bool = False, **keywords: Any
    ) -> None:
        engine = Engine(engine)
        self._plan(self.kind(*arguments, **keywords, has_f64=engine.device.has_f64), engine, impl, tune)
        self.is_given = True
        self.compile()

    @staticmethod
    def of(op: Op, engine: Engine, impl: str | None = None) -> Primitive:
        """One whose kernels are not compiled yet."""
        primitive = object.__new__(_CLASSES.get(type(op), Primitive))
        primitive._plan(op, engine, impl, False)
        return primitive

    @spending(PYTHON)
    def _plan(self, op: Op, engine: Engine, impl: str | None, tune: bool) -> None:
        start, chosen = perf_counter(), planner.plan(op, engine.device, impl)
        while (device := checked_device(engine, chosen.plan)) != chosen.plan.device:
            chosen = planner.plan(op, device, impl)
        if tune:
            planned = partial(planner.plan, op, device, impl)
            chosen = planned(fastest_plan(engine, planned, op.numbers))
        self.plan, self.impl, self._declined, self.descs = chosen
        self.op, self.engine, self.forced_impl = op, engine, impl
        self.run = Runner(engine, self.plan, self.descs, op.outputs, op.pointwise, op.reads_dst)
        self.checks = [IndexCheck(engine, name, self.descs[name], size) for name, size in op.index_bounds.items()]
        self._operand_names = [name for name in self.descs if name.startswith("post")]
        self._siblings, self.compile_seconds = Recent(64), perf_counter() - start
        self._bound: list[Bound] = []

    def compile(self) -> Primitive:
        start = perf_counter()
        _ = self.run.program
        self.compile_seconds += perf_counter() - start
        return self

    def on(self, engine: Engine) -> Primitive:
        """The same problem on the very same tensors, for another engine."""
        return Primitive.of(self._settled_op(), engine)

    def _settled_op(self) -> Op:
        return self.op if self.op.fused else self.op.with_operands(self.descs)

    def with_numbers(self, numbers: Mapping[str, Number]) -> Primitive:
        """The same plan, for other numbers of the same classes."""
        twin = copy.copy(self)
        twin._bound = []
        twin.op = self.op.with_operands({name: numbers[name] for name in self.op.numbers})
        return twin

    def __getattr__(self, name: str) -> Desc:
        """`primitive.src`, `primitive.weights` and so on are the descriptors that its calls must match."""
        try:
            descs: Mapping[str, Desc] = vars(self)["descs"]
            return descs[name]
        except KeyError:
            raise AttributeError(f"{type(self).__name__} has no {name!r}") from None

    def __repr__(self) -> str:
        return f"{type(self.op).__name__}({', '.join(f'{name}={desc}' for name, desc in self.descs.items())})"

    def explain(self) -> str:
        """The implementation that was chosen, why each earlier one declined, and the kernels that a call launches."""
        lines = [f"{type(self.op).__name__} on {self.engine.name}: {self.impl}"]
        lines += [f"  not {name}: {reason}" for name, reason in self._declined.items()]
        lines += [f"  tile: {tuning}" for tuning in self.plan.tunings]
        kernels = ", ".join(launch.kernel.body.__name__ for launch in self.plan.launches) or "none"
        return "\n".join([*lines, f"  kernels: {kernels}; scratch memory: {sum(self.plan.scratch.values())} bytes"])

    def __call__(self, *, operands: Sequence[Any] = (), depends: Sequence[Any] = (), **arrays: Any) -> Event:
        """Start the work after the events in `depends`. `operands` are the arrays of the post-ops, in their order."""
        if is_traced():
            return outside_trace(Primitive.__call__)(self, operands=operands, depends=depends, **arrays)
        arrays["operands"] = operands
        for bound in self._bound:
            if (event := bound(arrays, depends)) is not None:
                return event  # type: ignore[no-any-return]
        return self._general_call(arrays, depends)

    @spending(PYTHON)
    def _general_call(self, arguments: dict[str, Any], depends: Sequence[Any]) -> Event:
        arrays = dict(arguments)
        operands = arrays.pop("operands")
        if len(operands) != len(self._operand_names):
            raise ValueError(f"the post-ops take {len(self._operand_names)} arrays in operands=, got {len(operands)}")
        arrays.update(zip(self._operand_names, operands, strict=True))
        primitive, numbers = self, self.op.numbers
        for keyword in arrays.keys() & {"scales", "quant", "arrays"} & set(self.op.operands):
            if (given := arrays.pop(keyword)) is not None:
                primitive, numbers = self._sibling(keyword, given, arrays)
        found = {name: inspect(array) for name, array in arrays.items() if array is not None}
        for name, data in found.items():
            desc = primitive.descs.get(name)
            if (data.desc is not desc and data.desc != desc) or data.engine.memory != self.engine.memory:
                raise self._mismatch(name, data, desc)
        if len(found) != len(primitive.descs):
            missing = ", ".join(name for name in primitive.descs if name not in found)
            raise TypeError(f"{type(self).__name__} also needs {missing}")
        event = primitive.execute(found, numbers, depends)
        if primitive.is_bindable() and type(operands) in (list, tuple):
            names = {name: operand_names(name, x) for name, x in arguments.items() if name != "operands"}
            names["operands"] = self._operand_names
            bind(self._bound, primitive.run, primitive.checks, arguments, names, found, numbers)
        return event

    def is_bindable(self) -> bool:
        """Whether to bind the call that has just run."""
        return not OBSERVERS.get() and RECORDER.get() is None and is_due(self.run)

    def execute(
        self,
        arrays: Mapping[str, Data],
        numbers: Mapping[str, Number],
        depends: Sequence[Any] = (),
        is_fresh: bool = False,
    ) -> Event:
        """Run on arrays that are known to match. `is_fresh` promises that the outputs were allocated for this call."""
        observers, recorder = OBSERVERS.get(), RECORDER.get()
        for check in self.checks if recorder is None else ():
            check(arrays[check.name], depends)
        if recorder is None and not observers:
            return self.run(arrays, numbers, depends, is_fresh)
        run: Callable[[], Any] = partial(self.run, arrays, numbers, depends, is_fresh)
        if recorder is not None:  # observers see a fused function's work when it runs
            run, observers = partial(recorder.record, self, arrays, numbers, depends), observers * recorder.is_frozen
        for observer in observers:
            run = partial(observer, Call(self.with_numbers(numbers), arrays, numbers, depends, run))
        return run()  # type: ignore[no-any-return]

    def _mismatch(self, name: str, data: Data, desc: Desc | None) -> Exception:
        if desc is None:
            return TypeError(f"{type(self).__name__} was made without {name}; it takes {', '.join(self.descs)}")
        if data.engine.memory != self.engine.memory:
            return TypeError(f"{name} is on {data.engine}, not on this primitive's queue or device, {self.engine}")
        return (ValueError if data.desc.dtype is desc.dtype else TypeError)(f"{name} must be {desc}, got {data.desc}")

    def _sibling(self, keyword: str, given: Any, arrays: dict[str, Any]) -> tuple[Primitive, dict[str, Number]]:
        """Spread a call's `scales`, `quant` or `arrays` into `arrays`. Numbers of another class need another plan."""
        if not isinstance(given, Quant if keyword == "quant" else list | tuple):
            raise TypeError(f"{keyword} must be a {'dnn.Quant' if keyword == 'quant' else 'list'}, got {given!r}")
        described: dict[str, Any] = {}

        def describe(name: str, operand: Any) -> Any:
            if not isinstance(operand, Number):
                arrays[name], operand = operand, inspect(operand).desc
            return described.setdefault(name, operand)

        def sibling() -> Primitive:
            op = replace(self._settled_op(), **{keyword: argument})
            if _classes(op) == _classes(self.op) and op.tensors == self.descs:
                return self
            made = Primitive.of(op, self.engine, self.forced_impl).compile()
            made.is_given = True
            return made

        argument = map_operands(keyword, given, describe)
        key = tuple((name, plan_key(name, operand)) for name, operand in described.items())
        primitive: Primitive = self._siblings.get(key, sibling)
        return primitive, {name: described.get(name, number) for name, number in primitive.op.numbers.items()}


def _classes(op: Op) -> dict[str, Any]:
    return {name: plan_key(name, number) for name, number in op.numbers.items()}
