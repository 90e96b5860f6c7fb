"""The functions that a `dnn.post.custom` op may call. They take NumPy arrays too, so the op can be tried on its own."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from gpudnn.ops.custom import Symbol

exp, log, tanh, sqrt, maximum, minimum = np.exp, np.log, np.tanh, np.sqrt, np.maximum, np.minimum
round = np.rint
select = np.where


def erf(x: Any) -> Any:
    """The error function."""
    return x.apply("erf", x) if isinstance(x, Symbol) else np.vectorize(math.erf, otypes=[float])(x)
