"""Large samples of the ops that move elements. Each says where an element of its result is from."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from abstract_api.backend import DType, HostArray, dtypes as dt
from abstract_conformance._samples.exact import Index
from abstract_conformance._samples.large.inputs import noise
from abstract_conformance._samples.large_sample import LargeSample, case, large_samples

_A, _B, _C = _SHAPE = 15, 131, 35
_SIZE = _A * _B * _C


def _moves(subject: str, code: str, shape: Index, element: Callable[..., HostArray]) -> None:
    """`element` takes `x` and, for each axis of the result, an array of the positions along it."""

    @large_samples(subject, dt.uint8, dt.float32)
    def generate(dtype: DType) -> Iterator[LargeSample]:
        x = noise(_SHAPE, dtype)
        expected = np.broadcast_to(element(x, *np.indices(shape, sparse=True)), shape)
        yield case(code, {"x": x}, expected, dtype)


def _clamped(i: HostArray, size: int) -> HostArray:
    return np.where(i < 0, 0, np.where(i < size, i, size - 1))


def _along(axis: int, size: int) -> None:
    def moves(subject: str, code: str, length: int, origin: Callable[[Any], Any]) -> None:
        def element(x: HostArray, *index: HostArray) -> Any:
            return x[(*index[:axis], origin(index[axis]), *index[axis + 1 :])]

        _moves(subject, code, (*_SHAPE[:axis], length, *_SHAPE[axis + 1 :]), element)

    before, border = ":, " * axis, [(2, 3) if a == axis else (0, 0) for a in range(3)]
    moves("slice", f"x[{before}1::2]", size // 2, lambda i: 2 * i + 1)
    moves("slice", f"ab.flip(x, axis={axis})", size, lambda i: size - 1 - i)
    moves("roll", f"ab.roll(x, 7, axis={axis})", size, lambda i: (i - 7) % size)
    moves("repeat", f"ab.repeat(x, 2, axis={axis})", 2 * size, lambda i: i // 2)
    moves("pad", f"ab.pad(x, {border}, 'edge')", size + 5, lambda i: _clamped(i - 2, size))
    joined = f"ab.concat([x[{before}3:], x], axis={axis})"
    moves("concat", joined, 2 * size - 3, lambda i: (i + 3) % size)
    shifted = f"x.at[{before}1::2].set(x[{before}:-1:2])"
    moves("update_slice", shifted, size, lambda i: i - i % 2)


for _axis, _size in enumerate(_SHAPE):
    _along(_axis, _size)

_moves("reshape", "x.reshape(-1)", (_SIZE,), lambda x, i: x[i // (_B * _C), i // _C % _B, i % _C])
_moves("reshape", f"x.mT.reshape({_A}, -1)", (_A, _B * _C), lambda x, a, i: x[a, i % _B, i // _B])
for _order in (0, 2, 1), (1, 0, 2), (2, 0, 1):
    _moves(
        "permute_dims",
        f"ab.asarray(ab.permute_dims(x, {_order}), copy=True)",
        tuple(_SHAPE[a] for a in _order),
        lambda x, *index, order=_order: x[tuple(index[order.index(a)] for a in range(3))],
    )
_moves(
    "broadcast_to", f"ab.broadcast_to(x[:, :1], {_SHAPE})", _SHAPE, lambda x, a, b, c: x[a, 0, c]
)
_moves("tile", "ab.tile(x[0], (5, 3))", (5 * _B, 3 * _C), lambda x, b, c: x[0, b % _B, c % _C])
_moves("triangles", "ab.tril(x, k=-3)", _SHAPE, lambda x, a, b, c: np.where(c <= b - 3, x, 0))
_moves("triangles", "ab.triu(x, k=-40)", _SHAPE, lambda x, a, b, c: np.where(c >= b - 40, x, 0))
# CUDA joins at most 128 arrays in one launch.
_moves("concat", "ab.stack(ab.unstack(x, axis=1))", (_B, _A, _C), lambda x, b, a, c: x[a, b, c])
