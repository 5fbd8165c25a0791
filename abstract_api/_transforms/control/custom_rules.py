"""What `custom_vjp` and `custom_jvp` share."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, NoReturn

from abstract_api import tree
from abstract_api._array import namespace as xp
from abstract_api._array.define.op import device_of
from abstract_api._array.tensor import Tensor
from abstract_api._core.host import is_array
from abstract_api._core.interfaces import AbstractFunction
from abstract_api._dispatch.scope import active
from abstract_api._dispatch.transform import TransformContext
from abstract_api._support.call_site import user_line
from abstract_api._transforms.base.array_arguments import assignments
from abstract_api._transforms.base.dependencies import dependencies_of
from abstract_api._transforms.base.flat_tensors import TreeTemplate
from abstract_api._transforms.base.higher_order import Tensors
from abstract_api._transforms.base.leaves import positions_of
from abstract_api._transforms.base.staging import StagingContext
from abstract_api._transforms.base.wrapping import is_differentiated
from abstract_api._transforms.batch.context import BatchContext
from abstract_api._transforms.control.subgraphs import check_agreement
from abstract_api.errors import ArgumentError, TracingError, UnsupportedError
from abstract_api.rtti import isa

# A rule usually calls the function again, so tracing the rules recurses. This limits the depth.
MAX_ORDER = 3
orders_left: ContextVar[int] = ContextVar("abstract_api.orders_left", default=MAX_ORDER)
NATIVE_CALLBACK = "native_callback"
"""The op by which a function under `ab.interop.native` calls one of the caller's."""
_closure: ContextVar[list[Tensor] | None] = ContextVar("abstract_api.closure", default=None)


def note_closure(tensors: Tensors) -> None:
    """Tell the function with rules that is running, if any, what its callback closes over."""
    if (closure := _closure.get()) is not None:
        closure += tensors


@contextmanager
def tracing_rules() -> Iterator[None]:
    """Rules that read values end this block. That matters only if the graph is differentiated."""
    token = orders_left.set(max(orders_left.get() - 1, 0))
    try:
        with suppress(TracingError, UnsupportedError):
            yield
    finally:
        orders_left.reset(token)


def _positional(name: str, fun: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any, ...]:
    """All arguments by position, defaults included, which is how the rules count them."""
    try:
        signature = inspect.signature(fun)
    except ValueError:
        signature = inspect.signature(lambda *args, **kwargs: None)
    bound = signature.bind(*args, **kwargs)
    bound.apply_defaults()
    if given := bound.kwargs.keys() & kwargs.keys():
        raise ArgumentError(
            f"{name} has a derivative of its own, whose rules cannot get {', '.join(given)}"
        )
    return bound.args


class RuleCall:
    """One call, with the function made to take and give flat lists of tensors."""

    def __init__(
        self, name: str, fun: Any, nondiff: Sequence[int], args: Any, kwargs: dict[str, Any]
    ) -> None:
        self.name, self._fun = name, fun
        args = _positional(name, fun, args, kwargs)
        self._device = device_of(tree.leaves(args))
        fixed = positions_of(self.name, "nondiff_argnums", nondiff, len(args))
        self._fixed = {i: xp.stop_gradient(args[i]) for i in sorted(fixed)}
        self._varied = tuple(arg for i, arg in enumerate(args) if i not in fixed)
        self._arguments, self.inputs = TreeTemplate.of(self._varied, self._device)
        self._outputs: Tensors | None = None

    def _apply(self, f: Callable[..., Any], inputs: Tensors) -> Any:
        args = list(self._arguments.filled(inputs))
        for position, value in self._fixed.items():
            args.insert(position, value)
        closure: list[Tensor] = []
        token = _closure.set(closure)
        try:
            with assignments(self.name, list(filter(is_array, tree.leaves(self._varied))), inputs):
                result = f(*args)
        finally:
            _closure.reset(token)
        if any(map(is_differentiated, closure)):  # As in `closure_dependencies`.
            tensors = [y for y in tree.leaves(result) if isinstance(y, Tensor)]
            if not any(map(is_differentiated, tensors)):
                refuse_closure(self.name)
        return result

    def primal(self, *inputs: Tensor) -> Tensors:
        self.results, self._outputs = TreeTemplate.of(
            self._apply(self._fun, inputs), self._device, numbers=True
        )
        return self._outputs

    def results_of_rule(self, rule: str, result: Any) -> Tensors:
        """The tensors in the result that a rule gives, which must be like the function's."""
        results, outputs = TreeTemplate.of(result, self._device, numbers=True)
        if self._outputs is not None:
            check_agreement(
                f"{self.name} and its {rule}",
                ("it returns", *tree.flatten(self.results.filled(self._outputs))),
                (f"{rule} returns", *tree.flatten(results.filled(outputs))),
            )
        self.results = results
        return outputs


def transform_for_rules(inputs: Tensors) -> tuple[TransformContext | None, list[TransformContext]]:
    """The innermost transform that needs the rules, and those inside it."""
    handles = [x.handle for x in inputs]
    transform, passed = active(), []
    while transform is not None and not isa(transform, StagingContext):
        if isa(transform, BatchContext) or any(map(transform.owns, handles)):
            break
        passed.append(transform)
        transform = transform.parent
    return transform, passed


def refuse_closure(name: str) -> NoReturn:
    raise UnsupportedError(
        f"{user_line()}: {name} uses an outer tensor that is being differentiated, and its "
        "rules give no derivative for that. Pass it as an argument. If it is one that a "
        "callback closes over, ab.interop.closure_convert makes it so."
    )


def closure_dependencies(function: AbstractFunction) -> Sequence[int]:
    """For each output of a function that has rules, the inputs that it owes a derivative."""
    # A caller cannot know that a solver only compares its callback's results, as bisection does.
    return dependencies_of(NATIVE_CALLBACK not in function.op_types, function=function)


def rule_dependencies(
    by_gradient: bool, *, function: AbstractFunction, arguments: int, **_: Any
) -> Any:
    if not by_gradient:
        return [(1 << len(function.input_specs)) - 1] * len(function.output_specs)
    # The rules may give a gradient to any argument, whatever the function does with it.
    return [own | (1 << arguments) - 1 for own in closure_dependencies(function)]
