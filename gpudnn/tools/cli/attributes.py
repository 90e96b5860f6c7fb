"""The notation of `--dtype` and `--post`. The latter is that of benchdnn's `--attr-post-ops`."""

from __future__ import annotations

import inspect
from collections.abc import Sequence

from gpudnn import post
from gpudnn.descriptors.attributes import PostOp
from gpudnn.descriptors.desc import Desc, Shape
from gpudnn.descriptors.limits import MAX_RANK
from gpudnn.descriptors.numbers import Number
from gpudnn.descriptors.tags import Layout
from gpudnn.descriptors.types import ALL_TYPES, DataType, f32
from gpudnn.kernels.math.ops import BINARY
from gpudnn.tools.notation import excerpt

_TYPES = {dtype.name: dtype for dtype in ALL_TYPES}
_POST_OPS = {
    name: function
    for name, function in inspect.getmembers(post, inspect.isfunction)
    if function.__module__ == post.__name__ and name[0] != "_" and name != "custom"
}
# A mask has a bit for each axis that an operand varies along.
_MASKS = {"common": 0, "per_oc": 2, "per_dim_01": 3, "per_tensor": 2**MAX_RANK - 1}
_MASKS |= {f"per_dim_{axis}": 1 << axis for axis in range(4)}


def parse_type(name: str) -> DataType:
    if name not in _TYPES:
        raise ValueError(f"{excerpt(name)} is not a type; expected one of {', '.join(_TYPES)}")
    return _TYPES[name]


def parse_post(text: str, shape: Shape, layout: str | Layout) -> tuple[PostOp, ...]:
    """A chain such as `add:f32:per_oc+relu`, for a result of this shape and layout. Arrays are given by a `Desc`."""
    chain = []
    for step in text.split("+") if text else ():
        name, *fields = step.split(":")
        try:
            chain.append(_post_op(name, fields, shape, layout))
        except ValueError as error:
            raise ValueError(f"post-op {excerpt(step)}: {error}") from None
    return tuple(chain)


def _post_op(name: str, fields: Sequence[str], shape: Shape, layout: str | Layout) -> PostOp:
    if name not in _POST_OPS:
        raise ValueError(f"expected one of {', '.join(_POST_OPS)}")
    make = _POST_OPS[name]
    if name == "prelu":
        return post.prelu(_operand(f32, fields, shape, layout))
    if name in BINARY:
        if not fields:
            raise ValueError(f"expected {name}:TYPE[:MASK[:TAG]] or {name}:NUMBER")
        is_number = len(fields) == 1 and not fields[0][:1].isalpha()
        return PostOp(
            name, (_number(*fields) if is_number else _operand(parse_type(fields[0]), fields[1:], shape, layout),)
        )

    parameters = inspect.signature(make).parameters
    names = ["scale", "exponent"] if name == "pow" else list(parameters)  # in benchdnn's order
    given = dict(zip(names, map(_number, fields), strict=False))
    if len(fields) > len(names) or any(p.default is p.empty and p.name not in given for p in parameters.values()):
        raise ValueError(f"expected {':'.join([name, *map(str.upper, names)])}")
    return make(**given)  # type: ignore[no-any-return]


def _operand(dtype: DataType, fields: Sequence[str], shape: Shape, layout: str | Layout) -> Desc:
    """Without a tag, an operand as large as the result has its layout."""
    mask, *tags = fields or ["common"]
    if len(tags) > 1 or not (mask in _MASKS or mask.isdecimal()):
        raise ValueError(f"expected MASK[:TAG], where MASK is a number or one of {', '.join(_MASKS)}")
    bits = _MASKS[mask] if mask in _MASKS else int(mask)
    sizes = tuple(size if bits >> axis & 1 else 1 for axis, size in enumerate(shape))
    return Desc(sizes, dtype, tags[0] if tags else layout if sizes == shape else None)


def _number(text: str) -> Number:
    try:
        return int(text) if text.removeprefix("-").isdecimal() else float(text)
    except ValueError:
        raise ValueError(f"{excerpt(text)} is not a number") from None
