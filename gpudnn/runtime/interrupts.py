"""Ctrl-C. It must not land inside an import or a compiler, and it must get through while a kernel runs."""

from __future__ import annotations

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

QUICK = 0.1  # seconds for which a call may leave Ctrl-C unanswered


def _hears_signals() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Puts Ctrl-C off until the end. A package that is half imported, or half set up, fails for good."""
    handler = signal.getsignal(signal.SIGINT)
    if not (callable(handler) and _hears_signals()):
        yield
        return
    frames = []
    signal.signal(signal.SIGINT, lambda number, frame: frames.append(frame))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if frames:
            handler(signal.SIGINT, frames[0])


class Duration:
    """How long a program's kernels were last seen to take. Until they are timed, they count as long."""

    __slots__ = ("seconds",)

    def __init__(self) -> None:
        self.seconds = math.inf


class Blocking:
    """A native call that Ctrl-C cannot interrupt. Another thread makes it, and the caller waits for that thread.

    That costs about 0.1 ms, so it is for calls that may be long. An interrupted one goes on, and holds its closure.
    """

    def __init__(self, call: Callable[[], object]) -> None:
        self._call, self._done = call, threading.Event()
        self._thread = threading.Thread(target=self._make_call, name="gpudnn-wait", daemon=True)
        self._seconds = math.inf
        self._error: BaseException | None = None

    def _make_call(self) -> None:
        start = time.perf_counter()
        try:
            self._call()
        except BaseException as error:
            self._error = error
        finally:
            del self._call
            self._seconds = time.perf_counter() - start
            self._done.set()

    def run(self) -> float:
        """Returns the seconds that the call took."""
        if _hears_signals():
            with uninterrupted(), suppress(RuntimeError):  # Python is exiting, or the system allows no more threads
                self._thread.start()
        self.wait() if self._thread.ident else self._make_call()
        if self._error:
            raise self._error
        return self._seconds

    def wait(self) -> None:
        while self._thread.is_alive():  # Windows interrupts no wait that has no timeout
            if self._done.wait(QUICK):
                self._thread.join()


def block(call: Callable[[], object], pending: Sequence[Duration]) -> None:
    """Make a call that waits for these programs' kernels, and learn from it how long they take."""
    if sum([duration.seconds for duration in pending]) < QUICK:
        call()
        return
    seconds = Blocking(call).run()
    for duration in pending:  # any one of them may have taken nearly all of a long wait
        duration.seconds = seconds / len(pending) if seconds < QUICK else min(duration.seconds, seconds)


def poll(is_done: Callable[[], bool]) -> None:
    """For a driver that would spin anyway. Past the first moments it sleeps, and so ends up to 1% late."""
    start = time.perf_counter()
    while not is_done():
        if (waited := time.perf_counter() - start) > QUICK:
            time.sleep(min(waited / 100, QUICK))
