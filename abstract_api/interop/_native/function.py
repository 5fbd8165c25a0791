"""`native`, the decorator."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from abstract_api._array.tensor import Tensor
from abstract_api._dispatch.scope import active, restoring_scope
from abstract_api._foreign.framework import Framework
from abstract_api._plugins import registry
from abstract_api._transforms.base.leaves import function_name
from abstract_api.interop._native.call import Call, Homes, for_later
from abstract_api.interop._native.callbacks import (
    IN_OUR_CODE,
    NATIVE_FUNCTIONS,
    is_callback,
    is_native_function,
)
from abstract_api.interop._native.frameworks import common_framework, is_native
from abstract_api.interop._native.trees import flatten


def native(f: Callable[..., Any], /) -> Callable[..., Any]:
    """`f`, as a function that takes and returns the caller's arrays: NumPy's, torch's or JAX's.

    Arguments and results are trees. The caller's own transforms work on it, such as `jax.jit`,
    `torch.func.vmap` and autograd, and use the derivative rules of `f`. An argument that is a
    function is taken to be written in the caller's framework, and `f` calls it with tensors.

    Given only tensors, or inside another native function or one of our transforms, it is just `f`.
    """
    homes: Homes = {}

    def native_function(*args: Any, **kwargs: Any) -> Any:
        if "torch._dynamo" not in sys.modules:
            return _call(f, homes, args, kwargs)
        # torch.compile reads the bytecode of all that this calls, and must not read ours.
        _load_torch_compiler()
        if sys.modules["torch"].compiler.is_dynamo_compiling():
            found = _Torch.compiler.call_in_graph(_stage, f, args, kwargs)
            if found is not None:
                return found[0]
            return _Torch.compiler.outside(_call, f, {}, args, kwargs)
        return _Torch.compiler.outside(_call, f, homes, args, kwargs)

    if "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling():
        return native_function
    # torch.compile counts recompilations for each code object, and profilers show its name.
    native_function.__code__ = native_function.__code__.replace(co_name=function_name(f))
    NATIVE_FUNCTIONS.add(native_function)
    return functools.update_wrapper(native_function, f, updated=())


@restoring_scope
def _call(f: Callable[..., Any], homes: Homes, args: Any, kwargs: Any) -> Any:
    if IN_OUR_CODE.get() or active() is not None:
        return f(*args, **kwargs)
    leaves, structure = flatten((args, kwargs))
    framework = common_framework(function_name(f), leaves)
    if framework is None:
        if any(isinstance(x, Tensor) for x in leaves) and not any(map(is_native, leaves)):
            return f(*args, **kwargs)
        framework = Framework(registry.context("numpy"))
        leaves = [np.asarray(x) if isinstance(x, np.inexact) else x for x in leaves]
    call = Call(f, leaves, structure, _callbacks(f, leaves, args))
    return call.run(framework, list(filter(is_native, leaves)), homes)


@restoring_scope
def _stage(f: Callable[..., Any], args: Any, kwargs: Any, arrays: Sequence[Any]) -> Any:
    """`for_later` of a call, for torch.compile. None if it depends on more than `arrays`."""
    leaves, _ = flatten((args, kwargs))
    framework, callbacks = common_framework(function_name(f), leaves), _callbacks(f, leaves, args)
    found = filter(is_native, leaves)
    if framework is None or any(callbacks) or list(map(id, found)) != list(map(id, arrays)):
        return None

    def new_call() -> Call:
        return Call(f, *flatten((args, kwargs)), callbacks)

    return for_later(new_call, framework, arrays)


class _Torch:
    compiler: Any = None


def _load_torch_compiler() -> None:
    _Torch.compiler = _Torch.compiler or registry.torch_bridge().compiler()


# As by `torch.compiler.assume_constant_result`: torch runs the function, and does not trace it.
_load_torch_compiler._dynamo_marked_constant = True  # type: ignore[attr-defined]  # noqa: SLF001


def _callbacks(f: Callable[..., Any], leaves: Sequence[Any], args: Sequence[Any]) -> list[bool]:
    """Which leaves are the caller's functions. The `self` of a method may be callable too."""
    method = inspect.getattr_static(args[0], function_name(f), None) if args else None
    is_method = is_native_function(method)
    return [is_callback(x) and not (is_method and x is args[0]) for x in leaves]
