"""What a rehearsed function gets in place of an object. Whatever a stand-in cannot do faithfully raises."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from gpudnn.graph.binding.script import Doubt


def _refuse(*arguments: Any) -> NoReturn:
    raise Doubt("it does more with an object than to call it and to use its attributes")


class Opaque:
    """It can only be passed on. All that Python would otherwise answer for any object is refused."""

    __slots__ = ()
    __getattribute__ = __setattr__ = __delattr__ = __bool__ = __hash__ = __repr__ = __format__ = _refuse

    def __eq__(self, other: object) -> bool:
        return self is other or _refuse()


class Late(Opaque):
    """A number that the bound call reads from an array, into the variable `at`. It can only be returned or stored."""

    __slots__ = ("at",)

    def __init__(self, at: str) -> None:
        object.__setattr__(self, "at", at)


class StandIn(Opaque):
    """It passes on calls, and the reading and assigning of attributes, to those of its handlers that it has."""

    __slots__ = ("handlers",)

    def __init__(
        self,
        kind: type,
        call: Callable[..., Any] = _refuse,
        get: Callable[[str], Any] = _refuse,
        assign: Callable[[str, Any], None] = _refuse,
    ) -> None:
        object.__setattr__(self, "handlers", (kind, call, get, assign))

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return _handlers(self)[1](*arguments, **keywords)

    def __getattribute__(self, name: str) -> Any:
        """A library that asks for a special name is taking it for something else."""
        kind, _, get, _ = _handlers(self)
        return kind if name == "__class__" else _refuse() if name.startswith("__") and name != "__name__" else get(name)

    def __setattr__(self, name: str, value: Any) -> None:  # type: ignore[override]
        _handlers(self)[3](name, value)


def _handlers(stand_in: StandIn) -> Any:
    return object.__getattribute__(stand_in, "handlers")
