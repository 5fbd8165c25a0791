"""How the ops of the `linalg` capability are defined, and the solutions, `cholesky` and `qr`.

Kernels get finite matrices, and may return vectors of any sign or phase; `ab.linalg` sees to both.
So the rules here may assume that what follows does not depend on that choice. Where an op has
no forward rule, that is the transpose of its gradient.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from abstract_api._array import namespace as xp
from abstract_api._array.define.elementwise import sum_to
from abstract_api._array.define.inference import promoting
from abstract_api._array.define.op import Op, define
from abstract_api._array.define.rules import ForwardStep, Lanes, broadcasting, or_zeros, summed
from abstract_api._array.linalg.spectral_gaps import magnitude, nan_where, tolerance
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.attributes import BOOL
from abstract_api._core.dims import same, smaller
from abstract_api._core.dtypes import DType
from abstract_api._core.promotion import floating_dtype
from abstract_api._core.shapes import Shape, broadcast, unify
from abstract_api._core.specs import TensorSpec
from abstract_api.errors import ShapeError


def adjoint(x: Tensor) -> Tensor:
    """The conjugate transpose of each matrix."""
    return xp.conj(x).mT


def identity_like(x: Tensor) -> Tensor:
    """The identity matrix with as many columns as `x`."""
    return xp.eye(x.shape[-1], dtype=x.dtype, device=x.device)


def inverse(x: Tensor) -> Tensor:
    """The inverse of each matrix."""
    return SOLVE(x, identity_like(x))


def diagonal_matrix(v: Tensor) -> Tensor:
    """The matrices that have these vectors on their diagonals."""
    return xp.where(xp.eye(v.shape[-1], dtype=dt.bool, device=v.device), v[..., None], 0)


def matrix_sizes(x: TensorSpec, square: bool) -> tuple[Shape, Any, Any]:
    """Within inference, the shape of the stack and the numbers of rows and columns."""
    if len(x.shape) < 2 or (square and unify(*x.shape[-2:]) is None):
        raise ShapeError(f"takes {'square ' * square}matrices, not {x}")
    return x.shape[:-2], x.shape[-2], x.shape[-1]


def factorization(
    name: str,
    dtypes: Sequence[Callable[[DType], DType]],
    shapes: Callable[..., Sequence[Shape]],
    vjp: Callable[..., Tensor] | None,
    *,
    square: bool = True,
    holomorphic: bool = False,
    **record: Any,
) -> Op:
    """Define an op on a stack of `m` by `n` matrices. `vjp(x, *outputs, *cotangents)`.

    The cotangent of an output that is not used is None.
    """
    multiple = len(dtypes) > 1

    def dtype(x: DType, **_: Any) -> tuple[Sequence[DType], Any]:
        operand = floating_dtype(x)
        results = [rule(operand) for rule in dtypes]
        return [operand], results if multiple else results[0]

    def shape(x: TensorSpec, **params: Any) -> Any:
        batch, m, n = matrix_sizes(x, square)
        results = [(*batch, *own) for own in shapes(m, n, **params)]
        return results if multiple else results[0]

    if "decomposition" not in record:
        record["capability"] = "linalg"
    return define(
        name,
        "x",
        dtype=dtype,
        shape=shape,
        multiple=multiple,
        vjp=None if vjp is None else lambda step, *gs: [vjp(*step.inputs, *step.outputs, *gs)],
        batch=broadcasting(2),
        holomorphic=holomorphic,
        **record,
    )


def same_dtype(dtype: DType) -> DType:
    """The rule for a result that has the dtype of the matrices."""
    return dtype


def _solve_shape(a: TensorSpec, b: TensorSpec) -> Shape:
    batch, m, _ = matrix_sizes(a, True)
    if len(b.shape) < 2 or unify(m, b.shape[-2]) is None:
        raise ShapeError(f"the right-hand side {b} does not fit the matrices {a}")
    return (*broadcast(batch, b.shape[:-2]), *b.shape[-2:])


def _solve_batch(lanes: Lanes) -> Tensor:
    a, b = lanes.inputs
    if lanes.batched[0] or a.ndim != 2 or b.ndim != 3:
        return broadcasting(2, 2)(lanes)  # type: ignore[no-any-return]
    # Against a matrix that they share, the lanes are just more columns.
    columns = xp.moveaxis(b, 0, 1)
    return xp.moveaxis(xp.reshape(lanes.again(a, xp.flatten(columns, 1)), columns.shape), 1, 0)


def _solve_vjp(step: ForwardStep, g: Tensor) -> list[Tensor | None]:
    a, b = step.inputs
    db = SOLVE(a.mT, g)
    return [sum_to(-db @ step.outputs[0].mT, a) if step.wanted[0] else None, sum_to(db, b)]


# The solution is NaN where the matrix is singular.
SOLVE: Op = define(
    "solve",
    "a b",
    dtype=promoting(dt.FLOATING),
    shape=_solve_shape,
    vjp=_solve_vjp,
    jvp=summed(lambda t, y, a, b: -SOLVE(a, t @ y), lambda t, y, a, b: SOLVE(a, t)),
    batch=_solve_batch,
    capability="linalg",
)


def triangle(a: Tensor, *, lower: bool, unit: bool) -> Tensor:
    """The part of each matrix that a triangular solution reads, and zeros."""
    return xp.tril(a, k=-unit) if lower else xp.triu(a, k=int(unit))


def _substitution(a: Tensor, b: Tensor, *, lower: bool, unit: bool) -> Tensor:
    """One half of the unknowns, and then the other half given those."""
    size = int(a.shape[-1])
    if size <= 1:
        return b / (xp.ones_like(a) if unit else a) if size else a @ b
    first, second = [slice(size // 2), slice(size // 2, None)][:: 1 if lower else -1]
    known = _substitution(a[..., first, first], b[..., first, :], lower=lower, unit=unit)
    rest = b[..., second, :] - a[..., second, first] @ known
    rest = _substitution(a[..., second, second], rest, lower=lower, unit=unit)
    return xp.concat([known, rest] if lower else [rest, known], axis=-2)


def _triangular_vjp(step: ForwardStep, g: Tensor) -> list[Tensor | None]:
    a, b = step.inputs
    db = SOLVE_TRIANGULAR(a.mT, g, lower=not step.params["lower"], unit=step.params["unit"])
    da = triangle(-db @ step.outputs[0].mT, **step.params) if step.wanted[0] else None
    return [None if da is None else sum_to(da, a), sum_to(db, b)]


# Where the diagonal has a zero, the solution may be anything.
SOLVE_TRIANGULAR: Op = define(
    "solve_triangular",
    "a b",
    attrs={"lower": BOOL, "unit": BOOL.optional(False)},
    dtype=promoting(dt.FLOATING),
    shape=lambda a, b, **_: _solve_shape(a, b),
    vjp=_triangular_vjp,
    jvp=summed(
        lambda t, y, a, b, **form: -SOLVE_TRIANGULAR(a, triangle(t, **form) @ y, **form),
        lambda t, y, a, b, **form: SOLVE_TRIANGULAR(a, t, **form),
    ),
    batch=_solve_batch,
    decomposition=_substitution,
)


def divided_by(a: Tensor, b: Tensor, *, lower: bool, unit: bool = False) -> Tensor:
    """The solution for triangular matrices, which is NaN where their diagonal has a zero."""
    if not unit:
        places = xp.arange(a.shape[-1], device=a.device)
        b = nan_where(xp.stop_gradient(a)[..., places, places][..., None] == 0, b)
    return SOLVE_TRIANGULAR(a, b, lower=lower, unit=unit)


def _cholesky_vjp(x: Tensor, lower: Tensor, g: Tensor) -> Tensor:
    middle = adjoint(lower) @ g
    upper, right = adjoint(lower), xp.tril(middle) - middle * identity_like(x) / 2
    half = SOLVE_TRIANGULAR(upper, right, lower=False)
    return adjoint(SOLVE_TRIANGULAR(upper, adjoint(half), lower=False))


# The lower factor of a Hermitian matrix, or NaN if it is not positive definite.
CHOLESKY = factorization("cholesky", [same_dtype], lambda m, n: [(n, n)], _cholesky_vjp)


def leading_columns(q: Tensor, g: Tensor, k: Any) -> tuple[Tensor, Tensor]:
    """The first `k` columns of a unitary matrix, with their cotangent.

    The other columns are unique only as a span, so a loss that tells them apart gets NaN.
    """
    if same(q.shape[-1], k):
        return q, g
    rest, g_rest = q[..., k:], g[..., k:]
    turn = adjoint(rest) @ g_rest
    tells_apart = abs(turn - adjoint(turn)) > magnitude(g_rest) * tolerance(g)
    return q[..., :k], nan_where(tells_apart, g[..., :k] - rest @ adjoint(g_rest) @ q[..., :k])


def _qr_vjp(x: Tensor, q: Tensor, r: Tensor, gq: Tensor | None, gr: Tensor | None) -> Tensor:
    gq, gr = or_zeros(gq, q), or_zeros(gr, r)
    k = smaller(*x.shape[-2:])
    q, gq = leading_columns(q, gq, k)
    # The first `k` columns of `x` decide Q, and the rest of R is Q's adjoint times the others.
    square, g_square, g_rest = r[..., :k, :k], gr[..., :k, :k], gr[..., :k, k:]
    gq = gq + x[..., k:] @ adjoint(g_rest)
    m = square @ adjoint(g_square) - adjoint(gq) @ q
    below = xp.tril(m, k=-1)
    hermitian = below + adjoint(below) + xp.real(m) * identity_like(m)
    first = adjoint(divided_by(square, adjoint(gq + q @ hermitian), lower=False))
    return xp.reshape(xp.concat([first, q @ g_rest], axis=-1), x.shape)


def _qr_shapes(m: Any, n: Any, *, full: bool) -> list[Shape]:
    k = m if full else smaller(m, n)
    return [(m, k), (k, n)]


# The diagonal of R is real.
QR = factorization(
    "qr", [same_dtype, same_dtype], _qr_shapes, _qr_vjp, square=False, attrs={"full": BOOL}
)
