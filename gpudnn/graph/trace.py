"""`Trace`: what one run of a function has recorded, and has not computed yet.

A function's Python runs on every call, so recording has to be cheap. All its runs share a tree of `State`s, whose edges
are the operations that followed. Once an edge exists, recording one is a lookup, and the state holds the schedule.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from threading import get_ident
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.numbers import Number
from gpudnn.graph.forms import Form, NotLazy
from gpudnn.graph.schedule import VECTOR_ALIGNMENT, Schedule
from gpudnn.graph.statements import Buffer, Graph, Statement
from gpudnn.graph.views import View
from gpudnn.runtime.arrays import Library, lowest_address
from gpudnn.runtime.engine import Data

_NUMBERS = frozenset([int, float, bool])


class Storage:
    """The memory that a lazy array shares with its views. It is pending until it has `data`."""

    __slots__ = ("__weakref__", "array", "data", "is_exposed", "number")

    def __init__(self, number: int = -1, array: Any = None, data: Data | None = None) -> None:
        self.number = number  # of its buffer in the trace, or -1
        self.array, self.data = array, data
        self.is_exposed = False  # whether code that the trace cannot see may use it


class Traced:
    """What a trace knows of a lazy array."""

    FIELDS = ("_form", "_origin", "_storage", "_trace")  # the slots of a concrete class, which may have another base
    if not TYPE_CHECKING:
        __slots__ = ()

    def __init__(self, trace: Trace, storage: Storage, form: Form, origin: Any = None) -> None:
        """`origin` is a lazy array and the function that makes this view of its values; then None and that view."""
        self._trace, self._storage, self._form, self._origin = trace, storage, form, origin


class Array(NamedTuple):
    """An operand of a new edge."""

    view: View
    form: Form


class Given(NamedTuple):
    """A number among them. Later runs take the same edge with other values of its type."""

    name: str
    example: Any


class State:
    """A node of the tree, and what the edge into it adds. The function that describes a new edge fills that in."""

    __slots__ = (
        "buffer",
        "count",
        "depth",
        "edges",
        "ends_part",
        "limits",
        "parent",
        "result",
        "schedules",
        "statements",
    )

    def __init__(self, parent: State | None = None) -> None:
        self.parent = parent
        self.count: int = parent.count if parent else 0  # of buffers
        self.depth: int = parent.depth + 1 if parent else 0
        self.edges: dict[Hashable, State] = {}
        self.schedules: dict[Hashable, Schedule] = {}  # by the buffers that are still in use
        self.buffer: Buffer | None = None
        self.result: Form | None = None
        self.statements: list[Statement] = []
        self.limits: list[tuple[str, int, int]] = []  # that numbers must keep to
        self.ends_part = False

    def new(self, desc: Desc, is_scalar: bool = False) -> View:
        """The edge's result."""
        self.buffer, self.result, self.count = Buffer(desc), Form.whole(desc, is_scalar), self.count + 1
        return View.whole(self.count - 1, desc.shape)

    def graph(self, results: Sequence[int] = ()) -> Graph:
        path, state = [], self
        while state.parent:
            path.append(state)
            state = state.parent
        buffers = [state.buffer for state in reversed(path) if state.buffer]
        for number in results:
            buffers[number] = replace(buffers[number], role="result")
        return Graph(buffers, [statement for state in reversed(path) for statement in state.statements])


class Trace(Library):
    """It is also the library of its lazy arrays. Subclasses decide what happens to all that cannot be recorded."""

    is_frozen: bool  # whether it is replayed without the function

    def __init__(self, example: Any, leader: Data, root: State, lazy_class: type[Traced]) -> None:
        """As in a function, the `leader` decides the engine, the stream and the kind of result. It is of `example`."""
        self.example, self.leader, self.engine, self.library = example, leader, leader.engine, leader.library
        self.root, self.lazy_class = root, lazy_class
        self.thread = get_ident()  # the one that may record; 0 once the function has returned
        self.package = ""  # that the function belongs to
        self._start()

    def _start(self) -> None:
        self.state = self.root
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

    def eagerly(self, reason: str, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """Call a function on the library's own arrays."""
        raise NotImplementedError

    def exposed(self, lazy: Traced, reason: str) -> Any:
        """The same, for code that may keep it, and write to it at any time."""
        raise NotImplementedError

    def namespace(self) -> Any:
        """The library's module, as the function sees it."""
        raise NotImplementedError

    def notice(self, value: Any) -> Any:
        """What the function gets for the value of a variable."""
        return value

    def writable(self, out: Any) -> None:
        if not isinstance(out, Traced) or out._trace is not self:
            raise NotLazy("it writes to an array that is not an argument")
        self.check_write(out)

    def check_write(self, lazy: Traced) -> None:
        if not lazy._form.is_writable:
            raise NotLazy("the array is read-only")

    def _grown(self, state: State) -> None:
        """Called for each new state."""

    def end_part(self) -> None:
        """Called after an edge that `ends_part`."""

    # Recording.

    def wrap(self, array: Any, data: Data, is_scalar: bool = False) -> Traced:
        return self.lazy_class(self, Storage(-1, array, data), Form.whole(data.desc, is_scalar, data.is_writable))

    def inspect(self, lazy: Any) -> Data:
        return Data(lazy._form.desc, 0, lazy, self.engine, self, lazy._form.is_writable)

    def empty(self, engine: Any, desc: Desc, like: Data | None = None) -> Any:
        return self.step(desc, (), lambda state: state.new(desc))

    def own(self, operand: Any) -> Any:
        """A number, or a lazy array of this trace."""
        if isinstance(operand, Traced):
            if operand._trace is self and not operand._storage.is_exposed:
                return operand
            operand = operand._trace.real(operand, "an array that other code may change")
        if type(operand) in _NUMBERS or (isinstance(operand, np.generic) and operand.dtype.kind in "biuf"):
            return operand
        if type(operand) is not self.library.array_class or not is_describable(operand):
            raise NotLazy(f"an operand is a {type(operand).__name__}")
        if (data := self.library.inspect(operand)).engine.memory != self.engine.memory:
            raise NotLazy("an operand is on another device")
        return self.foreign(data)

    def enter(self, storage: Storage, role: Any = "input") -> int:
        """Give a buffer to memory that has its values."""
        assert storage.data is not None
        desc, address = storage.data[:2]
        key = role, desc, address % VECTOR_ALIGNMENT if self.engine.device.is_gpu else 0
        state = self.state.edges.get(key)
        if state is None:
            state = State(self.state)
            state.buffer, state.count = Buffer(desc, role, key[2]), state.count + 1
            state = self.state.edges.setdefault(key, state)
        self.state, storage.number = state, state.count - 1
        self.entered.append(storage)
        return storage.number

    def step(self, head: Any, operands: Sequence[Any], describe: Callable[..., Any]) -> Any:
        """Record an operation, and return its new array, if it makes one.

        `head` and the operands must decide all that `describe(state, *operands)` does. That runs only for a new edge.
        """
        lazy_class, key = self.lazy_class, [head]
        if self.thread != get_ident():
            raise NotLazy("the trace has ended, or belongs to another thread")
        for x in operands:
            if type(x) not in _NUMBERS and (type(x) is not lazy_class or x._trace is not self or x._storage.is_exposed):
                operands = [*map(self.own, operands)]  # before any is numbered, since this may end a part
                break
        for x in operands:
            if type(x) is lazy_class:
                storage = x._storage
                key += storage.number if storage.number >= 0 else self.enter(storage), x._form
            else:
                known = self._names.get(id(x))
                if known is None:
                    known = self._names[id(x)] = str(len(self.numbers)), x
                    self.numbers[known[0]] = x if type(x) in _NUMBERS else x.item()
                key += known[0], type(x)
        state = self.state.edges.get(edge := tuple(key)) or self._branch(edge, operands, describe)
        for name, low, high in state.limits:
            if not low <= self.numbers[name] <= high:
                raise NotLazy(f"the number {self.numbers[name]} is out of range")
        self.state, result = state, None
        if state.result:
            self.pending.append(weakref.ref(storage := Storage(state.count - 1)))
            result = lazy_class(self, storage, state.result)
        if state.ends_part:
            self.end_part()
        return result

    def _branch(self, edge: Hashable, operands: Sequence[Any], describe: Callable[..., Any]) -> State:
        def described(x: Any) -> Array | Given:
            if not isinstance(x, Traced):
                return Given(self._names[id(x)][0], x)
            return Array(x._form.view._replace(buffer=x._storage.number), x._form)

        describe(state := State(self.state), *map(described, operands))
        self._grown(state)
        return self.state.edges.setdefault(edge, state)

    def inputs(self) -> Mapping[int, Data]:
        return {storage.number: storage.data for storage in self.entered if storage.data}


def is_describable(array: Any) -> bool:
    """Whether a `Desc` fits one of a library's own arrays as it is."""
    dtype = array.dtype
    if not isinstance(dtype, np.dtype):
        return True
    is_real = dtype.isnative and (dtype.kind in "biuf" or dtype.name == "bfloat16") and dtype.itemsize <= 8
    return is_real and array.ndim <= 12 and not (type(array) is np.ndarray and not array.flags.aligned)


def overlaps(a: Data, b: Data) -> bool:
    """Whether two arrays' bytes may."""
    first, second = lowest_address(a), lowest_address(b)
    return first < second + b.desc.nbytes and second < first + a.desc.nbytes and bool(a.desc.size and b.desc.size)


def map_tree(tree: Any, change: Callable[[Any], Any], copies: list[tuple[Any, Any]] | None = None) -> Any:
    """Tuples, lists and dicts with every leaf changed. Only those that differ are copied, and noted in `copies`."""
    kind = type(tree)
    if kind is dict:
        old = list(tree.values())
    elif kind is tuple or kind is list or (issubclass(kind, tuple) and hasattr(kind, "_make")):
        old = tree
    else:
        return change(tree)
    new = [map_tree(item, change, copies) for item in old]
    if all(map(operator.is_, old, new)):
        return tree
    found = (
        dict(zip(tree, new, strict=True)) if kind is dict else kind._make(new) if hasattr(kind, "_make") else kind(new)
    )
    if copies is not None and kind in (list, dict):
        copies.append((tree, found))
    return found
