"""`Schedule`: a graph's statements as primitives, and their launches joined into one plan."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from gpudnn import ops
from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.expression import Built
from gpudnn.descriptors.numbers import Number, Scalar
from gpudnn.graph import memory
from gpudnn.graph.statements import Assign, Buffer, Graph, Statement, hazards, map_tensors
from gpudnn.graph.views import View
from gpudnn.kernels.elementwise import stencil, streams
from gpudnn.kernels.language import Launch, records
from gpudnn.kernels.plan import Plan
from gpudnn.ops.chain import Fused, Placed
from gpudnn.planning.primitive import Primitive
from gpudnn.runtime.arrays import bytes_desc, inspect
from gpudnn.runtime.engine import Data, Engine
from gpudnn.runtime.progress import compile_all
from gpudnn.runtime.runner import extent
from gpudnn.runtime.timeline import PYTHON, spending
from gpudnn.runtime.toolchain import Recent

VECTOR_ALIGNMENT = 16  # the most that a kernel asks of an address
_APART = 1 << 56  # between the made-up addresses of buffers
_PRIMITIVES = Recent(4096)


class Step(NamedTuple):
    """A primitive's call. The `owner` of each array is the number of its buffer."""

    primitive: Primitive
    arrays: dict[str, Data]
    numbers: Mapping[str, str]  # the graph's names for those of the op
    may_overlap: bool


class Linked(NamedTuple):
    """A launch whose tensors are named by the numbers of their buffers."""

    launch: Launch
    reads: frozenset[int]
    writes: frozenset[int]
    step: Step


class Schedule:
    def __init__(self, graph: Graph, engine: Engine, addresses: Mapping[int, int] = {}) -> None:
        """`addresses` are the real ones of buffers that may overlap one another, in a graph that was not optimized."""
        self.graph, self.engine, self._addresses = graph, engine, addresses
        self._constants = {number for number, buffer in enumerate(graph.buffers) if buffer.role == "constant"}
        self.steps = [self._step(statement) for statement in graph.statements]
        self.launches = [linked for step in self.steps for linked in self._link(step)]

    def _base(self, buffer: int) -> int:
        return self._addresses.get(buffer, (256 + buffer) * _APART + self.graph.buffers[buffer].misalignment)

    def _data(self, view: View) -> Data:
        offset, desc = self.graph.locate(view)
        return Data(desc, self._base(view.buffer) + offset, view.buffer, self.engine, None)

    def _placed(self, view: View) -> Placed:
        desc, address, *_ = self._data(view)
        return Placed(desc, address % VECTOR_ALIGNMENT * 8 // desc.dtype.bits)

    def _fused(self, prefix: str, built: Built, dsts: Sequence[Placed], views: dict[str, View]) -> Fused:
        """Its scalars are named by their positions, so that every turn of a loop has the same op."""
        views.update((f"{prefix}[{i}]", view) for i, view in enumerate(built.tensors))
        scalars = tuple(x._replace(name=f"{prefix} scalar {i}") for i, x in enumerate(built.scalars))
        return Fused(map_tensors(built, self._placed)._replace(scalars=scalars), tuple(dsts))  # type: ignore[arg-type]

    def _step(self, statement: Statement) -> Step:
        call, tail = (None, statement) if isinstance(statement, Assign) else (statement, statement.epilogue)
        views, numbers = (dict(call.views), dict(call.numbers)) if call else ({}, {})
        descs, changes = {name: self.graph.locate(view)[1] for name, view in views.items()}, dict[str, Any]()
        for prefix, built in (("fused", tail and tail.built), ("prologue", call and call.prologue)):
            numbers.update((f"{prefix} scalar {i}", x.name) for i, x in enumerate(built.scalars if built else ()))
        if tail:
            changes["fused"] = self._fused("fused", tail.built, [*map(self._placed, tail.dsts)], views)
            views.update((f"dst{i or ''}", view) for i, view in enumerate(tail.dsts))
        if call and call.prologue:
            src = Placed(call.op.tensors["src"])
            changes |= {"prologue": self._fused("prologue", call.prologue, [src], views), "src": None}
        if all(view.buffer in self._constants for view in statement.reads) and self._constants:
            self._constants.update(x.buffer for x in statement.writes if self.graph.buffers[x.buffer].is_temporary)

        if isinstance(statement, Assign):
            primitive = self._primitive(statement.op(**changes), None)
        elif (call := statement).primitive is None:
            constants = tuple(x for x in ("weights", "b") if x in views and views[x].buffer in self._constants)
            primitive = self._primitive(call.op.with_operands(descs, **changes, constants=constants), call.impl)
        else:
            primitive = call.primitive
        arrays = {name: self._data(view) for name, view in views.items()}
        return Step(primitive, arrays, numbers, call is not None or bool(self._addresses))

    def _primitive(self, op: ops.Op, impl: str | None) -> Primitive:
        return _PRIMITIVES.get((op, self.engine, impl), lambda: Primitive.of(op, self.engine, impl))

    def _temporary(self, like: Any, size: int) -> Data:
        self.graph.buffers.append(Buffer(bytes_desc(size)))
        return self._data(self.graph.whole(len(self.graph.buffers) - 1))

    def _as_stencil(self, step: Step, launch: Launch) -> Launch | None:
        """Only the graph knows which of an elementwise op's tensors are the same memory."""
        op, addresses = step.primitive.op, {name: (x.owner, x.address) for name, x in step.arrays.items()}
        is_alone = isinstance(op, ops.Elementwise) and not step.may_overlap and len(step.primitive.plan.launches) == 1
        return stencil.launch(launch, op.output, addresses, self.engine.device) if is_alone else None

    def _link(self, step: Step) -> Iterator[Linked]:
        runner = step.primitive.run
        awkward = runner.awkward(step.arrays, is_fresh=not step.may_overlap)
        for each, arrays in runner.through_copies(step.arrays, awkward, self._temporary):
            arrays = {**arrays, **{name: self._temporary(None, size) for name, size in each.plan.scratch.items()}}

            def linked(x: Any, arrays: Mapping[str, Data] = arrays) -> Any:
                if isinstance(x, records.Buffer):
                    _, address, buffer, *_ = arrays[x.name]
                    return x._replace(name=str(buffer), offset=address - self._base(buffer))
                return x._replace(name=step.numbers[x.name]) if isinstance(x, Scalar) else x

            for plain in each.plan.launches:
                launch = plain if awkward else self._as_stencil(step, plain) or plain
                arguments = tuple(map(linked, launch.arguments))
                tensors = [x for x in arguments if isinstance(x, records.Buffer)]
                reads, writes = (
                    frozenset(int(x.name) for x in tensors if x.is_written == way) for way in (False, True)
                )
                yield Linked(launch._replace(arguments=arguments), reads, writes, step)

    def joined(self, launches: Sequence[Linked], outside: Callable[[int], bool]) -> tuple[Plan, int]:
        """One plan, and the bytes of its tensor "shared", which holds all the buffers that are not `outside`."""
        uses = [sorted(x.reads | x.writes) for x in launches]
        sizes = {n: self.graph.buffers[n].desc.nbytes for step in uses for n in step if not outside(n)}
        offsets, size = memory.share(uses, sizes)

        def placed(x: Any) -> Any:
            if not isinstance(x, records.Buffer) or (buffer := int(x.name)) not in offsets:
                return x
            return x._replace(name="shared", offset=x.offset + offsets[buffer])

        plan = Plan(self.engine.device)
        plan.add(*(x.launch._replace(arguments=tuple(map(placed, x.launch.arguments))) for x in launches))
        return plan, size

    def side_by_side(self) -> list[Linked]:
        """The launches, with one in place of each run of elementwise statements that are independent."""
        statements = {id(step): x for step, x in zip(self.steps, self.graph.statements, strict=True)}
        runs: list[list[Linked]] = []
        for linked in self.launches:
            run, own = runs[-1] if runs else [], statements[id(linked.step)]
            others = [statements[id(x.step)] for x in run]
            is_apart = all(type(x) is type(own) is Assign and x is not own and not hazards(x, own) for x in others)
            if run and is_apart and streams.can_share([x.launch for x in (*run, linked)], self.engine.device):
                run.append(linked)
            else:
                runs.append([linked])

        def as_one(run: list[Linked]) -> Linked:
            launches, reads, writes, steps = zip(*run, strict=True)
            return Linked(streams.launch(launches), frozenset().union(*reads), frozenset().union(*writes), steps[0])

        return [as_one(run) if len(run) > 1 else run[0] for run in runs]

    def compile(self) -> None:
        compile_all(self.engine, (linked.launch.kernel for linked in self.launches))

    @cached_property
    def program(self) -> Any:
        return self.program_with({})

    def program_with(self, numbers: Mapping[str, Number]) -> Any:
        """It takes the buffers that are not temporaries, by their numbers, and the graph's other numbers."""
        plan, size = self.joined(self.side_by_side(), lambda buffer: not self.graph.buffers[buffer].is_temporary)
        plan.launches = [launch.with_numbers(numbers) for launch in plan.launches]
        if any(isinstance(x, records.Buffer) and x.name == "shared" for y in plan.launches for x in y.arguments):
            plan.scratch["shared"] = size
        compile_all(self.engine, (launch.kernel for launch in plan.launches))
        return self.engine.program(plan)

    def in_home(self, data: Data, homes: Mapping[int, Data]) -> Data:
        """One of a step's arrays, in the real memory of its buffer."""
        home = homes[data.owner]
        return home._replace(desc=data.desc, address=home.address + data.address - self._base(data.owner))

    @spending(PYTHON)
    def run_in_steps(self, homes: Mapping[int, Data], numbers: Mapping[str, Number], like: Data) -> Any:
        """One primitive at a time, so that observers see each. Returns the last event."""
        homes, event = dict(homes), None
        uses = Counter(data.owner for step in self.steps for data in step.arrays.values())
        for primitive, arrays, names, may_overlap in self.steps:
            found = {}
            for name, data in arrays.items():
                if (buffer := data.owner) not in homes:
                    size = extent(self.graph.buffers[buffer].desc)[1]
                    homes[buffer] = inspect(like.library.empty(self.engine, bytes_desc(size), like))
                found[name], uses[buffer] = self.in_home(data, homes), uses[buffer] - 1
                if not uses[buffer]:
                    del homes[buffer]
            event = primitive.execute(found, {own: numbers[name] for own, name in names.items()}, (), not may_overlap)
        return event

    def explain(self) -> list[str]:
        """A line for each primitive, with what was fused into it."""

        def listed(where: str, fused: Fused | None) -> str:
            counts = Counter(node.op for node in fused.built.expression.steps if node.op != "convert") if fused else {}
            return f"; {where}{', '.join(op + f' x{n}' * (n > 1) for op, n in counts.items())}" if counts else ""

        def line(primitive: Primitive) -> str:
            op: Any = primitive.op
            if not isinstance(op, ops.Elementwise | ops.JointReduction):
                fused = listed("loads ", getattr(op, "prologue", None)) + listed("then ", op.fused)
                return f"{primitive.impl}: {primitive}{fused}"
            descs: list[Desc] = [primitive.descs[name] for name in op.outputs]
            results, inputs = f"{', '.join(str(desc.dtype) for desc in descs)} {descs[0].shape}", op.output.inputs
            if isinstance(op, ops.JointReduction):
                results = f"{', '.join(x.op for x in op.reductions)} over axes {op.axes} of {inputs[0].shape}, to "
                results += ", ".join(f"{desc.dtype} {desc.shape}" for desc in descs)
            return f"{primitive.impl}: {results} from {len(inputs)} views{listed('', op.fused)}"

        return [f"  {number}: {line(step.primitive)}" for number, step in enumerate(self.steps)]
