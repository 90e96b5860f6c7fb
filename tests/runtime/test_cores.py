"""The host engine starts no more threads than the process has cores for."""

import os

import pytest

from gpudnn.runtime import cores

V1 = "5:memory:/pod/box\n4:cpu,cpuacct:/pod/box\n3:cpuset:/\n0::/\n"
LIMITS = {
    "no control groups": (None, {}, 64),
    "v2, none": ("0::/\n", {"cpu.max": "max 100000\n"}, 64),
    "v2, in a container": ("0::/\n", {"cpu.max": "200000 100000\n"}, 2),
    "v2, a fraction": ("0::/\n", {"cpu.max": "50000 100000\n"}, 1),
    "v2, the parent's": ("0::/pod/box\n", {"pod/cpu.max": "300000 100000", "pod/box/cpu.max": "800000 100000"}, 3),
    "v2, above the cores": ("0::/\n", {"cpu.max": "9900000 100000\n"}, 64),
    "v1, none": (V1, {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
    "v1, in a container": (V1, {"cpu/cpu.cfs_quota_us": "250000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 3),
    "v1": (V1, {"cpu/pod/box/cpu.cfs_quota_us": "400000\n", "cpu/pod/box/cpu.cfs_period_us": "100000\n"}, 4),
}


@pytest.fixture(autouse=True)
def large_machine(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(cores, "_MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(cores, "_CGROUPS", tmp_path)
    for name in ("GPUDNN_NUM_THREADS", "OMP_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize("name", LIMITS)
def test_a_quota_limits_the_threads(tmp_path, name):
    memberships, files, threads = LIMITS[name]
    for path, text in {"memberships": memberships, **files}.items() if memberships else ():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)
    assert cores.default_threads() == threads


@pytest.mark.parametrize(("setting", "threads"), [("3", 3), ("4,2", 4), ("500", 64), ("0", 64), ("many", 64)])
def test_omp_num_threads_limits_them_unless_our_own_variable_is_set(monkeypatch, setting, threads):
    monkeypatch.setenv("OMP_NUM_THREADS", setting)
    assert cores.default_threads() == threads
    monkeypatch.setenv("GPUDNN_NUM_THREADS", "7")
    assert cores.default_threads() == 7
