"""Tensor maps, as the driver encodes them. Each is encoded once, and every launch patches its address into a copy."""

from __future__ import annotations

from typing import Any

from gpudnn.backends.cuda.driver import Current, check, driver
from gpudnn.kernels.language.records import TensorMap

_ANY_ADDRESS = 1 << 20


class Templates:
    """The encoded maps of one program, which keeps them alive."""

    def __init__(self, context: Any) -> None:
        self._context, self._encoded = context, dict[TensorMap, Any]()

    def address(self, geometry: TensorMap) -> int:
        if geometry not in self._encoded:
            with Current(self._context):
                self._encoded[geometry] = check(_encode(geometry))
        return int(self._encoded[geometry].getPtr())


def _encode(geometry: TensorMap) -> Any:
    cu, (_, element_bytes, sizes, strides, box, corners, steps) = driver(), geometry
    dtype = getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * element_bytes}")
    tensor = dtype, len(sizes), _ANY_ADDRESS, [*map(cu.cuuint64_t, sizes)], [*map(cu.cuuint64_t, strides)]
    layout = (
        [cu.cuuint32_t(step) for step in (1, *steps, *[1] * len(sizes))[: len(sizes)]],
        cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{box[0] * element_bytes}B"),
        cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,  # which fills with zeros
    )
    if corners:
        return cu.cuTensorMapEncodeIm2col(*tensor, *map(list, zip(*corners, strict=True)), *box, *layout)
    return cu.cuTensorMapEncodeTiled(*tensor, [*map(cu.cuuint32_t, (*box, *[1] * (len(sizes) - 2)))], *layout)
