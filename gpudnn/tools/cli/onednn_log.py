"""The log of `ONEDNN_VERBOSE=1`, as benchdnn's options and descriptors. Other output may stand between its lines.

onednn_verbose,v1,primitive,exec,cpu,PRIMITIVE,IMPLEMENTATION,PROPAGATION,TENSORS,ATTRIBUTES,MORE,DESCRIPTOR,MS
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from statistics import median
from typing import NamedTuple

from gpudnn.tools.notation import CannotRun, excerpt

_MARK = re.compile(r"^[^#\n]*?(?:onednn|dnnl)_verbose,", re.MULTILINE)
_CALL = re.compile(r"(?:onednn|dnnl)_verbose,(?:v[0-9]+,)?(?:[0-9.]+,)?(?:primitive,)?exec(?::\w+)?,(.*)")
_TIME = re.compile(r"[0-9]{1,15}(\.[0-9]*)?(e[-+]?[0-9]{1,2})?")
# Before oneDNN 3.5, an underscore stood between the role and the type. Before 3.2, there were no strides.
_TENSOR = re.compile(
    r"(?:diff_)?(?P<role>[a-z]+)(?:_[0-9])?[_:](?P<dtype>\w+):\w*:(?P<storage>\w+):(?P<tag>\w*)"
    r"(?::(?P<strides>[0-9x]*))?(?::(?P<extra>.*))?"
)
_KINDS = {
    **{
        name: name
        for name in ("matmul", "binary", "eltwise", "reorder", "softmax", "reduction", "resampling", "concat")
    },
    **{"convolution": "conv", "deconvolution": "deconv", "pooling": "pool", "inner_product": "matmul"},
    **{"layer_normalization": "lnorm", "group_normalization": "gnorm", "batch_normalization": "bnorm"},
}
_DIRECTIONS = {"forward_training": "FWD_D", "forward_inference": "FWD_I", "backward_data": "BWD_D"}
_DIRECTIONS |= {"backward_weights": "BWD_W", "backward": "BWD_DW"}


class LoggedCall(NamedTuple):
    """A distinct problem."""

    kind: str
    descriptor: str
    options: dict[str, str]
    obstacle: str  # why it cannot be run
    place: str
    seconds: float  # the median of its calls
    calls: int


class _Tensor(NamedTuple):
    dtype: str
    tag: str
    strides: str
    extra: str


def is_log(text: str) -> bool:
    return "_verbose," in text and bool(_MARK.search(text))


def calls(lines: Iterable[str], path: str) -> Iterator[LoggedCall]:
    """In the order of their first calls."""
    found: dict[tuple[str, ...], tuple[str, list[float]]] = {}
    for number, line in enumerate(lines, start=1):
        if match := _CALL.search(line):
            fields = match[1].split(",", 8)
            time = _TIME.match(fields[-1]) if len(fields) == 9 else None
            key = (fields[1], *fields[3:8]) if time else (match[1].strip(),)
            found.setdefault(key, (f"{path}:{number}: ", []))[1].append(float(time[0]) / 1e3 if time else 0)
    for key, (place, times) in found.items():
        try:
            if len(key) == 1:
                raise CannotRun("the line is cut short, or mixed with other output")
            problem = *_problem(*key), ""
        except CannotRun as obstacle:
            problem = "", " ".join(key[:: max(len(key) - 1, 1)]), {}, str(obstacle)
        yield LoggedCall(*problem, place, median(times), len(times))


def _problem(
    primitive: str, propagation: str, tensors: str, attributes: str, more: str, descriptor: str
) -> tuple[str, str, dict[str, str]]:
    kind = _KINDS.get(primitive.removesuffix("_v2"))
    if kind is None:
        raise CannotRun(f"gpudnn has no {excerpt(primitive)} primitive")
    pairs = (entry.partition(":") for entry in f"{attributes} {more}".split())
    options = {name: value for name, _, value in pairs if value}
    if propagation != "undef":
        options["dir"] = _DIRECTIONS.get(propagation, propagation)
    by_role, descriptor = _tensors(tensors), descriptor.strip().partition(" ")[0]
    sources = by_role.get("src") or by_role.get("data", [])
    if not sources:
        raise CannotRun(f"there is no source among the tensors {excerpt(tensors)}")
    sources, weights = sources[: None if kind == "concat" else 1 + (kind == "binary")], by_role.get("wei", [])[:1]
    dst = (by_role.get("dst") or by_role.get("diff") or sources)[0]
    if kind == "reorder" and dst.extra.split(":")[0] not in ("", "f0"):
        raise CannotRun("gpudnn's reorder stores no compensation after the weights")
    if primitive == "inner_product":
        descriptor, weights = _as_matmul(descriptor, weights, options)

    every = [*sources, *weights, dst]
    options |= {"dt": ":".join(x.dtype for x in every), "stag": ":".join(x.tag for x in sources), "dtag": dst.tag}
    options["wtag"] = weights[0].tag if weights else ""
    if any(x.strides for x in every):
        options["strides"] = ":".join(x.strides for x in every)
    for bias in by_role.get("bia", [])[:1]:
        options["bia-dt"] = bias.dtype
        options["bia_mask"] = bias.extra.partition("_mask")[2]
    return kind, descriptor, options


def _tensors(text: str) -> dict[str, list[_Tensor]]:
    """By role. A gradient has the role of what it is the gradient of."""
    found: dict[str, list[_Tensor]] = {}
    for match in filter(None, map(_TENSOR.fullmatch, text.split())):
        if match["dtype"] != "undef":
            if match["storage"] != "blocked" and match["role"] in ("src", "data", "wei", "dst"):
                raise CannotRun(f"gpudnn has no layout like {excerpt(match[0])}")
            tensor = _Tensor(match["dtype"], match["tag"], match["strides"] or "", match["extra"] or "")
            found.setdefault(match["role"], []).append(tensor)
    return found


def _as_matmul(descriptor: str, weights: list[_Tensor], options: dict[str, str]) -> tuple[str, list[_Tensor]]:
    """An inner product's weights are the transpose of a matmul's."""
    sizes = re.fullmatch("mb([0-9]+)ic([0-9]+)oc([0-9]+)", descriptor)
    if not sizes or any(x.strides for x in weights) or "BWD" in options.get("dir", ""):
        raise CannotRun("an inner product is run as a matmul only forward, on matrices, and with dense weights")
    if "attr-scales" in options:
        options["attr-scales"] = re.sub(r"\bwei:1\b", "wei:2", options["attr-scales"])
    swapped = [x._replace(tag=x.tag.translate(str.maketrans("abAB", "baBA"))) for x in weights]
    return "{0}x{1}:{1}x{2}".format(*sizes.groups()), swapped
