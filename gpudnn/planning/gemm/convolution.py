"""The implementations of convolution."""

from __future__ import annotations

from dataclasses import replace

from gpudnn.descriptors.tags import channels_last
from gpudnn.kernels.gemm.problem import IC, Conv, Gemm
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.plan import Plan
from gpudnn.planning import gemm
from gpudnn.planning.elementwise import unblocked, with_padding
from gpudnn.planning.gemm.accumulators import exactly
from gpudnn.planning.gemm.direct import DIRECT
from gpudnn.planning.gemm.thin import THIN
from gpudnn.planning.gemm.winograd import WINOGRAD
from gpudnn.planning.selection import Implementation
from gpudnn.planning.window import depthwise


def _as_gemm(plan: Plan, conv: Conv) -> Gemm:
    return replace(conv, src=unblocked(plan, conv.src, 1) if conv.groups > 1 else conv.src).as_gemm()


def _prepared(plan: Plan, problem: tuple[Conv, int, str]) -> Conv:
    """Weights get an axis for their groups, and a source whose padding is not zeros gets a copy that holds it."""
    conv, groups, padding_mode = problem
    weights = group_axis(plan, conv.weights, conv.src.rank, groups)
    conv = replace(conv, weights=weights)
    if padding_mode == "zeros" or not any(window.reads_padding for window in conv.windows):
        return conv
    is_depthwise = conv.weights.shape[IC] == 1
    layout = conv.src.layout if is_depthwise else channels_last(conv.src.rank)
    src, windows = with_padding(plan, conv.src, conv.windows, conv.src.dtype, layout, padding_mode)
    return replace(conv, src=src, windows=windows)


def group_axis(plan: Plan, weights: Operand, src_rank: int, groups: int) -> Operand:
    if weights.rank > src_rank:
        return weights
    return weights.arranged((), *range(weights.rank)) if groups == 1 else unblocked(plan, weights, 0).split(0, groups)


SPECIALISTS: tuple[Implementation[Conv], ...] = (WINOGRAD, THIN.after(_as_gemm), DIRECT, *depthwise.IMPLEMENTATIONS)
PRODUCTS = tuple(shared.after(_as_gemm) for shared in (gemm.POINTWISE, *gemm.IMPLEMENTATIONS))
IMPLEMENTATIONS = (*SPECIALISTS, *PRODUCTS)
OF_OP = tuple(exactly(implementation).after(_prepared) for implementation in IMPLEMENTATIONS)
