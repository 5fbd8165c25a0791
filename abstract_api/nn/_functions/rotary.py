"""Rotary position embeddings."""

from __future__ import annotations

import numpy as np

from abstract_api._array import namespace as xp
from abstract_api._array.conversion import widened
from abstract_api._array.define.arguments import sizes_agree
from abstract_api._array.define.op import floats_of, tensor_of
from abstract_api._array.tensor import Operand, Tensor
from abstract_api.errors import ShapeError


def rotary_embedding(
    x: Operand,
    /,
    positions: Operand | None = None,
    *,
    base: float = 10000.0,
    frequencies: Operand | None = None,
    interleaved: bool = False,
) -> Tensor:
    """Queries or keys (..., length, size), with pairs of features turned by angles.

    Pair `i` turns by `positions * frequencies[i]`. By default the positions count from 0, and the
    frequencies are `base ** (-2 * i / size)`. Positions broadcast to (..., length). With fewer
    frequencies than pairs, the last features stay as they are. A pair is a feature from each half,
    as in Llama on Hugging Face, or if `interleaved`, two neighbours.
    """
    (x,) = floats_of(x)
    if x.ndim < 2 or (frequencies is None and int(x.shape[-1]) % 2):
        raise ShapeError(f"rotary_embedding: takes (..., length, an even size), not a {x.spec}")
    wide, size = widened(x), int(x.shape[-1])
    if frequencies is None:
        frequencies = float(base) ** (np.arange(0, size, 2) / -size)
    rates = xp.asarray(frequencies, dtype=wide.dtype, device=x.device)
    if rates.ndim != 1 or 2 * (half := int(rates.size)) > size:
        raise ShapeError(f"rotary_embedding: the frequencies {rates.spec} do not fit a {x.spec}")
    at = (
        xp.arange(x.shape[-2], device=x.device) if positions is None else tensor_of(positions, wide)
    )
    # Positions for each sample would silently be taken as those for each head.
    if 1 < at.ndim != x.ndim - 1:
        raise ShapeError(
            f"rotary_embedding: positions are (length,), or have all the axes of {x.spec} but the "
            f"last, unlike a {at.spec}. Try positions[:, None]."
        )
    if not sizes_agree(x, xp.broadcast_shapes(at.shape, x.shape[:-1]), x.shape[:-1]):
        raise ShapeError(f"rotary_embedding: the positions {at.spec} do not fit a {x.spec}")
    angles = xp.astype(at, wide.dtype)[..., None] * rates
    cos, sin, turned = xp.cos(angles), xp.sin(angles), 2 * half
    keys = (
        (slice(0, turned, 2), slice(1, turned, 2))
        if interleaved
        else (slice(half), slice(half, turned))
    )
    a, b = (wide[..., key] for key in keys)
    parts = [a * cos - b * sin, b * cos + a * sin]
    parts = [xp.flatten(xp.stack(parts, axis=-1), -2)] if interleaved else parts
    y = xp.concat(parts + [wide[..., turned:]] * (turned < size), axis=-1)
    return xp.astype(y, x.dtype, copy=False)
