"""`Engine`: a device, and the queue or stream that work is sent to."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.device import Device
from gpudnn.descriptors.errors import DeviceError
from gpudnn.descriptors.numbers import Numbers
from gpudnn.kernels.language import Kernel
from gpudnn.kernels.language.records import Buffer
from gpudnn.kernels.plan import Plan
from gpudnn.runtime import registry
from gpudnn.runtime.forks import COMPILING
from gpudnn.runtime.interrupts import uninterrupted
from gpudnn.runtime.source import Source
from gpudnn.runtime.timeline import COMPILER, spending
from gpudnn.runtime.toolchain import Recent, Toolchain
from gpudnn.runtime.untraced import untraced


class Event(Protocol):
    def wait(self) -> None:
        """Block until the work is done."""


class Data(NamedTuple):
    """An array, as an engine needs to know it."""

    desc: Desc
    address: int  # of its first element
    owner: Any  # keeps the memory alive
    engine: Engine  # that a function would run on
    library: Any  # its `arrays.Library`
    is_writable: bool = True


new_data: Callable[[tuple[Any, ...]], Data] = partial(tuple.__new__, Data)  # thrice as quick as `Data(...)`


def leader_of(arrays: Mapping[str, Data]) -> Data:
    """The array whose library decides the stream and lends scratch memory: "dst", or else the first."""
    return arrays.get("dst") or next(iter(arrays.values()))


class Spelt(NamedTuple):
    """The arguments of `Program.launch`, as expressions in generated code. Those in mappings go by name."""

    addresses: Mapping[str, str]
    owners: Mapping[str, str]
    numbers: Mapping[str, str]
    library: Any  # itself, since it is the same in every call


class Mailbox(NamedTuple):
    """Zeroed memory of the host's that kernels can write, so that reading it takes no copy."""

    address: int
    owner: Any


MAILBOX_BYTES = 1 << 16


class Program:
    """A plan's kernels, compiled, with all of their arguments bound but the tensors and the scalars."""

    def __init__(self, plan: Plan) -> None:
        used = dict.fromkeys(x.name for launch in plan.launches for x in launch.arguments if isinstance(x, Buffer))
        self.tensors = [name for name in used if name not in plan.scratch]
        self.buffers, self.scratch_sizes = [*self.tensors, *plan.scratch], list(plan.scratch.values())

    def __call__(self, arrays: Mapping[str, Data], numbers: Numbers, depends: Sequence[Any]) -> Event:
        addresses, owners = self.locate(arrays)
        return self.launch(addresses, owners, numbers, leader_of(arrays).library, depends)

    def locate(self, arrays: Mapping[str, Data]) -> tuple[list[int], list[Any]]:
        addresses, owners = [], []
        for name in self.tensors:
            data = arrays[name]
            addresses.append(data.address)
            owners.append(data.owner)
        return addresses, owners

    def launch(
        self, addresses: list[int], owners: list[Any], numbers: Numbers, library: Any, depends: Sequence[Any]
    ) -> Event:
        """It takes an address and an owner for each of `tensors`, and may append those of its scratch memory."""
        raise NotImplementedError

    def spell_launch(self, source: Source, call: Spelt, depends: str = "()") -> str:
        """An expression that calls `launch`."""
        addresses, owners = (", ".join(x[name] for name in self.tensors) for x in (call.addresses, call.owners))
        numbers = ", ".join(f"{name!r}: {number}" for name, number in call.numbers.items())
        launch, library = source.constant(self.launch), source.constant(call.library)
        return f"{launch}([{addresses}], [{owners}], {{{numbers}}}, {library}, {depends})"

    def spell_quick_launch(self, source: Source, call: Spelt) -> str:
        """A statement, for a call that neither waits for events nor wants one. An engine may go round `launch`."""
        return self.spell_launch(source, call)


class _Opens(type):
    def __call__(cls, *args: Any, **options: Any) -> Any:
        return _open(*args, **options) if cls is Engine else super().__call__(*args, **options)


class Engine(metaclass=_Opens):
    """`Engine(where)` opens a `dpctl.SyclQueue`, a CUDA stream, or "sycl", "sycl:gpu", "sycl:cpu", "cuda" or "host".

    `Engine()` picks a GPU if there is one, else the SYCL CPU device, else the host. `threads` is for the host.
    """

    name: str
    hardware: str
    driver = ""  # its name and version, where there is one
    device: Device
    toolchain: Toolchain
    library: Any  # the `arrays.Library` that makes the arrays that `array` and `empty` return
    memory: Any  # engines with equal values can use each other's arrays
    _kernels: ClassVar[Recent] = Recent(1024)

    def __init__(self, where: Any = None, *, threads: int | None = None, **options: Any) -> None:
        """Never runs: `_open` answers with an engine of the right subclass."""

    def __repr__(self) -> str:
        return f"<Engine {self.name}: {self.hardware}>"

    @staticmethod
    def available() -> list[Engine]:
        """Every engine that works on this machine, in the order that `Engine()` tries them."""
        return [found for found in survey().values() if isinstance(found, Engine)]

    @untraced
    def empty(self, desc: Desc) -> Any:
        """An uninitialized array, or a `Tensor` where an array cannot express `desc`."""
        if not isinstance(desc, Desc) or desc.is_any:
            raise TypeError(f"empty takes a Desc with a settled layout, got {desc!r}")
        return self.library.empty(self, desc)

    @untraced
    def array(self, values: Any) -> Any:
        """A copy of a NumPy array on this engine, with its axes in the same order in memory."""
        return self.library.upload(self, values)

    def wait(self) -> None:
        """Block until all work sent to this engine is done."""

    def mark(self, data: Data) -> Event | None:
        """An event for the work so far where calls on `data` run. None if the engine's work is all in order."""
        return None

    def is_capturing(self, data: Data) -> bool:
        """Whether calls on `data` are being recorded in a graph of the driver's, and do not run yet."""
        return False

    def follow(self, event: Event, data: Data) -> None:
        """Make later calls on `data` wait for `event`."""

    @cached_property
    def mailbox(self) -> Mailbox:
        memory = np.zeros(MAILBOX_BYTES, np.uint8)
        return Mailbox(memory.ctypes.data, memory)

    def await_mail(self, event: Event, has_come: Callable[[], bool]) -> None:
        """Block until the work of `event` is done, or at least until what it was to write to the mailbox is there."""
        event.wait()

    def program(self, plan: Plan) -> Program:
        raise NotImplementedError

    def replayer(self, plan: Plan, arrays: Mapping[str, Data]) -> Callable[[], Event]:
        """Launches a plan that has no scratch memory and no scalars, on these arrays. It keeps them alive."""
        raise NotImplementedError

    def kernel(self, kernel: Kernel) -> Any:
        """Threads that want the same new kernel wait for the first of them to compile it."""
        key = self._code_owner(), kernel
        if (loaded := self._kernels.find(key)) is not None:
            return loaded
        with spending(COMPILER), uninterrupted(), COMPILING:
            return self._kernels.get(key, lambda: self._load(self.toolchain.build(kernel), kernel))

    def _code_owner(self) -> Any:
        """Engines with equal values share loaded kernels."""
        return self.toolchain

    def _load(self, code: bytes, kernel: Kernel) -> Any:
        raise NotImplementedError


@untraced
def _open(where: Any = None, **options: Any) -> Engine:
    family = None if where is None or isinstance(where, Engine) else registry.engine_family(where)
    options = {name: value for name, value in options.items() if value is not None}
    for name in options.keys() - (family.options if family else ()):
        if takers := [other.name for other in registry.ENGINES.values() if name in other.options]:
            raise ValueError(f"{name}= is for Engine({takers[0]!r}), not for {where!r}")
        raise TypeError(f"Engine takes no {name}=")
    if family:
        with uninterrupted():
            return registry.load(family).open_engine(where, **options)  # type: ignore[no-any-return]
    return where or next(found for name in registry.engine_names() if isinstance(found := _try(name), Engine))


def _try(name: str) -> Engine | str:
    try:
        return _open(name)
    except DeviceError as error:
        return str(error)


def survey() -> dict[str, Engine | str]:
    """For each name, its engine, or a sentence on why it is missing and how to get it."""
    return {name: _try(name) for name in registry.engine_names()}
