"""`ab.interop.native` under `torch.compile`: a call is one custom op, and its gradient another.

Dynamo traces `call_in_graph`, and runs `_plan` once for real. The op then runs the Python function
at each call, so it sees what that closes over as it is then, and nothing needs a guard.
"""

from __future__ import annotations

import functools
import uuid
from collections.abc import Callable, Sequence
from itertools import compress
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.utils import _pytree as pytree

from abstract_api.backend.tracing import Procedure
from abstract_api.errors import TracingError, UnsupportedError
from abstract_torch._dtypes import TO_TORCH
from abstract_torch._interop.autograd import borrowed, is_transformed, owned

# A custom op takes no Python objects. A name is never used twice, even by another process, as torch
# keeps compiled graphs on disk.
_procedures: dict[str, Procedure] = {}
_with_summary: set[str] = set()
"""The calls themselves, and not their pullbacks. Their last result is only for the pullback."""
_FUNCTIONS = FunctionType, BuiltinFunctionType, MethodType, functools.partial


def _register(procedure: Procedure) -> str:
    name = f"call_{uuid.uuid4().hex}"
    _procedures[name] = procedure
    return name


@torch.library.custom_op("abstract_api::native", mutates_args=())
def _op(arrays: list[torch.Tensor], name: str) -> list[torch.Tensor]:
    procedure = _procedures[name]
    expected = procedure.outputs
    results = procedure(*map(borrowed, arrays))
    if [y.spec for y in results] != expected:
        raise UnsupportedError(
            f"{procedure.name} gives other shapes or dtypes than when it was compiled. Call "
            "torch.compiler.reset(), or pass what has changed as an argument."
        )
    return [owned(y).contiguous() for y in results]


@_op.register_fake
def _(arrays: list[torch.Tensor], name: str) -> list[torch.Tensor]:
    device = max(arrays, key=lambda x: x.ndim > 0).device
    specs = _procedures[name].outputs
    return [torch.empty(spec.shape, dtype=TO_TORCH[spec.dtype], device=device) for spec in specs]


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    arrays, ctx.procedure_name = inputs
    ctx.wanted = [x.requires_grad for x in arrays]
    summary = [output[-1].detach()] if ctx.procedure_name in _with_summary else []
    ctx.save_for_backward(*arrays, *summary)
    ctx.set_materialize_grads(False)


@functools.cache
def _pullback(name: str, wanted: Sequence[bool], given: Sequence[bool]) -> str:
    return _register(_procedures[name].pullback(wanted, given))


def _backward(ctx: Any, cotangents: Sequence[torch.Tensor | None]) -> Any:
    procedure = _procedures[ctx.procedure_name]
    pairs = zip(cotangents, procedure.floating, strict=True)
    given = [g is not None and is_floating for g, is_floating in pairs]
    name = _pullback(ctx.procedure_name, tuple(ctx.wanted), tuple(given))
    found = iter(_op([*ctx.saved_tensors, *compress(cotangents, given)], name))
    return [next(found) if flag else None for flag in ctx.wanted], None


_op.register_autograd(_backward, setup_context=_save)


class _Result:
    """Stands for one of the op's results, in the tree that the function returns."""

    def __init__(self, number: int) -> None:
        self.number = number


class _Trees:
    """Each call's tree of results, by its name. Dynamo would remember a dict as it first saw it."""


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _plan(stage: Any, f: Any, outline: Any, layouts: Any, *static: Any) -> str:
    """The name of the call's procedure, or "" if it cannot be one op.

    `outline` is the tree of arguments, with a number for each leaf. A tensor has a layout.
    """
    remaining = iter(static)
    leaves = [
        next(remaining) if x is None else torch.empty((), dtype=x[1], device=x[2]).expand(x[0])
        for x in layouts
    ]
    args, kwargs = pytree.tree_map(leaves.__getitem__, outline)
    try:
        found = stage(f, args, kwargs, [x for x in leaves if isinstance(x, torch.Tensor)])
    except (TracingError, UnsupportedError):
        return ""
    if found is None:
        return ""
    procedure, filled = found
    count = len(procedure.outputs) - 1
    tree = filled([_Result(i) for i in range(count)])
    # torch must be able to reach each result, which it cannot in a module of ours.
    if sum(isinstance(y, _Result) for y in pytree.tree_leaves(tree)) != count:
        return ""
    setattr(_Trees, name := _register(procedure), (tree,))
    _with_summary.add(name)
    return name


def call_in_graph(stage: Callable[..., Any], f: Any, args: Any, kwargs: Any) -> tuple[Any] | None:
    """A call as Dynamo sees it: its result in a tuple, or None if it has to be made `outside`."""
    # A custom op has no forward derivative, and torch would take it for zero.
    if is_transformed() or forward_ad._current_level >= 0:  # noqa: SLF001
        return None
    leaves, structure = pytree.tree_flatten((args, kwargs))
    layouts: list[Any] = []
    static, tensors = [], []
    for x in leaves:
        if isinstance(x, np.ndarray):
            x = torch.as_tensor(x)
        if isinstance(x, torch.Tensor):
            tensors.append(x)
            layouts.append((tuple([guard_scalar(n) for n in x.shape]), x.dtype, x.device))
        elif isinstance(x, _FUNCTIONS) and not _is_ours(x):
            return None
        else:
            layouts.append(None)
            static.append(guard_scalar(x) if isinstance(x, (int, float)) else x)
    # Only NumPy arrays, which Dynamo takes for tensors, would come back as the wrong kind.
    if not any(isinstance(x, torch.Tensor) for x in leaves):
        return None
    id(f)  # This has Dynamo compile again for another function.
    outline = pytree.tree_unflatten(list(range(len(leaves))), structure)
    name = _plan(stage, f, outline, tuple(layouts), *static)
    if not name:
        return None
    results = _op(tensors, name)
    return pytree.tree_map(  # type: ignore[no-any-return]
        lambda y: results[y.number] if isinstance(y, _Result) else y, getattr(_Trees, name)
    )


def _is_ours(function: Any) -> bool:
    return isinstance(function, FunctionType) and function.__module__.startswith("abstract_api")


@torch.compiler.disable(  # type: ignore[untyped-decorator,no-untyped-call]
    reason="a native function breaks the graph if it reads values, has a callback or is transformed"
)
def outside(call: Callable[..., Any], *args: Any) -> Any:
    """A call between two graphs."""
    return call(*args)
