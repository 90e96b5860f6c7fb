"""`Sandbox`: all that a rehearsed function can reach.

It holds a mirror of each outside value that the function reads, and writes the check that a later call finds the same.
Assignments stay inside it until the function has returned, and then become the bound call's last actions.
"""

from __future__ import annotations

import builtins
import operator
import weakref
from collections import defaultdict, namedtuple
from collections.abc import Callable
from functools import cache, partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, ClassVar, cast

import numpy as np

from gpudnn.descriptors.attributes import PostOp
from gpudnn.descriptors.desc import Desc
from gpudnn.graph.binding.objects import REFLECTIONS, Instance, class_stand_in
from gpudnn.graph.binding.pure import as_float, is_harmless, pure_call
from gpudnn.graph.binding.rehearsal import Rehearsal
from gpudnn.graph.binding.script import Doubt, Script
from gpudnn.graph.binding.stand_ins import Late, StandIn
from gpudnn.graph.binding.varying import FIXED_NUMBERS, Varying
from gpudnn.graph.bytecode import usage, way_out
from gpudnn.graph.library.dispatch import ARRAY_LIBRARIES
from gpudnn.graph.namespaces import package_of
from gpudnn.graph.trace import Traced

FUSED: weakref.WeakSet[Any] = weakref.WeakSet()  # the functions that `fuse` has returned
_VALUES = FIXED_NUMBERS | {str, bytes, complex, range, Desc}  # immutable, and compared by value
_MOST_ITEMS = 256  # of a container, or of a NumPy array beside those of a device
_TUPLE_MEMBERS = {*vars(namedtuple("Empty", "")), "__annotations__", "__orig_bases__", "__annotate_func__"}
_TUPLE_MEMBERS |= {"__firstlineno__", "__static_attributes__", "__annotations_cache__"}


def _is_plain_tuple(kind: Any) -> bool:
    """A named tuple's own methods would run outside the sandbox."""
    is_named = kind.__bases__ == (tuple,) and hasattr(kind, "_make")
    return kind in (tuple, PostOp) or (is_named and vars(kind).keys() <= {*_TUPLE_MEMBERS, *kind._fields})


class _MirroredGlobals(dict[str, Any]):
    """It holds what the function assigns, and mirrors the rest."""

    def __init__(self, read: Callable[[str], Any]) -> None:
        super().__init__(__builtins__=builtins)  # for C code that imports
        self._read = read

    def __missing__(self, name: str) -> Any:
        return self._read(name)


class Sandbox:
    def __init__(self, trace: Rehearsal, script: Script, varies: Callable[[Any], bool]) -> None:
        """`varies` is asked of each number in turn, and of each list's length."""
        self.trace, self.script, self._varies = trace, script, varies
        trace.stand_in_for = lambda module: self.read(script.constant(module), module)
        self._mirrors: dict[str, Any] = {}  # by variable
        self._first_seen: dict[int, tuple[Any, str]] = {}  # each mutable object, and its variable
        self._alike: dict[Any, list[str]] = defaultdict(list)  # those that could pass each other's checks
        self._spellings: dict[int, tuple[Any, str]] = {}  # each value in the sandbox that the bound call has
        self._namespaces: dict[int, _MirroredGlobals] = {}
        self._escaping: set[str] = set()  # the names that its functions do more with than to call them
        self._compares_identities = False  # whether any of its functions does
        self._immutables: dict[int, list[str]] = defaultdict(list)  # the variables of each number, string and tuple
        self._attribute_dicts: list[str] = []  # of modules and objects
        self.instances: dict[int, Instance] = {}  # by the identity of their stand-ins
        self.classes: dict[int, type] = {}
        self.changes: list[Callable[[], dict[str, Any]]] = []  # each gives the new values of some places

    # Values on their way in.

    def read(self, expression: str, value: Any) -> Any:
        """The mirror of an outside value, which the bound call finds by `expression`."""
        if (at := self.script.read(expression)) not in self._mirrors:
            self._mirrors[at] = mirror = self._mirror(at, value)
            self._spellings.setdefault(id(mirror), (mirror, at))
        return self._mirrors[at]

    def _mirror(self, at: str, value: Any) -> Any:
        script, kind = self.script, type(value)
        if id(value) in self._first_seen:
            script.require(f"{at} is {self._first_seen[id(value)][1]}")
            return self._mirrors[self._first_seen[id(value)][1]]
        if kind in _VALUES or (_is_plain_tuple(kind) and at != "arguments"):
            self._immutables[id(value)].append(at)
        if is_harmless(value) or value is self.trace.library.array_class:
            script.require_same(at, value)
        elif kind in FIXED_NUMBERS and self._varies(value):
            return Varying(script, at, value)
        elif kind in _VALUES:
            script.require_equal(at, value)
        elif kind is slice:
            script.require_type(at, slice)
            return slice(*(self.read(f"{at}.{name}", getattr(value, name)) for name in ("start", "stop", "step")))
        elif _is_plain_tuple(kind):
            return tuple.__new__(kind, self._items(at, value))
        else:
            self._first_seen[id(value)] = value, at  # one that holds itself ends the rehearsal, with a KeyError
            return self._shared(at, value)
        return value

    def _shared(self, at: str, value: Any) -> Any:
        """An object whose identity matters."""
        script, kind = self.script, type(value)
        if (stand_in := self._lasting(at, value)) is not None:
            script.require_same(at, value)
            return stand_in
        script.require_type(at, kind)
        lazy = self.trace.input(value, at)
        likeness = value.__code__ if kind is FunctionType else kind if lazy is None else lazy._form.desc
        self._alike[likeness].append(at)
        if lazy is not None:
            return lazy
        if kind in self._MIRRORS:
            return self._MIRRORS[kind](self, at, value)
        if package_of(kind) in ARRAY_LIBRARIES or issubclass(kind, Traced):
            raise Doubt(f"it uses {getattr(value, '__name__', None) or f'a {kind.__name__} that is not lazy'}")
        self._attribute_dicts += [f"{at}.__dict__"] if kind.__dictoffset__ else []
        return Instance(self, kind, at, value).stand_in

    def _lasting(self, at: str, value: Any) -> StandIn | None:
        """For a module, a class or a function that the bound call may keep alive, and so compare by identity."""
        kind = type(value)
        if kind is ModuleType:
            return StandIn(kind, get=partial(self._module_member, value))
        if call := pure_call(value, self.trace, self.script):
            return StandIn(kind, call, partial(self._ufunc_method, value))
        if id(value) in REFLECTIONS:
            return StandIn(kind, partial(REFLECTIONS[id(value)], self))
        if issubclass(kind, type):
            return class_stand_in(self, value, value if _is_plain_tuple(value) else None)
        if kind is FunctionType and value in FUSED:
            return StandIn(kind, self.read(f"{at}.__wrapped__.__wrapped__", value.__wrapped__.__wrapped__))
        return None

    def _module_member(self, module: ModuleType, name: str) -> Any:
        """One that the module's `__getattr__` makes up may come with a warning."""
        if name not in vars(module):
            raise Doubt(f"it uses {module.__name__}.{name}")
        return self._namespace(vars(module))[name]

    def _ufunc_method(self, ufunc: Any, name: str) -> Any:
        if name not in ("reduce", "outer") or not (call := pure_call(getattr(ufunc, name), self.trace, self.script)):
            raise Doubt(f"it uses {ufunc.__name__}.{name}")
        return StandIn(MethodType, call)

    def _items(self, at: str, sequence: Any) -> list[Any]:
        if len(sequence) > _MOST_ITEMS:
            raise Doubt(f"it reads a {type(sequence).__name__} of {len(sequence)} items")
        self.script.require_type(at, type(sequence))
        self.script.require(f"len({at}) == {len(sequence)}")
        return [self.read(f"{at}[{position}]", x) for position, x in enumerate(sequence)]

    def _history(self, at: str) -> StandIn:
        """A list whose length changes can only be appended to."""
        added: list[Any] = []
        self.changes.append(lambda: {f"{at}[len({at}):]": tuple(added)} if added else {})
        return StandIn(list, get={"append": StandIn(MethodType, added.append)}.__getitem__)

    def _list(self, at: str, value: list[Any]) -> Any:
        if self._varies(len(value)):
            return self._history(at)
        mirror = list(items := self._items(at, value))

        def changes() -> dict[str, Any]:
            is_same = len(mirror) == len(items) and all(map(operator.is_, mirror, items))
            return {} if is_same else {f"{at}[:]": tuple(mirror)}

        self.changes.append(changes)
        return mirror

    def _dict(self, at: str, value: dict[Any, Any]) -> dict[Any, Any]:
        keys = tuple(value)
        if len(keys) > _MOST_ITEMS or not {*map(type, keys)} <= {str, int}:
            raise Doubt("it reads a dict that is long, or whose keys are not all strings and integers")
        self.script.require(f"(*{at},) == {self.script.constant(keys)}" if keys else f"not {at}")
        if int in map(type, keys):
            self.script.require(f"[*map(type, {at})] == {self.script.constant([*map(type, keys)])}")
        mirror = dict(items := {key: self.read(f"{at}[{key!r}]", x) for key, x in value.items()})

        def changes() -> dict[str, Any]:
            if tuple(mirror)[: len(keys)] != keys or not {*map(type, mirror)} <= {str, int}:
                raise Doubt("it removes keys from a dict, or adds odd ones")
            return {f"{at}[{key!r}]": x for key, x in mirror.items() if key not in items or x is not items[key]}

        self.changes.append(changes)
        return mirror

    def _cell(self, at: str, value: CellType) -> CellType:
        mirror = CellType(first := self.read(f"{at}.cell_contents", value.cell_contents))
        self.changes.append(lambda: {f"{at}.cell_contents": x for x in [mirror.cell_contents] if x is not first})
        return mirror

    def _table(self, at: str, value: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
        """A table on the host, such as of weights or of shifts."""
        if value.size > _MOST_ITEMS or value.dtype.kind not in "biuf":
            raise Doubt(f"it reads a NumPy array of {value.dtype} {value.shape} that is not lazy")
        self.script.require(f"{self.script.constant(_contents)}({at}) == {self.script.constant(_contents(value))}")
        (mirror := value.copy("K")).flags.writeable = False
        return mirror

    # Functions.

    def _method(self, at: str, value: MethodType) -> StandIn:
        function, owner = (self.read(f"{at}.{name}", getattr(value, name)) for name in ("__func__", "__self__"))
        return StandIn(MethodType, partial(function, owner))

    def _partial(self, at: str, value: partial[Any]) -> StandIn:
        function, arguments, keywords = (
            self.read(f"{at}.{x}", getattr(value, x)) for x in ("func", "args", "keywords")
        )
        return StandIn(partial, lambda *more, **others: function(*arguments, *more, **keywords | others))

    def _function(self, at: str, value: FunctionType) -> StandIn:
        self.script.require_same(f"{at}.__code__", value.__code__)
        twin = cache(partial(self._twin, at, value))
        return StandIn(FunctionType, lambda *arguments, **keywords: twin()(*arguments, **keywords))

    def _twin(self, at: str, function: FunctionType) -> FunctionType:
        """The same code, with its variables in the sandbox."""
        if package_of(function) in ARRAY_LIBRARIES | {"gpudnn"}:
            raise Doubt(f"it calls {function.__name__}")
        if cast(Any, function).__builtins__ is not vars(builtins):
            raise Doubt(f"{function.__name__} has builtins of its own")
        if reason := way_out(function.__code__):
            raise Doubt(f"{function.__name__} {reason}")
        self._escaping |= usage(function.__code__).escaping
        self._compares_identities |= usage(function.__code__).compares_identities
        self.script.require_same(f"{at}.__globals__", names := function.__globals__)
        cells = tuple(self.read(f"{at}.__closure__[{n}]", x) for n, x in enumerate(function.__closure__ or ()))
        twin = FunctionType(function.__code__, self._namespace(names), closure=cells)
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                setattr(twin, name, self.read(f"{at}.{name}", getattr(function, name)))
        return twin

    def _namespace(self, names: dict[str, Any]) -> _MirroredGlobals:
        if id(names) in self._namespaces:
            return self._namespaces[id(names)]
        self._attribute_dicts.append(at := self.script.constant(names))

        def read(name: str) -> Any:
            if name in names:
                return self.read(f"{at}[{name!r}]", names[name])
            self.script.require(f"{name!r} not in {at}")
            found = self.read(f"{self.script.constant(vars(builtins))}[{name!r}]", vars(builtins)[name])
            return StandIn(type, as_float) if found is float and name not in self._escaping else found

        mirror = self._namespaces[id(names)] = _MirroredGlobals(read)
        self.changes.append(lambda: {f"{at}[{name!r}]": x for name, x in mirror.items() if name != "__builtins__"})
        return mirror

    _MIRRORS: ClassVar[dict[type, Any]] = {list: _list, dict: _dict, CellType: _cell, np.ndarray: _table}
    _MIRRORS |= {MethodType: _method, partial: _partial, FunctionType: _function}

    # Values on their way out.

    def finish(self, result: Any) -> str:
        """Write the launches and the assignments. Returns an expression for the function's result."""
        changes = {place: value for changed in self.changes for place, value in changed().items()}
        if changes:  # a dict that also holds attributes would have two mirrors, which could disagree
            self._alike[dict] += self._attribute_dicts
        if self._compares_identities:
            self._require_same_identities()
        self.trace.finish()
        for kind, alike in self._alike.items():
            if len(alike) > 1 and (changes or kind is not CellType):
                self.script.require(f"len({{{', '.join(f'id({at})' for at in alike)}}}) == {len(alike)}")
        for place, value in changes.items():
            self.script.act(f"{place} = {self._spelt(value)}")
        return self._spelt(result)

    def _require_same_identities(self) -> None:
        """Immutable values are checked by value or by type, which says nothing of `t is np.nan`."""
        for first, *others in self._immutables.values():
            self._alike[object].append(first)
            for at in others:
                if self._mirrors[at] is not self._mirrors[first]:
                    raise Doubt("it uses `is`, and finds one number or tuple in two places")
                self.script.require(f"{at} is {first}")

    def close(self) -> None:
        """Break its cycles, which would keep the caller's arrays alive until the garbage collector came."""
        for each in (self.trace, *self.instances.values(), self):
            vars(each).clear()

    def _spelt(self, x: Any) -> str:
        if type(x) is Varying:
            return x._at
        if type(x) in _VALUES or is_harmless(x):
            return self.script.constant(x)
        if id(x) not in self._spellings:
            self._spellings[id(x)] = x, self.script.make(self._new(x))
        return self._spellings[id(x)][1]

    def _new(self, x: Any) -> str:
        kind = type(x)
        if kind is Late:
            return str(object.__getattribute__(x, "at"))
        if issubclass(kind, Traced):
            return self.trace.spelt(x, self._spelt)
        if kind is list or _is_plain_tuple(kind):
            items = "".join(f"{self._spelt(item)}, " for item in x)
            named = f"tuple.__new__({self.script.constant(kind)}, ({items}))"
            return f"[{items}]" if kind is list else f"({items})" if kind is tuple else named
        if kind is dict:
            return f"{{{', '.join(f'{self._spelt(key)}: {self._spelt(item)}' for key, item in x.items())}}}"
        if id(x) in self.instances:
            return self.instances[id(x)].spelt(self._spelt)
        raise Doubt(f"it returns or stores a new {kind.__name__}")


def _contents(array: np.ndarray[Any, Any]) -> tuple[Any, ...]:
    return array.dtype, array.shape, array.strides, array.tobytes()
