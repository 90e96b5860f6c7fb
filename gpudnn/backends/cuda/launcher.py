"""Launches a list of kernels in one native call, from one block of bytes.

The driver's Python bindings take longer to convert a launch's arguments than the driver takes to launch it.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir

from gpudnn.host_fallback.native import NativeCode
from gpudnn.kernels.language import Launch
from gpudnn.kernels.language.records import Buffer
from gpudnn.runtime.arguments import Word, words_of

OTHER_CONTEXT = -1  # in place of a `CUresult`: nothing was launched, since another context is the current one
STREAM = Buffer("<stream>", 0, 1, False)  # each call supplies its handle as it does an address
# The words of a job: a kernel's handle, the sizes of its launch, the number of its arguments, room for a
# table of their addresses, and the arguments.
_FUNCTION, _GROUPS, _LANES, _SHARED_BYTES, _COUNT, _TABLE = range(6)
_WORD, _INT = ir.IntType(64), ir.IntType(32)
_WORDS = _WORD.as_pointer()
_GET_CONTEXT = ir.FunctionType(_INT, [_WORDS])
_LAUNCH_KERNEL = ir.FunctionType(_INT, [_WORD, *[_INT] * 7, _WORD, _WORDS, _WORD])


def jobs_of(launches: Iterable[tuple[int, Launch]]) -> list[Word]:
    """The stream, a job for each kernel's handle and launch, and a zero."""
    words: list[Word] = [("Q", STREAM)]
    for function, launch in launches:
        header = function, launch.groups, launch.kernel.lanes, launch.shared_bytes, len(launch.arguments)
        words += [("Q", field) for field in (*header, *[0] * len(launch.arguments))] + words_of(launch)
    return [*words, ("Q", 0)]


def launcher(get_context: int, launch_kernel: int, context: int) -> Callable[[bytes], int]:
    """`launch(jobs)`, which returns the first error. It writes to `jobs`, so each call must pack its own.

    `get_context` and `launch_kernel` are the addresses of the driver's `cuCtxGetCurrent` and `cuLaunchKernel`.
    """
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(_INT, [_WORDS]), "launch")
    entry, read, point, start, leave = (function.append_basic_block() for _ in range(5))
    emit, (block,) = ir.IRBuilder(entry), function.args

    def call(address: int, kind: ir.FunctionType, *arguments: ir.Value) -> ir.Value:
        return emit.call(emit.inttoptr(_WORD(address), kind.as_pointer()), arguments)

    def word(words: ir.Value, position: Any) -> ir.Value:
        return emit.gep(words, [_WORD(position) if isinstance(position, int) else position])

    current, stream, jobs = emit.alloca(_WORD), emit.load(block), word(block, 1)
    emit.store(_WORD(0), current)
    call(get_context, _GET_CONTEXT, current)
    emit.cbranch(emit.icmp_unsigned("==", emit.load(current), _WORD(context)), read, leave)

    emit.position_at_end(read)
    job = emit.phi(_WORDS)
    kernel = emit.load(job)
    emit.cbranch(emit.icmp_unsigned("!=", kernel, _WORD(0)), point, leave)

    emit.position_at_end(point)
    position, count, table = emit.phi(_WORD), emit.load(word(job, _COUNT)), word(job, _TABLE)
    argument = word(table, emit.add(count, position))
    emit.store(emit.ptrtoint(argument, _WORD), word(table, position))
    following = emit.add(position, _WORD(1))
    emit.cbranch(emit.icmp_unsigned("<", following, count), point, start)

    emit.position_at_end(start)
    groups, lanes, shared = (emit.trunc(emit.load(word(job, at)), _INT) for at in (_GROUPS, _LANES, _SHARED_BYTES))
    shape = groups, _INT(1), _INT(1), lanes, _INT(1), _INT(1), shared
    error = call(launch_kernel, _LAUNCH_KERNEL, kernel, *shape, stream, table, _WORD(0))
    next_job = word(argument, 1)
    emit.cbranch(emit.icmp_unsigned("==", error, _INT(0)), read, leave)

    emit.position_at_end(leave)
    result = emit.phi(_INT)
    emit.ret(result)
    for phi, incoming in (
        (job, [(jobs, entry), (next_job, start)]),
        (position, [(_WORD(0), read), (following, point)]),
        (result, [(_INT(OTHER_CONTEXT), entry), (_INT(0), read), (error, start)]),
    ):
        for value, block in incoming:
            phi.add_incoming(value, block)

    code = NativeCode(str(module), ["launch"])
    launch: Any = ctypes.CFUNCTYPE(ctypes.c_int)(code.address("launch"))  # declaring the argument would slow each call
    launch.code = code
    return launch  # type: ignore[no-any-return]
