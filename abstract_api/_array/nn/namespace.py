"""The functions of `ab.nn` that are ops, or close to them, gathered from their families."""

# ruff: noqa: F401 - the modules that are not used here are imported for the ops that they define.
from abstract_api._array.nn import adam, cross_entropy, linear
from abstract_api._array.nn.activations import (
    elu,
    gelu,
    leaky_relu,
    log_sigmoid,
    relu,
    sigmoid,
    silu,
    softplus,
)
from abstract_api._array.nn.attention import attention
from abstract_api._array.nn.convolution import conv, conv_transpose
from abstract_api._array.nn.normalization import batch_norm, layer_norm, rms_norm
from abstract_api._array.nn.pooling import avg_pool, max_pool
from abstract_api._array.nn.softmax import log_softmax, softmax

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
