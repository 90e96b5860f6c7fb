"""Lays out channels-last the temporaries that pass between convolutions, which is how their kernels run fastest."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from gpudnn import ops
from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.tags import channels_last
from gpudnn.graph.statements import Call, Graph
from gpudnn.graph.views import View

CONVOLUTIONS = (ops.Convolution, ops.ConvolutionTranspose, ops.ConvolutionBackwardData)
LEAST_CHANNELS = 8  # fewer would leave most of a vector empty


def is_image(view: View, graph: Graph) -> bool:
    """Whether it sees a buffer of images, with the channels before the pixels. Any of their axes may be split."""
    shape = graph.buffers[view.buffer].desc.shape
    if view.is_flat or not 3 <= len(shape) <= 5 or len(view.shape) < 3 or shape[1] < LEAST_CHANNELS:
        return False
    channels = [axis for axis, step in enumerate(view.steps) if step[1]]
    return bool(channels) and not any(any(step[2:]) for step in view.steps[: channels[-1] + 1])


def choose_layouts(graph: Graph) -> None:
    """The choice spreads from each convolution to the images that share a statement with one of its own."""
    neighbours: dict[int, set[int]] = defaultdict(set)
    pinned = {number for number, buffer in enumerate(graph.buffers) if not buffer.is_temporary}
    reached: list[int] = []
    for statement in graph.statements:
        views, call = statement.reads + statement.writes, statement if isinstance(statement, Call) else None
        is_rigid = call is not None and (not call.is_flexible or call.op.layout is not None)
        pinned.update(x.buffer for x in views if is_rigid or not is_image(x, graph))
        pinned.update([call.views["weights"].buffer] if call and "weights" in call.views else ())
        images = {view.buffer for view in views if is_image(view, graph)}
        for image in images:
            neighbours[image] |= images
        if call and isinstance(call.op, CONVOLUTIONS):
            reached += images
    while reached:
        if (number := reached.pop()) not in pinned:
            pinned.add(number)
            desc = graph.buffers[number].desc
            graph.buffers[number] = replace(
                graph.buffers[number], desc=Desc(desc.shape, desc.dtype, channels_last(desc.rank))
            )
            reached += neighbours[number]
