"""Cuts a long trace where a loop has the least alive. Later turns then find the same states and kernels."""

from __future__ import annotations

import sys
from typing import Any

PART = 384  # operations after which a trace looks for the end of a loop's turn
Site = tuple[tuple[int, int], ...]  # a place in the function, with those of its callers


class Cutter:
    """For one part, once it has `PART` operations."""

    def __init__(self) -> None:
        self._alive: dict[Site, int] = {}  # how many pending arrays were in use at each site
        self._anchor: Site | None = None

    def cuts(self, depth: int, alive: int) -> bool:
        """Whether the part ends with the operation that is being recorded."""
        site = _site()
        if self._anchor is None and site in self._alive:  # it has gone round once
            self._anchor = min(self._alive, key=lambda site: (self._alive[site], site))
        self._alive.setdefault(site, alive)
        return site == self._anchor or depth >= 4 * PART


def _site() -> Site:
    frame: Any = sys._getframe()
    found = []
    while frame:
        if not frame.f_globals.get("__name__", "").endswith("graph.trace"):  # whose depth varies
            found.append((id(frame.f_code), frame.f_lasti))
        frame = frame.f_back
    return tuple(found)
