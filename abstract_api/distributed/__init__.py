"""Collectives, and data-parallel and sharded training, over a parallel context or processes."""

from abstract_api._support.public_paths import export_all as _export_all
from abstract_api.distributed._collectives import (
    all_gather as all_gather,
    all_reduce as all_reduce,
    all_to_all as all_to_all,
    average_gradients as average_gradients,
    barrier as barrier,
    broadcast as broadcast,
    reduce_scatter as reduce_scatter,
)
from abstract_api.distributed._groups import rank as rank, world_size as world_size
from abstract_api.distributed._saving import save as save
from abstract_api.distributed._sharded_models import (
    gather_model as gather_model,
    shard_model as shard_model,
)
from abstract_api.distributed._shares import rank_key as rank_key, shard as shard
from abstract_api.distributed._state import get_state as get_state, set_state as set_state
from abstract_api.distributed._world import init as init, shutdown as shutdown

_export_all(globals())
