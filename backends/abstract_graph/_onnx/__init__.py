"""Export to ONNX. Importing this package needs `onnx`, and registers the rule of each op."""

from abstract_graph._onnx import (  # noqa: F401
    _arithmetic,
    _bits,
    _casts,
    _control,
    _cumulative,
    _error_function,
    _exponentials,
    _indexing,
    _reductions,
    _scalars,
    _shapes,
    _sorting,
    _trigonometry,
)
from abstract_graph._onnx._model import export

__all__ = ["export"]
