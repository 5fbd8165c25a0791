"""Working with other frameworks: their models here, and our code inside their programs."""

from abstract_api._support.public_paths import export_all as _export_all
from abstract_api.interop._aten.entry import from_torch_module as from_torch_module
from abstract_api.interop._imported import ImportedModule as ImportedModule
from abstract_api.interop._native.closures import closure_convert as closure_convert
from abstract_api.interop._native.function import native as native
from abstract_api.interop._onnx.entry import from_onnx as from_onnx
from abstract_api.interop._torch import (
    _linearize as _linearize,  # The first release's pickles of a `torch_module` name it here.
    from_torch as from_torch,
    to_torch as to_torch,
    torch_module as torch_module,
)

_export_all(globals())
