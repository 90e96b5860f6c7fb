"""oneDNN's format tags, such as `nhwc`, `nChw16c` and `ABcd8b16a2b`, parsed by rule."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from gpudnn.descriptors.limits import MAX_INNER_BLOCKS

AXES = "abcdefghijkl"
# Each family of aliases, with its letters in the order of the logical axes. The last three are for recurrent layers.
_ALIASES = ("ncdhw", "goidhw", "tnc", "ldnc", "ldigo")
# oneDNN stores these with O outside I, against their spelling.
_MISSPELT = {"gIOhw2i8o16i2o": "gOIhw2i8o16i2o", "gIOdhw2i8o16i2o": "gOIdhw2i8o16i2o"}
_GRAMMAR = re.compile(r"([a-zA-Z]{1,12})((?:[1-9][0-9]{0,5}[a-z])*)")


class Block(NamedTuple):
    """`size` neighbours along `axis`, stored together in an inner tile."""

    size: int
    axis: int


class Layout(NamedTuple):
    """The axes from slowest to fastest, then the inner blocks from outermost to innermost."""

    order: tuple[int, ...]
    blocks: tuple[Block, ...] = ()

    def __str__(self) -> str:
        blocked = {block.axis for block in self.blocks}
        outer = "".join(AXES[axis].upper() if axis in blocked else AXES[axis] for axis in self.order)
        return outer + "".join(f"{size}{AXES[axis]}" for size, axis in self.blocks)


def channels_first(rank: int) -> Layout:
    return Layout(tuple(range(rank)))


def channels_last(rank: int) -> Layout:
    return Layout((0, *range(2, rank), 1)) if rank > 2 else channels_first(rank)


def parse_tag(tag: str, rank: int) -> Layout:
    """The layout that `tag` gives to a tensor of `rank` axes."""
    if not isinstance(tag, str):
        raise TypeError(f"a layout is a format tag such as 'nhwc' or 'nChw16c', got {tag!r}")
    try:
        return _parse(tag, rank)
    except ValueError as error:
        raise ValueError(f"format tag {tag[:80]!r}: {error}") from None


def _parse(tag: str, rank: int) -> Layout:
    match = _GRAMMAR.fullmatch(tag)
    if not match:
        raise ValueError("expected a letter per axis, then a size and a letter per inner block, as in 'nChw16c'")
    if tag in _MISSPELT:
        raise ValueError(f"oneDNN does not store this alias as it is spelt; expected {_MISSPELT[tag]!r}")
    outer = match[1]
    if "x" in outer:  # all the axes that the tag does not name
        outer = outer.replace("x", "".join(letter for letter in AXES[:rank] if letter not in outer.lower()), 1)
    letters = _logical_order(outer.lower())
    if len(letters) != rank:
        raise ValueError(f"it names {len(letters)} axes; expected {rank}, one for each axis of the tensor")

    inner = re.findall(r"([0-9]+)([a-z])", match[2])
    if len(inner) > MAX_INNER_BLOCKS:
        raise ValueError(f"it has {len(inner)} inner blocks; expected at most {MAX_INNER_BLOCKS}")
    capitals, blocked = {letter.lower() for letter in outer if letter.isupper()}, {letter for _, letter in inner}
    if capitals != blocked:
        raise ValueError(
            f"expected capitals for exactly the axes that have an inner block, "
            f"but the capitals are {sorted(capitals)} and the blocks are on {sorted(blocked)}"
        )
    order = tuple(letters.index(letter) for letter in outer.lower())
    return Layout(order, tuple(Block(int(size), letters.index(letter)) for size, letter in inner if size != "1"))


def _logical_order(letters: str) -> Sequence[str]:
    if len(set(letters)) != len(letters):
        raise ValueError("expected each axis once")
    for family in (AXES[: len(letters)], *_ALIASES):
        if set(letters) <= set(family):
            return sorted(letters, key=family.index)
    raise ValueError(f"expected letters from one of {AXES[: len(letters)]!r}, {_ALIASES[0]!r} or {_ALIASES[1]!r}")
