"""The arguments of one call of a jitted function, flattened, and sorted into arrays and statics."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from abstract_api import tree
from abstract_api._core.specs import TensorSpec
from abstract_api._dispatch.scope import placement
from abstract_api._support import pytrees
from abstract_api._transforms.base.devices import first_device
from abstract_api._transforms.base.leaves import (
    Array,
    array_for,
    as_array,
    spec_of_array,
)
from abstract_api.errors import ArgumentError

DeclaredSpecs = dict[tuple[Any, ...], TensorSpec]
"""The `specs` that were given to `jit`, by the path of their leaf in `(args, kwargs)`."""


class FlatCall:
    """The leaves of `(args, kwargs)`. Each is an array, which the graph takes, or else static."""

    def __init__(self, name: str, args: Any, kwargs: Any, declared: DeclaredSpecs) -> None:
        self.leaves, self.structure = pytrees.flatten_as_written((args, kwargs))
        self.specs = _at_leaves(name, declared, self.structure)
        """For each leaf, the spec that it is traced with, or None if it is static."""
        self.arrays: list[Array] = []
        self.positions: list[int] = []
        """Which leaves the `arrays` come from."""
        for i, (leaf, spec) in enumerate(zip(self.leaves, self.specs, strict=True)):
            array = as_array(leaf) if spec is None else array_for(leaf, spec)
            if array is not None:
                self.specs[i] = spec or spec_of_array(array)
                self.arrays.append(array)
                self.positions.append(i)
        device = first_device(name, self.arrays)
        self.device, self.device_is_default = device or placement(), device is None


def declared_specs(specs: Sequence[Any] | None) -> DeclaredSpecs:
    """The `specs` argument of `jit`, checked."""
    if specs is None:
        return {}
    leaves, structure = tree.flatten([specs if isinstance(specs, tuple | list) else [specs]])
    if not all(isinstance(leaf, TensorSpec) for leaf in leaves):
        raise ArgumentError(f"jit: specs holds TensorSpecs and Nones, not {specs!r:.200}")
    return dict(zip(structure.paths(), leaves, strict=True))


def _at_leaves(
    name: str, specs: DeclaredSpecs, structure: pytrees.PyTreeSpec
) -> list[TensorSpec | None]:
    if not specs:
        return [None] * structure.num_leaves
    paths = structure.paths()
    if strays := specs.keys() - set(paths):
        path = strays.pop()
        where = "".join(f"[{step!r}]" for step in path[1:])
        raise ArgumentError(
            f"jit of {name}: specs{where} is a {specs[path]}, but the positional arguments have "
            "no array there"
        )
    return list(map(specs.get, paths))
