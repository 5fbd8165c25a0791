"""Four small models. Each gives `step(state) -> (state, value)` and its first state.

The state starts with the model's parameters by name. `scale` widens it, for timing.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

import abstract_api as ab
from abstract_api import Tensor, nn
from abstract_api.backend import HostArray

Step = Callable[[Any], tuple[Any, Tensor]]
Parameters = Mapping[str, Tensor]
STEPS, CLASSES, HEADS, LAYERS = 4, 24, 2, 2


def values(name: str, *shape: int) -> HostArray:
    """Numbers from -1 to 1 that look random, and are the same with any NumPy."""
    n = np.arange(math.prod(shape)) + zlib.crc32(name.encode()) % 1000
    return ((n * n * 7919 + n * 104_729) % 2039 / 1019 - 1).reshape(shape).astype(np.float32)


def tokens(*shape: int) -> HostArray:
    return (values("tokens", *shape) * 1000).astype(np.int64) % CLASSES


def _parameters(shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Tensor]:
    return {
        name: ab.asarray(values(name, *shape) / math.sqrt(math.prod(shape[1:])), copy=True)
        for name, shape in shapes.items()
    }


def _training(
    shapes: Mapping[str, tuple[int, ...]],
    forward: Callable[[Parameters, Tensor], Tensor],
    optimizer: ab.optim.Optimizer,
    *batch: HostArray,
) -> tuple[Step, Any]:
    def step(state: Any) -> tuple[Any, Tensor]:
        parameters, slots, x, labels = state
        loss, grads = ab.value_and_grad(lambda p: nn.cross_entropy(forward(p, x), labels))(
            parameters
        )
        return (*optimizer.update(grads, slots, parameters), x, labels), loss

    parameters = _parameters(shapes)
    return step, (parameters, optimizer.init(parameters), *map(ab.asarray, batch))


def mlp(scale: int) -> tuple[Step, Any]:
    def forward(p: Parameters, x: Tensor) -> Tensor:
        return ab.tanh(nn.relu(x @ p["first"].T + p["bias"]) @ p["second"].T) @ p["head"].T

    batch, width = 12 * scale, 20 * scale
    shapes = {
        "first": (width, width),
        "bias": (width,),
        "second": (width, width),
        "head": (CLASSES, width),
    }
    return _training(
        shapes, forward, ab.optim.adamw(0.01, eps=1e-3), values("x", batch, width), tokens(batch)
    )


def cnn(scale: int) -> tuple[Step, Any]:
    def forward(p: Parameters, x: Tensor) -> Tensor:
        x = nn.max_pool(nn.relu(nn.conv(x, p["first"], p["bias"], padding=1)), 2)
        x = nn.conv(x, p["second"], stride=2, padding=1)
        return ab.mean(ab.tanh(x), axis=(2, 3)) @ p["head"].T

    batch, width = 3 * scale, 4 * scale
    shapes = {
        "first": (width, 3, 3, 3),
        "bias": (width,),
        "second": (width, width, 3, 3),
        "head": (CLASSES, width),
    }
    sgd = ab.optim.sgd(0.1, momentum=0.9)
    return _training(shapes, forward, sgd, values("x", batch, 3, 12, 12), tokens(batch))


def _transformer_shapes(width: int, length: int) -> dict[str, tuple[int, ...]]:
    layer = {"norm": (width,), "qkv": (3 * width, width), "out": (width, width)}
    layer |= {"up": (2 * width, width), "down": (width, 2 * width)}
    layers = {f"{name} {i}": shape for i in range(LAYERS) for name, shape in layer.items()}
    return {"tokens": (CLASSES, width), "positions": (length, width), **layers}


def _transformer(
    p: Parameters, ids: Tensor, positions: Tensor, attend: Callable[..., Tensor]
) -> Tensor:
    x = p["tokens"][ids] + p["positions"][positions]
    for i in range(LAYERS):
        qkv = (nn.layer_norm(x, p[f"norm {i}"]) @ p[f"qkv {i}"].T).reshape(*ids.shape, 3, HEADS, -1)
        y = attend(i, *ab.unstack(ab.permute_dims(qkv, (2, 0, 3, 1, 4))))
        x = x + ab.permute_dims(y, (0, 2, 1, 3)).reshape(x.shape) @ p[f"out {i}"].T
        x = x + nn.gelu(nn.layer_norm(x) @ p[f"up {i}"].T) @ p[f"down {i}"].T
    return nn.layer_norm(x) @ p["tokens"].T


def transformer(scale: int) -> tuple[Step, Any]:
    def forward(p: Parameters, ids: Tensor) -> Tensor:
        return _transformer(
            p, ids, ab.arange(length), lambda _, *qkv: nn.attention(*qkv, causal=True)
        )

    length = 6 * scale
    text, shapes = tokens(3, length + 1), _transformer_shapes(16 * scale, length)
    return _training(shapes, forward, ab.optim.sgd(0.1), text[:, :-1], text[:, 1:])


def decoding(scale: int) -> tuple[Step, Any]:
    def step(state: Any) -> tuple[Any, Tensor]:
        parameters, token, caches = state[0], state[1], list(state[2])

        def attend(i: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            cache = caches[i] = caches[i].append(k, v)
            return nn.attention(q, cache.keys, cache.values, mask=cache.mask(1))

        logits = _transformer(parameters, token, caches[0].length, attend)
        return (parameters, ab.argmin(logits, axis=-1), caches), logits

    width, capacity = 16 * scale, 8 * scale**2
    caches = [nn.KeyValueCache.empty(2, HEADS, capacity, width // HEADS) for _ in range(LAYERS)]
    return step, (
        _parameters(_transformer_shapes(width, capacity)),
        ab.asarray(tokens(2, 1)),
        caches,
    )


MODELS = {model.__name__: model for model in (mlp, cnn, transformer, decoding)}


def summary(step: Step, state: Any) -> dict[str, HostArray]:
    """The value of each step, and a digest of how each parameter has changed by the end."""
    before, found = {name: np.array(x, float) for name, x in state[0].items()}, []
    for _ in range(STEPS):
        state, value = step(state)
        found.append(np.array(value, float))
    changes = {
        f"change in {name}": digest(np.asarray(x) - before[name]) for name, x in state[0].items()
    }
    return {"value at each step": np.array(found), **changes}


def digest(x: HostArray) -> HostArray:
    """Its norm, and eight sums of its elements with different weights."""
    return np.array([np.linalg.norm(x), *(values("digest", 8, x.size) @ x.ravel())])
