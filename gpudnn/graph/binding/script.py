"""`Script`: the text of a bound call. That of `lambda self, t: setattr(self, "u", self.u * (GAIN * t))` amounts to:

def bound(arguments, keywords):
    self, t = arguments
    if type(self) is not Solver or names["GAIN"] != 2 or type(t) is not float or ...: return
    factor = 2 * t
    if (u := guard(self.u)) is None: return
    new, address, owner = allocate()
    launch(pack(u[0], address, factor))
    self.u = new
    return None,
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from gpudnn.runtime.source import Source

# It returns a tuple that holds the function's result; or None, with nothing done, for a call that differs.
Bound = Callable[[tuple[Any, ...], Mapping[str, Any]], tuple[Any] | None]
_MOST_CHECKS = 4000


class Doubt(BaseException):
    """The function does something that a bound call could not repeat. No library's `except Exception` may hide that."""


class Script:
    """Its checks have no effects, and all come before its first action. `at` is always the name of a variable."""

    def __init__(self) -> None:
        self.source = Source("bound(arguments, keywords)")
        self._checks: dict[str, str] = {}  # the line for each expression or condition
        self._actions: list[str] = []
        self._constants: dict[int, str] = {}
        self.variable = self.source.variable

    def constant(self, value: Any) -> str:
        return self._constants.get(id(value)) or self._constants.setdefault(id(value), self.source.constant(value))

    def _check(self, key: str, line: str) -> str:
        if len(self._checks) > _MOST_CHECKS:
            raise Doubt("it reads too many values")
        return self._checks.setdefault(key, line)

    def read(self, expression: str) -> str:
        """A variable that holds it. A call for which it raises is declined."""
        if expression.isidentifier():
            return expression
        return self._check(expression, f"{self.variable()} = {expression}").partition(" ")[0]

    def unpack(self, expression: str, *variables: str) -> None:
        """A call for which it is None is declined."""
        self._check(expression, f"{', '.join(variables)} = {expression}")

    def require(self, condition: str) -> None:
        self._check(f"if {condition}", f"if not ({condition}): return")

    def require_same(self, at: str, value: Any) -> None:
        self.require(f"{at} is {self.constant(value)}")

    def require_type(self, at: str, kind: type) -> None:
        self.require_same(f"type({at})", kind)

    def require_equal(self, at: str, value: Any) -> None:
        """Of an immutable value. It tells 1 from 1.0 and True, and 0.0 from -0.0. A NaN equals only itself."""
        known = self.constant(value)
        equals = f"type({at}) is {self.constant(type(value))} and {at} == {known}"
        is_ambiguous = isinstance(value, complex | range) or (type(value) is not int and value == 0)
        self.require(f"{at} is {known} or {equals}" + f" and repr({at}) == {repr(value)!r}" * bool(is_ambiguous))

    def act(self, *lines: str) -> None:
        self._actions += lines

    def make(self, expression: str) -> str:
        """A variable that an action assigns it to."""
        if expression.isidentifier():
            return expression
        self.act(f"{(at := self.variable())} = {expression}")
        return at

    def finish(self, result: str) -> Bound:
        checks = [f"    {line}" for line in self._checks.values()]
        self.source.add("try:", *checks, "except Exception: return", *self._actions, f"return {result},")
        return self.source.function()
