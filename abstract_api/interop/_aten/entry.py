"""`from_torch_module`. The importer itself is loaded at its first use."""

from __future__ import annotations

import json
import os
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

from abstract_api._array import namespace as xp
from abstract_api._plugins.registry import torch_bridge
from abstract_api._support.public_paths import pickled
from abstract_api.errors import ArgumentError
from abstract_api.interop._imported import (
    ImportedModule,
    Ops,
    Program,
    checked_ops,
    imported_module,
    refuse_missing_ops,
)

_SUBJECT = "from_torch_module"


def from_torch_module(
    module: Any,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    ops: Ops | None = None,
) -> ImportedModule:
    """A `torch.nn.Module`, or an `ExportedProgram`, as a module that needs no torch to run.

    `args` and `kwargs` are an example of a call. Sizes are fixed at the example's, but for those in
    `dynamic_shapes`, which is as for `torch.export.export`. `ops` supplies or replaces ops, as in
    `{"mylib.foo": function}`. The parameters are copied, and keep their names, ties and frozen
    state. Persistent buffers are frozen parameters.
    """
    from abstract_api.interop._aten.interpreter import function_for, ops_in
    from abstract_api.interop._aten.ops import OPS
    from abstract_api.interop._aten.program import VERSION

    if isinstance(module, str | bytes | os.PathLike):
        raise ArgumentError(
            f"{_SUBJECT}: takes a module and not a file, since loading one unpickles it, which can "
            "run any code. If you trust the file, pass torch.export.load(path)."
        )
    supplied = {name.replace("::", "."): f for name, f in checked_ops(_SUBJECT, ops).items()}
    exported = torch_bridge().export_module(
        module, args, kwargs, dynamic_shapes, known=OPS.keys(), supplied=supplied.keys()
    )
    needed = ops_in(exported.document["graph"])
    refuse_missing_ops(
        _SUBJECT,
        (op.removesuffix(".default") for op in needed if function_for(op, supplied) is None),
    )
    text = json.dumps(exported.document, separators=(",", ":")).encode()
    constants = [(x.dtype.name, x.shape, x.tobytes()) for x in exported.constants]
    program = torch_program(VERSION, zlib.compress(text), constants, supplied)
    distinct = {id(x): x for x in exported.parameters.values()}
    tensors = {key: xp.asarray(x, copy=True) for key, x in distinct.items()}
    parameters = {name: tensors[id(x)] for name, x in exported.parameters.items()}
    return imported_module(_SUBJECT, program, parameters, exported.frozen)


@pickled
def torch_program(version: int, document: bytes, constants: Any, ops: Ops) -> Program:
    """The program that pickles hold. Its ops are many, so they are imported at first use."""
    from abstract_api.interop._aten.program import TorchProgram

    return TorchProgram(version, document, constants, ops)
