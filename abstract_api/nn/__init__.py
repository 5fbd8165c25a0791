"""Neural networks: modules, layers, activations, initialisers and losses."""

from abstract_api._array.nn.namespace import *  # noqa: F403
from abstract_api._support.public_paths import export_all as _export_all
from abstract_api.nn import init as init
from abstract_api.nn._functions.adaptive_pooling import (
    adaptive_avg_pool as adaptive_avg_pool,
    adaptive_max_pool as adaptive_max_pool,
)
from abstract_api.nn._functions.ctc import ctc_loss as ctc_loss
from abstract_api.nn._functions.grid_sampling import grid_sample as grid_sample
from abstract_api.nn._functions.resampling import interpolate as interpolate
from abstract_api.nn._functions.rotary import rotary_embedding as rotary_embedding
from abstract_api.nn._functions.sampling import (
    filter_logits as filter_logits,
    sample_logits as sample_logits,
)
from abstract_api.nn._layers.attention import MultiHeadAttention as MultiHeadAttention
from abstract_api.nn._layers.dropout import Dropout as Dropout, dropout as dropout
from abstract_api.nn._layers.group_norms import (
    GroupNorm as GroupNorm,
    InstanceNorm as InstanceNorm,
    group_norm as group_norm,
    instance_norm as instance_norm,
    normalize as normalize,
)
from abstract_api.nn._layers.key_value_cache import KeyValueCache as KeyValueCache
from abstract_api.nn._layers.linear import Embedding as Embedding, Linear as Linear
from abstract_api.nn._layers.lora import LoRA as LoRA
from abstract_api.nn._layers.norms import (
    BatchNorm as BatchNorm,
    BatchNormState as BatchNormState,
    LayerNorm as LayerNorm,
    RMSNorm as RMSNorm,
)
from abstract_api.nn._layers.quantized import (
    QuantizedEmbedding as QuantizedEmbedding,
    QuantizedLinear as QuantizedLinear,
    quantize as quantize,
)
from abstract_api.nn._layers.recurrent import GRU as GRU, LSTM as LSTM
from abstract_api.nn._layers.sequential import (
    Flatten as Flatten,
    Identity as Identity,
    Sequential as Sequential,
)
from abstract_api.nn._layers.spatial import (
    AdaptiveAvgPool as AdaptiveAvgPool,
    AdaptiveMaxPool as AdaptiveMaxPool,
    AvgPool as AvgPool,
    Conv1d as Conv1d,
    Conv2d as Conv2d,
    Conv3d as Conv3d,
    ConvTranspose1d as ConvTranspose1d,
    ConvTranspose2d as ConvTranspose2d,
    ConvTranspose3d as ConvTranspose3d,
    MaxPool as MaxPool,
)
from abstract_api.nn._layers.transformer import (
    TransformerDecoderLayer as TransformerDecoderLayer,
    TransformerEncoderLayer as TransformerEncoderLayer,
)
from abstract_api.nn._losses import (
    binary_cross_entropy_with_logits as binary_cross_entropy_with_logits,
    cross_entropy as cross_entropy,
    huber_loss as huber_loss,
    kl_div as kl_div,
    l1_loss as l1_loss,
    mse_loss as mse_loss,
    one_hot as one_hot,
)
from abstract_api.nn._modules.freezing import (
    freeze as freeze,
    partition as partition,
    trainable as trainable,
    unfreeze as unfreeze,
)
from abstract_api.nn._modules.module import Module as Module, static as static
from abstract_api.nn._modules.summary import summary as summary

_export_all(globals())
