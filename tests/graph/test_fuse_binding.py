"""A fused function's Python is skipped only where nothing could tell, and nothing that it reads is ever stale."""

import dataclasses
import functools
import gc
import math
import random
import sys
import time
import warnings
import weakref
from types import ModuleType, SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
from comparing import assert_same, module_of, noise

import gpudnn as dnn
from gpudnn.graph.trace import Trace

X = np.arange(1, 7, dtype=np.float32)


@pytest.fixture
def traces(monkeypatch):
    """It gets an item whenever a function's Python runs, in a rehearsal too."""
    seen, start = [], Trace.__init__
    monkeypatch.setattr(Trace, "__init__", lambda *arguments: seen.append(1) or start(*arguments))
    return seen


def defined(source):
    """A module of its own, so that tests may change its globals."""
    module = ModuleType("program")
    vars(module).update(np=np, math=math, dataclasses=dataclasses, functools=functools, Namespace=SimpleNamespace)
    exec(source.replace("; def", "\ndef").replace("; class", "\nclass"), vars(module))
    return module


def assert_bound(traces, call):
    for _ in range(3):
        call()
    traces.clear()
    call()
    assert not traces


CLASS = "class C:\n k = 2\n def m(self, x): return x * self.k\n @property\n def p(self): return self.k\nc = C()"
CHANGES = [
    ("k = 2; def f(x): return x * k", ["k = 3", "k = 3.5", "k = x + 1", "k[0] = 9", "k = np.float64(2)"]),
    ("k = 1; def f(x): return x.astype(bool) * k", ["k = 1.0", "k = True", "k = np.int8(1)", "k = 1"]),
    ("k = 0.0; def f(x): return np.copysign(x, k)", ["k = -0.0", "k = math.nan", "k = -math.nan", "k = 0.0"]),
    ("k = 1; def f(x): return x * (np.arange(6) == k) + (k != 3 + 0j)", ["k = 2", "k = 3", "k = 4"]),
    ("k = 0.5; def f(x): return x * (k is np.nan)", ["k = 1.5", "k = np.nan", "k = float('nan')"]),
    ("j, k = (1.5,), (0.5 + len('a'),); def f(x): return x * (j is k)", ["k = j", "k = tuple([*j])"]),
    ("def f(x): return x * abs(-2)", ["abs = lambda n: n", "del abs"]),
    ("def f(x, k=2, *, j=1): return x * k + j", ["f.__defaults__ = (3,)", "f.__kwdefaults__['j'] = 4"]),
    ("def g(x): return x * 2\ndef f(x): return g(x)", ["g.__code__ = (lambda x: x + 2).__code__", "g = np.negative"]),
    ("f = (lambda k: lambda x: x * k)(2)", ["f.__closure__[0].cell_contents = 5"]),
    ("k = [1, 2]; def f(x): return x * sum(k)", ["k[0] = 4", "k.append(1)", "k = (1, 2)", "k = range(4)"]),
    ("k = {'a': 1, 'b': 2}; def f(x): return x * [*k.values()][0]", ["k['a'] = 3", "k['a'] = k.pop('a')"]),
    ("k = {1: 2}; def f(x): return x.astype(bool) * [*k][0]", ["k = {True: 2}", "k = {1.0: 2}"]),
    ("k = slice(1, 3); def f(x): return x[k] * 2", ["k = slice(2, 4)", "k = 3", "k = None"]),
    ("k = np.ones(2, 'f4'); def f(x): return x * k[1]", ["k[1] = 3", "k = k[::-1]", "k = k[:, None]"]),
    ("k = np.ones(2, int); def f(x): return x[int(k[0]) :] * 2 if k[1] else x", ["k[0] = 2", "k[1] = 0"]),
    ("m = type(np)('m'); m.k = 2; def f(x): return x * m.k", ["m.k = 3", "m = Namespace(k=4)", "m.k = 5"]),
    ("g = functools.partial(lambda x, k: x * k, k=2); def f(x): return g(x)", ["g.keywords['k'] = 3"]),
    (CLASS + "; def f(x): return c.m(x)", ["C.k = 3", "c.k = 4", "C.m = lambda c, x: x + 1", "c.m = np.negative"]),
    (CLASS + "; def f(x): return x * c.p", ["c.k = 3", "C.p = 7", "C.__getattribute__ = lambda *_: 8"]),
    (CLASS + "; c.k = 3; def f(x): return x * c.k", ["C.k = property(lambda c: 4)", "c.__class__ = type('D', (), {})"]),
    (CLASS + "; def f(x): return x * getattr(c, 'j', 2) + hasattr(c, 'i')", ["c.j = 3", "C.i = 0", "del c.j"]),
    (CLASS + "; def f(x): return x * isinstance(c, (int, C)) + (type(c) is C)", ["c = 1", "c = type('D', (C,), {})()"]),
    ("k = 2; def f(x): return x.__array_namespace__().sin(x) * k if hasattr(x, 'T') else x", ["k = 3"]),
    (CLASS + "; C.__getattr__ = lambda c, n: getattr(np, n); def f(x): return c.sin(x)", ["np = Namespace(sin=abs)"]),
    ("import abc; class C(abc.ABC): pass; def f(x): return x * isinstance(2, C)", ["C.register(int)"]),
    ("k = 2; def f(x): return x * isinstance(k, int | bool)", ["k = 2.0"]),
    ("k = 1.5; def f(x): return x * (k in [np.nan])", ["k = 2.5", "k = np.nan", "k = float('nan')", "k = np.nan"]),
    ("m = np; def f(x): return x * len(m.__name__)", ["m = math"]),
    ("class C:\n __slots__ = 'k'\nc = C(); c.k = 2; def f(x): return x * c.k", ["c.k = 3", "C.k = 4"]),
    ("a, b = [1], [1]; def f(x): return x * 2 if a is b else x + 1", ["b = a", "b = [1]"]),
    ("a, b = [1], [1]; def f(x):\n a[0] = 3\n y = x * b[0]\n a[0] = 1\n return y", ["b = a"]),
    ("k = 'a'; def f(x): return x * 2 if k == 'a' else x + 1", ["k = 'b'", "k = None"]),
    ("k = np.float32; def f(x): return x.astype(k)", ["k = int", "k = np.dtype('f8')", "k = np.dtype('f4')"]),
    ("k = 2.5; def f(x): return x * np.linspace(0, k, 6, dtype='f4')", ["k = 3.5", "k = 4.5"]),
    ("k = 1; def f(x): return x.astype('i1') + k", ["k = 2", "k = 3", "k = 100", "k = 1000"]),
    ("k = 1.5; def f(x): return x * math.sqrt(1 / k) if k < 9 else x", ["k = 2.", "k = 10.", "k = 0.", "k = -1."]),
    ("k = 1; def f(x): return x * float(k)", ["k = 2", "k = 3", "k = '4'"]),
    ("k = 1.5; def f(x): return x ** k", ["k = 2.5", "k = 2.0", "k = 0.5", "k = 2"]),
]


@pytest.mark.parametrize(("source", "changes"), CHANGES)
def test_nothing_that_it_reads_is_stale(host, traces, source, changes):
    def outcome(function):
        try:
            return function(X)
        except (ArithmeticError, ValueError) as error:
            return repr(error)

    for first in range(len(changes)):  # so that each change meets a call that was bound before it
        program = defined(source)
        for change in changes[:first]:
            exec(change, vars(program), vars(program).update(x=X))
        fused = dnn.fuse(program.f)
        assert_bound(traces, lambda: fused(X)) if first == 0 else outcome(fused)  # noqa: B023
        for change in changes[first:]:
            exec(change, vars(program), vars(program).update(x=X))
            for _ in range(2):
                assert_same(outcome(fused), outcome(program.f), label=change)


EFFECTS = [
    "global n; n += 1",
    "log.append(1)",
    "log.append(len(log))",
    "log.append(log[-1] + 1 if log else 0)",
    "log.insert(0, len(log)); del log[1:]",
    "box.n += 1",
    "box.last = x * box.n; box.n = -box.n",
    "table['n'] += 1",
    "table[len(table)] = 0",
    "g.n += 1",
    "g.n = next(numbers)",
    "C.n += 1",
    "module.n += 1",
    "c.p",
    "c.p = 1",
    "c.missing",
    "c[0]",
    "bool(c)",
    "C()",
    "cell()",
    "cached(next(numbers))",
    "print(1)",
    "warnings.warn('look')",
    "log.append(random.random())",
    "log.append(generator.random())",
    "x = x + np.random.rand()",
    "array[0] += 1",
    "array.fill(len(log)); log.append(0)",
    "np.frompyfunc(log.append, 1, 1)(1)",
    "exec('n += 1', globals())",
    "import builtins; builtins.print(2)",
    "attributes['n'] += 1; box.m = box.n",
]
WORLD = """
import itertools, random, warnings
n, log, box, table, numbers, array = 0, [], Namespace(n=1), {'n': 0}, itertools.count(), np.zeros(2)
attributes, module, generator = vars(box), type(np)('module'), np.random.default_rng(0)
def g(): pass
def note(*_): return log.append(1) or True
class C:
    p = property(note, note)
    __getattr__ = __getitem__ = __bool__ = note
    def __init__(self): note()
def counter(n=0):
    def cell():
        nonlocal n
        n += 1
    return cell
c, cell, cached = C(), counter(), functools.cache(note)
g.n = C.n = module.n = 0
def state(): return n, log, [*vars(box).items()], table, g.n, C.n, module.n, cell.__closure__[0].cell_contents, array
def f(x):
    {}
    return x * 2
"""


@pytest.mark.parametrize("effect", EFFECTS)
def test_an_effect_happens_once_on_every_call(host, capsys, effect):
    def run(decorate):
        program = defined(WORLD.replace("{}", effect))
        random.seed(0), np.random.seed(0)
        function = decorate(program.f)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            results = [function(X) for _ in range(12)]
        return results, program.state(), len(caught), capsys.readouterr().out

    assert_same(run(dnn.fuse), run(lambda function: function))


def test_the_clock_is_read_on_every_call(host):
    fused = dnn.fuse(lambda x: (x * 2, time.perf_counter_ns()))
    assert len({fused(X)[1] for _ in range(12)}) == 12


def test_a_number_that_changes_runs_no_python(engine, traces):
    xp, (x,) = module_of(engine), noise(engine, 6)

    def function(x, t, step):
        return xp.sin(x - 2 * math.pi * t) * math.exp(-t / 100) + (step if step % 2 else max(t, 0.5))

    fused = dnn.fuse(function)
    for step in range(60):
        if step == 40:
            traces.clear()
        assert_same(fused(x, step * 0.1, step), function(x, step * 0.1, step), 1e-4)
    assert not traces


class Parameters(NamedTuple):
    dt: float
    edge: int


@dataclasses.dataclass
class Report:
    peak: object
    t: float


def test_a_solver_keeps_its_state_in_an_object_and_runs_no_python(engine, traces):
    xp = module_of(engine)

    class Solver:
        def __init__(self):
            self.u, self.old = noise(engine, 9, 9)
            self.t, self.steps, self.parameters, self.history = 0.0, 0, Parameters(0.125, 1), []

        @property
        def inside(self):
            return slice(self.parameters.edge, -self.parameters.edge)

        @staticmethod
        def curvature(u):
            return u[2:] + u[:-2] - 2 * u[1:-1]

        def step(self):
            self.old[self.inside] = self.u[self.inside] + self.parameters.dt * self.curvature(self.u) + self.t
            self.u, self.old = self.old, self.u
            self.t += self.parameters.dt
            self.steps += 1
            self.history.append((self.t, self.u.sum()))
            return Report(xp.max(self.u), self.t)

    plain, solver, step = Solver(), Solver(), dnn.fuse(Solver.step)
    for turn in range(8):
        if turn == 4:
            traces.clear()
        got, wanted = step(solver), plain.step()
        assert_same([*vars(got).values(), *vars(solver).values()], [*vars(wanted).values(), *vars(plain).values()])
    assert type(got) is Report and not traces


def test_arguments_may_overlap_after_calls_in_which_they_did_not(engine, traces):
    def function(a, b):
        a[...] = b * 2
        return b + 1

    def run(function):
        x, y = noise(engine, 9, 9)
        pairs = [(x[1:], y[1:])] * 3 + [(x[1:], x[:-1]), (x[:-1], x[:-1]), (z := y[1:], z), (x[1:], y[:-1])]
        return [function(*pair) for pair in pairs], x, y

    assert_same(run(dnn.fuse(function)), run(function))


def test_an_array_that_differs_is_noticed(host, traces):
    def function(x, out):
        out += x
        return x * 2

    fused, out = dnn.fuse(function), np.zeros(6, "f4")
    assert_bound(traces, lambda: fused(X, out))
    for x in (X[::-1], X.astype("i2"), X[:1], X.astype(">f4"), X.view(np.recarray), 2.0):
        assert_same(fused(x, out.copy()), function(x, out.copy()))
    out.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        fused(X, out)
    with np.errstate(over="raise"), pytest.raises(FloatingPointError):
        fused(np.full(6, 3e38, "f4"), X.copy())


def test_each_call_returns_new_arrays_and_containers(engine, traces):
    xp, (x,) = module_of(engine), noise(engine, 300)

    @dnn.fuse
    def function(x, kept):
        y = x * 2
        return [y, y[1:], y], {"grid": xp.arange(300, dtype="f4")}, x[::2], kept

    kept = [1]
    assert_bound(traces, lambda: function(x, kept))
    for _ in range(2):
        (y, part, again), made, half, same = function(x, kept)
        assert again is y and same is kept
        assert_same((y, made["grid"], half), (x * 2, xp.arange(300, dtype="f4"), x[::2]))
        made["grid"][...] = part[...] = 0
        assert float(y.sum()) == float(x[0]) * 2


@pytest.mark.skipif(sys.version_info < (3, 11), reason="its bytecode does not show that `float` is only called")
def test_what_is_left_to_the_library_runs_between_the_launches(engine, traces):
    xp = module_of(engine)

    def function(x, positions):
        paths = xp.cumsum(x * 2, axis=1)[:, 1:]
        chosen = (paths + 1)[positions]
        return xp.sort(chosen, axis=0) - paths[0], float(chosen.max()), [x.sum().item()]

    fused, (x, y) = dnn.fuse(function), noise(engine, (4, 5), (4, 5))
    first, second = (engine.array(np.array(positions)) for positions in ([0, 1, 1], [3, -1, 2]))
    assert_bound(traces, lambda: fused(x, first))
    (got, *numbers), (wanted, *wanted_numbers) = fused(y, second), function(y, second)
    assert_same(got, wanted)
    assert not traces and numbers[0] == pytest.approx(wanted_numbers[0]) and type(numbers[1][0]) is float


@pytest.mark.parametrize("writes_first", [False, True])
def test_a_position_out_of_range_raises_at_the_user_s_line(host, writes_first):
    def function(x, positions):
        if writes_first:
            x += 1
        return x[positions] * 2

    fused, x = dnn.fuse(function), X.copy()
    fused(x, np.array([1])), fused(x, np.array([2]))
    with pytest.raises(IndexError) as raised:
        fused(x, np.array([6]))
    assert raised.traceback[-1].name != "bound" and "function" in [entry.name for entry in raised.traceback]
    assert_same(x, X + 3 * writes_first)


def test_gpudnn_s_functions_long_loops_and_other_fused_functions_are_bound_too(host, traces):
    inner = dnn.fuse(lambda x: dnn.eltwise(x, [dnn.post.relu()]))

    def function(x):
        for turn in range(150):
            x = inner(x * 0.5) + turn
        return x

    fused = dnn.fuse(function)
    assert_bound(traces, lambda: fused(X))
    assert_same(fused(X - 3), function(X - 3))


def test_a_bound_call_keeps_nothing_of_the_caller_s_alive(host):
    holder = Report(np.ones(6, "f4"), 2.0)
    references, fused = [weakref.ref(holder), weakref.ref(holder.peak)], dnn.fuse(lambda c: c.peak * c.t)
    gc.disable()
    try:
        fused(holder)
        del holder
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def test_a_debugger_sees_every_call(host):
    def function(x):
        return x * 2

    fused, seen, usual = dnn.fuse(function), [], sys.gettrace()
    fused(X)
    sys.settrace(lambda frame, *_: seen.append(frame.f_code))
    try:
        fused(X), fused(X)
    finally:
        sys.settrace(usual)
    assert seen.count(function.__code__) == 2


def test_explain_says_why_the_python_runs(host):
    assert dnn.fuse(lambda x: x * random.random()).explain(X).endswith("its Python runs on every call: it calls random")
    assert "Python" not in dnn.fuse(lambda x: x * 2).explain(X)
