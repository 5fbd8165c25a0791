"""Lists the public modules, their names and the members of their classes."""

import dataclasses
import enum
import functools
import inspect
import pkgutil
import re
from typing import NamedTuple

import abstract_api
import abstract_conformance

# Users get these from functions, and have no need to import them.
RESULTS = {
    "x.at[key]": "abstract_api._array.index.indexing.At",
    "ab.finfo(...)": "abstract_api._array.inspection.FloatInfo",
    "ab.iinfo(...)": "abstract_api._array.inspection.IntegerInfo",
    "ab.top_k(...)": "abstract_api._array.reduce.sorting.TopK",
    "profile.rows('op')[i]": "abstract_api._tools.profiling.OpRow",
    "profile.rows('line')[i]": "abstract_api._tools.profiling.LineRow",
    "ab.__array_namespace_info__()": "abstract_api._array.inspection.NamespaceInfo",
    "ab.backends()[i]": "abstract_api._plugins.registry.BackendInfo",
    "ab.compare(...)": "abstract_api._tools.compare.Comparison",
    "ab.prefetch(...)": "abstract_api._data.prefetch.Prefetcher",
    "function.operations[i]": "abstract_graph._view.Operation",
    "function.inputs[i]": "abstract_graph._view.GraphValue",
}


class Entry(NamedTuple):
    owner: str
    name: str
    signature: str = ""
    lacks_docstring: bool = False


def modules():
    """The public modules. Those for users come first, so that they own the names they share."""
    found = [*_modules_in(abstract_api), *_modules_in(abstract_conformance)]
    return sorted(found, key=lambda name: (".backend" in name or "conformance" in name, name))


def _modules_in(package):
    yield package.__name__
    for module in pkgutil.iter_modules(getattr(package, "__path__", [])):
        if not module.name.startswith("_"):
            yield from _modules_in(pkgutil.resolve_name(f"{package.__name__}.{module.name}"))


@functools.cache
def _exports():
    return [
        (module.__name__, name, value)
        for module in map(pkgutil.resolve_name, modules())
        for name in sorted(module.__all__, key=str.casefold)
        if not inspect.ismodule(value := getattr(module, name))
    ]


def entries():
    """Every public name. A function or class with several names is described under the first."""
    described = set()
    for owner, name, value in _exports():
        is_code = inspect.isclass(value) or inspect.isfunction(inspect.unwrap(value))
        if not is_code or not value.__module__.startswith("abstract_") or id(value) in described:
            yield Entry(owner, name)
            continue
        described.add(id(value))
        signature = _signature(value) if _is_called_by_users(value) else ""
        yield Entry(owner, name, signature, _lacks_docstring(value))
        if inspect.isclass(value):
            yield from _members(f"{owner}.{name}", value)
    for owner, path in RESULTS.items():
        yield from _members(owner, pkgutil.resolve_name(path))


def _members(owner, cls):
    """What `cls` has that no public class above it has."""
    public = {id(value) for _, _, value in _exports()}
    inherited = {name for base in cls.__mro__[1:] if id(base) in public for name in _declared(base)}
    for name, base in _declared(cls).items():
        if name in inherited and (name != "__call__" or base is not cls):
            continue
        value = inspect.getattr_static(cls, name, None)
        value = getattr(value, "__func__", value)
        if isinstance(value, property | functools.cached_property):
            yield Entry(owner, name, "", _lacks_docstring(value))
        elif inspect.isfunction(value):
            lacks_docstring = name != "__call__" and _lacks_docstring(value)
            yield Entry(owner, name, _signature(value), lacks_docstring)
        else:
            yield Entry(owner, name)


def _declared(cls):
    """The public attributes of one of our classes, each with the class that defines it."""
    found = {}
    for base in cls.__mro__:
        # The attributes of TorchMethods only raise.
        if base.__module__.startswith("abstract_") and base.__name__ != "TorchMethods":
            for name in (*inspect.get_annotations(base), *vars(base)):
                if name == "__call__" or not name.startswith("_"):
                    found.setdefault(name, base)
    return found


def _is_called_by_users(value):
    if not inspect.isclass(value):
        return True
    has_own_init = "__init__" in vars(value) and not dataclasses.is_dataclass(value)
    if issubclass(value, enum.Enum) or (inspect.isabstract(value) and not has_own_init):
        return False
    return inspect.isfunction(value.__init__) or inspect.isfunction(value.__new__)


def _lacks_docstring(value):
    # Dataclasses and named tuples make one up from their signature.
    return not value.__doc__ or value.__doc__.startswith(f"{getattr(value, '__name__', '')}(")


class _Text(str):
    def __repr__(self):
        return str(self)


def _signature(function):
    """A signature without types, in words that are the same in every process and Python."""
    parameters = [
        p.replace(annotation=p.empty, default=_default(p))
        for p in inspect.signature(function).parameters.values()
        if p.name != "self" and (p.name != "cls" or "." not in function.__qualname__)
    ]
    return str(inspect.Signature(parameters))


def _default(parameter):
    value = parameter.default
    if inspect.isfunction(value):
        return _Text(value.__name__)
    is_opaque = value is not parameter.empty and re.search("<| at 0x|frozenset", repr(value))
    return _Text("...") if is_opaque or dataclasses.is_dataclass(value) else value
