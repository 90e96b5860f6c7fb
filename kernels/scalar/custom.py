"""A user's own Python function as an op."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from gpudnn.descriptors.types import MASK, f64
from gpudnn.kernels.language import Value
from gpudnn.kernels.scalar.ops import Op


def custom_op(function: Callable[[Any], Any]) -> Op:
    raise NotImplementedError
