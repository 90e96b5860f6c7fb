"""benchdnn's notation for problems, such as `mb1ic64oc64_ih56kh3ph1n"res2a*3"` and `8x16x5x5:1x16`.

`parse_problem` reads a descriptor. The `str` of a problem is a canonical descriptor that parses back to it.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from gpudnn.descriptors.desc import Desc, Shape, broadcast_shapes
from gpudnn.descriptors.limits import MAX_ELEMENTS
from gpudnn.descriptors.window import Window

Kind = Literal["conv", "pool", "binary"]

MAX_DESCRIPTOR = 1000  # characters
MAX_NAME = 200

_AXES = "dhw"
_PAIR = re.compile(r"(g|mb|ic|oc|[iokspd][dhw])([0-9]+)_?")
_BINARY = re.compile(r"([0-9]+(?:x[0-9]+)*):([0-9]+(?:x[0-9]+)*)(?:_n(.*))?", re.DOTALL)
_REPEATED = re.compile(r"(.*)\*([0-9]+)")


@dataclass(frozen=True)
class _Labelled:
    name: str = field(default="", kw_only=True)
    repeat: int = field(default=1, kw_only=True)  # how often the problem occurs in its network

    def __post_init__(self) -> None:
        if len(self.name) > MAX_NAME or not self.name.isprintable() or set(self.name) & set(' "'):
            raise ValueError(f"a name has at most {MAX_NAME} printable characters, and no spaces or quotes")
        if self.repeat < 1:
            raise ValueError(f"the repeat count must be at least 1, got {self.repeat}")

    def _label(self) -> str:
        repeat = f"*{self.repeat}" if self.repeat > 1 or _REPEATED.fullmatch(self.name) else ""
        return f'_n"{self.name}{repeat}"' if self.name or repeat else ""


@dataclass(frozen=True)
class _Windowed(_Labelled):
    """The notation fixes the number of outputs, so each window keeps just the padding that its last output needs."""

    batch: int
    channels: int
    windows: tuple[Window, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 1 <= len(self.windows) <= len(_AXES):
            raise ValueError(f"expected 1 to 3 spatial axes, as in 'ih8kh3', got {len(self.windows)}")
        vars(self)["windows"] = tuple(_with_outputs(window, window.outputs) for window in self.windows)
        _check_shapes(self.src, self.dst)

    @property
    def src(self) -> Shape:
        return (self.batch, self.channels, *(window.size for window in self.windows))

    @property
    def dst(self) -> Shape:
        return (self.batch, self.channels, *(window.outputs for window in self.windows))

    @property
    def kernel(self) -> Shape:
        return tuple(window.kernel for window in self.windows)

    @property
    def stride(self) -> Shape:
        return tuple(window.stride for window in self.windows)

    @property
    def dilation(self) -> Shape:
        """1 is dense, as everywhere in gpudnn. The notation writes 0 for that."""
        return tuple(window.dilation for window in self.windows)

    @property
    def padding(self) -> tuple[tuple[int, int], ...]:
        return tuple((window.before, window.after) for window in self.windows)

    def _geometry(self) -> str:
        spelt = [_spell(window, axis) for window, axis in zip(self.windows, _AXES[-len(self.windows) :], strict=True)]
        return "_".join(spelt[:1] if len(set(self.windows)) == 1 else spelt)


@dataclass(frozen=True)
class PoolProblem(_Windowed):
    @classmethod
    def of(cls, src: Sequence[int], windows: Sequence[Window]) -> PoolProblem:
        return cls(src[0], src[1], tuple(windows))

    def __str__(self) -> str:
        return f"mb{self.batch}ic{self.channels}_{self._geometry()}{self._label()}"


@dataclass(frozen=True)
class ConvProblem(_Windowed):
    out_channels: int
    groups: int = 1
    has_group_axis: bool = False  # in the weights; more than one group implies it

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.groups < 1 or self.channels % self.groups or self.out_channels % self.groups:
            raise ValueError(f"g{self.groups} must divide both ic{self.channels} and oc{self.out_channels}")
        vars(self)["has_group_axis"] |= self.groups > 1
        _check_shapes(self.weights)

    @classmethod
    def of(cls, src: Sequence[int], weights: Sequence[int], windows: Sequence[Window], groups: int = 1) -> ConvProblem:
        """From the shapes that `conv` takes. A group axis in `weights` overrides `groups`."""
        if len(weights) > len(src):
            return cls(src[0], src[1], tuple(windows), weights[0] * weights[1], weights[0], has_group_axis=True)
        return cls(src[0], src[1], tuple(windows), weights[0], groups)

    def __str__(self) -> str:
        groups = f"g{self.groups}" if self.has_group_axis else ""
        return f"{groups}mb{self.batch}ic{self.channels}oc{self.out_channels}_{self._geometry()}{self._label()}"

    @property
    def weights(self) -> Shape:
        one_group = (self.out_channels // self.groups, self.channels // self.groups, *self.kernel)
        return (self.groups, *one_group) if self.has_group_axis else one_group

    @property
    def dst(self) -> Shape:
        return (self.batch, self.out_channels, *super().dst[2:])

    @property
    def looks_transposed(self) -> bool:
        """Whether its sizes suit benchdnn's `deconv`, which has the same keys, while here some outputs see no data."""
        # A transposed convolution crops its full result by its padding, or extends it by less than a stride.
        crops = [(w, (w.size - 1) * w.stride + w.extent - w.outputs) for w in self.windows]
        is_possible = all(-w.stride < crop <= 2 * w.extent for w, crop in crops)
        return is_possible and any(w.outputs > w.size and w.after >= w.extent for w in self.windows)


@dataclass(frozen=True)
class BinaryProblem(_Labelled):
    a: Shape
    b: Shape

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.a or len(self.a) != len(self.b):
            raise ValueError(f"expected two shapes of one rank, got {self.a} and {self.b}")
        _check_shapes(self.a, self.b, self.dst)

    @classmethod
    def of(cls, a: Sequence[int], b: Sequence[int]) -> BinaryProblem:
        """From the shapes that `binary` takes, which NumPy's rule extends on the left."""
        rank = max(len(a), len(b), 1)
        return cls(*((1,) * (rank - len(shape)) + tuple(shape) for shape in (a, b)))

    def __str__(self) -> str:
        return ":".join("x".join(map(str, shape)) for shape in (self.a, self.b)) + self._label()

    @property
    def dst(self) -> Shape:
        shape = broadcast_shapes(self.a, self.b)
        if shape is None:
            raise ValueError(f"shapes {self.a} and {self.b} do not broadcast")
        return shape


Problem = ConvProblem | PoolProblem | BinaryProblem


def parse_problem(text: str, kind: Kind | None = None) -> Problem:
    """The problem that `text` describes. Without a `kind`, it is told by its form: only convolution has `oc`."""
    try:
        if len(text) > MAX_DESCRIPTOR:
            raise ValueError(f"a descriptor has at most {MAX_DESCRIPTOR} characters, got {len(text)}")
        is_binary = kind == "binary" if kind else text[:1].isdigit()
        problem, label = _parse_binary(text) if is_binary else _parse_windowed(text, kind)
        label = label.replace('"', "")
        repeated = _REPEATED.fullmatch(label)
        name, repeat = (repeated[1], _number(repeated[2])) if repeated else (label, 1)
        return replace(problem, name=name, repeat=repeat)
    except ValueError as error:
        raise ValueError(f"descriptor {excerpt(text)}: {error}") from None


def excerpt(text: str) -> str:
    """`text` quoted for a message, and cut short if it is long."""
    return repr(text) if len(text) <= 100 else f"{text[:100]!r}..."


def _parse_binary(text: str) -> tuple[Problem, str]:
    match = _BINARY.fullmatch(text)
    if not match:
        raise ValueError("expected two shapes, as in '8x16x5x5:1x16'")
    a, b = (tuple(map(_number, shape.split("x"))) for shape in match.group(1, 2))
    return BinaryProblem(a, b + (1,) * (len(a) - len(b))), match[3] or ""  # on the right, unlike NumPy


def _parse_windowed(text: str, kind: Kind | None) -> tuple[Problem, str]:
    keys, end = {}, 0
    while pair := _PAIR.match(text, end):
        keys[pair[1]], end = _number(pair[2]), pair.end()
    rest = text[end:]
    if rest and not (keys and rest.startswith("n")):
        raise ValueError(f"expected a key and a number, as in 'ic16' or 'kh3', at {excerpt(rest)}")

    has_conv_keys = "oc" in keys or "g" in keys
    if kind == "pool" and has_conv_keys:
        raise ValueError("pooling has no g or oc")
    is_conv = kind == "conv" or has_conv_keys
    for key in ("ic", "oc") if is_conv else ("ic",):
        if key not in keys:
            raise ValueError(f"{key} is missing")
    common = keys.get("mb", 2), keys["ic"], _windows(keys, is_conv)
    problem = ConvProblem(*common, keys["oc"], keys.get("g", 1), "g" in keys) if is_conv else PoolProblem(*common)
    return problem, rest[1:]


def _windows(keys: dict[str, int], is_conv: bool) -> tuple[Window, ...]:
    """The first axis present sets the rank. If it is the only one, the others copy it."""
    telling = "ikopd" if is_conv else "ikop"
    present = "".join(x for x in _AXES if keys.get("s" + x, 1) != 1 or any(keys.get(key + x) for key in telling))
    if present in ("dh", "dw"):
        raise ValueError("with a d axis, expected both h and w, or neither")
    axes = {"d": "ddd", "h": "hh"}.get(present, present)
    return tuple(_window(keys, axis) for axis in axes)


def _window(keys: dict[str, int], axis: str) -> Window:
    size, outputs, kernel, before = (keys.get(key + axis) for key in "iokp")
    if size is None or kernel is None:
        raise ValueError(f"axis {axis} needs both i{axis} and k{axis}")
    window = Window(size, kernel, keys.get("s" + axis, 1), keys.get("d" + axis, 0) + 1)
    if outputs is None or (size and not outputs):  # 0 outputs means "work it out", unless the axis is empty
        before = before or 0
        outputs = _div(size - window.extent + 2 * before, window.stride) + 1
        if outputs < 1:
            raise ValueError(f"a window that spans {window.extent} does not fit in i{axis}{size} with p{axis}{before}")
    elif before is None:
        before = _div((outputs - 1) * window.stride + window.extent - size, 2)
        if before < 0:
            raise ValueError(f"o{axis}{outputs} implies a negative padding of {before}; give p{axis}")
    return _with_outputs(replace(window, before=before), outputs)


def _with_outputs(window: Window, outputs: int) -> Window:
    """`window`, padded or cropped so that the last of `outputs` ends exactly where the axis does."""
    after = (outputs - 1) * window.stride + window.extent - window.size - window.before
    return replace(window, after=after, ceil_mode=False)


def _spell(window: Window, axis: str) -> str:
    stride = f"s{axis}{window.stride}" if window.stride > 1 else ""
    dilation = f"d{axis}{window.dilation - 1}" if window.dilation > 1 else ""
    return f"i{axis}{window.size}o{axis}{window.outputs}k{axis}{window.kernel}{stride}{dilation}p{axis}{window.before}"


def _div(a: int, b: int) -> int:
    """Division that truncates toward zero, as in C++. Real problem lists rely on -1 / 2 being 0."""
    return a // b if a >= 0 else -(-a // b)


def _number(digits: str) -> int:
    if int(digits) > MAX_ELEMENTS:
        raise ValueError(f"the number {excerpt(digits)} is past the limit of 2**48")
    return int(digits)


def _check_shapes(*shapes: Shape) -> None:
    for shape in shapes:
        Desc(shape)
