"""One plain function for each ONNX op, named for it. See table.py for how they are called."""

from abstract_api.interop._onnx.ops import (  # noqa: F401
    activations,
    attention,
    casts,
    control,
    convolution,
    elementwise,
    fused,
    indexing,
    microsoft,
    normalization,
    pooling,
    quantization,
    random_draws,
    recurrent,
    reductions,
    regions,
    resize,
    shapes,
    signal,
)
from abstract_api.interop._onnx.ops.table import OPS as OPS, supplied_function as supplied_function
