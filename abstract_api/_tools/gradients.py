"""`check_grads`: comparing gradients with finite differences."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from abstract_api import tree
from abstract_api._array import namespace as xp
from abstract_api._array.define.op import device_of
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.host import HostArray
from abstract_api._core.promotion import promote
from abstract_api._transforms.autodiff.grad import grad
from abstract_api._transforms.base.leaves import as_array, on_device
from abstract_api.errors import ArgumentError

_Flat = Callable[[list[Tensor]], Any]


def check_grads(
    f: Callable[..., Any],
    args: Sequence[Any],
    order: int = 2,
    *,
    step: float = 1e-5,
    rtol: float = 1e-6,
) -> None:
    """Raise AssertionError unless the derivatives of `f` at `args` match finite differences.

    Every floating array in `args` is varied, in double precision and along a seeded random
    direction. Derivatives are checked up to `order`.
    """
    if not isinstance(args, tuple | list) or order < 1:
        raise ArgumentError("check_grads takes a tuple of arguments, and an order of 1 or more")
    leaves, structure = tree.flatten(args)
    device = device_of(leaves)
    leaves = [x if (array := as_array(x)) is None else on_device(array, device) for x in leaves]
    varied = [i for i, leaf in enumerate(leaves) if _is_floating(leaf)]
    if not varied:
        raise ArgumentError("check_grads: the arguments hold no floating array to vary")

    def function(xs: list[Tensor]) -> Any:
        replaced = dict(zip(varied, xs, strict=True))
        return f(*structure.unflatten([replaced.get(i, leaf) for i, leaf in enumerate(leaves)]))

    xs = [xp.astype(leaves[i], promote(leaves[i].dtype, dt.float64)) for i in varied]
    random = np.random.default_rng(0)
    current: _Flat = function
    magnitude = 0.0
    for n in range(1, order + 1):
        results = list(filter(_is_floating, tree.leaves(current(xs))))
        magnitude = max(magnitude, sum(float(xp.sum(abs(y))) for y in results))
        scalar = _projection(current, [_like(y, random) for y in results])
        current = grad(scalar)
        directions = [_like(x, random) * _reach(x) for x in xs]
        terms = [(np.conj(g) * v).real for g, v in zip(current(xs), directions, strict=True)]
        far_behind, behind, ahead, far_ahead = (
            float(scalar([x + v * (k * step) for x, v in zip(xs, directions, strict=True)]))
            for k in (-2, -1, 1, 2)
        )
        found = sum(map(np.sum, terms))
        expected = (8 * (ahead - behind) - (far_ahead - far_behind)) / (12 * step)
        rounding = 1e-14 * magnitude / step
        if not abs(found - expected) <= rtol * sum(np.abs(t).sum() for t in terms) + rounding:
            raise AssertionError(
                f"the derivative of order {n} along a random direction is {found}, but finite "
                f"differences give {expected}. These need the function to stay in double precision."
            )


def _is_floating(leaf: object) -> bool:
    return isinstance(leaf, Tensor) and leaf.dtype in dt.FLOATING


def _like(x: Tensor, random: np.random.Generator) -> HostArray:
    real, imaginary = random.standard_normal((2, *x.shape))
    return np.asarray(real + 1j * imaginary if x.dtype in dt.COMPLEX else real)


def _reach(x: Tensor) -> HostArray:
    """How far each element may be moved: a small one less, so that it keeps its sign."""
    size = np.abs(np.asarray(x))
    return np.where(size == 0, 1, np.minimum(100 * size, 1))


def _projection(f: _Flat, weights: list[HostArray]) -> _Flat:
    """A scalar function that mixes all floating results of `f`, with these weights."""
    if not weights:
        raise ArgumentError("check_grads: the function returns no floating tensor")

    def scalar(xs: list[Tensor]) -> Any:
        results = filter(_is_floating, tree.leaves(f(xs)))
        return sum(xp.sum(xp.real(y * w)) for y, w in zip(results, weights, strict=True))

    return scalar
