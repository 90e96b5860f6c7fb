"""The command line's grammar."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from typing import Any, NoReturn

from gpudnn.tools.cli.files import BATCH
from gpudnn.tools.cli.lines import IGNORED, VERBOSITY
from gpudnn.tools.cli.peers import PEERS
from gpudnn.tools.cli.suites import SUITES
from gpudnn.tools.kinds import KINDS
from gpudnn.tools.kinds.settings import OPTIONS

_EXAMPLES = "\n".join(f"  {name:<12}{kind.small[0]}" for name, kind in KINDS.items())
_PROBLEMS = f"""\
Problems are in benchdnn's notation. A first word names their kind, which conv, pool and binary do not need.
{_EXAMPLES}
Built-in suites: {", ".join(SUITES)}.
benchdnn's own options and files work too, and so does a log of ONEDNN_VERBOSE=1. "-" is standard input.

The exit status is 1 if a result is wrong, and 2 if the command could not be carried out."""

# What --help says of gpudnn's own options for problems.
_SETTINGS = {
    "dtype": "f32 (default), bf16, u8, ...; or one for each input, then the result: u8:s8:f32",
    "layout": "nhwc, abx, axb, aBx16b, ...; or one for each input, then the result: abx:axb",
    "post": "post-ops, as in add:f32:per_oc+sum:0.5+clip:0:6+mul:2",
    "dir": "FWD_B (default; conv has a bias), FWD_I, FWD_D (pool has indices), BWD_D, BWD_W or BWD_WB",
    "alg": "for pool: max, avg_p, avg_np; binary: add, mul, ...; eltwise: a post-op; reduction: sum, max, ...",
    "axis": "of softmax, lnorm, concat and take",
    "flags": "of a norm: C a weight, H a bias, G given statistics, M for RMS; of resampling: A aligns, S smooths; "
    "of attention: C for causal, A for a mask to add",
    "value": "that pad fills with",
    "math": "fast allows TF32 and Winograd",
    "mb": "override the batch size",
}
_AS_POSITIONAL = "\0"  # hides a word's dashes from argparse


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message}; see {self.prog} --help")


def parse(words: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(prog="gpudnn", description="oneDNN's primitives for Python, on SYCL, CUDA and the CPU.")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str, epilog: str | None = None) -> argparse.ArgumentParser:
        style = argparse.RawDescriptionHelpFormatter
        return commands.add_parser(name, help=summary, description=summary, epilog=epilog, formatter_class=style)

    command("devices", "list each engine, or why it is missing")
    command("cache", "show the kernel cache").add_argument("--clear", action="store_true", help="empty it")
    compare = command("compare", "check each engine's results against a float64 reference", _PROBLEMS)
    bench = command("bench", "check problems, then time them beside other libraries", _PROBLEMS)
    _add_problem_options(compare)
    _add_problem_options(bench)
    _add_timing_options(bench)
    compare.set_defaults(call="primitive", peers=[], seconds=0, plot=None, survey=None, queued=False)

    # Problems may stand between options, which argparse allows only in a parser without subcommands.
    if words and words[0] in ("compare", "bench"):
        return _parse_problems(commands.choices[words[0]], words[0], words[1:])
    return parser.parse_args(words)


def _parse_problems(parser: argparse.ArgumentParser, command: str, words: Sequence[str]) -> argparse.Namespace:
    """benchdnn's options hold for the problems after them, so they keep their places among those."""
    drivers = {"--reset", *(f"--{name}" for name in KINDS)}
    theirs = {*OPTIONS, *IGNORED, "match", "bia_dt"} - {*_SETTINGS, "engine", "impl"}
    names = [name for name in map(_name, words) if name]
    is_set_twice = any(names.count(name) > 1 for name in OPTIONS)
    if drivers.intersection(words) or theirs.intersection(names) or is_set_twice:
        own = {name.replace("_", "-") for name in vars(parser.parse_args([]))} - {*theirs, *_SETTINGS, "impl"}
        own |= {"dtype", "layout", "post", "math"}
        in_place = [
            word in drivers or _name(word) not in ("", *own) or bool(VERBOSITY.fullmatch(word)) for word in words
        ]
    else:
        in_place = [word.startswith(BATCH) for word in words]
    hidden = [_AS_POSITIONAL * is_hidden + word for word, is_hidden in zip(words, in_place, strict=True)]
    options = parser.parse_intermixed_args(hidden, argparse.Namespace(command=command))
    options.problems = [word.removeprefix(_AS_POSITIONAL) for word in options.problems]

    given = {name: getattr(options, name) for name in OPTIONS}
    options.settings = {name: str(value) for name, value in given.items() if value is not None}
    while options.problems and _name(options.problems[-1]) in given:  # no problem follows, so it is meant for all
        name, _, value = options.problems.pop()[2:].partition("=")
        options.settings.setdefault(name, value)
    if options.seconds is None:
        options.seconds = 0.2 if options.survey is None else 0.05
    if options.queued is None:
        options.queued = options.survey is not None
    return options


def _name(word: str) -> str:
    """Of an option that is written as --NAME=VALUE."""
    return word[2:].partition("=")[0] if word.startswith("--") and "=" in word else ""


def _add_problem_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("problems", nargs="*", metavar="PROBLEM", help="a problem, a file of them or a suite; by default, a few")
    add("--engine", action="append", metavar="NAME", help="an engine, in place of all; may be repeated")
    add("--threads", type=_positive, metavar="N", help="for the host engine")
    checks: dict[str, Any] = {"mb": {"type": _positive}, "math": {"choices": ["strict", "fast"]}}
    for name in OPTIONS:
        add(f"--{name}", dest=name, help=_SETTINGS.get(name, argparse.SUPPRESS), **checks.get(name, {}))
    add("--impl", metavar="NAME", help="force one implementation, and skip the problems that it declines")
    add("--max-size", type=_positive, metavar="N", help="shrink each spatial axis to about this size, if it is larger")
    add("--sample", type=_positive, metavar="N", help="take this many of the problems, drawn at random")
    add("--list", action="store_true", help="print the words of each problem, and run none")
    add("--json", action="store_true", help="print JSON in place of tables")


def _add_timing_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    calls = "functions that allocate (default), functions given out=, or primitives with packed weights"
    add("--call", choices=["function", "out", "primitive"], default="function", help=f"how both sides run: {calls}")
    add("--peers", type=_peers, default=list(PEERS), metavar="LIST", help=f"some of {','.join(PEERS)}, or none")
    add("--seconds", type=_duration, help="spent timing each contender by the wall clock (0.2; 0.05 in a survey)")
    queued = "time small calls in a row with one wait, and use no CUDA graphs; the default of a survey"
    add("--queued", action=argparse.BooleanOptionalAction, help=queued)
    add("--survey", type=int, metavar="SEED", help="draw problems of the kinds named, or of all; list the worst first")
    add("--count", type=_positive, default=100, metavar="N", help="of the problems in a survey (default 100)")
    add("--min-elements", type=_positive, default=256, metavar="N", help="of the sources in a survey, roughly")
    add("--plot", metavar="FILE", help="save a chart; needs matplotlib")


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, got {text!r}")
    return int(text)


def _duration(text: str) -> float:
    if not text.replace(".", "", 1).isdecimal():
        raise argparse.ArgumentTypeError(f"expected a number of seconds such as 0.5, got {text!r}")
    return float(text)


def _peers(text: str) -> list[str]:
    names = [] if text == "none" else text.split(",")
    if not set(names) <= set(PEERS):
        raise argparse.ArgumentTypeError(f"expected some of {','.join(PEERS)}, or none; got {text!r}")
    return names
