"""Array interchange: what gpudnn needs from each array library, and `Tensor` for what their arrays cannot express."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from gpudnn.descriptors.desc import Desc, Shape
from gpudnn.descriptors.types import DataType, as_type, u8
from gpudnn.runtime import dlpack, registry
from gpudnn.runtime.engine import Data, Engine, new_data
from gpudnn.runtime.source import Source
from gpudnn.runtime.untraced import untraced

Guard = Callable[[Any], tuple[int, Any] | None]  # an array's address and owner, or None unless it is as expected
Allocator = Callable[[], tuple[Any, int, Any]]  # a new array, with its address and owner


class Library:
    """One library's arrays."""

    array_class: Any = None
    namespace: Any = None  # its module, if that has NumPy's functions. Only then are its operators fused
    keeps_order = True  # whether an operator's result has its axes in the memory order of the operands
    own_stream: Any = None  # that an array has named. Such a library serves that array alone, and keeps it alive
    note_write: Callable[[Any], None] | None = None  # `mark_written`, for the owner that a guard has just returned

    def inspect(self, array: Any) -> Data:
        raise NotImplementedError

    def guard(self, source: Source, at: str, array: Any, data: Data, is_written: bool) -> tuple[str, str]:
        """Makes `source` decline unless `inspect` would describe the array `at` as it did this one of the same class.

        Returns expressions for its address and its owner. A library overrides it to be quicker. The code must not keep
        `array` alive.
        """
        found = source.assign(f"{source.constant(self.inspect)}({at})")
        expected = source.constant((data.desc, data.engine, data.library))
        source.decline_if(f"({found}.desc, {found}.engine, {found}.library) != {expected}")
        if is_written:
            source.decline_if(f"not {found}.is_writable")
        return f"{found}.address", f"{found}.owner"

    def from_dlpack(self, exporter: Any) -> Any:
        raise NotImplementedError

    def adopt(self, array: Any) -> tuple[Any, Data]:
        """A view of another library's array, and its `Data`, with whatever the view cannot tell of the original."""
        view = self.from_dlpack(export := dlpack.Export(array))
        data = self.inspect(view)
        return view, data._replace(is_writable=data.is_writable and export.is_writable)

    def has_type(self, engine: Engine, dtype: DataType) -> bool:
        return dtype.is_native

    def native_allocator(self, engine: Engine, desc: Desc, like: type | None) -> Allocator:
        """For a `desc` that the library can express. A function's result is `like` the class of an input's owner."""
        raise NotImplementedError

    def as_bytes(self, array: Any) -> Any:
        """A C-contiguous array's memory, as a flat array of uint8."""
        return array.reshape(-1).view(np.uint8)

    def copy(self, data: Data, to: int, source: int, size: int) -> None:
        """Copy bytes between the host and `data`, after all work on it that the library knows of."""
        ctypes.memmove(to, source, size)

    def is_default(self, engine: Engine) -> bool:
        """Whether the library makes new arrays there, unless it is told otherwise."""
        return True

    def relocated(self, data: Data) -> Data:
        """The same object, unless the library has moved the array's memory since it was inspected."""
        return data

    def mark_written(self, data: Data) -> None:
        """Called before a kernel writes to an array that already has a value. It may refuse the write."""

    def allocator(self, engine: Engine, desc: Desc, like: Data | None = None) -> Allocator:
        """With an input to be `like`, its arrays are a function's results."""
        kind: Any = like and type(like.owner)
        return _allocator(self, engine, desc, kind)

    def empty(self, engine: Engine, desc: Desc, like: Data | None = None) -> Any:
        return self.allocator(engine, desc, like)()[0]

    def fresh(self, engine: Engine, desc: Desc, like: Data | None = None) -> tuple[Any, Data]:
        """An `empty` array, and its `Data`."""
        array, address, owner = self.allocator(engine, desc, like)()
        return array, new_data((desc, address, owner, engine, self, True))

    def temporary(self, engine: Engine, size: int) -> Any:
        """An array of bytes that is dropped before the call that asked for it returns."""
        return self.empty(engine, bytes_desc(size))

    def upload(self, engine: Engine, values: Any) -> Any:
        if isinstance(values, Tensor):
            desc, content = values.desc, read_bytes(inspect(values))
        else:
            desc, content = _dense_bytes(values)
        array = self.empty(engine, desc)
        if desc.size:
            data = inspect(array)
            self.copy(data, lowest_address(data), content.ctypes.data, content.size)
        return array


@lru_cache(1024)
def _allocator(library: Library, engine: Engine, desc: Desc, like: type | None) -> Allocator:
    if desc.is_native and library.has_type(engine, desc.dtype) and desc.span[0] == 0:
        return library.native_allocator(engine, desc, like)
    allocate_bytes, start = library.native_allocator(engine, bytes_desc(desc.nbytes), like), _start(desc)

    def allocate() -> tuple[Tensor, int, Any]:
        tensor = object.__new__(Tensor)
        tensor.desc, (tensor.raw, address, owner) = desc, allocate_bytes()
        return tensor, address + start, owner

    return allocate


def _start(desc: Desc) -> int:
    """The offset of the first element in a buffer that holds just the tensor."""
    if desc.span[0] * desc.dtype.bits % 8:
        raise ValueError(f"{desc} would start in the middle of a byte")
    return -desc.span[0] * desc.dtype.bits // 8


def refuse_masks(values: Any) -> None:
    """NumPy drops a mask in silence when it converts the array, or a list that holds it."""
    if isinstance(values, np.ma.MaskedArray):
        raise TypeError("a masked array's mask would be ignored; pass array.filled(value)")
    for item in values if isinstance(values, list | tuple) else ():
        refuse_masks(item)


def _dense_bytes(values: Any) -> tuple[Desc, np.ndarray[Any, Any]]:
    refuse_masks(values)
    values = np.asarray(values)
    values = np.array(values, as_type(values.dtype).dtype, order="K")
    desc = inspect(values).desc.dense()
    content = np.ascontiguousarray(values.transpose(desc.layout.order)).reshape(-1).view(np.uint8)
    if desc.dtype.bits == 4:
        nibbles = np.append(content, np.zeros(content.size % 2, np.uint8)) & 15
        content = nibbles[::2] | nibbles[1::2] << 4
    return desc, content


def read_bytes(data: Data) -> np.ndarray[Any, Any]:
    content = np.empty(data.desc.nbytes, np.uint8)
    if content.size:
        data.library.copy(data, content.ctypes.data, lowest_address(data), content.size)
    return content


def lowest_address(data: Data) -> int:
    return data.address + data.desc.span[0] * data.desc.dtype.bits // 8


@lru_cache(256)
def bytes_desc(size: int) -> Desc:
    return Desc((size,), u8)


@lru_cache(4096)
def strided_desc(shape: Shape, strides: Shape, dtype: Any, stride_bytes: int = 0) -> Desc:
    """The descriptor of an array whose strides count bytes, `stride_bytes` to an element; or else elements."""
    dtype = as_type(dtype)
    if stride_bytes:  # ml_dtypes keeps a 4-bit value in the low half of a byte of its own
        if any(stride % stride_bytes for stride in strides):
            raise ValueError(f"strides of {strides} bytes split the {dtype} elements; pass a copy")
        strides = tuple(stride // stride_bytes * (2 if dtype.bits == 4 else 1) for stride in strides)
    return Desc(shape, dtype, strides=strides)


class Tensor:
    """What a native array cannot express: a blocked layout, packed 4-bit values, or a type that its library lacks.

    `Tensor(desc, buffer)` wraps a contiguous array of at least `desc.nbytes` bytes, without a copy.
    """

    raw: Any
    _foreign: Any = None  # the buffer, if `raw` is another library's view of it

    @untraced
    def __init__(self, desc: Desc, buffer: Any) -> None:
        if not isinstance(desc, Desc) or desc.is_any:
            raise TypeError(f"a Tensor takes a Desc with a settled layout and then a buffer, got {desc!r}")
        if isinstance(buffer, Tensor):
            buffer = buffer._memory()
        if type(buffer) in _inspectors or registry.array_family(type(buffer)):
            data = inspect(buffer)
        else:
            self._foreign, (buffer, data) = buffer, _adopt(buffer)
        if not data.desc.is_c_contiguous or data.desc.nbytes < desc.nbytes:
            raise ValueError(f"{desc} needs a C-contiguous buffer of {desc.nbytes} bytes, got {data.desc}")
        _start(desc)
        self.desc = desc
        self.raw = data.library.as_bytes(buffer)[: desc.nbytes]

    def _memory(self) -> Any:
        return self.raw if self._foreign is None else self._foreign

    def __repr__(self) -> str:
        return f"<Tensor {self.desc} on {inspect(self).engine.name}>"

    @property
    def shape(self) -> Shape:
        return self.desc.shape

    @property
    def dtype(self) -> DataType:
        return self.desc.dtype

    def numpy(self) -> np.ndarray[Any, Any]:
        """A copy of its logical values, in the type `desc.dtype.dtype`."""
        return to_numpy(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        if copy is False:
            raise ValueError("a Tensor's values cannot be viewed as an array without a copy")
        return self.numpy().astype(dtype or self.dtype.dtype, copy=False)


def _inspect_tensor(tensor: Tensor) -> Data:
    raw, desc = inspect(tensor._memory()), tensor.desc
    return raw._replace(desc=desc, address=raw.address + _start(desc))


def add_guard(source: Source, at: str, array: Any, data: Data, is_written: bool) -> tuple[str, str] | None:
    """As `Library.guard`, for a `Tensor` too. None if the array is no library's own, and is adopted on each call."""
    if not isinstance(array, Tensor):
        return data.library.guard(source, at, array, data, is_written) if type(array) in _inspectors else None
    desc, memory, inner = source.constant(array.desc), array._memory(), source.assign(f"{at}._memory()")
    source.decline_if(f"{at}.desc is not {desc} and {at}.desc != {desc}")
    source.decline_if(f"type({inner}) is not {source.constant(type(memory))}")
    found = add_guard(source, inner, memory, inspect(memory), is_written)
    return found and (source.assign(f"{found[0]} + {source.constant(_start(array.desc))}"), found[1])


def guard_for(array: Any, data: Data, is_written: bool) -> Guard | None:
    """`add_guard`, as a function of its own."""
    source = Source("guard(array)")
    if (found := add_guard(source, "array", array, data, is_written)) is None:
        return None
    source.add(f"return {', '.join(found)}")
    return source.function()


@untraced
def to_numpy(array: Any) -> np.ndarray[Any, Any]:
    """A NumPy copy of the logical values of any array or `Tensor`."""
    data = inspect(array)
    desc, content = data.desc, read_bytes(data)
    if desc.dtype.bits == 4:
        content = np.stack([content & 15, content >> 4], axis=-1).reshape(-1)
    if desc.dtype.numpy_name is None:  # f4_e3m0: a sign, and then 0 or a power of two
        magnitudes = np.array([0, *2.0 ** np.arange(-2, 5)], np.float32)
        values = np.concatenate([magnitudes, -magnitudes])[content]
    else:
        values = content.view(desc.dtype.dtype)
    # Give each inner block an axis of its own, next to its logical axis, and then merge the two.
    shape, strides, step = [[n] for n in desc.tiles], [[s] for s in desc.strides], 1
    for size, axis in reversed(desc.blocks):
        shape[axis].insert(1, size)
        strides[axis].insert(1, step)
        step *= size
    byte_strides = [stride * values.itemsize for axis in strides for stride in axis]
    sizes = [size for axis in shape for size in axis]
    tiled: np.ndarray[Any, Any]
    tiled = np.ndarray(sizes, values.dtype, values, -desc.span[0] * values.itemsize, byte_strides)
    return tiled.reshape(desc.padded_shape)[(*map(slice, desc.shape), ...)].copy(order="K")


_inspectors: dict[type, Callable[[Any], Data]] = {Tensor: _inspect_tensor}


def register(kind: type, inspector: Callable[[Any], Data]) -> None:
    _inspectors[kind] = inspector


def _adopt(array: Any) -> tuple[Any, Data]:
    for family in registry.ARRAYS.values():
        if family.adopts(array):
            return registry.load(family).LIBRARY.adopt(array)  # type: ignore[no-any-return]
    names = ", ".join(registry.ARRAYS)
    raise TypeError(f"expected an array ({names}) or a dnn.Tensor; got {type(array).__name__}")


def inspect(array: Any) -> Data:
    inspector = _inspectors.get(type(array))
    if inspector is None:
        family = registry.array_family(type(array))
        if family is None:
            return _inspect_tensor(array) if isinstance(array, Tensor) else _adopt(array)[1]
        inspector = _inspectors[type(array)] = registry.load(family).LIBRARY.inspect
    return inspector(array)
