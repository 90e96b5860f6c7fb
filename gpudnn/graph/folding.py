"""What a capture computes once from its constants, such as packed weights. Captures of the same constants share it."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from gpudnn.descriptors.numbers import Number
from gpudnn.graph.schedule import Linked, Schedule
from gpudnn.kernels.language.records import Buffer
from gpudnn.runtime.engine import Data


@dataclass
class Folded:
    data: Data
    constants: Collection[Data]  # its key has their addresses, which must not be reused while it lives


SHARED: WeakValueDictionary[Any, Folded] = WeakValueDictionary()


def constant_buffers(schedule: Schedule) -> set[int]:
    """The constants, and the temporaries that get one value from them alone."""
    roles = [buffer.role for buffer in schedule.graph.buffers]
    constants, count = {n for n, role in enumerate(roles) if role in ("constant", "temporary")}, -1
    while count != (count := len(constants)):
        seen: set[int] = set()
        for _, reads, writes, _ in schedule.launches:
            if not reads | writes <= constants or writes & seen:  # one that is written after a read has several values
                constants -= writes
            seen |= reads - writes
    return constants


def digests(launches: Sequence[Linked], constants: Mapping[int, Data], numbers: Mapping[str, Number]) -> dict[int, str]:
    """For each buffer, one of the launches and the constants that decide its values."""
    found = {n: str(data.address) for n, data in constants.items()}
    for linked in launches:
        kernel, groups, given, _ = linked.launch.with_numbers(numbers)
        arguments = [x._replace(name=found.get(int(x.name), "")) if isinstance(x, Buffer) else x for x in given]
        digest = hashlib.sha256(f"{kernel.key} {groups} {arguments}".encode()).hexdigest()
        found |= {int(x.name): f"{digest} {i}" for i, x in enumerate(given) if isinstance(x, Buffer) and x.is_written}
    return found


def needed_for(buffers: Collection[int], launches: Sequence[Linked]) -> list[Linked]:
    wanted, needed = set(buffers), []
    for linked in reversed(launches):
        if linked.writes & wanted:
            wanted |= linked.reads
            needed.append(linked)
    return needed[::-1]
