"""The notation of types, post-ops, scales and zero points, as in benchdnn's `--attr-post-ops` and `--attr-scales`."""

from __future__ import annotations

import inspect
import re
from collections.abc import Sequence
from typing import NamedTuple

from gpudnn import post
from gpudnn.descriptors.attributes import PostOp
from gpudnn.descriptors.desc import Desc, Shape
from gpudnn.descriptors.limits import MAX_RANK
from gpudnn.descriptors.numbers import Number
from gpudnn.descriptors.tags import Block, Layout
from gpudnn.descriptors.types import ALL_TYPES, DataType, f32
from gpudnn.kernels.math.ops import BINARY
from gpudnn.tools.notation.problem import excerpt

_TYPES = {dtype.name: dtype for dtype in ALL_TYPES}
_POST_OPS = {
    name: function
    for name, function in inspect.getmembers(post, inspect.isfunction)
    if function.__module__ == post.__name__ and name[0] != "_" and name != "custom"
}
# A mask has a bit for each axis that an operand varies along.
_MASKS = {"common": 0, "host_scalar": 0, "per_oc": 2, "per_dim_01": 3, "per_tensor": 2**MAX_RANK - 1}
_MASKS |= {f"per_dim_{axis}": 1 << axis for axis in range(4)}
_PLUS = re.compile(r"(?<![0-9]e)\+")  # not that of an exponent


def parse_type(name: str) -> DataType:
    if name not in _TYPES:
        raise ValueError(f"{excerpt(name)} is not a type; expected one of {', '.join(_TYPES)}")
    return _TYPES[name]


def parse_number(text: str) -> Number:
    try:
        return int(text) if text.removeprefix("-").isdecimal() else float(text)
    except ValueError:
        raise ValueError(f"{excerpt(text)} is not a number") from None


def parse_integers(text: str, separator: str) -> tuple[int, ...]:
    if not all(re.fullmatch("-?[0-9]{1,15}", part) for part in text.split(separator)):
        raise ValueError(f"expected whole numbers joined by {separator!r}, got {excerpt(text)}")
    return tuple(map(int, text.split(separator)))


def spell_number(value: Number) -> str:
    """A word would be read as a type."""
    return repr(value + 0).replace("e+", "e").replace("inf", "1e999")


def masked(shape: Shape, mask: str, channel_axis: int = 1) -> Shape:
    """`shape`, with 1 for each axis that the mask leaves out. To benchdnn, a matmul's dim 1 is its last."""
    if not (mask in _MASKS or mask.isdecimal()):
        raise ValueError(f"{excerpt(mask)} is no MASK; expected a number or one of {', '.join(_MASKS)}")
    bits = _MASKS[mask] if mask in _MASKS else int(mask)
    if channel_axis != 1 and mask in ("per_oc", "per_dim_1"):
        bits = 1 << channel_axis % len(shape)
    return tuple(size if bits >> axis & 1 else 1 for axis, size in enumerate(shape))


def spell_mask(shape: Shape) -> str:
    return str(sum(1 << axis for axis, size in enumerate(shape) if size != 1))


def with_rank(desc: Desc, rank: int) -> Desc:
    """The same tensor with leading axes of size 1."""
    more = rank - desc.rank
    order = (*range(more), *(axis + more for axis in desc.layout.order))
    blocks = tuple(Block(size, axis + more) for size, axis in desc.blocks)
    return Desc((1,) * more + desc.shape, desc.dtype, Layout(order, blocks))


def parse_post(text: str, dst: Desc, channel_axis: int = 1, is_benchdnn: bool = False) -> tuple[PostOp, ...]:
    """A chain such as `add:f32:per_oc+relu`. Arrays are given by a `Desc`.

    To benchdnn, an activation's missing parameters are 0, and a third one scales its result.
    """
    chain: list[PostOp] = []
    for step in _PLUS.split(text) if text else ():
        name, *fields = step.split(":")
        name = re.sub(r"^(eltwise|binary)_|(_use)?_dst(_for_bwd)?$", "", name.lower())
        try:
            chain += _post_ops(name, fields, dst, channel_axis, is_benchdnn)
        except ValueError as error:
            raise ValueError(f"post-op {excerpt(step)}: {error}") from None
    return tuple(chain)


def _post_ops(name: str, fields: Sequence[str], dst: Desc, channel_axis: int, is_benchdnn: bool) -> list[PostOp]:
    if name not in _POST_OPS:
        raise ValueError("gpudnn has no such post-op" if is_benchdnn else f"expected one of {', '.join(_POST_OPS)}")
    if name == "prelu":
        return [post.prelu(_operand(f32, fields, dst, channel_axis))]
    if name in BINARY:
        if not fields:
            raise ValueError(f"expected {name}:TYPE[:MASK[:TAG]] or {name}:NUMBER")
        if len(fields) == 1 and (fields[0] == "nan" or not fields[0][:1].isalpha()):
            return [PostOp(name, (parse_number(*fields),))]
        return [PostOp(name, (_operand(parse_type(fields[0]), fields[1:], dst, channel_axis),))]
    if name == "sum" and len(fields) == 3:
        if fields[2] not in ("undef", dst.dtype.name):
            raise ValueError(f"gpudnn cannot read a destination of {dst.dtype} as another type")
        fields = fields[:2]

    parameters, numbers = inspect.signature(_POST_OPS[name]).parameters, list(map(parse_number, fields))
    names = ["scale", "exponent"] if name == "pow" else list(parameters)  # in benchdnn's order
    scaling = []
    if is_benchdnn and name != "sum" and len(numbers) <= 3:
        scaling, numbers = [post.mul(scale) for scale in numbers[2:] if scale != 1], [*numbers, 0, 0][: len(names)]
    given = dict(zip(names, numbers, strict=False))
    if len(numbers) > len(names) or any(p.default is p.empty and p.name not in given for p in parameters.values()):
        raise ValueError(f"expected {':'.join([name, *map(str.upper, names)])}")
    return [_POST_OPS[name](**given), *scaling]


def _operand(dtype: DataType, fields: Sequence[str], dst: Desc, channel_axis: int) -> Desc:
    """Without a tag, an operand as large as the result has its layout."""
    if len(fields) > 3:
        raise ValueError("expected MASK[:TAG[:STRIDES]]")
    mask, tag, strides = *fields, *["common", "any", ""][len(fields) :]
    shape = masked(dst.shape, mask, channel_axis)
    layout = tag if tag != "any" else dst.layout if shape == dst.shape else None
    return Desc(shape, dtype, layout, strides=parse_integers(strides, "x") if strides else None)


def spell_step(op: PostOp, rank: int, channel_axis: int = 1) -> str:
    """One post-op, for a result of this rank."""
    name, operands, _ = op
    if not operands or isinstance(operands[0], Number):
        numbers = operands[::-1] if name == "pow" else operands
        return ":".join(["relu" if name == "prelu" else name, *map(spell_number, numbers)])
    if name == "prelu" and operands[0].rank == 1:
        return f"prelu:{1 << min(channel_axis, rank - 1) % rank if operands[0].size > 1 else 0}"
    operand = with_rank(operands[0], rank)
    return ":".join([name, *[operand.dtype.name] * (name != "prelu"), spell_mask(operand.shape), str(operand.layout)])


class Scaling(NamedTuple):
    """One argument's scales or zero points."""

    mask: str
    value: Number | None  # of a common one, if it is given
    dtype: DataType

    def operand(self, shape: Shape, channel_axis: int = 1) -> Desc | Number:
        """For a tensor of this shape."""
        sizes = masked(shape, self.mask, channel_axis)
        return self.value if self.is_common and self.value is not None else Desc(sizes, self.dtype)

    @property
    def is_common(self) -> bool:
        return self.mask in ("0", "common", "host_scalar")


def parse_scalings(text: str, usual: DataType) -> dict[str, Scaling]:
    """By argument, from a list such as `src:common:0.25+wei:per_oc:f16`."""
    found = {}
    for entry in _PLUS.split(text) if text else ():
        argument, mask, *fields = (entry if ":" in entry else f"{entry}:common").split(":")
        value, dtype = None, usual
        for field in fields:
            if re.fullmatch(r"[0-9]+(x[0-9]+)+", field):
                raise ValueError(f"{excerpt(entry)}: gpudnn has no scales or zero points for groups of elements")
            value, dtype = (
                (value, parse_type(field)) if field[:1].isalpha() else (parse_number(field.rstrip("*")), dtype)
            )
        found["src" if argument == "src0" else argument] = Scaling(mask, value, dtype)
    return found
