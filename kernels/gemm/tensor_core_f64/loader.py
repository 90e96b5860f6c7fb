"""`WordLoader`: `cp.async` copies a step of an operand whose elements are whole words, however they lie."""

from __future__ import annotations

from typing import NamedTuple

from gpudnn.kernels.gemm.gpu.loaders import Share
from gpudnn.kernels.gemm.gpu.tiling import Corner
from gpudnn.kernels.gemm.tensor_core_f64.instructions import copy_async
from gpudnn.kernels.language import Index

from gpudnn.descriptors.types import DataType


class PaddedStage(NamedTuple):
    """A step in shared memory, in lines that run the same way as the operand does."""

    dtype: DataType
    size: int  # along the outer axis
    depth: int
    runs_along_depth: bool

    @staticmethod
    def of(share: Share) -> PaddedStage:
        return PaddedStage(share.operand.view.dtype, share.size, share.lines, share.runs_along_depth)

    @property
    def line_bytes(self) -> int:
        """With the padding that spreads the multiply unit's loads over all banks."""
        return self.dtype.nbytes(self.depth) + 16 if self.runs_along_depth else self.dtype.nbytes(self.size) + 32

    @property
    def nbytes(self) -> int:
        return self.line_bytes * (self.size if self.runs_along_depth else self.depth)

    def offset(self, outer: Index, depth: Index) -> Index:
        """In bytes."""
        line, position = (outer, depth) if self.runs_along_depth else (depth, outer)
        return line * self.line_bytes + position * self.dtype.nbytes(1)


class WordLoader(NamedTuple):
    share: Share

    @property
    def nbytes(self) -> int:
        return PaddedStage.of(self.share).nbytes

    def start(self, corner: Corner) -> WordLoader:
        return WordLoader(self.share.start(corner))

    def fetch(self, stage: Index, corner: Corner, step: Index) -> None:
        share, layout = self.share, PaddedStage.of(self.share)
        for spot, (anchor, at) in zip(share.spots(), share.of_step(step), strict=True):
            offset, exists = share.operand.locate(corner, anchor, at)
            source = share.operand.view.data + offset
            copy_async(stage + layout.offset(*spot), source, layout.dtype.nbytes(share.width), exists)
