"""Kernels that torch's compiler must call as they are, because it would change their meaning.

While a program is traced, each use of one becomes a custom op that calls back into Python. A token
goes from each such op to the next, so the compiler can neither drop, merge nor reorder them.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from abstract_api.backend import Effect, Kernel, Signature, dtypes as dt
from abstract_api.backend.tracing import Consuming
from abstract_torch._device import TorchDevice
from abstract_torch._dtypes import TO_TORCH, WIDE_UNSIGNED, as_signed
from abstract_torch._kernels.index_checks import ascending, check_on_host
from abstract_torch._kernels.nn.registration import is_untraceable
from abstract_torch._tracing import TRACE, OpaqueCall, Trace

# A custom op takes no Python objects, so it is given a number.
_steps: weakref.WeakValueDictionary[int, OpaqueCall] = weakref.WeakValueDictionary()
_numbers = itertools.count()
UNDOS: ContextVar[list[Callable[[], None]]] = ContextVar("undos")
"""What would put back the elements that the running program has written in place."""
# The compiler's own formulas for these cancel near 0, fail for large values, or round a quotient
# before they take its floor. Its max_pool may choose the padding in a window of -inf.
_INEXACT = frozenset(["acosh", "atanh", "erf", "expm1", "floor_divide", "max_pool", "remainder"])
# These wrap around, and a C++ compiler may assume that signed integers never do.
_WRAPPING = frozenset(
    ["abs", "add", "bitwise_left_shift", "multiply", "negative", "pow", "square", "subtract"]
) | {"cumulative_prod", "cumulative_sum", "floor_divide", "matmul", "prod", "remainder", "sum"}
# Its vectorised code for these gives wrong results on narrow integers.
_EXTREMA = frozenset(["argmax", "argmin", "max", "min"])
_ORDERED_ON_GPU = frozenset(["adam", "argsort", "cumulative_prod", "cumulative_sum"])
# The kernels of the wider unsigned integers compute with signed ones.
_SIGNED_IN_TORCH = dt.SIGNED | WIDE_UNSIGNED


def is_opaque(signature: Signature, on_host: bool) -> bool:
    """Whether the compiler must leave this use of an op to our kernel."""
    op = signature.op
    return bool(
        op.effect is not Effect.PURE
        or op.driver
        or op.capability
        or is_untraceable(signature, on_host)
        or (op.name in _INEXACT and signature.dtype in dt.FLOATING)
        or (op.name in _WRAPPING and signature.dtype in _SIGNED_IN_TORCH and on_host)
        or (op.name in _EXTREMA and signature.dtype not in dt.FLOATING and on_host)
        # The compiler has no code for complex numbers, and its rewrites of them lose infinities.
        or any(spec.dtype in dt.COMPLEX for spec in signature.inputs + signature.outputs)
        # These tell CUDA how to be exact and repeatable, which the compiler would overrule.
        or (not on_host and ("groups" in signature.params or op.name in _ORDERED_ON_GPU))
    )


def opaque(signature: Signature, kernel: Kernel) -> Kernel:
    """`kernel`, made to appear as one op in a trace."""

    def run(*arrays: Tensor) -> Any:
        trace = TRACE.get()
        if trace is None:
            return kernel(*arrays)
        number = _enter(trace, OpaqueCall(signature, kernel))
        # The compiler's cache on disk sees only the arguments, so they must tell the results.
        described = " ".join(map(str, signature.outputs))
        trace.token, *results = torch.ops.abstract_torch.opaque(
            trace.token, list(arrays), number, described
        )
        return results if signature.op.multiple else results[0]

    if not isinstance(kernel, Consuming):
        return run
    consume = kernel.consume
    return Consuming(lambda arrays: consume(arrays) if TRACE.get() is None else run(*arrays))


def _enter(trace: Trace, step: OpaqueCall) -> int:
    _steps[number := next(_numbers)] = step
    trace.steps.append(step)
    return number


def opaque_update(signature: Signature, kernel: Kernel, context: TorchDevice) -> Kernel:
    """A kernel that writes to its inputs, made to appear in a trace as one op that does."""
    assert signature.op.updates is not None
    written = signature.op.updates(len(signature.inputs))

    def undoable(*arrays: Tensor) -> None:
        # Off the CPU a bad index raises only later, so no op of a program fails.
        if not context.on_host:
            kernel(*arrays)
            return
        x, indices = as_signed(arrays[0]), arrays[2:]
        check_on_host(x, indices)
        key = tuple(indices) or ascending(signature)[0]
        UNDOS.get().append(functools.partial(x.__setitem__, key, x[key].clone()))
        kernel(*arrays)

    def run(*arrays: Tensor) -> Any:
        trace = TRACE.get()
        if trace is None:
            return kernel(*arrays)
        targets = [arrays[i] for i in written]
        others = [x for i, x in enumerate(arrays) if i not in written]
        number = _enter(trace, OpaqueCall(signature, undoable))
        trace.token = torch.ops.abstract_torch.update(trace.token, targets, others, number)
        return targets if signature.op.multiple else targets[0]

    return run


def _update(token: Tensor, targets: list[Tensor], others: list[Tensor], number: int) -> Tensor:
    step: Any = _steps[number]
    arrays = list(others)
    for i, x in zip(step.signature.op.updates(len(targets) + len(others)), targets, strict=True):
        arrays.insert(i, x)
    step.kernel(*arrays)
    return torch.zeros_like(token)


def run_with_token(
    run: Kernel, steps: list[OpaqueCall], token: Tensor, *arrays: Tensor
) -> list[Tensor]:
    """The last token and the results of `run`, under a tracer. `steps` must outlive the trace."""
    _library()
    trace = Trace(token, steps)
    before = TRACE.set(trace)
    try:
        results = run(*arrays)
    finally:
        TRACE.reset(before)
    return [trace.token, *results]


def _call(token: Tensor, arrays: Sequence[Tensor], number: int, described: str) -> list[Tensor]:
    step = _steps[number]
    op, result = step.signature.op, step.kernel(*arrays)
    results = result if op.multiple else [result]
    # The compiler may write over these, so none may be a view of an input or of a constant.
    if op.may_alias or op.driver:
        results = [x.clone(memory_format=torch.contiguous_format) for x in results]
    return [torch.zeros_like(token), *[x.contiguous() for x in results]]


def _infer(token: Tensor, arrays: Sequence[Tensor], number: int, described: str) -> list[Tensor]:
    specs = _steps[number].signature.outputs
    results = [token.new_empty(spec.shape, dtype=TO_TORCH[spec.dtype]) for spec in specs]
    return [torch.empty_like(token), *results]


@functools.cache
def _library() -> torch.library.Library:
    # torch.library.custom_op would turn autograd off, which some backward kernels use.
    library: Any = torch.library.Library("abstract_torch", "FRAGMENT")  # type: ignore[no-untyped-call]
    library.define("opaque(Tensor token, Tensor[] arrays, int number, str described) -> Tensor[]")
    library.impl("opaque", _call, "CompositeExplicitAutograd")
    library.impl("opaque", torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake("abstract_torch::opaque", _infer, lib=library)
    library.define(
        "update(Tensor token, Tensor(a!)[] targets, Tensor[] others, int number) -> Tensor"
    )
    library.impl("update", _update, "CompositeExplicitAutograd")
    torch.library.register_fake(
        "abstract_torch::update", lambda token, *_: torch.empty_like(token), lib=library
    )
    return library  # type: ignore[no-any-return]
