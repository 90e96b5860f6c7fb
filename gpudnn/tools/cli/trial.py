"""`Trial`: random data for a case, and the verdict on what was computed from it."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from gpudnn import ops, reference
from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.types import UNSIGNED, boolean, e8m0, f32, f64
from gpudnn.planning.primitive import Primitive
from gpudnn.reference.comparison import FAST_MATH_TOLERANCE
from gpudnn.reference.values import Array
from gpudnn.runtime.arrays import Library, Tensor, inspect, read_bytes, to_numpy
from gpudnn.runtime.engine import Engine
from gpudnn.tools.cli.cases import Case
from gpudnn.tools.expecting import expected

_SAMPLED_FROM = 2**20  # elements
_MOST_ELEMENTS = 2**29  # the reference holds them several times over, in float64
_MOST_BYTES = 2**35
_TOLERATED_TERMS = 10_000  # by `reference.tolerance`, in one sum
# These turn rounding noise into a different answer, so they get data whose sums are exact.
_SENSITIVE = frozenset(["ge", "gt", "le", "lt", "eq", "ne", "round", "div", "log", "sqrt", "pow"])


def sampled_tensors(case: Case) -> set[str]:
    """Those whose batch is large, and can be made of three entries: its first, its last, and one for all between."""
    batched = {name: case.op.tensors[name] for name in case.kind.batched(case.op)}
    has_input = not batched.keys().isdisjoint([next(iter(case.op.tensors))])
    is_large = sum(desc.size for desc in batched.values()) >= _SAMPLED_FROM
    are_apart = all(
        x.rank > 1 and x.shape[0] > 3 and x.is_dense and x.layout.order[0] == 0 and x.tile[0] == 1 and x.dtype.bits >= 8
        for x in batched.values()
    )
    return set(batched) if has_input and is_large and are_apart else set()


def check_size(case: Case, may_sample: bool) -> None:
    sampled, tensors = sampled_tensors(case) if may_sample else (), case.op.tensors
    elements = sum(x.size // x.shape[0] * 3 if name in sampled else x.size for name, x in tensors.items())
    if elements > _MOST_ELEMENTS or sum(desc.nbytes for desc in tensors.values()) > _MOST_BYTES:
        elements = sum(desc.span[1] - desc.span[0] for desc in tensors.values())
        raise ValueError(f"it has {elements:,} elements, too many to check; try --mb or --max-size")


class Trial:
    """With `may_sample`, only three entries of a large batch are computed by the reference, and read back."""

    def __init__(self, case: Case, primitive: Primitive, may_sample: bool) -> None:
        self.case, self.primitive, self._op = case, primitive, primitive.op
        self._results = {name: primitive.descs[name] for name in self._op.outputs}
        self._descs = {name: self._op.tensors[name] for name in case.inputs}
        if self._op.reads_dst:
            self._descs["dst"] = primitive.dst
        self._sampled = sampled_tensors(case) if may_sample else set()
        self._batch = max((self._op.tensors[name].shape[0] for name in self._sampled), default=0)
        self._terms = case.flops // 2 // max(primitive.dst.size, 1)  # in each sum of products
        self._random = np.random.default_rng(0)
        self._values = {name: self._draw(name, self._drawn(name, desc)) for name, desc in self._descs.items()}
        self._contents = {name: self._content(name) for name in self._descs}
        self._wanted = self._reference()

    @property
    def traffic(self) -> int:
        """The bytes of each input read once, and of each result written once."""
        return self.case.kind.traffic(self._op, [*self._descs.values(), *self._results.values()])

    def inputs(self, engine: Engine, library: Library) -> dict[str, Any]:
        """New copies. For a sum post-op, `dst` holds what the destination does before the call."""
        return {name: library.upload(engine, Tensor(self._descs[name], data)) for name, data in self._contents.items()}

    def outputs(self, engine: Engine, library: Library) -> dict[str, Any]:
        """New destinations, poisoned so that an element which is never written cannot pass."""
        found = {}
        for name, desc in self._results.items():
            if name == "dst" and (self._op.reads_dst or self.case.is_in_place):
                content = self._contents[name if self._op.reads_dst else next(iter(self._op.tensors))]
            else:
                content = np.full(desc.nbytes, 0xFF if desc.dtype.is_float else 0xA5, np.uint8)
            found[name] = library.upload(engine, Tensor(desc, content))
        return found

    def error(self, results: Any) -> float:
        """The worst error in one result, or in a tuple of them."""
        got = results if isinstance(results, tuple) else (results,)
        return max(map(self._error, self._results, got[: len(self._results)]))  # a peer's BWD_W has a bias too

    def tolerance(self, is_peer: bool = False) -> float:
        """A peer chooses its own algorithm, and may round after each post-op."""
        dtype = self.primitive.dst.dtype
        if is_peer:
            return max(FAST_MATH_TOLERANCE, 2.0 ** (2 - dtype.mantissa) if dtype.is_float else 0)
        if self._op.arguments.get("math") == "fast":
            return FAST_MATH_TOLERANCE
        floats = [x.dtype for name, x in self.case.inputs.items() if x.dtype.is_float and not name.startswith("post")]
        computed_in = max(floats, key=lambda each: each.bits, default=f32)
        of_sums = max(map(reference.tolerance, (dtype, computed_in))) * max(1, self._terms / _TOLERATED_TERMS)
        return max(of_sums, self._op.inner_rounding)

    def _drawn(self, name: str, desc: Desc) -> Desc:
        """The part of a tensor that has values of its own."""
        return Desc((3, *desc.shape[1:]), desc.dtype, desc.layout) if name in self._sampled else desc

    def _draw(self, name: str, desc: Desc) -> Array:
        values = self.case.kind.special_values(self._op, name, desc, self._random)
        if values is None and "scale" in name:
            values = 2.0 ** self._random.integers(-2, 2, desc.shape)
        elif values is None and (name.endswith("zero_point") or desc.dtype is boolean):
            values = self._random.integers(0, 2 if desc.dtype is boolean else 8, desc.shape)
        elif values is None:
            values = self._ordinary_values(name, desc)
        is_signed = desc.dtype.kind != "unsigned" and desc.dtype is not e8m0
        values = values if is_signed else np.abs(values)
        return (
            values
            if values.dtype == desc.dtype.dtype and desc.dtype.is_native
            else reference.convert(values, desc.dtype)
        )

    def _ordinary_values(self, name: str, desc: Desc) -> Array:
        values = self._random.standard_normal(desc.shape, np.float64 if desc.dtype is f64 else np.float32)
        steps = {self._op.arguments.get("op"), *(step.name for step in self._op.arguments.get("post", ()))}
        if _SENSITIVE & steps:
            values = (np.floor(4 * values) + 0.5) / 4
        is_weights = self._terms and name in ("weights", "b")
        if not desc.dtype.is_float:
            values *= 2 if is_weights or desc.dtype.bits == 4 else 16
        elif is_weights and desc.dtype.bits > 8:  # a power of two that brings the sums near 1
            values /= 2 ** (self._terms.bit_length() // 2)
        return np.asarray(values)

    def _content(self, name: str) -> Array:
        desc, values = self._drawn(name, self._descs[name]), self._values[name]
        if desc.is_native and desc.is_dense:  # much sooner than by the reference's table of offsets
            content = np.ascontiguousarray(values.transpose(desc.layout.order)).reshape(-1).view(np.uint8)
        else:
            content = reference.pack(values, desc)
        if isinstance(self._op, ops.ZeroPad):
            content = content | ~_data_bits(desc)
        return content.reshape(3, -1).repeat(self._repeats, axis=0).ravel() if name in self._sampled else content

    @property
    def _repeats(self) -> tuple[int, int, int]:
        return 1, self._batch - 2, 1

    def _reference(self) -> dict[str, Array]:
        values, changes = dict(self._values), dict[str, Any]()
        if self._sampled and "src_shape" in self._op.arguments:
            changes["src_shape"] = (3, *self._op.arguments["src_shape"][1:])
        if self._sampled and "dst" not in self._sampled:  # a sum over the batch
            values["diff_dst"] = (values["diff_dst"].astype(float).T * self._repeats).T
        return expected(self._op, values, **changes)

    def _error(self, name: str, array: Any) -> float:
        desc, wanted, checked = self._results[name], self._wanted[name], [0, self._batch // 2, self._batch - 1]
        if name not in self._sampled:
            got = to_numpy(array)
        elif isinstance(array, Tensor):
            got = to_numpy(array)[checked]
        else:
            got = np.stack([to_numpy(array[entry]) for entry in checked])
        is_padded = desc.padded_shape != desc.shape and desc.is_dense and name not in self._sampled
        if is_padded and (read_bytes(inspect(array)) & ~_data_bits(desc)).any():
            return math.inf
        return reference.error(got.reshape(wanted.shape), wanted, desc.dtype)  # a peer's weights have no group axis


def _data_bits(desc: Desc) -> Array:
    """A tensor's bytes, with the bits of its elements set, and those of its padding clear."""
    unsigned = UNSIGNED[desc.dtype.bits]
    return reference.pack(np.full(desc.shape, unsigned.highest, unsigned.dtype), desc.with_type(unsigned))
