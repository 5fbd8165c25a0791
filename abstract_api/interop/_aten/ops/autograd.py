"""A `torch.autograd.Function`, as a `custom_vjp` or as a refusal to differentiate."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from abstract_api._array import namespace as xp
from abstract_api._array.tensor import Tensor
from abstract_api._transforms.control.custom_vjp import custom_vjp
from abstract_api.errors import ArgumentError, UnsupportedError
from abstract_api.interop._aten.ops.table import OPS


def _named(name: str) -> custom_vjp[Any]:
    """A function that gives its first argument."""

    def first(results: Any, *_: Any) -> Any:
        return results

    first.__name__ = first.__qualname__ = name
    return custom_vjp(first)


def without_gradient(name: str, reason: str, results: Any, *inputs: Tensor) -> Any:
    """`results`. Differentiating them, or these inputs through them, raises."""
    try:
        return _named(name)(results, *inputs)
    except (ArgumentError, UnsupportedError):
        raise UnsupportedError(f"cannot differentiate {name}: {reason}") from None


def without_backward(name: str, result: Any, *inputs: Tensor) -> Any:
    reason = (
        "an ExportedProgram has only the forward of a torch.autograd.Function. Import the module "
        "itself, with the class defined outside its forward."
    )
    return without_gradient(name, reason, result, *inputs)


def with_backward(
    name: str,
    results: Sequence[Tensor],
    inputs: Sequence[Tensor],
    residuals: Sequence[Any],
    rule: Callable[..., list[Tensor]] | None,
) -> Any:
    """`results`, whose cotangents `rule(*residuals, *cotangents)` turns into those of `inputs`."""
    results = list(map(xp.stop_gradient, results))
    if rule is None:
        reason = "torch.export could not trace its backward. Write that in plain ops on tensors."
        return without_gradient(name, reason, results, *inputs)
    places = [i for i, x in enumerate(residuals) if isinstance(x, Tensor)]
    numbers = [None if i in places else x for i, x in enumerate(residuals)]

    def backward(tensors: list[Tensor], cotangents: list[Tensor]) -> tuple[Any, ...]:
        saved = dict(enumerate(numbers)) | dict(zip(places, tensors, strict=True))
        return None, rule(*saved.values(), *cotangents), None

    function = _named(name)
    function.defvjp(lambda results, _, tensors: (results, tensors), backward)
    return function(results, list(inputs), [residuals[i] for i in places])


OPS["autograd.with_backward"] = with_backward
OPS["autograd.without_backward"] = without_backward
