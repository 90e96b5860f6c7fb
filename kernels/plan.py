"""`Plan`: the launches that compute one primitive, and the scratch memory between them."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, TypeVar

from gpudnn.kernels.language import Launch
from gpudnn.kernels.language.records import Buffer
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.layout.view import EachParity

from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.device import Device

Tuning = TypeVar("Tuning")


class Direction(int):
    """An argument that is 1 if the kernel should go through its tensors backwards.

    A plan sets it against the launch before, so that the kernel starts on what that one has left in the cache.
    """


class Plan:
    """`constants` names the tensors whose values never change. A copy of one is made only once, so packing is free."""

    def __init__(
        self, device: Device, free: Collection[str] = (), pick: int = 0, constants: Collection[str] = ()
    ) -> None:
        self.device = device
        self.launches: list[Launch] = []
        self.scratch: dict[str, int] = {}  # bytes, by name
        self.free = free  # the tensors whose layout is "any"
        self.chosen: dict[str, Desc] = {}  # and what was chosen for them
        self.copies: dict[tuple[Operand, Desc], Operand] = {}  # that earlier launches have made
        self.constants = set(constants)
        self.pick = pick  # which of the candidate tunings to take
        self.candidates: Sequence[Any] = ()  # the longest list of tunings that it chose from
        self.tunings: list[Any] = []
        self.xmx_types: set[Any] = set()  # the pairs that it multiplies there, which a device must first prove

    def best(self, candidates: Sequence[Tuning]) -> Tuning:
        """The most promising tuning, unless this plan is one of several that are timed against each other."""
        self.candidates = max(self.candidates, candidates, key=len)
        self.tunings.append(tuning := candidates[min(self.pick, len(candidates) - 1)])
        return tuning

    def add(self, *launches: Launch) -> None:
        for launch in launches:
            for parity in range(2 if any(isinstance(x, EachParity) for x in launch.arguments) else 1):
                arguments = tuple(parity if isinstance(x, EachParity) else x for x in launch.arguments)
                if self.launches:
                    turned = Direction(not any(x for x in self.launches[-1].arguments if isinstance(x, Direction)))
                    arguments = tuple(turned if isinstance(x, Direction) else x for x in arguments)
                self.launches.append(launch._replace(arguments=arguments))

    def temporary(self, desc: Desc) -> Operand:
        name = f"scratch{len(self.scratch)}"
        self.scratch[name] = desc.nbytes
        return Operand.of(name, desc)

    def alignments(self) -> dict[str, int]:
        """What the launches need of the address of each tensor that a call supplies, where they need anything."""
        needs: dict[str, int] = {}
        for x in (x for launch in self.launches for x in launch.arguments):
            if isinstance(x, Buffer) and x.name not in self.scratch and x.alignment > needs.get(x.name, 1):
                needs[x.name] = x.alignment
        return needs
