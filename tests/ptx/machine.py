"""Parses a kernel's PTX, and runs one work-group of it with all lanes at once."""

import re
from collections import defaultdict

import numpy as np

from ptx import matrices
from ptx.arithmetic import TYPES, compute, typed, untyped

_COLLECTIVE = ("bar", "shfl", "vote", "ldmatrix", "mma", "wgmma")


class Code:
    def __init__(self, text):
        text = re.sub(r"//.*", "", text)
        self.symbols, self.shared_bytes = {}, 16  # so that nothing is aligned to more than it asks for
        for name, size in re.findall(r"\.shared \.align \d+ \.b8 ([\w$]+)\[(\d*)\]", text):
            self.symbols[name] = self.shared_bytes
            self.shared_bytes += -(-int(size or 0) // 16) * 16
        self.symbols |= {name: int(n) for name, n in re.findall(r"\.b8 (\w+_param_(\d+))\[", text)}  # tensor maps
        self.labels, self.instructions = {}, []
        for statement in text[text.index("{", text.index(".entry")) :].split(";"):
            labels, guard, name, rest = re.fullmatch(
                r"([\s{}]*(?:[\w$]+:\s[\s{}]*)*)(@!?\S+\s)?\s*(\S*)(.*)", statement, re.S
            ).groups()
            self.labels |= dict.fromkeys(re.findall(r"[\w$]+", labels), len(self.instructions))
            if name and name[0] != ".":
                operands = [
                    re.findall(r"[^\s,{}]+", x) if x[0] == "{" else x for x in re.findall(r"\{.*?\}|[^\s,]+", rest)
                ]
                self.instructions.append((guard and guard.strip("@ \t"), name.split("."), operands))


class WorkGroup:
    def __init__(self, code, number, lanes, shared_bytes, parameters, tensors):
        self.code, self.parameters, self.tensors = code, parameters, tensors
        self.shared = np.full(code.shared_bytes + shared_bytes, 0xFF, np.uint8)
        self.registers = defaultdict(lambda: np.full(lanes, 0xDEADBEEFDEADBEEF, np.uint64))
        self.registers |= {"%tid.x": np.arange(lanes, dtype=np.uint64), "%ctaid.x": np.full(lanes, number, np.uint64)}
        self.counters = np.zeros(lanes, int)
        self.copies, self.multiplies = [[]], [[]]  # batches under way; the last is still open

    def run(self):
        """The lanes that are furthest behind go first. Those at a collective instruction wait for all the others."""
        instructions = self.code.instructions
        with np.errstate(all="ignore"):
            while stops := sorted(set(self.counters.tolist()) - {len(instructions)}):
                at = next((stop for stop in stops if instructions[stop][1][0] not in _COLLECTIVE), stops[0])
                words, self.active = instructions[at][1], self.counters == at
                assert words[0] not in _COLLECTIVE or self.active.all(), f"lanes diverge at {words}"
                self.execute(at)

    def execute(self, at):
        guard, words, operands = self.code.instructions[at]
        self.counters[self.active] += 1
        if guard:
            self.active &= typed(self.registers[guard.lstrip("!")], "pred") != (guard[0] == "!")
        if self.active.any():
            getattr(self, f"_{words[0]}", self._compute)(words, *operands)

    def get(self, operand):
        if isinstance(operand, list):
            return [self.get(x) for x in operand]
        if operand[0] == "[":
            base, _, offset = operand[1:-1].partition("+")
            return self.get(base) + self.get(offset or "0")
        if operand[0] in "-0123456789":
            number = int(operand[2:], 16) if operand[:2] in ("0f", "0d") else int(operand.rstrip("U"), 0)
        elif (number := self.code.symbols.get(operand)) is None:
            return self.registers[operand][self.active]
        return np.full(np.count_nonzero(self.active), number % 2**64, np.uint64)

    def set(self, operand, bits):
        for name, value in zip(operand, bits, strict=True) if isinstance(operand, list) else [(operand, bits)]:
            self.registers[name][self.active] = value

    def _locate(self, words, addresses, size, alignment):
        """The memory that holds `size` bytes at each address, and their indices in it."""
        addresses = (typed(addresses, "u32") if "shared" in words else addresses).astype(np.int64)
        assert not (addresses % alignment).any(), f"{words} is misaligned"
        for start, memory in [(0, self.shared)] if "shared" in words else self.tensors:
            if (start <= addresses).all() and (addresses + size <= start + len(memory)).all():
                return memory, (addresses - start)[:, None] + np.arange(alignment)
        raise AssertionError(f"{words} is out of bounds")

    def _compute(self, words, to, *operands):
        if isinstance(to, list):
            width = np.uint64(int(words[-1][1:]) // len(to))
            self.set(to, [self.get(operands[0]) >> width * np.uint64(i) for i in range(len(to))])
        elif isinstance(operands[0], list):
            width = int(words[-1][1:]) // len(operands[0])
            parts = (
                untyped(typed(x, f"b{width}")) << np.uint64(width * i) for i, x in enumerate(self.get(operands[0]))
            )
            self.set(to, sum(parts))
        else:
            self.set(to, compute(words, [self.get(x) for x in operands]))

    def _bra(self, words, label):
        self.counters[self.active] = self.code.labels[label]

    def _ret(self, words):
        self.counters[self.active] = len(self.code.instructions)

    def _bar(self, *_):
        pass

    _fence = _griddepcontrol = _bar

    def _ld(self, words, to, address):
        if "param" in words:
            return self.set(to, untyped(typed(self.parameters[[int(address[:-1].rpartition("_")[2])]], words[-1])))
        to = to if isinstance(to, list) else [to]
        size = len(to) * TYPES[words[-1]].itemsize
        active, starts = self.active, sorted(start for start, _ in self.tensors)
        homes = np.searchsorted(starts, self.get(address).astype(np.int64), "right")
        for home in set(homes.tolist()):  # the compiler may merge loads from two tensors
            self.active = active.copy()
            self.active[active] = homes == home
            memory, indices = self._locate(words, self.get(address), size, size)
            self.set(to, untyped(memory[indices].view(TYPES[words[-1]])).T)
        return None

    def _st(self, words, address, source):
        values = np.stack([typed(x, words[-1]) for x in self.get(source if isinstance(source, list) else [source])], 1)
        memory, indices = self._locate(words, self.get(address), values[0].nbytes, values[0].nbytes)
        memory[indices] = values.view(np.uint8)

    def _cp(self, words, *operands):
        if words[2] == "commit_group":
            self.copies.append([])
        elif words[2] == "wait_group":
            while len(self.copies) > int(operands[0]) + 1:
                for indices, content in self.copies.pop(0):
                    self.shared[indices] = content
        else:
            whole, sizes = int(operands[2]), typed(self.get(operands[3]), "u32").astype(np.int64)
            is_read, content = np.arange(whole) < sizes[:, None], np.zeros((len(sizes), whole), np.uint8)
            assert sizes.max() <= whole
            if sizes.any():
                memory, indices = self._locate(["global"], self.get(operands[1])[sizes > 0], sizes[sizes > 0], whole)
                content[is_read] = memory[indices[is_read[sizes > 0]]]
            _, indices = self._locate(words, self.get(operands[0]), whole, whole)
            self.shared[indices] = 0xFF
            self.copies[-1].append((indices, content))

    def _shfl(self, words, to, source, other, *_):
        lane, other = np.arange(np.count_nonzero(self.active)), self.get(other).astype(int)
        self.set(to, self.get(source)[lane ^ other if "bfly" in words else lane // 32 * 32 + other])

    def _vote(self, words, to, source, _):
        self.set(to, np.repeat(self.get(source).reshape(-1, 32).any(axis=1), 32))

    def _ldmatrix(self, words, to, address):
        memory, indices = self._locate(words, self.get(address), 16, 16)
        self.set(to, matrices.load_matrices(memory[indices], "trans" in words))

    def _mma(self, words, to, *operands):
        self.set(to, matrices.warp_multiply(words, *map(self.get, operands)))

    def _wgmma(self, words, *operands):
        if words[1] == "commit_group":
            self.multiplies.append([])
        elif words[1] == "wait_group":
            while len(self.multiplies) > int(operands[0]) + 1:
                for addresses, content in self.multiplies.pop(0):
                    assert (self.shared[addresses] == content).all(), "an operand changed during its multiplication"
        elif words[1] == "mma_async":
            sums, left, right, keeps, _, _, *flags = (*operands, "1", "1")[: max(len(operands), 6)]
            transposes = [flag == "1" for flag in ["0", "0", *flags][-2:]]
            old = self.get(sums if keeps == "1" else ["0"] * len(sums))
            sums, addresses = matrices.group_multiply(words, self.get([left, right]), transposes, old, self.shared)
            self.multiplies[-1].append((addresses, self.shared[addresses]))
            self.set(operands[0], sums)
