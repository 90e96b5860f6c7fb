"""Ctrl-C ends the wait for a kernel, and leaves gpudnn working."""

import os
import signal
import threading

import numpy as np
import pytest
from surroundings import python

import gpudnn as dnn
from gpudnn.runtime import interrupts

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")


def test_the_call_after_one_that_was_interrupted_in_an_import_works(engine, tmp_path):
    script = """
        import signal

        class Interrupter:
            def find_spec(self, name, *_):
                if name == "numba.core.types":
                    sys.meta_path.remove(self)
                    signal.raise_signal(signal.SIGINT)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.meta_path.insert(0, Interrupter())
        for attempt in range(2):
            try:
                print(dnn.to_numpy(dnn.binary("add", dnn.Engine(sys.argv[1]).array(np.ones(4, "f4")), 1)).sum())
            except KeyboardInterrupt:
                print("interrupted")
    """
    assert python(script, engine.name, GPUDNN_CACHE_DIR=tmp_path).split() == ["interrupted", "8.0"]


@pytest.mark.parametrize("wait", ["engine.wait()", "dnn.to_numpy(y)"])
def test_a_kernel_that_would_run_for_hours_is_interrupted_and_keeps_its_memory(engine, wait):
    """Its operands are broadcast, and so take no memory. The script exits without waiting for it."""
    script = f"""
        import gc, os, signal, threading, time, weakref
        from gpudnn.runtime import interrupts

        engine, size = dnn.Engine(sys.argv[1]), 1 << 21
        memory = engine.array(np.ones(2 * size, "f4"))
        src, weights = (dnn.Tensor(dnn.Desc((1, 1024, n), strides=(0, 0, 1)), memory) for n in (2 * size, size))
        conv = dnn.Convolution(engine, src.desc, weights.desc, impl="general")
        y = engine.empty(conv.dst)
        held = weakref.ref(y) if engine.name == "host" else lambda: "its pages would fault"
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
        try:
            conv(src=src, weights=weights, dst=y)
            {wait}
        except KeyboardInterrupt:
            print("interrupted")
        del conv, src, weights, memory, y
        gc.collect()
        time.sleep(0.1)
        print(held() is not None, flush=True)
        os._exit(0)
    """
    assert python(script, engine.name).split() == ["interrupted", "True"]


def test_the_host_s_next_call_follows_what_was_interrupted_and_skips_the_rest_of_it(host, monkeypatch):
    x, y, gate = np.ones(1 << 16, np.float32), np.zeros(1 << 16, np.float32), threading.Event()
    add, run = dnn.Binary(host, "add", dnn.describe(x), 1), host.team.run

    def held_up(jobs, most_groups):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        gate.wait()
        run(jobs, most_groups)
        y[0] = -1  # as a group that had started would

    usual = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(host.team, "run", held_up)
        add(a=x, dst=y)
    signal.signal(signal.SIGUSR1, usual)
    threading.Timer(0.1, gate.set).start()
    assert dnn.binary("mul", y, 1).tolist() == [-1] + [0] * (y.size - 1)


def test_quick_calls_start_no_thread(engine, monkeypatch):
    x, calls = engine.array(np.ones(4, np.float32)), []
    monkeypatch.setattr(interrupts, "QUICK", 1000)
    monkeypatch.setattr("gpudnn.host_fallback.engine.QUICK", 1000)
    monkeypatch.setattr(
        interrupts.Blocking, "run", lambda self, run=interrupts.Blocking.run: calls.append(1) or run(self)
    )
    for _ in range(20):
        assert dnn.to_numpy(dnn.binary("add", x, 1))[0] == 2
    assert len(calls) <= 1
