"""What a bare `gpudnn compare --engine sycl:gpu` runs: every implementation that the device can be given."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import suppress

from gpudnn.descriptors.errors import Unsupported
from gpudnn.runtime.engine import Engine
from gpudnn.runtime.offline import OfflineEngine
from gpudnn.tools.cli.cases import Case, read_cases
from gpudnn.tools.cli.options import parse
from gpudnn.tools.kinds import KINDS

# Beside each kind's own problems in f32.
_VARIANTS = (
    "conv --dtype bf16,f16,u8:s8:f32,s8:s8:f32 --post add:f32:per_oc+relu mb2ic32oc40_ih9kh3ph1",
    "conv --dir BWD_D,BWD_WB --dtype f32,bf16 mb2ic32oc128_ih9kh3sh2ph1",
    "conv --dir BWD_D,BWD_W g48mb2ic48oc48_ih19kh3ph1",
    "conv --dir BWD_D --dtype bf16 mb2ic32oc32_ih9kh1",
    "deconv --dtype f32,bf16 mb2ic32oc32_ih9kh3ph1 mb2ic32oc32_ih9kh1 g32mb2ic32oc32_ih9kh4sh2ph1",
    "matmul --dtype bf16,u8:s8:s32 37x2048:2048x35 37x67:67x35",
    "matmul --dtype f32,bf16 1x300:300x40 45x37:37x2",
    "deconv --dtype f32,bf16 --layout abx,axb --post add:f32:per_tensor mb2ic8oc6_ih5kh3sh2ph1",
    "pool --alg max,avg_p --dir FWD_D,BWD_D mb2ic35_ih29kh3sh2ph1 mb2ic64_ih7kh7",
    "pool --alg avg_np --dir BWD_D mb2ic35_ih29kh5ph2",
    "pool --alg min mb2ic35_ih29kh3sh2ph1 mb2ic64_ih7kh7",
    "binary --layout abx:axb:abx 2x35x17x19:2x35x17x19",
    "binary --alg select --layout abx,abx:abx:axb 2x35x17x19:2x35x17x19",
    "eltwise --dir FWD_D,BWD_D --layout abx,abx:axb 2x35x17x19",
    "reorder --layout abx:abx,abx:axb --dtype f32:bf16 2x35x17x19",
    "concat --layout axb 2x1x17x19:2x1x17x19:2x1x17x19",
    "softmax --alg softmax,logsoftmax 7x100 4x100000",
    "lnorm --flags CH,CM 7x100 4x100000",
    "attention --dtype bf16 --flags C 2x4x77x40:2x1x900x40:2x1x900x40 1x16x1024x128:1x16x1024x128:1x16x1024x128",
    "bnorm --flags CH mb2ic35_ih9",
)


def applies(options: Namespace, engine: Engine) -> bool:
    is_bare = not (options.problems or options.settings or options.impl or options.sample or options.survey is not None)
    return options.command == "compare" and engine.name == "sycl:gpu" and is_bare


def _read(words: Sequence[str]) -> list[Case]:
    return [case for case in read_cases(parse(["compare", *words])) if isinstance(case, Case)]


def cases(engine: Engine) -> Iterator[Case]:
    """Each as it would run by default, and then forced onto the implementations that none of them chose."""
    offline, found = (
        OfflineEngine(engine.toolchain),
        [x for words in (*KINDS, *_VARIANTS) for x in _read(words.split())],
    )
    primitives = [case.primitive(offline) for case in found]
    reached = {(type(primitive), primitive.impl) for primitive in primitives}
    yield from found
    for case, primitive in zip(found, primitives, strict=True):
        for name in (x.name for x in primitive.implementations if (type(primitive), x.name) not in reached):
            with suppress(Unsupported):
                (forced,) = _read([*case.words, "--impl", name])
                forced.primitive(offline)
                reached.add((type(primitive), name))
                yield forced
