"""Other libraries, to be timed beside us.

Each module has `variants(task)`: by name, its ways to run the task, which return their results. All are checked, and
the fastest counts. Those that run ONNX models also have `session(path, threads)`.
"""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any, NamedTuple

from gpudnn.descriptors.attributes import PostOp
from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.window import Window
from gpudnn.ops.operands import map_operands
from gpudnn.runtime.engine import Engine
from gpudnn.tools.cli.cases import Case


class _Peer(NamedTuple):
    packages: tuple[str, ...]
    engines: tuple[str, ...]  # whose hardware it can use


PEERS = {
    "torch": _Peer(("torch",), ("host", "sycl:cpu", "cuda")),
    "dpnp": _Peer(("dpnp",), ("sycl:cpu", "sycl:gpu")),
    "onnx": _Peer(("onnx", "onnxruntime"), ("host", "sycl:cpu")),
    "openvino": _Peer(("onnx", "openvino"), ("host", "sycl:cpu")),
}


def installed(names: Sequence[str], engine: Engine) -> dict[str, ModuleType]:
    found = {}
    for name in names:
        if engine.name in PEERS[name].engines and all(map(importlib.util.find_spec, PEERS[name].packages)):
            found[name] = importlib.import_module(f"{__name__}.{name}_peer")
    if engine.name == "cuda" and "torch" in found and not found["torch"].torch.cuda.is_available():
        del found["torch"]
    return found


@dataclass(frozen=True)
class Task:
    case: Case
    arrays: Mapping[str, Any]  # on `engine`, and not to be written
    dst: Desc
    engine: Engine
    call: str  # as `--call` gives it

    @property
    def op(self) -> Any:
        return self.case.op

    @property
    def is_common(self) -> bool:
        """Whether other libraries have such a thing: strided arrays of one type, or a conversion between two floats."""
        descs = [desc for name, desc in self.case.inputs.items() if name not in ("indices", "condition")]
        descs += [self.dst] * (not str(self.op.arguments.get("op")).startswith(("arg", "any", "all")))
        is_scaled = any(self.op.arguments.get(name) is not None for name in ("quant", "scales"))
        if is_scaled or not all(x.size and x.is_native and (x.dtype.bits >= 16 or not x.dtype.is_float) for x in descs):
            return False
        is_conversion = self.op.name == "reorder" and self.dst.dtype.is_float
        return is_conversion or all(desc.dtype is descs[0].dtype for desc in descs)

    @property
    def windows(self) -> tuple[Window, ...]:
        return getattr(self.op, "windows", ())

    @property
    def even_padding(self) -> list[int] | None:
        """The padding that gives the same outputs when it is on both sides, if any does."""
        is_even = all(replace(window, after=window.before).outputs == window.outputs for window in self.windows)
        return [window.before for window in self.windows] if is_even else None

    def steps(self, arrays: Mapping[str, Any]) -> list[PostOp]:
        """The post-ops on a peer's own arrays, after a binary problem's op. A plain sum is an add."""
        first = [PostOp(self.op.op, (arrays["b"],))] if self.op.name == "binary" else []
        chain = map_operands("post", self.op.arguments.get("post", ()), arrays.get)
        return first + [PostOp("add", (arrays["dst"],)) if op[:2] == ("sum", (1, 0)) else op for op in chain]
