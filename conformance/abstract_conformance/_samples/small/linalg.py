"""Samples of `ab.linalg`, against mpmath's matrices."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from abstract_api import errors
from abstract_api.backend import DType, HostArray, dtypes as dt
from abstract_conformance._samples.exact import build, each, exact, typed
from abstract_conformance._samples.inputs import complex_of, floating, ordinary, unless_half
from abstract_conformance._samples.numbers import mp
from abstract_conformance._samples.sample import Sample, returning, samples

_DTYPES = dt.FLOATING - {dt.bfloat16}
_SQUARE: list[tuple[int, ...]] = [(3, 3), (2, 2, 2)]
_ANY_SHAPE: list[tuple[int, ...]] = [(3, 2), (2, 2, 3)]


def _matrix(x: HostArray) -> Any:
    return mp.matrix(x.tolist())


def _plain(value: Any) -> Any:
    if isinstance(value, mp.matrix):
        value = value.tolist()
    if isinstance(value, list):
        return list(map(_plain, value))
    return complex(value) if mp.im(value) else float(mp.re(value))


def _stacked(f: Callable[..., Any], real: bool) -> Callable[..., HostArray]:
    """`f` on mpmath matrices, as a function on stacks of them."""

    def reference(x: HostArray, *rest: HostArray) -> HostArray:
        parts = [_plain(f(_matrix(one), *map(_matrix, rest))) for one in (x if x.ndim > 2 else [x])]
        result = exact(parts if x.ndim > 2 else parts[0])
        return build(result.shape, lambda i: result[i].real) if real else result

    return reference


def _dominant(shape: tuple[int, ...], dtype: DType) -> HostArray:
    """Matrices that are far from singular, and whose eigenvalues and singular values lie apart."""
    noise = exact(ordinary(shape, dtype, within=(-0.5, 0.5)))
    return typed(build(shape, lambda i: noise[i] / 2 + (i[-1] == i[-2]) * (2 + 2 * i[-1])), dtype)


def _define(
    subject: str,
    call: str,
    f: Callable[[Any], Any],
    result: Callable[[DType], DType] = floating,
    shapes: Sequence[tuple[int, ...]] = _SQUARE,
    scale: float = 4,
    needs: str | None = "linalg",
) -> None:
    code = f"ab.linalg.{call}"

    @samples(subject, _DTYPES)
    def generate(dtype: DType) -> Iterator[Sample]:
        out = result(dtype)
        reference = _stacked(f, out not in dt.COMPLEX)
        for shape in shapes:
            inputs = {"x": _dominant(shape, dtype)}
            ulps = unless_half(out, 32)
            yield Sample(
                code,
                inputs,
                reference,
                out,
                ulps=ulps,
                scale=scale,
                signed_zeros=False,
                smooth=True,
                needs=needs,
            )
        yield Sample(code, {"x": ordinary((3,), dtype)}, errors.ShapeError)
        if shapes is _SQUARE:
            yield Sample(code, {"x": ordinary((2, 3), dtype)}, errors.ShapeError)


def _hermitian(a: Any) -> Any:
    return (a + a.H) / 2


def _phases(v: Any) -> Any:
    """The documented choice: each column's first entry above 0.618 of its largest is positive."""
    columns = [list(v.column(j)) for j in range(v.cols)]
    leads = [next(x for x in c if abs(x) > 0.6180339 * max(map(abs, c))) for c in columns]
    return mp.diag([mp.conj(mp.sign(x)) / mp.norm(c) for x, c in zip(leads, columns, strict=True)])


def _eig(a: Any) -> tuple[Any, Any]:
    values, vectors = mp.eig(a)
    order = sorted(
        range(a.rows), key=lambda i: (round(float(mp.re(values[i])), 12), mp.im(values[i]))
    )
    vectors = mp.matrix([[vectors[i, j] for j in order] for i in range(a.rows)])
    return [values[i] for i in order], vectors * _phases(vectors)


def _svd(a: Any) -> tuple[Any, Any, Any]:
    u, s, vh = mp.svd(a)
    return u * _phases(u), list(s), _phases(u).H * vh


def _qr(a: Any) -> tuple[Any, Any]:
    """Gram-Schmidt, which makes the diagonal of R positive."""
    basis: list[Any] = []
    for j in range(min(a.rows, a.cols)):
        v = a.column(j)
        for q in basis:
            v -= q * (q.H * v)[0]
        basis.append(v / mp.norm(v))
    q = mp.matrix([list(v) for v in basis]).T
    return q, q.H * a


def _pinv(a: Any) -> Any:
    return (a.H * a) ** -1 * a.H if a.rows > a.cols else a.H * (a * a.H) ** -1


def _outside_columns(a: Any) -> Any:
    return mp.eye(a.rows) - a * _pinv(a)


def _by_minors(a: Any) -> Any:
    rows = a.tolist()
    if len(rows) == 1:
        return rows[0][0]
    minors = (mp.matrix([row[:j] + row[j + 1 :] for row in rows[1:]]) for j in range(len(rows)))
    return sum((-1) ** j * rows[0][j] * _by_minors(minor) for j, minor in enumerate(minors))


_real = dt.real_dtype
_define("cholesky", "cholesky(x)", lambda a: mp.cholesky(_hermitian(a)))
_define("cholesky", "cholesky(x, upper=True)", lambda a: mp.cholesky(_hermitian(a)).H)
_define("det", "det(x)", mp.det)
_define("slogdet", "slogdet(x).sign", lambda a: mp.sign(mp.det(a)))
_define("slogdet", "slogdet(x).logabsdet", lambda a: mp.log(abs(mp.det(a))), _real)
_define("solve", "inv(x)", lambda a: a**-1, scale=1)
_define("eigh", "eigh(x).eigenvalues", lambda a: _eig(_hermitian(a))[0], _real)
_define("eigh", "eigh(x).eigenvectors", lambda a: _eig(_hermitian(a))[1])
_define("eigvalsh", "eigvalsh(x)", lambda a: _eig(_hermitian(a))[0], _real)
_define("eig", "eigvals(x)", lambda a: _eig(a)[0], complex_of)
_define("eig", "eig(x).eigenvalues", lambda a: _eig(a)[0], complex_of)
_define("eig", "eig(x).eigenvectors", lambda a: _eig(a)[1], complex_of)
_define("svd", "svd(x, full_matrices=False).U", lambda a: _svd(a)[0], shapes=_ANY_SHAPE)
_define("svd", "svd(x).S", lambda a: _svd(a)[1], _real, _ANY_SHAPE)
_define("svd", "svd(x).Vh[..., :2, :]", lambda a: _svd(a)[2], shapes=_ANY_SHAPE)
_define("svdvals", "svdvals(x)", lambda a: _svd(a)[1], _real, _ANY_SHAPE)
_define("qr", "qr(x).Q", lambda a: _qr(a)[0], shapes=_ANY_SHAPE)
_define("qr", "qr(x).R", lambda a: _qr(a)[1], shapes=_ANY_SHAPE)
_define("pinv", "pinv(x)", _pinv, shapes=_ANY_SHAPE, scale=1)
_define("matrix_rank", "matrix_rank(x)", lambda a: 2, lambda dtype: dt.int64, _ANY_SHAPE)
for _n in (0, 1, -1):
    _power, _needs = partial(lambda n, a: a**n, _n), "linalg" if _n < 0 else None
    _define("matrix_power", f"matrix_power(x, {_n})", _power, scale=1, needs=_needs)

_NORMS: dict[str, Callable[[Any], Any]] = {
    "'fro'": lambda a: mp.mnorm(a, "f"),
    "'nuc'": lambda a: sum(_svd(a)[1]),
    "1": lambda a: mp.mnorm(a, 1),
    "-inf": lambda a: min(sum(map(abs, row)) for row in a.tolist()),
    "2": lambda a: _svd(a)[1][0],
    "-2": lambda a: _svd(a)[1][-1],
}
for _order, _norm in _NORMS.items():
    _needs = "linalg" if _order in ("'nuc'", "2", "-2") else None
    _define("matrix_norm", f"matrix_norm(x, ord={_order})", _norm, _real, _ANY_SHAPE, needs=_needs)


def _special(
    subject: str,
    code: str,
    x: Any,
    reference: Any,
    smooth: bool = False,
    needs: str | None = "linalg",
    **more: Any,
) -> None:
    @samples(subject, dt.WIDE_REAL_FLOATING)
    def generate(dtype: DType) -> Iterator[Sample]:
        inputs = {name: typed(value, dtype) for name, value in {"x": x, **more}.items()}
        expected = reference if callable(reference) else returning(reference)
        yield Sample(
            code,
            inputs,
            expected,
            dtype,
            ulps=32,
            scale=4,
            signed_zeros=False,
            smooth=smooth,
            needs=needs,
        )


_NAN = [[math.nan] * 2] * 2
_GOOD, _SINGULAR, _INFINITE = [[4, 0], [0, 1]], [[1, 2], [2, 4]], [[math.inf, 0], [0, 1]]
_TALL = [[3, 1], [0.5, 2], [1, -1], [0.25, 0.5]]
_special(
    "solve", "ab.linalg.inv(x)", [_SINGULAR, _GOOD, _INFINITE], [_NAN, [[0.25, 0], [0, 1]], _NAN]
)
_special("solve", "ab.linalg.solve(x, y)", [_GOOD, _GOOD], [[1, 3]] * 2, y=[4, 3])
_special(
    "solve",
    "ab.linalg.solve(x, y)",
    [_GOOD, [[1, 2], [3, 1]]],
    _stacked(lambda a, b: a**-1 * b, True),
    True,
    y=_SINGULAR,
)
_special("cholesky", "ab.linalg.cholesky(x)", [[[1, 2], [2, 1]], _GOOD], [_NAN, [[2, 0], [0, 1]]])
_special("svd", "ab.linalg.svd(x).S", [_INFINITE, _GOOD], [_NAN[0], [4, 1]])
_special(
    "eigh", "ab.linalg.eigh(x)[1]", [[2, 1], [1, 2]], [[0.5**0.5] * 2, [-(0.5**0.5), 0.5**0.5]]
)
_special(
    "eig",
    "ab.imag(ab.linalg.eigvals(x))",
    [[0.5, -2], [1, 0]],
    _stacked(lambda a: [mp.im(w) for w in _eig(a)[0]], True),
    True,
)
_special("det", "d(ab.linalg.det, x)", _SINGULAR, [[4, -2], [-2, 1]])
_RANK_TWO = [[0.1, 0.2, 0.3], [0.4, 0.5, 0.6], [0.7, 0.8, 0.9]]
_COFACTORS = each(lambda k: 0.03 * k)(exact([[-1, 2, -1], [2, -4, 2], [-1, 2, -1]]))
_special("det", "d(ab.linalg.det, x)", _RANK_TWO, _COFACTORS)
_special("det", "ab.linalg.det(x)", _RANK_TWO, _stacked(_by_minors, True), True)
_special("det", "ab.linalg.det(x)", [[1, 0], [0, 1]], _stacked(_by_minors, True), True)
_special(
    "det",
    "ab.log(ab.linalg.det(x * ab.eye(4, dtype=x.dtype))) / 100",
    [2.0**70] * 2 + [2.0**-70] * 2,
    0,
)
_special("det", "d(ab.linalg.det, x)", _INFINITE, _NAN)
_special(
    "cofactors",
    "run('cofactors', x)",
    _SINGULAR,
    lambda x: [[x[1, 1], -x[1, 0]], [-x[0, 1], x[0, 0]]],
    True,
)
_special(
    "solve",
    "ab.linalg.inv(x)",
    exact(_dominant((12, 12), dt.float32)),
    _stacked(lambda a: a**-1, True),
)
_special("det", "ab.linalg.det(x[:0, :0])", _GOOD, 1)
_special("slogdet", "ab.stack(ab.linalg.slogdet(x))", _SINGULAR, [0, -math.inf])
_special("pinv", "ab.linalg.pinv(x)", _SINGULAR, [[0.04, 0.08], [0.08, 0.16]])
_special("pinv", "ab.linalg.pinv(x)", [[1, 0], [0, 1], [0, 0]], _stacked(_pinv, True), True)
_special(
    "matrix_power",
    "ab.linalg.matrix_power(x, 11)",
    [[1, 1], [1, 0]],
    [[144, 89], [89, 55]],
    needs=None,
)
# The further columns of a full factor are not unique, but the space that they span is.
for _subject, _full in [
    ("svd", "ab.linalg.svd(x).U"),
    ("qr", "ab.linalg.qr(x, mode='complete').Q"),
]:
    _code = f"(lambda q: q @ q.T)({_full}[:, 2:])"
    _special(_subject, _code, _TALL, _stacked(_outside_columns, True), True)


@samples("matrix_rank", dt.HALF)
def _rank_at_low_precision(dtype: DType) -> Iterator[Sample]:
    x = {"x": typed([[1, 1 / 3], [3, 1]], dtype)}
    yield Sample("ab.linalg.matrix_rank(x)", x, lambda x: 1, dt.int64, needs="linalg")


def _lu(a: Any) -> tuple[Any, Any]:
    """Of the matrix with its rows reversed, which the pivoting puts back."""
    _, lower, upper = mp.lu(a)
    return mp.matrix(lower.tolist()[::-1]), upper


def _slope_of_root(a: Any) -> Any:
    """The `y` for which `root @ y + y @ root` is all ones, as four equations."""
    root, one, places = mp.sqrtm(_hermitian(a)), mp.eye(2), [(0, 0), (0, 1), (1, 0), (1, 1)]
    rows = [[root[i, k] * one[m, j] + one[i, k] * root[m, j] for k, m in places] for i, j in places]
    y = mp.lu_solve(mp.matrix(rows), mp.ones(4, 1))
    return [[y[0], y[1]], [y[2], y[3]]]


def _triangle(a: Any, lower: bool, unit: bool = False) -> Any:
    kept = [
        [x if (j <= i if lower else j >= i) else 0 for j, x in enumerate(row)]
        for i, row in enumerate(a.tolist())
    ]
    return mp.matrix(
        [[1 if unit and i == j else x for j, x in enumerate(row)] for i, row in enumerate(kept)]
    )


_define(
    "solve_triangular",
    "solve_triangular(x, x)",
    lambda a: _triangle(a, False) ** -1 * a,
    needs=None,
)
_define(
    "solve_triangular",
    "solve_triangular(x, x, 'C', True, True)",
    lambda a: _triangle(a, True, True).H ** -1 * a,
    needs=None,
)
_define(
    "solve_triangular",
    "cho_solve((ab.linalg.cholesky(x), True), x)",
    lambda a: _hermitian(a) ** -1 * a,
)
_define(
    "solve_triangular",
    "cho_solve(ab.linalg.cho_factor(ab.triu(x + ab.conj(ab.matrix_transpose(x))) / 2), x)",
    lambda a: _hermitian(a) ** -1 * a,
)
_define("lu", "lu(ab.flip(x, axis=-2), True)[0]", lambda a: _lu(a)[0], shapes=[(3, 3)], needs=None)
_define("lu", "lu(x)[2]", lambda a: _lu(a)[1], shapes=[(2, 2, 2)], needs=None)
_define(
    "sqrtm", "sqrtm((x + ab.conj(ab.matrix_transpose(x))) / 2)", lambda a: mp.sqrtm(_hermitian(a))
)
_special(
    "solve_triangular",
    "ab.linalg.solve_triangular(x, x)",
    [[[1, 2], [0, 0]], _GOOD],
    [_NAN, [[1, 0], [0, 1]]],
    needs=None,
)
_special("lu", "ab.linalg.lu(x)[2]", _SINGULAR, [[2, 4], [0, 0]], needs=None)
_special("lu", "ab.matmul(*ab.linalg.lu(x, True))", _TALL, lambda x: x, True, needs=None)
_special(
    "sqrtm",
    "ab.linalg.sqrtm(x)",
    [[[1, 2], [0, 1]], [[-1, 0], [0, 1]], _GOOD],
    [_NAN, _NAN, [[2, 0], [0, 1]]],
)
_special("sqrtm", "d(ab.linalg.sqrtm, x)", [[4, 0], [0, 4]], _stacked(_slope_of_root, True), True)
_special(
    "expm", "ab.linalg.expm(x)", [[0.5, -2], [1, 0]], _stacked(mp.expm, True), True, needs=None
)
_special("pinv", "ab.linalg.lstsq(x, y).x", _SINGULAR, [0.2, 0.4], y=[1, 2])
_special("lyapunov", "run('lyapunov', x, y)", _GOOD, [[1, 1], [2, 3]], y=[[8, 5], [10, 6]])
