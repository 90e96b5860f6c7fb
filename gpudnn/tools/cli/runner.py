"""Runs cases on an engine: checks each result against the reference, and only then times it."""

from __future__ import annotations

import importlib
import importlib.util
from argparse import Namespace
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import gpudnn as dnn
from gpudnn.kernels.language import Kernel
from gpudnn.runtime.offline import OfflineEngine
from gpudnn.tools.cli import clocks, peers
from gpudnn.tools.cli.cases import Case
from gpudnn.tools.cli.clocks import Run
from gpudnn.tools.cli.workload import Workload

BUSY = "other processes were using the CPU, so these times and ratios are not reliable"
_MOST_BUSY_CORES = 0.3
_OURS = ("gpudnn", "")


class Rival(NamedTuple):
    """A peer's fastest correct way to run a case."""

    variant: str
    seconds: float


@dataclass
class Result:
    case: Case
    engine: dnn.Engine
    impl: str = ""  # none, if the one that was forced declined
    error: float = 0
    tolerance: float = 0
    seconds: float | None = None  # only a right result is timed
    traffic: int = 0  # bytes
    scratch: int = 0  # bytes
    copy_bandwidth: float | None = None  # bytes in a second
    rivals: dict[str, Rival] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def status(self) -> str:
        return "declined" if not self.impl else "ok" if self.error <= self.tolerance else "wrong"

    @property
    def ratios(self) -> dict[str, float]:
        """How many times as fast as each peer we are, and as a copy of as many bytes."""
        if not self.seconds:
            return {}
        copy = {"copy": self.traffic / self.seconds / self.copy_bandwidth} if self.copy_bandwidth else {}
        return copy | {name: rival.seconds / self.seconds for name, rival in self.rivals.items()}


class Runner:
    def __init__(self, engine: dnn.Engine, options: Namespace) -> None:
        self.engine, self._options, self._is_bench = engine, options, options.command == "bench"
        self.peers = peers.installed(options.peers, engine)
        self.uses_graphs = self._is_bench and engine.name == "cuda" and _torch_has_cuda()
        self._library = _torch_library() if self.uses_graphs else engine.library

    def kernels(self, cases: Sequence[Case]) -> list[Kernel]:
        """All that the cases launch. Planning them also finds any that is invalid, before the first one runs."""
        offline = OfflineEngine(self.engine.toolchain)
        offline.device = self.engine.device  # the host's toolchain does not know its threads
        found: dict[Kernel, None] = {}
        for case in cases:
            try:
                found |= {launch.kernel: None for launch in case.primitive(offline).plan.launches}
            except dnn.Unsupported:
                continue
            except (ValueError, TypeError) as error:
                raise ValueError(f"{case.problem}: {error}") from None
        return list(found)

    def run(self, case: Case) -> Result:
        try:
            primitive = case.primitive(self.engine)
        except dnn.Unsupported as reason:
            return Result(case, self.engine, notes=[str(reason)])
        work = Workload(case, primitive, may_sample=self._is_bench)
        inputs = work.inputs(self.engine, self._library)
        ours = self._ours(work, inputs)
        result = Result(case, self.engine, primitive.impl, work.error(ours()), work.tolerance())
        result.traffic, result.scratch = work.traffic, sum(primitive.plan.scratch.values())
        if result.status == "ok":
            self._time(work, inputs, ours, result)
        return result

    def _ours(self, work: Workload, inputs: Mapping[str, Any]) -> Run:
        """A call that returns its results."""
        case, primitive, inputs = work.case, work.primitive, dict(inputs)
        if "weights" in inputs and case.inputs["weights"].is_any:
            inputs["weights"] = dnn.reorder(inputs["weights"], primitive.weights)
        if self._options.call != "primitive":
            keywords = case.keywords(inputs) | case.settings
            if self._options.call == "out" or primitive.op.reads_dst:
                keywords["out"] = work.outputs(self.engine, self._library)["dst"]
            return partial(getattr(dnn, case.function), **keywords)

        outputs, operands = work.outputs(self.engine, self._library), [inputs[name] for name in case.operands]
        call = partial(primitive, **{name: inputs[name] for name in case.inputs}, **outputs, operands=operands)
        results = tuple(outputs.values())

        def run() -> Any:
            call()
            return results

        return run

    def _theirs(self, work: Workload, inputs: Mapping[str, Any]) -> dict[tuple[str, str], Run]:
        """By peer and variant."""
        task = peers.Task(work.case, inputs, work.primitive.dst, self.engine, self._options.call)
        offers = {name: peer.variants(task) for name, peer in self.peers.items()} if task.is_common else {}
        return {(name, variant): run for name, variants in offers.items() for variant, run in variants.items()}

    def _time(self, work: Workload, inputs: Mapping[str, Any], ours: Run, result: Result) -> None:
        contenders = {_OURS: ours}
        for key, run in self._theirs(work, inputs).items():
            if fault := _fault(work, run):
                result.notes.append(f"{' '.join(key)} is left out: {fault}")
            else:
                contenders[key] = run

        if self.uses_graphs:
            sets = [contenders]
            for _ in range(1, clocks.cuda_buffer_sets(work.traffic)):
                others = work.inputs(self.engine, self._library)
                sets.append({_OURS: self._ours(work, others), **self._theirs(work, others)})
            times = clocks.cuda_times({key: [runs[key] for runs in sets] for key in contenders})
            result.copy_bandwidth = clocks.cuda_copy_bandwidth()
        else:
            copies = self._copies(work.traffic // 2) if self._is_bench else {}
            bystanders = clocks.Bystanders()
            times = clocks.wall_times(contenders | copies, self.engine.wait, self._options.seconds)
            if self._options.seconds and bystanders.cores() > _MOST_BUSY_CORES:
                result.notes.append(BUSY)
            result.copy_bandwidth = max((work.traffic / times.pop(key) for key in copies), default=None)

        result.seconds = times.pop(_OURS)
        for (name, variant), seconds in times.items():
            if name not in result.rivals or seconds < result.rivals[name].seconds:
                result.rivals[name] = Rival(variant, seconds)

    def _copies(self, size: int) -> dict[tuple[str, str], Run]:
        """Ways to copy `size` bytes, of which the fastest counts. They meet the same caches as the problem does."""
        values = np.random.default_rng().random(max(size // 4, 1), np.float32)
        src, dst = self.engine.array(values), self.engine.array(values)
        reorder = dnn.Reorder(self.engine, dnn.describe(src))
        copies: dict[str, Run] = {
            "native": partial(dst.__setitem__, ..., src),
            "ours": partial(reorder, src=src, dst=dst),
        }
        if "torch" in self.peers:
            copies["torch"] = self.peers["torch"].copy(values)
        return {("copy", name): run for name, run in copies.items()}


def _fault(work: Workload, run: Run) -> str | None:
    """Why a peer's call does not count."""
    try:
        error = work.error(run())
    except Exception as failure:  # each library has exceptions of its own for what it does not support
        return str(failure).partition("\n")[0][:100] or type(failure).__name__
    return None if error <= work.tolerance(is_peer=True) else "it disagrees with the reference"


def _torch_has_cuda() -> bool:
    return bool(importlib.util.find_spec("torch") and importlib.import_module("torch").cuda.is_available())


def _torch_library() -> Any:
    return importlib.import_module("gpudnn.backends.torch_arrays").LIBRARY
