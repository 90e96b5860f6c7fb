"""`Settings`: the options that hold for one problem, in gpudnn's words or in benchdnn's."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

from gpudnn.descriptors.desc import Desc, Shape
from gpudnn.descriptors.tags import Layout
from gpudnn.descriptors.types import DataType, f32
from gpudnn.tools.notation import CannotRun, excerpt
from gpudnn.tools.notation.attributes import parse_integers, parse_type

# The options that bear on a problem. gpudnn's own come first.
OPTIONS = (
    *("dtype", "layout", "post", "math", "dir", "alg", "axis", "flags", "value", "mb"),
    *("dt", "sdt", "ddt", "tag", "stag", "wtag", "dtag", "strides", "bia-dt", "bia_mask", "ss_dt", "mask", "inplace"),
    *("alpha", "beta", "p", "eps", "attr-post-ops", "attr-scales", "attr-zero-points", "attr-fpmath", "attr-acc-mode"),
)
FORWARD = ("FWD_B", "FWD_I", "FWD_D")


class Format(NamedTuple):
    """How a tensor is stored. What is None is left to the operation."""

    dtype: DataType | None
    layout: str | Layout | None
    strides: Shape | None = None

    def desc(self, shape: Shape, dtype: DataType | None = None) -> Desc:
        """`dtype` holds if this names none."""
        return Desc(shape, self.dtype or dtype or f32, self.layout_for(len(shape)), strides=self.strides)

    def layout_for(self, rank: int) -> str | Layout | None:
        """The usual tags for any rank suit a vector too."""
        return "a" if rank == 1 and self.layout in ("abx", "axb", "xba") else self.layout


class Settings:
    """It notes which options were read. One that is left over would have changed the problem, so it is an error."""

    def __init__(self, values: Mapping[str, str], is_benchdnn: bool = False, packs_weights: bool = False) -> None:
        self.values, self._unread = values, dict.fromkeys(values)
        self.is_benchdnn = is_benchdnn  # so what is not given has benchdnn's default
        self.packs_weights = packs_weights  # beforehand, unless --layout gives theirs

    def get(self, name: str, default: str = "", benchdnn: str | None = None) -> str:
        self._unread.pop(name, None)
        return self.values.get(name, benchdnn if self.is_benchdnn and benchdnn is not None else default)

    def check_all_known(self) -> None:
        for name in self.values.keys() - OPTIONS:
            raise CannotRun(f"gpudnn has nothing like {excerpt('--' + name)}")

    def check_all_read(self, kind: str) -> None:
        for name in self._unread:
            raise CannotRun(f"{kind} takes no --{name} here, but it is {excerpt(self.values[name])}")

    def integer(self, name: str, default: int) -> int:
        first, *more = parse_integers(self.get(name, str(default)), ":")
        if more:
            raise ValueError(f"--{name} takes one number here, got {excerpt(self.values[name])}")
        return first

    def direction(self, kind: str, *backward: str, benchdnn: str = "FWD_D") -> str:
        """One of the forward ones, or of `backward`."""
        direction = self.get("dir", "FWD_B", benchdnn).upper()
        if direction not in (*FORWARD, *backward):
            raise CannotRun(f"{kind} has no direction {direction[:20]}")
        return direction

    def algorithm(self, default: str, benchdnn: str | None = None) -> str:
        """Without the prefix that oneDNN gives it."""
        prefix = "^(pooling|eltwise|binary|softmax|reduction|resampling|(de)?convolution)_"
        return re.sub(prefix, "", self.get("alg", default, benchdnn).lower())

    def flags(self, known: str, default: str) -> set[str]:
        flags = set(self.get("flags", default, benchdnn="").replace("none", ""))
        if unknown := flags - set(known):
            raise CannotRun(f"--flags may have {', '.join(known)} here, but not {''.join(sorted(unknown))[:20]}")
        return flags

    def is_for_each(self, name: str) -> bool:
        """Whether an option has a value for each tensor."""
        return ":" in self.values.get(name, "")

    def formats(self, inputs: int, usual: Layout | None = None, has_weights: bool = False) -> list[Format]:
        """For each input, and then for the result. The weights are the second input, and may have the layout "any"."""
        *tags, last = (None if tag in ("any", "undef", "") else tag for tag in self._tags(inputs, has_weights))
        layouts: list[str | Layout | None] = [tag or usual for tag in tags]
        layouts.append(last or (layouts[0] if usual else None))
        strides = [parse_integers(part, "x") if part else None for part in self._spread("strides", inputs, "")]
        if has_weights and not self.is_for_each("layout"):
            tag = self.values.get("wtag", "any" if self.is_benchdnn and not strides[1] else None)
            layouts[1] = "any" if self.packs_weights else tag
        elif has_weights and self.values["layout"].split(":")[1] == "any":
            layouts[1] = "any"
        layouts = [None if given else layout for layout, given in zip(layouts, strides, strict=True)]
        return [Format(*each) for each in zip(self._types(inputs), layouts, strides, strict=True)]

    def _spread(self, name: str, inputs: int, result: str | None = None, default: str = "") -> list[str]:
        """A value for each input, and one for the result, which is `result` or else the first where none is given."""
        values = self.get(name, default).split(":")
        if len(values) not in (1, inputs, inputs + 1):
            raise ValueError(
                f"--{name} {excerpt(self.values[name])} has {len(values)} parts; "
                f"expected one for each of {inputs + 1} tensors"
            )
        return [*(values * inputs if len(values) == 1 else values), values[0] if result is None else result][
            : inputs + 1
        ]

    def _types(self, inputs: int) -> list[DataType | None]:
        ours = self._spread("dtype", inputs, "", "f32")
        separate, joint = self._spread("sdt", inputs, self.get("ddt", "", "f32"), "f32"), self._spread("dt", inputs)
        names = ours if "dtype" in self.values else joint if "dt" in self.values else separate
        return [parse_type(name) if name else None for name in names]

    def _tags(self, inputs: int, has_weights: bool) -> list[str]:
        ours, joint = self._spread("layout", inputs), self._spread("tag", inputs)
        separate = self._spread("stag", inputs, self.get("dtag"))
        if has_weights:
            self.get("wtag")
        return ours if "layout" in self.values else joint if "tag" in self.values else separate
