"""`trace`: running a Python function once, to record it as a graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from abstract_api._array.define.op import wrap
from abstract_api._array.tensor import Tensor, has_set_items, stored_handle
from abstract_api._core.dims import Dim, namesake, per_part, substitute, symbols
from abstract_api._core.interfaces import AbstractFunction
from abstract_api._core.specs import TensorSpec
from abstract_api._dispatch.scope import placement, restoring_scope
from abstract_api._support import pytrees
from abstract_api._support.call_site import user_line
from abstract_api._support.counters import TRACES
from abstract_api._support.spans import span
from abstract_api._transforms.base.leaves import (
    as_array,
    common_device,
    function_name,
    spec_of_array,
)
from abstract_api._transforms.base.naming import argument_names, leaf_names
from abstract_api._transforms.base.staging import StagingContext
from abstract_api._transforms.jit.function import TENSOR, Convention, TracedFunction
from abstract_api.errors import TracingError
from abstract_api.rtti import cast

if TYPE_CHECKING:
    from optree import PyTreeSpec


@restoring_scope
def trace(f: Callable[..., Any], /, *specs_or_examples: Any) -> AbstractFunction:
    """Record `f` as a function that runs on any backend.

    Each argument is a tree. A `TensorSpec`, a tensor or an array in it becomes an input; any other
    leaf is fixed. Tensors that `f` finds elsewhere are stored as constants.
    """
    leaves, structure = pytrees.flatten_as_written(specs_or_examples)
    arrays = list(map(as_array, leaves))
    specs = [
        leaf if isinstance(leaf, TensorSpec) else None if array is None else spec_of_array(array)
        for leaf, array in zip(leaves, arrays, strict=True)
    ]
    # The function is for any sizes, and not only for those that an example's parts have.
    varying = [s for s in symbols(tuple(spec.shape for spec in specs if spec)) if per_part(s)]
    specs = _with_sizes(specs, {symbol: Dim() for symbol in varying})
    device = common_device("trace", arrays)
    staging = StagingContext(device or placement(), settled=device is not None, snapshot=True)
    function = record(staging, function_name(f), lambda args: f(*args), structure, leaves, specs)
    function.set_names(_names(f, function.convention))
    return function


def _with_sizes(
    specs: Sequence[TensorSpec | None], sizes: dict[Dim, Dim]
) -> list[TensorSpec | None]:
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
    structure: PyTreeSpec,
    leaves: Sequence[Any],
    specs: Sequence[TensorSpec | None],
) -> TracedFunction:
    """Trace `call` on the tree of `leaves`, with a parameter in place of each that has a spec."""
    if staging.parent is not None:
        # An enclosing trace may use the same names, and its sizes must not pass for ours.
        fresh = {s: namesake(s) for s in symbols(tuple(spec.shape for spec in specs if spec))}
        specs = _with_sizes(specs, fresh)
    TRACES.add(1, name)
    with span(name, "trace"), staging.running():
        parameters = [staging.graph.add_parameter(spec) for spec in specs if spec is not None]
        inputs = list(map(wrap, parameters))
        template = tuple(
            x if spec is None else TENSOR for x, spec in zip(leaves, specs, strict=True)
        )
        remaining = iter(inputs)
        result = call(
            structure.unflatten([next(remaining) if x is TENSOR else x for x in template])
        )

        results, result_structure = pytrees.flatten_as_written(result)
        outputs = [x.handle for x in results if isinstance(x, Tensor)]
        written = {
            i: stored_handle(x)
            for i, x in enumerate(inputs)
            if stored_handle(x) is not parameters[i]
        }
        hidden = {id(x): i for i, x in enumerate(staging.captured, len(inputs))}
        for key, (tensor, handle) in staging.assigned.items():
            if key not in hidden:
                raise TracingError(
                    f"{user_line()}: {name} assigns to an outer {tensor.spec}, which "
                    "ab.trace stores as a constant. Pass it as an argument, or use ab.jit."
                )
            written[hidden[key]] = handle
        function = cast(staging.graph.finalize([*outputs, *written.values()], name), TracedFunction)

    result_leaves = tuple(TENSOR if isinstance(x, Tensor) else x for x in results)
    sets_items = tuple(i for i, x in enumerate(inputs) if has_set_items(x))
    function.convention = Convention(
        structure, template, result_structure, result_leaves, tuple(written), sets_items
    )
    return function
