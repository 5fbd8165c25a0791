"""Samples of the composites of `ab.nn`.

The references also take complex numbers. A tiny imaginary step then gives each derivative to full
precision, and so the references of the backward ops.
"""

from __future__ import annotations

import cmath
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import mpmath

from abstract_api import errors
from abstract_api.backend import DType, HostArray, dtypes as dt
from abstract_conformance._samples.exact import (
    Index,
    build,
    each,
    elements,
    lane,
    largest,
    positions,
    typed,
)
from abstract_conformance._samples.inputs import ordinary, unless_half
from abstract_conformance._samples.sample import Sample, returning, samples

Reference = Callable[..., HostArray]
# Losses and optimisers take 16-bit floats as float32.
_WIDE = dt.WIDE_REAL_FLOATING


def _exp(x: Any) -> Any:
    return cmath.exp(x) if isinstance(x, complex) else math.exp(x)


def _log(x: Any) -> Any:
    return cmath.log(x) if isinstance(x, complex) else math.log(x)


def _pulled(reference: Reference, which: int, g: HostArray, *inputs: HostArray) -> HostArray:
    def slope(at: Index) -> Any:
        moved = [x.copy() for x in inputs]
        moved[which][at] += 1e-30j
        pairs = zip(elements(g), elements(reference(*moved)), strict=True)
        return sum(weight * y.imag for weight, y in pairs) * 1e30

    return build(inputs[which].shape, slope)


_Case = tuple[str, Reference, dict[str, Index]]


def _register(
    name: str,
    cases: list[_Case],
    backward: dict[str, list[int]],
    dtypes: frozenset[DType] = dt.REAL_FLOATING,
) -> None:
    """Samples of the cases, and for each backward op, of the gradients by the listed inputs."""

    def sample(code: str, reference: Reference, shapes: dict[str, Index], dtype: DType) -> Sample:
        inputs = {n: ordinary(shape, dtype, i) for i, (n, shape) in enumerate(shapes.items())}
        ulps = unless_half(dtype, 8)
        return Sample(
            code, inputs, reference, dtype, ulps=ulps, scale=4, smooth=True, signed_zeros=False
        )

    @samples(name, dtypes)
    def forward(dtype: DType) -> Iterator[Sample]:
        return (sample(*case, dtype) for case in cases)

    def pulled(wanted: list[int], dtype: DType) -> Iterator[Sample]:
        code, reference, shapes = cases[0]
        names = ", ".join(shapes)
        result = reference(*(build(shape, returning(1.0)) for shape in shapes.values()))
        for which in wanted:
            gradient = f"ab.vjp(lambda {names}: {code}, {names})[1](g)[{which}]"
            yield sample(
                gradient, partial(_pulled, reference, which), {"g": result.shape, **shapes}, dtype
            )

    for op, wanted in backward.items():
        samples(op, dtypes)(partial(pulled, wanted))


# Activations


def _gelu_tanh(x: Any) -> Any:
    return x / 2 * (1 + mpmath.tanh(mpmath.sqrt(2 / mpmath.pi) * (x + 0.044715 * x**3)))


def _activation(
    name: str, code: str, f: Callable[[Any], Any], lowest: float, highest: float
) -> None:
    @samples(name, dt.REAL_FLOATING)
    def generate(dtype: DType) -> Iterator[Sample]:
        def reference(x: float) -> float:
            with mpmath.workprec(100):
                return float(f(mpmath.mpf(x)))

        sample = partial(Sample, f"ab.nn.{code}", dtype=dtype, signed_zeros=False)
        # A function that is not an op rounds more than once.
        ulps = unless_half(dtype, 4) if code.startswith(("gelu", "si")) else 4
        for shape in [(), (0, 2), (2, 3)]:
            yield sample(
                {"x": ordinary(shape, dtype)}, each(reference), ulps=ulps, scale=0.25, smooth=True
            )
        x = typed([-math.inf, -1e4, 1e4, math.inf, math.nan], dtype)
        ends = [lowest, reference(float(x[1])), reference(float(x[2])), highest, math.nan]
        yield sample({"x": x}, returning(ends), ulps=1)


_activation("relu", "relu(x)", lambda x: max(x, 0), 0, math.inf)
_activation("leaky_relu", "leaky_relu(x, 0.25)", lambda x: max(x, x / 4), -math.inf, math.inf)
_activation("elu", "elu(x)", lambda x: x if x > 0 else mpmath.expm1(x), -1, math.inf)
_activation("sigmoid", "sigmoid(x)", mpmath.sigmoid, 0, 1)
_activation("silu", "silu(x)", lambda x: x * mpmath.sigmoid(x), 0, math.inf)
_activation("gelu", "gelu(x)", lambda x: x * mpmath.ncdf(x), 0, math.inf)
_activation("gelu_tanh", "gelu(x, approximate=True)", _gelu_tanh, 0, math.inf)
_activation("softplus", "softplus(x)", lambda x: mpmath.log1p(mpmath.exp(x)), 0, math.inf)
_activation("log_sigmoid", "log_sigmoid(x)", lambda x: mpmath.log(mpmath.sigmoid(x)), -math.inf, 0)


@samples("gelu", dt.REAL_FLOATING)
def _largest_gelu(dtype: DType) -> Iterator[Sample]:
    yield Sample("ab.nn.gelu(x)", {"x": typed([largest(dtype)], dtype)}, lambda x: x, dtype)


def _activation_backward(name: str, code: str, f: Callable[[Any], Any]) -> None:
    @samples(f"{name}_backward", dt.REAL_FLOATING)
    def generate(dtype: DType) -> Iterator[Sample]:
        def reference(g: float, x: float) -> float:
            with mpmath.workprec(100):
                return float(g * mpmath.diff(f, mpmath.mpf(x)))

        gradient = f"ab.vjp(lambda x: ab.nn.{code}, x)[1](g)[0]"
        sample = partial(Sample, gradient, dtype=dtype, signed_zeros=False)
        for shape in [(), (2, 3)]:
            inputs = {"g": ordinary(shape, dtype, 1), "x": ordinary(shape, dtype)}
            yield sample(inputs, each(reference), ulps=unless_half(dtype, 4), scale=1, smooth=True)
        x = typed([-math.inf, -largest(dtype), largest(dtype), math.inf, math.nan], dtype)
        at_nan = 3 if name == "relu" else math.nan
        yield sample({"g": typed([3] * 5, dtype), "x": x}, returning([0, 0, 3, 3, at_nan]))
        if name == "relu":
            g = typed([math.nan, math.inf, math.nan, -math.inf], dtype)
            expected = returning([0, 0, math.nan, -math.inf])
            yield sample({"g": g, "x": typed([-1, 0, 1, 1], dtype)}, expected)


_activation_backward("relu", "relu(x)", lambda x: max(x, 0))
_activation_backward("silu", "silu(x)", lambda x: x * mpmath.sigmoid(x))
_activation_backward("gelu", "gelu(x)", lambda x: x * mpmath.ncdf(x))
_activation_backward("gelu_tanh", "gelu(x, approximate=True)", _gelu_tanh)


# Softmax


def _softmax(axis: int, x: HostArray) -> HostArray:
    return build(x.shape, lambda i: _exp(x[i]) / sum(map(_exp, lane(x, i, axis))))


def _softmaxes(name: str, finish: Callable[[Any], Any]) -> None:
    def case(axis: int, shape: Index) -> _Case:
        return f"ab.nn.{name}(x, {axis})", lambda x: each(finish)(_softmax(axis, x)), {"x": shape}

    _register(
        name, [case(0, (3, 2)), case(-1, (2, 2, 3)), case(1, (2, 0))], {f"{name}_backward": [0]}
    )

    @samples(name, dt.REAL_FLOATING)
    def extremes(dtype: DType) -> Iterator[Sample]:
        inf, nan, code = math.inf, math.nan, f"ab.nn.{name}(x)"
        x = typed([[1e4, 1e4], [-1e4, -inf], [-inf, -inf], [inf, 0], [nan, 0]], dtype)
        expected = [[finish(0.5)] * 2, [finish(1), finish(0)], *[[nan, nan]] * 3]
        yield Sample(code, {"x": x}, returning(expected), dtype, ulps=1, signed_zeros=False)
        yield Sample(code, {"x": ordinary((), dtype)}, errors.AxisError)


_softmaxes("softmax", lambda p: p)
_softmaxes("log_softmax", lambda p: _log(p) if p else -math.inf)


def _cross_entropy(labels: Any, shape: Index, options: str = "") -> _Case:
    def reference(x: HostArray) -> HostArray:
        shares, chosen = _softmax(-1, x), typed(labels, dt.int64)
        return build(shape[:-1], lambda i: 0 if chosen[i] < 0 else -_log(shares[(*i, chosen[i])]))

    code = f"ab.nn.cross_entropy(x, i64({labels}), reduction='none'{options})"
    return code, reference, {"x": shape}


_register(
    "cross_entropy",
    [
        _cross_entropy([1, 0, 1], (3, 2)),
        _cross_entropy([[2], [0]], (2, 1, 3)),
        _cross_entropy(2, (3,)),
        _cross_entropy([1, -1], (2, 3), ", ignore_index=-1"),
        _cross_entropy(-1, (3,), ", ignore_index=-1"),
        _cross_entropy([], (0, 3)),
    ],
    {"cross_entropy_backward": [0]},
    _WIDE,
)


@samples("cross_entropy", _WIDE)
def _cross_entropy_extremes(dtype: DType) -> Iterator[Sample]:
    inf, nan, code = math.inf, math.nan, "ab.nn.cross_entropy(x, labels, reduction='none')"
    x = typed([[0, -inf], [-inf, 0], [-1e4, 0], [inf, 0], [0, nan]], dtype)
    inputs = {"x": x, "labels": typed([0] * 5, dt.int64)}
    yield Sample(code, inputs, returning([0, inf, 1e4, nan, nan]), dtype, signed_zeros=False)
    ignoring = "ab.grad(lambda x: ab.nn.cross_entropy(x, i64([0, 9]), ignore_index=9))(x)"
    inputs, expected = {"x": typed([[0, 0], [nan, inf]], dtype)}, returning([[-0.5, 0.5], [0, 0]])
    yield Sample(ignoring, inputs, expected, dtype, ulps=1, signed_zeros=False)
    for label in (-1, 3):
        inputs = {"x": ordinary((2, 3), dtype), "labels": typed([0, label], dt.int64)}
        yield Sample(code, inputs, errors.IndexingError)


# The optimisers' step

_DESCENT = "ab.optim.sgd(rate).update(g, ab.optim.sgd(rate).init(x), x)[0]"
_register(
    "add_product",
    [(_DESCENT, lambda x, g, rate: x - rate * g, {"x": (2, 3), "g": (2, 3), "rate": ()})],
    {},
    _WIDE,
)


# Normalisation


def _normalized(centred: bool, axis: int, x: HostArray, w: HostArray, *b: HostArray) -> HostArray:
    def element(i: Index) -> Any:
        peers = [x[j] for j in positions(x.shape) if j[1] == i[1]] if axis == 1 else lane(x, i, -1)
        mean = sum(peers) / len(peers) if centred else 0
        spread = (sum((peer - mean) ** 2 for peer in peers) / len(peers) + 0.25) ** 0.5
        return (x[i] - mean) / spread * w[i[axis]] + (b[0][i[axis]] if b else 0)

    return build(x.shape, element)


for _name, _centred, _axis in [
    ("layer_norm", True, -1),
    ("rms_norm", False, -1),
    ("batch_norm", True, 1),
]:
    _register(
        _name,
        [
            (
                f"ab.nn.{_name}(x, w{', c' * _centred}, eps=0.25)",
                partial(_normalized, _centred, _axis),
                {"x": shape, **dict.fromkeys("wc"[: 1 + _centred], (shape[_axis],))},
            )
            for shape in [(2, 3), (2, 3, 2), (0, 3), (1, 1)]
        ],
        {f"{_name}_backward": [0, 1]},
    )


# Attention


def _attended(
    sees: Callable[[int, int], bool], q: HostArray, k: HostArray, v: HostArray, *bias: HostArray
) -> HostArray:
    def element(index: Index) -> Any:
        *batch, i, column = index
        weights = {
            j: _exp(
                sum(q[(*batch, i, d)] * k[(*batch, j, d)] for d in range(q.shape[-1]))
                / math.sqrt(q.shape[-1])
                + (bias[0][j] if bias else 0)
            )
            for j in range(k.shape[-2])
            if sees(i, j)
        }
        return sum(w * v[(*batch, j, column)] for j, w in weights.items()) / (
            sum(weights.values()) or 1
        )

    return build((*q.shape[:-1], v.shape[-1]), element)


def _attention(
    options: str, sees: Callable[[int, int], bool], queries: Index, keys: int, **more: Index
) -> _Case:
    shapes = {"q": (*queries, 2), "k": (*queries[:-1], keys, 2), "v": (*queries[:-1], keys, 2)}
    return f"ab.nn.attention(q, k, v{options})", partial(_attended, sees), {**shapes, **more}


_register(
    "attention",
    [
        _attention(
            ", mask=[[True, False, True], [False] * 3]", lambda i, j: not i and j != 1, (2,), 3
        ),
        _attention(", causal=True", lambda i, j: j <= i, (1, 2, 3), 3),
        _attention(", causal=True", lambda i, j: j <= i + 1, (2, 2), 3),
        _attention(", causal=True", lambda i, j: j < i, (3,), 2),
        _attention(", mask=m", lambda i, j: True, (2,), 3, m=(3,)),
        _attention("", lambda i, j: True, (2,), 0),
    ],
    {"attention_backward": [0, 1, 2]},
)


_CAUSAL = _attention("", lambda i, j: j <= i, (2,), 2)[1:]
_register("finite_attention", [("run('finite_attention', q, k, v, causal=True)", *_CAUSAL)], {})


@samples("finite_attention_backward", dt.REAL_FLOATING)
def _finite_attention_backward(dtype: DType) -> Iterator[Sample]:
    inputs = {name: ordinary((2, 2), dtype, i) for i, name in enumerate("gqkv")}
    code = "run('finite_attention_backward', g, q, k, v, causal=True)"
    reference = partial(_pulled, _CAUSAL[0], 0)
    ulps = unless_half(dtype, 8)
    yield Sample(code, inputs, reference, dtype, ulps=ulps, scale=4, signed_zeros=False)


def _without_the_first_key(q: HostArray, k: HostArray, v: HostArray) -> HostArray:
    return _attended(lambda i, j: True, q, k, build(v.shape, lambda i: 2 * i[0] * v[i]))


_DROPPING = "run('dropout_attention', q, k, v, ab.asarray([[0, 2]] * 2, dtype=q.dtype))"
_register("dropout_attention", [(_DROPPING, _without_the_first_key, _CAUSAL[1])], {}, _WIDE)


@samples("attention", dt.REAL_FLOATING)
def _attention_to_nan(dtype: DType) -> Iterator[Sample]:
    ones, spoilt = typed([[1, 1], [1, 1]], dtype), typed([[math.nan, 1], [1, 1]], dtype)
    for q, k, second in [(spoilt, ones, 1), (ones, spoilt, math.nan)]:
        expected = returning([[math.nan] * 2, [second] * 2])
        inputs = {"q": q, "k": k, "v": ones}
        yield Sample("ab.nn.attention(q, k, v, causal=True)", inputs, expected, dtype, ulps=1)


# A linear layer


def _linear(x: HostArray, w: HostArray, *c: HostArray) -> HostArray:
    def element(index: Index) -> Any:
        *row, out = index
        return sum(x[(*row, i)] * w[out, i] for i in range(w.shape[1])) + (c[0][out] if c else 0)

    return build((*x.shape[:-1], w.shape[0]), element)


_register(
    "linear",
    [
        ("run('linear', x, w, c)", _linear, {"x": (2, 1, 3), "w": (2, 3), "c": (2,)}),
        ("run('linear', x, w, padded=True)", _linear, {"x": (3,), "w": (2, 3)}),
    ],
    {},
)


# Windows


def _convolved(
    stride: int, before: int, dilation: int, counts: Index, x: HostArray, w: HostArray
) -> HostArray:
    def element(index: Index) -> Any:
        sample, out, *place = index
        first = out // (w.shape[0] * w.shape[1] // x.shape[1]) * w.shape[1]
        total = 0
        for channel, *tap in positions(w.shape[1:]):
            at = [p * stride + t * dilation - before for p, t in zip(place, tap, strict=True)]
            if all(0 <= a < n for a, n in zip(at, x.shape[2:], strict=True)):
                total += x[(sample, first + channel, *at)] * w[(out, channel, *tap)]
        return total

    return build((x.shape[0], w.shape[0], *counts), element)


def _conv(options: str, geometry: tuple[int, int, int, Index], x: Index, w: Index) -> _Case:
    # The reshape gives the window a fixed size, also where the sizes of the inputs have names.
    code = f"ab.nn.conv(x, w.reshape{w}{options})"
    return code, partial(_convolved, *geometry), {"x": x, "w": w}


_register(
    "conv",
    [
        _conv(", stride=2, padding=1, groups=2", (2, 1, 1, (3,)), (2, 2, 4), (4, 1, 2)),
        _conv(", padding='same'", (1, 0, 1, (3, 2)), (1, 2, 3, 2), (1, 2, 2, 2)),
        _conv(", dilation=2", (1, 0, 2, (1, 3)), (1, 1, 3, 3), (2, 1, 2, 1)),
        _conv("", (1, 0, 1, (2,)), (0, 2, 3), (2, 2, 2)),
    ],
    {"conv_backward_input": [0], "conv_backward_weight": [1]},
)


def _transposed(x: HostArray, w: HostArray) -> HostArray:
    def element(index: Index) -> Any:
        sample, out, place = index
        return sum(
            x[sample, channel, i] * w[channel, out, tap]
            for channel, i, tap in positions((*x.shape[1:], w.shape[2]))
            if 2 * i + tap - 1 == place
        )

    return build((x.shape[0], w.shape[1], 2 * x.shape[2]), element)


_TRANSPOSE = "ab.nn.conv_transpose(x, w.reshape(2, 1, 3), stride=2, padding=1, output_padding=1)"
_register("conv_transpose", [(_TRANSPOSE, _transposed, {"x": (1, 2, 3), "w": (2, 1, 3)})], {})


def _pooled(combine: Callable[[list[Any]], Any], x: HostArray) -> HostArray:
    def element(index: Index) -> Any:
        near = [
            j
            for j in positions(x.shape[2:])
            if all(abs(a - 2 * b) <= 1 for a, b in zip(j, index[2:], strict=True))
        ]
        return combine([x[index[:2] + j] for j in near])

    return build((*x.shape[:2], *((n + 1) // 2 for n in x.shape[2:])), element)


_POOLS: dict[str, Callable[[list[Any]], Any]] = {
    "max_pool": lambda values: max(values, key=lambda x: x.real),
    "avg_pool": lambda values: sum(values) / len(values),
}
for _name, _combine in _POOLS.items():
    _register(
        _name,
        [
            (f"ab.nn.{_name}(x, 3, 2, 1)", partial(_pooled, _combine), {"x": shape})
            for shape in [(1, 2, 4), (2, 1, 3, 4)]
        ],
        {f"{_name}_backward": [0]},
    )


@samples("max_pool_backward", dt.REAL_FLOATING)
def _who_wins_a_window(dtype: DType) -> Iterator[Sample]:
    inf, nan = math.inf, math.nan
    x, g = typed([[[-inf, 2, 2, nan, nan, nan, 5]]], dtype), typed([[[1, 2, 3, 4]]], dtype)
    code = "ab.vjp(lambda x: ab.nn.max_pool(x, 2, 2, 1), x)[1](g)[0]"
    yield Sample(code, {"g": g, "x": x}, returning([[[1, 2, 0, 0, 3, 4, 0]]]), dtype)
    expected = returning([[[-inf, 2, nan, nan]]])
    yield Sample("ab.nn.max_pool(x, 2, 2, 1)", {"x": x}, expected, dtype)
