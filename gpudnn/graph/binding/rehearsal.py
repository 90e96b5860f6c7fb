"""`Rehearsal`: a trace that computes nothing, and writes its launches into a bound call."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn

import numpy as np

from gpudnn.descriptors.desc import Desc
from gpudnn.graph.binding.library_steps import GATHERS, REPEATABLE, trial
from gpudnn.graph.binding.script import Doubt, Script
from gpudnn.graph.binding.stand_ins import Late, Opaque
from gpudnn.graph.binding.varying import Varying
from gpudnn.graph.containers import PLAIN
from gpudnn.graph.fusing import Fusing, Tree
from gpudnn.graph.library.viewing import copy
from gpudnn.graph.schedule import VECTOR_ALIGNMENT, Schedule
from gpudnn.graph.trace import Storage, Traced
from gpudnn.runtime.arrays import guard_for, inspect
from gpudnn.runtime.engine import Data, Spelt
from gpudnn.runtime.runner import extent, snapshot

_MOST_PARTS = 256
_FEW_LAUNCHES = 32  # that get a program of their own, with their constant numbers packed in advance
_MOST_CONSTANT_BYTES = 4 << 20  # that one bound call keeps alive


def numpy_raises() -> bool:
    """Whether it has been asked to raise floating-point errors, which kernels cannot."""
    return "raise" in np.geterr().values()


class _Held(NamedTuple):
    """How the bound call spells a storage's memory. It takes the place of the storage's `array`."""

    array: str | None  # None for a constant, which no caller may get
    address: str
    owner: str


@dataclass
class _Input:
    """An array that exists before the call."""

    array: Any
    storage: Storage
    held: _Held
    is_written: bool = False


class Rehearsal(Fusing):
    """Every array that the function can reach is lazy, so none can change unseen, and none is copied."""

    def __init__(self, example: Any, leader: Data, tree: Tree, script: Script) -> None:
        places = {name: Opaque() for name in ("device", "sycl_queue") if hasattr(example, name)}
        self.real_places = {id(stand_in): getattr(example, name) for name, stand_in in places.items()}
        places |= {name: getattr(example, name) for name in ["usm_type"] if hasattr(example, name)}
        super().__init__(SimpleNamespace(**places), leader, tree)
        self._script, self.log = script, []
        self._inputs: dict[Storage, _Input] = {}
        self._results: list[tuple[weakref.ref[Storage], _Held]] = []  # that the bound call still holds
        self._parts = self._constant_bytes = 0

    # What only a real call can do.

    def compute(self, reason: str = "") -> NoReturn:
        raise Doubt(reason)

    def real(self, lazy: Traced, reason: str) -> NoReturn:
        raise Doubt(reason)

    exposed = real

    # What is left to the library.

    def eagerly(self, reason: str, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        name, script = getattr(function, "__name__", ""), self._script
        is_number = name in ("float", "item") and len(arguments) == 1 and not arguments[0].shape
        if not is_number and name not in REPEATABLE:
            raise Doubt(reason)
        like = None if is_number else trial(self, function, arguments, keywords)
        self._end_part(reason)
        spelt = [*map(self._operand, arguments), *(f"{key}={self._operand(x)}" for key, x in keywords.items())]
        line = f"{(at := script.variable())} = {script.constant(function)}({', '.join(spelt)})"
        if name in GATHERS and any(x.is_written for x in self._inputs.values()):
            raise Doubt("it writes to an array before it takes elements by their positions")
        # With nothing written, a trace can start again, and raise the error at the user's line.
        script.act(*(f"try: {line}", "except Exception: return") if name in GATHERS else (line,))
        if like is None:
            return Late(at)
        held, data = _Held(at, script.variable(), script.variable()), inspect(like)
        script.act(f"{held.address}, {held.owner} = {script.constant(guard_for(like, data, False))}({at})")
        lazy = self.wrap(held, data._replace(owner=None))
        self._results.append((weakref.ref(lazy._storage), held))
        return lazy

    def _operand(self, x: Any) -> str:
        if isinstance(x, Traced):
            return self.spelt(x, self._operand)
        if type(x) in (tuple, list):
            return f"{type(x).__name__}([{', '.join(map(self._operand, x))}])"
        if type(x) is slice:
            return f"slice(*{self._operand((x.start, x.stop, x.step))})"
        if type(x) is Varying or not (type(x) in PLAIN or isinstance(x, np.ndarray | np.dtype)):
            raise Doubt(f"it passes a {type(x).__name__} to the library")
        return self._script.constant(x.copy("K") if type(x) is np.ndarray else x)

    # Arrays on their way in.

    def input(self, array: Any, at: str) -> Traced | None:
        """None unless it lives where the trace runs."""
        if not (self.takes(array) and (data := inspect(array)).library is self.library and self.is_here(data)):
            return None
        lazy = self.wrap(held := _Held(at, self._script.variable(), self._script.variable()), data)
        self._inputs[lazy._storage] = _Input(array, lazy._storage, held)
        return lazy

    def _constant(self, data: Data) -> Traced:
        self._constant_bytes += data.desc.nbytes
        if self._constant_bytes > _MOST_CONSTANT_BYTES or self.engine.is_capturing(data):
            raise Doubt("the arrays that it makes of constants cannot be kept")
        return self.wrap(_Held(None, *map(self._script.constant, (data.address, data.owner))), data)

    def foreign(self, data: Data) -> Traced:
        """The function has made it of constants, since it can reach no other real array."""
        return self._constant(snapshot(self.engine, data, self.library, self.leader))

    def adopt(self, array: Any) -> Any:
        """For a new array of constants: a lazy one that the function may write to, or return."""
        data = inspect(array)
        return copy(self, self._constant(data)) if data.library is self.library and self.is_here(data) else array

    def settled(self, lazy: Traced) -> Any:
        """An element of a NumPy array is a number that each call reads, before it launches anything."""
        found = self._inputs.get(lazy._storage)
        if found is None or found.is_written or lazy._form.shape or self.library.namespace is not np:
            return None
        at, value = str(found.held.array), found.array
        for change in _changes(lazy):
            at, value = f"{self._script.constant(change)}({at})", change(value)
        return Varying(self._script, self._script.read(f"{at}[()]"), value[()])

    # Writes.

    def _check_sole_name(self, storage: Storage) -> None:
        """The bound call does that."""

    def wrote(self, storage: Storage) -> None:
        super().wrote(storage)
        if storage in self._inputs:
            self._inputs[storage].is_written = True

    # Launches.

    def _end_part(self, reason: str = "") -> None:
        self._parts += 1
        if self._parts > _MOST_PARTS:
            raise Doubt("it records too many operations")
        super().compute(reason)

    def _allocate(self, desc: Desc) -> tuple[Any, Data]:
        held = _Held(*(self._script.variable() for _ in range(3)))
        allocate = self._script.constant(self.library.allocator(self.engine, desc, self.leader))
        self._script.act(f"{held.array}, {held.address}, {held.owner} = {allocate}()")
        return held, self.leader._replace(desc=desc, address=0, is_writable=True)

    def _launch(self, schedule: Schedule, homes: Mapping[int, Storage], numbers: Mapping[str, Any]) -> None:
        script, is_short = self._script, (self._parts + 1) * len(schedule.launches) <= _FEW_LAUNCHES
        fixed = {name: x for name, x in numbers.items() if is_short and type(x) is not Varying}
        if schedule.launches:
            program = schedule.program_with(fixed) if fixed else schedule.program
            held: dict[str, _Held] = {name: homes[int(name)].array for name in program.tensors}
            addresses, owners = {k: x.address for k, x in held.items()}, {k: x.owner for k, x in held.items()}
            given = {name: x for name, x in numbers.items() if name not in fixed}
            spelt = {name: x._at if type(x) is Varying else script.constant(x) for name, x in given.items()}
            script.act(program.spell_quick_launch(script.source, Spelt(addresses, owners, spelt, self.library)))
        for _, dropped in [result for result in self._results if result[0]() is None]:
            script.act(f"del {dropped.array}, {dropped.owner}")
        results = (homes[n] for n, buffer in enumerate(schedule.graph.buffers) if buffer.role == "result")
        self._results = [x for x in self._results if x[0]()] + [(weakref.ref(x), x.array) for x in results]

    def finish(self) -> None:
        """Launch what is pending, and check the arrays."""
        super().compute()
        script, inputs = self._script, list(self._inputs.values())
        if self.library.namespace is np:
            script.require(f"not {script.constant(numpy_raises)}()")
        for x in inputs:
            data: Data = x.storage.data
            if (guard := guard_for(x.array, data, x.is_written)) is None:
                raise Doubt("a Tensor holds another library's memory")
            script.unpack(f"{script.constant(guard)}({x.held.array})", x.held.address, x.held.owner)
            alignment = VECTOR_ALIGNMENT if self.engine.device.is_gpu else data.desc.dtype.nbytes(1)
            script.require(f"{x.held.address} % {alignment} == {data.address % alignment}")
        for position, x in enumerate(inputs):
            for other in (other for other in inputs[:position] if x.is_written or other.is_written):
                (low, high), (first, stop) = extent(x.storage.data.desc), extent(other.storage.data.desc)
                if low - stop < other.storage.data.address - x.storage.data.address < high - first:
                    raise Doubt("it writes to memory that is known by another name too")
                gap = f"{other.held.address} - {x.held.address}"
                script.require(f"not {script.constant(low - stop)} < {gap} < {script.constant(high - first)}")
        if self._constant_bytes:  # later calls may run on other streams
            self.engine.wait()

    # Arrays on their way out.

    def spelt(self, lazy: Traced, spell: Callable[[Any], str]) -> str:
        """An expression for the library's own array. `spell` gives that of another."""
        if (held := lazy._storage.array).array is None:
            raise Doubt("it returns an array of constants")
        if lazy._origin:
            return f"{self._script.constant(lazy._origin[1])}({spell(lazy._origin[0])})"
        return f"{held.array}[()]" if lazy._form.is_scalar else str(held.array)


def _changes(lazy: Traced) -> list[Callable[[Any], Any]]:
    """That make the view of its storage's array."""
    return [*_changes(lazy._origin[0]), lazy._origin[1]] if lazy._origin else []
