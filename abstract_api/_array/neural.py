"""The functions of `ab.nn` that are ops, or close to them, gathered from their families."""

from abstract_api._array import (  # noqa: F401 - they define ops
    adam,
    add_product,
    checked_index,
    cross_entropy,
    linear,
)
from abstract_api._array.activations import (
    elu,
    gelu,
    leaky_relu,
    log_sigmoid,
    relu,
    sigmoid,
    silu,
    softplus,
)
from abstract_api._array.attention import attention
from abstract_api._array.convolution import conv, conv_transpose
from abstract_api._array.normalization import batch_norm, layer_norm, rms_norm
from abstract_api._array.pooling import avg_pool, max_pool
from abstract_api._array.softmax import log_softmax, softmax

__all__ = [
    "attention",
    "avg_pool",
    "batch_norm",
    "conv",
    "conv_transpose",
    "elu",
    "gelu",
    "layer_norm",
    "leaky_relu",
    "log_sigmoid",
    "log_softmax",
    "max_pool",
    "relu",
    "rms_norm",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
]
