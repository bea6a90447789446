"""What a `pdev.Ray` asks of a cluster, once it has been checked."""

from collections.abc import Mapping
from typing import NamedTuple


class ClusterRequest(NamedTuple):
    address: str | None
    resources: Mapping[str, float]
    placement: str
    startup_timeout: float
    direct: bool
