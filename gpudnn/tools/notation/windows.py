"""benchdnn's descriptors of sliding windows, such as `mb1ic64oc64_ih56kh3ph1`: convolution and pooling."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from gpudnn.descriptors.desc import Shape
from gpudnn.descriptors.window import Window
from gpudnn.tools.notation.problem import AXES, CannotRun, Problem, check_shapes, read_keys, spatial_axes

_KEYS = "mb|ic|oc|g|[iokspd][dhw]"


@dataclass(frozen=True)
class _SlidingProblem(Problem):
    """The notation fixes the number of outputs, so each window keeps just the padding that its last output needs."""

    batch: int
    channels: int
    windows: tuple[Window, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 1 <= len(self.windows) <= len(AXES):
            raise ValueError(f"expected 1 to 3 spatial axes, as in 'ih8kh3', got {len(self.windows)}")
        vars(self)["windows"] = tuple(_with_outputs(window, window.outputs) for window in self.windows)
        check_shapes(self.src, self.dst)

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

    def resized(self, batch: int | None, most: int | None) -> _SlidingProblem:
        def window(old: Window) -> Window:
            """It loses whole strides, and so keeps its padding."""
            excess = -(((most or old.size) - old.size) // old.stride)
            strides = min(excess, old.outputs - 1, (old.size - 1) // old.stride)
            return replace(old, size=old.size - max(strides, 0) * old.stride)

        return replace(self, batch=batch or self.batch, windows=tuple(map(window, self.windows)))

    def _geometry(self, sides: str = "io") -> str:
        spelt = [_spell(*pair, sides) for pair in zip(self.windows, AXES[-len(self.windows) :], strict=True)]
        return "_".join(spelt[:1] if len(set(self.windows)) == 1 else spelt)


@dataclass(frozen=True)
class PoolProblem(_SlidingProblem):
    @classmethod
    def read(cls, text: str) -> PoolProblem:
        keys = read_keys(text, _KEYS, "ic")
        if "oc" in keys or "g" in keys:
            raise ValueError("pooling has no g or oc")
        return cls(keys.get("mb", 2), keys["ic"], tuple(_window(keys, axis) for axis in _axes(keys, "ikop")))

    @classmethod
    def of(cls, src: Sequence[int], windows: Sequence[Window]) -> PoolProblem:
        return cls(src[0], src[1], tuple(windows))

    def __str__(self) -> str:
        return f"mb{self.batch}ic{self.channels}_{self._geometry()}{self._label()}"


@dataclass(frozen=True)
class ConvProblem(_SlidingProblem):
    out_channels: int
    groups: int = 1
    has_group_axis: bool = False  # in the weights; more than one group implies it

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.groups < 1 or self.channels % self.groups or self.out_channels % self.groups:
            raise CannotRun(f"g{self.groups} must divide both ic{self.channels} and oc{self.out_channels}")
        vars(self)["has_group_axis"] |= self.groups > 1
        check_shapes(self.weights)

    @classmethod
    def read(cls, text: str) -> ConvProblem:
        keys = read_keys(text, _KEYS, "ic", "oc")
        windows = tuple(_window(keys, axis) for axis in _axes(keys, "ikopd"))
        return cls(keys.get("mb", 2), keys["ic"], windows, keys["oc"], keys.get("g", 1), "g" in keys)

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
class DeconvProblem(ConvProblem):
    """Its fields are those of the convolution that it transposes. So its own source is `dst`, and its result `src`."""

    @classmethod
    def read(cls, text: str) -> DeconvProblem:
        keys = read_keys(text, _KEYS, "ic", "oc")
        windows = tuple(_transposed_window(keys, axis) for axis in _axes(keys, "ikopd"))
        return cls(keys.get("mb", 2), keys["oc"], windows, keys["ic"], keys.get("g", 1), "g" in keys)

    def __str__(self) -> str:
        groups = f"g{self.groups}" if self.has_group_axis else ""
        return f"{groups}mb{self.batch}ic{self.out_channels}oc{self.channels}_{self._geometry('oi')}{self._label()}"


def _axes(keys: dict[str, int], telling: str) -> str:
    present = (x for x in AXES if keys.get("s" + x, 1) != 1 or any(keys.get(key + x) for key in telling))
    return spatial_axes("".join(present))


def _window(keys: dict[str, int], axis: str) -> Window:
    size, outputs, kernel, before = (keys.get(key + axis) for key in "iokp")
    if size is None or kernel is None:
        raise ValueError(f"axis {axis} needs both i{axis} and k{axis}")
    try:
        window = Window(size, kernel, keys.get("s" + axis, 1), keys.get("d" + axis, 0) + 1)
    except ValueError as error:
        raise CannotRun(str(error)) from None
    if outputs is None or (size and not outputs):  # 0 outputs means "work it out", unless the axis is empty
        before = before or 0
        outputs = _div(size - window.extent + 2 * before, window.stride) + 1
        if outputs < 1:
            raise CannotRun(f"a window that spans {window.extent} does not fit in i{axis}{size} with p{axis}{before}")
    elif before is None:
        before = _div((outputs - 1) * window.stride + window.extent - size, 2)
        if before < 0:
            raise CannotRun(f"o{axis}{outputs} implies a negative padding of {before}; give p{axis}")
    return _with_outputs(replace(window, before=before), outputs)


def _transposed_window(keys: dict[str, int], axis: str) -> Window:
    size, outputs, kernel, before = (keys.get(key + axis) for key in "iokp")
    if size is None or kernel is None:
        raise ValueError(f"axis {axis} needs both i{axis} and k{axis}")
    if not outputs:
        before, extent = before or 0, (kernel - 1) * (keys.get("d" + axis, 0) + 1) + 1
        outputs = (size - 1) * keys.get("s" + axis, 1) + extent - 2 * before
        if outputs < 1:
            raise CannotRun(f"p{axis}{before} leaves no output")
    padding = {} if before is None else {"p" + axis: before}
    return _window(keys | padding | {"i" + axis: outputs, "o" + axis: size}, axis)


def _with_outputs(window: Window, outputs: int) -> Window:
    """`window`, padded or cropped so that the last of `outputs` ends exactly where the axis does."""
    after = (outputs - 1) * window.stride + window.extent - window.size - window.before
    return replace(window, after=after, ceil_mode=False)


def _spell(window: Window, axis: str, sides: str) -> str:
    """`sides` has the keys for the window's size and for its outputs."""
    sizes = dict(zip(sides, (window.size, window.outputs), strict=True))
    stride = f"s{axis}{window.stride}" if window.stride > 1 else ""
    dilation = f"d{axis}{window.dilation - 1}" if window.dilation > 1 else ""
    return f"i{axis}{sizes['i']}o{axis}{sizes['o']}k{axis}{window.kernel}{stride}{dilation}p{axis}{window.before}"


def _div(a: int, b: int) -> int:
    """Division that truncates toward zero, as in C++. Real problem lists rely on -1 / 2 being 0."""
    return a // b if a >= 0 else -(-a // b)
