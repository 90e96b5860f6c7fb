"""What all descriptors share: a name, numbers, and runs of keys."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from gpudnn.descriptors.desc import Desc, Shape
from gpudnn.descriptors.limits import MAX_ELEMENTS

MAX_DESCRIPTOR = 1000  # characters, without the name; or of each shape
AXES = "dhw"

AnyProblem = TypeVar("AnyProblem", bound="Problem")
_REPEATED = re.compile(r"(.*)\*([0-9]{1,15})")


class CannotRun(ValueError):
    """The words are well formed, but gpudnn has no such problem. In a file, it is skipped."""


@dataclass(frozen=True)
class Problem:
    name: str = field(default="", kw_only=True)
    repeat: int = field(default=1, kw_only=True)  # how often the problem occurs in its network

    def __post_init__(self) -> None:
        if not self.name.isprintable() or set(self.name) & set(' "'):
            raise ValueError("a name has printable characters, and no spaces or quotes")
        if self.repeat < 1:
            raise ValueError(f"the repeat count must be at least 1, got {self.repeat}")

    @classmethod
    def parse(cls: type[AnyProblem], text: str) -> AnyProblem:
        sizes, has_name, label = text.partition("n")  # no key has this letter
        try:
            if (length := max(map(len, sizes.split(":")))) > MAX_DESCRIPTOR:
                raise ValueError(f"a descriptor has at most {MAX_DESCRIPTOR} characters, got {length}")
            problem: AnyProblem = cls.read(sizes.removesuffix("_") if has_name else sizes)
            label = label.replace('"', "")
            repeated = _REPEATED.fullmatch(label)
            name, repeat = (repeated[1], int(repeated[2])) if repeated else (label, 1)
            return replace(problem, name=name, repeat=repeat) if label else problem
        except ValueError as error:
            kind = CannotRun if isinstance(error, CannotRun) else ValueError
            raise kind(f"descriptor {excerpt(text)}: {error}") from None

    @classmethod
    def read(cls, text: str) -> Any:
        """From a descriptor without its name."""
        raise NotImplementedError

    def resized(self, batch: int | None, most: int | None) -> Problem:
        """With this batch, and no spatial axis much longer than `most`."""
        raise NotImplementedError

    def _label(self) -> str:
        repeat = f"*{self.repeat}" if self.repeat > 1 or _REPEATED.fullmatch(self.name) else ""
        return f'_n"{self.name}{repeat}"' if self.name or repeat else ""


def read_keys(text: str, known: str, *required: str) -> dict[str, int]:
    """A run such as `mb1ic8_ih3`. `known` is a pattern for its keys. The last of a repeated key wins."""
    pattern, keys, end = re.compile(f"({known})(-?[0-9]+)_?"), {}, 0
    while pair := pattern.match(text, end):
        keys[pair[1]], end = read_size(pair[2]), pair.end()
    if text[end:]:
        raise ValueError(f"expected a key and a number, as in 'ic16' or 'ih3', at {excerpt(text[end:])}")
    for key in required:
        if key not in keys:
            raise ValueError(f"{key} is missing")
    return keys


def spatial_axes(present: str) -> str:
    """The axis to read each size from. The first that is present sets the rank. If it is alone, the others copy it."""
    if present in ("dh", "dw"):
        raise ValueError("with a d axis, expected both h and w, or neither")
    return {"d": "ddd", "h": "hh"}.get(present, present)


def read_size(digits: str) -> int:
    if int(digits) < 0:
        raise CannotRun(f"the number {excerpt(digits)} is negative")
    if int(digits) > MAX_ELEMENTS:
        raise CannotRun(f"the number {excerpt(digits)} is past the limit of 2**48")
    return int(digits)


def check_shapes(*shapes: Shape) -> None:
    try:
        for shape in shapes:
            Desc(shape)
    except ValueError as error:
        raise CannotRun(str(error)) from None


def excerpt(text: str) -> str:
    """`text` quoted for a message, and cut short if it is long."""
    return repr(text) if len(text) <= 100 else f"{text[:100]!r}..."
