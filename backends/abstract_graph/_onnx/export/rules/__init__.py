"""How each op is written as ONNX nodes. Importing this package registers every rule."""

from abstract_graph._onnx.export.rules import (  # noqa: F401
    arithmetic,
    bits,
    casts,
    control,
    cumulative,
    error_function,
    exponentials,
    indexing,
    reductions,
    scalars,
    shapes,
    sorting,
    trigonometry,
)
