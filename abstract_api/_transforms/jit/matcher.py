"""Generated Python that takes apart arguments like some earlier ones, and rejects all others.

For a tree of tensors that is several times quicker than flattening it and looking up its key.

    f([w, b], x)    ->    (v0, v1) = args; if type(v0) is not list: return; (v2, v3) = v0; ...
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from abstract_api._array.tensor import Tensor, stored_handle
from abstract_api._support import pytrees
from abstract_api._support.python_source import Source

Matcher = Callable[[tuple[Any, ...]], list[Tensor] | None]


def matcher_for(args: tuple[Any, ...]) -> Matcher | None:
    """What gives the leaves of arguments with the structure, specs and device of these.

    None if there is a leaf that is no tensor, or a container that it does not know.
    """
    writer = _Writer()
    try:
        lines = list(writer.children("args", args))
    except _UnknownNode:
        return None
    return writer.source.function("match", "args", [*lines, f"return [{', '.join(writer.leaves)}]"])


class _UnknownNode(Exception):
    pass


class _Writer:
    def __init__(self) -> None:
        self.source = Source()
        self.leaves: list[str] = []
        self._names = (f"v{i}" for i in itertools.count())

    def children(self, expression: str, children: Sequence[Any]) -> Iterator[str]:
        names = [next(self._names) for _ in children]
        yield f"try: [{', '.join(names)}] = {expression}"
        yield "except ValueError: return"
        for name, child in zip(names, children, strict=True):
            yield from self._node(name, child)

    def _node(self, name: str, node: Any) -> Iterator[str]:
        kind, constant = type(node), self.source.name
        yield f"if type({name}) is not {constant(kind)}: return"
        if kind is Tensor:
            self.leaves.append(name)
            handle = stored_handle(node)
            spec, context = constant(handle.spec), constant(handle.context)
            yield f"h = {name}._handle"
            yield f"if h.spec is not {spec} or h.context is not {context}: return"
        elif flatten := pytrees.REGISTERED.get(kind):
            children, static, *_ = flatten(node)
            yield f"parts, static = {constant(flatten)}({name}), {constant(static)}"
            yield "if not (parts[1] is static or parts[1] == static): return"
            yield from self.children("parts[0]", list(children))
        elif kind is dict and not node:
            yield f"if {name}: return"
        elif kind is dict:
            yield f"if [*{name}] != {constant([*node])}: return"
            yield from self.children(f"{name}.values()", list(node.values()))
        elif kind in (tuple, list) or pytrees.load_optree().is_namedtuple(node):
            yield from self.children(name, node)
        elif node is not None:
            raise _UnknownNode
