"""`Trace`: what one run of a function has recorded, and has not computed yet.

A function's Python may run on every call, so recording has to be cheap. All its runs share a tree of `State`s. Once an
edge exists, recording that operation is a lookup, and the last state holds the schedule.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from threading import RLock, get_ident
from typing import TYPE_CHECKING, Any

import numpy as np

from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.limits import MAX_RANK
from gpudnn.descriptors.numbers import Number
from gpudnn.graph.binding.varying import FIXED_NUMBERS, PYTHON_NUMBERS, Varying
from gpudnn.graph.forms import Form, NotLazy
from gpudnn.graph.schedule import VECTOR_ALIGNMENT
from gpudnn.graph.statements import Assign, Buffer
from gpudnn.graph.states import Array, Given, State
from gpudnn.runtime.arrays import Library, lowest_address
from gpudnn.runtime.engine import Data

NUMBERS = FIXED_NUMBERS | {Varying}
Describe = Callable[..., Any]  # takes the trace, a new state and the operands, and fills in the state


class Storage:
    """The memory that a lazy array shares with its views. It is pending until it has `data`."""

    __slots__ = ("__weakref__", "array", "data", "identity", "is_exposed", "number")

    def __init__(self, number: int = -1, array: Any = None, data: Any = None) -> None:
        self.number = number  # of its buffer in the trace, or -1
        self.array = array
        self.data = data
        self.is_exposed = False  # whether code that the trace cannot see may use it
        self.identity: Any = None  # see `Trace.identity`; None again whenever its values may have changed


class Traced:
    """What a trace knows of a lazy array."""

    # The slots of a concrete class, which may have another base.
    FIELDS = ("__weakref__", "_form", "_origin", "_storage", "_trace")
    if not TYPE_CHECKING:
        __slots__ = ()

    def __init__(self, trace: Trace, storage: Storage, form: Form, origin: Any = None) -> None:
        """`origin` is a lazy array and the function that makes this view of its values; then None and that view."""
        self._trace = trace
        self._storage = storage
        self._form = form
        self._origin = origin


class Trace(Library):
    """It is also the library of its lazy arrays. Subclasses decide what happens to all that cannot be recorded."""

    is_frozen: bool  # whether it is replayed without the function
    has_selections = False  # whether the function has indexed with a mask
    _epoch = 0  # which grows with each write and each part
    stand_in_for: Callable[[Any], Any] | None = None  # a module, if a sandbox provides that
    package = ""  # that the function belongs to

    def __init__(self, example: Any, leader: Data, root: State, lazy_class: type[Traced]) -> None:
        """As in a function, the `leader` decides the engine, the stream and the kind of result. It is of `example`."""
        self.example, self.leader = example, leader
        self.engine, self.library = leader.engine, leader.library
        self.root, self.lazy_class = root, lazy_class
        self.thread = get_ident()  # the one that may record; 0 once the function has returned
        self.lock = RLock()  # since any other may ask for values meanwhile
        self.stand_ins: dict[int, Any] = {}  # for the user's functions, by their identity
        self.cells: list[Any] = []  # of the closures that are running, where they hold stand-ins
        self._start()

    def _start(self) -> None:
        self.state, self._epoch = self.root, self._epoch + 1
        self.numbers: dict[str, Number] = {}
        self._names: dict[int, tuple[str, Any]] = {}  # of numbers, by identity, so that one that repeats is one scalar
        self.pending: list[weakref.ref[Storage]] = []
        self.entered: list[Storage] = []

    # What subclasses decide.

    def foreign(self, data: Data) -> Traced:
        """A lazy array for one that is not, as it is at this moment."""
        raise NotImplementedError

    def real(self, lazy: Traced, reason: str) -> Any:
        """The library's own array, with all pending work done."""
        raise NotImplementedError

    def exposed(self, lazy: Traced, reason: str) -> Any:
        """The same, for code that may keep it, and write to it at any time."""
        raise NotImplementedError

    def eagerly(self, reason: str, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        """Call a function on the library's own arrays."""
        raise NotImplementedError

    def takes(self, x: Any) -> bool:
        """Whether it is one of the library's arrays that can be lazy."""
        raise NotImplementedError

    def take_over(self, array: Any, data: Data) -> Traced:
        """A lazy array that takes the place of a real one."""
        raise NotImplementedError

    def settled(self, lazy: Traced) -> Any:
        """The library's own array, to be read at once, or None if that would have to wait for pending work."""

    def notice(self, value: Any, /, is_searched: bool = True) -> Any:
        """What the function gets for the value of a variable."""
        return value

    def watch(self, value: Any) -> None:
        """Called for a value that the function may use unseen."""

    def is_here(self, data: Data) -> bool:
        """Whether an array lives where the trace runs."""
        return bool(data.engine.memory == self.engine.memory)

    def check_writable(self, out: Any) -> None:
        if not isinstance(out, Traced) or out._trace is not self:
            raise NotLazy("it writes to an array that is not an argument")
        if not out._form.is_writable:
            raise NotLazy("the array is read-only")

    def write(self, head: Any, operands: Sequence[Any], out: Any, describe: Describe) -> None:
        """Record an operation that writes to `out`, which is its last operand."""
        self.check_writable(out)
        self.step(head, (*operands, out), describe)
        self.wrote(out._storage)

    def wrote(self, storage: Storage) -> None:
        storage.identity = None
        self._epoch += 1

    def _grown(self, state: State) -> None:
        """Called for each new state."""

    def _end_part(self) -> None:
        """Called after an edge that `ends_part`."""

    # Recording.

    def wrap(self, array: Any, data: Data) -> Traced:
        return self.lazy_class(self, Storage(-1, array, data), Form.whole(data.desc, False, data.is_writable))

    def inspect(self, lazy: Any) -> Data:
        return Data(lazy._form.desc, 0, lazy, self.engine, self, lazy._form.is_writable)

    def empty(self, engine: Any, desc: Desc, like: Data | None = None) -> Any:
        return self.step(desc, (), lambda trace, state: state.new(desc))

    def own(self, operand: Any) -> Any:
        """A number, or a lazy array of this trace."""
        if isinstance(operand, Traced):
            if not operand._storage.is_exposed and operand._trace is self:
                return operand
            operand = operand._trace.real(operand, "an array that other code may change")
        if type(operand) in NUMBERS:
            return operand
        if type(operand) is not self.library.array_class or not is_describable(operand):
            raise NotLazy(f"an operand is a {type(operand).__name__} that it does not take")
        if not self.is_here(data := self.library.inspect(operand)):
            raise NotLazy("an operand is on another device or queue, or in another kind of memory")
        return self.foreign(data)

    def enter(self, storage: Storage, role: Any = "input") -> None:
        """Give a buffer to memory that has its values."""
        desc = storage.data.desc
        misalignment = storage.data.address % VECTOR_ALIGNMENT if self.engine.device.is_gpu else 0
        state = self.state.edges.get(edge := (role, desc, misalignment))
        if state is None:
            state = self.state.child()
            state.buffer, state.count = Buffer(desc, role, misalignment), state.count + 1
            state = self.state.edges.setdefault(edge, state)
        self.state, storage.number = state, state.count - 1
        self.entered.append(storage)

    def step(self, head: Any, operands: Sequence[Any], describe: Describe) -> Any:
        """Record an operation, and return its new array, if it makes one.

        `head` and the operands must decide all that `describe` does. That runs only for a new edge.
        """
        if self.thread != get_ident():
            raise NotLazy("the trace has ended, or belongs to another thread")
        with self.lock:
            lazy_class = self.lazy_class
            edge: tuple[Any, ...] = (head,)
            for x in operands:
                if type(x) is lazy_class and (number := x._storage.number) >= 0 and x._trace is self:
                    edge += number, x._form
                elif type(x) in NUMBERS:
                    edge += (self._names.get(id(x)) or self._name(x))[0], x.__class__
                else:
                    return self.step(head, self._admitted(operands), describe)
            state = self.state.edges.get(edge) or self._branch(edge, operands, describe)
            for name, low, high in state.limits:
                if not low <= self.numbers[name] <= high:
                    raise NotLazy(f"the number {self.numbers[name]} is out of range")
            self.state, result = state, None
            if state.result:
                self.pending.append(weakref.ref(storage := Storage(state.count - 1)))
                result = lazy_class(self, storage, state.result)
            if state.ends_part:
                self._end_part()
            return result

    def _name(self, number: Any) -> tuple[str, Any]:
        known = self._names[id(number)] = str(len(self.numbers)), number
        is_python = number.__class__ in PYTHON_NUMBERS
        self.numbers[known[0]] = number if is_python else number.item()
        return known

    def _admitted(self, operands: Sequence[Any]) -> list[Any]:
        owned = [*map(self.own, operands)]  # before any gets a buffer, since this may compute what is pending
        for x in owned:
            if type(x) is self.lazy_class and x._storage.number < 0:
                self.enter(x._storage)
        return owned

    def _branch(self, edge: Hashable, operands: Sequence[Any], describe: Describe) -> State:
        def described(x: Any) -> Array | Given:
            if not isinstance(x, Traced):
                return Given(self._names[id(x)][0], x.__class__)
            return Array(x._form.view._replace(buffer=x._storage.number), x._form)

        describe(self, state := self.state.child(), *map(described, operands))
        self._grown(state)
        return self.state.edges.setdefault(edge, state)

    def identity(self, lazy: Traced) -> Any:
        """Equal only for arrays with the same values, such as the two masks of `r[r > 0] = 1 / r[r > 0]`."""
        storage, state = lazy._storage, self.state
        if storage.identity is None:
            is_latest = state.result and storage.number == state.count - 1 and len(state.statements) == 1
            last = state.statements[0] if is_latest else None
            storage.identity = (self._epoch, last.built) if isinstance(last, Assign) else object()
        return storage.identity, lazy._form

    def inputs(self) -> Mapping[int, Data]:
        return {storage.number: storage.data for storage in self.entered}


def is_describable(array: Any) -> bool:
    """Whether a `Desc` fits one of a library's own arrays as it is."""
    dtype = array.dtype
    is_real = dtype.isnative and (dtype.type in NUMBERS or dtype.name == "bfloat16")
    return is_real and array.ndim <= MAX_RANK and (type(array) is not np.ndarray or array.flags.aligned)


def overlaps(a: Data, b: Data) -> bool:
    """Whether two arrays' bytes may."""
    first, second = lowest_address(a), lowest_address(b)
    return first < second + b.desc.nbytes and second < first + a.desc.nbytes and bool(a.desc.size and b.desc.size)
