"""Keys, and the raw bits that they give."""

from __future__ import annotations

import numpy as np

from abstract_api._array import namespace as xp
from abstract_api._array.shape.manipulation import ShapeLike
from abstract_api._array.tensor import Device, Operand, Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.dims import Dim, bounds
from abstract_api._core.dtypes import DType
from abstract_api._core.shapes import Shape, element_count
from abstract_api.errors import ArgumentError, DTypeError, RangeError, ShapeError
from abstract_api.random._arguments import beside, checked_dtype, checked_key, checked_shape
from abstract_api.random._threefry import threefry


def key(seed: Operand, device: Device = None) -> Tensor:
    """The key for an integer seed of up to 64 bits, which may be a traced scalar."""
    seed = _integer("key", "seed", seed)
    dtype = None
    if isinstance(seed, int | np.integer):
        seed = int(seed)
        if not -(2**63) <= seed < 2**64:
            raise RangeError(f"random.key: the seed {seed} does not fit in 64 bits")
        dtype = dt.int64 if seed < 0 else dt.uint64
    given = xp.asarray(seed, dtype=dtype, device=device)
    whole = xp.astype(given, dt.int64)
    # By default JAX holds a seed in 32 bits, so a small negative one has no high word.
    high = xp.where((given < 0) & (whole >= -(2**31)), 0, whole >> 32)
    return xp.astype(xp.stack([high, whole]), dt.uint32)


def split(key: Tensor, num: ShapeLike = 2) -> Tensor:
    """`num` new keys, as the rows of a tensor: `first, second = split(key)`."""
    key = checked_key("split", key)
    return xp.stack(_blocks(key, checked_shape("split", num)), axis=-1)


def fold_in(key: Tensor, data: Operand) -> Tensor:
    """A new key from `key` and a 32-bit integer, such as a step. Of a tensor, the low 32 bits."""
    key = checked_key("fold_in", key)
    if isinstance(data, int | np.integer) and not 0 <= int(data) < 2**32:
        raise RangeError(f"random.fold_in: `data` must be from 0 to 2**32 - 1, not {data}")
    word = beside(key, "fold_in", "data", _integer("fold_in", "data", data), None)
    word = xp.astype(word, dt.uint32)
    return xp.stack(threefry(key, xp.zeros_like(word), word))


def bits(key: Tensor, shape: ShapeLike = (), dtype: DType = dt.uint32) -> Tensor:
    """Unsigned integers in which every bit is random."""
    key, dtype = checked_key("bits", key), checked_dtype("bits", dtype, dt.UNSIGNED)
    high, low = _blocks(key, checked_shape("bits", shape))
    if dtype is dt.uint64:
        return xp.astype(high, dtype) << 32 | xp.astype(low, dtype)
    return xp.astype(high ^ low, dtype, copy=False)


def _blocks(key: Tensor, shape: Shape) -> tuple[Tensor, Tensor]:
    """The encrypted position of each element, as two words."""
    count = element_count(shape)
    position = xp.reshape(xp.arange(count, device=key.device), shape)
    high = position >> 32 if bounds(count)[1] > 2**32 else xp.zeros((), device=key.device)
    return threefry(key, xp.astype(high, dt.uint32), xp.astype(position, dt.uint32))


def _integer(name: str, argument: str, value: Operand) -> Operand:
    wanted = f"random.{name}: `{argument}` must be one integer"
    if isinstance(value, Tensor | np.ndarray):
        if dt.as_dtype(value.dtype) not in dt.INTEGRAL:
            raise DTypeError(f"{wanted}, not of dtype {value.dtype}")
        if value.ndim:
            raise ShapeError(f"{wanted}, not of shape {value.shape}. Map over many with ab.vmap.")
    elif isinstance(value, bool) or not isinstance(value, int | np.integer | Dim):
        raise ArgumentError(f"{wanted}, not {value!r:.80}")
    return value
