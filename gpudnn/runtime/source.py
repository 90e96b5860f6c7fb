"""Writes a small Python function as text, for per-call code in which a loop would cost more than the work."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from itertools import count
from types import CodeType, FunctionType, ModuleType
from typing import Any


class Source:
    """Values enter by `constant`, never as text. So functions that differ only in them are compiled once."""

    def __init__(self, signature: str) -> None:
        self._lines, self._numbers = [f"def {signature}:"], count()
        self._constants: dict[str, Any] = {"__builtins__": __builtins__}
        self._names: dict[int, str] = {}  # of functions, classes and modules, by their ids

    def add(self, *lines: str) -> None:
        self._lines += lines

    def decline_if(self, condition: str) -> None:
        """The function returns None there. A condition that it has tested already is not tested again."""
        if (line := f"if {condition}: return") not in self._lines:
            self.add(line)

    def require_alike(self, at: str, model: Any, *attributes: str) -> None:
        """The function declines unless these attributes of `at` equal those of `model`."""
        for name in attributes:
            self.decline_if(f"{at}.{name} != {self.constant(getattr(model, name))}")

    def constant(self, value: Any) -> str:
        """A name for it."""
        name = f"c{next(self._numbers)}"
        if callable(value) or type(value) is ModuleType:
            name = self._names.setdefault(id(value), name)
        self._constants[name] = value
        return name

    def variable(self) -> str:
        return f"v{next(self._numbers)}"

    def assign(self, expression: str) -> str:
        """The name of a new variable that holds it."""
        self.add(f"{(name := self.variable())} = {expression}")
        return name

    def function(self) -> Callable[..., Any]:
        """Each has its own copy of the code, which the interpreter specializes for its constants."""
        return FunctionType(_compiled("\n    ".join(self._lines)).replace(), self._constants)


@lru_cache(512)
def _compiled(text: str) -> CodeType:
    return next(x for x in compile(text, "<gpudnn>", "exec").co_consts if isinstance(x, CodeType))
