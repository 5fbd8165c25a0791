"""`remat`: computing a function again in the backward pass, instead of keeping its values."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

from abstract_api import tree
from abstract_api._array.define.op import device_of
from abstract_api._array.define.rules import Lanes
from abstract_api._core.interfaces import FUNCTION, AbstractFunction
from abstract_api._dispatch.scope import restoring_scope
from abstract_api._transforms.base.array_arguments import call_on_tensors
from abstract_api._transforms.base.dependencies import dependencies_of, leading_to, reached_by
from abstract_api._transforms.base.disable import runs_in_python
from abstract_api._transforms.base.flat_tensors import TreeTemplate
from abstract_api._transforms.base.higher_order import AnyDerivatives, Pullback, Tensors
from abstract_api._transforms.base.leaves import function_name
from abstract_api._transforms.control.define import higher_order, inline, results_of
from abstract_api._transforms.control.subgraph_rules import batch_of, jvp_of, present, vjp_of
from abstract_api._transforms.control.subgraphs import Subgraphs

_P = ParamSpec("_P")
_R = TypeVar("_R")


def remat(f: Callable[_P, _R]) -> Callable[_P, _R]:
    """`f`, of which `grad` keeps only the inputs: it runs again in the backward pass.

    That trades time for memory. `f` is traced at each call; leaves other than arrays are static.
    """
    name = function_name(f)

    @functools.wraps(f, updated=())
    @restoring_scope
    def rematerialized(*args: _P.args, **kwargs: _P.kwargs) -> Any:
        def call(device: Any) -> Any:
            return call_on_tensors(name, device, f, *args, **kwargs)

        if runs_in_python(device := device_of(tree.leaves((args, kwargs)))):
            with device:
                return call(device)
        with Subgraphs("remat", (args, kwargs)) as subgraphs:
            with subgraphs.trace() as (subgraph, _):
                template, results = TreeTemplate.of(call(subgraph.device), subgraph.device)
            (function,), inputs = subgraphs.finish((subgraph, name, results))
        return template.filled(REMAT.run(subgraphs.device, *inputs, function=function))

    return rematerialized


def _jvp(inputs: Tensors, tangents: AnyDerivatives, *, function: AbstractFunction) -> Any:
    return remat(jvp_of)(function, inputs, tangents)


def _vjp(
    inputs: Tensors, wanted: Sequence[bool], *, function: AbstractFunction
) -> tuple[Tensors, Pullback]:
    def pullback(cotangents: AnyDerivatives) -> AnyDerivatives:
        needed = leading_to(dependencies_of(True, function=function), present(cotangents), wanted)
        return vjp_of(function, inputs, cotangents, needed)

    return REMAT.outputs(*inputs, function=function), pullback


def _batch(lanes: Lanes) -> Tensors:
    function = lanes.params["function"]
    needed = reached_by(dependencies_of(False, function=function), lanes.batched)
    return remat(batch_of)(function, lanes, needed)


REMAT = higher_order(
    "remat",
    "*inputs",
    {"function": FUNCTION},
    "function",
    lambda *specs, function: results_of(function, specs),
    decomposition=inline,
    recomputes=True,
    unrolled=inline,
    value_and_jvp=_jvp,
    value_and_vjp=_vjp,
    batch=_batch,
    dependencies=dependencies_of,
)
