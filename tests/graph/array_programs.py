"""Seeded random array programs, as Python source that any of NumPy, dpnp and CuPy can run.

Each line is tried on NumPy as it is drawn. Values stay small multiples of a quarter, so results compare exactly.
Only the last result is rounded.
"""

import random
import warnings
from contextlib import suppress
from typing import NamedTuple

import numpy as np

import gpudnn as dnn

TYPES = ["f4", "f4", "f4", "f8", "f8", "i4", "i8", "i1", "u1", "u4", "?"]
NUMBERS = ["2", "3", "-1", "0", "0.5", "-1.25", "100", "True", "n", "t", "k", "n - 2 * t", "max(k, t)"]
BINARY = ["{} + {}"] * 4 + ["{} - {}"] * 3 + ["{} * {}"] * 3
BINARY += ["{} > {}", "{} <= {}", "{} == {}", "{} // {}", "{} % {}", "{} & {}", "{} | {}", "{} ^ {}"]
BINARY += ["xp.maximum({}, {})", "xp.minimum({}, {})", "xp.logical_and({}, {})", "xp.subtract({}, {})"]
UNARY = ["-{}", "abs({})", "~{}", "{} ** 2", "{} / 4", "xp.sign({})", "xp.floor({})", "{}.copy()", "{} << 2", "{} >> 1"]
UNARY += ["xp.zeros_like({})", "xp.clip({}, 0, 5)", "xp.logical_not({})", "xp.isnan({})", "{}.T", "{}.ravel()"]
UNARY += ["xp.sort({}, axis=None)", "xp.cumsum({})", "{}[None]", "xp.flip({})", "{}.reshape(-1, 1)", "xp.diff({})"]
UNARY += ["xp.tile({}, 2)", "xp.gradient({}, axis=0)", "xp.nan_to_num({})", "xp.ptp({}, axis=0)", "{}[[1, 0]]"]
UNARY += ["xp.array_split({}, 2)[1]", "xp.ascontiguousarray({})", "xp.count_nonzero({}, axis=-1)", "{}.clip(min=1)"]
ROUNDED = ["xp.tanh({})", "xp.exp({} / 400)", "xp.sin({})", "xp.sqrt(abs({}))", "{}.mean()", "{}.var()", "{} / 3"]

NEEDS_VALUES = [".max() > 3", "> 1] * 2"]  # in lines that keep the function's Python running


class World(NamedTuple):
    """What changes between calls."""

    draw: int = 0  # of the arrays' values
    n: object = 3
    t: object = 0.75
    k: object = 2
    aliases: bool = False  # whether c is a view of a


def is_exact(values):
    arrays = [x for x in values.values() if isinstance(x, np.ndarray | np.generic)]
    floats = [x.astype("f8") for x in arrays if x.dtype.kind == "f"]
    is_small = all(x.size < 200_000 and x.dtype != "f2" for x in arrays)
    return is_small and all((abs(x) < 400).all() and (x * 4 % 1 == 0).all() for x in floats)


class Program:
    """`source` defines `f(xp, a, b, c, n, t)`. `g` is a global array, and `k` a global number."""

    def __init__(self, seed, may_need_values=True, lines=12):
        self._random = draw = random.Random(seed)
        sizes = [(7,), (5, 6), (5, 6), (4, 6, 5), (9, 20), (190, 200)]
        self._shape, self._seed, self._first = draw.choice(sizes), seed, World(aliases=draw.random() < 0.2)
        self._types = [draw.choice(TYPES) if draw.random() < 0.5 else "f4" for _ in range(4)]
        self._orders = [draw.choice("CCF") for _ in range(4)]
        self._lines, self._names = [], ["a", "b", "c"]
        self._values = self._run([], self._first)
        for _ in range(40 * lines):
            line = self._statement() if len(self._lines) < lines else None
            if line and (may_need_values or not any(word in line for word in NEEDS_VALUES)):
                self._try(line)
        results = draw.sample(self._names[3:], min(2, len(self._names) - 3)) + self._names[-1:]
        results.append(draw.choice(ROUNDED).format(f"{self._names[-1]}.astype('f4')"))
        self.source = "\n    ".join(["def f(xp, a, b, c, n, t):", *self._lines, f"return {', '.join(results)},"])

    def worlds(self):
        """The one that it was drawn in, twice; and then a few that each change one thing, and keep the values exact."""
        changes = [{"draw": 1}, {"t": -0.25}, {"t": 0.5}, {"k": 1}, {"k": -1}, {"n": 2}, {"k": 2.0}, {"t": 1}]
        changes.append({"aliases": not self._first.aliases})
        found = [self._first] * 2
        for change in self._random.sample(changes, 4):
            with suppress(ArithmeticError, IndexError, TypeError, ValueError, Warning):
                world = found[-1]._replace(**change)
                found += [world] * all(is_exact(self._run(self._lines[:n], world)) for n in range(len(self._lines) + 1))
        return [*found, self._first]

    def arrays(self, upload, world):
        """a, b, c and g."""
        values = np.random.default_rng([self._seed, world.draw]).integers(-8, 9, (4, *self._shape))
        a, b, c, g = (upload(x.astype(t, order=o)) for x, t, o in zip(values, self._types, self._orders, strict=True))
        return a, b, a[::-1] if world.aliases else c, g

    def _run(self, lines, world):
        values = dict(zip("abcg", self.arrays(lambda x: x, world), strict=True), xp=np, dnn=dnn, **world._asdict())
        with warnings.catch_warnings(), np.errstate(all="raise"):
            warnings.simplefilter("error")
            exec("\n".join(lines), values)
        return values

    def _try(self, line):
        try:
            values = self._run([*self._lines, line], self._first)
        except (ArithmeticError, IndexError, TypeError, ValueError, Warning):
            return
        if is_exact(values):
            self._lines.append(line)
            self._values = values
            self._names += [name] if (name := f"v{len(self._names)}") in values else []

    def _name(self):
        return self._random.choice(self._names[-3:] * 3 + self._names + ["g"])

    def _index(self):
        choices = [":", ":", "1:-1", "1:-1", "1:-1", "2:", ":-2", "::2", "1::2", "::-1", "0", "-1", "n", ":1"]
        return ", ".join(self._random.choice(choices) for _ in range(self._random.randint(1, len(self._shape))))

    def _operand(self, may_be_number=False):
        roll = self._random.random()
        if may_be_number and roll < 0.3:
            return f"({self._random.choice(NUMBERS)})"
        return f"{self._name()}[{self._index()}]" if roll > 0.7 else self._name()

    def _expression(self):
        draw, x, y = self._random, self._operand(), self._operand(may_be_number=True)
        axis, name = draw.choice([0, -1, 1]), self._name()
        reduction = draw.choice(["sum", "sum", "max", "min", "any", "argmax"])
        return draw.choice(
            [
                *[draw.choice(BINARY).format(*draw.sample([x, y], 2))] * 8,
                *[draw.choice(UNARY).format(x)] * 3,
                x,
                f"{x}.astype('{draw.choice(TYPES)}')" if draw.random() < 0.5 else f"({x} > 0).astype('f4')",
                f"xp.where({self._operand()} > 0, {x}, {y})",
                f"{name}[2:] + {name}[:-2] - 2 * {name}[1:-1]",
                f"xp.roll({name}, {draw.choice([1, -1, 2])}, axis={axis}) - xp.roll({name}, 1, axis=0)",
                f"{x}.{reduction}(axis={draw.choice([axis, None])}, keepdims={draw.random() < 0.5})",
                f"{name} - {name}.{reduction}(axis={draw.choice([axis, None])}, keepdims=True)",
                f"({name} * ({name} == {name}.max({axis}, keepdims=True))).sum({axis}) - {self._name()}.min({axis})",
                f"({name}[:, None] - {self._name()}[None, :3]).sum(axis={axis})",
                f"xp.concatenate([{x}, {self._operand()}], axis={axis})",
                f"xp.pad({x}, 1, mode='{draw.choice(['constant', 'edge', 'wrap', 'reflect', 'symmetric'])}')",
                f"xp.repeat({x}, 2, axis={axis})",
                f"xp.stack([{name}, {self._name()}], axis={axis})",
                f"{name}[{name} > 1].sum()" if draw.random() < 0.5 else f"{name}[{self._name()} > 1] * 2",
                f"{name} @ {self._name()}.T" if draw.random() < 0.5 else f"xp.outer({name}[0], {self._name()}[-1])",
                f"dnn.binary('max', {x}, {y})" if draw.random() < 0.5 else f"dnn.concat([{name}, {name} * 2], {axis})",
            ]
        )

    def _statement(self):
        draw, new, name, index = self._random, f"v{len(self._names)}", self._name(), self._index()
        value = draw.choice([self._operand(may_be_number=True), f"{self._name()}[{index}]", self._expression()])
        return draw.choice(
            [
                *[f"{new} = {self._expression()}"] * 9,
                *[f"{name}[{index}] = {value}"] * 2,
                f"{name}[{index}] {draw.choice('+-*')}= {value}",
                f"{name.replace('g', 'a')} {draw.choice('+-*')}= {value}",
                f"xp.add({self._operand()}, {value}, out={self._operand()})",
                f"{name}[{name} > 2] {draw.choice(['', '+', '*'])}= 2",
                f"m = {self._name()} > 0; {name}[m] = {self._name()}[m] - {name}[m]",
                f"for i in range(3): {name}[1:] = {name}[:-1] - {self._name()}[1:] + i",
                f"{new} = {self._expression()} if {name}.max() > 3 else {self._expression()}",
            ]
        )
