"""Launch arguments as a block of bytes, with eight for each."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any

from gpudnn.descriptors.numbers import Number, Scalar
from gpudnn.descriptors.types import f32, f64, u64
from gpudnn.kernels.language import Launch
from gpudnn.kernels.language.records import Buffer
from gpudnn.runtime.source import Source

Word = tuple[str, Any]  # a format of the `struct` module, and a number, a `Buffer` or a `Scalar`


def words_of(launch: Launch) -> list[Word]:
    """Narrower values fill the low bytes of their word."""
    formats = {f32: "f4x", f64: "d", u64: "Q"}
    kinds = launch.kernel.slots
    return [
        ("Q" if kind.space else formats.get(kind.dtype, "q"), x)
        for kind, x in zip(kinds, launch.arguments, strict=True)
    ]


def packer(words: Iterable[Word], buffers: Sequence[str]) -> Callable[[Sequence[int], Mapping[str, Number]], bytes]:
    """`pack(addresses, numbers)`, with an address for each of `buffers`."""
    source, addresses = Source("pack(addresses, numbers)"), {name: f"addresses[{i}]" for i, name in enumerate(buffers)}
    source.add(f"return {packing(source, words, addresses, 'numbers[{!r}]'.format)}")
    return source.function()


def packing(source: Source, words: Iterable[Word], addresses: Mapping[str, str], number: Callable[[str], str]) -> str:
    """An expression for the block, from those for each address and number. The other words are packed only once."""
    formats, values = [], []
    for varies, run in groupby(words, lambda word: isinstance(word[1], Buffer | Scalar)):
        if not varies:
            its_formats, numbers = zip(*run, strict=True)
            settled = struct.pack("<" + "".join(its_formats), *numbers)
            formats.append(f"{len(settled)}s")
            values.append(source.constant(settled))
            continue
        for its_format, x in run:
            formats.append(its_format)
            if isinstance(x, Scalar):
                values.append(f"{source.constant(x.value)}({number(x.name)})")
            else:
                offset = x.offset + (x.tensor_map.start if x.tensor_map else 0)
                values.append(addresses[x.name] + (f" + {source.constant(offset)}" if offset else ""))
    return f"{source.constant(struct.Struct('<' + ''.join(formats)).pack)}({', '.join(values)})"
