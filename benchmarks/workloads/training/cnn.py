"""A training step of a small convolutional network, with cross-entropy and SGD with momentum."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

import abstract_api as ab
from abstract_api import nn
from harness.rows import Contestant, Pair, Row, Work
from workloads.training import steps
from workloads.training.weights import TOLERANCE, initial_weights

COLOURS, CLASSES, RATE, MOMENTUM = 3, 10, 0.001, 0.9


class Size(NamedTuple):
    batch: int
    side: int
    channels: int
    """The first convolution's output channels. The second has twice as many."""

    @property
    def features(self) -> int:
        return 2 * self.channels * (self.side // 4) ** 2


SIZE = Size(batch=64, side=32, channels=16)


def data(size: Size) -> tuple[Any, Any]:
    source = np.random.default_rng(0)
    images = source.standard_normal((size.batch, COLOURS, size.side, size.side), np.float32)
    return images, source.integers(CLASSES, size=size.batch)


def flatten(x: ab.Tensor) -> ab.Tensor:
    return x.reshape(x.shape[0], -1)


def network(size: Size, key: ab.Tensor) -> nn.Module:
    keys, n = ab.random.split(key, 3), size.channels
    return nn.Sequential(
        *(nn.Conv2d(COLOURS, n, 3, padding=1, key=keys[0]), nn.relu, nn.MaxPool(2)),
        *(nn.Conv2d(n, 2 * n, 3, padding=1, key=keys[1]), nn.relu, nn.MaxPool(2)),
        *(flatten, nn.Linear(size.features, CLASSES, key=keys[2])),
    )


def ours(size: Size, device: str = "torch:cpu") -> Contestant:
    sgd = ab.optim.sgd(RATE, momentum=MOMENTUM)
    return steps.with_ours(partial(network, size), sgd, data(size), device)


def with_torch(size: Size, compiled: bool = False) -> Contestant:
    layers, n = torch.nn, size.channels
    model = layers.Sequential(
        *(layers.Conv2d(COLOURS, n, 3, padding=1), layers.ReLU(), layers.MaxPool2d(2)),
        *(layers.Conv2d(n, 2 * n, 3, padding=1), layers.ReLU(), layers.MaxPool2d(2)),
        *(layers.Flatten(), layers.Linear(size.features, CLASSES)),
    )
    sgd = partial(torch.optim.SGD, lr=RATE, momentum=MOMENTUM)
    return steps.with_torch(model, sgd, data(size), compiled=compiled)


def with_keras(size: Size) -> Contestant:
    keras = steps.keras_on_torch()
    layers, n = keras.layers, size.channels
    conv = partial(layers.Conv2D, kernel_size=3, padding="same", data_format="channels_first")
    pool = partial(layers.MaxPool2D, 2, data_format="channels_first")
    stages = conv(n), layers.ReLU(), pool(), conv(2 * n), layers.ReLU(), pool()
    model = keras.Sequential([*stages, layers.Flatten(), layers.Dense(CLASSES)])
    return steps.with_keras(model, keras.optimizers.SGD(RATE, MOMENTUM), data(size))


def with_jax(size: Size) -> Contestant:
    import jax
    from jax import lax

    def loss(p: dict[str, Any], x: Any, labels: Any) -> Any:
        # Channels last, which XLA prefers on a CPU.
        layout, window = ("NHWC", "OIHW", "NHWC"), (1, 2, 2, 1)
        for i in (0, 3):
            x = lax.conv_general_dilated(x, p[f"{i}.weight"], (1, 1), "SAME", None, None, layout)
            x = jax.nn.relu(x + p[f"{i}.bias"])
            x = lax.reduce_window(x, -np.inf, lax.max, window, window, "VALID")
        x = x.transpose(0, 3, 1, 2).reshape(size.batch, -1)
        return steps.jax_cross_entropy(x @ p["7.weight"].T + p["7.bias"], labels)

    def step(state: Any, x: Any, labels: Any) -> tuple[Any, Any]:
        p, m = state
        value, grads = jax.value_and_grad(loss)(p, x, labels)
        m = jax.tree.map(lambda m, g: MOMENTUM * m + g, m, grads)
        return (jax.tree.map(lambda p, m: p - RATE * m, p, m), m), value

    weights, (images, labels) = initial_weights(partial(network, size)), data(size)
    arrays = (weights, jax.tree.map(np.zeros_like, weights)), (images.transpose(0, 2, 3, 1), labels)
    state, batch = jax.tree.map(jax.numpy.array, arrays)
    compiled = jax.jit(step, donate_argnums=0)
    return steps.stepping(compiled, state, batch, lambda s: s[0], jax.block_until_ready)


def row(size: Size = SIZE) -> Row:
    peers = {
        "torch.nn eager": partial(with_torch, size),
        "torch.compile": partial(with_torch, size, compiled=True),
        "Keras on torch": partial(with_keras, size),
        "jax.jit": partial(with_jax, size),
    }
    pairs = [Pair("numpy", "torch.nn eager", 1)]
    pairs += [Pair("torch", peer, 1 if peer.startswith("torch") else None) for peer in peers]
    sides = {"numpy": partial(ours, size, "numpy"), "torch": partial(ours, size)}
    each_pixel = 9 * size.channels * (2 * COLOURS + 3 * 2 * size.channels / 4)
    work = Work(flops=2 * size.batch * size.side**2 * each_pixel)
    title = f"CNN step, {size.batch} images of {size.side} x {size.side}, jit"
    return Row("cnn", title, sides, peers, pairs, TOLERANCE, work=work)
