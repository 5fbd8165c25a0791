"""Kernels that torch's compiler must call as they are, because it would change their meaning.

While a program is traced, each use of one becomes a custom op that calls back into Python. A token
goes from each such op to the next, so the compiler can neither drop, merge nor reorder them.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from abstract_api.backend import Effect, Kernel, Signature, dtypes as dt
from abstract_api.backend.tracing import Consuming
from abstract_torch._dtypes import TO_TORCH, WIDE_UNSIGNED
from abstract_torch._fused import reads_values


@dataclass
class Step:
    """One use of an opaque kernel."""

    signature: Signature
    kernel: Kernel


@dataclass
class _Trace:
    token: Tensor
    steps: list[Step]


_trace: ContextVar[_Trace | None] = ContextVar("trace", default=None)
# A custom op takes no Python objects, so it is given a number.
_steps: weakref.WeakValueDictionary[int, Step] = weakref.WeakValueDictionary()
_numbers = itertools.count()
# The compiler's own formulas for these cancel near 0, fail for large values, or round a quotient
# before they take its floor. Its max_pool may choose the padding in a window of -inf.
_INEXACT = frozenset(["acosh", "atanh", "erf", "expm1", "floor_divide", "max_pool", "remainder"])
# These wrap around, and a C++ compiler may assume that signed integers never do.
_WRAPPING = frozenset(
    ["abs", "add", "bitwise_left_shift", "multiply", "negative", "pow", "square", "subtract"]
) | {"cumulative_prod", "cumulative_sum", "floor_divide", "matmul", "prod", "remainder", "sum"}
# Its vectorised code for these gives wrong results on narrow integers.
_EXTREMA = frozenset(["argmax", "argmin", "max", "min"])
# The kernels of the wider unsigned integers compute with signed ones.
_SIGNED_IN_TORCH = dt.SIGNED | WIDE_UNSIGNED


def is_opaque(signature: Signature, on_host: bool) -> bool:
    """Whether the compiler must leave this use of an op to our kernel."""
    op = signature.op
    return bool(
        op.effect is not Effect.PURE
        or op.driver
        or op.capability
        or reads_values(signature, on_host)
        or (op.name in _INEXACT and signature.dtype in dt.FLOATING)
        or (op.name in _WRAPPING and signature.dtype in _SIGNED_IN_TORCH and on_host)
        or (op.name in _EXTREMA and signature.dtype not in dt.FLOATING and on_host)
        # The compiler has no code for complex numbers, and its rewrites of them lose infinities.
        or any(spec.dtype in dt.COMPLEX for spec in signature.inputs + signature.outputs)
        # A convolution's kernel turns TF32 off while it runs, which a trace would not record.
        or ("groups" in signature.params and not on_host)
    )


def is_being_traced() -> bool:
    """Whether kernels are now given the tensors of a trace, which have no values."""
    return _trace.get() is not None


def opaque(signature: Signature, kernel: Kernel) -> Kernel:
    """`kernel`, made to appear as one op in a trace."""

    def run(*arrays: Tensor) -> Any:
        trace = _trace.get()
        if trace is None:
            return kernel(*arrays)
        number, step = next(_numbers), Step(signature, kernel)
        _steps[number] = step
        trace.steps.append(step)
        # The compiler's cache on disk sees only the arguments, so they must tell the results.
        described = " ".join(map(str, signature.outputs))
        trace.token, *results = torch.ops.abstract_torch.opaque(
            trace.token, list(arrays), number, described
        )
        return results if signature.op.multiple else results[0]

    if not isinstance(kernel, Consuming):
        return run
    consume = kernel.consume
    return Consuming(lambda arrays: consume(arrays) if _trace.get() is None else run(*arrays))


def run_with_token(run: Kernel, steps: list[Step], token: Tensor, *arrays: Tensor) -> list[Tensor]:
    """The last token and the results of `run`, under a tracer. `steps` must outlive the trace."""
    _library()
    trace = _Trace(token, steps)
    before = _trace.set(trace)
    try:
        results = run(*arrays)
    finally:
        _trace.reset(before)
    return [trace.token, *results]


def _call(token: Tensor, arrays: Sequence[Tensor], number: int, described: str) -> list[Tensor]:
    step = _steps[number]
    op, result = step.signature.op, step.kernel(*arrays)
    results = result if op.multiple else [result]
    # The compiler may write over these, so none may be a view of an input or of a constant.
    if op.may_alias or op.driver:
        results = [x.clone(memory_format=torch.contiguous_format) for x in results]
    return [torch.empty_like(token), *[x.contiguous() for x in results]]


def _infer(token: Tensor, arrays: Sequence[Tensor], number: int, described: str) -> list[Tensor]:
    specs = _steps[number].signature.outputs
    results = [token.new_empty(spec.shape, dtype=TO_TORCH[spec.dtype]) for spec in specs]
    return [torch.empty_like(token), *results]


@functools.cache
def _library() -> torch.library.Library:
    # torch.library.custom_op would turn autograd off, which some backward kernels use.
    library: Any = torch.library.Library("abstract_torch", "DEF")  # type: ignore[no-untyped-call]
    library.define("opaque(Tensor token, Tensor[] arrays, int number, str described) -> Tensor[]")
    library.impl("opaque", _call, "CompositeExplicitAutograd")
    library.impl("opaque", torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake("abstract_torch::opaque", _infer, lib=library)
    return library  # type: ignore[no-any-return]
