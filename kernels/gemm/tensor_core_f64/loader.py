"""`WordLoader`: `cp.async` copies a step of an operand whose elements are whole words, however they lie."""

from __future__ import annotations

from typing import Any, NamedTuple

from gpudnn.kernels.gemm.gpu.loaders import Share
from gpudnn.kernels.gemm.gpu.tiling import Corner
from gpudnn.kernels.gemm.tensor_core.instructions import LINE_BYTES, copy_async
from gpudnn.kernels.gemm.tensor_core_f64.instructions import SLICE
from gpudnn.kernels.language import Index, select

from gpudnn.descriptors.types import DataType


class WordStage(NamedTuple):
    """A step in shared memory, in lines that run the same way as the operand does."""

    dtype: DataType
    size: int  # along the outer axis
    depth: int
    runs_along_depth: bool

    @staticmethod
    def of(share: Share) -> WordStage:
        return WordStage(share.operand.view.dtype, share.size, share.lines, share.runs_along_depth)

    @property
    def nbytes(self) -> int:
        return self.dtype.nbytes(self.size * self.depth)

    def _offset(self, outer: Index, depth: Index) -> Index:
        """In bytes. The lines that the multiply unit reads together are swizzled, so that they cover all banks."""
        element = self.dtype.nbytes(1)
        if self.runs_along_depth:
            return (outer * self.depth + depth) * element ^ outer // 2 * (SLICE * element) % LINE_BYTES
        lines_together = max(LINE_BYTES // (self.size * element), 1)
        return (depth * self.size + outer) * element ^ depth // lines_together % SLICE * 32

    def address(self, stage: Index, own: tuple[Index, Index], further: tuple[Any, Any]) -> Index:
        """Of the sum of two places that have no bit in common. Most of the second becomes an immediate offset."""
        lines, within = divmod(self._offset(*further), LINE_BYTES)
        return stage + (self._offset(*own) ^ within) + lines * LINE_BYTES


class WordLoader(NamedTuple):
    share: Share

    @property
    def nbytes(self) -> int:
        return WordStage.of(self.share).nbytes

    def start(self, corner: Corner) -> WordLoader:
        return WordLoader(self.share.start(corner))

    def fetch(self, stage: Index, corner: Corner, step: Index) -> None:
        share, layout = self.share, WordStage.of(self.share)
        nbytes = layout.dtype.nbytes(share.width)
        for further, (anchor, at) in zip(share.distances(), share.of_step(step), strict=True):
            offset, exists = share.operand.locate(corner, anchor, at)
            source = share.operand.view.data + offset
            copy_async(layout.address(stage, share.first(), further), source, select(exists, nbytes, 0), False, nbytes)
