"""Several streams side by side in one launch, such as a stencil's interior and its borders."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

from gpudnn.kernels.elementwise.stream import Stream, stream
from gpudnn.kernels.language import Launch, Truth, argument, group_id, when
from gpudnn.kernels.language.records import Buffer, rebuild

from gpudnn.descriptors.device import Device

_MOST_BYTES, _SPARE_WORDS = 4096, 32  # of a launch's arguments; and what rounding them up to bundles may add


class Streams(NamedTuple):
    """The largest gets the last work-groups, so that the launch does not end waiting for a strided border."""

    others: tuple[Stream, ...]
    largest: Stream

    def is_in_largest(self) -> Truth:
        return group_id() >= self.largest.sweep.first_group

    def run_another(self) -> None:
        for own, following in zip(self.others, (*self.others[1:], self.largest), strict=True):
            is_own = (group_id() >= own.sweep.first_group) & (group_id() < following.sweep.first_group)
            when(is_own, partial(own.sweep.visit, partial(own.repeats.store, own.epilogue)))


def streams(p: Streams) -> None:
    if p.is_in_largest():
        for place in p.largest.sweep.places():
            p.largest.repeats.store(p.largest.epilogue, place)
    else:
        p.run_another()


def can_share(launches: Sequence[Launch], device: Device) -> bool:
    """On Intel's GPUs a pointer takes a second word."""
    words = sum(1 + (device.is_gpu and isinstance(x, Buffer)) for launch in launches for x in launch.arguments)
    fits = 8 * (words + _SPARE_WORDS) <= min(device.argument_bytes, _MOST_BYTES)
    return fits and all(launch.kernel.body is stream for launch in launches)


def launch(launches: Sequence[Launch]) -> Launch:
    """None of them may depend on another."""
    launches, parts = sorted(launches, key=lambda x: x.groups), []
    for each, first in zip(launches, accumulate((x.groups for x in launches), initial=0), strict=False):
        record: Stream = rebuild(each.kernel.structure, iter(each.arguments))
        parts.append(record._replace(sweep=record.sweep._replace(first_group=argument(first))))
    groups, group_size = sum(x.groups for x in launches), launches[0].kernel.group_size
    return Launch.of(streams, Streams(tuple(parts[:-1]), parts[-1]), groups, group_size)
