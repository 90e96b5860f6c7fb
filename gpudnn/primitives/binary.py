"""Binary operations and post-op chains on their own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gpudnn.descriptors.attributes import Number, PostOp, plain
from gpudnn.descriptors.desc import Desc, broadcast_shapes
from gpudnn.kernels.epilogue.epilogue import Scaled
from gpudnn.kernels.epilogue.output import Link
from gpudnn.kernels.math.ops import BINARY, OPS
from gpudnn.planning import elementwise
from gpudnn.primitives.base import Primitive, describe_numbers


class Binary(Primitive):
    """`dnn.binary` as a primitive. Call it with `a=`, `b=` (unless they are numbers), `dst=` and perhaps `scales=`."""

    implementations = elementwise.IMPLEMENTATIONS

    def __init__(
        self,
        engine: Any,
        op: str,
        a: Desc | Number,
        b: Desc | Number,
        *,
        scales: Sequence[Desc | Number | None] | None = None,
        post: Sequence[PostOp] = (),
        dtype: Any = None,
        layout: str | None = None,
        dst: Desc | None = None,
        impl: str | None = None,
    ) -> None:
        super().__init__(engine)
        if not isinstance(op, str) or op not in BINARY:
            raise ValueError(f"{op!r} is not a binary op; expected one of {', '.join(BINARY)}")
        given = {"a": plain(a), "b": plain(b)}
        shapes = [() if isinstance(x, Number) else self._tensor(name, x).shape for name, x in given.items()]
        if not self.descs:
            raise TypeError(f"binary needs an array, got the numbers {a} and {b}")
        shape = broadcast_shapes(*shapes)
        if shape is None:
            raise ValueError(f"a {shapes[0]} and b {shapes[1]} do not broadcast together")
        usual = next((desc.layout for desc in self.descs.values() if desc.shape == shape), None)
        first, second = (self._operand(name, x, shape) for name, x in given.items())

        self._numbers = {"scales": None if scales is None else describe_numbers("scales", scales, {})}
        first_scale, second_scale = (self._scale(*pair) for pair in enumerate(self._numbers["scales"] or (None, None)))
        if isinstance(first, Number) and isinstance(first_scale, Number):
            first, first_scale = first * first_scale, None
        links = [] if first_scale is None else [Link(OPS["mul"], (first_scale,))]
        links.append(Link(BINARY[op], (second if second_scale is None else Scaled(second, second_scale),)))
        output = self._output(first, [*links, *self._post_links(post, shape)], shape, usual, (dtype, layout, dst))
        self._select(output, impl)

    def _scale(self, position: int, scale: Desc | Number | None) -> Any:
        if scale is None or isinstance(scale, Number):
            return scale
        if scale.size != 1:
            raise ValueError(f"scales[{position}] has shape {scale.shape}; expected one value")
        return self._tensor(f"scales[{position}]", scale).arranged()


class Eltwise(Primitive):
    """`dnn.eltwise` as a primitive. Call it with `src=` and `dst=`."""

    implementations = elementwise.IMPLEMENTATIONS

    def __init__(
        self,
        engine: Any,
        src: Desc,
        post: Sequence[PostOp] = (),
        *,
        dtype: Any = None,
        layout: str | None = None,
        dst: Desc | None = None,
        impl: str | None = None,
    ) -> None:
        super().__init__(engine)
        source = self._tensor("src", src)
        links = self._post_links(post, src.shape)
        self._select(self._output(source, links, src.shape, src.layout, (dtype, layout, dst)), impl)
