"""`Op`: an operation as a value, before it is planned."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, ClassVar, TypeVar

from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.numbers import Number
from gpudnn.descriptors.types import DataType
from gpudnn.kernels.epilogue.output import Output
from gpudnn.ops.chain import Chain, Fused
from gpudnn.ops.operands import exactly, frozen, map_operands

AnyOp = TypeVar("AnyOp", bound="Op")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Op:
    """Its fields are its function's arguments, with a `Desc` for each array, and `dst` for `out`.

    Making one checks them, so an invalid one cannot exist. A subclass lists its own fields, and writes `infer`.
    """

    name: ClassVar[str]  # of its function, and of its reference
    operands: ClassVar[tuple[str, ...]]  # the fields that hold tensors and numbers, which each call supplies
    results: ClassVar[tuple[str, ...]] = ("dst",)  # the tensors that it may write
    channel_axis: ClassVar[int] = 1  # that 1-D scales and prelu weights run along

    dtype: Any = None
    layout: Any = None
    dst: Desc | None = None
    has_f64: bool = True  # False keeps f64 out of a result's type, unless an input has it
    fused: Fused | None = None  # what a graph has fused into its epilogue
    constants: tuple[str, ...] = ()  # the tensors that a graph knows never to change, and so packs only once

    def __post_init__(self) -> None:
        own = vars(self)
        for name in [field.name for field in fields(self) if field.name != "fused"]:
            is_operand = name in self.operands
            own[name] = map_operands(name, own[name], lambda _, x: x) if is_operand else frozen(own[name])
        own["_chain"] = chain = Chain((self.dtype, self.layout, self.dst), self.has_f64, self.fused, self.channel_axis)
        own["problem"] = self.infer(chain)

    def infer(self, chain: Chain) -> Any:
        """Check the arguments, declare each tensor to `chain`, and return the problem that implementations take."""
        raise NotImplementedError

    # What `infer` found.

    problem: ClassVar[Any]
    _chain: ClassVar[Chain]

    @property
    def tensors(self) -> Mapping[str, Desc]:
        """By name, every tensor that a call supplies, the results included."""
        return self._chain.tensors

    @property
    def output(self) -> Output:
        """The epilogue, in the shape of the result."""
        return self._chain.output

    @property
    def inferred_type(self) -> DataType:
        """That the result has unless the caller names one."""
        return self._chain.inferred_type

    @cached_property
    def outputs(self) -> tuple[str, ...]:
        more = (operand.name for operand in self.output.more_dsts)
        return (*(name for name in self.results if name in self.tensors), *more)

    @cached_property
    def reads_dst(self) -> bool:
        return any(operand.name == "dst" for operand in self.output.inputs)

    @cached_property
    def pointwise(self) -> frozenset[str]:
        """The inputs that are read only where, and just before, `dst` is written. So they may be the same memory."""
        dst = self.output.dst
        return frozenset(x.name for x in self.output.inputs if x.axes == dst.axes and x.dtype.bits == dst.dtype.bits)

    @property
    def free(self) -> tuple[str, ...]:
        """The tensors whose layout a plan may choose."""
        return ()

    @property
    def index_bounds(self) -> Mapping[str, int]:
        """The tensors whose values index an axis, with its size. A call checks them first."""
        return {}

    @property
    def inner_rounding(self) -> float:
        """The relative error that a step before the last may leave, if it can be rounded as the result is."""
        return 0

    def settled(self, chosen: Mapping[str, Desc]) -> Mapping[str, Desc]:
        """`tensors`, with the layouts that a plan chose."""
        return self.tensors

    # Its arguments.

    @cached_property
    def arguments(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def map_operands(self, visit: Callable[[str, Any], Any]) -> dict[str, Any]:
        """The arguments that hold operands, with `visit(name, operand)` in place of each."""
        return {name: map_operands(name, getattr(self, name), visit) for name in self.operands}

    @cached_property
    def numbers(self) -> dict[str, Number]:
        """By name. A plan depends only on their classes."""
        found: dict[str, Any] = {}
        self.map_operands(found.setdefault)
        return {name: operand for name, operand in found.items() if isinstance(operand, Number)}

    def with_operands(self: AnyOp, operands: Mapping[str, Desc | Number], **changes: Any) -> AnyOp:
        """The same with other numbers, or with tensors that lie otherwise in memory."""
        changes = self.map_operands(operands.get) | changes
        if "dst" in operands:
            changes = {"dtype": None, "layout": None, "dst": operands["dst"]} | changes
        return replace(self, **changes)

    @cached_property
    def _key(self) -> Any:
        return type(self), exactly(tuple(self.arguments.values()))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Op) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={desc}' for name, desc in self.tensors.items())})"
