"""`from_onnx`. The importer itself is loaded at its first use."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from abstract_api.interop._imported import ImportedModule, Ops, checked_ops
from abstract_api.interop._onnx import program as program  # Unpickling looks for it.

if TYPE_CHECKING:
    import onnx


def from_onnx(
    path_or_model: str | os.PathLike[str] | bytes | onnx.ModelProto, *, ops: Ops | None = None
) -> ImportedModule:
    """An ONNX model as a module, whose parameters are its initializers, on the current device.

    Call it with the model's inputs, by position or by name. It returns one output, or a tuple.
    A model that draws random numbers also takes `key=`.

    `ops` supplies or replaces ops, as in `{"com.acme.Scale": lambda x, *, by: x * by}`. Each
    function takes tensors, and the node's attributes as keywords.

    Raises `FormatError` for a bad file, and `UnsupportedError` with all the ops that are missing.
    """
    from abstract_api.interop._onnx import importer

    supplied = checked_ops("from_onnx", ops)
    return importer.module_of(importer.read(path_or_model, supplied), supplied)
