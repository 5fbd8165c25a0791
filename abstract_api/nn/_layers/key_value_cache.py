"""`KeyValueCache`: the keys and values of the positions that attention has seen."""

from __future__ import annotations

from abstract_api._array import namespace as xp
from abstract_api._array.define.arguments import checked_count, sizes_agree
from abstract_api._array.define.op import tensor_of
from abstract_api._array.tensor import Device, Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.dims import Size
from abstract_api._core.dtypes import DType
from abstract_api.errors import IndexingError, ShapeError
from abstract_api.nn._modules.module import Module


class KeyValueCache(Module):
    """Room for a fixed number of positions, of which the first `length` are filled.

    `keys` and `values` are (batch, heads, capacity, size), and `length` is a 0-d tensor. So no
    shape changes while decoding, and `jit` traces a step once.
    """

    keys: Tensor
    values: Tensor
    length: Tensor

    @classmethod
    def empty(
        cls,
        batch: Size,
        heads: int,
        capacity: Size,
        head_size: int,
        *,
        dtype: DType | None = None,
        device: Device = None,
    ) -> KeyValueCache:
        """A cache with no position filled."""
        shape = batch, heads, capacity, head_size
        return cls(
            xp.zeros(shape, dtype=dtype, device=device),
            xp.zeros(shape, dtype=dtype, device=device),
            xp.zeros((), dtype=dt.int64, device=device),
        )

    def append(self, keys: Tensor, values: Tensor) -> KeyValueCache:
        """The cache with `n` more positions, given as (batch, heads, n, size).

        Going beyond the capacity raises `IndexingError`.
        """
        keys, values = tensor_of(keys, self.keys), tensor_of(values, self.values)
        count = keys.shape[2] if keys.ndim == 4 else 0
        for new, held in (keys, self.keys), (values, self.values):
            if not sizes_agree(new, new.shape, (*held.shape[:2], count, *held.shape[3:])):
                raise ShapeError(
                    f"KeyValueCache: cannot append keys {keys.spec} and values "
                    f"{values.spec} to a {held.spec}. They are (batch, heads, n, "
                    "size), and only n may differ from the cache."
                )
        where = slice(None), slice(None), self.length + xp.arange(count, device=keys.device)
        try:
            keys, values = self.keys.at[where].set(keys), self.values.at[where].set(values)
        except IndexingError as error:
            raise IndexingError(
                f"KeyValueCache: {count} more positions do not fit its capacity of "
                f"{self.keys.shape[2]} ({error}). Make a larger cache."
            ) from None
        return type(self)(keys, values, self.length + count)

    def mask(self, n: Size) -> Tensor:
        """The bool (n, capacity) mask by which each of the last `n` positions sees up to itself."""
        n, device = checked_count("KeyValueCache.mask", "n", n), self.keys.device
        positions: Tensor = self.length - n + xp.arange(n, device=device)
        return xp.arange(self.keys.shape[2], device=device) <= positions[:, None]
