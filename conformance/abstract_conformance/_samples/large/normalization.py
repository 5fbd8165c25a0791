"""Large samples of softmax, cross-entropy and the norms, and of their gradients."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from abstract_api.backend import DType, dtypes as dt
from abstract_conformance._samples.exact import Index
from abstract_conformance._samples.inputs import unless_half
from abstract_conformance._samples.large.arithmetic import mapped, mean, softmax, total, wide
from abstract_conformance._samples.large.inputs import LONG, integers, lanes, noise
from abstract_conformance._samples.large_sample import LargeSample, case, large_samples

_FLOATS = dt.bfloat16, dt.float32


def _softmax(name: str, backward: bool, dtype: DType) -> Iterator[LargeSample]:
    # CUDA keeps a row of up to 1,024 in one warp.
    for shape, axis in [*lanes(dtype), ((5, 1027), 1)]:
        x, g = noise(shape, dtype, within=(-4, 4)), noise(shape, dtype, 1)
        p, code = softmax(wide(x), axis), f"ab.nn.{name}(x, {axis})"
        sample = partial(case, dtype=dtype, ulps=unless_half(dtype, 32))
        if not backward:
            yield sample(code, {"x": x}, p if name == "softmax" else mapped(math.log, p))
            continue
        by_log = wide(g) * p if name == "softmax" else wide(g)
        slopes, gradient = by_log - p * total(by_log, axis), f"ab.vjp(lambda x: {code}, x)[1](g)"
        yield sample(gradient, {"x": x, "g": g}, slopes, cancels=True)


def _cross_entropy(backward: bool, dtype: DType) -> Iterator[LargeSample]:
    for rows, classes in (131, 33), (17, 4099), (2, LONG), (4099, 10):
        x, labels = noise((rows, classes), dtype, within=(-4, 4)), integers((rows,), classes)
        labels[0], labels[2::5] = classes - 1, -100
        p, counted = softmax(wide(x), 1), (labels >= 0)[:, None]
        chosen, count = np.arange(classes) == labels[:, None], total(wide(counted), 0)
        losses = total(np.where(chosen, -mapped(math.log, p), 0), 1)
        code = "ab.nn.cross_entropy(x, labels, ignore_index=-100{})"
        inputs = {"x": x, "labels": labels}
        if backward:
            gradient = f"ab.grad(lambda x: {code.format('')})(x)"
            slopes = (p - chosen) * counted / count
            yield case(gradient, inputs, slopes, dtype, ulps=unless_half(dtype, 32))
        else:
            yield case(code.format(", reduction='none'"), inputs, losses[:, 0], dt.float32, ulps=32)
            yield case(
                code.format(""), inputs, (total(losses, 0) / count)[0, 0], dt.float32, ulps=32
            )


_ROWS: list[Index] = [(2, 77, 768), (4099, 33), (17, 4099), (37, 131), (2, LONG)]
_CHANNELS: list[Index] = [(8, 33, 15, 15), (4099, 33), (2, 3, 129, 131), (33, 4099), (5, 131, 7)]


def _norm(name: str, backward: bool, dtype: DType) -> Iterator[LargeSample]:
    centred, axis = name != "rms_norm", 1 if name == "batch_norm" else -1
    for shape in (_CHANNELS if axis == 1 else _ROWS)[: None if dtype is dt.float32 else 2]:
        own = axis % len(shape)
        others = [a for a in range(len(shape)) if a != own]
        over = others if axis == 1 else [own]
        inputs = {"x": noise(shape, dtype, within=(-1, 3)), "w": noise((shape[own],), dtype, 1)}
        inputs |= {"c": noise((shape[own],), dtype, 2)} if centred else {}
        x, w = wide(inputs["x"]), np.expand_dims(wide(inputs["w"]), others)
        x = x - mean(x, *over) * centred
        deviation = mapped(math.sqrt, mean(x * x, *over) + 1e-5)
        y, names = x / deviation, ", ".join(inputs)
        code = f"ab.nn.{name}({names}, eps=1e-5)"
        sample = partial(case, dtype=dtype, ulps=unless_half(dtype, 32), cancels=True)
        if not backward:
            bias = np.expand_dims(wide(inputs["c"]), others) if centred else 0
            yield sample(code, inputs, y * w + bias)
            continue
        inputs["g"] = noise(shape, dtype, 3)
        g = wide(inputs["g"])
        by_x = (g * w - mean(g * w, *over) * centred - y * mean(g * w * y, *over)) / deviation
        slopes = by_x, total(g * y, *others).ravel(), total(g, *others).ravel()
        yield sample(
            f"ab.vjp(lambda {names}: {code}, {names})[1](g)", inputs, slopes[: 2 + centred]
        )


for _suffix, _backward in ("", False), ("_backward", True):
    for _name in "softmax", "log_softmax":
        large_samples(_name + _suffix, *_FLOATS)(partial(_softmax, _name, _backward))
    for _name in "layer_norm", "rms_norm", "batch_norm":
        large_samples(_name + _suffix, *_FLOATS)(partial(_norm, _name, _backward))
    large_samples(f"cross_entropy{_suffix}", *_FLOATS)(partial(_cross_entropy, _backward))
