"""`scan`: a loop over the first axis, which carries a state and stacks its results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from abstract_api import tree
from abstract_api._array import namespace as xp
from abstract_api._array.define.arguments import checked_count
from abstract_api._array.define.op import device_of
from abstract_api._array.define.rules import Lanes
from abstract_api._array.tensor import Tensor
from abstract_api._core.attributes import BOOL, INT, SIZE
from abstract_api._core.dims import Size, bounds, same
from abstract_api._core.interfaces import FUNCTION, AbstractFunction
from abstract_api._core.op_record import RegionInputs, Signature
from abstract_api._core.shapes import collect_equalities, unify
from abstract_api._core.specs import TensorSpec, spec_of
from abstract_api._dispatch.scope import restoring_scope
from abstract_api._transforms.autodiff.half_precision import all_widened
from abstract_api._transforms.autodiff.maybe_zero import (
    added,
    always_carried,
    certain,
    filled,
    plain,
    without_flags,
)
from abstract_api._transforms.base.dependencies import (
    dependencies_of,
    leading_to,
    looped,
    reached_by,
)
from abstract_api._transforms.base.devices import result_devices
from abstract_api._transforms.base.disable import runs_in_python
from abstract_api._transforms.base.higher_order import AnyDerivatives, MaybeZero, Pullback, Tensors
from abstract_api._transforms.base.leaves import function_name, on_device
from abstract_api._transforms.control.carry import Carry, spread_carry
from abstract_api._transforms.control.define import check_alike, higher_order, inline, results_of
from abstract_api._transforms.control.scan_driver import drive_scan
from abstract_api._transforms.control.subgraph_rules import (
    always_has_cotangent,
    always_has_tangent,
    batch_of,
    jvp_of,
    present,
    vjp_of,
)
from abstract_api._transforms.control.subgraphs import Subgraphs, numeric_leaves, spec_of_leaf
from abstract_api.errors import ArgumentError, ShapeError

_Body = Callable[[Any, Any], tuple[Any, Any]]


@restoring_scope
def scan(
    f: _Body, init: Any, xs: Any = None, length: Size | None = None, reverse: bool = False
) -> tuple[Any, Any]:
    """Run `carry, y = f(carry, x)` for each `x` along the first axis of the tree `xs`.

    Returns the last carry and the `y`s, stacked in the order of `xs`. The carry starts as `init`,
    and keeps its structure, shapes and dtypes. Without `xs`, give the `length`.
    """
    return scan_from(Carry("scan", init), f, xs, length, reverse)


def scan_from(
    carry: Carry, f: _Body, xs: Any, length: Size | None, reverse: bool = False
) -> tuple[Any, Any]:
    """`scan`, whose errors name the loop that `carry` was made for."""
    name, init = function_name(f), carry.init
    sequences, treedef = numeric_leaves("scan: `xs`", xs)
    length = _length(list(map(spec_of_leaf, sequences)), length)

    def step(value: Any, x: Tensors) -> tuple[Any, Any]:
        result = f(value, treedef.unflatten(x))
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise ArgumentError(f"scan: {name} must return a pair (carry, y), not {result!r:.80}")
        return result[0], numeric_leaves("scan: `y`", result[1])

    # With no steps, only a trace can tell the shapes of the results.
    if runs_in_python(device := device_of(tree.leaves((init, xs)))) and length:
        with device:
            tensors = [on_device(x, device) for x in sequences]
            return _in_python(step, carry, tensors, int(length), reverse)

    with Subgraphs(carry.name, (init, xs)) as subgraphs:
        body, carried, (ys, structure) = carry.trace(subgraphs, step, sequences)
        (function,), constants = subgraphs.finish(
            (body, name, [*carried, *ys]), beside=carry.leaves
        )
    carry.check_devices(function)
    device, count = subgraphs.device, len(carried)
    outputs = SCAN.run(
        device,
        *carry.tensors(device),
        *(on_device(x, device) for x in sequences),
        *constants,
        body=function,
        carries=count,
        sequences=len(sequences),
        length=length,
        reverse=reverse,
    )
    return carry.structure.unflatten(outputs[:count]), structure.unflatten(outputs[count:])


def _length(specs: Sequence[TensorSpec], length: Size | None) -> Size:
    if any(not spec.shape for spec in specs):
        raise ShapeError(f"scan: each of `xs` needs a first axis, but they are {_listed(specs)}")
    sizes = [] if length is None else [checked_count("scan", "length", length)]
    sizes += [spec.shape[0] for spec in specs]
    if not sizes:
        raise ArgumentError("scan: needs `xs` or `length`")
    with collect_equalities():  # The op records them.
        if any(unify(sizes[0], size) is None for size in sizes):
            given = "" if length is None else f" and `length` is {length}"
            raise ShapeError(f"scan: the lengths differ: `xs` are {_listed(specs)}{given}")
    return sizes[0]  # type: ignore[no-any-return]


def _listed(specs: Sequence[TensorSpec]) -> str:
    return ", ".join(map(str, specs))


def _in_python(
    step: _Body, carry: Carry, xs: Tensors, length: int, reverse: bool
) -> tuple[Any, Any]:
    device = device_of([*carry.leaves, *xs])
    values = carry.tensors(device)
    rows: list[Any] = []
    while len(rows) < length:
        at = length - 1 - len(rows) if reverse else len(rows)
        found = carry.step(lambda value: step(value, [x[at] for x in xs]), values, False)  # noqa: B023
        if found is None:
            values, rows = carry.tensors(device), []
        else:
            values, (ys, structure) = list(map(xp.asarray, found[0])), found[1]
            rows.append(structure.unflatten(map(xp.asarray, ys)))
    stacked = tree.map(lambda *ys: xp.stack(ys), *(rows[::-1] if reverse else rows))
    return carry.structure.unflatten(values), stacked


class _Loop(NamedTuple):
    """The attributes. The inputs are the carry, the sequences and then constants."""

    body: AbstractFunction
    carries: int
    sequences: int
    length: Size
    reverse: bool

    def split(self, values: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        end = self.carries + self.sequences
        return list(values[: self.carries]), list(values[self.carries : end]), list(values[end:])

    def results(self, values: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        return list(values[: self.carries]), list(values[self.carries :])

    def body_specs(self, specs: Sequence[TensorSpec]) -> tuple[TensorSpec, ...]:
        carry, xs, constants = self.split(specs)
        return (*carry, *(spec_of(x.shape[1:], x.dtype) for x in xs), *constants)

    def dependencies(self, by_gradient: bool) -> list[int]:
        each_step = dependencies_of(by_gradient, function=self.body)
        return looped(each_step, self.carries, len(self.body.input_specs))


def _infer(*specs: TensorSpec, **attrs: Any) -> Sequence[TensorSpec]:
    loop = _Loop(**attrs)
    counts = loop.carries, loop.sequences, bounds(loop.length)[1]
    if min(counts) < 0 or loop.carries + loop.sequences > len(specs):
        raise ArgumentError(f"{len(specs)} inputs cannot have these carries, sequences and length")
    carry, xs, _ = loop.split(specs)
    if any(not x.shape or unify(x.shape[0], loop.length) is None for x in xs):
        raise ShapeError(f"the length is {loop.length}, but the sequences are {_listed(xs)}")
    carried, ys = loop.results(results_of(loop.body, loop.body_specs(specs)))
    check_alike("the carries", carry, carried)
    if any(y.shape is None for y in ys):
        raise ShapeError("the results of the body need a rank")
    return [*carry, *(spec_of((loop.length, *y.shape), y.dtype) for y in ys)]


def _regions(signature: Signature) -> dict[str, RegionInputs]:
    loop = _Loop(**signature.params)
    return {"body": RegionInputs(loop.body_specs(signature.inputs), loop.carries)}


def _unrolled(*inputs: Tensor, **attrs: Any) -> Tensors:
    loop = _Loop(**attrs)
    carry, xs, constants = loop.split(inputs)

    def step(value: Tensors, x: Tensors) -> tuple[Any, Any]:
        carried, ys = loop.results(inline(*value, *x, *constants, function=loop.body))
        return carried, tree.flatten(ys)

    if same(loop.length, 0):
        specs = _infer(*(x.spec for x in inputs), **attrs)
        empty = list(zip(specs, result_devices(loop.body, device_of(inputs)), strict=True))
        ys = [xp.zeros(y.shape, dtype=y.dtype, device=at) for y, at in empty[loop.carries :]]
        return [*carry, *ys]
    return tree.leaves(_in_python(step, Carry("scan", carry), xs, int(loop.length), loop.reverse))


def _jvp(inputs: Tensors, tangents: AnyDerivatives, **attrs: Any) -> tuple[Tensors, AnyDerivatives]:
    loop = _Loop(**attrs)
    needed = reached_by(loop.dependencies(True), present(tangents))
    (carry, xs, constants), (carry_t, xs_t, constants_t) = loop.split(inputs), loop.split(tangents)

    others, carried = certain(tangents[loop.carries :]), needed[: loop.carries]
    sure = always_carried(carry_t, lambda sure: always_has_tangent(loop.body, sure + others))

    def step(state: Any, x: Any) -> Any:
        given = [*state[0], *x[0], *constants], [*state[1], *_flagged(x[1], xs_t), *constants_t]
        (carry, ys), (carry_t, ys_t) = map(loop.results, jvp_of(loop.body, *given))
        ys_t = filled(ys_t, ys, needed[loop.carries :], [True] * len(ys))
        return (carry, filled(carry_t, carry, carried, sure)), (ys, ys_t)

    init = carry, filled(carry_t, carry, carried, sure)
    (carry, carry_t), (ys, ys_t) = scan(step, init, (xs, plain(xs_t)), loop.length, loop.reverse)
    return [*carry, *ys], [*carry_t, *ys_t]


def _flagged(rows: Sequence[Any], sequences: AnyDerivatives) -> AnyDerivatives:
    """One step's rows of these derivatives, each with the flag of its whole."""
    pairs = zip(rows, sequences, strict=True)
    return [d._replace(value=row) if isinstance(d, MaybeZero) else row for row, d in pairs]


def _vjp(inputs: Tensors, wanted: Sequence[bool], **attrs: Any) -> tuple[Tensors, Pullback]:
    """The residuals are the carry before each step. The backward pass runs each step again."""
    loop = _Loop(**attrs)
    init, xs, constants = loop.split(inputs)

    def forward(carry: Tensors, x: Tensors) -> Any:
        carried, ys = loop.results(inline(*carry, *x, *constants, function=loop.body))
        return carried, (ys, carry)

    final, (ys, history) = scan(forward, init, xs, loop.length, loop.reverse)

    def pullback(cotangents: AnyDerivatives) -> AnyDerivatives:
        dependencies = loop.dependencies(True)
        varies = [*reached_by(dependencies, wanted)[: loop.carries], *wanted[loop.carries :]]
        needed = leading_to(dependencies, present(cotangents), varies)
        carry_g, ys_g = loop.results(cotangents)

        def sure_inputs(sure_carry: list[bool]) -> list[bool]:
            return always_has_cotangent(loop.body, sure_carry + certain(ys_g))

        sure = always_carried(carry_g, sure_inputs)
        carried, by_row, shared = loop.split(needed)
        handed_on, _, sure_totals = loop.split(sure_inputs(sure))

        def backward(state: Any, saved: Any) -> Any:
            (carry_g, totals), (carry, x, y_g) = state, saved
            given = [*carry_g, *_flagged(y_g, ys_g)]
            found = vjp_of(loop.body, [*carry, *x, *constants], given, needed)
            carry_g, x_g, constants_g = loop.split(found)
            pairs = zip(totals, filled(constants_g, constants, shared, sure_totals), strict=True)
            totals = [None if g is None else added(total, g) for total, g in pairs]
            state = all_widened(filled(carry_g, carry, carried, sure)), totals
            return state, filled(x_g, x, by_row, [True] * len(x))

        start = (
            all_widened(filled(carry_g, init, carried, sure)),
            all_widened(filled([None] * len(constants), constants, shared, sure_totals)),
        )
        saved = history, xs, plain(ys_g)
        (init_g, totals), xs_g = scan(backward, start, saved, loop.length, not loop.reverse)
        if bounds(loop.length)[0] > 0:
            init_g = without_flags(init_g, handed_on)
        return [*init_g, *xs_g, *totals]

    return [*final, *ys], pullback


def _batch(lanes: Lanes) -> Tensors:
    loop = _Loop(**lanes.params)
    needed = reached_by(loop.dependencies(False), lanes.batched)
    lanes = spread_carry(lanes, needed[: loop.carries])
    init, xs, constants = loop.split(lanes.inputs)

    def swapped(values: Tensors, batched: Sequence[bool]) -> Tensors:
        return [xp.moveaxis(x, 0, 1) if b else x for x, b in zip(values, batched, strict=True)]

    def step(carry: Tensors, x: Tensors) -> Any:
        given = lanes._replace(inputs=[*carry, *x, *constants])
        return loop.results(batch_of(loop.body, given, needed))

    by_step = swapped(xs, loop.split(lanes.batched)[1])
    carry, ys = scan(step, init, by_step, loop.length, loop.reverse)
    return [*carry, *swapped(ys, needed[loop.carries :])]


SCAN = higher_order(
    "scan",
    "*inputs",
    {
        "body": FUNCTION,
        "carries": INT,
        "sequences": INT,
        "length": SIZE,
        "reverse": BOOL.optional(False),
    },
    "body",
    _infer,
    driver=drive_scan,
    loops=True,
    regions=_regions,
    unrolled=_unrolled,
    value_and_jvp=_jvp,
    value_and_vjp=_vjp,
    batch=_batch,
    dependencies=lambda by_gradient, **attrs: _Loop(**attrs).dependencies(by_gradient),
)
