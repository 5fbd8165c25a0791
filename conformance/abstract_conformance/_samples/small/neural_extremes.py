"""Samples of the composites of `ab.nn` on which fused kernels and plain formulas go wrong.

The large ones repeat a small pattern, so that their exact results follow from those of the pattern.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import mpmath

from abstract_api import errors
from abstract_api.backend import DType, dtypes as dt
from abstract_conformance._samples.exact import FORMATS, elements, exact, largest, typed
from abstract_conformance._samples.inputs import ordinary, unless_half
from abstract_conformance._samples.sample import Sample, returning, samples

_SINGLE = frozenset([dt.float32])
inf, nan = math.inf, math.nan


def _sample(
    code: str, inputs: dict[str, Any], expected: Any, dtype: DType, ulps: float = 16, **more: Any
) -> Sample:
    arrays = {name: typed(x, dtype) for name, x in inputs.items()}
    ulps = unless_half(dtype, ulps)
    return Sample(code, arrays, returning(expected), dtype, ulps=ulps, signed_zeros=False, **more)


_large = partial(_sample, dtype=dt.float32, ulps=256, large=True)


def _held(values: Sequence[float], dtype: DType) -> list[float]:
    """These numbers, rounded to `dtype`."""
    return elements(exact(typed(values, dtype)))


# Normalisation


def _standardized(
    centred: bool, x: Sequence[float], g: Sequence[float], eps: float
) -> tuple[list[float], list[float]]:
    """A row, standardised, and its gradient."""
    with mpmath.workprec(200):
        mean = mpmath.fsum(x) / len(x) * centred
        deviation = mpmath.sqrt(mpmath.fsum((a - mean) ** 2 for a in x) / len(x) + eps)
        y = [(a - mean) / deviation for a in x]
        along, level = mpmath.fdot(g, y) / len(x), mpmath.fsum(g) / len(x) * centred
        slopes = [(a - level - b * along) / deviation for a, b in zip(g, y, strict=True)]
        return list(map(float, y)), list(map(float, slopes))


def _hard_rows(dtype: DType) -> Iterator[tuple[list[float], float]]:
    """Each with an `eps`: constant, offset, huge and tiny."""
    precision, lowest, highest = FORMATS[dtype]
    yield [1000.1] * 3, 1e-5
    yield [largest(dtype) / 3] * 3, 1e-5
    yield [2.0 ** (precision - 1) + step for step in (0, 1, 3)], 1e-5
    yield [step * 2.0 ** (highest * 5 // 8) for step in (1, -2, 3)], 1e-5
    yield [step * 2.0 ** (lowest * 5 // 8) for step in (1, -2, 3)], 0


def _norm(name: str, centred: bool, as_input: str) -> None:
    """`as_input` lays out a vector `x` as the values that are normalised together."""
    g = [0.5, 2.0, -1.0]

    def code(eps: float) -> str:
        return f"ab.nn.{name}({as_input}, eps={eps}).reshape(-1)"

    @samples(name, dt.REAL_FLOATING - {dt.float16})
    def forward(dtype: DType) -> Iterator[Sample]:
        widest = [largest(dtype) * step for step in (1, -1, 0.5)], 1e-5
        for x, eps in [*_hard_rows(dtype), widest]:
            y = _standardized(centred, _held(x, dtype), g, eps)[0]
            yield _sample(code(eps), {"x": x}, y, dtype, scale=1)

    @samples(f"{name}_backward", dt.WIDE_REAL_FLOATING)
    def backward(dtype: DType) -> Iterator[Sample]:
        for x, eps in _hard_rows(dtype):
            slopes = _standardized(centred, _held(x, dtype), g, eps)[1]
            gradient, scale = f"d(lambda x: {code(eps)} * g, x)", max(map(abs, slopes))
            yield _sample(gradient, {"x": x, "g": g}, slopes, dtype, 64, scale=scale)

    x, count = _held([0.1, 0.4, 1.3], dt.float32), 1 << 16
    y, slopes = _standardized(centred, x, g, 1e-5)

    @samples(name, _SINGLE)
    def long_forward(dtype: DType) -> Iterator[Sample]:
        yield _large(f"(lambda x: {code(1e-5)})(ab.tile(x, ({count},)))[:3]", {"x": x}, y)

    @samples(f"{name}_backward", _SINGLE)
    def long_backward(dtype: DType) -> Iterator[Sample]:
        long = f"d(lambda x: {code(1e-5)} * ab.tile(g, ({count},)), ab.tile(x, ({count},)))[:3]"
        yield _large(long, {"x": x, "g": g}, slopes, scale=1)
        if name != "batch_norm":
            many = f"d(lambda w: ab.nn.{name}(ab.tile(x, ({count}, 1)), w, eps=1e-5), w)"
            yield _large(many, {"x": x, "w": g}, [count * a for a in y])


_norm("layer_norm", True, "x")
_norm("rms_norm", False, "x")
_norm("batch_norm", True, "x[:, None]")


# Softmax and cross-entropy

_VOCABULARY = 50_000
_LOGITS = f"ab.concat([x[:1], ab.tile(x[1:], ({_VOCABULARY - 1},))])"


def _confident(name: str) -> None:
    """The first of two logits is far greater, or the second stands for a whole vocabulary."""
    is_log = name != "softmax"

    def values(gap: float, others: int) -> list[float]:
        first = -math.log1p(others * math.exp(-gap))
        return [first, first - gap] if is_log else [math.exp(first), math.exp(first - gap)]

    def slopes(gap: float, others: int) -> list[float]:
        """The derivatives of the first result."""
        first = 1 / (1 + others * math.exp(-gap))
        second = first * math.exp(-gap) * (1 if is_log else first)
        return [others * second, -second]

    def gaps(dtype: DType) -> list[float]:
        return [8] if dtype is dt.float16 else [8, 40]

    @samples(name, dt.REAL_FLOATING)
    def forward(dtype: DType) -> Iterator[Sample]:
        for gap in gaps(dtype):
            yield _sample(f"ab.nn.{name}(x)", {"x": [gap, 0]}, values(gap, 1), dtype)
        if dtype is dt.float32:
            expected = values(17, _VOCABULARY - 1)
            yield _large(f"ab.nn.{name}({_LOGITS})[:2]", {"x": [17, 0]}, expected)
            down = f"ab.nn.{name}(ab.stack([{_LOGITS}] * 2, axis=1), 0)[:2, 1]"
            yield _large(down, {"x": [17, 0]}, expected)

    @samples(f"{name}_backward", dt.REAL_FLOATING)
    def backward(dtype: DType) -> Iterator[Sample]:
        first = f"lambda x: ab.nn.{name}(x)[0]"
        for gap in gaps(dtype):
            inputs, expected = {"x": [gap, 0]}, slopes(gap, 1)
            yield _sample(f"d({first}, x)", inputs, expected, dtype)
            tangent = f"ab.jvp({first}, [x], [t])[1]"
            yield _sample(tangent, {**inputs, "t": [1, 0]}, expected[0], dtype)
        if dtype is dt.float32:
            yield _large(f"d({first}, {_LOGITS})[:2]", {"x": [17, 0]}, slopes(17, _VOCABULARY - 1))

    if is_log:
        loss = "(lambda x: ab.nn.cross_entropy(x, i64(0)))"

        @samples("cross_entropy", dt.WIDE_REAL_FLOATING)
        def small_loss(dtype: DType) -> Iterator[Sample]:
            yield _sample(f"{loss}(x)", {"x": [40, 0]}, -values(40, 1)[0], dtype)
            if dtype is dt.float32:
                yield _large(f"{loss}({_LOGITS})", {"x": [17, 0]}, -values(17, _VOCABULARY - 1)[0])

        @samples("cross_entropy_backward", dt.WIDE_REAL_FLOATING)
        def small_slope(dtype: DType) -> Iterator[Sample]:
            yield _sample(f"-d({loss}, x)", {"x": [40, 0]}, slopes(40, 1), dtype)


_confident("softmax")
_confident("log_softmax")


@samples("checked_index", frozenset([dt.int32, dt.int64]))
def _tokens(dtype: DType) -> Iterator[Sample]:
    code = "run('checked_index', i64(i), size=3)"
    yield Sample(code, {"i": typed([[2, 0], [1, 2]], dtype)}, lambda i: i, dt.int64)
    yield Sample(code, {"i": ordinary((0,), dtype)}, lambda i: i, dt.int64)
    for index in (-1, 3):
        yield Sample(code, {"i": typed([0, index], dtype)}, errors.IndexingError)


@samples("require", frozenset([dt.int32]))
def _conditions(dtype: DType) -> Iterator[Sample]:
    code = "run('require', i > 0, message='an element is not positive')"
    yield Sample(code, {"i": typed([[2, 1], [1, 2]], dtype)}, lambda i: 0, dt.int64)
    yield Sample(code, {"i": typed([1, 0], dtype)}, errors.IndexingError)


# A bias


def _biased(name: str, code: str) -> None:
    @samples(name, dt.HALF)
    def generate(dtype: DType) -> Iterator[Sample]:
        # The product is an odd integer just too large for the dtype to hold.
        even = 2.0 ** FORMATS[dtype][0]
        yield _sample(
            f"{code}.reshape(())", {"x": [even, 1], "w": [1, 1], "c": [-even]}, 1, dtype, 0
        )


_biased("linear", "run('linear', x, w[None], c)")
_biased("conv", "ab.nn.conv(x[None, :, None], w[None, :, None], c)")
_biased("conv_transpose", "ab.nn.conv_transpose(x[None, :, None], w[:, None, None], c)")


@samples("conv_backward_weight", _SINGLE)
def _many_windows(dtype: DType) -> Iterator[Sample]:
    (value,) = _held([0.3], dtype)
    for shape in (2048, 1, 65), (1, 1, 2048 * 64 + 1):
        code = f"d(lambda w: ab.nn.conv(ab.tile(x, {shape}), w), w)"
        expected = [[[2048 * 64 * value] * 2]]
        yield _large(code, {"x": [value], "w": [[[1, 1]]]}, expected, ulps=1024)


# Attention


def _masks(dtype: DType) -> list[str]:
    """Ways to hide the second of two keys from the first query. One dtype tries them all."""
    ways = ["mask=[[True, False], [True, True]]", "causal=True", "mask=f32([[0, -inf], [0, 0]])"]
    return ways if dtype is dt.float32 else ways[:1]


@samples("attention", dt.REAL_FLOATING)
def _hidden_from_the_first_query(dtype: DType) -> Iterator[Sample]:
    zeros, values = [[0, 0], [0, 0]], [[1, 2], [3, 4]]
    for mask in _masks(dtype):
        for k, v, second in [
            ([[0, 0], [nan, 0]], values, [nan, nan]),
            (zeros, [[1, 2], [nan, -inf]], [nan, -inf]),
        ]:
            inputs = {"q": values, "k": k, "v": v}
            yield _sample(f"ab.nn.attention(q, k, v, {mask})", inputs, [[1, 2], second], dtype)
    inputs = {"q": values, "k": [[nan, inf], [0, 0]], "v": [[inf, nan], [3, 4]]}
    yield _sample("ab.nn.attention(q, k, v, mask=[False, True])", inputs, [[3, 4]] * 2, dtype)


@samples("attention_backward", dt.REAL_FLOATING)
def _hidden_from_the_gradients(dtype: DType) -> Iterator[Sample]:
    # The second query and the second key are padding, and so the loss leaves out the second row.
    inputs = {"g": [[1, 2], [0, 0]], **{name: [[1, 2], [nan, inf]] for name in "qkv"}}
    expected = [[[0, 0], [0, 0]], [[0, 0], [0, 0]], [[1, 2], [0, 0]]]
    for mask in _masks(dtype):
        code = f"ab.stack(ab.vjp(lambda *xs: ab.nn.attention(*xs, {mask}), q, k, v)[1](g))"
        yield _sample(code, inputs, expected, dtype, scale=1)
    seen = {**inputs, "g": [[1, 2], [1, 1]]}
    yield _sample(f"{code}[0]", seen, [[0, 0], [nan, nan]], dtype, scale=1)


@samples("attention", _SINGLE)
def _many_keys(dtype: DType) -> Iterator[Sample]:
    code = f"ab.nn.attention(q, {_LOGITS}[:, None], (lambda x: {_LOGITS})(v)[:, None])"
    (first, second), others = _held([1, 1.1], dtype), (_VOCABULARY - 1) * math.exp(-17)
    expected = [[(first + others * second) / (1 + others)]]
    yield _large(code, {"q": [[1]], "x": [17, 0], "v": [first, second]}, expected)


# Pooling


@samples("avg_pool", _SINGLE)
def _mean_of_a_large_window(dtype: DType) -> Iterator[Sample]:
    yield _large("ab.nn.avg_pool(ab.tile(x, (1, 1, 256, 256)), 256)", {"x": [0.1]}, [[[[0.1]]]])


def _overlapping(name: str, slope: float) -> None:
    """The middle one of many values is the greatest, and in all of the windows."""

    @samples(f"{name}_backward", _SINGLE)
    def generate(dtype: DType) -> Iterator[Sample]:
        pooled = f"lambda x: ab.nn.{name}(x[None, None], 16385, 1) * g"
        code = f"d({pooled}, ab.pad(x, [(16384, 16384)]))[16384]"
        yield _large(code, {"x": [1], "g": 0.1}, slope * _held([0.1], dtype)[0])


_overlapping("max_pool", 16385)
_overlapping("avg_pool", 1)
