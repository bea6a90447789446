"""Sharded arrays: one logical array over many ranks."""

from parallel_device._sharding import rules  # noqa: F401  Importing them registers them.
from parallel_device._sharding.array import ShardedArray, shard
from parallel_device._sharding.mapping import shard_map
from parallel_device._sharding.placement import default_device
from parallel_device._sharding.tiling import P

__all__ = ["P", "ShardedArray", "default_device", "shard", "shard_map"]
