"""What a GPU's pipelines and its store ask of the parts that they are given. Each part is a record."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from gpudnn.kernels.gemm.gpu.tiling import Corner
from gpudnn.kernels.language import Index, Truth, Value

Accumulators = list[list[Value]]  # of one work-item, in an order that only their multiply unit knows
Early = Sequence[Sequence[Value | None]]  # for each vector of the output, the epilogue's inputs that are loaded already


class Loader(Protocol):
    """Brings one step of an operand into work-group memory, by way of registers."""

    def start(self, corner: Corner) -> Loader:
        """The loader for this tile, with all of its addresses that no step changes worked out."""

    def new_stages(self) -> Any:
        """Work-group memory for two stages."""

    def stage(self, stages: Any, step: Index) -> Any:
        """The one of them that holds this step."""

    def fetch(self, corner: Corner, step: Index) -> list[Value]:
        """Start this work-item's loads."""

    def stash(self, stage: Any, fetched: list[Value]) -> None:
        """Convert what was fetched, and write it in the layout that the multiply unit reads."""


class AsyncLoader(Protocol):
    """Copies one step of an operand straight into work-group memory, in the background."""

    @property
    def nbytes(self) -> int:
        """Of a stage."""

    def start(self, corner: Corner) -> AsyncLoader:
        """As `Loader.start`."""

    def fetch(self, stage: Index, corner: Corner, step: Index) -> None:
        """Start this work-item's copies."""


class MultiplyUnit(Protocol):
    """Multiplies two stages, and knows which elements of the tile each work-item accumulates."""

    @property
    def is_async(self) -> bool:
        """Whether it can still be reading one step's stages while it is given the next."""

    @property
    def vectors(self) -> int:
        """How many vectors of the output a work-item's accumulators make."""

    def start(self) -> MultiplyUnit:
        """The unit as this work-item sees it."""

    def zeros(self) -> Accumulators: ...

    def acquire(self) -> None:
        """Called between the arrival of a work-item's asynchronous copies and the barrier."""

    def multiply(self, sums: Accumulators, left: Any, right: Any, meanwhile: Callable[[], None]) -> Accumulators:
        """Add one step's products. It calls `meanwhile` once, where that work is best hidden."""

    def finish(self, sums: Accumulators) -> Accumulators:
        """Wait for the last multiplication."""

    def position(self, number: Index) -> tuple[Index, Index]:
        """The row and the column, within the tile, at which one of this work-item's vectors starts."""

    def vector(self, sums: Accumulators, number: int) -> Value:
        """That vector. It may take values from other work-items, so they must all ask for it together."""

    def any(self, condition: Truth) -> Truth:
        """Whether it holds for any of the work-items that ask for their vectors together."""


class Store(Protocol):
    """Takes a tile from the accumulators through the epilogue."""

    def load_early(self, unit: MultiplyUnit, corner: Corner) -> Early:
        """Those of the epilogue's inputs that are worth asking for before the main loop."""

    def finish(self, unit: MultiplyUnit, sums: Accumulators, corner: Corner, early: Early = ()) -> None: ...
