"""Telling that it is no use to wait for a place on the cluster."""

import json
import time
from collections.abc import Sequence

import ray
from ray._private import ray_constants
from ray.autoscaler.v2.sdk import get_cluster_resource_state
from ray.experimental.internal_kv import internal_kv_get_gcs_client

from parallel_device._backends.ray.cluster.placement import Reservation, Slot
from parallel_device._backends.ray.request import ClusterRequest
from parallel_device.errors import ResourceExhaustedError

_ASKING_SECONDS = 0.5


class RoomWatch:
    """Checks repeatedly that there is room, since Ray counts a lost node for some seconds more."""

    def __init__(
        self, reservation: Reservation, request: ClusterRequest, slots: Sequence[Slot]
    ) -> None:
        self._reservation, self._request, self._slots = reservation, request, slots
        self._due = 0.0

    def check(self) -> None:
        """Raise if the slots cannot all fit, whatever other jobs free, and no node is to come."""
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + _ASKING_SECONDS
            if (lack := self._describe_lack()) and not may_grow():
                raise ResourceExhaustedError(
                    f"There is no spare node, and no autoscaler to add one. {lack}\n"
                    f"Add a node and call recover() again, or go on with resize()."
                )

    def _describe_lack(self) -> str:
        if error := self._reservation.shortage(len(self._slots), ray.cluster_resources(), "has"):
            return str(error).partition(" Use fewer")[0]
        if self._request.placement.lower() != "strict_spread":
            return ""
        groups = [slot.group for slot in self._slots if slot.group is not None]
        needed = max(map(groups.count, groups), default=0)
        nodes = sum(node["Alive"] for node in ray.nodes())  # type: ignore[no-untyped-call]
        lack = f"strict_spread needs {needed} nodes, but the cluster has {nodes}."
        return lack if needed > nodes else ""


def may_grow() -> bool:
    """Whether an autoscaler may add nodes. Ray has no public way to ask."""
    try:
        client = internal_kv_get_gcs_client()  # type: ignore[no-untyped-call]
        nodes = get_cluster_resource_state(client).node_states
        # KubeRay and the newer autoscaler tell each node its type, or the machine that it is.
        if any(node.ray_node_type_name or node.instance_id for node in nodes):
            return True
        # The older one reports the types, and makes one up for each node if it manages none.
        status = client.internal_kv_get(ray_constants.DEBUG_AUTOSCALING_STATUS.encode(), None)
        types = json.loads(status or "{}").get("autoscaler_report", {}).get("active_nodes", ())
        return not {f"node_{node.node_id.hex()}" for node in nodes}.issuperset(types)
    except Exception:  # A later Ray may keep these elsewhere, and waiting is always safe.
        return True
