"""torch as the caller of `ab.interop.native`: its autograd, and the callbacks written in it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

import abstract_api as ab
from abstract_api.backend import Converted, Framework, TensorSpec
from abstract_api.backend.tracing import Procedure
from abstract_api.errors import ArgumentError, DTypeError
from abstract_torch._context import context_for
from abstract_torch._dtypes import FROM_TORCH
from abstract_torch._interop import autograd
from abstract_torch._interop.recording import RECORDER, apart, record

_Function = Callable[..., Sequence[Any]]


class TorchFramework(Framework):
    """torch, on one device."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(context_for(str(device)))
        self._torch_device, self._recorder = device, RECORDER.get()
        # There every backward pass runs the function again, and a graph is the safer to run.
        self.prefers_graphs = autograd.is_transformed() or self._recorder is not None

    def tensor(self, array: torch.Tensor) -> ab.Tensor:
        return autograd.borrowed(array)

    def array(self, x: ab.Tensor) -> torch.Tensor:
        return autograd.owned(x)

    def is_followed(self, array: Any) -> bool:
        is_torch = isinstance(array, torch.Tensor)
        return is_torch and (autograd.is_followed(array) or self._recorder is not None)

    def entered(self) -> AbstractContextManager[None]:
        return super().entered() if self._recorder is None else self._recorder.suspended()

    def spec(self, array: torch.Tensor) -> TensorSpec:
        if array.dtype not in FROM_TORCH:
            raise DTypeError(f"cannot make a tensor from a torch tensor of {array.dtype}")
        return TensorSpec(tuple(array.shape), FROM_TORCH[array.dtype])

    def call(self, procedure: Procedure, arrays: Sequence[Any]) -> Sequence[Any]:
        if torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
            raise ArgumentError("torch.jit.trace cannot see through our ops. Use torch.compile.")
        if self._recorder is not None:
            return self._recorder.call_whole(procedure, arrays)
        return autograd.call(procedure, arrays)

    def convert(
        self, function: _Function, specs: Sequence[TensorSpec], values: Sequence[Any] | None
    ) -> Converted:
        converted = record(function, specs, values, self._torch_device, self._recorder is not None)
        return converted._replace(function=_without_autocast(converted.function))

    def vjp(
        self, function: _Function, arrays: Sequence[Any], cotangents: Sequence[Any]
    ) -> Sequence[Any]:
        with apart():
            primals, seeds = (
                [x.clone() if x.is_inference() else x for x in xs] for xs in (arrays, cotangents)
            )
            return torch.func.vjp(function, *primals)[1](seeds)  # type: ignore[no-any-return]

    def vmap(self, function: _Function, batched: Sequence[bool]) -> _Function:
        return torch.vmap(function, tuple(0 if flag else None for flag in batched))


def _without_autocast(function: _Function) -> _Function:
    """A recording has the casts that autocast made while it was taken, and needs no others."""

    def run(*arrays: torch.Tensor) -> Sequence[Any]:
        kind = arrays[0].device.type if arrays else "cpu"
        if not torch.is_autocast_enabled(kind):
            return function(*arrays)
        with torch.autocast(kind, enabled=False):
            return function(*arrays)

    return run
