"""The XMX kernel was written from a specification, so a device must get a small product right before it is trusted."""

from __future__ import annotations

import warnings
from dataclasses import replace
from functools import lru_cache

import numpy as np

from gpudnn import ops
from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.device import Device
from gpudnn.descriptors.errors import DeviceError
from gpudnn.descriptors.types import f16, f32, s32
from gpudnn.kernels.plan import Plan
from gpudnn.planning import planner
from gpudnn.planning.gemm import xmx
from gpudnn.runtime import cache
from gpudnn.runtime.arrays import Tensor, inspect, read_bytes
from gpudnn.runtime.engine import Engine
from gpudnn.runtime.offline import OfflineEngine
from gpudnn.runtime.runner import Runner

_ROWS, _DEPTH, _COLUMNS = 136, 64, 40  # more than a tile, and more than a step


def checked_device(engine: Engine, plan: Plan) -> Device:
    """The plan's device, with a feature for each fault that the check finds in what the plan uses."""
    if not plan.xmx_types or isinstance(engine, OfflineEngine):
        return plan.device
    faults = {_fault(engine, types) for types in plan.xmx_types} - {""}
    return replace(plan.device, features=plan.device.features | faults)


@lru_cache(256)
def _fault(engine: Engine, types: xmx.Types) -> str:
    """The verdict stays in the disk cache until gpudnn or the driver changes."""
    descs = Desc((_ROWS, _DEPTH), types[0]), Desc((_DEPTH, _COLUMNS), types[1])
    planned = planner.plan(ops.Matmul(*descs, dtype=f32 if types[0].is_float else s32), engine.device, "xmx")
    key = f"verdict; {engine.hardware}; {engine.driver}; {engine.toolchain.key(planned.plan.launches[-1].kernel)}"
    if (verdict := cache.read(key)) is None:
        try:
            cache.write(key, verdict := _try(engine, planned, types).encode())
        except DeviceError:  # which may pass, and so is not remembered
            verdict = xmx.is_wrong(types).encode()
    if verdict.decode() == xmx.is_wrong(types):
        problem = f"{engine.hardware} failed a check of {types[0]} by {types[1]} products on its matrix units"
        warnings.warn(f"{problem}, so gpudnn uses its slower vector units", RuntimeWarning, stacklevel=1)
    return verdict.decode()


def _try(engine: Engine, planned: planner.Planned, types: xmx.Types) -> str:
    """Every sum is exact, in any order."""
    plan, _, _, descs = planned
    run, random = Runner(engine, plan, descs), np.random.default_rng(0)

    def is_right(a: np.ndarray, b: np.ndarray) -> bool:  # type: ignore[type-arg]
        values, arrays = {"a": a, "b": b, "dst": np.ones((_ROWS, _COLUMNS))}, {}
        for name, desc in descs.items():
            stored = values[name].astype(desc.dtype.dtype).view(np.uint8)
            arrays[name] = inspect(Tensor(desc, engine.array(stored.ravel())))
        run(arrays, {}).wait()
        with np.errstate(invalid="ignore"):  # a faulty device may leave any bits
            return np.array_equal(read_bytes(arrays["dst"]).view(descs["dst"].dtype.dtype), (a @ b).ravel())

    ranges = [(-7, 8) if dtype.is_float else (dtype.lowest, dtype.highest + 1) for dtype in types]
    a, b = (random.integers(*bounds, descs[name].shape) for name, bounds in zip("ab", ranges, strict=True))
    if not is_right(a, b):
        return xmx.is_wrong(types)
    if not types[0].is_float:
        return ""
    least = 2.0**-24 if types[0] is f16 else 2.0**-133
    return "" if is_right(a * least, b) and is_right(a, b * least) else xmx.flushes(types)
