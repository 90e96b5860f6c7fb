"""benchdnn's problem notation, and files of it."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpudnn.descriptors.window import make_windows
from gpudnn.tools.cli.files import MAX_FILE
from gpudnn.tools.cli.lines import Line, read_problems
from gpudnn.tools.notation import BinaryProblem, ConvProblem, PoolProblem

quick = settings(max_examples=200, derandomize=True, database=None, deadline=None)


def parse_problem(text, kind=None):
    return Line(text, kind or ("conv" if "oc" in text.partition("n")[0] else "")).parsed()[1]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            'g1mb2ic16ih10oc32oh10kh3ph1n"name"',
            {"src": (2, 16, 10, 10), "weights": (1, 32, 16, 3, 3), "dst": (2, 32, 10, 10), "name": "name"},
        ),
        ("ic8ih8oc8kh3sh2ph1", {"weights": (8, 8, 3, 3), "dst": (2, 8, 4, 4), "padding": ((1, 0), (1, 0))}),
        ("mb2ic16ih33oc16oh16kh2sh2", {"padding": ((0, -1), (0, -1)), "stride": (2, 2)}),
        ("g4ic8oc12_id9kd2dd2", {"weights": (4, 3, 2, 2, 2, 2), "groups": 4, "dilation": (3, 3, 3)}),
        ("ic1oc1_id5kd1_ih6kh2_iw7kw4", {"src": (2, 1, 5, 6, 7), "dst": (2, 1, 5, 5, 4)}),
        ("mb16ic64_iw32ow16kw3sw2", {"src": (16, 64, 32), "kernel": (3,), "padding": ((0, 1),)}),
        ("mb1ic1_iw2ow1kw1sw1pw0", {"dst": (1, 1, 1), "padding": ((0, -1),)}),
        ("ic1ih8kh2sh2iw8kw2", {"stride": (2, 1)}),
        ("ic1iw2kw3sw2", {"dst": (2, 1, 1), "padding": ((0, 1),)}),
        ("ic1ic5iw4ow0kw1", {"dst": (2, 5, 4)}),
        ('ic1iw1kw1n"net:a/b*4"', {"name": "net:a/b", "repeat": 4}),
        ('ic1iw1kw1_n"a"*4', {"name": "a", "repeat": 4}),
        ("ic1iw1kw1na*3*1", {"name": "a*3", "repeat": 1}),
        ("32x17x2x3:1x17", {"a": (32, 17, 2, 3), "b": (1, 17, 1, 1)}),
        ('12x1x0:1x12_n"x*2"', {"dst": (12, 12, 0), "name": "x", "repeat": 2}),
    ],
)
def test_meaning(text, expected):
    problem = parse_problem(text)
    assert {key: getattr(problem, key) for key in expected} == expected
    assert parse_problem(str(problem)) == problem


@pytest.mark.parametrize(
    ("text", "kind", "cause"),
    [
        ("", None, "ic is missing"),
        ("ic1ih3kh3", "conv", "oc is missing"),
        ("ic1oc1ih3kh3", "pool", "pooling has no g or oc"),
        ("ic1ih3kh3", "binary", "expected two shapes"),
        ("ic1oc1", None, "1 to 3 spatial axes"),
        ("ic1ih3kh3zz4", None, "at 'zz4'"),
        ("ic1ih3kh3sw2", None, "needs both iw and kw"),
        ("ic1id3kd3ih3kh3", None, "both h and w"),
        ("ic1ih3kh5", None, "does not fit"),
        ("ic1ih9oh1kh1", None, "negative padding"),
        ("ic1ih3kh3sh0", None, "stride must be"),
        ("g0ic4oc4ih3kh3", None, "g0 must divide"),
        ("g3ic4oc6ih3kh3", None, "g3 must divide"),
        ("ic1ih3kh3na*0", None, "repeat count"),
        ("2x3:2x4", None, "do not broadcast"),
        ("2:2x4", None, "one rank"),
        ("1x" * 12 + "1:1", None, "at most 12 axes"),
        ("ic1id99999999kd1", None, "past the limit"),
        pytest.param("ic" + "9" * 900, None, "past the limit", id="huge number"),
        pytest.param("ic1" * 10**6, None, "at most 1000 characters", id="huge token"),
    ],
)
def test_refusal(text, kind, cause):
    with pytest.raises(ValueError, match=cause) as refusal:
        parse_problem(text, kind)
    assert len(str(refusal.value)) < 400


@pytest.mark.parametrize(
    "text", ["mb8_ic16oc8_ih32oh64kh2sh2ph0", "ic4oc4ih32oh64kh4sh2", "ic9oc4ih1oh4kh4ph0", "ic1oc1_id4od8kd3sd2pd1"]
)
def test_a_transposed_convolution_is_not_taken_for_a_forward_one(text):
    with pytest.raises(ValueError, match="looks like a deconv"):
        read_problems([text])
    assert read_problems([text], "conv") == [parse_problem(text)]  # as the log spells a forward one


@pytest.mark.parametrize(
    "text", ["ic1oc1ih5oh7kh1ph1", "ic1oc1ih5oh7kh3ph2", "ic1oc1ih8oh8kh3ph1", "ic1ih32oh64kh2sh2ph0"]
)
def test_wide_padding_alone_is_no_sign_of_a_transposed_convolution(text):
    assert read_problems([text]) == [parse_problem(text)]


def test_problems_from_shapes_and_windows():
    windows = make_windows((8, 8), 3, stride=2, padding=1, dilation=1)
    assert str(ConvProblem.of((1, 4, 8, 8), (6, 4, 3, 3), windows)) == "mb1ic4oc6_ih8oh4kh3sh2ph1"
    grouped = ConvProblem.of((1, 4, 8, 8), (2, 3, 2, 3, 3), windows)
    assert grouped == ConvProblem.of((1, 4, 8, 8), (6, 2, 3, 3), windows, 2) == parse_problem("g2mb1ic4oc6ih8kh3sh2ph1")
    windows = make_windows((6, 5), 2, stride=2, padding=0, dilation=(2, 1), ceil_mode=True)
    assert str(PoolProblem.of((1, 4, 6, 5), windows)) == "mb1ic4_ih6oh3kh2sh2dh1ph0_iw5ow3kw2sw2pw0"
    assert str(BinaryProblem.of((2, 3, 4), (4,))) == "2x3x4:1x1x4"
    assert str(BinaryProblem.of((), ())) == "1:1"


small = st.integers(1, 4)
axes = st.tuples(st.integers(0, 9), small, small, st.tuples(st.integers(0, 4), st.integers(-2, 4)), small)


@quick
@given(st.lists(axes, min_size=1, max_size=3), st.booleans())
def test_any_windows_survive_the_notation(columns, ceil_mode):
    try:
        windows = make_windows(*zip(*columns, strict=True), ceil_mode)
    except ValueError:
        return
    for problem in (PoolProblem(0, 3, windows), ConvProblem(1, 4, windows, 6, 2)):
        assert problem.dst[2:] == tuple(window.outputs for window in windows)
        assert parse_problem(str(problem)) == problem


keys = st.sampled_from(["g", "mb", "ic", "oc", "x", ":", "*", *(key + axis for key in "iokspd" for axis in "dhw")])
pairs = st.builds("{}{}".format, keys, st.integers(0, 9) | st.integers(0, 2**50))
texts = st.text() | st.builds(
    lambda start, middle, end: start + "".join(middle) + end,
    st.sampled_from(["", "ic4ih9kh3", "ic4oc4iw9kw3", "4x1:4"]),
    st.lists(pairs, max_size=4),
    st.just("") | st.text(max_size=4).map("_n{}".format),
)


@quick
@given(texts)
def test_any_text_is_a_problem_or_a_value_error(text):
    try:
        problem = parse_problem(text)
    except ValueError:
        return
    assert parse_problem(str(problem)) == problem


@quick
@given(
    content=st.binary() | st.lists(texts | st.sampled_from(["\\", "#", "\n", "--batch="])).map(" ".join).map(str.encode)
)
def test_any_file_is_problems_or_a_value_error(tmp_path_factory, content):
    path = tmp_path_factory.getbasetemp() / "fuzzed"
    path.write_bytes(content)
    try:
        read_problems([str(path)])
    except ValueError as error:
        assert str(error).startswith(f"{path}:")


def test_files_and_descriptors_mix(tmp_path):
    (tmp_path / "more").mkdir()
    (tmp_path / "more" / "inner").write_bytes(b"# caf\xe9\n3:3 --batch=leaf")
    (tmp_path / "more" / "leaf").write_text("4:4\\")
    outer = tmp_path / "outer"
    outer.write_bytes(b"\xef\xbb\xbf2:2 # 9:9\r\n\r\n--batch=more/inner \\\r\n5x\\\r\n  5:5x5\r\n--batch=more/leaf")
    problems = read_problems(["1:1", str(outer), f"--batch={tmp_path}/more/leaf"])
    assert list(map(str, problems)) == ["1:1", "2:2", "3:3", "4:4", "5x5:5x5", "4:4", "4:4"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"1:1\n\n--dir FWD_B", "list:3: expected --reset, a kind or --NAME=VALUE, got '--dir'"),
        (b"#\nic1\\\nih3", "list:2: descriptor 'ic1ih3': axis h needs"),
        (b"\n1:1_n\xff", "list:2: descriptor .* printable"),
        ("\ufeff1:1\r\n".encode("utf-16-le"), "list:1: .* UTF-16"),
        ("\ufeff# 1:1".encode("utf-16-be"), "list:1: .* UTF-16"),
        ("# 1:1".encode("utf-16-le"), "list:1: .* UTF-16"),
        (b"--batch=missing", "list:1: cannot read"),
        (b"--batch=.", "list:1: cannot read"),
        (b"--batch=\0", "list:1: .* is not a file name"),
        (b"--batch=other", "other:1: .*list includes itself"),
        pytest.param(b" " * (MAX_FILE + 1), "list has more than", id="huge file"),
    ],
)
def test_a_fault_names_its_file_and_line(tmp_path, content, message):
    (tmp_path / "list").write_bytes(content)
    (tmp_path / "other").write_text("--batch=./list")
    with pytest.raises(ValueError, match=message):
        read_problems([str(tmp_path / "list")])


@pytest.mark.parametrize(("levels", "message"), [(30, "more than 10000000 problems"), (40, "nested more than")])
def test_includes_that_multiply_are_refused(tmp_path, levels, message):
    (tmp_path / "0").write_text("1:1")
    for level in range(levels):
        (tmp_path / str(level + 1)).write_text(f"--batch={level} " * 10)
    with pytest.raises(ValueError, match=message):
        read_problems([str(tmp_path / str(levels))])


@pytest.mark.parametrize("word", ["no_such_file", "", "a\0b", pytest.param("x" * 10**6, id="huge")])
def test_a_word_that_is_nothing(word):
    with pytest.raises(ValueError, match="neither a file nor a valid descriptor"):
        read_problems([word])
