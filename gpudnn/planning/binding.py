"""Binds a call that has just run, so that later calls of the same kind skip everything but the launch.

A bound call is one straight-line function. That of `dnn.binary("add", x, 2.5)` amounts to:

    def bound(arguments, depends):
        if arguments["op"] != "add" or arguments["out"] is not None or ...: return
        if plan_key("b", arguments["b"]) != "float": return
        if (a := arguments["a"]).shape != shape or a.strides != strides or ...: return
        dst, address, owner = allocate()
        launch(pack(address_of(a), address, arguments["b"]))
        return dst

The array library writes the guards, and the engine the launch: calling either would cost as much as running it.
It returns None, with nothing written, for any call that differs, or that is observed or recorded. That call takes the
general path, which alone validates, explains and makes copies.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

from gpudnn.descriptors.attributes import PostOp, Quant
from gpudnn.descriptors.numbers import Number, number_class, plain
from gpudnn.ops.operands import QUANT_FIELDS, exactly, frozen, map_operands
from gpudnn.runtime.arrays import Library, add_guard, guard_for
from gpudnn.runtime.engine import Data, Spelt
from gpudnn.runtime.index_check import IndexCheck
from gpudnn.runtime.observers import OBSERVERS, RECORDER
from gpudnn.runtime.runner import Runner
from gpudnn.runtime.source import Source

Bound = Callable[[Mapping[str, Any], Sequence[Any]], Any]  # takes a call's arguments, and the events that it follows
_MOST_BOUND = 32  # in one list. Trying them all takes a fraction of the general path's time
_RETRY = 16  # calls that take the general path for each that is bound, since binding costs as much as several


def plan_key(name: str, operand: Any) -> Any:
    """What a plan may depend on. A convolution's zero point decides which implementations can take it."""
    return number_class(operand) if isinstance(operand, Number) and name != "src_zero_point" else operand


def operand_names(name: str, argument: Any) -> list[str]:
    """Of the arrays and numbers in an argument, in their order."""
    found: dict[str, Any] = {}
    map_operands(name, argument, found.setdefault)
    return list(found)


def is_due(runner: Runner) -> bool:
    """Counts a call that took the general path, and says whether to bind it. A call that is made once never is."""
    runner.unbound_calls += 1
    return runner.unbound_calls % _RETRY == 2


def bind(
    known: list[Bound],
    runner: Runner,
    checks: Sequence[IndexCheck],
    arguments: Mapping[str, Any],
    operands: Mapping[str, Sequence[str]],
    arrays: Mapping[str, Data],
    numbers: Mapping[str, Number],
    like: Data | None = None,
) -> None:
    """Add the call to the `known` ones, unless it needs copies or mixes array libraries.

    `operands` names the arrays and numbers inside each argument that has any, and the other arguments are options.
    A function's call has an input to be `like`: it allocates the outputs that it lacks, and returns them all.
    A primitive's call returns its event.
    """
    library = arrays["dst"].library
    if any(data.library is not library for data in arrays.values()) or runner.awkward(arrays):
        return
    call = _Call(runner, library, arrays, numbers)
    call.check_arguments(arguments, operands)
    if call.check_arrays():
        call.check_indices(checks)
        call.launch(like)
        known[:] = call.source.function(), *known[: _MOST_BOUND - 1]


def _option_key(option: Any) -> Any:
    return exactly(frozen(option))


def _is_literal(value: Any, is_option: bool) -> bool:
    """A tuple of integers and strings, or one of those. Among operands, only a tuple that has none."""
    if type(value) is tuple:
        return all(_is_literal(item, is_option) for item in value)
    return is_option and type(value) in (int, str)


class _Call:
    """Writes the function. `at` is always the name of one of its variables."""

    def __init__(
        self, runner: Runner, library: Library, arrays: Mapping[str, Data], numbers: Mapping[str, Number]
    ) -> None:
        self.source = Source("bound(arguments, depends)")
        self._runner, self._library, self._data, self._constant = runner, library, arrays, self.source.constant
        self._decline_if = self.source.decline_if
        self._numbers = {name: self._constant(number) for name, number in numbers.items()}  # unless a call has its own
        self._given: dict[str, tuple[str, Any]] = {}  # for each array, its variable and its value in this call
        self._arrays: dict[str, str] = {}
        self._addresses: dict[str, str] = {}
        self._owners: dict[str, str] = {}
        self._verdicts: list[str] = []  # of index checks, to be asked for after the launch

    def check_arguments(self, arguments: Mapping[str, Any], operands: Mapping[str, Sequence[str]]) -> None:
        """All but the arrays, which cost the most."""
        self._decline_if(f"{self._constant(OBSERVERS.get)}() or {self._constant(RECORDER.get)}() is not None")
        self._decline_if(f"len(arguments) != {len(arguments)}")
        for name, value in arguments.items():
            at = self.source.variable()
            self.source.add(f"try: {at} = arguments[{name!r}]", "except KeyError: return")
            self._check(at, value, iter(operands[name]) if name in operands else None)

    def _check(self, at: str, value: Any, names: Iterator[str] | None) -> None:
        """`names` has those of the operands in `value`, or is None in an option."""
        if value is None or (names is None and isinstance(value, bool)):
            return self._decline_if(f"{at} is not {value}")
        if _is_literal(value, names is None):
            return self._decline_if(self._differs(at, value))
        self._decline_if(f"type({at}) is not {self._constant(type(value))}")
        if isinstance(value, list | tuple):
            self._decline_if(f"len({at}) != {len(value)}")
            for position, item in enumerate(value):
                is_option = isinstance(value, PostOp) and item is not value.operands
                self._check(self.source.assign(f"{at}[{position}]"), item, None if is_option else names)
        elif names is None:
            self._check_option(at, value)
        elif isinstance(value, Quant):
            for field in QUANT_FIELDS:
                self._check(self.source.assign(f"{at}.{field}"), getattr(value, field), names)
        elif isinstance(plain(value), Number):
            self._check_number(at, value, next(names))
        else:
            self._given[next(names)] = at, value

    def _differs(self, at: str, literal: Any) -> str:
        """A default, or a literal in the caller's code, is the very same object in each call."""
        known, kind = self._constant(literal), self._constant(type(literal))
        ways = [f"{at} != {known}"]
        if type(literal) is tuple:
            ways = [f"len({at}) != {len(literal)}", *(self._differs(f"{at}[{i}]", x) for i, x in enumerate(literal))]
        return f"{at} is not {known} and (type({at}) is not {kind} or {' or '.join(ways)})"

    def _check_option(self, at: str, value: Any) -> None:
        differs = f"{self._constant(_option_key)}({at}) != {self._constant(_option_key(value))}"
        is_immutable = isinstance(value, Hashable) and frozen(value) is value
        self._decline_if(f"{at} is not {self._constant(value)} and {differs}" if is_immutable else differs)

    def _check_number(self, at: str, value: Any, name: str) -> None:
        if plain(value) is not value:
            at = self.source.assign(f"{self._constant(plain)}({at})")
        self._decline_if(
            f"{self._constant(plan_key)}({name!r}, {at}) != {self._constant(plan_key(name, plain(value)))}"
        )
        self._numbers[name] = at

    def check_arrays(self) -> bool:
        """Returns whether each has a guard that passes it."""
        runner = self._runner
        for name, (at, array) in self._given.items():
            model = array, self._data[name], name in runner.outputs
            if not ((guard := guard_for(*model)) and guard(array) and (found := add_guard(self.source, at, *model))):
                return False
            self._arrays[name], self._addresses[name], self._owners[name] = at, *found
        for output, name, low, high, may_coincide in runner.overlaps:
            if output in self._given and name in self._given:
                gap = self.source.assign(f"{self._addresses[name]} - {self._addresses[output]}")
                self._decline_if(
                    f"{self._constant(low)} < {gap} < {self._constant(high)}" + f" and {gap}" * may_coincide
                )
        return True

    def check_indices(self, checks: Sequence[IndexCheck]) -> None:
        """A result that this call allocates is computed meanwhile: its kernel is safe, and nobody has seen it yet."""
        for check in checks:
            indices = f"{self._addresses[check.name]}, {self._owners[check.name]}, {self._constant(self._library)}"
            verdict = self.source.assign(f"{self._constant(check.start)}({indices}, depends)")
            if self._given.keys().isdisjoint(self._runner.outputs):
                self._verdicts.append(verdict)
            else:
                self._decline_if(f"not {verdict}()")

    def _unpacked(self, expression: str, count: int) -> list[str]:
        names = [self.source.variable() for _ in range(count)]
        self.source.add(f"{', '.join(names)} = {expression}")
        return names

    def launch(self, like: Data | None) -> None:
        runner, library, constant = self._runner, self._library, self._constant
        for name in [name for name in runner.outputs if name not in self._given]:
            assert like is not None
            allocate = constant(library.allocator(like.engine, self._data[name].desc, like))
            self._arrays[name], self._addresses[name], self._owners[name] = self._unpacked(f"{allocate}()", 3)
        for name, alignment in runner.alignments:
            self._decline_if(f"{self._addresses[name]} % {constant(alignment)}")
        for name in runner.outputs:
            if name in self._given and library.note_write:
                self.source.add(f"{constant(library.note_write)}({self._owners[name]})")

        call = Spelt(self._addresses, self._owners, self._numbers, library)
        if like:
            self.source.add(runner.program.spell_quick_launch(self.source, call))
            results = ", ".join(self._arrays[name] for name in runner.outputs)
        else:
            results = self.source.assign(runner.program.spell_launch(self.source, call, "depends"))
        for verdict in self._verdicts:
            self._decline_if(f"not {verdict}()")
        self.source.add(f"return {results}")
