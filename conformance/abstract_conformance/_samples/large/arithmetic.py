"""What the references of large samples are computed with.

Python's own loops would take minutes. So NumPy moves elements, and does the basic arithmetic and
comparisons of 64-bit numbers one element at a time, which IEEE 754 defines and the small samples
hold to Python's. No reduction, product, sort, transform or other function of NumPy's is used.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from abstract_api.backend import HostArray, dtypes as dt

Combine = Callable[[HostArray, HostArray], HostArray]
_TERMS_AT_ONCE = 1 << 16


def wide(x: HostArray) -> HostArray:
    """`x` in the widest dtype of its kind."""
    dtype = dt.as_dtype(x.dtype)
    return x.astype(complex if dtype in dt.COMPLEX else float if dtype in dt.FLOATING else np.int64)


def mapped(f: Callable[[Any], Any], x: HostArray) -> HostArray:
    """A function of Python's numbers, on each element."""
    return np.array(list(map(f, x.ravel().tolist()))).reshape(x.shape)


def fold(combine: Combine, x: HostArray, axis: int) -> HostArray:
    """Reduce an axis to length 1 by halves, so that rounding errors stay small."""
    x = np.moveaxis(x, axis, 0)
    while len(x) > 1:
        half = len(x) // 2
        pairs = combine(x[:half], x[half : 2 * half])
        x = np.concatenate([pairs, x[-1:]]) if len(x) % 2 else pairs
    return np.moveaxis(x, 0, axis)


def running(combine: Combine, x: HostArray, axis: int) -> HostArray:
    """The reduction of each prefix, by doubling."""
    x, step = np.moveaxis(x, axis, 0).copy(), 1
    while step < len(x):
        x[step:] = combine(x[:-step], x[step:])
        step *= 2
    return np.moveaxis(x, 0, axis)


def total(x: HostArray, *axes: int) -> HostArray:
    """The sum over these axes, which are kept."""
    for axis in axes:
        x = fold(operator.add, x, axis)
    return x


def mean(x: HostArray, *axes: int) -> HostArray:
    """The mean over these axes, which are kept."""
    return total(x, *axes) / math.prod(x.shape[axis] for axis in axes)


def greater(a: HostArray, b: HostArray) -> HostArray:
    """The greater of each pair, or NaN."""
    return np.where((a > b) | (a != a), a, b)


def lesser(a: HostArray, b: HostArray) -> HostArray:
    """The lesser of each pair, or NaN."""
    return np.where((a < b) | (a != a), a, b)


def product(a: HostArray, b: HostArray) -> HostArray:
    """The products of two stacks of matrices."""
    left, right = np.moveaxis(a, -1, 0)[..., None], np.moveaxis(b, -2, 0)[..., None, :]
    left, right = np.ascontiguousarray(left), np.ascontiguousarray(right)
    result: HostArray = np.zeros_like(left[0] * right[0])
    step = max(1, _TERMS_AT_ONCE // result.size)
    for k in range(0, len(left), step):
        result += total(left[k : k + step] * right[k : k + step], 0)[0]
    return result


def transposed(x: HostArray) -> HostArray:
    """Each matrix of a stack, transposed."""
    return x.swapaxes(-1, -2)


def softmax(x: HostArray, axis: int) -> HostArray:
    """Of values whose exponentials do not overflow. A lane of -inf gives zeros."""
    weights = mapped(math.exp, x)
    sums = total(weights, axis)
    shares: HostArray = weights / np.where(sums == 0, 1, sums)
    return shares
