"""One call of a native function: from the caller's arrays to tensors, and back."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

from abstract_api._array import namespace as xp
from abstract_api._array.conversion import move
from abstract_api._array.tensor import Tensor
from abstract_api._core.default_float import default_dtype, default_float
from abstract_api._core.hidden_arrays import refuse_hidden_arrays
from abstract_api._core.interfaces import AbstractContext, devices_in
from abstract_api._dispatch.scope import Scope, active
from abstract_api._foreign.framework import Framework
from abstract_api._foreign.narrowing import narrowed
from abstract_api._foreign.procedure import Procedure, Traced, staged
from abstract_api._support import pytrees
from abstract_api._transforms.base.disable import DISABLED, disable_jit
from abstract_api._transforms.base.flat_tensors import TreeTemplate
from abstract_api._transforms.base.higher_order import Tensors
from abstract_api._transforms.base.leaves import function_name
from abstract_api.errors import Error, TracingError, UnsupportedError
from abstract_api.interop._native.callbacks import (
    IN_OUR_CODE,
    Callback,
    Caller,
    Restart,
    in_our_code,
)
from abstract_api.interop._native.frameworks import framework_of, is_native
from abstract_api.interop._native.reruns import Rerun, Summarized
from abstract_api.interop._native.trees import flatten

Homes = dict[AbstractContext, AbstractContext]
"""For a caller's device, where the tensors that the function closes over have turned out to be."""


class Call:
    """A call of `f` on the tree `(args, kwargs)`, given as its leaves and its structure.

    `callbacks` flags the leaves that are functions of the framework's arrays.
    """

    results: TreeTemplate
    plain_results: list[str]
    """The numbers and strings among the results, as text."""

    def __init__(
        self,
        f: Callable[..., Any],
        leaves: Sequence[Any],
        structure: pytrees.PyTreeSpec,
        callbacks: Sequence[bool],
    ) -> None:
        self._f, self.name, self._floats = f, function_name(f), default_float()
        self._is_native = list(map(is_native, leaves))
        # A procedure may outlive the call, and must not keep the caller's tracers.
        self._leaves = [
            None if flag else Tensor(x.handle) if isinstance(x, Tensor) else x
            for x, flag in zip(leaves, self._is_native, strict=True)
        ]
        self._structure, self._callbacks = structure, callbacks

    def run(self, framework: Framework, arrays: Sequence[Any], homes: Homes) -> Any:
        """What `f` returns, with the framework's arrays."""
        caller = Caller(framework, any(map(framework.is_followed, arrays)))
        try:
            with framework.entered():
                outputs = _settled(caller, homes, functools.partial(self._attempt, caller, arrays))
        finally:
            caller.has_returned = True
        return self.results.filled(outputs)

    def _attempt(
        self, caller: Caller, given: Sequence[Any], home: AbstractContext
    ) -> Sequence[Any]:
        framework = caller.framework
        if not caller.is_followed:
            inputs = [
                framework.tensor(x) if framework_of(x) else _from_host(framework, x) for x in given
            ]
            return [framework.array(y) for y in self.in_python(caller, home, inputs)]
        arrays = [
            x if framework_of(x) else framework.array(_from_host(framework, x)) for x in given
        ]
        arrays += caller.captured
        return framework.call(
            self._procedure(caller, list(map(framework.spec, arrays)), home), arrays
        )

    def _procedure(self, caller: Caller, specs: Sequence[Any], home: AbstractContext) -> Procedure:
        """The function as a graph, if the framework wants one and it reads no values."""
        device = caller.framework.device
        # Inside a callback that is being recorded, it will be run on other values too.
        is_nested = IN_OUR_CODE.get() is not None
        if caller.framework.prefers_graphs and (is_nested or not DISABLED.get()):
            try:
                return self.traced(caller, specs, home)
            except (TracingError, UnsupportedError) as error:
                if devices_in(error):
                    raise
        kind = Procedure if is_nested else Rerun
        return kind(self.name, lambda *xs: self.in_python(caller, home, xs), specs, device)

    def traced(self, caller: Caller, specs: Sequence[Any], home: AbstractContext) -> Procedure:
        """The function as a graph, which belongs to no device and so can run on the caller's."""
        leaves = self._leaves_on(home)
        graph, captured = staged(
            self.name, lambda *xs: self._evaluate(caller, leaves, xs), specs, home
        )
        return Traced(graph, captured, caller.framework.device)

    def _leaves_on(self, home: AbstractContext) -> list[Any]:
        with Scope(None, home):
            return [move(x, home) if isinstance(x, Tensor) else x for x in self._leaves]

    def in_python(self, caller: Caller, home: AbstractContext, inputs: Tensors) -> Tensors:
        # Loops then give a callback values, and no compiled code keeps one that has since changed.
        unrolled = disable_jit() if any(self._callbacks) else contextlib.nullcontext()
        leaves = self._leaves_on(home)
        with unrolled, Scope(active(), home):
            outputs = self._evaluate(caller, leaves, [move(x, home) for x in inputs])
            return [move(y, caller.framework.device) for y in outputs]

    def _evaluate(self, caller: Caller, leaves: Sequence[Any], inputs: Tensors) -> Tensors:
        """The tensors that `f` returns. `inputs` stand for the arguments, and then the captured."""
        remaining, captured = iter(inputs), inputs[sum(self._is_native) :]
        given: Any = self._structure.unflatten(
            next(remaining) if is_array else Callback(x, caller, captured) if is_callback else x
            for x, is_array, is_callback in zip(
                leaves, self._is_native, self._callbacks, strict=True
            )
        )
        with in_our_code(True), default_dtype(self._floats):
            found, structure = flatten(self._f(*given[0], **given[1]))
        found = [y.__wrapped__ if isinstance(y, Callback) else y for y in found]
        found = [xp.asarray(y) if is_native(y) else y for y in found]
        refuse_hidden_arrays(f"the result of {self.name}", (y for y in found if not callable(y)))
        self.results = TreeTemplate(structure, found)
        self.plain_results = [repr(y) for y in found if isinstance(y, int | float | str)]
        dtype_for = caller.framework.dtype
        return [narrowed(y, dtype_for(y.dtype)) for y in found if isinstance(y, Tensor)]


def for_later(
    new_call: Callable[[], Call], framework: Framework, arrays: Sequence[Any]
) -> tuple[Procedure, Callable[[Sequence[Any]], Any]]:
    """A procedure for arrays like these, and a function that puts its results into their tree.

    Each run is a `new_call`, and so sees the other arguments as they are by then. The last result
    is a summary that is not in the tree. The pullback takes it after the inputs.
    """
    homes: Homes = {}
    first, caller = new_call(), Caller(framework, True)
    specs = list(map(framework.spec, arrays))
    outputs = _settled(caller, homes, functools.partial(first.traced, caller, specs)).outputs

    def run(*inputs: Tensor) -> Any:
        call = new_call()
        results = _settled(caller, homes, lambda home: call.in_python(caller, home, inputs))
        if call.plain_results != first.plain_results:
            raise UnsupportedError(
                f"{call.name} returns other numbers or strings than when it was compiled. Return "
                "tensors, or pass what has changed as an argument."
            )
        return results

    procedure = Procedure(first.name, run, specs, framework.device, lambda: outputs)
    return Summarized(procedure), first.results.filled


def _settled(caller: Caller, homes: Homes, attempt: Callable[[AbstractContext], Any]) -> Any:
    """`attempt(home)`, again and again while it finds out what the call needs."""
    tried: list[AbstractContext] = []
    while True:
        device = caller.framework.device
        home = homes.get(device, device)
        try:
            return attempt(home)
        except Restart:
            continue
        except Error as error:
            # The function closes over tensors of another device, so its Python has to run there.
            tried.append(home)
            others = [each for each in devices_in(error) if each not in tried]
            if not others:
                homes.pop(device, None)
                raise
            homes[device] = others[0]


def _from_host(framework: Framework, array: Any) -> Tensor:
    x = xp.asarray(array, device=framework.device)
    return narrowed(x, framework.dtype(x.dtype))
