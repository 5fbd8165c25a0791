"""Samples of convolution and pooling and their gradients, in the shapes of real models."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from abstract_api.backend import DType, HostArray, dtypes as dt
from abstract_conformance._samples.exact import Index, positions
from abstract_conformance._samples.inputs import unless_half
from abstract_conformance._samples.large.arithmetic import (
    fold,
    greater,
    product,
    total,
    transposed,
    wide,
)
from abstract_conformance._samples.large.inputs import integers, noise, with_nans
from abstract_conformance._samples.large_sample import LargeSample, case, large_samples

_FLOATS = dt.bfloat16, dt.float32


class _Sliding(NamedTuple):
    """A window that slides over inputs of `shape`."""

    shape: Index
    window: int
    stride: int = 1
    padding: int = 0
    dilation: int = 1

    @property
    def counts(self) -> Index:
        """How many positions it has along each axis."""
        room = 2 * self.padding - self.dilation * (self.window - 1) - 1
        return tuple((n + room) // self.stride + 1 for n in self.shape[2:])

    def _taps(self) -> Iterator[tuple[Any, ...]]:
        for tap in positions([self.window] * len(self.counts)):
            spans = zip((t * self.dilation for t in tap), self.counts, strict=True)
            yield (..., *(slice(a, a + n * self.stride, self.stride) for a, n in spans))

    def _padded(self, fill: float) -> tuple[HostArray, tuple[Any, ...]]:
        """An array of the padded shape, and where the input is in it."""
        batch, sizes, width = self.shape[:2], self.shape[2:], self.padding
        inside = (..., *(slice(width, width + n) for n in sizes))
        return np.full((*batch, *(n + 2 * width for n in sizes)), float(fill)), inside

    def unfold(self, x: HostArray, fill: float = 0) -> HostArray:
        """What each tap sees, as (batch, channel, tap, *positions)."""
        padded, inside = self._padded(fill)
        padded[inside] = x
        return np.stack([padded[tap] for tap in self._taps()], 2)

    def add_back(self, seen: HostArray) -> HostArray:
        """The transpose of `unfold`."""
        padded, inside = self._padded(0)
        seen = seen.reshape(*self.shape[:2], -1, *self.counts)
        for i, tap in enumerate(self._taps()):
            padded[tap] += seen[:, :, i]
        return np.asarray(padded[inside])


# Each with its output channels and groups.
_CONVOLUTIONS = [
    (_Sliding((2, 64, 14, 14), 3, padding=1), 40, 1),  # Where Winograd's algorithm is chosen.
    (_Sliding((2, 3, 45, 45), 7, 2, 3), 16, 1),  # The stem of a ResNet.
    (_Sliding((2, 48, 19, 19), 3, padding=1), 48, 48),
    (_Sliding((33, 136, 3, 3), 1), 33, 1),
    (_Sliding((2, 3, 64, 64), 16, 16), 24, 1),  # The patches of a vision transformer.
    (_Sliding((2, 32, 15, 17), 3, 2, 1), 24, 4),
    (_Sliding((2, 8, 4099), 5, padding=4, dilation=2), 5, 1),
    (_Sliding((1, 4, 9, 17, 33), 3, padding=1), 5, 1),
]


def _convolution(subject: str, dtype: DType) -> Iterator[LargeSample]:
    sample = partial(case, dtype=dtype, ulps=unless_half(dtype, 32), cancels=True)
    for sliding, out, groups in _CONVOLUTIONS[: None if dtype is dt.float32 else 4]:
        (batch, channels, *sizes), counts = sliding.shape, sliding.counts
        of_w = out, channels // groups, *[sliding.window] * len(sizes)
        shapes = {"x": sliding.shape, "w": of_w, "g": (batch, out, *counts)}
        inputs = {name: noise(shape, dtype, i) for i, (name, shape) in enumerate(shapes.items())}
        x, w, g = map(wide, inputs.values())
        seen = sliding.unfold(x).reshape(batch, groups, -1, math.prod(counts))
        w, g = w.reshape(1, groups, out // groups, -1), g.reshape(batch, groups, out // groups, -1)
        _, window, stride, padding, dilation = sliding
        options = f"{stride=}, {padding=}, {dilation=}, {groups=}"
        code = f"ab.nn.conv(x, w, {options})"
        if subject == "conv":
            yield sample(code, inputs, product(w, seen).reshape(shapes["g"]))
        elif subject == "conv_backward_weight":
            by_w = total(product(g, transposed(seen)), 0).reshape(of_w)
            yield sample(f"ab.vjp(lambda w: {code}, w)[1](g)", inputs, by_w)
        elif subject == "conv_backward_input":
            by_x = sliding.add_back(product(transposed(w), g))
            yield sample(f"ab.vjp(lambda x: {code}, x)[1](g)", inputs, by_x)
        elif stride > 1:
            spare = tuple((n + 2 * padding - window) % stride for n in sizes)
            code = f"ab.nn.conv_transpose(g, w, output_padding={spare}, {options})"
            yield sample(code, inputs, sliding.add_back(product(transposed(w), g)))


for _name in "conv", "conv_backward_input", "conv_backward_weight", "conv_transpose":
    large_samples(_name, *_FLOATS)(partial(_convolution, _name))

_POOLINGS = [
    _Sliding((2, 33, 33, 35), 3, 2, 1),
    _Sliding((2, 3, 129, 131), 2, 2),
    _Sliding((33, 131, 7, 7), 7, 7),
    _Sliding((2, 3, 4099), 5, 1, 2),
    _Sliding((2, 3, 9, 17, 33), 3, 2, 1),
]


def _max_pool(sliding: _Sliding, x: HostArray, g: HostArray) -> tuple[HostArray, HostArray]:
    seen = sliding.unfold(x, -math.inf)
    peaks = fold(greater, seen, 2)
    # The gradient goes to the first of equal values, or to the last of several NaNs.
    taps = np.arange(seen.shape[2]).reshape(-1, *[1] * len(sliding.counts))
    claims = np.where(seen != seen, taps, np.where(seen == peaks, -taps, -math.inf))
    return peaks[:, :, 0], sliding.add_back(g[:, :, None] * (claims == fold(greater, claims, 2)))


def _avg_pool(sliding: _Sliding, x: HostArray, g: HostArray) -> tuple[HostArray, HostArray]:
    inside = sliding.unfold(np.ones(x.shape))
    weights = inside / total(inside, 2)
    means = total(sliding.unfold(x) * weights, 2)
    return means[:, :, 0], sliding.add_back(g[:, :, None] * weights)


def _pooling(name: str, backward: bool, dtype: DType) -> Iterator[LargeSample]:
    for sliding in _POOLINGS[: None if dtype is dt.float32 else 2]:
        x, g = noise(sliding.shape, dtype), noise((*sliding.shape[:2], *sliding.counts), dtype, 1)
        if name == "max_pool":  # Many windows have a tie, and some a NaN.
            x = with_nans((integers(x.shape, 16) - 12).astype(dtype.numpy), 200)
        y, slopes = (_max_pool if name == "max_pool" else _avg_pool)(sliding, wide(x), wide(g))
        code = f"ab.nn.{name}(x, {sliding.window}, {sliding.stride}, {sliding.padding})"
        sample = partial(case, dtype=dtype, ulps=unless_half(dtype, 8), cancels=True)
        if backward:
            yield sample(f"ab.vjp(lambda x: {code}, x)[1](g)", {"x": x, "g": g}, slopes)
        else:
            yield (
                case(code, {"x": x}, y, dtype) if name == "max_pool" else sample(code, {"x": x}, y)
            )


for _name in "max_pool", "avg_pool":
    large_samples(_name, *_FLOATS)(partial(_pooling, _name, False))
    large_samples(f"{_name}_backward", *_FLOATS)(partial(_pooling, _name, True))
