"""Samples of attention and its gradients, in the shapes of real models."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from abstract_api.backend import DType, HostArray, dtypes as dt
from abstract_conformance._samples.large.arithmetic import product, softmax, total, transposed, wide
from abstract_conformance._samples.large.inputs import integers, noise
from abstract_conformance._samples.large_sample import LargeSample, case, large_samples

_BATCH = 2


def _padding(queries: int, keys: int, dtype: DType) -> HostArray:
    """The first sequence has lost its last keys, and the second more than a block of its first."""
    places = np.arange(keys)
    return np.stack([places < keys - 9, places >= 35])[:, None, None]


def _blind_rows(queries: int, keys: int, dtype: DType) -> HostArray:
    mask = integers((queries, keys), 3) > 0
    mask[[0, 40, -1]] = False
    return mask


def _bias(queries: int, keys: int, dtype: DType) -> HostArray:
    bias = noise((queries, keys), dtype, 4)
    bias[~_blind_rows(queries, keys, dtype)] = -math.inf
    return bias


class _Layer(NamedTuple):
    queries: int
    keys: int
    causal: bool = False
    mask: Callable[[int, int, DType], HostArray] | None = None
    size: int = 64
    heads: int = 2
    shares_keys: bool = False
    """Whether all heads have the same keys and values."""
    pads_with_nan: bool = False


_LAYERS = [
    _Layer(192, 192, causal=True, heads=1),
    _Layer(77, 77, causal=True, mask=_padding),
    _Layer(192, 77, mask=_padding, heads=1),
    _Layer(77, 77, mask=_blind_rows),
    _Layer(77, 131, mask=_bias, size=40, heads=1),
    _Layer(33, 192, causal=True, shares_keys=True),
    _Layer(77, 33, causal=True, size=128, heads=1),
    _Layer(33, 77, mask=_padding, pads_with_nan=True),
    _Layer(1, 4099, size=20, heads=1),
]


def _attention(backward: bool, layer: _Layer, dtype: DType) -> LargeSample:
    queries, keys = layer.queries, layer.keys
    of_queries = _BATCH, layer.heads, queries, layer.size
    of_keys = _BATCH, 1 if layer.shares_keys else layer.heads, keys, layer.size
    shapes = {"q": of_queries, "k": of_keys, "v": of_keys, "g": of_queries}
    inputs = {name: noise(shape, dtype, i) for i, (name, shape) in enumerate(shapes.items())}
    q, k, v, g = map(wide, inputs.values())
    scale, options = 1 / math.sqrt(layer.size), ""
    scores = product(q, transposed(k)) * scale
    if layer.causal:
        rows, columns = np.indices((queries, keys))
        scores = np.where(columns - keys <= rows - queries, scores, -math.inf)
        options += ", causal=True"
    if layer.mask:
        mask = inputs["m"] = layer.mask(queries, keys, dtype)
        scores = np.where(mask, scores, -math.inf) if mask.dtype == bool else scores + wide(mask)
        options += ", mask=m"
    if layer.pads_with_nan:
        hidden = np.broadcast_to(~transposed(inputs["m"]), of_keys)
        inputs["k"][hidden] = inputs["v"][hidden] = math.nan
    p, code = softmax(scores, -1), f"ab.nn.attention(q, k, v{options})"
    # Fused kernels round the weights to 16 bits, and so round twice.
    sample = partial(case, dtype=dtype, ulps=2 if dtype in dt.HALF else 32, cancels=True)
    if not backward:
        return sample(code, inputs, product(p, v))
    by_p = product(g, transposed(v))
    by_scores = p * (by_p - total(p * by_p, -1)) * scale
    by_k, by_v = product(transposed(by_scores), q), product(transposed(p), g)
    shared = [1] * layer.shares_keys
    slopes = product(by_scores, k), total(by_k, *shared), total(by_v, *shared)
    return sample(f"ab.vjp(lambda q, k, v: {code}, q, k, v)[1](g)", inputs, slopes)


def _generate(backward: bool, dtype: DType) -> Iterator[LargeSample]:
    for layer in _LAYERS[1:3] if dtype is dt.float16 else _LAYERS:
        yield _attention(backward, layer, dtype)


large_samples("attention", dt.float16, dt.bfloat16, dt.float32)(partial(_generate, False))
large_samples("attention_backward", dt.float16, dt.bfloat16, dt.float32)(partial(_generate, True))
