"""Reads a file of problems into words, with the files that it includes, or an `ONEDNN_VERBOSE` log into its calls."""

from __future__ import annotations

import os
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from gpudnn.tools.cli import onednn_log
from gpudnn.tools.notation import excerpt

MAX_FILE = 2**22  # characters, unless it is a log
MAX_WORDS = 10_000_000  # of one file, with all that it includes
MAX_NESTING = 32
MAX_PATH = 4096

BATCH, STANDARD_INPUT = "--batch=", "-"
_UTF_16_MARKS = "\udcff\udcfe", "\udcfe\udcff"  # its byte order marks, as they read in UTF-8


class Word(NamedTuple):
    text: str
    place: str  # how a message about it begins
    path: str = ""  # of the file that the command named, which may have included its own


class File(NamedTuple):
    items: list[Word | File | onednn_log.LoggedCall]
    size: int  # its words, with those of the files that it includes

    def flattened(self, path: str) -> Iterator[Word | onednn_log.LoggedCall]:
        for item in self.items:
            if isinstance(item, File):
                yield from item.flattened(path)
            else:
                yield Word(item.text, item.place, path) if isinstance(item, Word) else item


def names_a_file(word: str) -> bool:
    return word.startswith(BATCH) or word == STANDARD_INPUT or os.path.exists(word)


class Files:
    """Each file is read and held once, however often it is included."""

    def __init__(self) -> None:
        self._open: dict[str, str] = {}  # the folder of each file that is being read
        self._done: dict[str, File] = {}

    def read(self, path: str, place: str = "") -> File:
        """`place` is where it was named."""
        if "\0" in path or len(path) > MAX_PATH:
            raise ValueError(f"{place}{excerpt(path)} is not a file name")
        # As in benchdnn, it may lie beside any of the files that led to it.
        candidates = [os.path.join(folder, path) for folder in reversed(self._open.values())] + [path]
        path = next(filter(os.path.exists, candidates), candidates[0])
        identity = os.path.realpath(path)
        if identity in self._open:
            raise ValueError(f"{place}{path} includes itself")
        if len(self._open) == MAX_NESTING:
            raise ValueError(f"{place}includes are nested more than {MAX_NESTING} deep")
        if identity not in self._done:
            self._open[identity] = os.path.dirname(path) or "."
            self._done[identity] = self._load(path, place)
            del self._open[identity]
        return self._done[identity]

    def _load(self, path: str, place: str) -> File:
        try:
            # A byte that is not UTF-8 is harmless in a comment, and elsewhere is reported with its line.
            source = 0 if path == STANDARD_INPUT else path
            with open(source, encoding="utf-8-sig", errors="surrogateescape", closefd=bool(source)) as file:
                text = file.read(MAX_FILE + 1)
                if onednn_log.is_log(text):
                    lines = chain((text + file.readline()).split("\n"), file)
                    return File(list(onednn_log.calls(lines, path)), 1)
        except OSError as error:
            raise ValueError(f"{place}cannot read {excerpt(path)}: {error.strerror}") from None
        if text.startswith(_UTF_16_MARKS) or "\0" in text[:2]:
            raise ValueError(f"{path}:1: the file is in UTF-16; save it as UTF-8, in PowerShell with -Encoding utf8")
        if len(text) > MAX_FILE:
            raise ValueError(f"{place}{path} has more than {MAX_FILE} characters")

        items: list[Word | File | onednn_log.LoggedCall] = []
        size = 0
        for word in _words(path, text):
            item = self.read(word.text.removeprefix(BATCH), word.place) if word.text.startswith(BATCH) else word
            items.append(item)
            size += 1 + (item.size if isinstance(item, File) else 0)
            if size > MAX_WORDS:
                raise ValueError(f"{word.place}more than {MAX_WORDS} problems and options")
        return File(items, size)


def _words(path: str, text: str) -> Iterator[Word]:
    """Those outside comments. A trailing backslash joins a word to the next, and a lone one continues a list."""
    pieces: list[str] = []
    place, joint = "", ""  # the piece that ended in a backslash, if the last one did
    for number, line in enumerate(text.split("\n"), start=1):
        for piece in line.split():
            if piece.startswith("#"):
                break
            if piece != "\\" and not (pieces and _joins(pieces, joint, piece)):
                yield from [Word("".join(pieces), place)] if pieces else []
                pieces, place = [], f"{path}:{number}: "
            pieces += filter(None, [piece.removesuffix("\\")])
            joint = piece if piece.endswith("\\") else ""
    yield from [Word("".join(pieces), place)] if pieces else []


def _joins(pieces: list[str], joint: str, following: str) -> bool:
    if joint != "\\":
        return bool(joint)
    is_unfinished = pieces[-1][-1] in ",+=" or following[0] in ",+"
    return pieces[0].startswith("--") and is_unfinished and not following.startswith("--")
