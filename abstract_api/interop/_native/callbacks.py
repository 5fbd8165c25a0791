"""A function written in the caller's framework, made to take and give tensors."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import MethodType
from typing import Any, NoReturn

import numpy as np

from abstract_api._array import namespace as xp
from abstract_api._array.conversion import move
from abstract_api._array.define.op import wrap
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.interfaces import devices_in
from abstract_api._core.specs import TensorSpec
from abstract_api._dispatch.scope import Scope, active, home, placement
from abstract_api._foreign.framework import Converted, Framework
from abstract_api._foreign.narrowing import narrowed
from abstract_api._support import pytrees
from abstract_api._transforms.base.flat_tensors import TreeTemplate
from abstract_api._transforms.base.higher_order import Tensors
from abstract_api._transforms.base.leaves import function_name
from abstract_api._transforms.base.wrapping import is_differentiated
from abstract_api._transforms.control.callback import pure_callback
from abstract_api._transforms.control.custom_rules import note_closure
from abstract_api.errors import ArgumentError, Error, TracingError, UnsupportedError
from abstract_api.interop._native.callback_op import Callee
from abstract_api.interop._native.frameworks import (
    common_framework,
    framework_of,
    is_native,
    name_of,
)
from abstract_api.interop._native.numpy_like import NumPyLike, as_tensors
from abstract_api.interop._native.trees import flatten

IN_OUR_CODE: ContextVar[bool | None] = ContextVar("abstract_api.in_native", default=None)
"""True in a native function, False in one of its callbacks, and None outside both."""
NATIVE_FUNCTIONS: weakref.WeakSet[Callable[..., Any]] = weakref.WeakSet()
_NUMBERS = bool | int | float | complex | np.generic


@contextmanager
def in_our_code(flag: bool) -> Iterator[None]:
    """Set `IN_OUR_CODE` for a while."""
    token = IN_OUR_CODE.set(flag)
    try:
        yield
    finally:
        IN_OUR_CODE.reset(token)


def is_native_function(x: Any) -> bool:
    """Whether `x` is from `native`."""
    return inspect.isfunction(x) and x in NATIVE_FUNCTIONS


def is_callback(leaf: Any) -> bool:
    """Whether `leaf` is a function of the caller's, and not one that takes tensors as it is."""
    if not callable(leaf) or isinstance(leaf, type):
        return False
    while isinstance(leaf, functools.partial) and not any(
        map(is_native, (*leaf.args, *leaf.keywords.values()))
    ):
        leaf = leaf.func
    is_ours = str(getattr(leaf, "__module__", "")).partition(".")[0] == "abstract_api"
    return not (is_ours or is_native_function(leaf))


class Restart(BaseException):
    """A callback has shown that the call needs other inputs. No `except Exception` may stop it."""


@dataclass
class Caller:
    """What the callbacks of one call have found out, which holds for each run of the function."""

    framework: Framework
    is_followed: bool
    """Whether the framework must see the call."""
    captured: list[Any] = field(default_factory=list)
    """The followed arrays that the callbacks close over, which become inputs of the call."""
    conversions: dict[Any, Any] = field(default_factory=dict)
    has_returned: bool = False


class _WantsTensors(Exception):
    """The callback is written with our functions."""


class Callback:
    """`function`, for one run, in which `captured` are the tensors for those of `caller`."""

    def __init__(self, function: Callable[..., Any], caller: Caller, captured: Tensors) -> None:
        self.__name__, self.__wrapped__ = function_name(function), function
        # In a closure the tensors are no part of this object, which can thus be a static argument.
        self._captured: Callable[[], Tensors] = lambda: captured
        self._caller = caller

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._part(getattr(self.__wrapped__, name))

    def __getitem__(self, key: Any) -> Any:
        return self._part(self.__wrapped__[key])  # type: ignore[index]

    def __iter__(self) -> Iterator[Any]:
        return (self._part(x) for x in self.__wrapped__)  # type: ignore[attr-defined]

    def __len__(self) -> int:
        return len(self.__wrapped__)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return bool(self.__wrapped__)

    def _part(self, value: Any) -> Any:
        """A layer or a parameter of the caller's module, as a callback or a tensor."""
        if is_callback(value):
            return Callback(value, self._caller, self._captured())
        if framework_of(value) is not None:
            return Callback(lambda: value, self._caller, self._captured())()
        return value

    def opened(self, example: Sequence[Any]) -> tuple[Callable[..., Any], Tensors]:
        """A function of arguments and of what the call's callbacks close over, and the latter."""
        self(*example)  # If it closes over anything new, the call starts again from here.

        def closed(args: Sequence[Any], captured: Tensors) -> Any:
            return Callback(self.__wrapped__, self._caller, captured)(*args)

        return closed, self._captured()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        leaves, structure = pytrees.flatten_as_written((args, kwargs))
        framework = self._caller.framework
        here = placement()
        leaves = [xp.asarray(x, device=here) if isinstance(x, np.ndarray) else x for x in leaves]
        use = _Use(self.__wrapped__, self._caller, TreeTemplate(structure, leaves))
        # A trace that stands in for another device runs on the caller's in the end.
        device = framework.device if home(here) is here else here
        inputs = [
            narrowed(move(x, device), framework.dtype(x.dtype))
            for x in leaves
            if isinstance(x, Tensor)
        ]
        if active() is None and not self._caller.is_followed:
            outputs = use.directly(inputs)
        else:
            try:
                outputs = self._transformed(use, inputs, (structure, *map(_identity, leaves)))
            except _WantsTensors as signal:
                return self._on_tensors(signal.__cause__, args, kwargs)
        return use.results.filled([move(y, here) for y in outputs])

    def _transformed(self, use: _Use, inputs: Tensors, key: Any) -> Tensors:
        caller, framework = self._caller, self._caller.framework
        function = self.__wrapped__
        is_repeatable = None not in key
        key = function if isinstance(function, MethodType) else id(function), key
        if key in caller.conversions:
            converted, use.results, _ = caller.conversions[key]
        else:
            values = values_of(inputs)
            with Scope(None, framework.device):
                arrays = None if values is None else list(map(framework.array, values))
                converted = framework.convert(use.on_arrays, [x.spec for x in inputs], arrays)
            if converted is None:
                return use.opaquely(inputs, values)
            if converted.is_general and is_repeatable:
                caller.conversions[key] = converted, use.results, use
        captured = self._tensors_for(converted)
        note_closure(captured)
        if not converted.outputs:
            return []
        callee = Callee(framework, converted.function, converted.outputs)
        # An op with no inputs would not know its device.
        if not inputs and not captured:
            with Scope(None, framework.device):
                return list(map(framework.tensor, converted.function()))
        return callee.apply(*inputs, *(move(x, _device(inputs, x)) for x in captured))

    def _tensors_for(self, converted: Converted) -> Tensors:
        """The tensor of this run for each array that the callback closes over."""
        caller, framework = self._caller, self._caller.framework
        if not caller.is_followed and not any(map(framework.is_followed, converted.captured)):
            return list(map(framework.tensor, converted.captured))
        known = {id(x): y for x, y in zip(caller.captured, self._captured(), strict=False)}
        if new := [x for x in converted.captured if id(x) not in known]:
            if caller.has_returned:
                raise UnsupportedError(
                    f"in the backward pass, the callback {self.__name__} uses an array that is "
                    "being differentiated, and that it did not use in the forward pass. Pass that "
                    "array as an argument."
                )
            caller.captured += new
            caller.is_followed = True
            raise Restart
        return [known[id(x)] for x in converted.captured]

    def _on_tensors(self, cause: BaseException | None, args: Any, kwargs: Any) -> Any:
        try:
            return self.__wrapped__(*args, **kwargs)
        except Exception as error:
            if cause is None or (isinstance(error, Error) and devices_in(error)):
                raise
            raise cause from cause.__cause__


def _device(inputs: Tensors, otherwise: Tensor) -> Any:
    return (inputs[0] if inputs else otherwise).device


def _identity(leaf: Any) -> Any:
    """What a conversion depends on, of one argument. None if that may have changed by next time."""
    if isinstance(leaf, Tensor):
        return leaf.spec
    if isinstance(leaf, _NUMBERS | str):
        return type(leaf), repr(leaf)
    return id(leaf) if callable(leaf) else None


def values_of(tensors: Tensors) -> Tensors | None:
    """The same values outside all transforms, or None if they are traced or batched."""
    try:
        return [wrap(x.handle.value("a callback")) for x in tensors]
    except TracingError:
        return None


class _Use:
    """One call of a callback. Once it has run, `results` has the structure of what it gave."""

    results: TreeTemplate

    def __init__(self, function: Callable[..., Any], caller: Caller, arguments: TreeTemplate):
        self._function, self._caller, self.arguments = function, caller, arguments
        self._framework, self._name = caller.framework, function_name(function)

    def _run(self, arrays: Sequence[Any], numbers: bool) -> list[Any]:
        """The arrays and tensors that it gives, and its `numbers` if asked."""
        args, kwargs = self.arguments.filled(arrays)
        with in_our_code(False), Scope(None, self._framework.device):
            try:
                result = self._function(*args, **kwargs)
            except Exception as error:
                error.add_note(
                    f"The callback {self._name} was given arrays of {name_of(self._framework)}, "
                    "going by the other arguments of the native function."
                )
                raise
        leaves, structure = flatten(result)
        flags = [
            isinstance(y, Tensor) or is_native(y) or (numbers and isinstance(y, _NUMBERS))
            for y in leaves
        ]
        self.results = TreeTemplate(structure, leaves, flags)
        outputs = [y for y, flag in zip(leaves, flags, strict=True) if flag]
        other = common_framework(f"the callback {self._name}", outputs)
        if other is not None and name_of(other) != name_of(self._framework):
            self._change_framework(other)
        return outputs

    def _change_framework(self, other: Framework) -> NoReturn:
        if name_of(self._framework) != "numpy" or self._caller.has_returned:
            raise ArgumentError(
                f"the callback {self._name} was given arrays of {name_of(self._framework)}, and "
                f"returned one of {name_of(other)}. Write it in the framework of the arguments."
            )
        self._caller.framework = other
        raise Restart

    def _tensor(self, y: Any, inputs: Tensors) -> Tensor:
        """A result as a tensor. It is a copy, as a callback may reuse its arrays."""
        if type(y) is float:  # Such as from `math.cos`. It is as precise as what it came from.
            dtype = next((x.dtype for x in inputs if x.dtype in dt.REAL_FLOATING), None)
            return xp.asarray(y, dtype=dtype, device=self._framework.device)
        if isinstance(y, Tensor | np.ndarray | _NUMBERS):
            return xp.asarray(y, device=self._framework.device, copy=True)
        return xp.asarray(self._framework.tensor(y), copy=True)

    def directly(self, inputs: Tensors) -> Tensors:
        """A call outside all transforms."""
        framework = self._framework
        outputs = self._run(list(map(framework.array, inputs)), numbers=bool(inputs))
        if not self._caller.is_followed and any(map(framework.is_followed, outputs)):
            self._caller.is_followed = True
            raise Restart
        return [self._tensor(y, inputs) for y in outputs]

    def on_arrays(self, *arrays: Any) -> list[Any]:
        """A call for the framework to record."""
        try:
            outputs = self._run(arrays, numbers=False)
        except Error as error:  # Our functions refuse an array that is being recorded.
            raise _WantsTensors from error
        if any(isinstance(y, Tensor) for y in outputs):
            raise _WantsTensors
        return outputs

    def opaquely(self, inputs: Tensors, values: Tensors | None) -> Tensors:
        """A call under a transform, for a framework that cannot record one."""
        device = self._framework.device
        if any(map(is_differentiated, inputs)):
            return self._with_tensors(inputs)
        with Scope(None, device):
            if values is not None:
                return self.directly(values)
            # Only a call can tell the shapes of the results.
            ones = [xp.ones(x.shape, dtype=x.dtype) for x in inputs]
            with np.errstate(all="ignore"):
                specs: list[TensorSpec] = [y.spec for y in self.directly(ones)]

        def on_host(*arrays: Any) -> list[Any]:
            return list(
                map(np.asarray, self.directly([xp.asarray(x, device=device) for x in arrays]))
            )

        on_host.__name__ = self._name
        return pure_callback(on_host, specs, *inputs)  # type: ignore[no-any-return]

    def _with_tensors(self, inputs: Tensors) -> Tensors:
        """A call that keeps derivatives: on what passes for NumPy's arrays, or else on tensors."""
        errors = []
        for given in (list(map(NumPyLike, inputs)), inputs):
            args, kwargs = self.arguments.filled(given)
            try:
                result = as_tensors(self._function(*args, **kwargs))
            except (TypeError, ValueError, AttributeError) as error:
                errors.append(error)
            else:
                self.results, outputs = TreeTemplate.of(result, inputs[0].device, numbers=True)
                return outputs
        self._restart_if_foreign(inputs)
        raise UnsupportedError(
            f"cannot differentiate the {name_of(self._framework)} callback {self._name}: "
            f"{errors[0]}. Write it with operators, NumPy's ufuncs or this library's functions."
        ) from errors[0]

    def _restart_if_foreign(self, inputs: Tensors) -> None:
        """With NumPy arrays it may show that it is written in a framework that has derivatives."""
        values = values_of(inputs)
        with Scope(None, self._framework.device), np.errstate(all="ignore"):
            self.directly(values or [xp.ones(x.shape, dtype=x.dtype) for x in inputs])
