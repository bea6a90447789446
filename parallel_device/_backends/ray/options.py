"""`Ray`: the options of the Ray backend. Making one does not import Ray."""

import contextlib
import math
import numbers
import sys
from collections.abc import Mapping
from dataclasses import dataclass

from parallel_device._backends.interface import Backend, BackendOptions
from parallel_device._backends.ray.cluster.forks import check_not_forked
from parallel_device._backends.ray.cluster.manners import leaving_the_process_alone
from parallel_device._backends.ray.request import ClusterRequest
from parallel_device._base.checks import seconds
from parallel_device._base.signals import HeldSignals
from parallel_device._rank.custom import CustomDevice
from parallel_device._rank.layout import Layout
from parallel_device.errors import InvalidArgumentError

PLACEMENTS = ("pack", "spread", "strict_pack", "strict_spread")


@dataclass(frozen=True, kw_only=True)
class Ray(BackendOptions):
    """Run each rank in a Ray actor.

    Args:
        address: The cluster to connect to. By default, the one that the program is connected to,
            else `RAY_ADDRESS`, else a private one on this machine.
        resources: The Ray resources of each rank. It gets one "CPU" unless this says otherwise.
        placement: How the ranks are put on nodes, as a placement group's strategy.
        startup_timeout: How many seconds to wait for the resources and the workers.
        direct: Whether workers on different nodes may connect to each other by TCP. Otherwise
            their data goes through Ray.
    """

    address: str | None = None
    resources: Mapping[str, float] | None = None
    placement: str = "pack"
    startup_timeout: float = 60
    direct: bool = True

    def __post_init__(self) -> None:
        if self.address is not None and not (isinstance(self.address, str) and self.address):
            raise InvalidArgumentError(
                f"address must be text such as 'host:6379', but got {self.address!r}."
            )
        if not isinstance(self.placement, str) or self.placement.lower() not in PLACEMENTS:
            raise InvalidArgumentError(
                f"placement must be one of {PLACEMENTS}, but got {self.placement!r}."
            )
        if self.resources is not None and not (
            isinstance(self.resources, Mapping)
            and all(isinstance(name, str) for name in self.resources)
            and all(map(_is_amount, self.resources.values()))
        ):
            raise InvalidArgumentError(
                f"resources must map names to amounts of zero or more, as in {{'CPU': 2}}, "
                f"but got {self.resources!r}."
            )
        seconds(self.startup_timeout, "startup_timeout")
        if not isinstance(self.direct, bool):
            raise InvalidArgumentError(f"direct must be True or False, but got {self.direct!r}.")

    def _open(self, layout: Layout, given: Mapping[int, object]) -> Backend:
        check_not_forked()
        with (
            HeldSignals(lets_repeats_through=True),  # A half-imported Ray cannot be imported again.
            contextlib.nullcontext() if "ray" in sys.modules else leaving_the_process_alone(),
        ):
            from parallel_device._backends.ray.backend import RayBackend

        devices = {rank: item for rank, item in given.items() if isinstance(item, CustomDevice)}
        request = ClusterRequest(
            self.address,
            dict(self.resources or {}),
            self.placement,
            self.startup_timeout,
            self.direct,
        )
        return RayBackend(layout, request, devices)


def _is_amount(value: object) -> bool:
    return isinstance(value, numbers.Real) and 0 <= float(value) < math.inf
