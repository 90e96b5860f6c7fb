"""Problems from the command line, where each word is a benchdnn descriptor, a file of them, or a built-in suite."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from gpudnn.descriptors.desc import Shape
from gpudnn.tools import notation
from gpudnn.tools.cli.suites import SUITES
from gpudnn.tools.notation import excerpt, parse_problem

MAX_FILE = 2**22  # characters
MAX_PROBLEMS = 100_000  # of one file, with all that it includes
MAX_NESTING = 32
MAX_PATH = 4096

_BATCH = "--batch="
_UTF_16_MARKS = "\udcff\udcfe", "\udcfe\udcff"  # its byte order marks, as they read in UTF-8
_SHAPE = re.compile(r"[0-9]{1,15}(x[0-9]{1,15}){0,11}")


@dataclass(frozen=True)
class ShapeProblem:
    """All that eltwise and reorder need: one shape, such as `8x64x56x56`."""

    shape: Shape
    name: str = ""

    def __str__(self) -> str:
        return "x".join(map(str, self.shape))


Kind = Literal[notation.Kind, "eltwise", "reorder"]
Problem = notation.Problem | ShapeProblem


class _Token(NamedTuple):
    text: str
    place: str  # how a message about it begins


def read_problems(words: Iterable[str], kind: Kind | None = None) -> list[Problem]:
    """Every problem that `words` name, in order. Any fault is a `ValueError` that says where it is."""
    files = _Files()
    tokens: list[_Token] = []
    for word in words:
        if word in SUITES and not os.path.isfile(word):
            tokens += [_Token(text, f"suite {word}: ") for text in SUITES[word]]
        elif word.startswith(_BATCH) or os.path.exists(word):
            tokens += files.descriptors(word.removeprefix(_BATCH), place="")
        else:
            tokens.append(_Token(word, "" if word.startswith("--") else "neither a file nor a valid "))
    return [_parse(token, kind) for token in tokens]


def _parse(token: _Token, kind: Kind | None) -> Problem:
    try:
        if token.text.startswith("--"):
            raise ValueError(f"option {excerpt(token.text)} is not supported; the only one is {_BATCH}FILE")
        if kind == "eltwise" or kind == "reorder":
            return _parse_shape(token.text)
        problem = parse_problem(token.text, kind)
        if kind is None and isinstance(problem, notation.ConvProblem) and problem.looks_transposed:
            raise ValueError(
                f"descriptor {excerpt(token.text)}: it looks like a deconv, which is not supported. As a forward "
                f"convolution it needs the padding {problem.padding}; to run that, put 'conv' before it"
            )
        return problem
    except ValueError as error:
        raise ValueError(f"{token.place}{error}") from None


def _parse_shape(text: str) -> ShapeProblem:
    if not _SHAPE.fullmatch(text):
        raise ValueError(f"descriptor {excerpt(text)}: expected one shape, as in '8x64x56x56'")
    return ShapeProblem(tuple(map(int, text.split("x"))))


class _Files:
    """Follows includes. Each file is read once, so files that multiply each other reach the limit at once."""

    def __init__(self) -> None:
        self._open: list[str] = []
        self._done: dict[str, list[_Token]] = {}

    def descriptors(self, path: str, place: str) -> list[_Token]:
        """The tokens of the file that was named at `place`, with each include replaced by what it holds."""
        if "\0" in path or len(path) > MAX_PATH:
            raise ValueError(f"{place}{excerpt(path)} is not a file name")
        identity = os.path.realpath(path)
        if identity in self._open:
            raise ValueError(f"{place}{path} includes itself")
        if len(self._open) == MAX_NESTING:
            raise ValueError(f"{place}includes are nested more than {MAX_NESTING} deep")
        if identity not in self._done:
            self._open.append(identity)
            self._done[identity] = self._expand(path, _read(path, place))
            self._open.pop()
        return self._done[identity]

    def _expand(self, path: str, text: str) -> list[_Token]:
        found: list[_Token] = []
        for token in _tokens(path, text):
            if token.text.startswith(_BATCH):
                included = os.path.join(os.path.dirname(path), token.text.removeprefix(_BATCH))
                found += self.descriptors(included, token.place)
            else:
                found.append(token)
            if len(found) > MAX_PROBLEMS:
                raise ValueError(f"{token.place}more than {MAX_PROBLEMS} problems")
        return found


def _read(path: str, place: str) -> str:
    try:
        # A byte that is not UTF-8 is harmless in a comment, and elsewhere is reported with its line.
        with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
            text = file.read(MAX_FILE + 1)
    except OSError as error:
        raise ValueError(f"{place}cannot read {excerpt(path)}: {error.strerror}") from None
    if text.startswith(_UTF_16_MARKS) or "\0" in text[:2]:
        raise ValueError(f"{path}:1: the file is in UTF-16; save it as UTF-8, in PowerShell with -Encoding utf8")
    if len(text) > MAX_FILE:
        raise ValueError(f"{place}{path} has more than {MAX_FILE} characters")
    return text


def _tokens(path: str, text: str) -> Iterator[_Token]:
    """The words outside comments. One that ends in a backslash is joined to the next."""
    pieces: list[str] = []
    for number, line in enumerate(text.split("\n"), start=1):
        for word in line.split():
            if word.startswith("#"):
                break
            if not any(pieces[:1]):
                pieces, place = [], f"{path}:{number}: "
            pieces.append(word.removesuffix("\\"))
            if not word.endswith("\\"):
                yield _Token("".join(pieces), place)
                pieces = []
    if any(pieces):
        yield _Token("".join(pieces), place)
