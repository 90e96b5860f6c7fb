"""How a kernel's arguments reach it through dpctl.

Each slot has a word, and the words travel in bundles, because dpctl spends about a microsecond on each argument.
On a CPU, a pointer's word is its address. A GPU's driver has to know what a kernel uses, so there the kernel also takes
an allocation for each pointer, and the word is a byte offset into it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from gpudnn.descriptors.device import Device
from gpudnn.descriptors.numbers import Numbers
from gpudnn.kernels.language import Kernel, Launch
from gpudnn.kernels.language.records import Buffer
from gpudnn.runtime.arguments import packer, words_of

BUNDLE_WORDS = 16
_BUNDLE_BYTES = 8 * BUNDLE_WORDS
Call = tuple[Any, list[Any], list[int], list[int]]  # a kernel, its arguments, its work-items, and those of a group
Caller = Callable[[Sequence[int], Sequence[Any], Numbers], Call]  # from each buffer's word and allocation


def takes_allocations(device: Device) -> bool:
    return device.is_gpu


def takes_a_table(kernel: Kernel, device: Device) -> bool:
    """Whether its words are too many to pass in bundles, and so lie in memory."""
    slots = kernel.slots
    pointers = sum(slot.space is not None for slot in slots) * takes_allocations(device)
    bundles = sum(-(-words // BUNDLE_WORDS) for words in (pointers, len(slots)))  # a bundle is aligned to its size
    return bundles * _BUNDLE_BYTES > device.argument_bytes


def caller(engine: Any, launch: Launch, buffers: Sequence[str]) -> Caller:
    """Settles all of a launch's arguments but the tensors and the scalars."""
    from dpctl import RawKernelArg

    kernel, group_size = engine.kernel(launch.kernel), [launch.kernel.group_size]
    work_items, has_table = [launch.groups * launch.kernel.group_size], takes_a_table(launch.kernel, engine.device)
    pointers = [x for x in launch.arguments if isinstance(x, Buffer) and takes_allocations(engine.device)]
    positions = [buffers.index(x.name) for x in pointers]
    pack = packer(words_of(launch) + [("q", 0)] * (-len(launch.arguments) % BUNDLE_WORDS), buffers)
    bundles = [slice(first, first + _BUNDLE_BYTES) for first in range(0, 8 * len(launch.arguments), _BUNDLE_BYTES)]

    def call(addresses: Sequence[int], allocations: Sequence[Any], numbers: Numbers) -> Call:
        words, arguments = pack(addresses, numbers), []
        for position in positions:
            arguments.append(allocations[position])
        if has_table:
            arguments.append(engine.table(words))
        else:
            for bundle in bundles:
                arguments.append(RawKernelArg(words[bundle]))
        return kernel, arguments, work_items, group_size

    return call
