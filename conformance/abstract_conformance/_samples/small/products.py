"""Samples of matrix products."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

from abstract_api import errors
from abstract_api.backend import DType, HostArray, dtypes as dt
from abstract_conformance._samples.exact import (
    Index,
    broadcast_shape,
    build,
    each,
    positions,
    stretched,
    typed,
)
from abstract_conformance._samples.inputs import awkward, ordinary, unless_half
from abstract_conformance._samples.sample import Sample, samples
from abstract_conformance._samples.small.reductions import total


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


@samples("matmul", dt.NUMERIC)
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
    if dtype is dt.float32:
        code = "ab.ones((2, 500_000)) @ (ab.zeros((500_000, 2)) + x)"
        yield Sample(
            code, {"x": typed(0.1, dtype)}, lambda x: [[500_000 * x[()]] * 2] * 2, dtype, ulps=1024
        )
    if dtype in dt.REAL_FLOATING:
        yield sample(typed([[math.inf, 1], [math.nan, 0]], dtype), typed([[0, 1], [1, 1]], dtype))
    elif dtype in dt.INTEGRAL:
        yield sample(awkward(dtype)[None], awkward(dtype)[:, None])
    for a, b in _UNFITTING:
        yield Sample("x @ y", {"x": ordinary(a, dtype), "y": ordinary(b, dtype)}, errors.ShapeError)


def _einsum(subscripts: str, *arrays: HostArray) -> HostArray:
    """The sum, over every value of every label, of the product of the operands."""
    left, output = subscripts.split("->")
    terms = list(zip(left.split(","), arrays, strict=True))
    sizes: dict[str, int] = {}
    for term, x in terms:
        for label, size in zip(term, x.shape, strict=True):
            (sizes[label],) = broadcast_shape((sizes.get(label, 1),), (size,))
    addends = build([sizes[label] for label in output], lambda _: [])
    for values in positions(list(sizes.values())):
        at = dict(zip(sizes, values, strict=True))
        factors = (x[stretched(x.shape, tuple(at[label] for label in term))] for term, x in terms)
        addends[tuple(at[label] for label in output)].append(math.prod(factors))
    return build(addends.shape, lambda i: total(addends[i]))


def _contraction(subject: str, *cases: tuple[str, list[Index], Any]) -> None:
    """Register cases of `(code, shapes, meaning)`, where a meaning may be explicit subscripts."""

    @samples(subject, dt.NUMERIC)
    def generate(dtype: DType) -> Iterator[Sample]:
        for code, shapes, meaning in cases:
            inputs = {"xyz"[i]: ordinary(shape, dtype, i) for i, shape in enumerate(shapes)}
            reference = partial(_einsum, meaning) if isinstance(meaning, str) else meaning
            smooth = not isinstance(meaning, type)
            ulps = unless_half(dtype, 4)
            yield Sample(
                code,
                inputs,
                reference,
                dtype,
                ulps=ulps,
                scale=8,
                signed_zeros=False,
                smooth=smooth,
            )


_contraction(
    "einsum",
    ("ab.einsum('bij,bjk->kbi', x, y)", [(2, 2, 3), (1, 3, 4)], "bij,bjk->kbi"),
    ("ab.einsum('...j, ...j', x, y)", [(2, 1, 3), (4, 3)], "abj,bj->ab"),
    ("ab.einsum('ba', x)", [(2, 3)], "ba->ab"),
    ("ab.einsum('iji->j', x)", [(3, 2, 3)], "iji->j"),
    ("ab.einsum('ij,jk,kl->il', x, y, z)", [(4, 2), (2, 3), (3, 1)], "ij,jk,kl->il"),
    ("ab.einsum('i,,j->ij', x, y, z)", [(2,), (), (3,)], "i,,j->ij"),
    ("ab.einsum(x, [0, 1], y, [1], [0])", [(2, 0), (0,)], "ij,j->i"),
    ("ab.einsum('ij,jk', x, y)", [(2, 3), (2, 3)], errors.ShapeError),
    ("ab.einsum('ij->k', x)", [(2, 3)], errors.ArgumentError),
)
_contraction(
    "tensordot",
    ("ab.tensordot(x, y)", [(4, 2, 3), (2, 3)], "ijk,jk->i"),
    ("ab.tensordot(x, y, axes=([-1, 0], [0, 2]))", [(2, 4, 3), (3, 1, 2)], "ijk,kli->jl"),
    ("ab.tensordot(x, y, axes=0)", [(2,), (3,)], "i,j->ij"),
    ("ab.tensordot(x, y)", [(2, 3), (3, 2)], errors.ShapeError),
)
_conjugate = each(lambda z: z.conjugate())
_contraction(
    "vecdot",
    (
        "ab.vecdot(x, y, axis=-2)",
        [(3, 2), (4, 3, 1)],
        lambda x, y: _einsum("ij,bij->bj", _conjugate(x), y),
    ),
    ("ab.vecdot(x, y)", [(3,), (1,)], errors.ShapeError),
)
_contraction("matmul", ("ab.matmul(x, ab.matrix_transpose(y))", [(2, 3), (4, 3)], "ij,kj->ik"))
_contraction("outer", ("ab.linalg.outer(x, y)", [(2,), (3,)], "i,j->ij"))
_contraction(
    "trace",
    ("ab.linalg.trace(x, dtype=x.dtype)", [(2, 3, 3)], "bii->b"),
    ("ab.linalg.diagonal(x, offset=-1)", [(4, 2)], lambda x: [x[1, 0], x[2, 1]]),
    ("ab.linalg.diagonal(x, offset=5)", [(4, 2)], lambda x: []),
)
_contraction(
    "cross",
    (
        "ab.linalg.cross(x, y)",
        [(2, 3), (3,)],
        lambda x, y: [
            [b * y[2] - c * y[1], c * y[0] - a * y[2], a * y[1] - b * y[0]] for a, b, c in x
        ],
    ),
    ("ab.linalg.cross(x, y)", [(2,), (2,)], errors.ShapeError),
)
