"""A Ray cluster of several nodes on this machine's loopback, for demos, benchmarks and tests."""

import contextlib
from collections.abc import Iterator

import ray
from ray.cluster_utils import Cluster

from parallel_device._backends.ray.cluster.private import LEAN_CONFIG, private_environment

NODE = {"num_cpus": 32, "object_store_memory": 2**30}
# Ray writes a node off after five failed checks, which are three seconds apart by default.
CONFIG = {**LEAN_CONFIG, "health_check_period_ms": 1000}


@contextlib.contextmanager
def two_nodes() -> Iterator[Cluster]:
    """Start two nodes, and connect the program to them."""
    cluster = Cluster()
    try:
        with private_environment() as worker_environment:
            cluster.add_node(**NODE, include_dashboard=False, _system_config=dict(CONFIG))
            cluster.add_node(**NODE)
            runtime_env = {"env_vars": worker_environment}
            ray.init(cluster.address, logging_level="warning", runtime_env=runtime_env)
        yield cluster
    finally:
        ray.shutdown()
        cluster.shutdown()
