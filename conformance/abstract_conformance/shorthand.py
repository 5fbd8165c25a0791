"""The short names that samples are written with, and that a failure's program imports."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import abstract_api as ab
from abstract_conformance._samples.models import MODELS

__all__ = [
    "b",
    "c64",
    "cube",
    "d",
    "f16",
    "f32",
    "f64",
    "i8",
    "i32",
    "i64",
    "outputs",
    "put",
    "run",
    "squared",
    "u8",
    "u32",
    "u64",
]

b = partial(ab.asarray, dtype=ab.bool)
i8 = partial(ab.asarray, dtype=ab.int8)
i32 = partial(ab.asarray, dtype=ab.int32)
i64 = partial(ab.asarray, dtype=ab.int64)
u8 = partial(ab.asarray, dtype=ab.uint8)
u32 = partial(ab.asarray, dtype=ab.uint32)
u64 = partial(ab.asarray, dtype=ab.uint64)
f16 = partial(ab.asarray, dtype=ab.float16)
f32 = partial(ab.asarray, dtype=ab.float32)
f64 = partial(ab.asarray, dtype=ab.float64)
c64 = partial(ab.asarray, dtype=ab.complex64)


def d(f: Callable[[ab.Tensor], ab.Tensor], x: ab.Tensor) -> Any:
    """The gradient of `sum(f(x))`."""
    return ab.grad(lambda y: ab.sum(f(y)))(x)


def put(x: ab.Tensor, key: Any, value: Any) -> ab.Tensor:
    """Do `x[key] = value`, and return `x`."""
    x[key] = value
    return x


@ab.custom_vjp
def cube(x: ab.Tensor) -> ab.Tensor:
    """`x ** 3`, whose gradient can come only from its rule."""
    return ab.asarray(ab.stop_gradient(x * x * x))


cube.defvjp(lambda x: (cube(x), x), lambda x, g: (g * ab.conj(3 * x * x),))


@ab.custom_jvp
def squared(x: ab.Tensor) -> ab.Tensor:
    """`x ** 2`, whose derivative can come only from its rule."""
    return ab.asarray(ab.stop_gradient(x * x))


squared.defjvp(lambda xs, ts: (squared(xs[0]), 2 * xs[0] * ts[0]))


def outputs(name: str, *inputs: ab.Tensor, **attrs: Any) -> list[ab.Tensor]:
    """Run an op by its name, and give all of its results."""
    operation = inputs[0].device.create_operation(name)
    operation.add_input_list([x.handle for x in inputs])
    for key, value in attrs.items():
        operation.set_attr(key, value)
    return [ab.Tensor(handle) for handle in operation.execute()]


def run(name: str, *inputs: ab.Tensor, output: int = 0, **attrs: Any) -> ab.Tensor:
    """Run an op by its name, for ops that have no function of their own. It gives one `output`."""
    return outputs(name, *inputs, **attrs)[output]


def model(name: str) -> tuple[Callable[[Any], Any], Any]:
    """The step of one of the suite's models, and its first state."""
    return MODELS[name](1)
