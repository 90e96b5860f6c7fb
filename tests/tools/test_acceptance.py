"""A bare `gpudnn compare --engine sycl:gpu` is the acceptance test of a real Intel GPU."""

import json

import pytest
from hardware import ARC_XMX, FOR_CPUS, FOR_NVIDIA, INTEL

from gpudnn import ops
from gpudnn.planning.planner import IMPLEMENTATIONS
from gpudnn.tools.cli import acceptance, main

WITHOUT_A_KIND = (ops.Elementwise, ops.JointReduction, ops.Filter)  # which only `fuse` and `ndimage` make


@pytest.mark.parametrize(("target", "lacks"), [(ARC_XMX, set()), (INTEL, {"xmx"})], ids=["Arc", "Iris Xe"])
def test_it_reaches_every_implementation(target, lacks):
    reached = {(type(case.op), case.primitive(target).impl) for case in acceptance.cases(target)}
    offered = {(op, x.name) for op, each in IMPLEMENTATIONS.items() if op not in WITHOUT_A_KIND for x in each}
    assert {name for _, name in offered - reached} == FOR_CPUS | FOR_NVIDIA | lacks


def test_json_has_what_a_bug_report_needs(sycl, capsys):
    assert main(["compare", "binary", "4x4:4x4", "--engine", sycl.name, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert sycl.queue.sycl_device.driver_version in report["engines"][sycl.name]["driver"]
    assert {"python", "gpudnn", "numba", "dpctl", "dpnp"} <= report["versions"].keys()
