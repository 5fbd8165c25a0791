"""Neural networks: modules, layers, activations, initialisers and losses."""

from abstract_api._array.nn import namespace as _neural
from abstract_api._array.nn.namespace import *  # noqa: F403
from abstract_api._support.public_paths import publish as _publish
from abstract_api.nn import init
from abstract_api.nn._layers.attention import MultiHeadAttention
from abstract_api.nn._layers.dropout import Dropout, dropout
from abstract_api.nn._layers.key_value_cache import KeyValueCache
from abstract_api.nn._layers.linear import Embedding, Linear
from abstract_api.nn._layers.norms import BatchNorm, BatchNormState, LayerNorm, RMSNorm
from abstract_api.nn._layers.recurrent import GRU, LSTM
from abstract_api.nn._layers.sequential import Sequential
from abstract_api.nn._layers.spatial import (
    AvgPool,
    Conv1d,
    Conv2d,
    ConvTranspose1d,
    ConvTranspose2d,
    MaxPool,
)
from abstract_api.nn._losses import (
    binary_cross_entropy_with_logits,
    cross_entropy,
    huber_loss,
    l1_loss,
    mse_loss,
    one_hot,
)
from abstract_api.nn._modules.freezing import freeze, trainable, unfreeze
from abstract_api.nn._modules.module import Module, static
from abstract_api.nn._modules.summary import summary

__all__ = [
    "GRU",
    "LSTM",
    "AvgPool",
    "BatchNorm",
    "BatchNormState",
    "Conv1d",
    "Conv2d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "Dropout",
    "Embedding",
    "KeyValueCache",
    "LayerNorm",
    "Linear",
    "MaxPool",
    "Module",
    "MultiHeadAttention",
    "RMSNorm",
    "Sequential",
    "binary_cross_entropy_with_logits",
    "cross_entropy",
    "dropout",
    "freeze",
    "huber_loss",
    "init",
    "l1_loss",
    "mse_loss",
    "one_hot",
    "static",
    "summary",
    "trainable",
    "unfreeze",
]
__all__ += _neural.__all__
_publish(__name__, globals())
