"""Initial weights, drawn as `torch.nn.init` draws them. Plain distributions are in `ab.random`.

A shape is (out, in, *window). Its fan-in is `in * prod(window)`, and its fan-out likewise.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal

from abstract_api import linalg, random
from abstract_api._array import namespace as xp
from abstract_api._array.define.arguments import check_choice
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.default_float import or_default
from abstract_api._core.dtypes import DType
from abstract_api._core.promotion import promote
from abstract_api.errors import DTypeError, ShapeError
from abstract_api.nn._arguments import checked_size

__all__ = ["kaiming_normal", "kaiming_uniform", "orthogonal", "xavier_normal", "xavier_uniform"]

_Mode = Literal["fan_in", "fan_out"]
_RELU_GAIN = math.sqrt(2)


def xavier_uniform(
    key: Tensor, shape: Sequence[int], dtype: DType | None = None, *, gain: float = 1.0
) -> Tensor:
    """Uniform, with a standard deviation of `gain * sqrt(2 / (fan_in + fan_out))`."""
    return _uniform(key, shape, dtype, gain * math.sqrt(2 / sum(_fans("xavier_uniform", shape))))


def xavier_normal(
    key: Tensor, shape: Sequence[int], dtype: DType | None = None, *, gain: float = 1.0
) -> Tensor:
    """Normal, with a standard deviation of `gain * sqrt(2 / (fan_in + fan_out))`."""
    deviation = gain * math.sqrt(2 / sum(_fans("xavier_normal", shape)))
    return deviation * random.normal(key, shape, dtype)


def kaiming_uniform(
    key: Tensor,
    shape: Sequence[int],
    dtype: DType | None = None,
    *,
    gain: float = _RELU_GAIN,
    mode: _Mode = "fan_in",
) -> Tensor:
    """Uniform, with a standard deviation of `gain / sqrt(fan)`. The default gain suits relu."""
    return _uniform(key, shape, dtype, gain / math.sqrt(_fan("kaiming_uniform", shape, mode)))


def kaiming_normal(
    key: Tensor,
    shape: Sequence[int],
    dtype: DType | None = None,
    *,
    gain: float = _RELU_GAIN,
    mode: _Mode = "fan_in",
) -> Tensor:
    """Normal, with a standard deviation of `gain / sqrt(fan)`. The default gain suits relu."""
    return gain / math.sqrt(_fan("kaiming_normal", shape, mode)) * random.normal(key, shape, dtype)


def orthogonal(
    key: Tensor, shape: Sequence[int], dtype: DType | None = None, *, gain: float = 1.0
) -> Tensor:
    """`gain` times an (out, fan_in) matrix with orthonormal rows, or columns if they are fewer."""
    columns, rows = _fans("orthogonal", shape)[0], shape[0]
    if (dtype := or_default(dtype)) not in dt.REAL_FLOATING:
        raise DTypeError(f"init.orthogonal: `dtype` must be a real float, not {dtype}")
    tall = max(rows, columns), min(rows, columns)
    q, r = linalg.qr(random.normal(key, tall, promote(dtype, dt.float32)))
    # The factors are unique, and q is evenly distributed, only once r has a positive diagonal.
    q = xp.where(linalg.diagonal(r) < 0, -gain * q, gain * q)
    return xp.astype(xp.reshape(q.mT if rows < columns else q, tuple(shape)), dtype)


def _uniform(key: Tensor, shape: Sequence[int], dtype: DType | None, deviation: float) -> Tensor:
    bound = math.sqrt(3) * abs(deviation)
    return random.uniform(key, shape, dtype, -bound, bound)


def _fans(name: str, shape: Sequence[int]) -> tuple[int, int]:
    if not isinstance(shape, Sequence) or len(shape) < 2:
        raise ShapeError(f"init.{name}: the shape must be (out, in, *window), not {shape!r}")
    outputs, inputs, *window = (checked_size(f"init.{name}", "shape", size) for size in shape)
    return inputs * math.prod(window), outputs * math.prod(window)


def _fan(name: str, shape: Sequence[int], mode: str) -> int:
    check_choice(f"init.{name}", "mode", mode, ("fan_in", "fan_out"))
    return _fans(name, shape)[mode == "fan_out"]
