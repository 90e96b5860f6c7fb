"""`Workload`: random data for a case, and the verdict on what was computed from it."""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np

from gpudnn import reference
from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.types import e8m0, f32
from gpudnn.planning.primitive import Primitive
from gpudnn.reference.values import Array
from gpudnn.runtime.arrays import Library, Tensor, to_numpy
from gpudnn.runtime.engine import Engine
from gpudnn.tools.cli.cases import Case

_SAMPLED_FROM = 2**20  # elements
_MOST_ELEMENTS = 2**29  # the reference holds them several times over, in float64
_LOOSE_TOLERANCE = 2.0**-8  # admits TF32, Winograd and FFT
_TOLERATED_TERMS = 10_000  # by `reference.tolerance`, in one sum
# These turn rounding noise into a different answer, so they get data whose sums are exact.
_SENSITIVE = frozenset(["ge", "gt", "le", "lt", "eq", "ne", "round", "div", "log", "sqrt", "pow"])


class Workload:
    """With `may_sample`, a large batch is made of three images: its first, its last, and one for all between.

    Only those three are computed by the reference, and read back from the device.
    """

    def __init__(self, case: Case, primitive: Primitive, may_sample: bool) -> None:
        self.case, self.primitive = case, primitive
        self._results = {name: primitive.descs[name] for name in primitive.op.outputs}
        self._descs = {name: desc.dense() for name, desc in (case.inputs | case.operands).items()}
        if primitive.op.reads_dst:
            self._descs["dst"] = primitive.dst
        self._sums_batch = case.function == "conv_backward_weights"
        self._batch = self._descs["src"].shape[0] if self._sums_batch else primitive.dst.shape[0]
        self._sampled = self._sampled_tensors() if may_sample else set()

        elements = sum(self._drawn(name, desc).size for name, desc in (self._descs | self._results).items())
        if elements > _MOST_ELEMENTS:
            raise ValueError(f"{case.label} has {elements:,} elements, too many to check; try --mb or --max-size")
        self._random = np.random.default_rng()
        self._values = {name: self._draw(name, self._drawn(name, desc)) for name, desc in self._descs.items()}
        self._contents = {name: self._content(name) for name in self._descs}
        self._wanted = self._reference()

    @property
    def traffic(self) -> int:
        """The bytes of each input read once, and of each result written once."""
        return sum(desc.nbytes for desc in (*self._descs.values(), *self._results.values()))

    def inputs(self, engine: Engine, library: Library) -> dict[str, Any]:
        """New copies. For a sum post-op, `dst` holds what the destination does before the call."""
        return {name: library.upload(engine, Tensor(self._descs[name], data)) for name, data in self._contents.items()}

    def outputs(self, engine: Engine, library: Library) -> dict[str, Any]:
        """New destinations, poisoned so that an element which is never written cannot pass."""
        found = {}
        for name, desc in self._results.items():
            if name == "dst" and self.primitive.op.reads_dst:
                content = self._contents[name]
            else:
                content = np.full(desc.nbytes, 0xFF if desc.dtype.is_float else 0xA5, np.uint8)
            found[name] = library.upload(engine, Tensor(desc, content))
        return found

    def error(self, results: Any) -> float:
        """The worst error in one result, or in a tuple of them."""
        got, count = results if isinstance(results, tuple) else (results,), len(self._results)
        pairs = zip(self._results.items(), got[:count], self._wanted[:count], strict=True)  # BWD_W has no bias
        return max(self._error(name, desc, array, wanted) for (name, desc), array, wanted in pairs)

    def tolerance(self, is_peer: bool = False) -> float:
        """A peer chooses its own algorithm, and may round after each post-op."""
        dtype = self.primitive.dst.dtype
        if is_peer:
            return max(_LOOSE_TOLERANCE, 2.0 ** (2 - dtype.mantissa) if dtype.is_float else 0)
        if self.case.settings.get("math") == "fast":
            return _LOOSE_TOLERANCE
        terms = self.case.flops / 2 / max(self.primitive.dst.size, 1)
        floats = [desc.dtype for desc in self.case.inputs.values() if desc.dtype.is_float]
        computed_in = max(floats, key=lambda each: each.bits, default=f32)
        return max(map(reference.tolerance, (dtype, computed_in))) * max(1, terms / _TOLERATED_TERMS)

    def _sampled_tensors(self) -> set[str]:
        descs = self._descs | ({} if self._sums_batch else self._results)
        batched = {
            n: desc for n, desc in descs.items() if n not in ("weights", "bias") and desc.shape[0] == self._batch
        }
        is_large = self._batch > 3 and sum(desc.size for desc in batched.values()) >= _SAMPLED_FROM
        are_apart = all(x.layout.order[0] == 0 and x.tile[0] == 1 and x.dtype.bits >= 8 for x in batched.values())
        return set(batched) if is_large and are_apart else set()

    def _drawn(self, name: str, desc: Desc) -> Desc:
        """The part of a tensor that has values of its own."""
        return Desc((3, *desc.shape[1:]), desc.dtype, desc.layout) if name in self._sampled else desc

    def _draw(self, name: str, desc: Desc) -> Array:
        if name == "indices":
            geometry = dict(self.case.arguments)
            src = self._random.standard_normal((desc.shape[0], *geometry.pop("src_shape")[1:]))
            return reference.max_pool(src, return_indices=True, **geometry)[1]
        values = self._random.standard_normal(desc.shape)
        if _SENSITIVE & {self.case.arguments.get("op"), *(op.name for op in self.case.post)}:
            values = (np.floor(4 * values) + 0.5) / 4
        if not desc.dtype.is_float:
            values *= 2 if name == "weights" or desc.dtype.bits == 4 else 16
        elif name == "weights" and desc.dtype.bits > 8:  # a power of two that brings the sums near 1
            values /= 2 ** (prod(desc.shape[1 - self.primitive.dst.rank :]).bit_length() // 2)
        is_signed = desc.dtype.kind != "unsigned" and desc.dtype is not e8m0
        return reference.convert(values if is_signed else np.abs(values), desc.dtype)

    def _content(self, name: str) -> Array:
        content = reference.pack(self._values[name], self._drawn(name, self._descs[name]))
        return content.reshape(3, -1).repeat(self._repeats, axis=0).ravel() if name in self._sampled else content

    @property
    def _repeats(self) -> tuple[int, int, int]:
        return 1, self._batch - 2, 1

    def _reference(self) -> tuple[Array, ...]:
        keywords = self.case.keywords(self._values)
        if "dst" in self._values:
            keywords["out"] = self._values["dst"]
        if self._sampled and "src_shape" in keywords:
            keywords["src_shape"] = (3, *keywords["src_shape"][1:])
        if self._sampled and self._sums_batch:
            keywords["diff_dst"] = (keywords["diff_dst"].astype(float).T * self._repeats).T
        wanted = getattr(reference, self.case.function)(**keywords)
        return wanted if isinstance(wanted, tuple) else (wanted,)

    def _error(self, name: str, desc: Desc, array: Any, wanted: Array) -> float:
        if name not in self._sampled:
            got = to_numpy(array)
        elif isinstance(array, Tensor):
            got = to_numpy(array)[self._checked]
        else:
            got = np.stack([to_numpy(array[image]) for image in self._checked])
        return reference.error(got.reshape(wanted.shape), wanted, desc.dtype)  # a peer's weights have no group axis

    @property
    def _checked(self) -> list[int]:
        return [0, self._batch // 2, self._batch - 1]
