"""The log that `GPUDNN_VERBOSE=1` turns on: a line for each call, to the logger "gpudnn".

    host register_tile, compile 412.0 ms, run 1.873 ms: gpudnn compare conv mb8ic64oc64_ih56oh56kh3ph1 --dir FWD_B ...

To time a call, the log waits for it.
"""

from __future__ import annotations

import logging
from time import perf_counter
from weakref import WeakSet

from gpudnn.runtime.engine import Event
from gpudnn.runtime.observers import IN_EVERY_THREAD, RECORDER, Call
from gpudnn.runtime.runner import Runner
from gpudnn.tools.kinds import spell

LOGGER = logging.getLogger("gpudnn")
_seen: WeakSet[Runner] = WeakSet()


def enable() -> None:
    """Log every call from now on. The lines go to stderr, unless the program has a handler for them."""
    if log not in IN_EVERY_THREAD:
        IN_EVERY_THREAD.append(log)
        stderr = logging.StreamHandler()
        stderr.addFilter(lambda record: not logging.getLogger().handlers and LOGGER.handlers == [stderr])
        LOGGER.addHandler(stderr)
        LOGGER.setLevel(logging.INFO)


def log(call: Call) -> Event:
    primitive = call.primitive
    if RECORDER.get() is not None:
        event, times = call.run(), "captured"
    else:
        call.wait_for_inputs()
        start = perf_counter()
        event = call.run()
        event.wait()
        running, compiling = perf_counter() - start, 0 if primitive.run in _seen else primitive.compile_seconds
        times = f"compile {1e3 * compiling:.1f} ms, run {1e3 * running:.3f} ms"
        _seen.add(primitive.run)
    LOGGER.info("%s %s, %s: %s", primitive.engine.name, primitive.impl, times, spell(primitive))
    return event
