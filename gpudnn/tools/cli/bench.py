"""Runs cases on an engine: checks each result against the reference, and only then times it."""

from __future__ import annotations

import importlib
import importlib.util
from argparse import Namespace
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import gpudnn as dnn
from gpudnn.kernels.language import Kernel
from gpudnn.runtime.cores import default_threads
from gpudnn.runtime.offline import OfflineEngine
from gpudnn.tools.cli import clocks, peers
from gpudnn.tools.cli.cases import Case, Skip
from gpudnn.tools.cli.clocks import Run
from gpudnn.tools.cli.trial import Trial, check_size
from gpudnn.tools.entries import function_call, primitive_call

BUSY = "other processes were using the CPU, so these times and ratios are not reliable"
_MOST_BUSY_CORES = 0.3
_TRIALS_PER_THREAD = 4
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
    peak_flops: float | None = None  # in a second, by a large matmul of the same type; a survey measures it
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

    @property
    def share_of_limit(self) -> float | None:
        """The time that its bytes or its multiply-adds must take, whichever is longer, over ours."""
        if not self.seconds or (self.case.flops and not self.peak_flops):
            return None
        return max(self.ratios.get("copy", 0), self.case.flops / (self.peak_flops or 1) / self.seconds)


class Bench:
    def __init__(self, engine: dnn.Engine, options: Namespace) -> None:
        self.engine, self._options, self._is_bench = engine, options, options.command == "bench"
        self.peers = peers.installed(options.peers, engine)
        uses_torch = self._is_bench and engine.name == "cuda" and _torch_has_cuda()
        self._uses_graphs = uses_torch and not options.queued
        self._library = _torch_library() if uses_torch else engine.library
        self._offline = OfflineEngine(engine.toolchain)
        self._offline.device = engine.device  # the host's toolchain does not know its threads

    def kernels(self, case: Case) -> list[Kernel] | Skip:
        """All that a case launches. Planning it also finds whether it is invalid, before anything runs."""
        try:
            check_size(case, may_sample=self._is_bench)
            primitive = case.primitive(self._offline)
            plans = primitive.plan, *(check.plan for check in primitive.checks)
            return [launch.kernel for plan in plans for launch in plan.launches]
        except dnn.Unsupported:
            return []
        except (ValueError, TypeError) as error:
            if case.may_skip and "impl=" not in str(error):
                return Skip(case.words, str(error))
            raise ValueError(f"{case.problem}: {error}") from None

    def results(self, cases: Iterable[Case]) -> Iterator[Result]:
        """A survey's problems are of bounded size, so their references are computed on all cores, between timings."""
        waiting, threads = iter(cases), 1 if self._options.survey is None else default_threads()
        while some := list(islice(waiting, 1 if threads == 1 else _TRIALS_PER_THREAD * threads)):
            if threads == 1:
                trials = deque(map(self._trial, some))
            else:
                with ThreadPoolExecutor(threads) as pool:
                    trials = deque(pool.map(self._trial, some))
            while trials:
                trial = trials.popleft()
                yield trial if isinstance(trial, Result) else self._run(trial)

    def _trial(self, case: Case) -> Trial | Result:
        try:
            return Trial(case, case.primitive(self.engine), may_sample=self._is_bench)
        except dnn.Unsupported as reason:
            return Result(case, self.engine, notes=[str(reason)])

    def _run(self, trial: Trial) -> Result:
        case, primitive = trial.case, trial.primitive.compile()
        inputs = trial.inputs(self.engine, self._library)
        ours = self._ours(trial, inputs)
        result = Result(case, self.engine, primitive.impl, trial.error(ours()), trial.tolerance())
        result.traffic, result.scratch = trial.traffic, sum(primitive.plan.scratch.values())
        if result.status == "ok":
            self._time(trial, inputs, ours, result)
        return result

    def _ours(self, trial: Trial, inputs: Mapping[str, Any]) -> Run:
        """A call that returns its results."""
        case, primitive = trial.case, trial.primitive
        arrays = {
            name: dnn.reorder(inputs[name], primitive.descs[name]) if desc.is_any else inputs[name]
            for name, desc in case.inputs.items()
        }
        if self._options.call != "function" or case.op.reads_dst or case.op.dst or case.is_in_place:
            arrays |= trial.outputs(self.engine, self._library)
        if case.is_in_place:
            arrays[next(iter(case.op.tensors))] = arrays["dst"]
        if self._options.call == "primitive":
            return primitive_call(primitive, arrays)
        return function_call(case.op, arrays, case.impl)

    def _theirs(self, trial: Trial, inputs: Mapping[str, Any]) -> dict[tuple[str, str], Run]:
        """By peer and variant."""
        task = peers.Task(trial.case, inputs, trial.primitive.dst, self.engine, self._options.call)
        offers = {name: peer.variants(task) for name, peer in self.peers.items()}
        return {(name, variant): run for name, variants in offers.items() for variant, run in variants.items()}

    def _time(self, trial: Trial, inputs: Mapping[str, Any], ours: Run, result: Result) -> None:
        contenders = {_OURS: ours}
        for key, run in self._theirs(trial, inputs).items():
            if fault := _fault(trial, run):
                result.notes.append(f"{' '.join(key)} is left out: {fault}")
            else:
                contenders[key] = run

        if self._uses_graphs and not trial.case.op.index_bounds:  # checking indices waits, which a graph cannot
            sets = [contenders]
            for _ in range(1, clocks.cuda_buffer_sets(trial.traffic)):
                others = trial.inputs(self.engine, self._library)
                sets.append({_OURS: self._ours(trial, others), **self._theirs(trial, others)})
            times = clocks.cuda_times({key: [runs[key] for runs in sets] for key in contenders})
            result.copy_bandwidth = clocks.cuda_copy_bandwidth()
        else:
            copies = self._copies(trial.traffic // 2) if self._is_bench and trial.traffic else {}
            bystanders, is_cpu = clocks.Bystanders(), not self.engine.device.is_gpu
            times = clocks.wall_times(
                contenders | copies, self.engine.wait, self._options.seconds, self._options.queued, is_cpu
            )
            if is_cpu and self._options.seconds and bystanders.cores() > _MOST_BUSY_CORES:
                result.notes.append(BUSY)
            result.copy_bandwidth = max((trial.traffic / times.pop(key) for key in copies), default=None)

        result.seconds = times.pop(_OURS)
        if self._is_bench and (logged := trial.case.logged) and logged.seconds:
            result.rivals["log"] = Rival(f"the median of {logged.calls}", logged.seconds)
        for (name, variant), seconds in times.items():
            if name not in result.rivals or seconds < result.rivals[name].seconds:
                result.rivals[name] = Rival(variant, seconds)

    def _copies(self, size: int) -> dict[tuple[str, str], Run]:
        """Ways to copy `size` bytes, of which the fastest counts. They meet the same caches as the problem does."""
        desc = dnn.Desc((max(size // 4, 1),))
        src, dst = (self._library.empty(self.engine, desc) for _ in range(2))
        src[...] = 1
        reorder = dnn.Reorder(self.engine, desc)
        copies: dict[str, Run] = {
            "native": partial(dst.__setitem__, ..., src),
            "ours": partial(reorder, src=src, dst=dst),
        }
        if "torch" in self.peers and not self.engine.device.is_gpu:
            copies["torch"] = self.peers["torch"].copy(desc.size)
        return {("copy", name): run for name, run in copies.items()}


def _fault(trial: Trial, run: Run) -> str | None:
    """Why a peer's call does not count."""
    try:
        error = trial.error(run())
    except Exception as failure:  # each library has exceptions of its own for what it does not support
        return str(failure).partition("\n")[0][:100] or type(failure).__name__
    return None if error <= trial.tolerance(is_peer=True) else "it disagrees with the reference"


def _torch_has_cuda() -> bool:
    return bool(importlib.util.find_spec("torch") and importlib.import_module("torch").cuda.is_available())


def _torch_library() -> Any:
    return importlib.import_module("gpudnn.backends.torch_arrays").LIBRARY
