"""The executor "torch.compile", which hands a program to Inductor, torch.compile's compiler.

A program is already a graph for exact shapes, so it skips Dynamo, the part that reads Python. That
leaves no graph breaks, no guards to check at each call, and no limit on recompiling.
"""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from abstract_api.backend import Kernel, Program, new_lock
from abstract_api.errors import BackendError, UnsupportedError
from abstract_torch._dtypes import TO_TORCH, as_signed
from abstract_torch._executors.opaque_ops import UNDOS, run_with_token
from abstract_torch._settings import SUMS_IN_FLOAT32
from abstract_torch._tracing import OpaqueCall

_OPTIONS: dict[str, Any] = {
    # Fused 16-bit ops would otherwise skip the roundings between them.
    "emulate_precision_casts": True,
    # This pass takes x + 0 for x, which is wrong for -0.0, and x * 0 for 0.
    "joint_graph_constant_folding": False,
}
_FOR_TRITON: dict[str, Any] = {
    # Its division is approximate, it takes subnormal numbers for 0, and timings choose its sums.
    "eager_numerics.division_rounding": True,
    "eager_numerics.disable_ftz": True,
    "deterministic": True,
}
# Tracing and compiling change state that torch shares among threads.
_compiling = new_lock()


class _NoCompilerError(BackendError, UnsupportedError):
    """The conformance suite takes it for unsupported, and not for a failure."""


class _Compiled:
    """A compiled program, with what its opaque ops refer to."""

    def __init__(
        self, kernel: Kernel, steps: list[OpaqueCall], token: Tensor, donated: Mapping[int, int]
    ) -> None:
        self._holders = sorted((result, holder) for holder, result in donated.items())
        self._kernel, self._steps, self._token = kernel, steps, token
        self._kind = token.device.type

    def __call__(self, *arrays: Tensor) -> tuple[Tensor, ...]:
        if torch.is_autocast_enabled(self._kind):
            with torch.autocast(self._kind, enabled=False):
                return self(*arrays)
        # The code is for one layout.
        given, undos = [x.contiguous() for x in arrays], list[Callable[[], None]]()
        before = UNDOS.set(undos)
        try:
            with contextlib.nullcontext() if self._kind == "cpu" else SUMS_IN_FLOAT32:
                results = list(self._kernel(self._token, *given)[1:])
        except BaseException:
            for undo in reversed(undos):
                undo()
            raise
        finally:
            UNDOS.reset(before)
        for result, holder in self._holders:
            results.insert(result, given[holder])
        return tuple(results)


def _into_donated(program: Program, steps: list[OpaqueCall], token: Tensor, *arrays: Tensor) -> Any:
    """The last token and the results, but for those that are stored in donated inputs."""
    token, *results = run_with_token(program.run_in_place, steps, token, *arrays)
    for holder, result in program.donated.items():
        if results[result] is not arrays[holder]:
            # Reading the last token, which is 0, keeps the store after every op that may fail.
            old = arrays[holder]
            new = torch.where(token == 0, as_signed(results[result]), as_signed(old))
            old.copy_(new.view(old.dtype))
    stored = set(program.donated.values())
    return [token, *(y for i, y in enumerate(results) if i not in stored)]


def compile_program(device: torch.device, program: Program) -> Callable[..., tuple[Any, ...]]:
    """`program.run`, compiled for `device`."""
    steps: list[OpaqueCall] = []
    with (
        _compiling,
        # torch warns of its own deprecated parts, and gives advice that our users cannot take.
        warnings.catch_warnings(action="ignore"),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(device.type, enabled=False),
    ):
        # These take seconds to import.
        from torch import _inductor
        from torch._subclasses import FakeTensorMode
        from torch.fx.experimental.proxy_tensor import make_fx
        from torch.fx.experimental.symbolic_shapes import ShapeEnv

        from abstract_torch._executors.wide_sums import WideSums

        options = {"post_grad_custom_pre_pass": WideSums()} if device.type == "cpu" else _FOR_TRITON
        token = torch.zeros((), device=device)
        with FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True):
            examples = [torch.empty_like(token)] + [
                torch.empty(spec.shape, dtype=TO_TORCH[spec.dtype], device=device)
                for spec in program.inputs
            ]
        try:
            traced = functools.partial(_into_donated, program, steps)
            graph = make_fx(lambda *xs: traced(*xs), tracing_mode="fake")(*examples)
            kernel = _inductor.compile(graph, list(examples), _OPTIONS | options)
        except Exception as error:
            raise _failure(program, device, error) from error
    return _Compiled(kernel, steps, token, program.donated)


def _failure(program: Program, device: torch.device, error: Exception) -> BackendError:
    cause = getattr(error, "inner_exception", error)
    reason = f"{type(cause).__name__}: {cause}".splitlines()[0]
    kind, remedy = BackendError, "Leave"
    if type(cause).__name__ == "InvalidCxxCompiler":
        kind = _NoCompilerError
        remedy = "Install a C++ compiler such as g++, or name one in the variable CXX, or leave"
    return kind(
        f"torch.compile failed on {program.name} for torch:{device} ({reason}). "
        f"{remedy} out `executor` to run it without compiling."
    )
