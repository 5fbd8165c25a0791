"""Prints docs/reference/index.md, from the docstrings."""

from __future__ import annotations

import ast
import dataclasses
import enum
import functools
import importlib
import inspect
import itertools
import pkgutil
import re
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

HEAD = """\
# API reference

<!-- `make docs` writes this page from the docstrings, with generators/reference.py. -->

These are all the public names, but for the [plugin hooks](../internals/architecture.md#plugins).
In signatures:

| Type | Is |
|---|---|
| `Operand` | A tensor, an array, a number or nested lists |
| `Device` | A context, its name, or None for the current placement |
| `Size`, `ShapeLike` | An int or a `Dim`; one size or a sequence of them |
| `Axes`, `Ints` | An int, or a sequence of them. For `Axes`, None is all. |
| `Schedule` | A function from the step, a tensor, to a learning rate |
| `Options` | fsspec's options for a URL, or None |
| `HostArray` | A NumPy array |
| `Handles` | A tuple of tensor handles |
| `Kernel` | A function from a backend's own arrays to its own arrays |
"""
MODULES = [
    "abstract_api",
    *(f"abstract_api.{name}" for name in ("linalg", "fft", "nn", "nn.init", "optim", "random")),
    *(f"abstract_api.{name}" for name in ("tree", "distributed", "monitoring", "interop")),
    *(f"abstract_api.{name}" for name in ("errors", "rtti", "backend", "backend.dtypes")),
    *(f"abstract_api.backend.{name}" for name in ("ops", "tracing")),
    "abstract_conformance",
    "abstract_conformance.shorthand",
]
# Users get these from functions, and have no need to import them.
RESULTS = {
    "x.at[key]": "abstract_api._array.index.indexing:At",
    "ab.finfo(...)": "abstract_api._array.inspection:FloatInfo",
    "ab.iinfo(...)": "abstract_api._array.inspection:IntegerInfo",
    "ab.top_k(...)": "abstract_api._array.reduce.sorting:TopK",
    "profile.rows('op')[i]": "abstract_api._tools.profiling:OpRow",
    "profile.rows('line')[i]": "abstract_api._tools.profiling:LineRow",
    "ab.__array_namespace_info__()": "abstract_api._array.inspection:NamespaceInfo",
    "ab.backends()[i]": "abstract_api._plugins.registry:BackendInfo",
    "ab.compare(...)": "abstract_api._tools.compare:Comparison",
    "ab.prefetch(...)": "abstract_api._data.prefetch:Prefetcher",
    "function.operations[i]": "abstract_graph._view:Operation",
    "function.inputs[i]": "abstract_graph._view:Value",
}


class Entry(NamedTuple):
    """One public name."""

    owner: str
    name: str
    signature: inspect.Signature | None
    doc: str | None
    """None if it lacks the docstring that it should have."""
    is_member: bool = False


@functools.cache
def _exports() -> dict[str, dict[str, Any]]:
    """For each module, its public objects by name."""
    found = {}
    for path in MODULES:
        module: Any = pkgutil.resolve_name(path)
        objects = {name: getattr(module, name) for name in sorted(module.__all__, key=str.casefold)}
        found[path] = {name: x for name, x in objects.items() if not inspect.ismodule(x)}
    return found


def sections() -> Iterator[tuple[str, str, list[Entry]]]:
    """A title, a description and the entries, for each module and then for the results."""
    first_names: dict[int, str] = {}
    for path, objects in _exports().items():
        entries: list[Entry] = []
        for name, value in objects.items():
            is_code = inspect.isclass(value) or inspect.isfunction(inspect.unwrap(value))
            if not is_code or value.__module__.startswith(("collections", "numpy", "builtins")):
                entries.append(Entry(path, name, None, _constant_doc(name, value)))
            elif id(value) in first_names:
                entries.append(Entry(path, name, None, f"Is `{first_names[id(value)]}`."))
            else:
                first_names[id(value)] = f"{path}.{name}"
                entries.append(Entry(path, name, _signature(value), _own_doc(value)))
                entries += _members(f"{path}.{name}", value) if inspect.isclass(value) else []
        yield path, inspect.getdoc(pkgutil.resolve_name(path)) or "", entries
    members = (_members(owner, pkgutil.resolve_name(path)) for owner, path in RESULTS.items())
    yield "Results", "What some functions give.", [entry for group in members for entry in group]


def _signature(value: Any, *, is_method: bool = False) -> inspect.Signature | None:
    if inspect.isclass(value):
        has_own = "__init__" in vars(value) and not dataclasses.is_dataclass(value)
        made_by_users = not inspect.isabstract(value) or has_own
        constructors = value.__init__, value.__new__
        if issubclass(value, enum.Enum) or not made_by_users:
            return None
        if not any(map(inspect.isfunction, constructors)):
            return None
    signature = inspect.signature(value)
    parameters = list(signature.parameters.values())
    is_bound = is_method and bool(parameters) and parameters[0].name in ("self", "cls")
    module = inspect.unwrap(value).__module__
    kept = [p.replace(annotation=_expanded(p.annotation, module)) for p in parameters[is_bound:]]
    returns = signature.empty if inspect.isclass(value) else signature.return_annotation
    return signature.replace(parameters=kept, return_annotation=_expanded(returns, module))


def _expanded(annotation: Any, module: str) -> Any:
    """An annotation with the private aliases of its module written out."""
    if not isinstance(annotation, str):
        return annotation
    aliases = {
        statement.targets[0].id: ast.unparse(statement.value)
        for statement in _parsed(module).body
        if isinstance(statement, ast.Assign)
        and isinstance(statement.targets[0], ast.Name)
        and not isinstance(statement.value, ast.Call)  # A type variable keeps its name.
    }

    def written_out(found: re.Match[str]) -> Any:
        return _expanded(aliases[found[0]], module) if found[0] in aliases else found[0]

    return re.sub(r"\b_[A-Z]\w+", written_out, annotation)


@functools.cache
def _parsed(path: str) -> ast.Module:
    return ast.parse(inspect.getsource(importlib.import_module(path)))


def _own_doc(value: Any) -> str | None:
    generated = (value.__doc__ or "").startswith(f"{getattr(value, '__name__', '')}(")
    return inspect.cleandoc(value.__doc__) if value.__doc__ and not generated else None


def _members(owner: str, cls: type) -> Iterator[Entry]:
    """What `cls` has that no public class above it has."""
    public = {id(x) for objects in _exports().values() for x in objects.values()}
    inherited = {n for base in cls.__mro__[1:] if id(base) in public for n in _declared(base)}
    for name, base in _declared(cls).items():
        if name in inherited and (name != "__call__" or base is not cls):
            continue
        value: Any = inspect.getattr_static(cls, name, None)
        value = getattr(value, "__func__", value)
        if isinstance(value, property | functools.cached_property):
            yield Entry(owner, name, None, _own_doc(value), True)
        elif inspect.isfunction(value):
            doc = _own_doc(value) or ("" if name == "__call__" else None)
            yield Entry(owner, name, _signature(value, is_method=True), doc, True)
        else:
            yield Entry(
                owner, name, None, _notes(base.__module__).get((base.__name__, name), ""), True
            )


def _declared(cls: type) -> dict[str, type]:
    """The public attributes of one of our classes, each with the class that defines it."""
    found: dict[str, type] = {}
    for base in cls.__mro__:
        if base.__module__.startswith("abstract_"):
            for name in (*inspect.get_annotations(base), *vars(base)):
                if name == "__call__" or not name.startswith("_"):
                    found.setdefault(name, base)
    return found


def _constant_doc(name: str, value: object) -> str:
    for path, module in sorted(sys.modules.items()):
        has_it = path.startswith("abstract_") and vars(module).get(name, ...) is value
        if has_it and (note := _notes(path).get(("", name))):
            return note
    return ""


@functools.cache
def _notes(path: str) -> dict[tuple[str, str], str]:
    """The strings that follow assignments in a module, by class and name. Python drops them."""
    tree = _parsed(path)
    scopes = [
        ("", tree.body),
        *((c.name, c.body) for c in tree.body if isinstance(c, ast.ClassDef)),
    ]
    notes = {}
    for scope, body in scopes:
        for pair in itertools.pairwise(body):
            match pair:
                case (
                    ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)),
                    ast.Expr(ast.Constant(str(text))),
                ):
                    notes[scope, name] = inspect.cleandoc(text)
    return notes


class _Text(str):
    def __repr__(self) -> str:
        return str(self)


def spelled(signature: inspect.Signature | None, *, typed: bool) -> str:
    """A signature, in words that are the same in every process and version of Python."""
    if signature is None:
        return ""

    def annotation(value: Any) -> Any:
        if not typed or value is signature.empty:
            return signature.empty
        return _Text(getattr(value, "__forward_arg__", None) or getattr(value, "__name__", value))

    def default(value: Any) -> Any:
        if inspect.isfunction(value):
            return _Text(value.__name__)
        is_opaque = re.search("<| at 0x|frozenset", repr(value)) and value is not signature.empty
        return _Text("...") if is_opaque or dataclasses.is_dataclass(value) else value

    parameters = [
        p.replace(annotation=annotation(p.annotation), default=default(p.default))
        for p in signature.parameters.values()
    ]
    returns = annotation(signature.return_annotation)
    return str(signature.replace(parameters=parameters, return_annotation=returns))


def page() -> str:
    lines = [HEAD]
    found = list(sections())
    links = (f"[{title}](#{title.replace('.', '').lower()})" for title, _, _ in found)
    lines += [" ·\n".join(links), ""]
    for title, description, entries in found:
        lines += [f"## {title}", "", description, ""]
        bare = [e for e in entries if not (e.doc or e.is_member or e.signature)]
        if bare:
            lines += [f"Constants: {', '.join(f'`{entry.name}`' for entry in bare)}.", ""]
        for entry in entries:
            if entry not in bare:
                lines += _lines(entry, title)
        lines.append("")
    return "\n".join(lines).rstrip() + "\n"


def _lines(entry: Entry, title: str) -> list[str]:
    nested = entry.is_member and title != "Results"
    indent = "  " * nested
    name = f"{entry.owner}.{entry.name}" if entry.is_member and not nested else entry.name
    signature = spelled(entry.signature, typed=True)
    head = f"{indent}- **`{name}`**" + (f"`{signature}`" if signature else "")
    doc = (entry.doc or "").splitlines()
    return [head + "\\" * bool(doc), *(f"{indent}  {line}".rstrip() for line in doc)]


if __name__ == "__main__":
    print(page(), end="")
