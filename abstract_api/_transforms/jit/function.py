"""Calling a finished graph as a Python function, on trees of tensors."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from abstract_api._array.define.op import wrap
from abstract_api._array.tensor import Tensor, note_set_items, rebind, view_of
from abstract_api._array.views import bases_of, locking
from abstract_api._core.dims import Dim, substitute
from abstract_api._core.interfaces import AbstractContext, AbstractFunction, AbstractTensorHandle
from abstract_api._core.shapes import collect_equalities
from abstract_api._core.specs import TensorSpec, bind_dimensions
from abstract_api._dispatch.scope import Scope, active, dispatch, placement, restoring_scope
from abstract_api._plugins.registry import read_function
from abstract_api._support.cache import exact_key
from abstract_api._support.locks import cached_property
from abstract_api._transforms.base.array_arguments import assignments
from abstract_api._transforms.base.leaves import Array, array_for, common_device, on_device
from abstract_api._transforms.base.naming import distinct
from abstract_api._transforms.control.call import CALL
from abstract_api._transforms.jit.saved_tree import Outline
from abstract_api.errors import ArgumentError

if TYPE_CHECKING:
    from optree import PyTreeSpec

TENSOR: Any = type("Placeholder", (), {"__repr__": lambda self: "<tensor>"})()
"""In a `Convention`, a leaf that is an input or an output of the graph. All others are static."""


@dataclass(frozen=True)
class Convention:
    """How Python arguments and results map to a graph's flat inputs and outputs."""

    arguments: PyTreeSpec | Outline
    argument_leaves: tuple[Any, ...]
    results: PyTreeSpec | Outline
    result_leaves: tuple[Any, ...]
    written: tuple[int, ...]
    """The inputs that the function assigns to. Their new values are its last outputs."""
    sets_items: tuple[int, ...] | None = None
    """The arguments whose items it assigns to. None if that may be any of `written`."""


class TracedFunction(AbstractFunction):
    """A function that can be called from Python.

    One from `ab.trace` takes and returns the trees that it was traced with. One that was built by
    hand takes a tensor for each parameter, and returns its one output, or else a tuple.
    """

    def __init__(
        self, name: str, input_specs: tuple[TensorSpec, ...], output_specs: tuple[TensorSpec, ...]
    ) -> None:
        super().__init__(name, input_specs, output_specs)
        self.convention: Convention | None = None
        self.call_attrs = CALL.bind({"function": self})

    @property
    def input_names(self) -> tuple[str, ...]:
        return self._names[: len(self.input_specs)]

    @property
    def output_names(self) -> tuple[str, ...]:
        return self._names[len(self.input_specs) :]

    @cached_property
    def _names(self) -> tuple[str, ...]:
        count = len(self.output_specs)
        outputs = ["output"] if count == 1 else [f"output.{i}" for i in range(count)]
        return *(f"input.{i}" for i in range(len(self.input_specs))), *outputs

    def set_names(self, names: Iterable[str]) -> None:
        """Name the inputs, and then the outputs. A repeated name gets a number."""
        self._names = tuple(distinct(names))

    @restoring_scope
    def __call__(self, *args: Any) -> Any:
        leaves = self._array_leaves(args)
        arrays = [
            array_for(leaf, spec) for leaf, spec in zip(leaves, self.input_specs, strict=True)
        ]
        if assigns_to_alias(self, arrays):
            raise ArgumentError(
                f"{self.name} assigns to an argument that it was given twice, or that is a slice "
                "of another tensor. It was traced with separate ones. Use ab.jit, or pass a copy."
            )
        device = common_device(self.name, arrays) or placement()
        tensors = [on_device(array, device) for array in arrays]
        with assignments(self.name, leaves, tensors):
            return run_flat(self, tensors, device)

    def _array_leaves(self, args: tuple[Any, ...]) -> Sequence[Any]:
        convention = self.convention
        count = convention.arguments.num_children if convention else len(self.input_specs)
        if len(args) != count:
            raise ArgumentError(
                f"{self.name} takes {count} argument{'s' * (count != 1)}, not {len(args)}"
            )
        if convention is None:
            return args
        try:
            leaves: list[Any] = convention.arguments.flatten_up_to(args)  # type: ignore[arg-type]
        except ValueError as error:
            raise ArgumentError(f"{self.name} was traced with other trees: {error}") from None
        pairs = list(zip(leaves, convention.argument_leaves, strict=True))
        for leaf, traced in pairs:
            if traced is not TENSOR and leaf is not traced and exact_key(leaf) != exact_key(traced):
                raise ArgumentError(
                    f"{self.name} was traced with the static argument {traced!r:.80}, not "
                    f"{leaf!r:.80}. Trace with a TensorSpec in its place to let it vary."
                )
        return [leaf for leaf, traced in pairs if traced is TENSOR]


def load_function(path: str | os.PathLike[str], /) -> AbstractFunction:
    """The function that `fn.save(path)` wrote. It runs on any backend.

    Nothing in the file is run or imported. A file that is damaged, of a newer version or past the
    limits of the format raises `FormatError`.
    """
    return read_function(path)[0]


def run_flat(function: TracedFunction, tensors: Sequence[Tensor], device: AbstractContext) -> Any:
    """Call `function` on its flat inputs as a `call` op, which the current transform sees."""
    if written := written_inputs(function, tensors):
        with locking(written):
            return _dispatch(function, tensors, device)
    return _dispatch(function, tensors, device)


def _dispatch(function: TracedFunction, tensors: Sequence[Tensor], device: AbstractContext) -> Any:
    inputs = tuple([x.handle for x in tensors])
    if inputs:
        outputs = dispatch(CALL, inputs, function.call_attrs)
    else:
        with Scope(active(), device):
            outputs = dispatch(CALL, inputs, function.call_attrs)
    return build_result(function, outputs, tensors)


def build_result(
    function: TracedFunction, outputs: Sequence[AbstractTensorHandle], inputs: Sequence[Tensor]
) -> Any:
    """The tree that the flat `outputs` stand for. The last of them are assigned to `inputs`."""
    convention = function.convention
    if convention is None:
        return wrap(outputs[0]) if len(outputs) == 1 else tuple(map(wrap, outputs))

    remaining = iter(outputs)
    leaves = [
        wrap(next(remaining)) if leaf is TENSOR else _static_result(function, leaf, inputs)
        for leaf in convention.result_leaves
    ]
    for position, handle in zip(convention.written, remaining, strict=True):
        rebind(inputs[position], handle)
    for x in _with_set_items(convention, inputs) if convention.written else ():
        note_set_items(x)  # An enclosing trace records it in its own convention.
    return convention.results.unflatten(leaves)


def _static_result(function: TracedFunction, leaf: Any, inputs: Sequence[Tensor]) -> Any:
    if not isinstance(leaf, Dim):
        return leaf.copy() if isinstance(leaf, np.ndarray) else leaf
    with collect_equalities():  # The call has recorded them already.
        sizes = bind_dimensions(function.input_specs, [x.spec for x in inputs])
    return substitute(leaf, sizes)


def written_inputs(function: TracedFunction, inputs: Sequence[Array]) -> list[Tensor]:
    """The tensors among `inputs` that the graph assigns to."""
    positions = function.convention.written if function.convention else ()
    return [x for i in positions if isinstance(x := inputs[i], Tensor)]


def assigns_to_alias(function: TracedFunction, inputs: Sequence[Array]) -> bool:
    """Whether an assignment to an input would reach another input, or the base of a view."""
    convention = function.convention
    if convention is None or not convention.written:
        return False
    if any(bases_of(x) for x in _with_set_items(convention, inputs) if view_of(x)):
        return True
    transform = active()
    identities = [
        id(transform.original(x) if transform and isinstance(x, Tensor) else x) for x in inputs
    ]
    return any(identities.count(identities[i]) > 1 for i in convention.written)


def _with_set_items(convention: Convention, inputs: Sequence[Array]) -> list[Tensor]:
    positions = convention.written if convention.sets_items is None else convention.sets_items
    return [x for i in positions if isinstance(x := inputs[i], Tensor)]
