"""Samples of matrix products."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from abstract_api import errors
from abstract_api.backend import DType, HostArray, dtypes as dt
from abstract_conformance._exact import Index, broadcast_shape, build, stretched, typed
from abstract_conformance._inputs import awkward, ordinary, unless_half
from abstract_conformance._ops.reductions import total
from abstract_conformance._samples import Sample, samples


def matmul(a: HostArray, b: HostArray) -> HostArray:
    batch = broadcast_shape(a.shape[:-2], b.shape[:-2])
    rows, columns = a.shape[-2:-1], b.shape[-1:] if b.ndim > 1 else ()

    def element(index: Index) -> Any:
        outer, own = index[: len(batch)], index[len(batch) :]
        left = (*stretched(a.shape[:-2], outer), *own[: len(rows)])
        right, column = stretched(b.shape[:-2], outer), own[len(rows) :]
        return total([a[(*left, k)] * b[(*right, k, *column)] for k in range(a.shape[-1])])

    return build((*batch, *rows, *columns), element)


_FITTING: list[tuple[Index, Index]] = [
    ((2, 3), (3, 4)),
    ((3,), (3,)),
    ((3,), (2, 3, 4)),
    ((2, 2, 3), (3,)),
    ((2, 2, 3), (3, 2)),
    ((2, 1, 2, 3), (4, 3, 2)),
    ((2, 0), (0, 3)),
    ((0, 2), (2, 3)),
]
_UNFITTING: list[tuple[Index, Index]] = [((2, 3), (2, 3)), ((), (2,)), ((2, 1, 1), (3, 1, 1))]


@samples("matmul", dt.REAL)
def _matmul(dtype: DType) -> Iterator[Sample]:
    def sample(x: HostArray, y: HostArray, smooth: bool = False) -> Sample:
        ulps = unless_half(dtype, 4)
        return Sample(
            "x @ y",
            {"x": x, "y": y},
            matmul,
            dtype,
            ulps=ulps,
            scale=4,
            signed_zeros=False,
            smooth=smooth,
        )

    for a, b in _FITTING:
        yield sample(ordinary(a, dtype), ordinary(b, dtype, 1), smooth=True)
    # The sum of these ones is beyond what a 16-bit float can count to.
    yield sample(typed([[1] * 2400], dtype), typed([[1, 1]] * 2400, dtype))
    if dtype in dt.FLOATING:
        yield sample(typed([[math.inf, 1], [math.nan, 0]], dtype), typed([[0, 1], [1, 1]], dtype))
    else:
        yield sample(awkward(dtype)[None], awkward(dtype)[:, None])
    for a, b in _UNFITTING:
        yield Sample("x @ y", {"x": ordinary(a, dtype), "y": ordinary(b, dtype)}, errors.ShapeError)
