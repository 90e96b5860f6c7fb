"""`gpudnn compare MODEL.onnx` and `gpudnn bench MODEL.onnx`."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from gpudnn.descriptors.errors import Unsupported
from gpudnn.descriptors.types import as_type, boolean
from gpudnn.onnx.model import Model
from gpudnn.onnx.reading import Port
from gpudnn.planning.primitive import Primitive
from gpudnn.runtime.arrays import to_numpy
from gpudnn.runtime.cores import default_threads
from gpudnn.runtime.engine import Engine
from gpudnn.tools.cli import clocks, peers
from gpudnn.tools.comparing import compare

_PEERS = {"onnx": "ONNX Runtime", "openvino": "OpenVINO"}
_USUAL_SIZE = 128  # of a symbolic axis other than the first
# Of an output's error, over its largest value. Rounding can tip a quantizer, so those models count as narrow.
_TOLERANCE, _NARROW_TOLERANCE = 1e-4, 0.1


def run(engines: Sequence[Engine], options: Namespace) -> int:
    """The exit status."""
    settings = dict(options.settings)
    dtype, math, batch = settings.pop("dtype", None), settings.pop("math", "strict"), int(settings.pop("mb", 1))
    for name in [*settings, *(name for name in ("impl", "sample", "list", "json", "plot") if vars(options)[name])]:
        raise ValueError(f"--{name} is not for ONNX models")
    verdicts: list[object] = []
    for path in options.problems:
        for engine in engines:
            try:
                model = Model(path, engine, dtype=dtype and as_type(dtype), math=math)
            except (Unsupported, TypeError) as error:
                raise ValueError(f"{path}: {error}") from None
            random = np.random.default_rng(0)
            inputs = {x.name: _values(x, batch, options.max_size or _USUAL_SIZE, random) for x in model.inputs}
            if options.command == "bench":
                verdicts.append(_bench(path, model, inputs, engine, options))
            elif engine.name != "host":
                verdicts.append(comparison := compare(model, *map(engine.array, inputs.values())))
                print(f"{path} on {engine.name}: {comparison}")
    if not verdicts:
        raise ValueError("a model is compared against the host, so that needs another engine; see gpudnn devices")
    return int(not all(verdicts))


def _values(port: Port, batch: int, size: int, random: np.random.Generator) -> Any:
    """Integers are 0 or 1, which suits a mask, and an index into nearly anything."""
    shape = [n if isinstance(n, int) else size if axis else batch for axis, n in enumerate(port.shape)]
    values = random.standard_normal(shape) if port.dtype.is_float else random.integers(0, 2, shape)
    return np.asarray(values, port.dtype.dtype)


def relative_error(got: Any, want: Any) -> float:
    """The largest distance, over the largest value."""
    if got.shape != want.shape:
        return np.inf
    got, want = got.astype(np.float64), want.astype(np.float64)
    distance = np.where((got == want) | (np.isnan(got) & np.isnan(want)), 0, abs(got - want))
    return float(distance.max(initial=0) / abs(want[np.isfinite(want)]).max(initial=1e-30))


def _is_narrow(call: Primitive) -> bool:
    is_fast = call.op.arguments.get("math") == "fast"
    return is_fast or any(x.dtype.bits < 32 and x.dtype is not boolean for x in call.descs.values())


def _bench(path: str, model: Model, inputs: Mapping[str, Any], engine: Engine, options: Namespace) -> bool:
    """The first peer checks the result on every engine. All that agree with it are timed beside the CPU's engines."""
    contenders: dict[str, clocks.Run] = {"gpudnn": partial(model, *map(engine.array, inputs.values()))}
    results, notes, wanted = [*map(to_numpy, contenders["gpudnn"]())], [], None
    tolerance = _NARROW_TOLERANCE if any(map(_is_narrow, model.calls)) else _TOLERANCE
    threads = default_threads() if engine.device.is_gpu else engine.device.units
    installed = peers.installed([name for name in _PEERS if name in options.peers], Engine("host"))
    for name, peer in [*installed.items()][: 1 if engine.device.is_gpu else None]:
        try:
            theirs = partial(peer.session(path, threads), inputs)
            outputs = theirs()
        except Exception:  # each peer has its own kinds
            notes.append(f"{_PEERS[name]} cannot run it")
            continue
        error = float(np.max([*map(relative_error, wanted or results, outputs)]))
        if wanted is None:
            if not error <= tolerance:
                print(f"{path} on {engine.name}: WRONG, by {error:.1e} against {_PEERS[name]}")
                return False
            wanted = outputs
            notes.append(f"error {error:.1e} against {_PEERS[name]}")
        if not error <= tolerance:
            notes.append(f"{_PEERS[name]} is left out, with an error of {error:.1e}")
        elif not engine.device.is_gpu:
            contenders[_PEERS[name]] = theirs
    times = clocks.wall_times(contenders, engine.wait, options.seconds, options.queued, not engine.device.is_gpu)
    ours = times.pop("gpudnn")
    notes += [f"{seconds / ours:.2f}x {name}" for name, seconds in times.items()]
    print(f"{path} on {engine.name}: {ours * 1e3:.3f} ms, {', '.join(notes + ['not checked'] * (wanted is None))}")
    return True
