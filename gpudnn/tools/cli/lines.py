"""Follows the words of a command through files, suites and logs, and joins each descriptor to the options before it.

This is benchdnn's grammar: `--NAME=VALUE` holds until it is set again or until `--reset`, and `--KIND` names a driver.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

from gpudnn.tools.cli.files import BATCH, Files, Word, names_a_file
from gpudnn.tools.cli.onednn_log import LoggedCall
from gpudnn.tools.cli.suites import SUITES
from gpudnn.tools.kinds import KINDS
from gpudnn.tools.kinds.kind import Kind
from gpudnn.tools.notation import CannotRun, ConvProblem, Problem, excerpt

# benchdnn's options that choose how oneDNN runs a problem, or how that is checked, timed and reported.
IGNORED = {
    *("impl", "skip-impl", "global-impl", "global-skip-impl", "check-ref-impl", "engine", "cross-engine"),
    *("attr-deterministic", "attr-scratchpad", "cpu-isa-hints", "ctx-exe", "ctx-init", "num-streams", "stream-kind"),
    *("runtime-dim-mask", "runtime_dims_masks", "stat_tag", "execution-mode", "allow-enum-tags-only", "mem-check"),
    *("mode", "mode-modifier", "start", "debug-check-ws", "fast-ref", "fast-ref-gpu", "cold-cache", "max-ms-per-prb"),
    *("fix-times-per-prb", "repeats-per-prb", "canonical", "perf-template", "summary", "verbose", "memory-kind"),
}
VERBOSITY = re.compile("-v[0-9]*")
_RESET = "--reset"
_ALIASES = {"bia_dt": "bia-dt"}


class Line(NamedTuple):
    """A descriptor, and all that was said about it. An option may still be a list, with commas."""

    descriptor: str
    kind: str = ""  # if it was named
    options: Mapping[str, str] = {}
    is_benchdnn: bool = False  # so what is not given has benchdnn's default
    place: str = ""  # how a message about it begins
    path: str = ""  # of the file that the command named
    logged: LoggedCall | None = None

    def parsed(self) -> tuple[Kind, Problem]:
        if self.logged and self.logged.obstacle:
            raise CannotRun(self.logged.obstacle)
        return _parsed(self.descriptor, self.kind, self.path)


@lru_cache(64)
def _parsed(text: str, name: str, path: str) -> tuple[Kind, Problem]:
    """benchdnn's files do not name their driver, but their folders and their own names do."""
    if name:
        return KINDS[name], KINDS[name].parse(text)
    folder, file = os.path.split(os.path.abspath(path))
    hints = (*re.findall("^(?:test|harness)_([a-z]+)", file), os.path.basename(folder)) if path else ()
    hint = next((hint for hint in hints if hint in KINDS), "")
    form = "binary" if text[:1].isdigit() else "conv" if re.match("[^n]*(oc|g)", text) else "pool"
    kind = KINDS[form if hint in ("", "conv", "pool", "binary") else hint]
    problem = kind.parse(text)
    if not hint and isinstance(problem, ConvProblem) and problem.looks_transposed:
        raise ValueError(
            f"descriptor {excerpt(text)}: it looks like a deconv; if so, put 'deconv' before it. As a forward "
            f"convolution it needs the padding {problem.padding}; to run that, put 'conv' before it"
        )
    return kind, problem


def read_lines(words: Iterable[str], kind: str = "") -> Iterator[Line]:
    """Lazily, and in order."""
    options: Mapping[str, str] = {}
    is_benchdnn = False
    for word in _expanded(words):
        if isinstance(word, LoggedCall):
            if word.kind == kind or not kind:
                yield Line(word.descriptor, word.kind, _bearing(word.options), True, word.place, word.place, word)
        elif VERBOSITY.fullmatch(word.text):
            continue
        elif not word.text.startswith("--"):
            if _matches(options.get("match", ""), word):
                yield Line(word.text, kind, options, is_benchdnn, word.place, word.path)
        else:
            (name, has_value, value), is_benchdnn = word.text[2:].partition("="), True
            if has_value:
                options = _bearing({**options, _ALIASES.get(name, name): value})
            elif word.text == _RESET or name in KINDS:
                options, kind = {}, name if name in KINDS else kind
            else:
                raise ValueError(f"{word.place}expected {_RESET}, a kind or --NAME=VALUE, got {excerpt(word.text)}")


def read_problems(words: Iterable[str], kind: str = "") -> list[Problem]:
    """Only the descriptors. Any fault is a `ValueError` that says where it is."""
    problems = []
    for line in read_lines(words, kind):
        try:
            problems.append(line.parsed()[1])
        except ValueError as error:
            raise ValueError(f"{line.place}{error}") from None
    return problems


def _bearing(options: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in options.items() if value and name not in IGNORED}


def _matches(pattern: str, word: Word) -> bool:
    try:
        return not pattern or bool(re.search(pattern, word.text))
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"{word.place}--match={excerpt(pattern)}: {error}") from None


def _expanded(words: Iterable[str]) -> Iterator[Word | LoggedCall]:
    files = Files()
    for word in words:
        if word in SUITES and not os.path.isfile(word):
            yield from (Word(text, f"suite {word}: ") for text in SUITES[word])
        elif names_a_file(word):
            yield from files.read(path := word.removeprefix(BATCH)).flattened(path)
        else:
            yield Word(word, "" if word.startswith("--") else "neither a file nor a valid ")
