"""A classifier's training step in each framework, from the same weights and on the same batch."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

import abstract_api as ab
from harness.rows import Contestant, Results, repeating
from workloads.training.weights import initial, outcome, shapes_of


def stepping(
    step: Callable[..., tuple[Any, Any]],
    state: Any,
    batch: Sequence[Any],
    parameters: Callable[[Any], Mapping[str, Any]],
    wait: Callable[[Any], object] = lambda state: None,
) -> Contestant:
    """Repeats `state, loss = step(state, *batch)`. `parameters` names those in the state."""

    def call() -> Any:
        nonlocal state
        state, loss = step(state, *batch)
        return loss

    return repeating(call, lambda loss: outcome(loss, parameters(state)), lambda: wait(state))


def with_ours(
    make: Callable[[ab.Tensor], ab.nn.Module],
    optimizer: Any,
    batch: Sequence[Any],
    device: str,
    donate: bool = True,
    average: Callable[[Any], Any] = lambda grads: grads,
    mixed: bool = False,
    executor: str | None = None,
) -> Contestant:
    """If `mixed`, the model runs in bfloat16, and its parameters stay in float32."""

    def loss(model: Any, x: ab.Tensor, labels: ab.Tensor) -> ab.Tensor:
        model = ab.tree.map(lambda p: p.astype(ab.bfloat16), model) if mixed else model
        return ab.nn.cross_entropy(model(x), labels)

    def step(progress: Any, x: ab.Tensor, labels: ab.Tensor) -> tuple[Any, ab.Tensor]:
        model, state = progress
        value, grads = ab.value_and_grad(loss)(model, x, labels)
        return optimizer.update(average(grads), state, model), value

    tensor = partial(ab.asarray, device=device, copy=True)
    shapes = shapes_of(make)
    specs = shapes.named_parameters()
    model = shapes.replace({name: tensor(initial(name, s.shape)) for name, s in specs.items()})
    return stepping(
        ab.jit(step, donate_argnums=0 if donate else (), executor=executor),
        (model, optimizer.init(model)),
        [tensor(x) for x in batch],
        lambda progress: progress[0].named_parameters(),
        lambda progress: ab.synchronize(),
    )


def with_torch(
    model: torch.nn.Module,
    make_optimizer: Callable[[Any], torch.optim.Optimizer],
    batch: Sequence[Any],
    device: str = "cpu",
    compiled: bool = False,
    wrap: Callable[[torch.nn.Module], torch.nn.Module] = lambda model: model,
    mixed: bool = False,
) -> Contestant:
    for name, parameter in model.named_parameters():
        parameter.detach().copy_(torch.from_numpy(initial(name, tuple(parameter.shape))))
    optimizer = make_optimizer(model.to(device).parameters())
    x, labels = (torch.tensor(array, device=device) for array in batch)
    wrapped = wrap(model)

    def loss(x: torch.Tensor, labels: torch.Tensor) -> Any:
        logits = wrapped(x)
        if logits.ndim > 2:
            logits, labels = logits.flatten(0, -2), labels.flatten()
        return torch.nn.functional.cross_entropy(logits, labels)

    forward = torch.autocast(device, torch.bfloat16)(loss) if mixed else loss
    forward = torch.compile(forward) if compiled else forward

    def step() -> Any:
        optimizer.zero_grad(set_to_none=True)
        value = forward(x, labels)
        value.backward()
        optimizer.step()
        return value

    def results(value: torch.Tensor) -> Results:
        return outcome(value.item(), {k: p.cpu().numpy() for k, p in model.state_dict().items()})

    return repeating(step, results, torch.get_device_module(device).synchronize)


def jax_cross_entropy(logits: Any, labels: Any) -> Any:
    import jax

    return -jax.numpy.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], -1).mean()


def keras_on_torch() -> Any:
    """The module `keras`, as a portability layer over the same torch."""
    os.environ["KERAS_BACKEND"] = "torch"
    import keras

    return keras


def with_keras(model: Any, optimizer: Any, batch: Sequence[Any]) -> Contestant:
    """`model` is a Sequential whose layers have the positions of torch's."""
    keras = keras_on_torch()
    x, labels = map(torch.tensor, batch)
    model.build(tuple(x.shape))
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    variables = {
        f"{position}.{name}": variable
        for position, layer in enumerate(model.layers)
        for name, variable in zip(("weight", "bias"), layer.weights, strict=False)
    }

    def torch_layout(array: Any) -> Any:
        """From (*window, in, out) to (out, in, *window), as a view."""
        return np.moveaxis(array, (-1, -2), (0, 1)) if array.ndim > 1 else array

    for name, variable in variables.items():
        values = np.empty(variable.shape, np.float32)
        view = torch_layout(values)
        view[...] = initial(name, view.shape)
        variable.assign(values)

    def results(loss: float) -> Results:
        arrays = {name: v.value.detach().cpu().numpy() for name, v in variables.items()}
        return outcome(loss, {name: torch_layout(array) for name, array in arrays.items()})

    return repeating(lambda: model.train_on_batch(x, labels), results)
