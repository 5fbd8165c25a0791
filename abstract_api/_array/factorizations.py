"""The ops of the `linalg` capability, and their gradients.

Kernels get finite matrices, and may return vectors of any sign or phase; `ab.linalg` settles both.
So the rules here may assume that what follows does not depend on that choice. Forward
derivatives are their transposes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from abstract_api._array import namespace as xp
from abstract_api._array.conversion import cotangent_as
from abstract_api._array.elementwise import sum_to
from abstract_api._array.op import Op, check_dtype, define, promoting
from abstract_api._array.rules import (
    Step,
    broadcasting,
    or_zeros,
    summed,
)
from abstract_api._array.statistics import finite_peak
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.attributes import BOOL
from abstract_api._core.dims import same, smaller
from abstract_api._core.dtypes import DType
from abstract_api._core.promotion import floating_dtype, promote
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


def _diagonal_matrix(v: Tensor) -> Tensor:
    return xp.where(xp.eye(v.shape[-1], dtype=dt.bool, device=v.device), v[..., None], 0)


def _over(a: Tensor, b: Tensor) -> Tensor:
    """`a / b`, and 0 where `b` is."""
    return xp.where(b == 0, 0, a / xp.where(b == 0, 1, b))


def _gaps(w: Tensor) -> Tensor:
    return w[..., None, :] - w[..., :, None]


def _sizes(x: TensorSpec, square: bool) -> tuple[Shape, Any, Any]:
    if len(x.shape) < 2 or (square and unify(*x.shape[-2:]) is None):
        raise ShapeError(f"takes {'square ' * square}matrices, not {x}")
    return x.shape[:-2], x.shape[-2], x.shape[-1]


def _factorization(
    name: str,
    dtypes: Sequence[Callable[[DType], DType]],
    shapes: Callable[..., Sequence[Shape]],
    vjp: Callable[..., Tensor],
    *,
    square: bool = True,
    holomorphic: bool = False,
    **record: Any,
) -> Op:
    """Define an op on a stack of `m` by `n` matrices. `vjp(x, *outputs, *cotangents)`."""
    multiple = len(dtypes) > 1

    def dtype(x: DType, **_: Any) -> tuple[Sequence[DType], Any]:
        operand = floating_dtype(x)
        results = [rule(operand) for rule in dtypes]
        return [operand], results if multiple else results[0]

    def shape(x: TensorSpec, **params: Any) -> Any:
        batch, m, n = _sizes(x, square)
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
        vjp=lambda step, *gs: [vjp(*step.inputs, *step.outputs, *map(or_zeros, gs, step.outputs))],
        batch=broadcasting(2),
        holomorphic=holomorphic,
        **record,
    )


def _same(dtype: DType) -> DType:
    return dtype


def _complex(dtype: DType) -> DType:
    return promote(dtype, dt.complex64)


def _solve_shape(a: TensorSpec, b: TensorSpec) -> Shape:
    batch, m, _ = _sizes(a, True)
    if len(b.shape) < 2 or unify(m, b.shape[-2]) is None:
        raise ShapeError(f"the right-hand side {b} does not fit the matrices {a}")
    return (*broadcast(batch, b.shape[:-2]), *b.shape[-2:])


def _solve_vjp(step: Step, g: Tensor) -> list[Tensor | None]:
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
    batch=broadcasting(2, 2),
    capability="linalg",
)


def _cholesky_vjp(x: Tensor, lower: Tensor, g: Tensor) -> Tensor:
    middle = adjoint(lower) @ g
    half = SOLVE(adjoint(lower), xp.tril(middle) - middle * identity_like(x) / 2)
    return adjoint(SOLVE(adjoint(lower), adjoint(half)))


# The lower factor of a Hermitian matrix, or NaN if it is not positive definite.
CHOLESKY = _factorization("cholesky", [_same], lambda m, n: [(n, n)], _cholesky_vjp)


# The derivatives of a determinant are polynomials, and exist where the inverse does not. So they
# are taken in the basis of the SVD, where the matrix is diagonal and nothing needs dividing.


def _in_singular_basis(x: Tensor, f: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Tensor:
    u, s, vh = SVD.outputs(x, full=False)
    return (DET(u) * DET(vh))[..., None, None] * xp.conj(u) @ f(u, s, vh) @ xp.conj(vh)


def _without_each(s: Tensor) -> Tensor:
    """A row for each element, holding `s` with a 1 in its place."""
    return xp.where(xp.eye(s.shape[-1], dtype=dt.bool, device=s.device), 1, s[..., None, :])


def _cofactors(x: Tensor) -> Tensor:
    return _in_singular_basis(
        x, lambda u, s, vh: _diagonal_matrix(xp.prod(_without_each(s), axis=-1))
    )


def _cofactors_vjp(x: Tensor, y: Tensor, g: Tensor) -> Tensor:
    def change(u: Tensor, s: Tensor, vh: Tensor) -> Tensor:
        m, eye = adjoint(u) @ g @ adjoint(vh), identity_like(x)
        minors = xp.prod(_without_each(_without_each(s)), axis=-1) * (1 - eye)
        return eye * (minors @ xp.sum(m * eye, axis=-1, keepdims=True)) - minors * m.mT

    return _in_singular_basis(x, change)


COFACTORS = _factorization(
    "cofactors",
    [_same],
    lambda m, n: [(n, n)],
    _cofactors_vjp,
    holomorphic=True,
    decomposition=_cofactors,
)

DET: Op = _factorization(
    "det",
    [_same],
    lambda m, n: [()],
    lambda x, y, g: g[..., None, None] * COFACTORS(x),
    holomorphic=True,
)


def _slogdet_vjp(x: Tensor, sign: Tensor, log: Tensor, g_sign: Tensor, g_log: Tensor) -> Tensor:
    if x.dtype in dt.COMPLEX:
        g_log = g_log + 1j * xp.imag(xp.conj(sign) * g_sign)
    return g_log[..., None, None] * adjoint(inverse(x))


SLOGDET = _factorization("slogdet", [_same, dt.real_dtype], lambda m, n: [(), ()], _slogdet_vjp)


def _eigh_vjp(x: Tensor, w: Tensor, v: Tensor, gw: Tensor, gv: Tensor) -> Tensor:
    return v @ (_diagonal_matrix(gw) + _over(adjoint(v) @ gv, _gaps(w))) @ adjoint(v)


# Of a Hermitian matrix, with the eigenvalues ascending.
EIGH = _factorization("eigh", [dt.real_dtype, _same], lambda m, n: [(n,), (n, n)], _eigh_vjp)


def _eigvalsh_vjp(x: Tensor, w: Tensor, g: Tensor) -> Tensor:
    v = EIGH.outputs(x)[1]
    return (v * g[..., None, :]) @ adjoint(v)


EIGVALSH = _factorization(
    "eigvalsh",
    [dt.real_dtype],
    lambda m, n: [(n,)],
    _eigvalsh_vjp,
    decomposition=lambda x: EIGH.outputs(x)[0],
)


def _eig_vjp(x: Tensor, w: Tensor, v: Tensor, gw: Tensor, gv: Tensor) -> Tensor:
    middle = _diagonal_matrix(gw) + _over(adjoint(v) @ gv, xp.conj(_gaps(w)))
    return cotangent_as(SOLVE(adjoint(v), middle @ adjoint(v)), x.dtype)


# The eigenvalues come in any order.
EIG = _factorization("eig", [_complex, _complex], lambda m, n: [(n,), (n, n)], _eig_vjp)


def _leading_columns(q: Tensor, g: Tensor, k: Any) -> tuple[Tensor, Tensor]:
    """The first `k` columns of a unitary matrix, with their cotangent. The rest just follow."""
    if same(q.shape[-1], k):
        return q, g
    return q[..., :k], g[..., :k] - q[..., k:] @ adjoint(g[..., k:]) @ q[..., :k]


def _svd_vjp(
    x: Tensor, u: Tensor, s: Tensor, vh: Tensor, gu: Tensor, gs: Tensor, gvh: Tensor
) -> Tensor:
    u, gu = _leading_columns(u, gu, s.shape[-1])
    v, gv = _leading_columns(adjoint(vh), adjoint(gvh), s.shape[-1])
    columns, rows = s[..., None, :], s[..., :, None]
    in_u, in_v = adjoint(u) @ gu, adjoint(v) @ gv
    turn_u, turn_v = in_u - adjoint(in_u), in_v - adjoint(in_v)
    middle = _diagonal_matrix(gs) + _over(
        _over(turn_u * columns + rows * turn_v, columns + rows), _gaps(s)
    )
    if x.dtype in dt.COMPLEX:
        middle = middle + _over(turn_u * identity_like(turn_u), 2 * columns)
    total = u @ middle @ adjoint(v)
    # Nothing lies outside a square factor but rounding, which a small singular value would magnify.
    if not same(u.shape[-2], s.shape[-1]):
        total = total + _outside(u, gu, columns) @ adjoint(v)
    if not same(v.shape[-2], s.shape[-1]):
        total = total + u @ adjoint(_outside(v, gv, columns))
    return total


def _outside(q: Tensor, g: Tensor, s: Tensor) -> Tensor:
    """The part of `g` outside the span of `q`, over `s`. A symbolic `q` may yet be square."""
    is_tall = xp.asarray(q.shape[-2] - q.shape[-1], device=q.device) > 0
    return xp.where(is_tall, _over(g - q @ (adjoint(q) @ g), s), 0)


def _svd_shapes(m: Any, n: Any, *, full: bool) -> list[Shape]:
    k = smaller(m, n)
    return [(m, m if full else k), (k,), (n if full else k, n)]


SVD: Op = _factorization(
    "svd", [_same, dt.real_dtype, _same], _svd_shapes, _svd_vjp, square=False, attrs={"full": BOOL}
)


def _svdvals_vjp(x: Tensor, s: Tensor, g: Tensor) -> Tensor:
    u, _, vh = SVD.outputs(x, full=False)
    return (u * g[..., None, :]) @ vh


SVDVALS = _factorization(
    "svdvals",
    [dt.real_dtype],
    lambda m, n: [(smaller(m, n),)],
    _svdvals_vjp,
    square=False,
    decomposition=lambda x: SVD.outputs(x, full=False)[1],
)


def _qr_vjp(x: Tensor, q: Tensor, r: Tensor, gq: Tensor, gr: Tensor) -> Tensor:
    k = smaller(*x.shape[-2:])
    q, gq = _leading_columns(q, gq, k)
    # The first `k` columns of `x` decide Q, and the rest of R is Q's adjoint times the others.
    square, g_square, g_rest = r[..., :k, :k], gr[..., :k, :k], gr[..., :k, k:]
    gq = gq + x[..., k:] @ adjoint(g_rest)
    m = square @ adjoint(g_square) - adjoint(gq) @ q
    below = xp.tril(m, k=-1)
    hermitian = below + adjoint(below) + xp.real(m) * identity_like(m)
    first = adjoint(SOLVE(square, adjoint(gq + q @ hermitian)))
    return xp.reshape(xp.concat([first, q @ g_rest], axis=-1), x.shape)


def _qr_shapes(m: Any, n: Any, *, full: bool) -> list[Shape]:
    k = m if full else smaller(m, n)
    return [(m, k), (k, n)]


# The diagonal of R is real.
QR = _factorization("qr", [_same, _same], _qr_shapes, _qr_vjp, square=False, attrs={"full": BOOL})


def _pinv_dtype(x: DType, rtol: DType) -> tuple[Sequence[DType], DType]:
    operand = floating_dtype(x)
    check_dtype(rtol, dt.REAL)
    return [operand, dt.real_dtype(operand)], operand


def _pinv_shape(x: TensorSpec, rtol: TensorSpec) -> Shape:
    batch, m, n = _sizes(x, False)
    return (*broadcast(batch, rtol.shape), n, m)


def _pinv(x: Tensor, rtol: Tensor) -> Tensor:
    u, s, vh = SVD.outputs(x, full=False)
    kept = xp.where(s > rtol[..., None] * finite_peak(s, -1), s, 0)
    return _over(adjoint(vh), kept[..., None, :]) @ adjoint(u)


def _pinv_vjp(step: Step, g: Tensor) -> list[Tensor | None]:
    # Unlike the way through the SVD, this holds when singular values are equal.
    x, p = step.inputs[0], step.outputs[0]
    left, right = adjoint(g) @ p @ adjoint(p), adjoint(p) @ p @ adjoint(g)
    total = left - x @ p @ left + right - right @ p @ x - adjoint(p) @ g @ adjoint(p)
    return [sum_to(total, x), None]


PINV = define(
    "pinv",
    "x rtol",
    dtype=_pinv_dtype,
    shape=_pinv_shape,
    vjp=_pinv_vjp,
    batch=broadcasting(2, 0),
    holomorphic=False,
    decomposition=_pinv,
)
