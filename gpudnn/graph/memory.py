"""Gives the temporaries of a list of launches their places in one block of memory."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

Region = TypeVar("Region", bound=Hashable)
ALIGNMENT = 256


def share(uses: Sequence[Iterable[Region]], sizes: Mapping[Region, int]) -> tuple[dict[Region, int], int]:
    """An offset for each region of `sizes` that a step uses, and their end. Those never live together may overlap."""
    steps = [[region for region in step if region in sizes] for step in uses]
    last_use = {region: time for time, step in enumerate(steps) for region in step}
    rivals: dict[Region, list[Region]] = {}
    live: dict[Region, None] = {}
    for time, step in enumerate(steps):
        for region in step:
            if region not in rivals:
                rivals[region] = list(live)
                for other in live:
                    rivals[other].append(region)
                live[region] = None
        for region in step:
            if last_use[region] == time:
                live.pop(region, None)

    places: dict[Region, tuple[int, int]] = {}
    for region in sorted(rivals, key=lambda region: -sizes[region]):
        start, size = 0, -(-sizes[region] // ALIGNMENT) * ALIGNMENT
        for low, high in sorted(places[other] for other in rivals[region] if other in places):
            if start + size > low:
                start = max(start, high)
        places[region] = start, start + size
    return {region: start for region, (start, _) in places.items()}, max((end for _, end in places.values()), default=0)
