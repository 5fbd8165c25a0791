"""`trace` and `infer_shapes`: running a Python function once, on tensors that have no values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from abstract_api import tree
from abstract_api._array.define.op import wrap, wrap_all
from abstract_api._array.tensor import Tensor, has_set_items, stored_handle
from abstract_api._core.dims import Dim, namesake, per_part, substitute, symbols
from abstract_api._core.interfaces import AbstractContext, AbstractFunction, AbstractTensorHandle
from abstract_api._core.specs import TensorSpec
from abstract_api._dispatch.scope import restoring_scope
from abstract_api._support import pytrees
from abstract_api._support.call_site import user_line
from abstract_api._support.counters import TRACES
from abstract_api._support.spans import span
from abstract_api._transforms.base.devices import devices_of_leaves, first_device
from abstract_api._transforms.base.leaves import (
    as_array,
    function_name,
    spec_of_array,
)
from abstract_api._transforms.base.naming import argument_names, leaf_names
from abstract_api._transforms.base.staging import StagingContext
from abstract_api._transforms.jit.function import TENSOR, Convention, TracedFunction
from abstract_api.errors import TracingError
from abstract_api.rtti import cast


@restoring_scope
def trace(f: Callable[..., Any], /, *specs_or_examples: Any) -> AbstractFunction:
    """Record `f` as a function that runs on any backend.

    Each argument is a tree. A `TensorSpec`, a tensor or an array in it becomes an input; any other
    leaf is fixed. Tensors that `f` finds elsewhere are stored as constants.
    """
    leaves, structure = pytrees.flatten_as_written(specs_or_examples)
    specs, device = _specs_and_device("trace", leaves)
    # An example's size may differ between the parts of a parallel context. Trace for any size.
    specs = _with_symbols_replaced(specs, lambda size: Dim() if per_part(size) else size)
    staging = StagingContext(device, snapshot=True)
    function = record(staging, function_name(f), lambda args: f(*args), structure, leaves, specs)
    function.set_names(_names(f, function.convention))
    return function


@restoring_scope
def infer_shapes(f: Callable[..., Any], /, *specs: Any) -> Any:
    """What `f` returns, with a `TensorSpec` for each tensor. No kernel runs, and nothing changes.

    The arguments are as for `trace`. A size that depends on an unnamed one is None.
    """
    function_name(f)
    leaves, structure = pytrees.flatten_as_written(specs)
    declared, device = _specs_and_device("infer_shapes", leaves)
    unnamed: set[Dim] = set()
    with StagingContext(device, may_span=True).running() as staging:
        staging.graph.borrowed = set() if staging.parent else None
        for i, (spec, at) in enumerate(zip(declared, devices_of_leaves(leaves), strict=True)):
            if spec is not None:
                leaves[i] = wrap(staging.parameter(spec, at))
                pairs = zip(spec.shape or (), leaves[i].spec.shape or (), strict=True)
                unnamed.update(actual for size, actual in pairs if size is None)
        result = f(*structure.unflatten(leaves))

    def known(x: Tensor) -> TensorSpec:
        shape = x.spec.shape
        return TensorSpec(shape and [None if symbols(n) & unnamed else n for n in shape], x.dtype)

    return tree.map(lambda leaf: known(leaf) if isinstance(leaf, Tensor) else leaf, result)


def _specs_and_device(
    subject: str, leaves: Sequence[Any]
) -> tuple[list[TensorSpec | None], AbstractContext | None]:
    """A spec for each leaf that is an array or a spec, and the device of any tensors."""
    arrays = list(map(as_array, leaves))
    specs = [
        leaf if isinstance(leaf, TensorSpec) else None if array is None else spec_of_array(array)
        for leaf, array in zip(leaves, arrays, strict=True)
    ]
    return specs, first_device(subject, arrays)


def _with_symbols_replaced(
    specs: Sequence[TensorSpec | None], replace: Callable[[Dim], Dim]
) -> list[TensorSpec | None]:
    sizes = {s: replace(s) for s in symbols(tuple(spec.shape for spec in specs if spec))}
    return [spec and TensorSpec(substitute(spec.shape, sizes), spec.dtype) for spec in specs]


def _names(f: Callable[..., Any], convention: Any) -> list[str]:
    """Names for the flat inputs and then the outputs of `f`, which has just been recorded."""
    arguments = convention.arguments.children()
    trees = zip(argument_names(f, len(arguments)), arguments, strict=True)
    paths = [path for root, structure in trees for path in leaf_names(root, structure)]
    inputs = [p for p, x in zip(paths, convention.argument_leaves, strict=True) if x is TENSOR]
    paths = leaf_names("output", convention.results)
    outputs = [p for p, x in zip(paths, convention.result_leaves, strict=True) if x is TENSOR]
    return [*inputs, *outputs, *(f"{inputs[i]}.assigned" for i in convention.written)]


def record(
    staging: StagingContext,
    name: str,
    call: Callable[[Any], Any],
    structure: pytrees.PyTreeSpec,
    leaves: Sequence[Any],
    specs: Sequence[TensorSpec | None],
) -> TracedFunction:
    """Trace `call` on the tree of `leaves`, with a parameter in place of each that has a spec.

    The graph's inputs are those parameters and then the captured tensors. Its outputs are the
    tensors in the result, and then the new values of the inputs that were assigned to.
    """
    if staging.parent is not None:
        # An enclosing trace may use the same names for its sizes, which must not pass for ours.
        specs = _with_symbols_replaced(specs, namesake)
    template = tuple(x if spec is None else TENSOR for x, spec in zip(leaves, specs, strict=True))
    TRACES.add(1, name)
    with span(name, "trace"), staging.running():
        pairs = zip(specs, devices_of_leaves(leaves), strict=True)
        parameters = [staging.parameter(spec, device) for spec, device in pairs if spec is not None]
        inputs = wrap_all(parameters)
        remaining = iter(inputs)
        arguments = structure.unflatten([next(remaining) if x is TENSOR else x for x in template])
        results, result_structure = pytrees.flatten_as_written(call(arguments))
        outputs = [x.handle for x in results if isinstance(x, Tensor)]
        written = _assigned_inputs(staging, name, inputs, parameters)
        function = cast(staging.finish([*outputs, *written.values()], name), TracedFunction)

    result_leaves = tuple(TENSOR if isinstance(x, Tensor) else x for x in results)
    sets_items = tuple(i for i, x in enumerate(inputs) if has_set_items(x))
    function.convention = Convention(
        structure, template, result_structure, result_leaves, tuple(written), sets_items
    )
    return function


def _assigned_inputs(
    staging: StagingContext, name: str, inputs: list[Tensor], parameters: Sequence[object]
) -> dict[int, AbstractTensorHandle]:
    """The new value of each argument or captured tensor that was assigned to, by its position."""
    written = {i: h for i, h in enumerate(map(stored_handle, inputs)) if h is not parameters[i]}
    captured = {id(x): i for i, x in enumerate(staging.captured, len(inputs))}
    for key, (tensor, handle) in staging.assigned.items():
        if key not in captured:
            raise TracingError(
                f"{user_line()}: {name} assigns to an outer {tensor.spec}, which "
                "ab.trace stores as a constant. Pass it as an argument, or use ab.jit."
            )
        written[captured[key]] = handle
    return written
