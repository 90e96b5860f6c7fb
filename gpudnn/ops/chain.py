"""`Chain`: collects an operation's tensors and its elementwise steps, infers the result, and lowers it all."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

from gpudnn.descriptors.attributes import PostOp
from gpudnn.descriptors.desc import Desc, Shape, broadcast_shapes
from gpudnn.descriptors.expression import Builder, Built, Expression, Node
from gpudnn.descriptors.limits import MAX_POST_OPS
from gpudnn.descriptors.numbers import Number, integer_bits
from gpudnn.descriptors.tags import Layout, channels_last
from gpudnn.descriptors.types import DataType, as_type, boolean, f32, f64, promote, s64, s128, s256
from gpudnn.kernels.epilogue.output import Output
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.math.ops import OPS
from gpudnn.ops import results
from gpudnn.ops.arithmetic import Lowering, Term, integer_bound
from gpudnn.ops.operands import operand_name

_F32_BITS = 24  # of an integer that an f32 holds


class Placed(NamedTuple):
    """A tensor whose first element lies `skew` elements past an aligned address."""

    desc: Desc
    skew: int = 0


class Fused(NamedTuple):
    """An expression whose types are settled, with a `Placed` for each tensor, and where its results go."""

    built: Built
    dsts: tuple[Placed, ...]


def has_more_digits_than_f32(dtype: DataType) -> bool:
    return dtype is f64 or (not dtype.is_float and dtype.bits > _F32_BITS)


class Chain:
    """An op's `infer` declares its tensors, applies steps to terms, and calls `finish`."""

    output: Output
    inferred_type: DataType

    def __init__(self, request: tuple[Any, Any, Any], has_f64: bool, fused: Fused | None, channel_axis: int) -> None:
        """`request` is the caller's dtype, layout and dst."""
        self._request, self.has_f64, self._fused, self._channel_axis = request, has_f64, fused, channel_axis
        self.tensors: dict[str, Desc] = {}
        self.is_quantized = False
        self._terms: list[Term] = []
        self._has_wide_input = False

    # Tensors.

    def tensor(self, name: str, desc: Any, usual: Layout | None = None) -> Operand:
        """Declare one. If its layout is "any", it gets the `usual` one."""
        if not isinstance(desc, Desc):
            hint = "; dnn.describe(array) gives an array's" if hasattr(desc, "shape") else ""
            raise TypeError(f"{name} must be an array, or a Desc for a primitive; got {type(desc).__name__}{hint}")
        self.tensors[name] = Desc(desc.shape, desc.dtype, usual) if desc.is_any else desc
        return Operand.of(name, self.tensors[name])

    def image(self, name: str, desc: Any) -> Operand:
        """Declare a tensor that is channels-last if its layout is "any"."""
        return self.tensor(name, desc, channels_last(getattr(desc, "rank", 0)))

    def broadcasting(self, name: str, desc: Any, shape: Shape, is_per_channel: bool = False) -> Operand:
        """Declare a tensor that broadcasts to `shape`."""
        operand = self.tensor(name, desc)
        if is_per_channel and operand.size == 1:
            operand = operand.arranged()
        elif is_per_channel and operand.rank == 1 and shape:
            axis = min(self._channel_axis, len(shape) - 1) % len(shape)
            if operand.size != shape[axis]:
                raise ValueError(
                    f"{name} has {operand.size} values; expected 1, or one for each of {shape[axis]} channels"
                )
            operand = operand.arranged(0, *[()] * (len(shape) - 1 - axis))
        if broadcast_shapes(operand.shape, shape) != shape:
            raise ValueError(f"{name} has shape {desc.shape}; expected one that broadcasts to {shape}")
        return operand

    def placed(self, name: str, tensor: Placed) -> Operand:
        return replace(self.tensor(name, tensor.desc), skew=tensor.skew)

    def with_operands(self, prefix: str, built: Built) -> Built:
        """Declare the tensors of an expression that a graph has made."""
        return built._replace(tensors=tuple(self.placed(f"{prefix}[{i}]", x) for i, x in enumerate(built.tensors)))

    @property
    def requested_type(self) -> DataType | None:
        dtype, _, dst = self._request
        return dst.dtype if isinstance(dst, Desc) else None if dtype is None else as_type(dtype)

    # Terms.

    def _add(self, term: Term) -> Term:
        self._terms.append(term)
        return term

    def load(self, operand: Operand, is_typed: bool = True) -> Term:
        """An operand that is not typed takes no part in promotion, as the arrays of a `Quant` do not."""
        dtype = operand.dtype
        self._has_wide_input |= is_typed and has_more_digits_than_f32(dtype)
        return self._add(Term("tensor", (), dtype if is_typed else None, integer_bound(dtype), dtype, operand))

    def number(self, name: str | None, number: Number) -> Term:
        bound = 2 ** integer_bits(number) - 1 if isinstance(number, int) else None
        return self._add(Term("number", bound=bound, leaf=number, name=name))

    def operand(self, name: str, given: Any, shape: Shape, is_per_channel: bool = False, is_typed: bool = True) -> Term:
        """A number, or a tensor that broadcasts to `shape`."""
        if isinstance(given, Number):
            return self.number(name, given)
        return self.load(self.broadcasting(name, given, shape, is_per_channel), is_typed)

    def computed(self, dtype: DataType, *inputs: DataType, bound: int | None = None) -> Term:
        """The kernel's own result from `inputs` of these types. `bound` is for an exact integer."""
        self._has_wide_input |= any(map(has_more_digits_than_f32, inputs))
        held_by = dtype if bound is None and not dtype.is_float else None
        return self._add(Term("computed", (), dtype, bound if held_by is None else integer_bound(dtype), held_by))

    def apply(self, op: str, *operands: Term, is_fractional: bool = False) -> Term:
        """A step. It is exact if the op can be, and all of its operands are."""
        values = operands[1:] if op == "where" else operands
        rule, is_predicate, bounds = OPS[op].bound, OPS[op].is_predicate, [x.bound for x in values]
        is_exact = rule is not None and not is_fractional and None not in bounds
        bound = 1 if is_predicate else min(rule(*bounds), s128.highest) if rule and is_exact else None
        if rule and is_exact and not is_predicate and max(x or 0 for x in bounds) > s128.highest:
            is_exact = rule(*bounds) <= s256.highest  # a sum of 64-bit products, which must not saturate at 128 bits
            bound = rule(*bounds) if is_exact else None
        numbers = [x for x in values if x.op == "number" and type(x.leaf) is int]
        self._has_wide_input |= is_exact and any(integer_bits(x.leaf) > _F32_BITS for x in numbers)
        dtype = self.promoted([x.dtype for x in values])
        if dtype and not dtype.is_float and not is_exact:
            dtype = f32
        elif dtype is boolean and numbers and not is_predicate:
            dtype = s64
        return self._add(Term(op, operands, dtype, bound))

    def scaled(self, term: Term, scale: Term) -> Term:
        """A product whose type is that of its tensors, until it meets the other operand of a binary op."""
        product = self.apply("mul", term, scale)
        if product.bound is None:
            self._terms[-1] = replace(product, dtype=self.promoted([term.dtype, scale.dtype]))
        return self._terms[-1]

    def promoted(self, dtypes: Sequence[DataType | None]) -> DataType | None:
        typed = [dtype for dtype in dtypes if dtype]
        promoted = reduce(promote, typed) if typed else None
        return f32 if promoted is f64 and not self.has_f64 and f64 not in typed else promoted

    def post(self, x: Term, post: Any, shape: Shape) -> Term:
        if not isinstance(post, tuple):
            raise TypeError(f"post must be a list like [dnn.post.relu()], got {post!r}")
        if len(post) > MAX_POST_OPS:
            raise ValueError(f"a chain has at most {MAX_POST_OPS} post-ops, got {len(post)}")
        for name, op in ((f"post[{position}]", op) for position, op in enumerate(post)):
            if not isinstance(op, PostOp):
                raise TypeError(f"{name} must be made by a call like dnn.post.relu(), got {op!r}")
            if op.name not in OPS and not op.formula:
                raise ValueError(f"{name} is {op.name!r}; expected one of {', '.join(OPS)}")
            operands = self.post_operands(name, op, shape)
            if op.name == "sum":  # the destination is not settled yet, so its type is taken to be the inferred one
                old = self.requested_type or x.dtype or f32
                operands.insert(0, self._add(Term("tensor", (), None, integer_bound(old), old)))
            x = self._custom(op.formula, [x, *operands]) if op.formula else self.apply(op.name, x, *operands)
        return x

    def post_operands(self, name: str, op: PostOp, shape: Shape) -> list[Term]:
        return [self.operand(operand_name(name, i), x, shape, op.name == "prelu") for i, x in enumerate(op.operands)]

    def _custom(self, formula: Expression, arguments: Sequence[Term]) -> Term:
        """All of its arithmetic is fractional, and so is its result."""

        def visit(node: Node, operands: list[Term]) -> Term:
            if isinstance(node.leaf, int):
                return arguments[node.leaf]
            if node.op == "constant":
                return self.number(None, node.number)
            return self.apply(node.op, *operands, is_fractional=not OPS[node.op].is_predicate)

        dtype = self.promoted([x.dtype for x in arguments])
        return self._add(Term("convert", tuple(formula.evaluate(visit)), dtype if dtype and dtype.is_float else f32))

    # The result.

    def finish(self, x: Term, shape: Shape, usual: Layout | None = None) -> Output:
        """Settle `dst`, which has the `usual` layout unless the caller names one, and lower the chain into it."""
        self.inferred_type = boolean if x.op in OPS and OPS[x.op].is_predicate else x.dtype or f32
        dst = self.tensor("dst", results.settle(shape, self.inferred_type, usual, *self._request))
        terms = self._terms[: self._terms.index(x) + 1]
        lowering = Lowering(terms, self._floating(dst.dtype), dst.dtype, lambda leaf: leaf or dst)
        if self._fused is not None:
            return self.finish_fused(lowering.builder, lowering.builder.apply("convert", dst.dtype, lowering.result))
        self.output = Output.of(lowering.builder.finish(lowering.result), dst)
        return self.output

    def finish_fused(self, builder: Builder, computed: int | None = None) -> Output:
        assert self._fused is not None
        found = builder.include(self.with_operands("fused", self._fused.built), computed)
        dsts = (self.placed(f"dst{i or ''}", dst) for i, dst in enumerate(self._fused.dsts))
        self.output = Output.of(builder.finish(*found), *dsts)
        self.inferred_type = self.output.dst.dtype
        return self.output

    def _floating(self, stored: DataType) -> DataType:
        """No step is less precise than an input or the result, but for the scaling into a quantized type."""
        if stored is f64 or any(term.dtype is f64 for term in self._terms):
            return f64
        is_wide = self._has_wide_input or (has_more_digits_than_f32(stored) and not self.is_quantized)
        return f64 if is_wide and self.has_f64 else f32
