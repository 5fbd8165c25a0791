"""Collectives, over the parts of a parallel context or a group of processes."""

from abstract_api.distributed._collectives import (
    all_gather,
    all_reduce,
    broadcast,
    rank,
    reduce_scatter,
    world_size,
)

__all__ = ["all_gather", "all_reduce", "broadcast", "rank", "reduce_scatter", "world_size"]
