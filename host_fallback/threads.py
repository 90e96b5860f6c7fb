"""Runs a kernel's groups on several threads.

Handing work to a sleeping thread takes about 50 µs, which is longer than many kernels. So helpers spin in native code
for a short while after each kernel, and claim groups from a shared counter. The caller takes groups too, and never
waits for a helper that has not started. Each thread begins with its own share of the groups, so that in a chain of
kernels it mostly reads what it wrote itself: that made models at batch 1 a tenth faster on two Zen 5 cores.

Numba's own thread pools would abort under two Python threads, or after a fork.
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
# The words of a team's board. Counters have cache lines of their own. The last has one for each share: its next group.
_LINE = 16
_JOB, _HELPERS, _SHARES, _UNCLAIMED, _FINISHED, _NEXT = 0, 1, 2, _LINE, 2 * _LINE, 3 * _LINE
# The words of a job: a kernel's address, its groups, the bytes of its arguments, and those.
_FUNCTION, _GROUPS, _SIZE, _ARGUMENTS = range(4)
_BoardOfOne = ctypes.c_int64 * (_NEXT + _LINE)
_WORD = ir.IntType(64)
_KERNEL = ir.FunctionType(ir.VoidType(), [_WORD, _WORD])


def _word(emit: ir.IRBuilder, position: int) -> ir.Value:
    return emit.gep(emit.function.args[0], [_WORD(position)])


def _next_of(emit: ir.IRBuilder, share: ir.Value) -> ir.Value:
    return emit.gep(_word(emit, _NEXT), [emit.mul(share, _WORD(_LINE))])


def _pause(emit: ir.IRBuilder) -> None:
    hint = "pause" if platform.machine().lower() in ("x86_64", "amd64") else None
    if hint:
        name, kind = "llvm.x86.sse2.pause", ir.FunctionType(ir.VoidType(), [])
        emit.call(emit.module.globals.get(name) or ir.Function(emit.module, kind, name), [])


def _define_serve(module: ir.Module) -> ir.Function:
    """`serve(board, patience, seat)` runs groups until it has found none `patience` times in a row."""
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [_WORD.as_pointer(), _WORD, _WORD]), "serve")
    entry, look, claim, claimed, pick, work, idle, leave = (function.append_basic_block() for _ in range(8))
    emit, (_, patience, seat) = ir.IRBuilder(entry), function.args
    emit.branch(look)

    emit.position_at_end(look)
    spins = emit.phi(_WORD)
    unclaimed = emit.load_atomic(_word(emit, _UNCLAIMED), "monotonic", 8)
    emit.cbranch(emit.icmp_signed(">", unclaimed, _WORD(0)), claim, idle)

    emit.position_at_end(claim)
    swap = emit.cmpxchg(_word(emit, _UNCLAIMED), unclaimed, emit.sub(unclaimed, _WORD(1)), "acquire", "monotonic")
    emit.cbranch(emit.extract_value(swap, 1), claimed, look)

    emit.position_at_end(claimed)  # the job cannot end before this group does, so the board holds still
    job = emit.inttoptr(emit.load(_word(emit, _JOB)), _WORD.as_pointer())
    kernel, groups = (emit.load(emit.gep(job, [_WORD(field)])) for field in (_FUNCTION, _GROUPS))
    arguments = emit.ptrtoint(emit.gep(job, [_WORD(_ARGUMENTS)]), _WORD)
    shares = emit.load(_word(emit, _SHARES))
    emit.branch(pick)

    emit.position_at_end(pick)  # there are as many claims as groups, so some share has one left
    turn = emit.phi(_WORD)
    share = emit.urem(turn, shares)
    group = emit.atomic_rmw("add", _next_of(emit, share), _WORD(1), "monotonic")
    end = emit.udiv(emit.mul(emit.add(share, _WORD(1)), groups), shares)
    turn.add_incoming(seat, claimed)
    turn.add_incoming(emit.add(turn, _WORD(1)), pick)
    emit.cbranch(emit.icmp_signed("<", group, end), work, pick)

    emit.position_at_end(work)
    emit.call(emit.inttoptr(kernel, _KERNEL.as_pointer()), [arguments, group])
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
    entry, read, post, deal, start, check, leave = (function.append_basic_block() for _ in range(7))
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
    threads = emit.add(emit.load(_word(emit, _HELPERS)), _WORD(1))
    shares = emit.select(emit.icmp_unsigned("<", emit.sub(groups, _WORD(1)), threads), groups, threads)  # never 0
    emit.store(shares, _word(emit, _SHARES))
    emit.branch(deal)

    emit.position_at_end(deal)
    share = emit.phi(_WORD)
    emit.store(emit.udiv(emit.mul(share, groups), shares), _next_of(emit, share))
    share.add_incoming(_WORD(0), post)
    share.add_incoming(following := emit.add(share, _WORD(1)), deal)
    emit.cbranch(emit.icmp_unsigned("<", following, shares), deal, start)

    emit.position_at_end(start)
    emit.store_atomic(groups, _word(emit, _UNCLAIMED), "release", 8)
    job.add_incoming(jobs, entry)
    job.add_incoming(emit.inttoptr(emit.add(arguments, size), jobs.type), check)
    emit.branch(check)

    emit.position_at_end(check)
    emit.call(serve, [board, _WORD(0), _WORD(0)])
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
    serve = ctypes.CFUNCTYPE(None, pointer, word, word)(code.address("serve"))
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
        self._board, self._busy = (ctypes.c_int64 * (_NEXT + self._threads * _LINE))(), threading.Lock()
        self._board[_HELPERS] = self._unstarted = self._threads - 1
        self._asleep: list[threading.Lock] = []

    def _help(self, board: Any, seat: int) -> None:
        alarm = threading.Lock()
        alarm.acquire()
        while True:
            self._serve(board, _SPINS, seat)
            if not self._busy.locked():  # a call that began while this thread waited for the GIL did not wake it
                self._asleep.append(alarm)
                alarm.acquire()

    def run(self, jobs: bytes | ctypes.Array[ctypes.c_char], most_groups: int) -> None:
        """The GIL is released meanwhile. A caller that finds the helpers busy works alone."""
        if most_groups == 1 or not self._busy.acquire(blocking=False):
            self._run(_BoardOfOne(), jobs)
            return
        try:
            while self._unstarted:
                place, self._unstarted = (self._board, self._unstarted), self._unstarted - 1
                with suppress(RuntimeError):  # Python is exiting, or the system allows no more threads
                    threading.Thread(target=self._help, args=place, name="gpudnn", daemon=True).start()
            for _ in range(min(len(self._asleep), most_groups - 1)):
                self._asleep.pop().release()
            self._run(self._board, jobs)
        finally:
            self._busy.release()
