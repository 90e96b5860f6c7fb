"""benchdnn's notation: descriptors such as `mb1ic64oc64_ih56kh3ph1n"res2a*3"` and `8x16x5x5:1x16`, and attributes.

`parse` reads a descriptor. The `str` of a problem is a canonical descriptor that parses back to it.
"""

from gpudnn.tools.notation.problem import CannotRun, Problem, excerpt
from gpudnn.tools.notation.shapes import BinaryProblem, ImageProblem, ShapesProblem
from gpudnn.tools.notation.windows import ConvProblem, DeconvProblem, PoolProblem

__all__ = [
    "BinaryProblem",
    "CannotRun",
    "ConvProblem",
    "DeconvProblem",
    "ImageProblem",
    "PoolProblem",
    "Problem",
    "ShapesProblem",
    "excerpt",
]
