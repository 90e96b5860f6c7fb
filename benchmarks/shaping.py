"""Times resize, pad, take and concat against torch on large tensors, and checks that the results agree.

python benchmarks/shaping.py [--engine host|sycl:cpu|cuda] [--dtype float32] [PATTERN]
"""

import argparse
import re
import statistics
from collections import defaultdict

import torch
import torch.nn.functional as F

import gpudnn as dnn
from gpudnn.tools.cli.clocks import cuda_times, wall_times

TORCH_MODES = {"nearest": ["nearest"] * 3, "linear": ["linear", "bilinear", "trilinear"], "cubic": [None, "bicubic"]}
RESIZES = [
    ((8, 64, 56, 56), {"scale": 2, "mode": "nearest"}),
    ((4, 96, 75, 100), {"size": (113, 167), "mode": "nearest"}),
    ((8, 3, 720, 1280), {"scale": 0.5, "mode": "nearest"}),
    ((8, 128, 40, 40), {"scale": 2, "mode": "linear"}),
    ((4, 21, 65, 65), {"size": (257, 257), "mode": "linear", "align_corners": True}),
    ((16, 3, 480, 640), {"size": (224, 224), "mode": "linear"}),
    ((16, 3, 480, 640), {"size": (224, 224), "mode": "linear", "antialias": True}),
    ((4, 3, 360, 640), {"scale": 2, "mode": "cubic"}),
    ((2, 3, 1080, 1920), {"size": (256, 455), "mode": "cubic", "antialias": True}),
    ((2, 32, 20, 24, 28), {"scale": 2, "mode": "linear"}),
    ((16, 80, 2000), {"scale": 2.5, "mode": "linear"}),
]
PADS = [
    ((16, 64, 56, 56), 1, "constant"),
    ((8, 3, 512, 512), 3, "constant"),
    ((64, 256, 14, 14), 1, "constant"),
    ((4, 128, 64, 64), 1, "reflect"),
    ((8, 3, 512, 512), 20, "reflect"),
    ((8, 32, 100, 150), 2, "replicate"),
    ((8, 20, 128, 128), 4, "circular"),
]
TAKES = [((30000, 768), 8192, 0), ((100000, 16), 300000, 0), ((2048, 4096), 2000, 1), ((1 << 22,), 1 << 22, 0)]
TAKES += [((16, 232, 40, 40), 232, 1)]
CONCATS = [((8, 64, 56, 56), (64, 64), 1), ((16, 1, 28, 28), (256, 32, 48, 80), 1), ((8, 1, 512, 512), (3, 1), 1)]
CONCATS += [((8, 32, 64, 100), (100, 37), 3), ((1, 512, 1024), (8, 8, 1), 0)]


def problems(batch):
    """Each function's name, a label, the shapes of its floats, its indices, and our call and torch's."""

    def batched(shape, axis=None):
        return shape if axis == 0 else (shape[0] * batch, *shape[1:])

    for shape, options in RESIZES:
        theirs = {"scale_factor" if key == "scale" else key: value for key, value in options.items()}
        theirs["mode"] = TORCH_MODES[options["mode"]][len(shape) - 3]
        calls = lambda x, k=options: dnn.resize(x, **k), lambda x, k=theirs: F.interpolate(x, **k)
        yield "resize", " ".join(f"{k}={v}" for k, v in options.items()), [batched(shape)], None, *calls
    for shape, amount, mode in PADS:
        pairs = [(0, 0), (0, 0), (amount, amount), (amount, amount)]
        calls = lambda x, p=pairs, m=mode: dnn.pad(x, p, mode=m), lambda x, n=amount, m=mode: F.pad(x, [n] * 4, m)
        yield "pad", f"{amount} {mode}", [batched(shape)], None, *calls
    for shape, count, axis in TAKES:
        indices = torch.randint(shape[axis], (count * (batch if axis == 0 else 1),))
        calls = lambda x, i, a=axis: dnn.take(x, i, a), lambda x, i, a=axis: x.index_select(a, i)
        yield "take", f"{len(indices)} along {axis}", [batched(shape, axis)], indices, *calls
    for shape, sizes, axis in CONCATS:
        shapes = [batched((*shape[:axis], size, *shape[axis + 1 :])) for size in sizes]
        calls = lambda *x, a=axis: dnn.concat(x, a), lambda *x, a=axis: torch.cat(x, a)
        yield "concat", f"{sizes} along {axis}", shapes, None, *calls


def seconds(engine, name, ours, theirs):
    """A take waits for its check of the indices, which no CUDA graph can hold."""
    if engine.name == "cuda" and name != "take":
        return cuda_times({"ours": [ours], "torch": [theirs]}).values()
    wait = torch.cuda.synchronize if engine.name == "cuda" else engine.wait
    return wall_times({"ours": ours, "torch": theirs}, wait, 0.05).values()


def measure(engine, name, tensors, ours, theirs):
    arrays = tensors if engine.name in ("host", "cuda") else [engine.array(x.numpy()) for x in tensors]
    exact = theirs(*(x.float() if x.is_floating_point() else x for x in tensors))
    got = ours(*arrays)
    got = got if isinstance(got, torch.Tensor) else torch.from_numpy(dnn.to_numpy(got))
    torch.testing.assert_close(got.float(), exact, rtol=1e-2, atol=2e-3)
    return seconds(engine, name, lambda: ours(*arrays), lambda: theirs(*tensors))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--engine", default="host")
    parser.add_argument("--dtype", default="float32")
    options = parser.parse_args()
    engine, ratios = dnn.Engine(options.engine), defaultdict(list)
    device = "cuda" if engine.name == "cuda" else "cpu"
    for name, label, shapes, indices, ours, theirs in problems(8 if device == "cuda" else 1):
        formats = {4: [torch.channels_last], 5: [torch.channels_last_3d]}.get(len(shapes[0]), [])
        for layout, memory_format in zip(("first", "last"), (torch.contiguous_format, *formats), strict=False):
            title = f"{name} {'x'.join(map(str, shapes[0]))} {label}, channels {layout}"
            if not re.search(options.pattern, title):
                continue
            tensors = [torch.randn(shape, device=device, dtype=getattr(torch, options.dtype)) for shape in shapes]
            tensors = [x.contiguous(memory_format=memory_format) for x in tensors]
            tensors += [] if indices is None else [indices.to(device)]
            mine, peer = measure(engine, name, tensors, ours, theirs)
            ratios[name].append(peer / mine)
            print(f"{title:88} {mine * 1e6:7.0f} us {peer / mine:6.2f}x", flush=True)
    for name, found in ratios.items():
        print(f"{name}: {statistics.geometric_mean(found):.2f} times torch, and at least {min(found):.2f}")


if __name__ == "__main__":
    main()
