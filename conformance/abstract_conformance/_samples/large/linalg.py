"""Large samples of `ab.linalg`. Each matrix is built from the factors that it must give."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from abstract_api.backend import DType, HostArray, dtypes as dt
from abstract_conformance._samples.exact import Index
from abstract_conformance._samples.inputs import complex_of
from abstract_conformance._samples.large.arithmetic import (
    fold,
    mapped,
    product,
    total,
    transposed,
    wide,
)
from abstract_conformance._samples.large.inputs import noise
from abstract_conformance._samples.large_sample import LargeSample, case, large_samples

# Solvers have one algorithm for stacks of small matrices, and others past 32 and 128 rows.
_SHAPES: list[Index] = [(131, 4, 4), (3, 33, 33), (131, 131)]
_Problem = tuple[str, dict[str, HostArray], Any]


def _orthogonal(shape: Index, seed: int = 0) -> HostArray:
    """Products of three reflections."""
    q: HostArray = np.broadcast_to(np.eye(shape[-1]), shape)
    for i in range(3):
        v = noise((*shape[:-1], 1), dt.float64, 3 * seed + i)
        q = q - 2 * product(q, v) * transposed(v) / total(v * v, -2)
    return q


def _spectrum(shape: Index) -> HostArray:
    """A rising row of values for each matrix, from 1/2 to 7/4. Their product is moderate."""
    n = shape[-1]
    return 0.5 + (np.arange(n) + noise(shape[:-1], dt.float64, within=(0, 0.5))) * 1.25 / n


def _composed(u: HostArray, values: HostArray, v: HostArray) -> HostArray:
    return product(u * values[..., None, :], transposed(v))


def _lower(shape: Index) -> HostArray:
    """Well-conditioned lower triangles with a positive diagonal."""
    rows, columns = np.indices(shape[-2:])
    below = np.where(columns < rows, noise(shape, dt.float64) / shape[-1], 0)
    return np.where(columns == rows, _spectrum(shape)[..., None], below)


def _problem(subject: str) -> Callable[[Callable[[Index], Iterator[_Problem]]], None]:
    def register(problems: Callable[[Index], Iterator[_Problem]]) -> None:
        @large_samples(subject, dt.float32, dt.float64)
        def generate(dtype: DType) -> Iterator[LargeSample]:
            out = complex_of(dtype) if subject == "eig" else dtype
            for shape in _SHAPES if dtype is dt.float32 else _SHAPES[1:2]:
                # The error of a stable factorisation grows with the order of the matrix.
                ulps = 32 + 2 * shape[-1]
                for code, arrays, expected in problems(shape):
                    inputs = {name: x.astype(dtype.numpy) for name, x in arrays.items()}
                    yield case(code, inputs, expected, out, ulps=ulps, cancels=True, needs="linalg")

    return register


@_problem("cholesky")
def _cholesky(shape: Index) -> Iterator[_Problem]:
    factor = _lower(shape)
    yield "ab.linalg.cholesky(x)", {"x": product(factor, transposed(factor))}, factor


@_problem("qr")
def _qr(shape: Index) -> Iterator[_Problem]:
    q, r = _orthogonal(shape), transposed(_lower(shape))
    yield "tuple(ab.linalg.qr(x))", {"x": product(q, r)}, (q, r)


@_problem("solve")
def _solve(shape: Index) -> Iterator[_Problem]:
    # With its rows reversed, the matrix cannot be factorised without pivoting.
    u, s, v = _orthogonal(shape)[..., ::-1, :], _spectrum(shape), _orthogonal(shape, 1)
    x, solution = _composed(u, s, v), wide(noise((*shape[:-1], 5), dt.float32))
    yield "ab.linalg.solve(x, y)", {"x": x, "y": product(x, solution)}, solution
    yield "ab.linalg.inv(x)", {"x": x}, _composed(v, 1 / s, u)


@_problem("det")
def _det(shape: Index) -> Iterator[_Problem]:
    q, s = _orthogonal(shape), _spectrum(shape)
    yield "ab.linalg.det(x)", {"x": _composed(q, s, q)}, fold(operator.mul, s, -1)[..., 0]


@_problem("slogdet")
def _slogdet(shape: Index) -> Iterator[_Problem]:
    # Three reflections make the determinant negative, and in float32 the largest overflows.
    s = 4 * _spectrum(shape)
    expected = np.full(shape[:-2], -1), total(mapped(math.log, s), -1)[..., 0]
    yield "tuple(ab.linalg.slogdet(x))", {"x": _orthogonal(shape) * s[..., None]}, expected


@_problem("eigh")
def _eigh(shape: Index) -> Iterator[_Problem]:
    q, s = _orthogonal(shape), _spectrum(shape) - 1
    x = _composed(q, s, q)
    # The vectors of close values are ill-conditioned, but what they compose is not.
    yield "(lambda w, v: (w, v * w[..., None, :] @ v.mT))(*ab.linalg.eigh(x))", {"x": x}, (s, x)


@_problem("eigvalsh")
def _eigvalsh(shape: Index) -> Iterator[_Problem]:
    q, s = _orthogonal(shape), _spectrum(shape) - 1
    yield "ab.linalg.eigvalsh(x)", {"x": _composed(q, s, q)}, s


@_problem("eig")
def _eig(shape: Index) -> Iterator[_Problem]:
    q, s = _orthogonal(shape), _spectrum(shape)
    scales = noise((*shape[:-1], 1), dt.float64, within=(1, 2))
    yield "ab.linalg.eigvals(x)", {"x": _composed(q * scales, s, q / scales)}, s


def _tall(shape: Index) -> tuple[HostArray, HostArray, HostArray]:
    """The factors of matrices with three more rows than columns."""
    rows = shape[-1] + 3
    u = _orthogonal((*shape[:-2], rows, rows))[..., :-3]
    return u, _spectrum(shape)[..., ::-1], _orthogonal(shape, 1)


@_problem("svd")
def _svd(shape: Index) -> Iterator[_Problem]:
    u, s, v = _tall(shape)
    x, factors = _composed(u, s, v), "ab.linalg.svd(x, full_matrices=False)"
    yield f"(lambda u, s, vh: (s, u * s[..., None, :] @ vh))(*{factors})", {"x": x}, (s, x)


@_problem("svdvals")
def _svdvals(shape: Index) -> Iterator[_Problem]:
    u, s, v = _tall(shape)
    yield "ab.linalg.svdvals(x)", {"x": _composed(v, s, u)}, s


@_problem("pinv")
def _pinv(shape: Index) -> Iterator[_Problem]:
    u, s, v = _tall(shape)
    yield "ab.linalg.pinv(x)", {"x": _composed(u, s, v)}, _composed(v, 1 / s, u)
