"""The layout of a module: all there is to it but its leaves.

A module is one node of a tree, however deep, and its children are all the distinct arrays in it.
So two fields can share one leaf. The layout is worked out once, when the module is built.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from abstract_api import tree
from abstract_api._array.tensor import Tensor
from abstract_api._support import pytrees
from abstract_api._support.cache import exact_key
from abstract_api._support.locks import new_lock
from abstract_api._support.public_paths import pickled
from abstract_api.errors import ArgumentError

if TYPE_CHECKING:
    from optree import PyTreeSpec

_registering = new_lock()


class ModuleBase:
    """`Module`, for the files that it imports. Once built, it has a `_layout` and `_leaves`."""


@pickled
class ReadOnlyDict(dict[Any, Any]):
    """What a dict becomes inside a module."""

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ArgumentError("a dict in a module is immutable. Use module.replace(...).")

    def __setitem__(self, key: Any, value: Any) -> None:
        # `held[key] += 1` has assigned into the tensor by now, and only hands it back.
        if not (isinstance(value, Tensor) and self.get(key) is value):
            self._refuse()

    __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return read_only, (dict(self),)


@pickled
def read_only(entries: dict[Any, Any]) -> ReadOnlyDict:
    """A copy of a dict, which is a tree too."""
    register_once(
        ReadOnlyDict,
        lambda entries: (tuple(entries.values()), tuple(entries), tuple(entries)),
        lambda keys, values: ReadOnlyDict(zip(keys, values, strict=True)),
    )
    return ReadOnlyDict(entries)


def register_once(cls: type, flatten: Callable[..., Any], unflatten: Callable[..., Any]) -> None:
    """Make `cls` a tree. That waits for its first instance, since it imports optree."""
    if cls in pytrees.REGISTERED:
        return
    with _registering:
        if cls not in pytrees.REGISTERED:
            tree.register(cls, flatten, unflatten)


def _flatten(module: Any) -> tuple[Any, ...]:
    layout = layout_of(module)
    return leaves_of(module), layout, layout.names


def layout_of(module: Any) -> Layout:
    """The layout of a module."""
    try:
        return module.__dict__["_layout"]  # type: ignore[no-any-return]
    except KeyError:
        raise ArgumentError(
            f"a {type(module).__name__} is not a tree, and cannot be a field, until its __init__ "
            "has returned"
        ) from None


def leaves_of(module: Any) -> tuple[Any, ...]:
    """The leaves of a module that has been built."""
    return module.__dict__["_leaves"]  # type: ignore[no-any-return]


@pickled
class Leaf(NamedTuple):
    """A slot for an array."""


@pickled
class Static:
    """A value that is part of the structure. 1, 1.0 and True are different ones."""

    def __init__(self, value: Hashable) -> None:
        self.value = value
        self._key = exact_key(value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __reduce__(self) -> tuple[Any, ...]:
        return Static, (self.value,)


@pickled
class Keys(NamedTuple):
    """The keys of a dict, in order."""

    keys: tuple[Hashable, ...]

    def unflatten(self, values: Iterable[Any]) -> ReadOnlyDict:
        return read_only(dict(zip(self.keys, values, strict=True)))


@pickled
class Container(NamedTuple):
    """A tuple, a dict or another node of a tree."""

    shell: Keys | PyTreeSpec
    items: tuple[Node, ...]


@pickled
class Layout:
    """A module's class and fields, and which leaf goes into each slot in them.

    There is a slot for each of its own arrays and its submodules' leaves, depth first. `slots` has
    the number of the leaf for each, and `index` has it for every dotted name.
    """

    def __init__(
        self,
        cls: type,
        fields: dict[str, Node],
        slots: tuple[int, ...],
        index: dict[str, int],
        frozen: frozenset[int],
    ) -> None:
        self.cls = cls
        self.fields = fields = _with_new_fields(cls, fields)
        self.frozen_leaves = frozen
        self.slots, self.index = slots, index
        first: dict[int, str] = {}
        for name, number in index.items():
            first.setdefault(number, name)
        self.names = tuple(first[number] for number in range(len(first)))
        self._statics = {k: v.value for k, v in fields.items() if isinstance(v, Static)}
        remaining = iter(slots)
        self._builders = [
            (name, rebuilder(node, remaining))
            for name, node in fields.items()
            if not isinstance(node, Static)
        ]
        self._key = cls, tuple(fields.items()), slots, frozen
        self._hash = hash(self._key)
        register_once(cls, _flatten, Layout.fill)

    def fill(self, leaves: Iterable[Any], pick: Callable[[Any], tuple[Any, ...]] = tuple) -> Any:
        """The module that has these leaves, or those that `pick` takes from them."""
        module: Any = object.__new__(self.cls)
        state = module.__dict__
        state.update(self._statics)
        state["_layout"] = self
        state["_leaves"] = own = pick(leaves)
        for name, build in self._builders:
            state[name] = build(own)
        return module

    def with_frozen(self, frozen: Collection[int]) -> Layout:
        """This layout with just these leaves frozen, in its submodules too."""
        flags = (number in frozen for number in self.slots)

        def marked(node: Node) -> Node:
            if isinstance(node, Layout):
                return node.with_frozen([i for i in range(len(node.names)) if next(flags)])
            if isinstance(node, Container):
                return Container(node.shell, tuple([marked(item) for item in node.items]))
            if isinstance(node, Leaf):
                next(flags)
            return node

        fields = {name: marked(node) for name, node in self.fields.items()}
        return Layout(self.cls, fields, self.slots, self.index, frozenset(frozen))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Layout):
            return False
        if self._key is not other._key:
            if self._hash != other._hash or self._key != other._key:
                return False
            # jit compares the same two at every call. A shared key makes that an `is`.
            self._key = other._key
        return True

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        # The cached hash would be wrong in another process.
        return Layout, (self.cls, self.fields, self.slots, self.index, self.frozen_leaves)

    def __deepcopy__(self, memo: dict[int, Any]) -> Layout:
        return self

    def __repr__(self) -> str:
        stars = [
            Text("*frozen" if i in self.frozen_leaves else "*") for i in range(len(self.names))
        ]
        return repr(self.fill(tuple(stars)))


def _with_new_fields(cls: Any, fields: dict[str, Node]) -> dict[str, Node]:
    """A pickle lacks the fields that its class has gained since. They take their defaults."""
    declared = dataclasses.fields(cls)
    new = {f.name: f.default for f in declared if f.name not in fields}
    if not new or any(default is dataclasses.MISSING for default in new.values()):
        return fields
    return {
        f.name: fields[f.name] if f.name in fields else Static(new[f.name]) for f in declared
    } | fields


class Text(str):
    """A string that is its own repr."""

    __repr__ = str.__str__


Node = Leaf | Static | Container | Layout


def rebuilder(node: Node, slots: Iterator[int]) -> Callable[[tuple[Any, ...]], Any]:
    """The function from a module's leaves to the value at `node`, which uses the next of `slots`.

    A jitted step rebuilds its model at every call, so all that can be is worked out here.
    """
    if isinstance(node, Leaf):
        return operator.itemgetter(next(slots))
    if isinstance(node, Static):
        return lambda leaves: node.value
    if isinstance(node, Container):
        items = [rebuilder(item, slots) for item in node.items]
        return lambda leaves: node.shell.unflatten([build(leaves) for build in items])
    numbers = [next(slots) for _ in node.names]
    if len(numbers) > 1:
        return functools.partial(node.fill, pick=operator.itemgetter(*numbers))
    # For fewer than two items, `itemgetter` gives a tuple only with a slice.
    run = slice(numbers[0], numbers[0] + 1) if numbers else slice(0)
    return functools.partial(node.fill, pick=operator.itemgetter(run))
