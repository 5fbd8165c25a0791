"""The executors that `jit` can be asked to use."""

from __future__ import annotations

from typing import TYPE_CHECKING

from abstract_api.backend import Executor

if TYPE_CHECKING:
    from abstract_torch._context import TorchContext


def executors_for(context: TorchContext) -> dict[str, Executor]:
    """The executors of one device, by name."""
    return {}
