"""Reads which symbols an object file takes from outside itself. llvmlite has no call for that."""

from __future__ import annotations

import struct
from collections.abc import Iterator


def undefined(code: bytes) -> set[str]:
    """`code` is a 64-bit, little-endian object: ELF, or Mach-O on macOS."""
    starts = _elf(code) if code.startswith(b"\x7fELF") else _mach_o(code)
    return {code[start : code.index(0, start)].decode() for start in starts} - {""}


def _elf(code: bytes) -> Iterator[int]:
    """Where each name starts."""
    symbol_table, no_section = 2, 0
    first, header_bytes, count = struct.unpack_from("<40xQ10xHH", code)
    sections = [struct.unpack_from("<4xI16xQQI", code, first + i * header_bytes) for i in range(count)]
    for kind, offset, size, link in sections:
        if kind == symbol_table:
            symbols = struct.iter_unpack("<I2xH16x", code[offset : offset + size])
            yield from (sections[link][1] + name for name, section in symbols if section == no_section)


def _mach_o(code: bytes) -> Iterator[int]:
    symbol_table, external_and_undefined = 2, 1
    (commands,), at = struct.unpack_from("<16xI", code), 32
    for _ in range(commands):
        kind, size = struct.unpack_from("<II", code, at)
        if kind == symbol_table:
            offset, count, names = struct.unpack_from("<III", code, at + 8)
            symbols = struct.iter_unpack("<IB11x", code[offset : offset + 16 * count])
            yield from (names + name for name, flags in symbols if flags == external_and_undefined)
        at += size
