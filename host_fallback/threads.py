"""Runs a kernel's groups on several threads.

Handing work to a sleeping thread takes about 50 µs, which is longer than many kernels. So helpers spin in native code
for a short while after each kernel, and take groups from a shared counter. The caller takes groups too, and never waits
for a helper that has not started. Numba's own thread pools would abort under two Python threads, or after a fork.
"""

from __future__ import annotations

import ctypes
import os
import platform
import threading
from contextlib import suppress
from functools import cache
from typing import Any

from gpudnn.host_fallback.native import NativeCode
from llvmlite import ir

_SPINS = 25_000  # of about 20 ns each
# The words of a team's board. The two counters have cache lines of their own.
_JOB, _UNCLAIMED, _FINISHED, _BOARD_WORDS = 0, 16, 32, 48
# The words of a job: a kernel's address, its groups, the bytes of its arguments, and those.
_FUNCTION, _GROUPS, _SIZE, _ARGUMENTS = range(4)
_Board = ctypes.c_int64 * _BOARD_WORDS
_WORD = ir.IntType(64)
_KERNEL = ir.FunctionType(ir.VoidType(), [_WORD, _WORD])


def _word(emit: ir.IRBuilder, position: int) -> ir.Value:
    return emit.gep(emit.function.args[0], [_WORD(position)])


def _pause(emit: ir.IRBuilder) -> None:
    hint = "pause" if platform.machine().lower() in ("x86_64", "amd64") else None
    if hint:
        name, kind = "llvm.x86.sse2.pause", ir.FunctionType(ir.VoidType(), [])
        emit.call(emit.module.globals.get(name) or ir.Function(emit.module, kind, name), [])


def _define_serve(module: ir.Module) -> ir.Function:
    """`serve(board, patience)` runs groups until it has found none `patience` times in a row."""
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [_WORD.as_pointer(), _WORD]), "serve")
    entry, look, claim, work, idle, leave = (function.append_basic_block() for _ in range(6))
    emit, patience = ir.IRBuilder(entry), function.args[1]
    emit.branch(look)

    emit.position_at_end(look)
    spins = emit.phi(_WORD)
    unclaimed = emit.load_atomic(_word(emit, _UNCLAIMED), "monotonic", 8)
    emit.cbranch(emit.icmp_signed(">", unclaimed, _WORD(0)), claim, idle)

    emit.position_at_end(claim)
    swap = emit.cmpxchg(_word(emit, _UNCLAIMED), unclaimed, emit.sub(unclaimed, _WORD(1)), "acquire", "monotonic")
    emit.cbranch(emit.extract_value(swap, 1), work, look)

    emit.position_at_end(work)  # the job cannot end before this group does, so the board holds still
    job = emit.inttoptr(emit.load(_word(emit, _JOB)), _WORD.as_pointer())
    kernel, groups = (emit.load(emit.gep(job, [_WORD(field)])) for field in (_FUNCTION, _GROUPS))
    arguments = emit.ptrtoint(emit.gep(job, [_WORD(_ARGUMENTS)]), _WORD)
    emit.call(emit.inttoptr(kernel, _KERNEL.as_pointer()), [arguments, emit.sub(groups, unclaimed)])
    emit.atomic_rmw("add", _word(emit, _FINISHED), _WORD(1), "release")
    emit.branch(look)

    emit.position_at_end(idle)
    _pause(emit)
    more = emit.add(spins, _WORD(1))
    emit.cbranch(emit.icmp_signed("<", more, patience), look, leave)
    for value, block in ((_WORD(0), entry), (_WORD(0), claim), (_WORD(0), work), (more, idle)):
        spins.add_incoming(value, block)

    emit.position_at_end(leave)
    emit.ret_void()
    return function


def _define_run(module: ir.Module, serve: ir.Function) -> None:
    """`run(board, jobs)` posts each job in turn, joins in, and waits until it is done. A zero ends the list."""
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [_WORD.as_pointer()] * 2), "run")
    entry, read, post, check, leave = (function.append_basic_block() for _ in range(5))
    emit, (board, jobs) = ir.IRBuilder(entry), function.args
    emit.branch(read)

    emit.position_at_end(read)
    job = emit.phi(jobs.type)
    kernel = emit.load(job)
    emit.cbranch(emit.icmp_unsigned("!=", kernel, _WORD(0)), post, leave)

    emit.position_at_end(post)
    groups, size = (emit.load(emit.gep(job, [_WORD(field)])) for field in (_GROUPS, _SIZE))
    arguments = emit.ptrtoint(emit.gep(job, [_WORD(_ARGUMENTS)]), _WORD)
    emit.store(emit.ptrtoint(job, _WORD), _word(emit, _JOB))
    emit.store(_WORD(0), _word(emit, _FINISHED))
    emit.store_atomic(groups, _word(emit, _UNCLAIMED), "release", 8)
    job.add_incoming(jobs, entry)
    job.add_incoming(emit.inttoptr(emit.add(arguments, size), jobs.type), check)
    emit.branch(check)

    emit.position_at_end(check)
    emit.call(serve, [board, _WORD(0)])
    finished = emit.load_atomic(_word(emit, _FINISHED), "acquire", 8)
    emit.cbranch(emit.icmp_signed("<", finished, groups), check, read)

    emit.position_at_end(leave)
    emit.ret_void()


@cache
def _runtime() -> tuple[Any, Any, NativeCode]:
    module = ir.Module()
    _define_run(module, _define_serve(module))
    ir.IRBuilder(ir.Function(module, _KERNEL, "skip").append_basic_block()).ret_void()
    code, word, pointer = NativeCode(str(module), ("serve", "run", "skip")), ctypes.c_int64, ctypes.c_void_p
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(code))  # helpers may still be spinning in it when Python exits
    serve = ctypes.CFUNCTYPE(None, pointer, word)(code.address("serve"))
    return ctypes.CFUNCTYPE(None)(code.address("run")), serve, code  # declaring its arguments would slow each call


def cancel(jobs: ctypes.Array[ctypes.c_char]) -> None:
    """Makes a team that is running this list skip every group that has not started."""
    words, job = memoryview(jobs).cast("B").cast("q"), 0
    while words[job + _FUNCTION]:
        words[job + _FUNCTION] = _runtime()[2].address("skip")
        job += _ARGUMENTS + words[job + _SIZE] // 8


class Team:
    def __init__(self, threads: int) -> None:
        self._threads, (self._run, self._serve, _) = threads, _runtime()
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._board, self._busy = _Board(), threading.Lock()
        self._unstarted = self._threads - 1
        self._asleep: list[threading.Lock] = []

    def _help(self, board: Any) -> None:
        alarm = threading.Lock()
        alarm.acquire()
        while True:
            self._serve(board, _SPINS)
            if not self._busy.locked():  # a call that began while this thread waited for the GIL did not wake it
                self._asleep.append(alarm)
                alarm.acquire()

    def run(self, jobs: bytes | ctypes.Array[ctypes.c_char], most_groups: int) -> None:
        """The GIL is released meanwhile. A caller that finds the helpers busy works alone."""
        if most_groups == 1 or not self._busy.acquire(blocking=False):
            self._run(_Board(), jobs)
            return
        try:
            while self._unstarted:
                self._unstarted -= 1
                with suppress(RuntimeError):  # Python is exiting, or the system allows no more threads
                    threading.Thread(target=self._help, args=(self._board,), name="gpudnn", daemon=True).start()
            for _ in range(min(len(self._asleep), most_groups - 1)):
                self._asleep.pop().release()
            self._run(self._board, jobs)
        finally:
            self._busy.release()
