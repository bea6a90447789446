"""Reserving a place on the cluster for each rank."""

import collections
import os
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from parallel_device._backends.ray.request import ClusterRequest
from parallel_device._base.signals import HeldSignals
from parallel_device._rank.cards import cupy_for
from parallel_device._rank.layout import ComponentSpec
from parallel_device.errors import InvalidArgumentError, ResourceExhaustedError

# A bundle must reserve something, even for a rank that asks for nothing.
_TOKEN_BUNDLE = {"CPU": 0.001}
_PARTS = 10_000  # Ray counts a resource in this many.


class Slot(NamedTuple):
    """Where a worker runs, and so does its replacement: a bundle or, with no group, a node."""

    group: Any
    number: int
    gpus: float = 0  # A GPU rank's share of its card.


class Reservation:
    """A device's room on the cluster: a node for a rank that names a task, or else a bundle."""

    def __init__(self, request: ClusterRequest, is_private: bool) -> None:
        self._request, self._is_private = request, is_private
        wanted = {"CPU": 1, **request.resources}
        self._resources = {name: float(amount) for name, amount in wanted.items() if amount}
        self._nodes = _living_nodes()
        self._bundles: list[Slot] = []
        self._gpus = 0.0  # The sum of the GPU ranks' shares.

    def reserve(self, places: Sequence[ComponentSpec], taken: Collection[Slot]) -> list[Slot]:
        """Return a slot for each place. Bundles that are no longer `taken` are used again."""
        for name, task, *_ in places:
            if task is not None and task >= len(self._nodes):
                raise InvalidArgumentError(
                    f"{name} needs node number {task}, but the cluster has {len(self._nodes)} "
                    f"nodes, numbered from 0."
                )
        ranks, shares = len(places) + len(taken), self._divide_cards(places)
        self._gpus = sum(shares)
        # A private cluster never grows, so there is nothing to wait for.
        if self._is_private and (error := self.shortage(ranks, ray.cluster_resources(), "has")):
            raise error
        missing = sum(place.task is None for place in places) - len({*self._bundles} - {*taken})
        if missing > 0:
            # A device with GPUs is never resized, so its places all come at once, in order.
            own = [s for s, p in zip(shares, places, strict=True) if p.task is None][:missing]
            bundles = [self._with_gpus(share) or _TOKEN_BUNDLE for share in own]
            # A group that is made but not noted would stay reserved until the program ends.
            with HeldSignals(lets_repeats_through=True):
                try:
                    group = placement_group(bundles, strategy=self._request.placement.upper())
                except ValueError as error:
                    raise InvalidArgumentError(f"Ray refuses these resources: {error}") from error
                self._bundles += [Slot(group, index, share) for index, share in enumerate(own)]
        free = (slot for slot in self._bundles if slot not in taken)
        pairs = zip(places, shares, strict=True)
        return [next(free) if p.task is None else Slot(None, p.task, share) for p, share in pairs]

    def actor_options(self, slot: Slot) -> dict[str, Any]:
        custom, seed = self._with_gpus(slot.gpus), os.environ.get("PYTHONHASHSEED", "")
        return {
            "num_cpus": custom.pop("CPU", 0),
            "num_gpus": custom.pop("GPU", 0),
            "memory": custom.pop("memory", None),
            "resources": custom,
            # Ranks on threads go through a set of strings in one order, so these must too.
            "runtime_env": {"env_vars": {"PYTHONHASHSEED": seed if seed.isdigit() else "0"}},
            "scheduling_strategy": self._strategy(slot),
        }

    def why_not_started(self, ranks: int) -> ResourceExhaustedError:
        """Make the error for `ranks` workers that have not started in time."""
        free = ray.available_resources()
        return (
            self.shortage(ranks, ray.cluster_resources(), "has")
            or (None if self._is_reserved() else self.shortage(ranks, free, "has only unused"))
            or ResourceExhaustedError(
                f"{ranks} workers, each needing {self._resources}, did not start within "
                f"{self._request.startup_timeout:g} s. The cluster has the resources in total, but "
                f"perhaps not on the nodes that placement={self._request.placement!r} and the "
                f"components' tasks allow. If it is only slow, raise startup_timeout."
            )
        )

    def shortage(
        self, ranks: int, supply: dict[str, float], verb: str
    ) -> ResourceExhaustedError | None:
        totals = {"GPU": self._gpus} | {name: ranks * own for name, own in self._resources.items()}
        missing = [
            f"{amount:g} {name}, but the cluster {verb} {supply.get(name, 0):g}"
            for name, amount in totals.items()
            if amount > supply.get(name, 0) + 1e-9
        ]
        if not missing:
            return None
        return ResourceExhaustedError(
            f"Too few Ray resources: {ranks} ranks need {'; and '.join(missing)}. "
            f"Use fewer ranks, or ask for less with pdev.Ray(resources=...)."
        )

    def release(self, taken: Collection[Slot]) -> None:
        """Give up the placement groups in which no slot is `taken`. Ray frees only whole ones."""
        needed = {slot.group for slot in taken}
        for group in self._groups() - needed:
            remove_placement_group(group)
        self._bundles = [slot for slot in self._bundles if slot.group in needed]

    def _divide_cards(self, places: Sequence[ComponentSpec]) -> list[float]:
        """Return each place's share of its GPU, or 0 if the request itself asks for GPUs."""
        gpus = [place for place in places if place.card is not None]
        for place in gpus if self._is_private else ():  # Its machine is this one.
            cupy_for(place.card or 0, place.name)
        counts = collections.Counter(gpus if "GPU" not in self._resources else ())
        return [_PARTS // counts[place] / _PARTS if place in counts else 0 for place in places]

    def _with_gpus(self, share: float) -> dict[str, float]:
        return self._resources | ({"GPU": share} if share else {})

    def _groups(self) -> set[Any]:
        return {slot.group for slot in self._bundles}

    def _is_reserved(self) -> bool:
        return {ray.util.placement_group_table(g)["state"] for g in self._groups()} == {"CREATED"}

    def _strategy(self, slot: Slot) -> Any:
        if slot.group is not None:
            return PlacementGroupSchedulingStrategy(slot.group, slot.number)
        task, living = slot.number, _living_nodes()
        if self._nodes[task] not in living:
            newcomers = [node for node in living if node not in self._nodes]
            self._nodes[task] = (newcomers or living)[0]
        return NodeAffinitySchedulingStrategy(self._nodes[task], soft=False)


def _living_nodes() -> list[str]:
    """Return the ids of the head, and then of the other nodes by address and id."""
    nodes = [node for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
    nodes.sort(
        key=lambda node: (
            "node:__internal_head__" not in node["Resources"],
            node["NodeManagerAddress"],
            node["NodeID"],
        )
    )
    return [node["NodeID"] for node in nodes]
