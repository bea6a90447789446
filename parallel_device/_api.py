"""The public names."""

import parallel_device.collectives as collectives
import parallel_device.errors as errors
import parallel_device.testing as testing
import parallel_device.variables as variables
from parallel_device._backends.ray.options import Ray
from parallel_device._base.cancellation import CancellationManager
from parallel_device._driver.device import ParallelDevice
from parallel_device._driver.policy import placement_policy
from parallel_device._driver.tensor import ParallelTensor
from parallel_device._gradients import grad, jvp, value_and_grad
from parallel_device._profiling import profile
from parallel_device._rank.context import check_cancelled, rank, size
from parallel_device._rank.custom import CustomDevice, LoggingDevice
from parallel_device._sharding import P, ShardedArray, default_device, shard, shard_map
from parallel_device._simulator import Machine, Simulator, abstract, charge, fused
from parallel_device.numpy import _device_side  # noqa: F401  It registers split arrays.
from parallel_device.numpy._files import store
from parallel_device.numpy._ready import block_until_ready
from parallel_device.variables import Variable

__all__ = [
    "CancellationManager",
    "CustomDevice",
    "LoggingDevice",
    "Machine",
    "P",
    "ParallelDevice",
    "ParallelTensor",
    "Ray",
    "ShardedArray",
    "Simulator",
    "Variable",
    "abstract",
    "block_until_ready",
    "charge",
    "check_cancelled",
    "collectives",
    "default_device",
    "errors",
    "fused",
    "grad",
    "jvp",
    "placement_policy",
    "profile",
    "rank",
    "shard",
    "shard_map",
    "size",
    "store",
    "testing",
    "value_and_grad",
    "variables",
]
