"""`Lazy`: an array whose values may not be computed yet. What it cannot record, its own library does."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from math import prod, trunc
from typing import Any, NamedTuple

import numpy as np

from gpudnn.descriptors.desc import Shape
from gpudnn.graph import ufuncs
from gpudnn.graph.bytecode import runs_operator
from gpudnn.graph.forms import NotLazy
from gpudnn.graph.library.dispatch import REFUSALS, attempt, call_library
from gpudnn.graph.library.indexing import get_item, set_item
from gpudnn.graph.library.table import FUNCTIONS
from gpudnn.graph.namespaces import substitute
from gpudnn.graph.selections import materialize, selection_of
from gpudnn.graph.trace import NUMBERS, Trace, Traced
from gpudnn.runtime.arrays import Library, Tensor, register

_ARITHMETIC = {"add": "add", "sub": "sub", "mul": "mul", "truediv": "div", "floordiv": "floor_divide"}
_ARITHMETIC |= {"mod": "remainder", "pow": "power", "lshift": "left_shift", "rshift": "right_shift"}
_ARITHMETIC |= {"and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor"}
_OTHER_OPERATORS = {"neg": "negative", "pos": "positive", "abs": "abs", "invert": "invert"}
_OTHER_OPERATORS |= {name: name for name in ("ge", "gt", "le", "lt", "eq", "ne")}
_METHODS = ["sum", "mean", "prod", "max", "min", "argmax", "argmin", "any", "all", "var", "std", "cumsum"]
_METHODS += ["astype", "clip", "dot", "ravel", "round", "repeat", "squeeze", "swapaxes"]
_READS: dict[str, Any] = {"bool": bool, "int": int, "float": float, "complex": complex, "index": operator.index}
_READS |= {"str": str, "repr": repr, "format": format, "bytes": bytes, "trunc": trunc, "hash": hash}
_EAGER: dict[str, Any] = {"round": round, "contains": operator.contains, "imatmul": operator.imatmul}
_EAGER |= {"divmod": divmod, "rdivmod": lambda x, other: divmod(other, x), "delitem": operator.delitem}
_PLACE = ("device", "sycl_queue", "sycl_device", "sycl_context", "usm_type")  # the same for all arrays of a trace


def _sizes(arguments: tuple[Any, ...]) -> Any:
    """A method takes its sizes or axes together, or one by one."""
    return arguments[0] if len(arguments) == 1 else arguments


def _reshape(trace: Trace, x: Any, first: Any, *others: Any) -> Any:
    return FUNCTIONS["reshape"](trace, x, _sizes((first, *others)))


def _transpose(trace: Trace, x: Any, *axes: Any) -> Any:
    return FUNCTIONS["transpose"](trace, x, _sizes(axes) if axes else None)


def _copy(trace: Trace, x: Any, order: str = "C") -> Any:
    return x if x._form.is_scalar else FUNCTIONS["copy"](trace, x, order)


def _flatten(trace: Trace, x: Any) -> Any:
    return FUNCTIONS["copy"](trace, x, "C").reshape(-1)


def _fill(trace: Trace, x: Any, value: Any) -> None:
    ufuncs.assign(trace, x, value if type(value) in NUMBERS else None)


def _not_recorded(*arguments: Any, **keywords: Any) -> None:
    raise NotLazy("it is not recorded")


class _OfClassAlone(NamedTuple):
    """NumPy asks the class for `__array_ufunc__`. CuPy's operators ask the instance, and defer if it is None."""

    method: Callable[..., Any]

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self.method if instance is None else None


class Lazy(Traced):
    __slots__ = ()
    __array_priority__ = 1000

    def _passes_for(self) -> Any:
        """So that `isinstance` answers as it would for the array, but to CuPy's operators, which then defer to ours."""
        if self._trace.is_frozen or runs_operator(sys._getframe(1)):
            return type(self)
        if selection_of(self):
            return self._trace.library.array_class
        if self._form.is_scalar:
            return self.dtype.type
        return Tensor if self._is_tensor else self._trace.library.array_class

    __class__: Any = property(_passes_for)

    @property
    def _is_tensor(self) -> bool:
        trace, desc = self._trace, self._form.desc
        return not (desc.is_native and trace.library.has_type(trace.engine, desc.dtype))

    @property
    def shape(self) -> Shape:
        return self._form.shape

    @property
    def ndim(self) -> int:
        selection = selection_of(self)
        return selection.axis + 1 + selection.trailing if selection else len(self._form.shape)

    @property
    def size(self) -> int:
        return prod(self._form.shape)

    @property
    def dtype(self) -> Any:
        if selection := selection_of(self):
            return selection.values.dtype
        dtype = self._form.desc.dtype
        return dtype if not self._trace.is_frozen and self._is_tensor else dtype.dtype

    @property
    def itemsize(self) -> int:
        return self._form.desc.dtype.dtype.itemsize

    @property
    def T(self) -> Any:
        return self.transpose()

    @property
    def mT(self) -> Any:
        return self.swapaxes(-1, -2) if self.ndim > 1 else self.__getattr__("mT")

    @property
    def real(self) -> Any:
        return self

    @real.setter
    def real(self, values: Any) -> None:
        self[...] = values

    @property
    def nbytes(self) -> int:
        return self._form.desc.nbytes if self._is_tensor else self.size * self.itemsize

    def __len__(self) -> int:
        return self.shape[0] if self.shape else self._trace.eagerly("len", len, self)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self))) if self.shape else self._trace.eagerly("iter", iter, self)

    def __getitem__(self, index: Any) -> Any:
        try:
            return get_item(self._trace, self, index)
        except REFUSALS as refusal:
            reason = f"indexing: {refusal}"
        return self._trace.eagerly(reason, operator.getitem, self, index)

    def __setitem__(self, index: Any, value: Any) -> None:
        attempt(self._trace, set_item, "assignment", operator.setitem, self, index, value)

    def __matmul__(self, other: Any) -> Any:
        return attempt(self._trace, FUNCTIONS["matmul"], "@", operator.matmul, self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return attempt(self._trace, FUNCTIONS["matmul"], "@", operator.matmul, other, self)

    def _method(self, name: str, record: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        def method(x: Any, /, *arguments: Any, **keywords: Any) -> Any:
            return getattr(x, name)(*arguments, **keywords)

        method.__name__ = name
        return attempt(self._trace, record, name, method, self, *arguments, **keywords)

    def _read(self, name: str, function: Callable[..., Any], *arguments: Any) -> Any:
        values = self._trace.settled(self)
        if values is None:
            return self._trace.eagerly(f"its {name} is needed", function, self, *arguments)
        return function(values, *arguments)

    def item(self, *index: Any) -> Any:
        def item(x: Any) -> Any:
            return x.item(*index)

        return self._read("item", item)

    def tolist(self) -> Any:
        return self._read("list", operator.methodcaller("tolist"))

    def reshape(self, *shape: Any, **options: Any) -> Any:
        return self._method("reshape", _reshape, *shape, **options)

    def transpose(self, *axes: Any) -> Any:
        return self._method("transpose", _transpose, *axes)

    def copy(self, *arguments: Any, **keywords: Any) -> Any:
        return self._method("copy", _copy, *arguments, **keywords)

    def flatten(self, *arguments: Any, **keywords: Any) -> Any:
        return self._method("flatten", _flatten, *arguments, **keywords)

    def fill(self, value: Any) -> None:
        self._method("fill", _fill, value)

    def __copy__(self, memo: Any = None) -> Any:
        return self.copy("K")

    __deepcopy__ = __copy__

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._trace.exposed(self, "pickle").__reduce_ex__(protocol)

    def __array_namespace__(self, **options: Any) -> Any:
        return (self._trace.stand_in_for or substitute)(self._trace.library.namespace)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        array = self._trace.exposed(self, "conversion to a NumPy array")
        return np.array(array, dtype) if copy else np.asarray(array, dtype)

    def __buffer__(self, flags: int) -> memoryview:
        return memoryview(self._trace.exposed(self, "the buffer protocol"))

    def __cupy_get_ndarray__(self) -> Any:
        return self._trace.exposed(self, "a function of CuPy's, called from code that is not fused")

    @_OfClassAlone
    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **keywords: Any) -> Any:
        function = ufunc if method == "__call__" else getattr(ufunc, method)
        return call_library(self._trace, function, operands, keywords)

    def __array_function__(self, function: Any, kinds: Any, arguments: Any, keywords: Any) -> Any:
        return call_library(self._trace, function, arguments, keywords)

    def __getattr__(self, name: str) -> Any:
        """All else is the library's. A private name is asked for by its own code, which then has the array."""
        trace = self._trace
        if name in ("_storage", "_form"):
            materialize(self)
            return getattr(self, name)
        kind = trace.library.array_class if trace.is_frozen else self.__class__
        is_known = hasattr(kind, name) and not (trace.is_frozen and name.startswith("_"))
        if (name.startswith("_") or trace.is_frozen) and not is_known and name != "_array_obj":
            raise AttributeError(f"{kind.__name__!r} object has no attribute {name!r}")
        if name.startswith("_"):
            return getattr(trace.exposed(self, "a function of the library, called from code that is not fused"), name)
        if name in _PLACE and trace.example is not None:
            return getattr(trace.example, name)
        if callable(getattr(kind, name, None)):
            return partial(self._method, name, _not_recorded)
        return trace.eagerly(f"{name} is not recorded", getattr, self, name)


def _operator(op: str, name: str, is_reflected: bool = False) -> Callable[..., Any]:
    ufunc, apply = ufuncs.ufunc_of(op, getattr(operator, f"__{name}__")), ufuncs.apply
    describe, is_simple = ufunc.describe, op not in ("power", "div")

    def method(*operands: Any) -> Any:
        trace = operands[0]._trace
        if is_reflected:
            operands = operands[::-1]
        try:
            if is_simple and not trace.has_selections:
                return trace.step(ufunc, operands, describe)
            return apply(trace, ufunc, operands)
        except REFUSALS as refusal:
            reason = f"{op}: {refusal}"
        return trace.eagerly(reason, ufunc.function, *operands)

    return method


def _in_place(op: str, name: str) -> Callable[..., Any]:
    ufunc = ufuncs.ufunc_of(op, getattr(operator, f"__{name}__"), getattr(operator, f"__i{name}__"))

    def record(trace: Trace, x: Any, other: Any) -> Any:
        return ufuncs.apply(trace, ufunc, (x, other), x if selection_of(x) or not x._form.is_scalar else None)

    return lambda self, other: attempt(self._trace, record, op, ufunc.in_place, self, other)


def _add_methods() -> None:
    def read(name: str, function: Any) -> Callable[..., Any]:
        return lambda self, *arguments: self._read(name, function, *arguments)

    def eager(name: str, function: Any) -> Callable[..., Any]:
        return lambda self, *arguments: self._trace.eagerly(f"{name} is not recorded", function, self, *arguments)

    def recorded(name: str) -> Callable[..., Any]:
        return lambda self, *arguments, **keywords: self._method(name, FUNCTIONS[name], *arguments, **keywords)

    methods = {name: _operator(op, name) for name, op in (_ARITHMETIC | _OTHER_OPERATORS).items()}
    methods |= {f"r{name}": _operator(op, name, is_reflected=True) for name, op in _ARITHMETIC.items()}
    methods |= {f"i{name}": _in_place(op, name) for name, op in _ARITHMETIC.items()}
    methods |= {name: read(name, function) for name, function in _READS.items()}
    methods |= {name: eager(name, function) for name, function in _EAGER.items()}
    for name, method in methods.items():
        setattr(Lazy, f"__{name}__", method)
    for name in _METHODS:
        setattr(Lazy, name, recorded(name))


_add_methods()


def _describe(lazy: Lazy) -> Any:
    return lazy._trace.inspect(lazy)


@cache
def lazy_class(library: Library) -> type[Lazy]:
    """A library whose operators never defer to another class does so for a subclass of its own."""
    base, members = library.array_class, dict[str, Any](__slots__=Traced.FIELDS)
    if getattr(base, "__array_ufunc__", True) is None:
        inherited = (name for name in dir(base) if not name.startswith("_") and not hasattr(Lazy, name))
        members |= {name: property(operator.methodcaller("__getattr__", name)) for name in inherited}
        members |= {"__array_ufunc__": None}
    made = type("Lazy", (Lazy, base) if "__array_ufunc__" in members else (Lazy,), members)
    register(made, _describe)
    return made
