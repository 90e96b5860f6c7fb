"""Format tags, reorders between them, zero padding, and `Tensor`."""

import random
from contextlib import suppress

import ml_dtypes
import numpy as np
import pytest
from harness import GUARD, bit_mask, make_call, owned_bits, stored

import gpudnn as dnn
from gpudnn import Desc, post, reference
from gpudnn.descriptors.tags import Block, Layout, parse_tag

ALIASES = """x=a nc=ab ncw=abc nwc=acb nchw=abcd nhwc=acdb chwn=bcda ncdhw=abcde ndhwc=acdeb nChw8c=aBcd8b
    NChw16n16c=ABcd16a16b oihw=abcd ohwi=acdb iohw=bacd wio=cba hwio=cdba dhwio=cdeba Ohwi16o=Acdb16a
    OIhw16i16o=ABcd16b16a OIhw8i16o2i=ABcd8b16a2b goihw=abcde wigo=dcab hwigo=decab dhwigo=defcab Goihw16g=Abcde16a
    gOIhw16i16o=aBCde16c16b abx=abcd axb=acdb xba=cdba aBx16b=aBcd16b"""


@pytest.mark.parametrize("pair", ALIASES.split())
def test_aliases(pair):
    alias, tag = pair.split("=")
    assert str(parse_tag(alias, len({*tag.lower()} - {*"0123456789"}))) == tag


@pytest.mark.parametrize(
    ("tag", "shape", "padded", "strides", "elements", "index", "offset"),
    [
        ("acdb", (2, 17, 5, 4), (2, 17, 5, 4), (340, 1, 68, 17), 680, (1, 9, 2, 3), 536),
        ("aBcd8b", (2, 17, 5, 4), (2, 24, 5, 4), (480, 160, 32, 8), 960, (1, 9, 2, 3), 729),
        ("ABcd8b16a2b", (20, 19, 3, 3), (32, 32, 3, 3), (4608, 2304, 768, 256), 9216, (17, 5, 1, 2), 5955),
    ],
)
def test_elements_lie_where_onednn_puts_them(engine, tag, shape, padded, strides, elements, index, offset):
    desc, x = Desc(shape, dnn.u8, tag), np.zeros(shape, np.uint8)
    assert (desc.padded_shape, desc.strides, desc.nbytes) == (padded, strides, elements)
    x[index] = 1
    out = dnn.Tensor(desc, engine.array(np.full(elements, 9, np.uint8)))
    assert np.flatnonzero(dnn.to_numpy(dnn.reorder(engine.array(x), out=out).raw)).tolist() == [offset]


@pytest.mark.parametrize(
    ("tag", "message"),
    [
        *(
            (tag, "a letter per axis")
            for tag in ("", "nchw ", "nChw16", "nChw0c", "nChw16C", "16c", "nChw\u0661c", "nchw\n")
        ),
        ("nch", "names 3 axes; expected 4"),
        ("nchh", "each axis once"),
        ("abce", "letters from"),
        ("nihw", "letters from"),
        ("nchw16c", "capitals"),
        ("nChw", "capitals"),
        ("nChw16o", "capitals"),
        ("OhwI24o", "capitals"),
        ("gIOhw2i8o16i2o", "gOIhw2i8o16i2o"),
        ("aBcd" + "2b" * 7, "at most 6"),
    ],
)
def test_a_malformed_tag_is_told_what_was_expected(tag, message):
    with pytest.raises(ValueError, match=message) as caught:
        Desc((2, 3, 4, 5), dnn.f32, tag)
    assert repr(tag) in str(caught.value)
    assert "expected" in str(caught.value)


def test_any_text_is_refused_or_means_a_layout_that_spells_itself():
    draw, accepted = random.Random(0), 0
    seeds = ALIASES.replace("=", " ").split()
    for _ in range(20_000):
        letters, rank = list(draw.choice(seeds)), draw.randint(0, 6)
        for _ in range(draw.randint(0, 2)):
            at = draw.randint(0, len(letters))
            letters[at : at + draw.randint(0, 1)] = draw.choice(["", *"abcdxXABnchwgoiNC0128 -é"])
        with suppress(ValueError):
            layout = parse_tag("".join(letters), rank)
            accepted += 1
            assert sorted(layout.order) == list(range(rank))
            assert not rank or parse_tag(str(layout), rank) == layout
    assert accepted > 1000


def random_desc(seed):
    draw = random.Random(seed)
    shape = [draw.choice([1, 2, 5, 8, 17]) for _ in range(draw.randint(1, 4))]
    blocks = tuple(Block(draw.choice([2, 3, 4, 16]), draw.randrange(len(shape))) for _ in range(draw.randint(1, 3)))
    layout = Layout(tuple(draw.sample(range(len(shape)), len(shape))), blocks)
    return Desc(shape, [dnn.f32, dnn.s4, dnn.bf16, dnn.u8, dnn.s64][seed % 5], str(layout))


def test_no_two_elements_share_an_offset():
    for desc in map(random_desc, range(300)):
        padded = Desc(desc.padded_shape, desc.dtype, desc.layout, strides=desc.strides)
        assert sorted(reference.offsets(padded).ravel()) == list(range(padded.size)), desc


@pytest.mark.parametrize("desc", [random_desc(seed) for seed in range(5)], ids=str)
def test_a_reorder_there_and_back_changes_no_bit(engine, desc):
    plain = Desc(desc.shape, desc.dtype)
    content = np.random.default_rng(0).integers(0, 256, plain.nbytes, np.uint8) & bit_mask(plain)
    there = dnn.reorder(dnn.Tensor(plain, engine.array(content)), desc)
    back = dnn.reorder(there, out=dnn.Tensor(plain, engine.array(content * 0)))
    assert not (dnn.to_numpy(there.raw) & owned_bits(desc) & ~bit_mask(desc)).any()
    np.testing.assert_array_equal(dnn.to_numpy(back.raw), content)


@pytest.mark.parametrize(
    "desc",
    [
        Desc((2, 17, 3, 3), dnn.f32, "nChw16c"),
        Desc((20, 19, 3, 3), dnn.bf16, "OIhw8i16o2i"),
        Desc((3, 5, 3), dnn.u4, "aBc8b"),
        Desc((5, 4), dnn.s4, "AB3a3b"),
        Desc((2, 3, 1, 2, 1, 2, 5), dnn.f64, "aBcdefG2b4g"),
        Desc((3, 5), dnn.u8, "aB4b", strides=(20, 8)),
        Desc((2, 16, 3), dnn.f32, "aBc8b"),
    ],
    ids=str,
)
def test_zero_pad_touches_only_the_padding(every_engine, desc):
    buffer = every_engine.array(np.full(desc.nbytes + 2 * GUARD, 0xFF, np.uint8))
    tensor = dnn.Tensor(desc, buffer[GUARD:])
    assert dnn.zero_pad(tensor) is tensor
    np.testing.assert_array_equal(dnn.to_numpy(buffer), ~np.pad(owned_bits(desc) & ~bit_mask(desc), GUARD))


def test_padding_stays_zero_under_ops_that_move_zero(engine):
    x, one = stored(np.ones((2, 15, 5, 7)), dnn.f32, "nChw8c"), stored(np.ones((1, 1, 1, 1)), dnn.f32)
    make_call("binary", "add", x, one, post=[post.exp()], layout="nChw8c").check(engine)
    make_call("max_pool", x, (2, 2), post=[post.ge(0)], layout="nChw8c").check(engine)


def test_a_tensor_wraps_a_buffer_without_a_copy(host):
    buffer = np.arange(10, dtype=np.float32)
    tensor = dnn.Tensor(Desc((2, 3), dnn.f32, "aB4b"), buffer)
    assert (tensor.shape, tensor.dtype, tensor.raw.dtype, tensor.raw.shape) == ((2, 3), dnn.f32, np.uint8, (32,))
    assert tensor.numpy().tolist() == np.asarray(tensor).tolist() == [[0, 1, 2], [4, 5, 6]]
    dnn.binary("add", tensor, 10, out=tensor)
    assert buffer.tolist() == [10, 11, 12, 0, 14, 15, 16, 0, 8, 9]


@pytest.mark.parametrize("buffer", [np.zeros(7, np.float32), np.zeros(16, np.float32)[::2]], ids=["short", "gaps"])
def test_a_tensor_refuses_a_buffer_that_cannot_hold_it(buffer):
    with pytest.raises(ValueError, match="32 bytes"):
        dnn.Tensor(Desc((2, 3), dnn.f32, "aB4b"), buffer)


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn", "int4", "uint4"])
def test_ml_dtypes_arrays_go_to_an_engine_and_back(engine, name):
    values = (np.arange(15).reshape(3, 5) % 5).astype(getattr(ml_dtypes, name)).T
    back = dnn.to_numpy(engine.array(values))
    assert (back.dtype, back.strides, back.tolist()) == (values.dtype, values.strides, values.tolist())


def test_four_bit_values_are_packed_low_nibble_first(host):
    assert dnn.reorder(np.int8([1, -2, 7, -8]), dtype=dnn.s4).raw.tolist() == [0xE1, 0x87]


def test_int4_arrays_with_a_byte_for_each_value_are_input_and_out(host):
    x, out = np.array([-8, -3, 0, 2, 7], ml_dtypes.int4), np.full(5, -1, ml_dtypes.int4)
    assert dnn.binary("mul", x, 2, out=out) is out
    assert out.astype(int).tolist() == [-8, -6, 0, 4, 7]
    assert dnn.reorder(x[::-1], dtype=dnn.s8).tolist() == [7, 2, 0, -3, -8]


@pytest.mark.parametrize(("strides", "impl"), [(None, "vector"), ((-192, 96, 48, 16), "broadcast")])
def test_whole_blocks_are_one_run_unless_a_stride_is_negative(engine, strides, impl):
    values = np.arange(2 * 32 * 2 * 3, dtype=np.float32).reshape(2, 32, 2, 3)
    desc = dnn.Desc(values.shape, dnn.f32, "nChw16c", strides=strides)
    x, out = dnn.reorder(engine.array(values), out=engine.empty(desc)), engine.empty(desc)
    assert dnn.Binary(engine, "add", desc, desc, dst=desc).impl == impl
    np.testing.assert_array_equal(dnn.to_numpy(dnn.binary("add", x, x, out=out)), 2 * values)
