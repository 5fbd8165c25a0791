"""Elementwise formulas of several steps, each of which CUDA runs in one launch.

A formula is written once, in torch's ops. For CUDA it is printed as C++, which torch's jiterator
compiles with NVRTC at the first use. Elsewhere, and for Inductor, its ops run one by one. Either
way 16-bit floats are computed in float32 and rounded once, and the results have the promoted dtype.
"""

from __future__ import annotations

import functools
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from abstract_torch._tracing import is_being_traced

_IN_CPP = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "truediv": "{0} / {1}",
    "neg": "-{0}",
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "gt": "{0} > {1}",
    "and_": "{0} && {1}",
    "or_": "{0} || {1}",
    "invert": "!{0}",
    "where": "{0} ? {1} : {2}",
    "isfinite": "{0} - {0} == T(0)",
    "clamp": "{0} < {1} ? {1} : {0} > {2} ? {2} : {0}",
    "sigmoid": "T(1) / (T(1) + ::exp(-{0}))",
    "abs": "::fabs({0})",
    **{name: f"::{name}({{0}})" for name in ("erfc", "exp", "exp2", "floor", "log1p", "log2")},
}
FORMULAS: dict[str, Pointwise] = {}


class Pointwise:
    """A decorator for a formula, which gives a tensor or a tuple of them."""

    def __init__(self, formula: Callable[..., Any]) -> None:
        self.name = formula.__name__.strip("_")
        self.has_failed = False
        """Whether CUDA could not compile it."""
        self.formula = formula
        FORMULAS[self.name] = self

    def __call__(self, *tensors: Tensor) -> Any:
        results = self.by_steps(tensors) if is_being_traced() else _operator()(self.name, tensors)
        return results[0] if len(results) == 1 else results

    def by_steps(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The results, from torch's own kernels."""
        dtype = functools.reduce(torch.promote_types, [x.dtype for x in tensors])
        wide = torch.promote_types(dtype, torch.float32)
        found = self.formula(*torch.broadcast_tensors(*[x.to(wide) for x in tensors]))  # type: ignore[no-untyped-call]
        return [y.to(dtype) for y in (found if isinstance(found, tuple) else [found])]

    def source(self) -> tuple[str, int]:
        """The C++, and the number of results."""
        *nodes, last = torch.fx.symbolic_trace(self.formula).graph.nodes
        results = last.args[0] if isinstance(last.args[0], tuple) else last.args
        parameters = [f"T {_spelled(node)}" for node in nodes if node.op == "placeholder"]
        lines = [
            f"auto {_spelled(node)} = "
            + _IN_CPP[getattr(node.target, "__name__", node.target)].format(
                *map(_spelled, node.args)
            )
            for node in nodes[len(parameters) :]
        ]
        parameters += [f"T& result{i}" for i in range(len(results))]
        lines += [f"result{i} = {_spelled(y)}" for i, y in enumerate(results)]
        header = f"template <typename T> void abstract_{self.name}({', '.join(parameters)})"
        return f"{header} {{ {'; '.join(lines)}; }}", len(results)

    def on_cuda(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The results, from one launch."""
        if not self.has_failed:
            try:
                found = _compiled(self)(*tensors)
                return [found] if isinstance(found, Tensor) else list(found)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                self.has_failed = True
                message = "the fused kernel %s failed, and its steps now run one by one: %.300s"
                logging.getLogger("abstract_api").warning(message, self.name, error)
        return self.by_steps(tensors)


def _spelled(value: Any) -> str:
    if isinstance(value, torch.fx.Node):
        return f"v_{value.name}"
    if math.isfinite(value):
        return f"T({float(value)!r})"
    # NVRTC has no header that names these.
    bits = "0x7fffffff" if math.isnan(value) else "0x7f800000"
    return f"T({'-' * (value < 0)}__int_as_float({bits}))"


@functools.cache
def _compiled(formula: Pointwise) -> Callable[..., Any]:
    return torch.cuda.jiterator._create_multi_output_jit_fn(*formula.source())


@functools.cache
def _library() -> torch.library.Library:
    """As an op of torch's, a formula shows in its profiles, and works on fake tensors."""
    library: Any = torch.library.Library("abstract_torch", "FRAGMENT")  # type: ignore[no-untyped-call]
    library.define("pointwise(str name, Tensor[] tensors) -> Tensor[]")
    library.impl("pointwise", lambda name, xs: FORMULAS[name].on_cuda(xs), "CUDA")
    for key in ("CompositeExplicitAutograd", "Meta"):
        library.impl("pointwise", lambda name, xs: FORMULAS[name].by_steps(xs), key)
    library.impl("pointwise", torch.library.fallthrough_kernel, "Autograd")
    return library  # type: ignore[no-any-return]


def _operator() -> Any:
    _library()
    return torch.ops.abstract_torch.pointwise.default
