"""The user's objects and classes in a sandbox. Attributes are looked up as in Python, with a check of each step."""

from __future__ import annotations

from abc import ABCMeta
from collections.abc import Callable
from functools import partial
from types import FunctionType, MemberDescriptorType, MethodType, SimpleNamespace, UnionType
from typing import Any, Protocol, get_args

from gpudnn.graph.binding.script import Doubt, Script
from gpudnn.graph.binding.stand_ins import StandIn

_ABSENT: Any = object()


class _Absent(Doubt):
    """In place of an `AttributeError`, which only `getattr` and `hasattr` may catch."""


class World(Protocol):
    """What this module needs of a `Sandbox`."""

    script: Script
    instances: dict[int, Instance]
    classes: dict[int, type]
    changes: list[Callable[[], dict[str, Any]]]

    def read(self, expression: str, value: Any) -> Any: ...


def _member(world: World, kind: type, name: str) -> tuple[str, Any]:
    """What a class or one of its bases defines, and an expression for it."""
    script = world.script
    script.require_same(f"{script.constant(kind)}.__mro__", kind.__mro__)
    for base in kind.__mro__:
        members = f"{script.constant(base)}.__dict__"
        if name in vars(base):
            return f"{script.read(members)}[{name!r}]", vars(base)[name]
        if base is not object:
            script.require(f"{name!r} not in {script.read(members)}")
    return "None", _ABSENT


def _require_usual(world: World, kind: type, name: str) -> None:
    """That one of its special methods is the one that every object has."""
    usual = getattr(SimpleNamespace if kind is SimpleNamespace else object, name)
    if getattr(kind, name) is not usual:
        raise Doubt(f"it uses a {kind.__name__}, which has its own {name}")
    world.script.require_same(f"{world.script.constant(kind)}.{name}", usual)


def class_attribute(world: World, kind: type, name: str, instance: StandIn | None = None) -> Any:
    at, member = _member(world, kind, name)
    how = type(member)
    if how is FunctionType and instance is not None:
        return StandIn(MethodType, partial(world.read(at, member), instance))
    if member is not _ABSENT and (how is FunctionType or not hasattr(how, "__get__")):
        return world.read(at, member)
    if member is _ABSENT and instance is not None:
        if _member(world, kind, "__getattr__")[1] is _ABSENT:
            raise _Absent(f"a {kind.__name__} has no {name}")
        return class_attribute(world, kind, "__getattr__", instance)(name)
    if how not in (staticmethod, classmethod) and (how is not property or instance is None):
        raise Doubt(f"it uses {kind.__name__}.{name}")
    world.script.require_same(at, member)
    if how is property:
        return world.read(f"{at}.fget", member.fget)(instance)
    function = world.read(f"{at}.__func__", member.__func__)
    if how is staticmethod:
        return function
    return StandIn(MethodType, partial(function, world.read(world.script.constant(kind), kind)))


class Instance:
    """An outside object in the variable `at`; or, without those, one that the function has created."""

    def __init__(self, world: World, kind: type, at: str = "", original: Any = None) -> None:
        self._world, self._kind, self._at, self._original = world, kind, at, original
        self._assigned: dict[str, Any] = {}
        self.stand_in = StandIn(kind, self._call, self._get, self._assign)
        world.instances[id(self.stand_in)] = self
        if at:
            world.changes.append(lambda: {f"{at}.{name}": x for name, x in self._assigned.items()})

    def _call(self, /, *arguments: Any, **keywords: Any) -> Any:
        if type(_member(self._world, self._kind, "__call__")[1]) is not FunctionType:
            raise Doubt(f"it calls {getattr(self._original, '__name__', f'a {self._kind.__name__}')}")
        return class_attribute(self._world, self._kind, "__call__", self.stand_in)(*arguments, **keywords)

    def _is_field(self, name: str) -> bool:
        """Whether it is stored in the object, with no code of the class in between."""
        at, member = _member(self._world, self._kind, name)
        if member is not _ABSENT:
            self._world.script.require_type(at, type(member))
        intercepts = hasattr(type(member), "__set__") or hasattr(type(member), "__delete__")
        return type(member) is MemberDescriptorType if intercepts else bool(self._kind.__dictoffset__)

    def _get(self, name: str) -> Any:
        world, at = self._world, self._at
        _require_usual(world, self._kind, "__getattribute__")
        if self._is_field(name):
            if name in self._assigned:
                return self._assigned[name]
            if at and type(getattr(self._kind, name, None)) is MemberDescriptorType:
                slot, member = _member(world, self._kind, name)
                return world.read(f"{slot}.__get__({at})", member.__get__(self._original))
            if at and name in vars(self._original):
                return world.read(f"{world.script.read(f'{at}.__dict__')}[{name!r}]", vars(self._original)[name])
            if at:
                world.script.require(f"{name!r} not in {world.script.read(f'{at}.__dict__')}")
        return class_attribute(world, self._kind, name, self.stand_in)

    def _assign(self, name: str, value: Any) -> None:
        _require_usual(self._world, self._kind, "__setattr__")
        if not self._is_field(name):
            raise Doubt(f"it assigns to {self._kind.__name__}.{name}")
        self._assigned[name] = value

    def spelt(self, spell: Callable[[Any], str]) -> str:
        """An expression for one that the function has created."""
        script = self._world.script
        at = script.make(f"object.__new__({script.constant(self._kind)})")
        for name, value in self._assigned.items():
            script.act(f"{at}.{name} = {spell(value)}")
        return at


def class_stand_in(world: World, kind: type, make: Callable[..., Any] | None = None) -> StandIn:
    """One with an unusual metaclass can only be compared."""
    handlers = make or partial(_instantiate, world, kind), partial(class_attribute, world, kind)
    stand_in = StandIn(type(kind), *handlers if type(kind) in (type, ABCMeta) else ())
    world.classes[id(stand_in)] = kind
    return stand_in


def _instantiate(world: World, kind: type, /, *arguments: Any, **keywords: Any) -> StandIn:
    _require_usual(world, kind, "__new__")
    if _member(world, kind, "__del__")[1] is not _ABSENT:
        raise Doubt(f"it makes a {kind.__name__}, which has a finalizer")
    instance = Instance(world, kind)
    if class_attribute(world, kind, "__init__", instance.stand_in)(*arguments, **keywords) is not None:
        raise Doubt("__init__ returns a value")
    return instance.stand_in


def type_of(world: World, x: Any) -> Any:
    return world.read(world.script.constant(x.__class__), x.__class__)


def is_instance(world: World, x: Any, kinds: Any) -> bool:
    """Most classes are stand-ins too. An abstract one may gain a subclass at any time."""
    if type(kinds) in (tuple, UnionType):
        return any(is_instance(world, x, kind) for kind in get_args(kinds) or kinds)
    kind = world.classes.get(id(kinds), kinds)
    if type(kind).__instancecheck__ not in (type.__instancecheck__, ABCMeta.__instancecheck__):
        raise Doubt("it asks whether something is an instance of an unusual class")
    found, constant = issubclass(x.__class__, kind), world.script.constant
    world.script.require_same(f"issubclass({constant(x.__class__)}, {constant(kind)})", found)
    return found


def get_attribute(world: World, x: Any, name: str, *default: Any) -> Any:
    if type(x) is not StandIn or len(default) > 1:
        raise Doubt("it calls getattr")
    try:
        return getattr(x, name)
    except _Absent:
        if not default:
            raise
        return default[0]


def has_attribute(world: World, x: Any, name: str) -> bool:
    """The other values in a sandbox are of classes that do not change, and have no attributes of their own."""
    if type(x) is StandIn:
        return get_attribute(world, x, name, _ABSENT) is not _ABSENT
    return hasattr(x if type(x) is type else x.__class__, name)


REFLECTIONS: dict[int, Callable[..., Any]] = {id(type): type_of, id(isinstance): is_instance}
REFLECTIONS |= {id(getattr): get_attribute, id(hasattr): has_attribute}
