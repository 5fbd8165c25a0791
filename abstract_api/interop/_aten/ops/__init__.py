"""One plain function for each ATen op, by family.

A function takes every positional argument of the op's schema, and the keywords that the call gave.
It need not give torch's dtype, since the interpreter casts each result to the recorded one.
"""

from abstract_api.interop._aten.ops import (  # noqa: F401
    activations,
    autograd,
    control,
    convolution,
    creation,
    elementwise,
    indexing,
    matrices,
    normalization,
    pooling,
    reductions,
    scalars,
    sequences,
    shapes,
)
from abstract_api.interop._aten.ops.table import OPS as OPS, RANDOM as RANDOM
