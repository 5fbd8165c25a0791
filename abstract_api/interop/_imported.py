"""What the importers share: the module that they give, and how its ops are looked up."""

from __future__ import annotations

import abc
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from abstract_api import nn
from abstract_api._support.printable import printable
from abstract_api.errors import ArgumentError, UnsupportedError
from abstract_api.nn._modules.layout import layout_of
from abstract_api.nn._modules.module import fields_of, module_of

Ops = Mapping[str, Callable[..., Any]]
"""Plain functions, by the names of the foreign ops that they compute."""


class Program(abc.ABC):
    """All of an imported model but its parameters. It holds nothing of the framework it came from.

    Two imports of one model are equal, so their modules share traces and optimiser states.
    """

    description: str
    """What a module's repr shows, as in "ONNX graph 'resnet', 122 nodes"."""
    digest: bytes
    """A hash of the nodes, the constants and the signature."""
    ops: Ops
    """The functions that the user supplied."""

    @abc.abstractmethod
    def run(
        self, parameters: Mapping[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Call the model as the original is called. A tied parameter is under all its names."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and (self.digest, self.ops) == (other.digest, other.ops)

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"<{printable(self.description)}>"


class ImportedModule(nn.Module):
    """A model from `from_onnx` or `from_torch_module`, which is called as the original is.

    It has no submodules. Each parameter is under its original name, dots and all.
    """

    _program: Program = nn.static()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._program.run(fields_of(self), args, kwargs)


def imported_module(
    subject: str, program: Program, parameters: Mapping[str, Any], frozen: Collection[str] = ()
) -> ImportedModule:
    """The module of a program. Names that hold the same tensor are tied."""
    for name in parameters:
        if hasattr(ImportedModule, name) or name in ("_program", "_layout", "_leaves"):
            raise UnsupportedError(
                f"{subject}: the parameter {name!r} has the name of a member of Module. Rename it."
            )
    module = module_of(ImportedModule, {"_program": program, **parameters})
    # `nn.freeze` would read brackets in a name as wildcards.
    layout = layout_of(module)
    numbers = {layout.index[name] for name in frozen}
    return layout.with_frozen(numbers).fill(module.named_parameters().values())  # type: ignore[no-any-return]


def checked_ops(subject: str, ops: Ops | None) -> dict[str, Callable[..., Any]]:
    """A copy of the argument `ops`."""
    if ops is None:
        return {}
    if not isinstance(ops, Mapping) or not all(
        isinstance(name, str) and callable(f) for name, f in ops.items()
    ):
        raise ArgumentError(f"{subject}: ops maps names of ops to functions, not {ops!r:.80}")
    return dict(ops)


def refuse_missing_ops(subject: str, missing: Iterable[str]) -> None:
    """Raise one error that lists all these ops, if there are any."""
    if names := sorted(set(missing)):
        raise UnsupportedError(
            f"{subject}: the model needs ops that the importer lacks: "
            f"{printable(', '.join(names))}. Supply each as a function of tensors, as in "
            f"ops={{{names[0]!r}: function}}."
        )
