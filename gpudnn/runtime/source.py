"""Writes a small Python function as text, for per-call code in which a loop would cost more than the work."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from itertools import count
from types import CodeType, FunctionType
from typing import Any


class Source:
    """Values enter by `constant`, never as text. So functions that differ only in them are compiled once."""

    def __init__(self, signature: str) -> None:
        self._lines, self._numbers = [f"def {signature}:"], count()
        self._constants: dict[str, Any] = {"__builtins__": __builtins__}

    def add(self, *lines: str) -> None:
        self._lines += lines

    def constant(self, value: Any) -> str:
        """A name for it."""
        self._constants[name := f"c{next(self._numbers)}"] = value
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
