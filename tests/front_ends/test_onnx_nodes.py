"""ONNX's own node tests: one for each operator on the host, or with `--soak 1` all of them on every engine."""

import random
import re
import warnings
from pathlib import Path

import numpy as np
import pytest

onnx = pytest.importorskip("onnx")

from onnx.backend.test.case.node import collect_testcases  # noqa: E402

from gpudnn.onnx import Backend, table  # noqa: E402

OPERATORS = {name: x for name, x in table.OPERATORS.items() if not name.startswith("recognized.")}
# docs/onnx.md gives the reasons.
DEPARTURES = re.compile(
    "training_dropout|logsoftmax_small_log_probability|dilations_large_count_include_pad_is_1_ceil_mode_is_True"
)


@pytest.fixture(scope="module")
def cases():
    """For each operator, those that gpudnn claims."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        found = [x for x in collect_testcases() if len(x.model.graph.node) == 1 and not DEPARTURES.search(x.name)]
    claimed = [x for x in found if Backend.is_compatible(x.model)]
    return {op: [x for x in claimed if x.model.graph.node[0].op_type == op] for op in OPERATORS}


def arrays(values):
    return [onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in values]


def check(case, engine):
    prepared = Backend.prepare(case.model, engine=engine)
    for inputs, outputs in case.data_sets:
        for got, want in zip(prepared.run(arrays(inputs)), arrays(outputs), strict=True):
            assert (got.dtype, got.shape) == (want.dtype, want.shape), case.name
            if want.dtype.kind in "biu":
                np.testing.assert_array_equal(got, want, case.name)
            else:  # with the tolerances of ONNX's runner
                rtol = max(case.rtol, 2**-6 * (want.dtype.name == "bfloat16"))
                np.testing.assert_allclose(got.astype("f8"), want.astype("f8"), rtol, case.atol, err_msg=case.name)


@pytest.mark.parametrize("op", sorted(OPERATORS))
def test_one_case(cases, host, op):
    if not onnx.defs.has(op):
        pytest.skip(f"this version of onnx has no {op}")
    check(random.Random(op).choice(cases[op]), host)


def test_all_cases(request, every_engine):
    if not request.config.getoption("--soak"):
        pytest.skip("needs --soak")
    for listed in request.getfixturevalue("cases").values():
        for case in listed:
            check(case, every_engine)


def test_the_manual_lists_the_operators():
    section = (Path(__file__).parents[2] / "docs/onnx.md").read_text(encoding="utf-8").partition("## Operators")[2]
    rows = {line.split("|")[1].strip(): re.findall(r"`(\w+)`", line) for line in section.split("\n\n")[1].splitlines()}
    assert sorted(op for row in rows.values() for op in row) == sorted(OPERATORS)
    assert sorted(rows["On the host"]) == sorted(op for op, x in OPERATORS.items() if x.kind == "host")
