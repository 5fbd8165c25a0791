"""`cond` and `switch`: running one of several functions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from abstract_api import tree
from abstract_api._array import namespace as xp
from abstract_api._array.define.op import device_of
from abstract_api._array.define.rules import Lanes
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.consuming import Consuming
from abstract_api._core.interfaces import FUNCTION, AbstractFunction
from abstract_api._core.op_record import RegionInputs, Signature
from abstract_api._core.specs import TensorSpec, spec_of
from abstract_api._dispatch.immediate import ImmediateContext, Kernel
from abstract_api._dispatch.scope import restoring_scope
from abstract_api._transforms.autodiff.half_precision import all_widened
from abstract_api._transforms.autodiff.maybe_zero import certain, filled, without_flags
from abstract_api._transforms.base.array_arguments import call_on_tensors
from abstract_api._transforms.base.dependencies import dependencies_of, leading_to, reached_by
from abstract_api._transforms.base.devices import SPANNING, result_devices
from abstract_api._transforms.base.disable import runs_in_python
from abstract_api._transforms.base.higher_order import AnyDerivatives, Pullback, Tensors
from abstract_api._transforms.base.leaves import function_name, on_device
from abstract_api._transforms.control.define import check_alike, higher_order, inline, results_of
from abstract_api._transforms.control.subgraph_rules import (
    batch_of,
    by_lane,
    jvp_of,
    masked_lanes,
    present,
    vjp_of,
)
from abstract_api._transforms.control.subgraphs import (
    Subgraphs,
    adapted,
    check_agreement,
    check_devices,
    numeric_leaves,
    spec_of_leaf,
)
from abstract_api.errors import ArgumentError, DTypeError, ShapeError, TracingError

_T = TypeVar("_T")
PREDICATE = spec_of((), dt.bool)


@restoring_scope
def cond(
    pred: Any, true_fun: Callable[..., Any], false_fun: Callable[..., Any], *operands: Any
) -> Any:
    """`true_fun(*operands)` if the scalar `pred` is not zero, and otherwise `false_fun(*operands)`.

    Both are traced, and must return trees of the same structure, shapes and dtypes. Only one runs.
    """
    return choose("cond", ("true_fun", "false_fun"), pred, true_fun, false_fun, operands)


def choose(
    name: str,
    labels: Sequence[str],
    pred: Any,
    true_fun: Callable[..., Any],
    false_fun: Callable[..., Any],
    operands: Sequence[Any],
) -> Any:
    """`cond`, whose errors give this `name`, and these `labels` for the branches."""
    names = function_name(true_fun), function_name(false_fun)
    pred = predicate("cond: `pred`", pred)
    device = device_of([pred, *tree.leaves(operands)])
    if runs_in_python(device) and (taken := readable(pred)) is not None:
        with device:
            result = call_on_tensors(name, device, true_fun if taken else false_fun, *operands)
            leaves, structure = numeric_leaves("the result of a branch", result)
            return structure.unflatten(map(xp.asarray, leaves))  # Tensors, as the op would give.

    with Subgraphs(name, (pred, operands)) as subgraphs:
        sides = []
        for f in (true_fun, false_fun):
            with subgraphs.trace() as (subgraph, _):
                result = call_on_tensors(name, subgraph.device, f, *operands)
                sides.append((subgraph, *numeric_leaves("the result of a branch", result)))
        (if_true, first, structure), (if_false, second, other) = sides
        if structure == other:
            second = list(map(adapted, second, first))
            first = list(map(adapted, first, second))
        check_agreement(
            f"{name}: the branches",
            (f"{labels[0]} returns", first, structure),
            (f"{labels[1]} returns", second, other),
        )
        either = [a if isinstance(a, Tensor) else b for a, b in zip(first, second, strict=True)]
        functions, inputs = subgraphs.finish(
            (if_true, names[0], first), (if_false, names[1], second), beside=either
        )
    if functions[0] in SPANNING:
        pairs = zip(labels, functions, strict=True)
        found = [(f"{label} returns", SPANNING[f].outputs) for label, f in pairs]
        check_devices(f"{name}: the branches", *found)
    pred = xp.astype(on_device(pred, subgraphs.device), dt.bool, copy=False)
    outputs = COND.outputs(pred, *inputs, if_true=functions[0], if_false=functions[1])
    return structure.unflatten(outputs)


@restoring_scope
def switch(index: Any, branches: Sequence[Callable[..., _T]], *operands: Any) -> _T:
    """`branches[index](*operands)`. As in JAX, an index out of range takes the nearest branch.

    All are traced, and must return trees of the same structure, shapes and dtypes. Only one runs.
    """
    if not isinstance(branches, Sequence) or not branches:
        raise ArgumentError(f"switch: `branches` is a list of functions, not {branches!r:.80}")
    index = integer("switch: `index`", index)
    padded = [*branches, branches[0]] if len(branches) == 1 else branches

    def among(start: int, stop: int) -> Callable[..., _T]:
        if stop - start == 1:
            return padded[start]
        middle = (start + stop) // 2
        labels, halves = (
            (f"branch {start}", f"branch {middle}"),
            (among(start, middle), among(middle, stop)),
        )
        return lambda *xs: choose("switch", labels, index < middle, *halves, xs)

    return among(0, len(padded))(*operands)


def predicate(subject: str, value: Any) -> Any:
    """`value`, checked to be a scalar: a tensor, an array or a number."""
    leaves, structure = numeric_leaves(subject, value)
    if not structure.is_leaf() or not leaves:
        raise DTypeError(f"{subject} must be a scalar, not a {type(value).__name__}")
    if (spec := spec_of_leaf(leaves[0])).shape != ():
        raise ShapeError(
            f"{subject} must be a scalar, not a {spec}. Reduce it with ab.any or ab.all, or "
            "choose element by element with ab.where."
        )
    return leaves[0]


def integer(subject: str, value: Any) -> Any:
    """`value`, checked to be an integer scalar."""
    value = predicate(subject, value)
    if (dtype := spec_of_leaf(value).dtype) not in dt.INTEGRAL:
        raise DTypeError(f"{subject} must be an integer, not {dtype}")
    return value


def readable(pred: Any) -> bool | None:
    """The truth of `pred`, or None if it is traced or differs from lane to lane."""
    try:
        return bool(pred)
    except TracingError:
        return None


def _infer(
    pred: TensorSpec, *specs: TensorSpec, if_true: AbstractFunction, if_false: AbstractFunction
) -> Sequence[TensorSpec]:
    check_alike("the predicate and a bool scalar", [pred], [PREDICATE])
    results = results_of(if_true, specs)
    check_alike("the results of the branches", results, results_of(if_false, specs))
    return results


def _drive(signature: Signature, context: ImmediateContext) -> Kernel:
    def run(arrays: list[Any]) -> Any:
        # A branch is compiled only when it is taken, as the other may not fit these shapes.
        return branch("if_true" if context.to_numpy(arrays.pop(0)) else "if_false")(arrays)

    branch = functools.cache(lambda name: signature.compile_region(name, context).consume)
    return Consuming(run)


def _unrolled(pred: Tensor, *inputs: Tensor, **branches: AbstractFunction) -> Tensors | None:
    taken = readable(pred)
    if taken is None:
        return None
    return inline(*inputs, function=branches["if_true" if taken else "if_false"])


def _dependencies(by_gradient: bool, **branches: AbstractFunction) -> list[int]:
    first, second = (dependencies_of(by_gradient, function=f) for f in branches.values())
    return [(a | b) << 1 | (not by_gradient) for a, b in zip(first, second, strict=True)]


def _each_branch(
    pred: Tensor, rule: Callable[[AbstractFunction], Any], **branches: AbstractFunction
) -> Any:
    def if_true() -> Any:
        return rule(branches["if_true"])

    def if_false() -> Any:
        return rule(branches["if_false"])

    return cond(pred, if_true, if_false)


def _jvp(inputs: Tensors, tangents: AnyDerivatives, **branches: AbstractFunction) -> Any:
    needed = reached_by(_dependencies(True, **branches), present(tangents))
    seen: list[list[bool]] = []

    def rule(branch: AbstractFunction) -> Any:
        outputs, found = jvp_of(branch, inputs[1:], tangents[1:])
        seen.append(certain(found))
        return outputs, filled(found, outputs, needed, [False] * len(needed))

    outputs, found = _each_branch(inputs[0], rule, **branches)
    return outputs, without_flags(found, list(map(all, zip(*seen, strict=True))))


def _vjp(
    inputs: Tensors, wanted: Sequence[bool], **branches: AbstractFunction
) -> tuple[Tensors, Pullback]:
    def pullback(cotangents: AnyDerivatives) -> AnyDerivatives:
        needed = leading_to(_dependencies(True, **branches), present(cotangents), wanted)[1:]
        seen: list[list[bool]] = []

        def rule(branch: AbstractFunction) -> Any:
            found = vjp_of(branch, inputs[1:], cotangents, needed)
            seen.append(certain(found))
            return all_widened(filled(found, inputs[1:], needed, [False] * len(needed)))

        found = _each_branch(inputs[0], rule, **branches)
        return [None, *without_flags(found, list(map(all, zip(*seen, strict=True))))]

    return COND.outputs(*inputs, **branches), pullback


def _batch(lanes: Lanes) -> Any:
    pred, specs = lanes.inputs[0], lanes.signature.outputs
    needed = reached_by(_dependencies(False, **lanes.params), lanes.batched)
    operands = lanes._replace(inputs=lanes.inputs[1:], batched=lanes.batched[1:])
    if not lanes.batched[0]:
        return _each_branch(pred, lambda f: batch_of(f, operands, needed), **lanes.params)

    def skipped() -> Tensors:
        pairs = zip(specs, result_devices(lanes.params["if_true"], pred.device), strict=True)
        return [xp.zeros((lanes.size, *y.shape), dtype=y.dtype, device=at) for y, at in pairs]

    def side(branch: AbstractFunction, mask: Tensor) -> Any:
        def taken() -> Tensors:
            return batch_of(branch, masked_lanes(operands, mask, branch), needed)

        return cond(xp.any(mask), taken, skipped)

    results = side(lanes.params["if_true"], pred), side(lanes.params["if_false"], ~pred)
    return [by_lane(pred, a, b) for a, b in zip(*results, strict=True)]


COND = higher_order(
    "cond",
    "pred *inputs",
    {"if_true": FUNCTION, "if_false": FUNCTION},
    "if_true",
    _infer,
    driver=_drive,
    branches=True,
    regions=lambda use: dict.fromkeys(["if_true", "if_false"], RegionInputs(use.inputs[1:])),
    unrolled=_unrolled,
    value_and_jvp=_jvp,
    value_and_vjp=_vjp,
    batch=_batch,
    dependencies=_dependencies,
)
