"""Choosing from an ordered list of implementations, in the open."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from gpudnn.descriptors.device import Device
from gpudnn.descriptors.errors import Unsupported
from gpudnn.kernels.plan import Plan

Problem = TypeVar("Problem")
Outer = TypeVar("Outer")


def _never(problem: Any, device: Device) -> None:
    return None


@dataclass(frozen=True)
class Implementation(Generic[Problem]):
    """`objection` says why it cannot take a problem. `drawback` says why a later one is faster; `impl=` ignores it."""

    name: str
    plan: Callable[[Plan, Problem], None]
    objection: Callable[[Problem, Device], str | None] = _never
    drawback: Callable[[Problem, Device], str | None] = _never

    def after(self, prepare: Callable[[Plan, Outer], Problem]) -> Implementation[Outer]:
        """The same for problems that `prepare` turns into this one's. Its launches count only when planning."""
        return Implementation(
            self.name,
            lambda plan, problem: self.plan(plan, prepare(plan, problem)),
            lambda problem, device: self.objection(prepare(Plan(device), problem), device),
            lambda problem, device: self.drawback(prepare(Plan(device), problem), device),
        )


class Choice(NamedTuple):
    implementation: Implementation[Any]
    declined: dict[str, str]


def named(implementations: Sequence[Implementation[Problem]], name: str) -> Implementation[Problem]:
    for implementation in implementations:
        if implementation.name == name:
            return implementation
    raise ValueError(f"impl={name!r} is not one of {[implementation.name for implementation in implementations]}")


def choose(
    implementations: Sequence[Implementation[Problem]], problem: Problem, device: Device, forced: str | None = None
) -> Choice:
    """The first that accepts. The last of a list takes every valid problem."""
    if forced is not None:
        implementation = named(implementations, forced)
        if reason := implementation.objection(problem, device):
            raise Unsupported(f"{forced} declines this problem: {reason}")
        return Choice(implementation, {})
    declined: dict[str, str] = {}
    for implementation in implementations[:-1]:
        reason = implementation.objection(problem, device) or implementation.drawback(problem, device)
        if reason is None:
            return Choice(implementation, declined)
        declined[implementation.name] = reason
    return Choice(implementations[-1], declined)


def first_of(name: str, implementations: Sequence[Implementation[Problem]]) -> Implementation[Problem]:
    """Several under one name. The first that has no objection takes a problem, and speaks for them all."""

    def first(problem: Problem, device: Device) -> Implementation[Problem]:
        return next((x for x in implementations if not x.objection(problem, device)), implementations[-1])

    return Implementation(
        name,
        lambda plan, problem: first(problem, plan.device).plan(plan, problem),
        lambda problem, device: first(problem, device).objection(problem, device),
        lambda problem, device: first(problem, device).drawback(problem, device),
    )
