"""The functions of `ab.nn` that are ops, or close to them, gathered from their families."""

# These are imported for the ops that they define.
from abstract_api._array.nn import (  # noqa: F401
    adam as _adam,
    cross_entropy as _cross_entropy,
    linear as _linear,
)
from abstract_api._array.nn.activations import (
    elu as elu,
    gelu as gelu,
    leaky_relu as leaky_relu,
    log_sigmoid as log_sigmoid,
    relu as relu,
    sigmoid as sigmoid,
    silu as silu,
    softplus as softplus,
)
from abstract_api._array.nn.attention import attention as attention
from abstract_api._array.nn.convolution import conv as conv, conv_transpose as conv_transpose
from abstract_api._array.nn.normalization import (
    batch_norm as batch_norm,
    layer_norm as layer_norm,
    rms_norm as rms_norm,
)
from abstract_api._array.nn.pooling import avg_pool as avg_pool, max_pool as max_pool
from abstract_api._array.nn.softmax import log_softmax as log_softmax, softmax as softmax
