"""The implementations of convolution."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.tags import channels_last
from gpudnn.kernels.gemm.problem import IC, Conv, Gemm
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.plan import Plan
from gpudnn.kernels.window.sliding import shows_in_place
from gpudnn.planning import gemm
from gpudnn.planning.elementwise import unblocked, with_padding
from gpudnn.planning.gemm.accumulators import exactly
from gpudnn.planning.gemm.direct import DIRECT
from gpudnn.planning.gemm.thin import THIN
from gpudnn.planning.gemm.winograd import WINOGRAD
from gpudnn.planning.selection import Implementation
from gpudnn.planning.window import depthwise


def _as_gemm(plan: Plan, conv: Conv) -> Gemm:
    if conv.groups > 1:
        zero_point = unblocked(plan, conv.zero_point, 0) if isinstance(conv.zero_point, Operand) else conv.zero_point
        conv = replace(conv, src=unblocked(plan, conv.src, 1), zero_point=zero_point)
    return conv.as_gemm()


def _prepared(plan: Plan, problem: tuple[Conv, int, str]) -> Conv:
    """Weights get an axis for their groups."""
    conv, groups, mode = problem
    mode = mode if any(window.reads_padding for window in conv.windows) else "zeros"
    return replace(conv, weights=group_axis(plan, conv.weights, conv.src.rank, groups), padding_mode=mode)


def _with_padding(name: str, plan: Plan, conv: Conv) -> Conv:
    """Padding that shows the image is copied out, unless the implementation of this name can read it in place."""
    src, mode, device = conv.src, conv.padding_mode, plan.device
    if mode == "zeros":
        return conv
    if name == DIRECT.name:  # which reads a channels-first copy, if it must
        read, axis = Operand.of(src.name, Desc(src.shape, conv.dtype)), src.rank - 1
    else:
        read, axis = src, src.order()[0]
    if name in (DIRECT.name, "depthwise") and shows_in_place(read, axis, conv.windows, mode, device):
        return conv
    layout = src.layout if conv.weights.shape[IC] == 1 or not device.is_gpu else channels_last(src.rank)
    src, windows = with_padding(plan, src, conv.windows, src.dtype, layout, mode)
    return replace(conv, src=src, windows=windows, padding_mode="zeros")


def group_axis(plan: Plan, weights: Operand, src_rank: int, groups: int) -> Operand:
    if weights.rank > src_rank:
        return weights
    return weights.arranged((), *range(weights.rank)) if groups == 1 else unblocked(plan, weights, 0).split(0, groups)


SPECIALISTS: tuple[Implementation[Conv], ...] = (WINOGRAD, THIN.after(_as_gemm), DIRECT, *depthwise.IMPLEMENTATIONS)
PRODUCTS = tuple(shared.after(_as_gemm) for shared in (gemm.POINTWISE, *gemm.IMPLEMENTATIONS))
IMPLEMENTATIONS = (*SPECIALISTS, *PRODUCTS)
OF_OP = tuple(exactly(x).after(partial(_with_padding, x.name)).after(_prepared) for x in IMPLEMENTATIONS)


def plan_rechecked(plan: Plan, conv: Conv) -> None:
    """With the best of the kernels that can recheck their sums, which are all the products but the general one."""
    able = [x for x in PRODUCTS[:-1] if not x.objection(conv, plan.device)]
    next((x for x in able if not x.drawback(conv, plan.device)), able[-1]).plan(plan, conv)
