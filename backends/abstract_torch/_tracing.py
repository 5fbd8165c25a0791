"""The state of the trace that torch's compiler is given, which some kernels must know of."""

from __future__ import annotations

from contextvars import ContextVar
from dataclasses import dataclass

from torch import Tensor

from abstract_api.backend import Kernel, Signature


@dataclass
class OpaqueCall:
    """One use of an opaque kernel."""

    signature: Signature
    kernel: Kernel


@dataclass
class Trace:
    """The token of the latest opaque op, and all those ops."""

    token: Tensor
    steps: list[OpaqueCall]


TRACE: ContextVar[Trace | None] = ContextVar("trace", default=None)


def is_being_traced() -> bool:
    """Whether kernels are now given the tensors of a trace, which have no values."""
    return TRACE.get() is not None
