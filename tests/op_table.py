"""Runs many entries of the op table in one kernel, since each kernel costs a test run a second to compile."""

import math
from typing import NamedTuple

import numpy as np
from gpudnn.kernels.language import Launch, Pointer, argument, buffer, group_id, work_item_id
from gpudnn.kernels.math.ops import OPS, UFUNCS
from gpudnn.kernels.plan import Plan

import gpudnn as dnn
from gpudnn.descriptors.types import MASK, as_type
from gpudnn.runtime.arrays import inspect
from gpudnn.runtime.runner import Runner

GROUP = 64  # elements


class Table(NamedTuple):
    calls: tuple  # each a ufunc's name, then for each operand a row of `src` or a 1-tuple of a number
    src: Pointer
    dst: Pointer
    size: int
    lanes: int
    width: int
    as_masks: bool

    def evaluate(self, step):
        start = group_id() * GROUP + (step * self.lanes + work_item_id()) * self.width

        def operand(row):
            if isinstance(row, tuple):
                return row[0]
            value = self.src.load(row * self.size + start, self.width)
            return value != 0 if self.as_masks else value

        for row, (name, *rows) in enumerate(self.calls):
            op = OPS[UFUNCS[name]]
            result = op.function(*map(operand, rows))
            assert result.dtype is (MASK if op.is_predicate or self.as_masks else self.src.dtype), name
            self.dst.store(row * self.size + start, result.cast(self.dst.dtype))


def table(p):
    for step in range(GROUP // (p.lanes * p.width)):
        p.evaluate(step)


def call(name):
    return name, *range(3 if name in ("clip", "where") else getattr(np, name, np.exp).nin)


def launch(device, calls, dtype, size=GROUP, width=None, as_masks=False):
    width = width or min(device.vector_bytes * 8 // dtype.bits, 2 if device.is_gpu else 16)
    lanes, reach = GROUP // width if device.is_gpu else 1, size * (len(calls) + 3)
    src, dst = buffer("src", dtype, reach), buffer("dst", dtype, reach, is_written=True)
    record = Table(tuple(calls), src, dst, argument(size), lanes, width, as_masks)
    return Launch.of(table, record, size // GROUP, lanes)


def evaluate(engine, calls, *operands, width=None):
    """A row of results for each call, in the type of the operands. Booleans go in as masks."""
    size, as_masks = len(operands[0]), operands[0].dtype == bool
    src = np.pad(np.stack(operands), [(0, 0), (0, -size % GROUP)]).astype("u1" if as_masks else operands[0].dtype)
    arrays = {"src": engine.array(src), "dst": engine.array(np.full((len(calls), src.shape[1]), 77, src.dtype))}
    plan = Plan(engine.device)
    plan.add(launch(engine.device, calls, as_type(src.dtype), src.shape[1], width, as_masks))
    data = {name: inspect(array) for name, array in arrays.items()}
    Runner(engine, plan, {name: x.desc for name, x in data.items()})(data, {}).wait()
    return dnn.to_numpy(arrays["dst"])[:, :size]


def whole_range(dtype):
    """Random codes, which reach every exponent; the span where the ops bend; and the special values."""
    info, random = np.finfo(dtype), np.random.default_rng(0)
    codes = np.frombuffer(random.bytes(info.bits // 8 * 20_000), dtype)
    reach = 1.2 * math.log(info.max)
    bends = [np.linspace(0, 8, 8193), np.linspace(0, reach, 5000), np.geomspace(1e-9, 40, 5000)]
    specials = [0, info.smallest_subnormal, info.tiny, info.max, np.inf, np.nan, 1 - info.epsneg, 1 + info.eps]
    sizes = np.concatenate([*bends, specials]).astype(dtype)
    return np.concatenate([codes, sizes, -sizes])


def ulps(got, want, floor=0):
    """The error of each element, in steps of its type at the right value or at `floor`. A wrong special is infinite."""
    info, rounded = np.finfo(got.dtype), want.astype(got.dtype)
    is_same = (got == rounded) | (np.isnan(got) & np.isnan(want))
    step = np.spacing(np.clip(abs(rounded), floor, info.max * 0.75).astype(got.dtype))
    return np.where(is_same, 0, np.nan_to_num(abs(got - want) / step, nan=np.inf, posinf=np.inf))
