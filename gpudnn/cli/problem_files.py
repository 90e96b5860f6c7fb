"""Problems from the command line, where each word is a benchdnn descriptor or a file of them."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gpudnn.descriptors.notation import Kind, Problem, excerpt, parse_problem

MAX_FILE = 2**22  # characters
MAX_PROBLEMS = 100_000  # of one file, with all that it includes
MAX_NESTING = 32
MAX_PATH = 4096

_BATCH = "--batch="


class _Token(NamedTuple):
    text: str
    place: str  # how a message about it begins


def read_problems(words: Iterable[str], kind: Kind | None = None) -> list[Problem]:
    """Every problem that `words` name, in order. Any fault is a `ValueError` that says where it is."""
    files = _Files()
    tokens: list[_Token] = []
    for word in words:
        if word.startswith(_BATCH) or os.path.exists(word):
            tokens += files.descriptors(word.removeprefix(_BATCH), place="")
        else:
            tokens.append(_Token(word, "" if word.startswith("--") else "neither a file nor a valid "))
    return [_parse(token, kind) for token in tokens]


def _parse(token: _Token, kind: Kind | None) -> Problem:
    try:
        if token.text.startswith("--"):
            raise ValueError(f"option {excerpt(token.text)} is not supported; the only one is {_BATCH}FILE")
        return parse_problem(token.text, kind)
    except ValueError as error:
        raise ValueError(f"{token.place}{error}") from None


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
