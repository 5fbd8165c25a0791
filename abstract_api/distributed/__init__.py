"""Collectives and data-parallel training, over a parallel context or a group of processes."""

from abstract_api._support.public_paths import publish as _publish
from abstract_api.distributed._collectives import (
    all_gather,
    all_reduce,
    average_gradients,
    barrier,
    broadcast,
    reduce_scatter,
)
from abstract_api.distributed._groups import rank, world_size
from abstract_api.distributed._saving import save
from abstract_api.distributed._sharding import rank_key, shard
from abstract_api.distributed._state import get_state, set_state
from abstract_api.distributed._world import init, shutdown

__all__ = [
    "all_gather",
    "all_reduce",
    "average_gradients",
    "barrier",
    "broadcast",
    "get_state",
    "init",
    "rank",
    "rank_key",
    "reduce_scatter",
    "save",
    "set_state",
    "shard",
    "shutdown",
    "world_size",
]
_publish(__name__, globals())
