"""A training step of a 3-layer perceptron: relu, softmax cross-entropy and SGD.

Nothing is donated, on our side or on jax's. The hand-derived step and torch update in place.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

import abstract_api as ab
from abstract_api import nn
from harness.rows import Contestant, Entry, Pair, Row, Work
from workloads.training import steps
from workloads.training.weights import TOLERANCE, initial

CLASSES, RATE = 10, 0.05
Layers = list[tuple[Any, Any]]
"""The weight, as (inputs, outputs), and the bias of each."""


class Size(NamedTuple):
    batch: int
    width: int

    def __str__(self) -> str:
        return f"batch {self.batch}, width {self.width}"


SMALL, LARGE = Size(32, 64), Size(256, 512)


def data(size: Size) -> tuple[Any, Any]:
    source = np.random.default_rng(0)
    return source.standard_normal(size, np.float32), source.integers(CLASSES, size=size.batch)


def stepping(
    size: Size,
    step: Callable[..., tuple[Layers, Any]],
    convert: Callable[[Any], Any] = np.array,
    wait: Callable[[Layers], object] = lambda layers: None,
) -> Contestant:
    """The layers are named as in a Sequential, where a relu stands between each two."""
    layers = []
    for i, outputs in (0, size.width), (2, size.width), (4, CLASSES):
        weight = initial(f"{i}.weight", (outputs, size.width)).T.copy()
        layers.append((convert(weight), convert(initial(f"{i}.bias", (outputs,)))))

    def named(layers: Layers) -> Iterator[tuple[str, Any]]:
        for i, (w, b) in enumerate(layers):
            yield from [(f"{2 * i}.weight", np.asarray(w).T), (f"{2 * i}.bias", b)]

    batch = [convert(array) for array in data(size)]
    return steps.stepping(step, layers, batch, lambda layers: dict(named(layers)), wait)


def forward(relu: Callable[[Any], Any], layers: Layers, x: Any) -> Any:
    for w, b in layers[:-1]:
        x = relu(x @ w + b)
    w, b = layers[-1]
    return x @ w + b


def descending(value_and_grad: Callable[..., Any]) -> Callable[..., tuple[Layers, Any]]:
    def step(layers: Layers, x: Any, labels: Any) -> tuple[Layers, Any]:
        value, grads = value_and_grad(layers, x, labels)
        pairs = zip(layers, grads, strict=True)
        return [(w - RATE * dw, b - RATE * db) for (w, b), (dw, db) in pairs], value

    return step


def ours(size: Size, device: str, jit: bool = True, **options: Any) -> Contestant:
    def loss(layers: Layers, x: ab.Tensor, labels: ab.Tensor) -> ab.Tensor:
        return nn.cross_entropy(forward(nn.relu, layers, x), labels)

    step = descending(ab.value_and_grad(loss))
    tensor = partial(ab.asarray, device=device, copy=True)
    return stepping(
        size, ab.jit(step, **options) if jit else step, tensor, lambda _: ab.synchronize()
    )


def our_model(size: Size, key: ab.Tensor) -> nn.Module:
    keys, linear = ab.random.split(key, 3), partial(nn.Linear, size.width)
    first, second = linear(size.width, key=keys[0]), linear(size.width, key=keys[1])
    return nn.Sequential(first, nn.relu, second, nn.relu, linear(CLASSES, key=keys[2]))


def our_modules(size: Size, device: str) -> Contestant:
    make = partial(our_model, size)
    return steps.with_ours(make, ab.optim.sgd(RATE), data(size), device, donate=False)


def by_hand(size: Size) -> Contestant:
    samples = np.arange(size.batch)

    def step(layers: Layers, x: Any, labels: Any) -> tuple[Layers, Any]:
        inputs = [x]
        for w, b in layers[:-1]:
            h = inputs[-1] @ w
            h += b
            inputs.append(np.maximum(h, 0, out=h))
        w, b = layers[-1]
        logits = inputs[-1] @ w + b
        logits -= logits.max(axis=1, keepdims=True)
        g = np.exp(logits)
        total = g.sum(axis=1, keepdims=True)
        loss = (np.log(total[:, 0]) - logits[samples, labels]).mean()
        g /= total
        g[samples, labels] -= 1
        # The gradients are linear in g, so scaling it saves a pass over each of them.
        g *= RATE / size.batch
        for (w, b), h in zip(layers[::-1], inputs[::-1], strict=True):
            dw, db = h.T @ g, g.sum(axis=0)
            if h is not x:
                g = g @ w.T
                g *= h > 0
            w -= dw
            b -= db
        return layers, loss

    return stepping(size, step)


def with_autograd(size: Size) -> Contestant:
    import autograd
    import autograd.numpy as anp

    samples = np.arange(size.batch)

    def loss(layers: Layers, x: Any, labels: Any) -> Any:
        logits = forward(lambda h: anp.maximum(h, 0), layers, x)
        logits = logits - autograd.tracer.getval(logits).max(axis=1, keepdims=True)
        return anp.mean(anp.log(anp.sum(anp.exp(logits), axis=1)) - logits[samples, labels])

    return stepping(size, descending(autograd.value_and_grad(loss)))


def with_jax(size: Size) -> Contestant:
    import jax

    def loss(layers: Layers, x: Any, labels: Any) -> Any:
        return steps.jax_cross_entropy(forward(jax.nn.relu, layers, x), labels)

    step = jax.jit(descending(jax.value_and_grad(loss)))
    return stepping(size, step, jax.numpy.array, jax.block_until_ready)


def with_mlx(size: Size) -> Contestant:
    import mlx.core as mx
    import mlx.nn

    def loss(layers: Layers, x: Any, labels: Any) -> Any:
        return mlx.nn.losses.cross_entropy(
            forward(mlx.nn.relu, layers, x), labels, reduction="mean"
        )

    compiled = mx.compile(descending(mx.value_and_grad(loss)))

    def step(*arguments: Any) -> Any:
        mx.eval(results := compiled(*arguments))
        return results

    return stepping(size, step, mx.array)


def torch_model(size: Size) -> torch.nn.Module:
    linear, relu = partial(torch.nn.Linear, size.width), torch.nn.ReLU()
    return torch.nn.Sequential(linear(size.width), relu, linear(size.width), relu, linear(CLASSES))


def with_torch(size: Size, device: str = "cpu", compiled: bool = False) -> Contestant:
    sgd = partial(torch.optim.SGD, lr=RATE)
    return steps.with_torch(torch_model(size), sgd, data(size), device, compiled)


def with_keras(size: Size) -> Contestant:
    keras = steps.keras_on_torch()
    dense, relu = keras.layers.Dense, keras.layers.ReLU
    model = keras.Sequential([dense(size.width), relu(), dense(size.width), relu(), dense(CLASSES)])
    return steps.with_keras(model, keras.optimizers.SGD(RATE), data(size))


def row(name: str, how: str, size: Size, entry: Callable[..., Contestant], *pairs: Pair) -> Row:
    peers: dict[str, Entry] = {
        "hand-derived numpy": partial(by_hand, size),
        "autograd": partial(with_autograd, size),
        "jax.jit": partial(with_jax, size),
        "mx.compile": partial(with_mlx, size),
        "torch eager": partial(with_torch, size),
        "torch.compile": partial(with_torch, size, compiled=True),
        "Keras on torch": partial(with_keras, size),
    }
    sides = {"numpy": partial(entry, size, "numpy"), "torch": partial(entry, size, "torch:cpu")}
    # Each layer has three products, but the input needs no gradient.
    work = Work(flops=2 * size.batch * size.width * (5 * size.width + 3 * CLASSES))
    sides["jax"] = partial(entry, size, "jax:cpu")
    sides["mlx"] = partial(entry, size, "mlx")
    return Row(name, f"MLP step, {size}, {how}", sides, peers, pairs, TOLERANCE, work=work)


def rows(small: Size = SMALL, large: Size = LARGE) -> list[Row]:
    hand, eager = (
        partial(Pair, "numpy", "hand-derived numpy"),
        partial(Pair, "torch", "torch eager"),
    )
    jax, mlx = Pair("jax", "jax.jit", 1.25), Pair("mlx", "mx.compile", 1.25)
    quick = Pair("numpy", "jax.jit", 0.6), Pair("torch", "jax.jit", 0.9)
    others = Pair("torch", "torch.compile"), Pair("torch", "Keras on torch")
    autograd = Pair("numpy", "autograd", 0.7)
    return [
        row("mlp-small", "jit", small, ours, hand(1.1), *quick, jax, mlx, eager(0.6), *others),
        row(
            "mlp-modules",
            "jit, with `ab.nn` and `ab.optim`",
            small,
            our_modules,
            hand(),
            *quick,
            eager(),
        ),
        row("mlp-eager", "eager grad", small, partial(ours, jit=False), autograd, eager()),
        row(
            "mlp-large",
            "jit",
            large,
            ours,
            hand(1),
            Pair("numpy", "jax.jit", 1),
            jax,
            mlx,
            eager(1),
            *others,
        ),
    ]
