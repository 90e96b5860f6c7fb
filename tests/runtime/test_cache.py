"""The kernel cache on disk may cost time, but never a result."""

import importlib
import os
import signal
import stat
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from gpudnn.host_fallback import cpu
from surroundings import finish, python, start

import gpudnn as dnn
from gpudnn.runtime import cache, toolchain
from gpudnn.runtime.offline import OfflineEngine

needs_posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX")
CODE = bytes(range(256)) * 4
ADDS = """
    x = dnn.Engine(sys.argv[1]).array(np.ones(4, "f4"))
    print(dnn.to_numpy(dnn.binary("add", x, 1)).sum(), "compiled" if "numba" in sys.modules else "cached")
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUDNN_CACHE_DIR", str(tmp_path / "cache"))
    return cache.folder()


def kernel_of(engine, op="add"):
    return dnn.Binary(OfflineEngine(engine.toolchain), op, dnn.Desc((4,)), 1).plan.launches[0].kernel


def test_a_hit_imports_no_compiler(engine):
    assert [python(ADDS, engine.name) for _ in range(2)] == ["8.0 compiled", "8.0 cached"]


DAMAGES = {
    "empty": lambda entry: b"",
    "truncated": lambda entry: entry[:-1],
    "a flipped bit": lambda entry: entry[:100] + bytes([entry[100] ^ 1]) + entry[101:],
    "zeros": lambda entry: bytes(len(entry)),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_entry_is_built_again(host, folder, damage):
    kernel = kernel_of(host)
    cache.write(host.toolchain.key(kernel), CODE)
    (entry,) = folder.iterdir()
    entry.write_bytes(DAMAGES[damage](entry.read_bytes()))
    assert host.toolchain.cached(kernel) is None
    assert host.toolchain.build(kernel) == host.toolchain.cached(kernel) != CODE


def test_an_entry_under_another_s_name_is_not_served(folder):
    cache.write("first", CODE)
    (first,) = folder.iterdir()
    cache.write("second", b"other code")
    (second,) = set(folder.iterdir()) - {first}
    first.replace(second)
    assert cache.read("second") is None


@needs_posix
def test_a_killed_writer_leaves_the_old_entry_and_a_draft_that_is_cleared(folder):
    cache.write("key", CODE)
    script = """
        import os, signal
        from gpudnn.runtime import cache
        os.replace = lambda *_: signal.raise_signal(signal.SIGKILL)
        cache.write("key", b"new code")
    """
    with start(script) as writer:
        assert writer.wait() == -signal.SIGKILL
    assert cache.read("key") == CODE
    assert len(list(folder.iterdir())) == 2
    cache.shrink(0)
    assert not list(folder.iterdir())


def test_eight_racing_processes_read_only_whole_entries(folder):
    script = """
        import time
        from gpudnn.runtime import cache
        cache.write(f"{sys.argv[1]} is ready", b"")
        while any(cache.read(f"{other} is ready") is None for other in range(8)):
            time.sleep(0.05)
        wanted = [bytes([writer]) * 50_000 for writer in range(8)]
        for _ in range(100):
            cache.write("key", wanted[int(sys.argv[1])])
            assert cache.read("key") in wanted
    """
    for racer in [start(script, number) for number in range(8)]:
        finish(racer)
    assert [entry.suffix for entry in folder.iterdir()] == [".kernel"] * 9


def test_a_folder_that_cannot_be_written_costs_only_time(host, folder, monkeypatch):
    folder.parent.write_text("A file is in the way, which stops even root.")
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setattr(toolchain, "_KERNELS_PER_PROCESS", 1)
    monkeypatch.setenv("GPUDNN_NUM_THREADS", "2")
    captured = dnn.capture(lambda x: dnn.binary("sub", dnn.binary("add", x, 3), 1), np.ones(4, np.float32))
    assert captured(np.zeros(4, np.float32)).tolist() == [2] * 4


@needs_posix
def test_a_full_disk_leaves_nothing_half_written(host, folder):
    script = """
    import resource
    sys.dont_write_bytecode = True
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
    """
    assert python(script + ADDS, "host") == "8.0 compiled"
    assert not list(folder.iterdir())


def test_a_new_version_of_a_compiler_or_of_a_source_misses(host, monkeypatch, tmp_path):
    def key():
        monkeypatch.setattr(cache, "versions", cache.cache(cache.versions.__wrapped__))
        return host.toolchain.key(kernel_of(host))

    keys = [key(), key()]
    monkeypatch.setattr(cache.metadata, "version", lambda name: "99")
    keys.append(key())
    monkeypatch.setattr(cache.kernels, "__path__", [str(tmp_path)])
    for text in ("before", "after"):
        (tmp_path / "kernel.py").write_text(text)
        keys.append(key())
    assert keys[0] == keys[1]
    assert len(set(keys)) == 4


def test_every_source_that_a_compiler_or_a_planner_imports_is_in_the_key(engine):
    importlib.import_module(engine.toolchain.compiler)
    parts = ("backends", "descriptors", "host_fallback", "kernels", "math", "planning", "post", "runtime")
    loaded = [module for name, module in sys.modules.items() if name.startswith(tuple(f"gpudnn.{x}" for x in parts))]
    assert loaded and {Path(module.__file__) for module in loaded} <= cache.sources()


def test_code_for_another_processor_is_never_served(host):
    kernel, own = kernel_of(host), host.toolchain
    fewer_features = replace(own.device, features=frozenset(sorted(own.device.features)[1:] or ["other"]))
    other_sub_groups = replace(own.device, sub_group_sizes=(8,))
    for other in (
        replace(own, processor="another"),
        *(replace(own, device=x) for x in (fewer_features, other_sub_groups)),
    ):
        cache.write(other.key(kernel), CODE)
        assert other.cached(kernel) == CODE
        assert own.cached(kernel) is None


def test_a_cap_on_instructions_has_entries_of_its_own(host):
    if not cpu.feature_flags().get("avx512f"):
        pytest.skip("needs a processor with more than AVX2")
    kernel = kernel_of(host)
    cache.write(host.toolchain.key(kernel), CODE)
    script = """
        from gpudnn.runtime import cache
        kernel = type("Kernel", (), {"key": sys.argv[1]})
        print(cache.read(dnn.Engine("host").toolchain.key(kernel)) is not None)
    """
    assert python(script, kernel.key) == "True"
    assert python(script, kernel.key, GPUDNN_MAX_CPU_ISA="avx2") == "False"


@needs_posix
def test_the_cache_is_private_to_its_user(folder, monkeypatch):
    cache.write("key", CODE)
    (entry,) = folder.iterdir()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, entry)] == [0o700, 0o600]
    for mode, is_trusted in [(0o620, False), (0o602, False), (0o644, True)]:
        entry.chmod(mode)
        assert (cache.read("key") == CODE) is is_trusted
    monkeypatch.setattr(os, "geteuid", lambda: entry.stat().st_uid + 1)
    assert cache.read("key") is None


def test_the_entries_used_longest_ago_go_when_the_cache_is_full(folder, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 3.5 * len(CODE))
    for key in "abc":
        cache.write(key, CODE)
        for entry in folder.iterdir():
            os.utime(entry, (0, entry.stat().st_mtime - 100))
    cache.read("a")
    cache.write("d", CODE)
    assert [key for key in "abcd" if cache.read(key)] == ["a", "c", "d"]


def test_the_cache_in_memory_is_bounded():
    recent = toolchain.Recent(3)
    for key in range(10):
        recent.get(key, object)
    assert [key for key in range(10) if recent.find(key)] == [7, 8, 9]
