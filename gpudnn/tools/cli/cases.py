"""`Case`: a problem joined to the options, which makes it one call of one of gpudnn's functions."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any, NamedTuple

import gpudnn as dnn
from gpudnn.descriptors.attributes import PostOp
from gpudnn.descriptors.desc import Desc, Shape
from gpudnn.descriptors.tags import Layout, channels_first, channels_last, parse_tag
from gpudnn.descriptors.types import DataType, f32, s8, s32, s64, u8
from gpudnn.descriptors.window import Window
from gpudnn.kernels.math.ops import BINARY
from gpudnn.planning.primitive import Primitive
from gpudnn.tools.cli.attributes import parse_post, parse_type
from gpudnn.tools.cli.problem_files import Problem, ShapeProblem, read_problems
from gpudnn.tools.cli.suites import DEFAULTS
from gpudnn.tools.notation import BinaryProblem, ConvProblem, PoolProblem

_FORWARD = ("FWD_I", "FWD_D", "FWD_B")
DIRECTIONS = {
    "conv": (*_FORWARD, "BWD_D", "BWD_W", "BWD_WB"),
    "pool": (*_FORWARD, "BWD_D"),
    "binary": _FORWARD,
    "eltwise": (*_FORWARD, "BWD_D"),
    "reorder": _FORWARD,
}
_POOLINGS = {"max": {}, "avg_p": {"count_include_pad": True}, "avg_np": {"count_include_pad": False}}
_KINDS = {ConvProblem: "conv", PoolProblem: "pool", BinaryProblem: "binary"}


@dataclass(frozen=True)
class Case:
    problem: Problem
    function: str  # its name in gpudnn, and in gpudnn.reference
    inputs: dict[str, Desc]
    arguments: dict[str, Any]  # what else defines the result, but for `post`
    post: tuple[PostOp, ...] = ()
    settings: dict[str, Any] = field(default_factory=dict)  # the keywords that the reference has no use for
    flops: int = 0  # of a convolution; the others are judged by the bytes that they move

    @property
    def label(self) -> str:
        return self.problem.name or str(self.problem)

    @property
    def operands(self) -> dict[str, Desc]:
        """The arrays of the post-ops."""
        return {f"post[{i}]": x for i, op in enumerate(self.post) for x in op.operands if isinstance(x, Desc)}

    def chain(self, arrays: Mapping[str, Any]) -> list[PostOp]:
        """The post-ops, each with its array in place of a `Desc`."""
        found = {name: (arrays[name],) for name in self.operands}
        return [op._replace(operands=found.get(f"post[{i}]", op.operands)) for i, op in enumerate(self.post)]

    def keywords(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        """What the function and the reference both take, or the primitive if `arrays` holds descriptors."""
        post = {"post": self.chain(arrays)} if self.post else {}
        return {**{name: arrays[name] for name in self.inputs}, **self.arguments, **post}

    def primitive(self, engine: dnn.Engine) -> Primitive:
        kind = getattr(dnn, self.function.title().replace("_", "").replace("Conv", "Convolution"))
        return kind(engine, **self.keywords(self.inputs | self.operands), **self.settings)  # type: ignore[no-any-return]


def read_cases(options: Namespace) -> list[Case]:
    """The problems that the command names, or else the built-in ones that its options suit."""
    words = list(options.problems)
    kind: Any = words.pop(0) if words and words[0] in DIRECTIONS else None
    if not words:
        kinds = [kind] if kind else _suited_kinds(options)
        words = [word for each in kinds for word in DEFAULTS[options.command][each]]
    problems = read_problems(words, kind)
    if not problems:
        raise ValueError(f"there are no problems in {', '.join(words)}")
    return [_case(_resized(problem, options), kind or _KINDS[type(problem)], options) for problem in problems]


def _suited_kinds(options: Namespace) -> list[str]:
    if options.alg:
        return ["pool" if options.alg in _POOLINGS else "binary" if options.alg in BINARY else "eltwise"]
    return [kind for kind in _KINDS.values() if options.dir in DIRECTIONS[kind]]


def _resized(problem: Problem, options: Namespace) -> Problem:
    most = options.max_size

    def window(old: Window) -> Window:
        """It loses whole strides, and so keeps its padding."""
        strides = min(-((most - old.size) // old.stride), old.outputs - 1, (old.size - 1) // old.stride) if most else 0
        return replace(old, size=old.size - max(strides, 0) * old.stride)

    def shape(old: Shape, batch: int) -> Shape:
        first = options.mb if options.mb and old[0] == batch else old[0]
        return (first, *old[1:2], *(min(size, most or size) for size in old[2:]))

    if isinstance(problem, ShapeProblem):
        return ShapeProblem(shape(problem.shape, problem.shape[0]))
    if isinstance(problem, BinaryProblem):
        return replace(problem, a=shape(problem.a, problem.dst[0]), b=shape(problem.b, problem.dst[0]))
    return replace(problem, batch=options.mb or problem.batch, windows=tuple(map(window, problem.windows)))


def _case(problem: Problem, kind: str, options: Namespace) -> Case:
    try:
        if options.dir not in DIRECTIONS[kind]:
            raise ValueError(f"{kind} has no direction {options.dir}")
        if options.alg and kind in ("conv", "reorder"):
            raise ValueError(f"{kind} takes no --alg")
        if options.post and (kind == "reorder" or (kind != "eltwise" and options.dir not in _FORWARD)):
            raise ValueError("reorder and the backward passes take no --post")
        case: Case = _BUILDERS[kind](problem, options)
    except ValueError as error:
        raise ValueError(f"{problem}: {error}") from None
    settings = {**case.settings, "impl": options.impl}
    return replace(case, settings={name: value for name, value in settings.items() if value is not None})


class _Format(NamedTuple):
    """A tensor's type and layout. A result has no type until one is asked for."""

    dtype: DataType | None
    layout: str

    def desc(self, shape: Shape, dtype: DataType | None = f32) -> Desc:
        return Desc(shape, self.dtype or dtype, self.layout)


def _is_mixed(option: str | None) -> bool:
    """Whether `--dtype` or `--layout` has a value for each tensor."""
    return ":" in (option or "")


def _formats(options: Namespace, inputs: int, usual: Layout) -> list[_Format]:
    """For each input, and then for the result."""

    def spread(option: str, text: str) -> list[str]:
        values = text.split(":")
        if len(values) > inputs + 1:
            raise ValueError(
                f"--{option} {text} has {len(values)} parts; expected one for each of {inputs + 1} tensors"
            )
        return values * inputs if len(values) == 1 else values

    types = [*map(parse_type, spread("dtype", options.dtype or "f32")), None]
    layouts = spread("layout", options.layout or str(usual))
    return [_Format(*pair) for pair in zip(types[: inputs + 1], [*layouts, layouts[0]], strict=False)]


def _conv(problem: ConvProblem, options: Namespace) -> Case:
    rank = len(problem.src)
    src, weights, dst = _formats(options, 2, channels_last(rank))
    if src.dtype is u8 and not _is_mixed(options.dtype):
        weights = weights._replace(dtype=s8)
    if not _is_mixed(options.layout):
        is_packed = options.command == "bench" and options.call == "primitive" and not options.dir.startswith("BWD_W")
        weights = weights._replace(layout="any" if is_packed else _plain_weights(problem, src.layout))
    x, w, dy = src.desc(problem.src), weights.desc(problem.weights), dst.desc(problem.dst, src.dtype)
    arguments = {**_geometry(problem), "groups": problem.groups}
    flops = 2 * dy.size * prod(problem.weights[1 - rank :])

    def case(function: str, inputs: dict[str, Desc], result: _Format, post: str = "", **shape: Shape) -> Case:
        chain, settings = parse_post(post, problem.dst, dst.layout), {**result._asdict(), "math": options.math}
        return Case(problem, function, inputs, arguments | shape, chain, settings, flops)

    if options.dir == "BWD_D":
        return case("conv_backward_data", {"diff_dst": dy, "weights": w}, src, src_shape=x.shape)
    if options.dir in ("BWD_W", "BWD_WB"):
        found = case("conv_backward_weights", {"src": x, "diff_dst": dy}, weights, weights_shape=w.shape)
        return replace(found, settings={**found.settings, "with_bias": options.dir == "BWD_WB"})
    bias = Desc(problem.dst[1:2], s32 if not x.dtype.is_float else x.dtype if x.dtype.bits > 8 else f32)
    return case(
        "conv", {"src": x, "weights": w} | ({"bias": bias} if options.dir == "FWD_B" else {}), dst, options.post
    )


def _plain_weights(problem: ConvProblem, src_layout: str) -> str:
    """As in torch, the weights have their input channels last if the source has."""
    order, rank = list(range(len(problem.weights))), len(problem.src)
    if parse_tag(src_layout, rank) == channels_last(rank):
        order.append(order.pop(1 - rank))
    return str(Layout(tuple(order)))


def _pool(problem: PoolProblem, options: Namespace) -> Case:
    algorithm = options.alg or "max"
    if algorithm not in _POOLINGS:
        raise ValueError(f"--alg {algorithm} is not a pooling; expected one of {', '.join(_POOLINGS)}")
    src, dst = _formats(options, 1, channels_last(len(problem.src)))
    function, arguments = (
        f"{algorithm[:3]}_pool",
        {"kernel": problem.kernel, **_geometry(problem), **_POOLINGS[algorithm]},
    )
    if options.dir == "BWD_D":
        dy = dst.desc(problem.dst, src.dtype)
        inputs = {"diff_dst": dy} | ({"indices": dy.dense(s64)} if algorithm == "max" else {})
        return Case(problem, f"{function}_backward", inputs, {**arguments, "src_shape": problem.src}, (), src._asdict())
    if (options.dir, algorithm) == ("FWD_D", "max"):
        arguments["return_indices"] = True
    post = parse_post(options.post, problem.dst, dst.layout)
    return Case(problem, function, {"src": src.desc(problem.src)}, arguments, post, dst._asdict())


def _geometry(problem: ConvProblem | PoolProblem) -> dict[str, Any]:
    return {"stride": problem.stride, "padding": problem.padding, "dilation": problem.dilation}


def _binary(problem: BinaryProblem, options: Namespace) -> Case:
    a, b, dst = _formats(options, 2, channels_first(len(problem.a)))
    inputs, post = {"a": a.desc(problem.a), "b": b.desc(problem.b)}, parse_post(options.post, problem.dst, dst.layout)
    return Case(problem, "binary", inputs, {"op": options.alg or "add"}, post, dst._asdict())


def _eltwise(problem: ShapeProblem, options: Namespace) -> Case:
    src, dst = _formats(options, 1, channels_first(len(problem.shape)))
    chain = "+".join(filter(None, [options.alg, options.post])) or "gelu_erf"
    x, post = src.desc(problem.shape), parse_post(chain, problem.shape, dst.layout)
    if options.dir != "BWD_D":
        return Case(problem, "eltwise", {"src": x}, {}, post, dst._asdict())
    if len(post) > 1:
        raise ValueError(f"the backward pass takes one op, got {chain}")
    inputs = {"diff_dst": dst.desc(problem.shape, src.dtype), "src": x}
    return Case(problem, "eltwise_backward", inputs, {"op": post[0]}, (), src._asdict())


def _reorder(problem: ShapeProblem, options: Namespace) -> Case:
    rank = len(problem.shape)
    src, dst = _formats(options, 1, channels_first(rank))
    if not options.layout and not options.dtype:
        dst = dst._replace(layout=str(channels_last(rank)))
    return Case(problem, "reorder", {"src": src.desc(problem.shape)}, {}, (), dst._asdict())


_BUILDERS: dict[str, Any] = {"conv": _conv, "pool": _pool, "binary": _binary, "eltwise": _eltwise, "reorder": _reorder}
