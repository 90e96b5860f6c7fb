"""`Case`: a problem joined to one value of each option, which makes it an op."""

from __future__ import annotations

import random
import shlex
from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

from gpudnn.descriptors.desc import Desc
from gpudnn.kernels.math.ops import BINARY
from gpudnn.ops import Op
from gpudnn.planning.primitive import Primitive
from gpudnn.runtime.engine import Engine
from gpudnn.tools.cli.files import BATCH
from gpudnn.tools.cli.lines import Line, read_lines
from gpudnn.tools.cli.onednn_log import LoggedCall
from gpudnn.tools.kinds import KINDS
from gpudnn.tools.kinds.kind import Kind
from gpudnn.tools.kinds.pooling import POOLINGS
from gpudnn.tools.kinds.settings import Settings
from gpudnn.tools.notation import CannotRun, Problem

_MOST_COMBINATIONS = 10**9  # of one descriptor's options


@dataclass(frozen=True)
class Case:
    kind: Kind
    problem: Problem
    op: Op
    words: tuple[str, ...]  # that name just this problem
    impl: str | None = None
    is_in_place: bool = False  # its result overwrites its first input
    may_skip: bool = False  # it is one of many in a file, so a failure to plan it is no fault of the command
    logged: LoggedCall | None = None

    @property
    def label(self) -> str:
        return self.problem.name or str(self.problem)

    @cached_property
    def inputs(self) -> dict[str, Desc]:
        """By name, as they were asked for: their layout may be "any"."""
        found: dict[str, Any] = {}
        self.op.map_operands(found.setdefault)
        return {name: operand for name, operand in found.items() if isinstance(operand, Desc)}

    @property
    def flops(self) -> int:
        return self.kind.flops(self.op)

    def primitive(self, engine: Engine) -> Primitive:
        """Planned, and not compiled yet."""
        return Primitive.of(replace(self.op, has_f64=engine.device.has_f64), engine, self.impl)


class Skip(NamedTuple):
    """A problem that gpudnn cannot run."""

    words: tuple[str, ...]
    reason: str

    def __str__(self) -> str:
        return f"skipped {shlex.join(self.words)}: {self.reason}"


def read_cases(options: Namespace) -> Iterator[Case | Skip]:
    """Lazily, the problems that the command names, or else the built-in ones that its options suit."""
    words = list(options.problems)
    kind = words.pop(0) if words and words[0] in KINDS else ""
    if all(word.startswith(("--", "-v")) and not word.startswith(BATCH) for word in words):
        drivers = [word[2:] for word in words if word[2:] in KINDS]
        names = drivers[-1:] or ([kind] if kind else _suited_kinds(options.settings))
        built_in = {name: KINDS[name].small if options.command == "compare" else KINDS[name].typical for name in names}
        lines: Iterable[Line] = (line for name in names for line in read_lines([*words, *built_in[name]], name))
    else:
        lines = read_lines(words, kind)

    choices = (_Choices.of(line, options.settings) for line in lines)
    chosen = (
        _sample(list(choices), options.sample) if options.sample else ((x, i) for x in choices for i in range(x.count))
    )
    is_empty = True
    for each, index in chosen:
        yield make_case(each.line, each.combination(index), options)
        is_empty = False
    if is_empty:
        raise ValueError(f"there are no problems in {', '.join(words)}")


def _suited_kinds(settings: Mapping[str, str]) -> list[str]:
    if algorithm := settings.get("alg"):
        return ["pool" if algorithm in POOLINGS else "binary" if algorithm in (*BINARY, "select") else "eltwise"]
    direction = settings.get("dir", "FWD")
    return ["conv", *["pool"] * ("BWD_W" not in direction), *["binary"] * ("BWD" not in direction)]


class _Choices(NamedTuple):
    """A line's options with their lists split, and the command's own in place of those that it gives."""

    line: Line
    values: dict[str, list[str]]
    count: int  # type: ignore[assignment]

    @classmethod
    def of(cls, line: Line, overrides: Mapping[str, str]) -> _Choices:
        values = {name: text.split(",") for name, text in {**line.options, **overrides}.items() if name != "match"}
        if (count := prod(map(len, values.values()))) > _MOST_COMBINATIONS:
            raise ValueError(f"{line.path and line.place}the options multiply out to more than {_MOST_COMBINATIONS:,}")
        return cls(line, values, count)

    def combination(self, index: int) -> dict[str, str]:
        """The last option varies fastest. An empty value is the default."""
        found = []
        for name, values in reversed(self.values.items()):
            index, position = divmod(index, len(values))
            found.append((name, values[position]))
        return {name: value for name, value in reversed(found) if value}


def _sample(choices: list[_Choices], count: int) -> Iterator[tuple[_Choices, int]]:
    """Evenly over all combinations, without listing them. The same command draws the same ones."""
    total, start = sum(each.count for each in choices), 0
    drawn = sorted(random.Random(0).sample(range(total), min(count, total)), reverse=True)
    for each in choices:
        while drawn and drawn[-1] < start + each.count:
            yield each, drawn.pop() - start
        start += each.count


def make_case(line: Line, values: Mapping[str, str], options: Namespace) -> Case | Skip:
    """A malformed descriptor is an error anywhere. What cannot be run is one too, unless it is in benchdnn's words."""
    may_skip, name = line.is_benchdnn or bool(line.path), line.kind
    try:
        kind, problem = line.parsed()
    except ValueError as error:
        if line.logged or (may_skip and isinstance(error, CannotRun)):
            return Skip(_words(line, name, line.descriptor, values), str(error))
        raise ValueError(f"{line.place}{error}") from None

    is_packed = options.command == "bench" and options.call == "primitive"
    settings = Settings(values, line.is_benchdnn, is_packed)
    try:
        settings.check_all_known()
        batch = settings.integer("mb", 0)
        problem = kind.resized(problem, batch, options.max_size) if batch or options.max_size else problem
        op = kind.read(problem, settings)
        is_in_place = _is_in_place(op, settings)
        _check_arithmetic(settings)
        settings.check_all_read(kind.name)
    except (ValueError, TypeError, OverflowError) as error:
        if line.is_benchdnn or (may_skip and isinstance(error, CannotRun)):
            return Skip(_words(line, kind.name, str(problem), values), str(error))
        raise ValueError(f"{problem}: {error}") from None
    words = _words(line, kind.name, str(problem), values)
    return Case(kind, problem, op, words, options.impl, is_in_place, may_skip, line.logged)


def _is_in_place(op: Op, settings: Settings) -> bool:
    if settings.get("inplace", "false").lower() in ("false", "0"):
        return False
    if next(iter(op.tensors.values())) != op.tensors["dst"] or op.reads_dst:
        raise CannotRun("in place, the result must have the first input's shape, type and layout, and no sum post-op")
    return True


def _check_arithmetic(settings: Settings) -> None:
    """These allow less exact arithmetic, which a kind may have no use for."""
    settings.get("math"), settings.get("attr-fpmath")
    if (mode := settings.get("attr-acc-mode", "strict")) not in ("strict", "relaxed", "any"):
        raise CannotRun(f"gpudnn chooses its accumulators itself, and cannot be told to use {mode[:20]}")


def _words(line: Line, kind: str, descriptor: str, values: Mapping[str, str]) -> tuple[str, ...]:
    values = {name: value for name, value in values.items() if name != "mb"}  # which is in the descriptor
    if line.is_benchdnn:
        return (*[f"--{kind}"] * bool(kind), *(f"--{name}={value}" for name, value in values.items()), descriptor)
    pairs = ([f"--{name}={value}"] if value.startswith("-") else [f"--{name}", value] for name, value in values.items())
    return (*filter(None, [kind]), descriptor, *(word for pair in pairs for word in pair))
