"""`Module`: an immutable dataclass that is a tree of its parameters."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import textwrap
from collections.abc import Callable, Iterator, Mapping
from types import MethodType
from typing import Any, ClassVar, Self, TypeVar, dataclass_transform

from abstract_api import tree
from abstract_api._array import namespace as xp
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.dtypes import DType
from abstract_api._core.host import is_array
from abstract_api._core.interfaces import PLACEMENT
from abstract_api._core.specs import TensorSpec
from abstract_api._support.suggest import suggest
from abstract_api.errors import ArgumentError, DTypeError, Error
from abstract_api.nn._modules.layout import Layout, ModuleBase, Text, layout_of, leaves_of
from abstract_api.nn._modules.layout_builder import build_layout, flatten_one_level
from abstract_api.nn._modules.notebook import as_html
from abstract_api.nn._modules.slices import named_slices, with_slices

_STATIC = "abstract_api.static"
_LINE = 88
_M = TypeVar("_M", bound="Module")


class _AssignmentError(Error, dataclasses.FrozenInstanceError):
    """A field of a built module was assigned to."""


def static(*, default: Any = dataclasses.MISSING) -> Any:
    """Declare a field of a `Module` to be part of its structure, as in `heads: int = static()`.

    A field that holds no array is static anyway. One that is declared so refuses arrays.
    """
    return dataclasses.field(default=default, metadata={_STATIC: True})


@dataclass_transform(eq_default=False, field_specifiers=(static, dataclasses.field))
class Module(ModuleBase):
    """The base of layers and models. A subclass is an immutable dataclass, and a tree.

    It may use the generated `__init__`, or write its own and assign its fields there. Its leaves
    are the arrays in its fields, at any depth, and an array that is in several places is one leaf.
    All else is static. While it is built or called, new tensors go to its arguments' device.
    """

    _writes_init: ClassVar[bool] = False
    _scales: ClassVar[tuple[str, ...]] = ()
    """The fields that scale integer weights. `astype` keeps them, and sets the field `dtype`."""

    def __init_subclass__(cls, init: bool = True, **kwargs: Any) -> None:
        """`init=False` tells type checkers that the class keeps the `__init__` of its base."""
        super().__init_subclass__(**kwargs)
        cls._writes_init = cls._writes_init or not init or "__init__" in vars(cls)
        dataclasses.dataclass(cls, init=not cls._writes_init, repr=False, eq=False)
        cls.__init__ = _sealing(cls.__init__)  # type: ignore[method-assign]
        caller = next((base for base in cls.__mro__ if "__call__" in vars(base)), Module)
        if caller is cls or not issubclass(caller, Module):
            cls.__call__ = _on_device_of_arguments(cls.__call__)  # type: ignore[method-assign]

    def __setattr__(self, name: str, value: Any) -> None:
        # `module.bias += 1` has assigned into the tensor by now, and only hands it back.
        if not (isinstance(value, Tensor) and vars(self).get(name) is value):
            self._check_unbuilt(name)
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        self._check_unbuilt(name)
        super().__delattr__(name)

    def _check_unbuilt(self, name: str) -> None:
        if "_layout" in vars(self):
            raise _AssignmentError(
                f"a {type(self).__name__} is immutable. Make a changed copy with "
                f"module.replace({name}=...)."
            )

    def named_parameters(self) -> dict[str, Any]:
        """The leaves by their dotted names. A tied one is listed once, under its first name."""
        named = dict(zip(tree.names(self), tree.leaves(self), strict=True))
        return with_slices(named, named_slices(self))

    def named_modules(self) -> dict[str, Module]:
        """This module under the name "", and all that are in it, by their dotted names."""
        return dict(_modules_in(self, ""))

    def map_modules(self, f: Callable[[str, Any], Any]) -> Self:
        """A copy with `f(name, module)` in place of each of the `named_modules`, innermost first.

        A module in several places stays shared among those where `f` changes it in the same way.
        """
        return _mapped(self, "", f, {})  # type: ignore[no-any-return]

    def astype(self, dtype: DType) -> Self:
        """A copy with its real floating parameters in this dtype, tied and frozen as before."""
        if (dtype := dt.as_dtype(dtype)) not in dt.REAL_FLOATING:
            raise DTypeError(
                f"Module.astype: takes a real float, not {dtype}. For integers, see nn.quantize."
            )

        quantized = {f"{name}.".lstrip("."): m for name, m in _modules_in(self, "") if m._scales}
        kept = {prefix + field for prefix, m in quantized.items() for field in m._scales}

        def cast(name: str, x: Any) -> Any:
            if (
                name in kept
                or not hasattr(x, "dtype")
                or dt.as_dtype(x.dtype) not in dt.REAL_FLOATING
            ):
                return x
            return TensorSpec(x.shape, dtype) if isinstance(x, TensorSpec) else xp.astype(x, dtype)

        module: Self = tree.unflatten(
            tree.structure(self), map(cast, tree.names(self), tree.leaves(self))
        )
        return module.replace({f"{prefix}dtype": dtype for prefix in quantized})

    def replace(self, changes: Mapping[str, Any] | None = None, /, **fields: Any) -> Self:
        """A copy with other values: `replace(bias=None)`, or `replace({"layers.0.weight": w})`.

        A dotted name reaches any parameter, submodule or static value. A new array for a tied
        parameter goes to all its places, and that for a frozen one is frozen.
        """
        if not isinstance(changes, Mapping | None):
            raise ArgumentError(f"replace takes a dict from names to values, not {changes!r:.80}")
        given = {**(changes or {}), **fields}
        index = layout_of(self).index
        for name in given.keys() & index.keys():
            if isinstance(given[name], int | float | list) and not any(
                map(is_array, tree.leaves(given[name]))
            ):
                raise ArgumentError(
                    f"replace: {name} is a parameter, and {given[name]!r:.80} would be static. "
                    "Make it a tensor with ab.asarray."
                )
        arrays = {index[name]: x for name, x in given.items() if name in index and is_array(x)}
        tied = {name: arrays[number] for name, number in index.items() if number in arrays}
        return _changed(self, {**tied, **given}, "")  # type: ignore[no-any-return]

    def __reduce__(self) -> tuple[Any, ...]:
        return Layout.fill, (layout_of(self), leaves_of(self))

    def __repr__(self) -> str:
        if "_layout" not in vars(self):
            return f"<{type(self).__name__} being built>"
        brief = [Text(x.spec) if isinstance(x, Tensor) else x for x in leaves_of(self)]
        fields = fields_of(layout_of(self).fill(tuple(brief)))
        parts = [f"{name}={_shown(value)}" for name, value in fields.items()]
        return _bracketed(f"{type(self).__name__}(", parts, ")")

    def _repr_html_(self) -> str:
        return as_html(self)


def fields_of(module: Module) -> dict[str, Any]:
    """The values of its fields, declared or not."""
    return {name: vars(module)[name] for name in layout_of(module).fields}


def module_of(cls: type[_M], fields: dict[str, Any], before: Module | None = None) -> _M:
    """A module with these fields, made without its `__init__`. See `build_layout` for `before`."""
    if before is not None and hasattr(layout_of(before), "slices"):
        raise ArgumentError(
            f"this {cls.__name__} is sharded, and only its own `replace` can change it. Change "
            "the model before distributed.shard_model."
        )
    kind: Any = cls
    declared = [field.name for field in dataclasses.fields(kind) if field.metadata.get(_STATIC)]
    return Layout.fill(*build_layout(cls, fields, declared, before))  # type: ignore[no-any-return]


def _sealing(init: Callable[..., None]) -> Callable[..., None]:
    """`init`, after which the module is a tree and immutable."""
    placed = _on_device_of_arguments(init)

    @functools.wraps(init)
    def __init__(self: Any, /, *args: Any, **kwargs: Any) -> None:
        cls = type(self)
        if cls.__dataclass_params__.frozen:
            raise ArgumentError(
                f"{cls.__name__} is a Module, and so an immutable dataclass already. Remove its "
                "@dataclass."
            )
        try:
            placed(self, *args, **kwargs)
        except TypeError:
            _check_arguments(cls, init, args, kwargs)
            raise
        # A subclass has more to assign after `super().__init__()`.
        if cls.__init__ is __init__:
            declared = {field.name: _value(self, field) for field in dataclasses.fields(cls)}
            vars(self).update(vars(module_of(cls, {**declared, **vars(self)})))

    return __init__


def _check_arguments(cls: type, init: Callable[..., None], args: Any, kwargs: Any) -> None:
    """Raise with the names that the constructor takes, if these arguments do not fit it."""
    signature = inspect.signature(MethodType(init, cls))
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        wrong = [name for name in kwargs if name not in signature.parameters]
        fault = f"got an unexpected keyword argument {wrong[0]!r}" if wrong else error
        bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
        raise TypeError(f"{cls.__name__}{inspect.Signature(bare)}: {fault}") from None


def _value(module: Module, field: dataclasses.Field[Any]) -> Any:
    if field.name in vars(module):
        return vars(module)[field.name]
    if field.default is not dataclasses.MISSING:
        return field.default
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    raise ArgumentError(f"{type(module).__name__}.__init__ did not assign self.{field.name}")


def _on_device_of_arguments(call: Callable[..., Any]) -> Callable[..., Any]:
    """`call`, on the device of its arguments, or else of the module."""

    @functools.wraps(call)
    def __call__(self: Module, /, *args: Any, **kwargs: Any) -> Any:
        first = args[0] if args else None
        if not isinstance(first, Tensor):
            leaves = [*tree.leaves((args, kwargs)), *vars(self).get("_leaves", ())]
            first = next((x for x in leaves if isinstance(x, Tensor)), None)
            if first is None:
                return call(self, *args, **kwargs)
        outer = PLACEMENT.get()
        try:  # An interrupt could cut a `with` short.
            first.device.__enter__()
            return call(self, *args, **kwargs)
        finally:
            PLACEMENT.set(outer)

    return __call__


def _changed(value: Any, changes: Mapping[str, Any], prefix: str) -> Any:
    """A module or a container, with new values at these dotted names. Its own is `prefix`."""
    items = _parts_of(value)
    deeper: dict[str, dict[str, Any]] = {}
    for name, new in changes.items():
        if name in items:
            items[name] = new
            continue
        # A dict's key may itself have dots.
        step = next((step for step in items if str(name).startswith(f"{step}.")), None)
        if step is None:
            known = suggest(f"{prefix}{name}", [prefix + step for step in items])
            raise ArgumentError(f"replace: there is no {f'{prefix}{name}'!r}. {known}")
        deeper.setdefault(step, {})[name[len(step) + 1 :]] = new
    for step, inner in deeper.items():
        items[step] = _changed(items[step], inner, f"{prefix}{step}.")
    if isinstance(value, Module):
        return module_of(type(value), items, value)
    level: Any = flatten_one_level(value)
    return level[2].unflatten(items.values())


def _parts_of(value: Any) -> dict[str, Any]:
    """The fields of a module, or the items of a container, by name."""
    if isinstance(value, Module):
        return fields_of(value)
    steps, children, _ = flatten_one_level(value) or ([], [], None)
    return dict(zip(steps, children, strict=True))


def _modules_in(value: Any, name: str) -> Iterator[tuple[str, Module]]:
    if isinstance(value, Module):
        yield name, value
    for step, part in _parts_of(value).items():
        yield from _modules_in(part, f"{name}.{step}" if name else step)


def _mapped(value: Any, name: str, f: Callable[[str, Any], Any], seen: dict[Any, Any]) -> Any:
    changes = {
        step: new
        for step, old in _parts_of(value).items()
        if (new := _mapped(old, f"{name}.{step}" if name else step, f, seen)) is not old
    }
    value = _changed(value, changes, "") if changes else value
    if not isinstance(value, Module):
        return value
    if (new := f(name, value)) is None:
        raise ArgumentError(
            f"map_modules: the function gave None for {name!r}. Return the module to keep it."
        )
    if new is value or not leaves_of(value):
        return new
    # A module is rebuilt for each place that holds it, so it is known by its layout and leaves.
    # Keeping it here keeps the ids of those leaves its own.
    shapes = tuple(getattr(x, "spec", None) for x in tree.leaves(new))
    change = layout_of(value), *map(id, leaves_of(value)), tree.structure(new), shapes
    return seen.setdefault(change, (new, value))[0]


def _shown(value: Any) -> str:
    if type(value) is tuple and any(isinstance(item, Module) for item in value):
        return _bracketed("(", list(map(_shown, value)), ")")
    return value.__name__ if inspect.isroutine(value) else repr(value)


def _bracketed(opening: str, parts: list[str], closing: str) -> str:
    line = f"{opening}{', '.join(parts)}{closing}"
    if len(line) <= _LINE and "\n" not in line:
        return line
    body = textwrap.indent("".join(f"{part},\n" for part in parts), "    ")
    return f"{opening}\n{body}{closing}"
