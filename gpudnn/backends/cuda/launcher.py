"""Launches a list of kernels in one native call, from one block of bytes.

The driver's Python bindings take longer to convert a launch's arguments than the driver takes to launch it.
"""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir

from gpudnn.host_fallback.native import NativeCode
from gpudnn.kernels.language import Launch
from gpudnn.kernels.language.records import Buffer, TensorMap
from gpudnn.runtime.arguments import Word, words_of

# Only a launch of fewer, which leaves multiprocessors idle, admits the next kernel at once. That gains 10% on ResNet-50
# at batch 1 on an H200. After a full wave it costs up to 4%.
FEW_GROUPS = 120
OTHER_CONTEXT = -1  # in place of a `CUresult`: nothing was launched, since another context is the current one
STREAM = Buffer("<stream>", 0, 1, False)  # each call supplies its handle as it does an address
# The words of a job: a kernel's handle, the number of its arguments, a `CUlaunchConfig`, a table of the arguments'
# addresses, and the arguments. The table starts with zeros, but for the address of each tensor map's template.
_COUNT, _CONFIG, _TABLE = 1, 2, 9
# Two `CUlaunchAttribute`s. The first allows programmatic stream serialization, and the second, which only small
# launches get, asks for all the shared memory that a multiprocessor can have. One that is busy cannot change its share,
# so the next kernel's early work-groups would crowd onto the others, and take up to 1.7 times as long.
_ATTRIBUTES = (ctypes.c_uint64 * 18)(6, 1, *[0] * 7, 14, 100)
_WORD, _INT = ir.IntType(64), ir.IntType(32)
_WORDS, _MAP = _WORD.as_pointer(), ir.ArrayType(_WORD, 16)
_MOST_MAPS = 16  # of one kernel
_GET_CONTEXT = ir.FunctionType(_INT, [_WORDS])
_REPLACE_ADDRESS = ir.FunctionType(_INT, [_MAP.as_pointer(), _WORD])
_LAUNCH_KERNEL = ir.FunctionType(_INT, [_WORDS, _WORD, _WORDS, _WORD])


def jobs_of(launches: Iterable[tuple[int, Launch]], template: Callable[[TensorMap], int], early: bool) -> list[Word]:
    """A job for each kernel's handle and launch, and a zero. `template` gives the address of an encoded map.

    If `early`, a kernel may start before the one ahead of it has ended, and must itself wait for that.
    """
    words: list[Word] = []
    for function, launch in launches:
        sizes = struct.unpack(
            "4Q", struct.pack("8I", launch.groups, 1, 1, launch.kernel.group_size, 1, 1, launch.shared_bytes, 0)
        )
        config = *sizes, STREAM, ctypes.addressof(_ATTRIBUTES), early * (1 + (launch.groups < FEW_GROUPS))
        maps = [x.tensor_map if isinstance(x, Buffer) else None for x in launch.arguments]
        assert len(maps) - maps.count(None) <= _MOST_MAPS
        header = function, len(launch.arguments), *config, *(template(x) if x else 0 for x in maps)
        words += [("Q", field) for field in header] + words_of(launch)
    return [*words, ("Q", 0)]


def launcher(get_context: int, replace_address: int, launch_kernel: int, context: int) -> Callable[[bytes], int]:
    """`launch(jobs)`, which returns the first error. It writes to `jobs`, so each call must pack its own.

    It takes the addresses of the driver's `cuCtxGetCurrent`, `cuTensorMapReplaceAddress` and `cuLaunchKernelEx`.
    """
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(_INT, [_WORDS]), "launch")
    entry, read, point, patch, pointed, start, leave = (function.append_basic_block() for _ in range(7))
    emit, (jobs,) = ir.IRBuilder(entry), function.args

    def call(address: int, kind: ir.FunctionType, *arguments: ir.Value) -> ir.Value:
        return emit.call(emit.inttoptr(_WORD(address), kind.as_pointer()), arguments)

    def word(words: ir.Value, position: Any) -> ir.Value:
        return emit.gep(words, [_WORD(position) if isinstance(position, int) else position])

    current, maps = emit.alloca(_WORD), emit.alloca(_MAP, _MOST_MAPS)
    maps.align = 64
    emit.store(_WORD(0), current)
    call(get_context, _GET_CONTEXT, current)
    emit.cbranch(emit.icmp_unsigned("==", emit.load(current), _WORD(context)), read, leave)

    emit.position_at_end(read)
    job = emit.phi(_WORDS)
    kernel = emit.load(job)
    emit.cbranch(emit.icmp_unsigned("!=", kernel, _WORD(0)), point, leave)

    emit.position_at_end(point)
    position, free_map = emit.phi(_WORD), emit.phi(maps.type)
    count, table = emit.load(word(job, _COUNT)), word(job, _TABLE)
    argument, template = word(table, emit.add(count, position)), emit.load(word(table, position))
    emit.store(emit.ptrtoint(argument, _WORD), word(table, position))
    emit.cbranch(emit.icmp_unsigned("!=", template, _WORD(0)), patch, pointed)

    emit.position_at_end(patch)
    emit.store(emit.load(emit.inttoptr(template, maps.type)), free_map)
    emit.store(emit.ptrtoint(free_map, _WORD), word(table, position))
    refusal, next_map = call(replace_address, _REPLACE_ADDRESS, free_map, emit.load(argument)), word(free_map, 1)
    emit.cbranch(emit.icmp_unsigned("==", refusal, _INT(0)), pointed, leave)

    emit.position_at_end(pointed)
    still_free = emit.phi(maps.type)
    following = emit.add(position, _WORD(1))
    emit.cbranch(emit.icmp_unsigned("<", following, count), point, start)

    emit.position_at_end(start)
    error = call(launch_kernel, _LAUNCH_KERNEL, word(job, _CONFIG), kernel, table, _WORD(0))
    next_job = word(argument, 1)
    emit.cbranch(emit.icmp_unsigned("==", error, _INT(0)), read, leave)

    emit.position_at_end(leave)
    result = emit.phi(_INT)
    emit.ret(result)
    for phi, incoming in (
        (job, [(jobs, entry), (next_job, start)]),
        (position, [(_WORD(0), read), (following, pointed)]),
        (free_map, [(maps, read), (still_free, pointed)]),
        (still_free, [(free_map, point), (next_map, patch)]),
        (result, [(_INT(OTHER_CONTEXT), entry), (_INT(0), read), (refusal, patch), (error, start)]),
    ):
        for value, block in incoming:
            phi.add_incoming(value, block)

    code = NativeCode(str(module), ["launch"])
    launch: Any = ctypes.CFUNCTYPE(ctypes.c_int)(code.address("launch"))  # declaring the argument would slow each call
    launch.code = code
    return launch  # type: ignore[no-any-return]
