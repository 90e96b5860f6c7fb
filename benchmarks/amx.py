"""Times bf16 and int8 products on the host engine beside torch's oneDNN, which is meant for a Xeon with AMX.

    python benchmarks/amx.py
    python benchmarks/amx.py 'res3|4096' --types int8 --threads 8

Both sides pack their weights beforehand. A fused product has a bias, a residual and a ReLU. int8 is u8 by s8 into u8.
A ratio above 1 means that gpudnn is faster.
"""

from __future__ import annotations

import argparse
import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from math import prod
from statistics import geometric_mean
from typing import Any, NamedTuple

import numpy as np
import torch

import gpudnn as dnn
from gpudnn import Desc, ops, post
from gpudnn.planning.primitive import Primitive
from gpudnn.tools.cli.clocks import Run, wall_times
from gpudnn.tools.cli.suites import SUITES

PRODUCTS = [
    (128, 768, 3072),
    (512, 768, 768),
    (2048, 768, 3072),
    (2048, 3072, 768),
    (32, 4096, 4096),
    (2048, 4096, 4096),
]
SCALE = 2.0**-7  # of int8 weights


class Layer(NamedTuple):
    name: str
    src: tuple[int, ...]
    weights: tuple[int, ...]  # output channels first
    stride: int = 1


def layers() -> Iterator[Layer]:
    for text in SUITES["resnet50"]:
        batch, inputs, outputs, size, kernel, stride = map(int, re.findall(r"\d+", text)[:6])
        yield Layer(text.partition(":")[2], (batch, inputs, size, size), (outputs, inputs, kernel, kernel), stride)
    for rows, depth, columns in PRODUCTS:
        yield Layer(f"{rows}x{depth}x{columns}", (rows, depth), (columns, depth))


def random(shape: Sequence[int], low: int, dtype: Any) -> Any:
    values = torch.randint(low, 8, tuple(shape), dtype=torch.int8).to(dtype)
    return values.contiguous(memory_format=torch.channels_last) if len(shape) == 4 else values


def as_array(tensor: Any) -> Any:
    return tensor.view(torch.int16).numpy().view(dnn.bf16.dtype) if tensor.dtype == torch.bfloat16 else tensor.numpy()


class Case:
    def __init__(self, layer: Layer, kind: str, is_fused: bool, engine: dnn.Engine, impl: str | None) -> None:
        self.layer, self.is_int8, self.is_fused, self.is_conv = layer, kind == "int8", is_fused, len(layer.src) == 4
        self.group = f"{kind} {'conv' if self.is_conv else 'matmul'}{' fused' * is_fused}"
        src, weights, bias = (dnn.u8, dnn.s8, dnn.f32) if self.is_int8 else (dnn.bf16,) * 3
        shape = layer.weights if self.is_conv else layer.weights[::-1]
        make: Any = (
            partial(ops.Convolution, stride=layer.stride, padding=shape[-1] // 2) if self.is_conv else ops.Matmul
        )
        make = partial(make, Desc(layer.src, src, "axb"), Desc(shape, weights, "any"))
        dst = Desc(make().tensors["dst"].shape, src, "axb")
        steps = [post.sum() if self.is_int8 else post.add(dst), post.relu()] * is_fused
        quant = dnn.Quant(weights_scale=SCALE) if self.is_int8 else None
        op = make(Desc(layer.weights[:1], bias) if is_fused else None, post=steps, quant=quant, dst=dst)
        self.names = ("src", "weights") if self.is_conv else ("a", "b")
        self.primitive = Primitive.of(op, engine, impl)

    def contenders(self) -> dict[str, Run]:
        types = (torch.uint8, torch.int8, torch.float32) if self.is_int8 else (torch.bfloat16,) * 3
        x, w = random(self.layer.src, 0, types[0]), random(self.layer.weights, -7, types[1])
        bias = random(self.layer.weights[:1], -7, types[2]) if self.is_fused else None
        residual = random(self.primitive.dst.shape, 0, types[0])
        packed = dnn.reorder(as_array(w if self.is_conv else w.T), self.primitive.descs[self.names[1]])
        arrays = dict(zip(self.names, (as_array(x), packed), strict=True), dst=as_array(dst := residual.clone()))
        arrays |= {"bias": as_array(bias)} if self.is_fused else {}
        call = partial(self.primitive, **arrays, operands=[as_array(residual)] * (self.is_fused and not self.is_int8))
        peer = self._int8_peer if self.is_int8 else self._bf16_peer
        return {"ours": lambda: call() and dst, "theirs": peer(x, w, bias, residual)}

    def _geometry(self) -> tuple[list[int], list[int], list[int], int]:
        return [self.layer.stride] * 2, [self.layer.weights[-1] // 2] * 2, [1, 1], 1

    def _bf16_peer(self, x: Any, w: Any, bias: Any, residual: Any) -> Run:
        library = torch.ops.mkldnn
        if not self.is_conv:
            w = library._reorder_linear_weight(w, len(x))
            if self.is_fused:  # torch fuses the residual, but then no activation
                return lambda: library._linear_pointwise.binary(x, residual, w, bias, "add").relu_()
            return partial(library._linear_pointwise.default, x, w, bias, "none", [], "")
        stride, padding, *rest = self._geometry()
        operands = library._reorder_convolution_weight(w, padding, stride, *rest, x.shape), bias, padding, stride, *rest
        if self.is_fused:
            return partial(library._convolution_pointwise.binary, x, residual, *operands, "add", None, "relu", [], None)
        return partial(library._convolution_pointwise.default, x, *operands, "none", [], "")

    def _int8_peer(self, x: Any, w: Any, bias: Any, residual: Any) -> Run:
        library, scales, zeros = torch.ops.onednn, torch.full((len(w),), SCALE), torch.zeros(len(w), dtype=torch.long)
        if self.is_conv:
            geometry: Any = self._geometry()
            w, function = library.qconv_prepack(w, scales, 1.0, 0, *geometry, x.shape), library.qconv2d_pointwise
        else:
            geometry, w, function = (), library.qlinear_prepack(w, x.shape), library.qlinear_pointwise
        factors, result = (x, 1.0, 0, w, scales, zeros), (bias, *geometry, 1.0, 0, None)
        if self.is_fused:
            return partial(function.binary, *factors, residual, *result, 1.0, 0, "sum", 1.0, "relu", [], "")
        return partial(function.default, *factors, *result, "none", [], "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pattern", nargs="?", default="", help="for the names of the layers")
    parser.add_argument("--types", nargs="+", default=["bf16", "int8"])
    parser.add_argument("--threads", type=int)
    parser.add_argument("--impl")
    parser.add_argument("--seconds", type=float, default=0.1)
    parser.add_argument("--engine", choices=["host"], default="host")
    options = parser.parse_args()
    engine = dnn.Engine(options.engine, threads=options.threads)
    torch.set_num_threads(engine.device.units)
    chosen = [layer for layer in layers() if re.search(options.pattern, layer.name)]
    variants = product(options.types, (False, True), chosen)
    cases = [Case(layer, kind, is_fused, engine, options.impl) for kind, is_fused, layer in variants]
    engine.toolchain.build_all(launch.kernel for case in cases for launch in case.primitive.plan.launches)
    print(engine.hardware)
    ratios: dict[str, list[float]] = {}
    for case in cases:
        contenders = case.contenders()
        ours, theirs = (run().float().numpy() for run in contenders.values())
        np.testing.assert_allclose(ours, theirs, rtol=2.0**-7, atol=1, err_msg=case.layer.name)
        ours, theirs = wall_times(contenders, engine.wait, options.seconds).values()
        rate = 2e-12 * case.primitive.dst.size * prod(case.layer.weights[1:]) / ours
        ratios.setdefault(case.group, []).append(theirs / ours)
        print(f"{case.group:<18}{case.layer.name:<16}{ours * 1e6:7.0f} us {rate:5.1f} TOP/s {theirs / ours:5.2f}x")
    for group, found in ratios.items():
        print(f"{group:<18}geometric mean {geometric_mean(found):.2f}, worst {min(found):.2f}")


if __name__ == "__main__":
    main()
