"""Calling compiled code outside any transform, with as little Python around it as can be."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from abstract_api._array.tensor import Tensor
from abstract_api._array.views import locking
from abstract_api._core.default_float import default_float, maybe_double
from abstract_api._core.specs import TensorSpec, as_packed
from abstract_api._dispatch.immediate import ImmediateContext
from abstract_api._dispatch.laziness import evaluating
from abstract_api._dispatch.scope import placement
from abstract_api._support.cache import exact_key
from abstract_api._support.spans import RECORDERS, followed
from abstract_api._transforms.control.call import CALL
from abstract_api._transforms.jit.donation import DonatedHandle, run_donating
from abstract_api._transforms.jit.function import (
    TENSOR,
    TracedFunction,
    build_result,
    written_inputs,
)

_new = object.__new__


class FastCall:
    """A traced function, compiled for one device and exact specs. It takes its flat inputs."""

    def __init__(
        self,
        function: TracedFunction,
        context: ImmediateContext,
        specs: tuple[TensorSpec, ...],
        donated: Sequence[int],
        executor: str | None,
    ) -> None:
        self._function = function
        self._context = context
        self._specs = tuple(map(as_packed, CALL.resolve(specs, function.call_attrs).outputs))
        compiled = function.compile(context, specs, executor, tuple(donated))
        self._run = context.guard(evaluating(context.evaluate, compiled.consume))
        self._donated = [(i, DonatedHandle(context, specs[i], function.name)) for i in donated]
        convention: Any = function.convention
        self._structure = convention.results
        # A plain result is a tree of output tensors, with no static leaf and no assignment.
        all_tensors = all(leaf is TENSOR for leaf in convention.result_leaves)
        self._is_plain = all_tensors and not convention.written
        self._is_single = self._is_plain and self._structure.is_leaf() and len(self._specs) == 1

    def __call__(self, inputs: Sequence[Any]) -> Any:
        arrays = [x._handle.native for x in inputs]
        run = followed(self._run) if RECORDERS else self._run
        natives = run_donating(run, arrays, inputs, self._donated) if self._donated else run(arrays)
        context = self._context
        new_handle = context.handle_type
        results = []
        for native, spec in zip(natives, self._specs):  # noqa: B905 - `strict` is slow to parse
            result = _new(Tensor)
            result._view = None
            result._handle = handle = new_handle()
            handle.context = context
            handle.spec = spec
            handle.native = native
            results.append(result)
        if self._is_single:
            return results[0]
        if self._is_plain:
            return self._structure.unflatten(results)
        return build_result(self._function, [x._handle for x in results], inputs)


class _AssigningCall(FastCall):
    """For a function that assigns to its inputs. Other threads' assignments wait for it."""

    def __call__(self, inputs: Sequence[Any]) -> Any:
        with locking(written_inputs(self._function, inputs)):
            return super().__call__(inputs)


def fast_call_for(
    function: TracedFunction,
    context: ImmediateContext,
    inputs: Sequence[Tensor],
    donated: Sequence[int],
    executor: str | None,
) -> FastCall:
    """The `FastCall` for these inputs, compiled at first need. `donated` holds their positions."""
    specs = tuple([x.spec for x in inputs])
    key = FastCall, context, specs, executor, *donated
    kind = _AssigningCall if written_inputs(function, inputs) else FastCall
    found: FastCall | None = function.derived.get(key)
    return found or function.derived.put(key, kind(function, context, specs, donated, executor))


def fast_key(structure: Hashable, leaves: Sequence[Any]) -> tuple[Any, ...] | None:
    """A key that is quick to make, and the same only for calls that can share a `FastCall`.

    Equal fast keys imply equal `CacheKey`s, but for the labels. The first item is `structure`.
    It is None if a leaf is another library's array. Hashing it may raise TypeError.
    """
    key, placed = [structure, maybe_double() and default_float()], False
    for leaf in leaves:
        if type(leaf) is Tensor:
            handle = leaf._handle
            key.append(handle.context)
            key.append(handle.spec)
            placed = True
        elif type(leaf) is np.ndarray:
            key.append((np.ndarray, leaf.shape, leaf.dtype))
        elif hasattr(leaf, "__array__") and not isinstance(leaf, np.generic | type):
            return None  # The test is `is_array`, inlined for speed.
        else:
            key.append(exact_key(leaf))
    return tuple(key) if placed else (*key, placement())
