"""Fourier transforms.

onnxruntime's DFT is accurate only at powers of two: at 1,000 points of float32 it keeps three
digits. So a short transform of another length is a matrix product, and a long or symbolic one is a
convolution of a power of two (Bluestein's algorithm).
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from abstract_api.backend import dtypes as dt
from abstract_graph._onnx.export.builder import Builder
from abstract_graph._onnx.export.carriers import Complex, packed, parts
from abstract_graph._onnx.export.expr import Expr
from abstract_graph._onnx.export.rule_table import Use, lowers_complex
from abstract_graph._onnx.export.rules.shapes import transpose
from abstract_graph._onnx.export.selection import where
from abstract_graph._onnx.export.sizes import filled, iota, may_be_zero, reshape, size, vector

_LARGEST_MATRIX = 512


@lowers_complex("fft", "ifft", "rfft", "irfft")
def _transform(use: Use, x: Expr | Complex, *, n: Any, axis: int, norm: str) -> Expr | Complex:
    builder, name, shape = use.builder, use.signature.op.name, use.shapes[0]
    if may_be_zero(n):
        builder.expect(size(builder, n) > 0, f"{builder.origin} needs at least one point")
    order = [*range(axis), *range(axis + 1, len(shape)), axis]
    others = [shape[i] for i in order[:-1]]
    rows, given, count = math.prod(others), shape[axis], use.result_shape[axis]
    signal = [
        reshape(transpose(part, order), [rows, given])
        for part in ([x] if isinstance(x, Expr) else x)
    ]
    if name == "irfft":
        signal = _mirrored(Complex(*signal), given, n)
    is_inverse = name.startswith("i")
    # The inverse is the transform with the two parts swapped, before and after.
    spectrum = _forward(signal[::-1] if is_inverse else signal, rows, given, n, count)
    results = list(spectrum[::-1] if is_inverse else spectrum)
    if norm == "ortho" or is_inverse == (norm == "backward"):
        points = size(builder, n).cast(results[0].dtype)
        results = [y / (points.op("Sqrt") if norm == "ortho" else points) for y in results]
    back = [order.index(i) for i in range(len(shape))]
    real, imag = (transpose(reshape(y, [*others, count]), back) for y in results)
    return real if name == "irfft" else Complex(real, imag)


def _mirrored(half: Complex, count: Any, n: Any) -> list[Expr]:
    """Half of a spectrum, weighted so that it stands for its mirror image too."""
    builder = half.real.builder
    k = iota(builder, count)
    is_own_image = k.equals(0) | (k * 2).equals(size(builder, n))
    weights = where(is_own_image, half.real.like(1), 2)
    return [half.real * weights, where(is_own_image, 0, half.imag * 2)]


def _forward(signal: list[Expr], rows: Any, given: Any, n: Any, count: Any) -> Complex:
    """The first `count` of `n` frequencies, for rows of `given` points and then zeros.

    `signal` is a real part, and perhaps an imaginary one.
    """
    builder = signal[0].builder
    is_power_of_two = isinstance(n, int) and n & (n - 1) == 0
    if (
        isinstance(n, int)
        and n <= _LARGEST_MATRIX
        and not (is_power_of_two and builder.opset >= 17)
    ):
        return _by_matrix(signal, given, n, count)
    builder.require(17)
    if is_power_of_two:
        return _first(_dft(signal, size(builder, n)), count)
    if len(signal) == 1:
        signal = [*signal, filled(builder, [rows, given], 0, signal[0].dtype)]
    return _by_convolution(Complex(*signal), given, n, count)


def _by_matrix(signal: list[Expr], given: int, n: int, count: int) -> Complex:
    angles = np.outer(np.arange(given), np.arange(count)) % n * (-2 * math.pi / n)
    cosines, sines = (
        signal[0].builder.constant(f(angles), signal[0].dtype) for f in (np.cos, np.sin)
    )
    real, imag = signal[0].op("MatMul", cosines), signal[0].op("MatMul", sines)
    if len(signal) == 1:
        return Complex(real, imag)
    return Complex(real - signal[1].op("MatMul", sines), imag + signal[1].op("MatMul", cosines))


def _dft(signal: Sequence[Expr], length: Expr) -> Complex:
    """The transform of each row, padded with zeros to a power of two."""
    x = signal[0].op("Unsqueeze", [-1]) if len(signal) == 1 else packed(Complex(*signal))
    # At rank 3, the default axis is this one in every opset.
    return parts(x.op("DFT", length))


def _first(z: Complex, count: Any) -> Complex:
    end = vector(z.real.builder, [count])
    return Complex(*(part.op("Slice", [0], end, [1]) for part in z))


def _by_convolution(signal: Complex, given: Any, n: Any, count: Any) -> Complex:
    """As `j * k` is `(j ** 2 + k ** 2 - (k - j) ** 2) / 2`, a convolution between two chirps."""
    builder, dtype = signal.real.builder, signal.real.dtype
    points, length = size(builder, n), _power_of_two(builder, given + count - 1)

    def chirp(k: Expr) -> Complex:
        # The square is reduced as an integer, to an angle within half a turn.
        steps = (k * k + points).op("Mod", points * 2) - points
        angles = (steps.cast(dtype) / points.cast(dtype) * -math.pi).op("Unsqueeze", [0])
        return Complex(angles.op("Cos"), angles.op("Sin"))

    k = size(builder, 0).op("Range", length, 1)
    cosines, sines = chirp(where(k < size(builder, count), k, length - k))
    kernel = _dft([cosines, -sines], length)
    product = _dft(signal.times(chirp(iota(builder, given))), length).times(kernel)
    imag, real = _first(_dft(product[::-1], length), count)
    scale = length.cast(dtype)
    return Complex(real / scale, imag / scale).times(chirp(iota(builder, count)))


def _power_of_two(builder: Builder, least: Any) -> Expr:
    """The first that is at least this size."""
    if isinstance(least, int):
        return size(builder, 1 << (least - 1).bit_length())
    powers = builder.constant(1 << np.arange(40), dt.int64)
    below = (powers < size(builder, least)).cast(dt.int64)
    return powers.op("Gather", below.reduce("ReduceSum", [0], False))
