"""The kernel language.

A kernel is a Python function of one record. Numba compiles its loops and branches. The functions and methods that it
calls are inlined: they run while it compiles, on `Value`s that stand for registers. So within them a Python loop
unrolls, an `if` on a constant costs nothing, and a literal takes the type of the value that it meets.
Inlined code branches with `when` and `either`, and loops with `loop`.
"""

from gpudnn.kernels.language.divisor import divisor
from gpudnn.kernels.language.flow import barrier, either, exchange, group_id, settled, when, work_item_id
from gpudnn.kernels.language.loops import Grid, Once, Span, each, loop
from gpudnn.kernels.language.memory import Lanes, Pointer, prefetch, private_memory, shared_memory
from gpudnn.kernels.language.records import Kernel, Launch, argument, buffer
from gpudnn.kernels.language.target import Target, current_target, shortcut
from gpudnn.kernels.language.value import (
    Index,
    Truth,
    Value,
    alike,
    all_of,
    constant,
    fma,
    index,
    iota,
    maximum,
    minimum,
    permute_lanes,
    rint,
    select,
    shuffle,
    sqrt,
    vector,
    within,
)

__all__ = [
    "Grid",
    "Index",
    "Kernel",
    "Lanes",
    "Launch",
    "Once",
    "Pointer",
    "Span",
    "Target",
    "Truth",
    "Value",
    "alike",
    "all_of",
    "argument",
    "barrier",
    "buffer",
    "constant",
    "current_target",
    "divisor",
    "each",
    "either",
    "exchange",
    "fma",
    "group_id",
    "index",
    "iota",
    "loop",
    "maximum",
    "minimum",
    "permute_lanes",
    "prefetch",
    "private_memory",
    "rint",
    "select",
    "settled",
    "shared_memory",
    "shortcut",
    "shuffle",
    "sqrt",
    "vector",
    "when",
    "within",
    "work_item_id",
]
