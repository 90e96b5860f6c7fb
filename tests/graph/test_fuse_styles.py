"""However a program is organised, `dnn.fuse` reaches its library's functions and keeps its meaning."""

import collections
import dataclasses
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial, wraps

import numpy as np
import pytest
from comparing import assert_fused, assert_same, module_of, noise, steps_of

import gpudnn as dnn


def both_ways(run):
    """`run` takes a decorator, and builds and calls its function anew."""
    assert_same(run(dnn.fuse), run(lambda function: function))


def test_the_library_is_reached_through_methods_properties_and_helpers(engine):
    xp = module_of(engine)
    sine = xp.sin

    def logged(function):
        return wraps(function)(lambda *arguments, **keywords: function(*arguments, **keywords))

    class Layer:
        def __call__(self, x):
            return xp.sin(x)

    class Model:
        def __init__(self):
            self.xp, self.layer = xp, Layer()

        @property
        def activation(self):
            return sine

        @logged
        def helper(self, x, *, function=sine):
            return self.xp.sin(function(x))

        def forward(self, x):
            return self.activation(self.layer(self.helper(x)))

    model, (x,) = Model(), noise(engine, 6)
    assert_fused(model.forward, x)
    assert_fused(partial(lambda f, x: sum(f(x) for _ in [0]), model.forward), x)
    exec(f"def imports(x):\n from {xp.__name__} import sin\n return sin(sin(sin(sin(x))))", names := {})
    assert_fused(names["imports"], x)


def test_stand_ins_pass_for_what_they_replace(engine):
    xp = module_of(engine)

    def relu(x):
        return xp.maximum(x, 0)

    gains, model = {relu: 2, xp: 3}, dataclasses.make_dataclass("Model", ["xp"])(xp)

    def run(decorate):
        @decorate
        def function(x, act, other):
            relu.calls = 1
            facts = act is relu, gains[act], gains[xp], model.xp == xp, other is model, isinstance(np.add, np.ufunc)
            return facts, act.__name__, act, xp

        return function(*noise(engine, 6), relu, model)

    both_ways(run)
    assert relu.calls == 1


@pytest.mark.parametrize("route", ["attribute", "method", "dict", "nonlocal", "escaped self"])
def test_an_argument_may_be_changed_under_another_name(engine, route):
    def run(decorate):
        (u,) = noise(engine, 6)
        fields = {"u": u[::-1]}

        class Solver:
            def clear(self):
                self.u[...] = 0

            @decorate
            def attribute(self, x):
                doubled = x * 2
                self.u[...] = 0
                return doubled

            @decorate
            def method(self, x):
                doubled = x * 2
                self.clear()
                return doubled

        @decorate
        def by_dict(x):
            doubled = x * 2
            fields["u"][...] = 0
            return doubled

        @decorate
        def by_cell(x):
            nonlocal u
            doubled = x * 2
            u *= 0
            return doubled

        @decorate
        def escaped(x):
            doubled = x * 2
            Solver.clear(*[solver])
            return doubled

        solver = Solver()
        solver.u = u
        routes = {"dict": by_dict, "nonlocal": by_cell, "escaped self": escaped}
        return (routes.get(route) or getattr(solver, route))(u), u

    both_ways(run)


def test_an_array_that_is_not_an_argument_may_come_first(engine):
    """Its own operators and methods then meet a lazy array."""

    def run(decorate):
        x, weights, *others = noise(engine, *[(4, 4)] * 3)

        def function(x):
            time.time()  # so that the Python runs
            y, (other,) = x * 2, others
            results = weights @ y, weights.dot(y), other @ y, other - y, other > y, other[y > 0]
            other[1:] = y[1:]
            return results

        return decorate(function)(x), others

    both_ways(run)


def test_a_sparse_matrix_of_cupy_s_multiplies_a_lazy_array(cuda):
    from cupyx.scipy.sparse import csr_matrix

    matrix = csr_matrix(*noise(cuda, (4, 4)))
    for function in (lambda x: (matrix @ (x * 2), matrix @ x[0]), lambda x: matrix.dot(x * 2)):
        steps_of(function, *noise(cuda, (4, 4)))


def test_a_closure_sees_what_its_sibling_assigns(engine):
    def run(decorate):
        u, v = noise(engine, 6, 6)

        def swap():
            nonlocal u, v
            u, v = v, u

        def function(x):
            swap()
            return u * 2

        return decorate(function)(u)

    both_ways(run)


def test_a_solver_keeps_its_fields_in_an_object(engine):
    xp = module_of(engine)

    class Plain:
        __slots__ = ("old", "u")

        def __init__(self, u, old):
            self.u, self.old = u, old

    def step(self):
        self.old[1:-1] = xp.abs(self.u[2:] + self.u[:-2])
        self.u, self.old = self.old * 2, self.u

    def run(kind, decorate):
        state, advance = kind(*noise(engine, 6, 6)), decorate(step)
        for _ in range(3):
            advance(state)
        return state.u, state.old

    record = dataclasses.make_dataclass("State", ["u", "old"])
    for kind in (Plain, record):
        both_ways(partial(run, kind))
    assert "computed early" not in dnn.fuse(step).explain(record(*noise(engine, 6, 6)))


def test_containers_keep_their_identity(engine):
    @dnn.fuse
    def function(state, again, kept):
        state["u"][0] = state["u"][0] * 2
        kept.appendleft(state)
        return state, again is state, collections.OrderedDict(u=again["u"][0])

    (x,), kept = noise(engine, 6), collections.deque()
    state = {"u": (inner := [x])}
    returned, is_same, ordered = function(state, state, kept)
    assert returned is state is kept[0] and is_same and state["u"] is inner and ordered["u"] is inner[0]
    assert_same(inner[0], x * 2)


def test_a_long_list_of_results_may_begin_with_a_number(host):
    steps_of(lambda x: [0.0, *[x * 2] * 100], *noise(host, 6))


def test_an_error_leaves_real_arrays_behind(engine):
    @dnn.fuse
    def function(x, frames):
        frames.append(x * 2)
        try:
            x[9]
        except IndexError:
            raise KeyError from None

    (x,), frames = noise(engine, 6), []
    with pytest.raises(KeyError):
        function(x, frames)
    assert_same(frames, [x * 2])


def test_a_generator_yields_real_arrays(engine):
    def frames(x):
        yield x[1:]

    assert_same(*(list(each(*noise(engine, 6))) for each in (dnn.fuse(frames), frames)))


def test_a_function_without_array_arguments_is_fused_too(engine):
    xp = module_of(engine)

    def function():
        x, y = xp.meshgrid(*[xp.linspace(0, 1, 300, dtype="f4")] * 2)
        return x * y + xp.ones(300, dtype="f4")

    assert_fused(function)


def test_a_table_on_the_host_neither_leads_nor_interrupts(engine):
    xp = module_of(engine)

    def function(shifts, x):
        doubled, weights = x * 2, np.array([1, 2])
        return xp.roll(doubled, int(shifts[0])) * float(weights[1])

    assert_fused(function, np.array([2]), *noise(engine, 6))


def test_another_package_s_methods_get_real_arrays(host):
    def function(x):
        y = x * 2
        random.shuffle(y)
        random.random(out=x, dtype="f4")
        return y

    found = []
    for each in (dnn.fuse(function), function):
        random, (x,) = np.random.default_rng(0), noise(host, (6, 2))
        found.append((each(x), x))
    assert_same(*found)


def test_threads_inside_may_use_lazy_arrays(host):
    def function(x):
        with ThreadPoolExecutor(2) as pool:
            parts = [pool.submit(np.sort, x * 2) for _ in range(50)]
            return [part.result() for part in parts]

    steps_of(function, *noise(host, 6))


def test_memory_stays_level_over_many_calls(host):
    step = dnn.fuse(lambda state, dt: {"u": state["u"] * dt})
    state = step({"u": np.ones(1000, "f4")}, 1.0)
    tracemalloc.start()
    for n in range(1000):
        state = step(state, 1 + n * 1e-9)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100_000


@pytest.mark.parametrize("usm_type", ["device", "shared"])
def test_results_keep_dpnp_s_queue_and_kind_of_memory(sycl, usm_type):
    import dpctl
    import dpnp

    def function(x, y):
        beside = dpnp.ones(6, dtype="f4", sycl_queue=x.sycl_queue, usm_type=x.usm_type)
        return x * 2, y * 2, x + y, beside, dpnp.ones(6, dtype="f4"), dpnp.ones(6, dtype="f4", device=x.device)

    queue = dpctl.SyclQueue(sycl.queue.sycl_device)
    x, y = (dpnp.arange(6, dtype="f4", sycl_queue=queue, usm_type=kind) for kind in (usm_type, "host"))
    got, wanted = dnn.fuse(function)(x, y), function(x, y)
    assert_same(got, wanted)
    assert [(z.sycl_queue, z.usm_type) for z in got] == [(z.sycl_queue, z.usm_type) for z in wanted]
