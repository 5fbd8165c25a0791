"""A plugin with one fused op: the gate of a SwiGLU layer, on the two halves of one projection."""

from __future__ import annotations

from typing import Any

import abstract_api as ab
from abstract_api.backend import ExtraKernels, KernelTable, dtypes, hookimpl, ops
from abstract_api.errors import ShapeError

ABSTRACT_API_VERSION = 1


def _shape(x: ab.TensorSpec) -> tuple[Any, ...]:
    # A size may be symbolic. `unify` compares two, or has each call check them.
    if not x.shape or ops.unify(x.shape[-1] % 2, 0) is None:
        raise ShapeError(f"the last axis must have an even size, but this is a {x}")
    return *x.shape[:-1], x.shape[-1] // 2


def _halves(x: ab.Tensor) -> tuple[ab.Tensor, ab.Tensor]:
    halves = x.reshape(*x.shape[:-1], 2, x.shape[-1] // 2)
    return halves[..., 0, :], halves[..., 1, :]


def _decomposition(x: ab.Tensor) -> ab.Tensor:
    gate, value = _halves(x)
    return ab.nn.silu(gate) * value


def _gradient(g: ab.Tensor, y: ab.Tensor, x: ab.Tensor) -> ab.Tensor:
    gate, value = _halves(x)
    opening = ab.nn.sigmoid(gate)
    by_gate = g * value * opening * (1 + gate * (1 - opening))
    return ab.stack([by_gate, g * gate * opening], axis=-2).reshape(x.shape)


GATE = ops.define(
    "swiglu.gate",
    "x",
    dtype=ops.promoting(dtypes.REAL_FLOATING),
    shape=_shape,
    decomposition=_decomposition,
    vjp=ops.per_input(_gradient),
    batch=lambda lanes: lanes.again(*lanes.inputs),  # The lanes are one more leading axis.
    samples="abstract_swiglu.samples",
)


def swiglu(x: ab.Tensor) -> ab.Tensor:
    """`silu(gate) * value`, where those are the two halves of the last axis of `x`."""
    return GATE(x)


def _torch_kernels() -> KernelTable:
    import torch

    kernels = KernelTable()

    @kernels.register(GATE.name, dtypes=frozenset([ab.float32, ab.float64]))
    def gate(x: torch.Tensor) -> torch.Tensor:
        half = x.shape[-1] // 2
        # All in one new array. The bound keeps torch's silu from giving NaN at -inf.
        bounded = x[..., :half].clamp_min(-1000)
        return torch.nn.functional.silu(bounded, inplace=True).mul_(x[..., half:])

    return kernels


@hookimpl
def abstract_api_ops() -> list[ops.Op]:
    return [GATE]


@hookimpl
def abstract_api_kernels() -> list[ExtraKernels]:
    return [ExtraKernels("torch", _torch_kernels)]
