"""`Lazy`: an array whose values may not be computed yet. What it cannot record, its own library does."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from math import prod
from typing import Any

import numpy as np

from gpudnn.descriptors.desc import Shape
from gpudnn.graph import ufuncs
from gpudnn.graph.forms import NotLazy
from gpudnn.graph.library_functions import FUNCTIONS, indexed
from gpudnn.graph.trace import Trace, Traced
from gpudnn.kernels.math.ops import UFUNCS
from gpudnn.runtime.arrays import Library, Tensor, register

# What recording raises for arguments that it cannot take. The library then takes them, or raises its own error.
_REFUSALS = (NotLazy, TypeError, ValueError, IndexError, AttributeError)
_ARITHMETIC = {"add": "add", "sub": "sub", "mul": "mul", "truediv": "div", "floordiv": "floor_divide"}
_ARITHMETIC |= {"mod": "remainder", "pow": "power", "lshift": "left_shift", "rshift": "right_shift"}
_ARITHMETIC |= {"and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor"}
_OTHER_OPERATORS = {"neg": "negative", "pos": "positive", "abs": "abs", "invert": "invert"}
_OTHER_OPERATORS |= {name: name for name in ("ge", "gt", "le", "lt", "eq", "ne")}
_METHODS = (
    "sum",
    "mean",
    "prod",
    "max",
    "min",
    "argmax",
    "argmin",
    "any",
    "all",
    "var",
    "std",
    "astype",
    "clip",
    "dot",
)
_METHODS += ("ravel", "round", "repeat", "squeeze", "swapaxes")  # type: ignore[assignment]
_CONVERSIONS = {"bool": bool, "int": int, "float": float, "complex": complex, "index": operator.index, "hash": hash}
_CONVERSIONS |= {"str": str, "repr": repr, "format": format, "round": round, "contains": operator.contains}
_CONVERSIONS |= {"divmod": divmod, "rdivmod": lambda x, other: divmod(other, x), "imatmul": operator.imatmul}


def attempt(
    trace: Trace, record: Callable[..., Any], name: str, function: Any, *arguments: Any, **keywords: Any
) -> Any:
    """Record a call if that can be done, and else make it."""
    try:
        return record(trace, *arguments, **keywords)
    except _REFUSALS as refusal:
        reason = f"{name}: {refusal}"
    return trace.eagerly(reason, function, *arguments, **keywords)


def _record_ufunc(op: str, function: Any, writer: Any, trace: Trace, *operands: Any, out: Any = None) -> Any:
    count = len(operands) if out is not None else getattr(function, "nin", len(operands))
    operands, (out,) = operands[:count], operands[count:] or (out if type(out) is tuple else (out,))
    return ufuncs.apply(trace, op, function, operands, out, None if out is None else writer)


@cache
def recorder_of(function: Any) -> tuple[str, str, Callable[..., Any]] | None:
    """The package and the name of a library's function, and what records it, if it can be recorded."""
    for package, special in (("numpy", "scipy"), ("dpnp", "dpnp.scipy"), ("cupy", "cupyx.scipy")):
        for module in filter(None, map(sys.modules.get, (package, f"{package}.linalg", f"{special}.special"))):
            names = (
                FUNCTIONS.keys() | UFUNCS.keys()
                if module.__name__ == package
                else ("norm", "erf", "erfc", "expit", "ndtr")
            )
            for name in (name for name in names if vars(module).get(name) is function):
                if name in FUNCTIONS:
                    return package, name, FUNCTIONS[name]
                return (
                    package,
                    name,
                    partial(_record_ufunc, UFUNCS[name], function, lambda *x: function(*x[:-1], out=x[-1])),
                )
    return None


def call_library(trace: Trace, function: Any, *arguments: Any, **keywords: Any) -> Any:
    """NumPy's functions also stand for those of a library that takes them over, as CuPy does."""
    package, name, record = recorder_of(function) or (None, getattr(function, "__name__", "a function"), None)
    library = trace.library
    is_taken_over = package == "numpy" and getattr(library.array_class, "__array_ufunc__", None)
    if record is None or not (is_taken_over or package == getattr(library.namespace, "__name__", None)):
        return trace.eagerly(f"{name} is not recorded", function, *arguments, **keywords)
    return attempt(trace, record, name, function, *arguments, **keywords)


def _get_item(trace: Trace, x: Any, index: Any) -> Any:
    found = indexed(x, index)
    if (
        found._form.shape
        or trace.library.namespace is not np
        or index is ...
        or (type(index) is tuple and ... in index)
    ):
        return found
    return ufuncs.cast(trace, found, x._form.desc.dtype, is_value=True)


def _set_item(trace: Trace, x: Any, index: Any, value: Any) -> None:
    is_mask = isinstance(index, Traced) and index.dtype == bool and index.shape == x.shape  # type: ignore[attr-defined]
    if is_mask and type(value) in (int, float, bool):
        chosen = FUNCTIONS["full_like"](trace, x, value)
        ufuncs.assign(trace, x, FUNCTIONS["where"](trace, index, chosen, x))
    else:
        ufuncs.assign(trace, indexed(x, index), value)


def _sizes(arguments: tuple[Any, ...]) -> Any:
    """A method takes its sizes or axes together, or one by one."""
    return arguments[0] if len(arguments) == 1 else arguments


class Lazy(Traced):
    __slots__ = ()
    __array_priority__ = 1000

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """So that `isinstance` answers as it would for the array."""
        if self._trace.is_frozen:
            return type(self)
        return (
            self.dtype.type if self._form.is_scalar else Tensor if self._is_tensor else self._trace.library.array_class
        )

    @property
    def _is_tensor(self) -> bool:
        trace, desc = self._trace, self._form.desc
        return not (desc.is_native and trace.library.has_type(trace.engine, desc.dtype))

    @property
    def shape(self) -> Shape:
        return self._form.shape

    @property
    def ndim(self) -> int:
        return len(self._form.shape)

    @property
    def size(self) -> int:
        return prod(self._form.shape)

    @property
    def dtype(self) -> Any:
        dtype = self._form.desc.dtype
        return dtype if not self._trace.is_frozen and self._is_tensor else dtype.dtype

    @property
    def itemsize(self) -> int:
        return self._form.desc.dtype.dtype.itemsize

    @property
    def T(self) -> Any:
        return self.transpose()

    def __len__(self) -> int:
        return self.shape[0] if self.shape else self._trace.eagerly("len", len, self)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self))) if self.shape else self._trace.eagerly("iter", iter, self)

    def __getitem__(self, index: Any) -> Any:
        return attempt(self._trace, _get_item, "indexing", operator.getitem, self, index)

    def __setitem__(self, index: Any, value: Any) -> None:
        attempt(self._trace, _set_item, "assignment", operator.setitem, self, index, value)

    def __matmul__(self, other: Any) -> Any:
        return attempt(self._trace, FUNCTIONS["matmul"], "@", operator.matmul, self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return attempt(self._trace, FUNCTIONS["matmul"], "@", operator.matmul, other, self)

    def _method(self, name: str, record: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        def method(x: Any, *arguments: Any, **keywords: Any) -> Any:
            return getattr(x, name)(*arguments, **keywords)

        return attempt(self._trace, record, name, method, self, *arguments, **keywords)

    def reshape(self, *shape: Any, **options: Any) -> Any:
        return self._method(
            "reshape", lambda trace, x, *shape: FUNCTIONS["reshape"](trace, x, _sizes(shape)), *shape, **options
        )

    def transpose(self, *axes: Any) -> Any:
        return self._method(
            "transpose", lambda trace, x, *axes: FUNCTIONS["transpose"](trace, x, _sizes(axes) or None), *axes
        )

    def copy(self, *arguments: Any, **keywords: Any) -> Any:
        def record(trace: Trace, x: Any, order: str = "C") -> Any:
            return x if x._form.is_scalar else FUNCTIONS["copy"](trace, x, order)

        return self._method("copy", record, *arguments, **keywords)

    def flatten(self, *arguments: Any, **keywords: Any) -> Any:
        return self._method(
            "flatten", lambda trace, x: FUNCTIONS["copy"](trace, x, "C").reshape(-1), *arguments, **keywords
        )

    def fill(self, value: Any) -> None:
        self._method(
            "fill", lambda trace, x, value: ufuncs.assign(trace, x, value if np.isscalar(value) else None), value
        )

    def __copy__(self, memo: Any = None) -> Any:
        return self.copy("K")

    __deepcopy__ = __copy__

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._trace.exposed(self, "pickle").__reduce_ex__(protocol)

    def __array_namespace__(self, **options: Any) -> Any:
        return self._trace.namespace()

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.asarray(
            self._trace.exposed(self, "conversion to a NumPy array"), dtype, **({"copy": copy} if copy else {})
        )

    def __cupy_get_ndarray__(self) -> Any:
        return self._trace.exposed(self, "a function of CuPy's, called from code that is not fused")

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **keywords: Any) -> Any:
        return call_library(
            self._trace, ufunc if method == "__call__" else getattr(ufunc, method), *operands, **keywords
        )

    def __array_function__(self, function: Any, kinds: Any, arguments: Any, keywords: Any) -> Any:
        return call_library(self._trace, function, *arguments, **keywords)

    def __getattr__(self, name: str) -> Any:
        """All else is the library's. A private name is asked for by its own code, which then has the array."""
        kind = self._trace.library.array_class if self._trace.is_frozen else self.__class__
        if name.startswith("_"):
            if name != "_array_obj" and (self._trace.is_frozen or not hasattr(kind, name)):
                raise AttributeError(f"{kind.__name__!r} object has no attribute {name!r}")
            return getattr(
                self._trace.exposed(self, "a function of the library, called from code that is not fused"), name
            )
        if self._trace.is_frozen and not hasattr(kind, name):
            raise AttributeError(f"a placeholder has no attribute {name!r}")
        if name in ("device", "sycl_queue", "sycl_device", "usm_type") and self._trace.example is not None:
            return getattr(self._trace.example, name)
        if callable(getattr(kind, name, None)):
            return partial(self._method, name, _not_recorded)
        return self._trace.eagerly(f"{name} is not recorded", getattr, self, name)


def _not_recorded(*arguments: Any, **keywords: Any) -> None:
    raise NotLazy("it is not recorded")


def _operator(op: str, name: str, is_reflected: bool = False) -> Callable[..., Any]:
    function = getattr(operator, f"__{name}__")

    def method(*operands: Any) -> Any:
        trace, operands = operands[0]._trace, operands[::-1] if is_reflected else operands
        try:
            return ufuncs.apply(trace, op, function, operands)
        except _REFUSALS as refusal:
            reason = f"{op}: {refusal}"
        return trace.eagerly(reason, function, *operands)

    return method


def _in_place(op: str, name: str) -> Callable[..., Any]:
    function, in_place = getattr(operator, f"__{name}__"), getattr(operator, f"__i{name}__")

    def writer(x: Any, other: Any, out: Any) -> Any:
        return in_place(out, other)

    def record(trace: Trace, x: Any, other: Any) -> Any:
        return ufuncs.apply(trace, op, function, (x, other), *(() if x._form.is_scalar else (x, writer)))

    return lambda self, other: attempt(self._trace, record, op, in_place, self, other)


def _add_methods() -> None:
    def eager(name: str, function: Any) -> Callable[..., Any]:
        return lambda self, *arguments: self._trace.eagerly(f"its {name} is needed", function, self, *arguments)

    def recorded(name: str) -> Callable[..., Any]:
        return lambda self, *arguments, **keywords: self._method(name, FUNCTIONS[name], *arguments, **keywords)

    methods = {f"__{name}__": _operator(op, name) for name, op in (_ARITHMETIC | _OTHER_OPERATORS).items()}
    methods |= {f"__r{name}__": _operator(op, name, is_reflected=True) for name, op in _ARITHMETIC.items()}
    methods |= {f"__i{name}__": _in_place(op, name) for name, op in _ARITHMETIC.items()}
    methods |= {f"__{name}__": eager(name, function) for name, function in _CONVERSIONS.items()}
    for name, method in (methods | {name: recorded(name) for name in _METHODS}).items():
        setattr(Lazy, name, method)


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
