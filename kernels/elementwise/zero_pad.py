"""Clears the padding of a blocked layout, and touches nothing else."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from gpudnn.kernels.language import Index, Launch, argument, constant
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.layout.sweep import Sweep, merged_axes, schedule, widest
from gpudnn.kernels.layout.view import Place, View

from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.device import Device
from gpudnn.descriptors.types import UNSIGNED, u4


class ZeroPad(NamedTuple):
    """Axis 0 is the padded one. The sweep starts at index `origin` along it, and the padding at `size`."""

    sweep: Sweep
    dst: View
    origin: Index
    size: Index

    def clear(self, place: Place) -> None:
        place = place.moved(0, self.origin)
        if place.axis == 0:
            place = place._replace(lanes=place.lanes._replace(start=self.size - place.at[0]))
        self.dst.store(place, constant(0, self.dst.dtype, place.lanes.width))


def zero_pad(p: ZeroPad) -> None:
    for place in p.sweep.places():
        p.clear(place)


def launches(name: str, desc: Desc, device: Device, widest_vector: int = 16) -> list[Launch]:
    """One launch for each axis that has padding, and one for the spare half of the last byte."""
    whole = replace(Operand.of(name, desc), shape=desc.padded_shape, dtype=UNSIGNED[desc.dtype.bits])
    padded = [axis for axis in range(desc.rank) if desc.size and desc.shape[axis] < whole.shape[axis]]
    found = [
        _launch(whole.arranged(axis, *merged_axes([whole], [axis])), desc.shape[axis], device, widest_vector)
        for axis in padded
    ]
    if desc.dtype.bits == 4 and desc.is_dense and desc.span[1] % 2:
        found.append(_launch(Operand.of(name, Desc((desc.span[1] + 1,), u4)), desc.span[1], device, widest_vector))
    return found


def _launch(dst: Operand, size: int, device: Device, widest_vector: int) -> Launch:
    vectors = widest(device, dst.order()[0], [dst], widest_vector)
    origin = size - size % vectors.width if vectors.axis == 0 else size
    grid = schedule(replace(dst, shape=(dst.shape[0] - origin, *dst.shape[1:])), vectors, order=dst.order())
    return grid.launch(zero_pad, ZeroPad(grid.sweep, vectors.target(dst), argument(origin), argument(size)))
