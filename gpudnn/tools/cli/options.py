"""The command line's grammar."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from typing import NoReturn

from gpudnn.tools.cli.cases import DIRECTIONS
from gpudnn.tools.cli.peers import PEERS
from gpudnn.tools.cli.suites import SUITES

_PROBLEMS = f"""\
Problems are in benchdnn's notation. A first word may name their kind; eltwise and reorder need it.
  conv               mb8ic64oc64_ih56kh3ph1     g32mb8ic32oc32_ih112kh3sh2ph1
  pool               mb8ic64_ih112kh3sh2ph1
  binary             8x64x56x56:1x64
  eltwise, reorder   8x64x56x56
Built-in suites: {", ".join(SUITES)}.

The exit status is 1 if a result is wrong, and 2 if the command could not be carried out."""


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
    compare.set_defaults(call="primitive", peers=[], seconds=0, plot=None)

    # Problems may stand between options, which argparse allows only in a parser without subcommands.
    if words and words[0] in ("compare", "bench"):
        return commands.choices[words[0]].parse_intermixed_args(words[1:], argparse.Namespace(command=words[0]))
    return parser.parse_args(words)


def _add_problem_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("problems", nargs="*", metavar="PROBLEM", help="a problem, a file of them or a suite; by default, a few")
    add("--engine", action="append", metavar="NAME", help="an engine, in place of all; may be repeated")
    add("--threads", type=_positive, metavar="N", help="for the host engine")
    add(
        "--dtype",
        metavar="TYPE",
        help="f32 (default), bf16, u8, ...; or one for each input, then the result: u8:s8:f32",
    )
    add("--layout", metavar="TAG", help="nhwc, abx, axb, aBx16b, ...; or one for each input, then the result: abx:axb")
    add("--post", default="", metavar="CHAIN", help="post-ops, as in add:f32:per_oc+sum:0.5+clip:0:6+mul:2")
    add("--dir", choices=DIRECTIONS["conv"], default="FWD_B", help="FWD_B (default) has a bias, and FWD_D indices")
    add("--alg", help="for pool: max (default), avg_p, avg_np; binary: add (default), mul, ...; eltwise: a post-op")
    add("--math", choices=["strict", "fast"], default="strict", help="fast allows TF32 and Winograd")
    add("--impl", metavar="NAME", help="force one implementation, and skip the problems that it declines")
    add("--mb", type=_positive, metavar="N", help="override the batch size")
    add("--max-size", type=_positive, metavar="N", help="shrink each spatial axis to about this size, if it is larger")
    add("--json", action="store_true", help="print JSON in place of tables")


def _add_timing_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    calls = "functions that allocate (default), functions given out=, or primitives with packed weights"
    add("--call", choices=["function", "out", "primitive"], default="function", help=f"how both sides run: {calls}")
    add("--peers", type=_peers, default=list(PEERS), metavar="LIST", help=f"some of {','.join(PEERS)}, or none")
    add("--seconds", type=_duration, default=0.2, help="spent timing each contender on a CPU (default 0.2)")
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
