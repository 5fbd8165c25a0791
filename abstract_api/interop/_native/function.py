"""`native`, the decorator."""

from __future__ import annotations

import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from abstract_api._array.tensor import Tensor
from abstract_api._dispatch.scope import active, restoring_scope
from abstract_api._foreign.framework import Framework
from abstract_api._plugins import registry
from abstract_api._support import pytrees
from abstract_api._transforms.base.leaves import function_name
from abstract_api.interop._native.call import Call, Homes, for_later
from abstract_api.interop._native.callbacks import IN_OUR_CODE
from abstract_api.interop._native.frameworks import common_framework, is_native

_NATIVE_FUNCTIONS: weakref.WeakSet[Callable[..., Any]] = weakref.WeakSet()


def native(f: Callable[..., Any], /) -> Callable[..., Any]:
    """`f`, as a function that takes and returns the caller's arrays: NumPy's, torch's or JAX's.

    Arguments and results are trees. The caller's own transforms work on it, such as `jax.jit`,
    `torch.func.vmap` and autograd, and use the derivative rules of `f`. An argument that is a
    function is taken to be written in the caller's framework, and `f` calls it with tensors.

    Given only tensors, or inside another native function or one of our transforms, it is just `f`.
    """
    name = function_name(f)
    homes: Homes = {}

    @restoring_scope
    def call(*args: Any, **kwargs: Any) -> Any:
        if IN_OUR_CODE.get() or active() is not None:
            return f(*args, **kwargs)
        leaves, structure = pytrees.flatten_as_written((args, kwargs))
        framework = common_framework(name, leaves)
        if framework is None:
            if any(isinstance(x, Tensor) for x in leaves) and not any(map(is_native, leaves)):
                return f(*args, **kwargs)
            framework = Framework(registry.context("numpy"))
            leaves = [np.asarray(x) if isinstance(x, np.inexact) else x for x in leaves]
        callbacks = _callbacks(leaves, args, name)
        arrays = list(filter(is_native, leaves))
        return Call(f, leaves, structure, callbacks).run(framework, arrays, homes)

    @restoring_scope
    def stage(args: Any, kwargs: Any, arrays: Sequence[Any]) -> Any:
        """For a compiler, `for_later`. None if `arrays` are not all that a call depends on."""
        leaves, _ = pytrees.flatten_as_written((args, kwargs))
        framework, callbacks = common_framework(name, leaves), _callbacks(leaves, args, name)
        found = list(filter(is_native, leaves))
        if framework is None or any(callbacks) or list(map(id, found)) != list(map(id, arrays)):
            return None

        def new_call() -> Call:
            return Call(f, *pytrees.flatten_as_written((args, kwargs)), callbacks)

        return for_later(new_call, framework, arrays, homes)

    @functools.wraps(f, updated=())
    def native_function(*args: Any, **kwargs: Any) -> Any:
        # torch.compile reads this function's bytecode, and must not go on into the library's.
        torch = sys.modules.get("torch")
        if torch is not None and torch.compiler.is_dynamo_compiling():
            _load_torch_compiler()
            found = _Torch.compiler.call_in_graph(stage, args, kwargs)
            return _Torch.compiler.outside(call, args, kwargs) if found is None else found[0]
        return call(*args, **kwargs)

    # torch.compile counts recompilations for each code object, and profilers show its name.
    native_function.__code__ = native_function.__code__.replace(co_name=name)
    _NATIVE_FUNCTIONS.add(native_function)
    return native_function


class _Torch:
    compiler: Any


def _load_torch_compiler() -> None:
    _Torch.compiler = registry.torch_bridge().compiler()


# As by `torch.compiler.assume_constant_result`: torch runs the function, and does not trace it.
_load_torch_compiler._dynamo_marked_constant = True  # type: ignore[attr-defined]  # noqa: SLF001


def _callbacks(leaves: Sequence[Any], args: Sequence[Any], name: str) -> list[bool]:
    """Which leaves are the caller's functions. The `self` of a method may be callable too."""
    method = inspect.getattr_static(args[0], name, None) if args else None
    is_method = method is not None and _is_native_function(method)
    return [_is_callback(x) and not (is_method and x is args[0]) for x in leaves]


def _is_native_function(x: Any) -> bool:
    return inspect.isfunction(x) and x in _NATIVE_FUNCTIONS


def _is_callback(leaf: Any) -> bool:
    if not callable(leaf) or isinstance(leaf, type):
        return False
    while isinstance(leaf, functools.partial) and not any(
        map(is_native, (*leaf.args, *leaf.keywords.values()))
    ):
        leaf = leaf.func
    is_ours = str(getattr(leaf, "__module__", "")).partition(".")[0] == "abstract_api"
    return not (is_ours or _is_native_function(leaf))
