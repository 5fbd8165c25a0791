"""Neural networks: modules, layers, activations, initialisers and losses."""

from abstract_api._array import neural as _neural
from abstract_api._array.neural import *  # noqa: F403
from abstract_api.nn import init
from abstract_api.nn._attention import MultiHeadAttention
from abstract_api.nn._cache import KeyValueCache
from abstract_api.nn._dropout import Dropout, dropout
from abstract_api.nn._freezing import freeze, trainable, unfreeze
from abstract_api.nn._linear import Embedding, Linear
from abstract_api.nn._losses import (
    binary_cross_entropy_with_logits,
    cross_entropy,
    huber_loss,
    l1_loss,
    mse_loss,
    one_hot,
)
from abstract_api.nn._module import Module, static
from abstract_api.nn._norms import BatchNorm, BatchNormState, LayerNorm, RMSNorm
from abstract_api.nn._recurrent import GRU, LSTM
from abstract_api.nn._sequential import Sequential
from abstract_api.nn._spatial import (
    AvgPool,
    Conv1d,
    Conv2d,
    ConvTranspose1d,
    ConvTranspose2d,
    MaxPool,
)
from abstract_api.nn._summary import summary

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
