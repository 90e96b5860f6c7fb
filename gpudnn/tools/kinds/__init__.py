"""The kinds of problem that `gpudnn compare` and `gpudnn bench` take, under the names of benchdnn's drivers.

A new primitive needs a `Kind` here, or a place in one. Its data, its reference and its timing then follow from its op.
"""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Mapping

from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.types import s64
from gpudnn.ops import Op
from gpudnn.planning.primitive import Primitive
from gpudnn.tools.kinds import attention, elementwise, pooling, products, reductions, shaping
from gpudnn.tools.kinds.kind import Kind
from gpudnn.tools.notation.attributes import spell_step

KINDS: dict[str, Kind] = {
    kind.name: kind()
    for kind in (
        *(products.ConvKind, products.DeconvKind, products.MatmulKind, pooling.PoolKind),
        *(elementwise.BinaryKind, elementwise.EltwiseKind, elementwise.ReorderKind, elementwise.ZeroPadKind),
        *(
            reductions.ReductionKind,
            reductions.SoftmaxKind,
            reductions.LayerNormKind,
            reductions.GroupNormKind,
            reductions.BatchNormKind,
        ),
        *(shaping.ConcatKind, shaping.PadKind, shaping.TakeKind, shaping.ResamplingKind),
        attention.AttentionKind,
    )
}
KIND_OF_OP = {op: kind for kind in KINDS.values() for op in kind.ops}


def spell(primitive: Primitive) -> str:
    """The `gpudnn compare` command for the same problem, with a comment on what it leaves out.

    Where there is no notation at all, it is the primitive's `repr`.
    """
    op = primitive.op
    is_from_a_graph = op.fused or op.arguments.get("prologue")
    if type(op) not in KIND_OF_OP or is_from_a_graph or not any(desc.rank for desc in primitive.descs.values()):
        return repr(primitive)
    try:
        words = _words(op, primitive.descs) + ["--impl", primitive.impl] * bool(primitive.forced_impl)
    except ValueError:
        return repr(primitive)
    omitted = ", ".join(_omissions(op, primitive.descs))
    return shlex.join(["gpudnn", "compare", *words]) + (f"  # without {omitted}" if omitted else "")


def _words(op: Op, descs: Mapping[str, Desc]) -> list[str]:
    problem, tensors, own, first_steps, other_kind = KIND_OF_OP[type(op)].spell(op, descs)
    steps = (step for step in (*first_steps, *op.arguments.get("post", ())) if not step.formula)
    options = {
        **own,
        "dtype": ":".join(desc.dtype.name for desc in tensors),
        "layout": ":".join(str(desc.layout) for desc in tensors),
        "post": "+".join(spell_step(step, tensors[-1].rank, op.channel_axis) for step in steps),
        "math": "fast" * (op.arguments.get("math") == "fast"),
    }
    pairs = ((f"--{name}", str(value)) for name, value in options.items() if value != "")
    return [other_kind or KIND_OF_OP[type(op)].name, str(problem), *(word for pair in pairs for word in pair)]


def _omissions(op: Op, descs: Mapping[str, Desc]) -> Iterator[str]:
    given = op.arguments
    yield from (name for name in ("quant", "scales") if given.get(name) is not None)
    if given.get("padding_mode", "zeros") != "zeros":
        yield "padding_mode"
    if given.get("ceil_mode") and given.get("count_include_pad"):
        yield "the divisor of ceil_mode"
    if any(step.formula for step in given.get("post", ())):
        yield "custom post-ops"
    if op.name == "take" and descs["indices"].dtype is not s64:
        yield "the type of indices"
    yield from (f"the strides of {name}" for name, desc in descs.items() if not desc.is_dense)
