"""Between the nests that users pass and the plain arrays that travel.

An accelerator's blocks travel as they are only on threads, and if all ranks are accelerators.
Otherwise this is where they are staged through the host.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from parallel_device._base import nests
from parallel_device._base.arrays import Array, Block, as_array
from parallel_device._base.checks import integer
from parallel_device._rank.adapter import adapted
from parallel_device._rank.component import Component
from parallel_device._rank.context import StepContext, current
from parallel_device._rank.layout import Group
from parallel_device._rank.meter import Meter
from parallel_device._rank.transport import Plan, Routes
from parallel_device.errors import InvalidArgumentError

_USUAL_DTYPES = frozenset(map(np.dtype, "?bBhHiIlLefdgFDG"))


def is_card_to_card(context: StepContext) -> bool:
    return context.layout.has_only_accelerators and context.transport.shares_objects


def plain_arrays(
    x: Any, component: Component, meter: Meter | None
) -> tuple[list[Array], nests.Structure, bool]:
    """The arrays of `x`, its structure, and whether they only stand for abstract ones."""
    if type(x) is np.ndarray and meter is None and x.dtype in _USUAL_DTYPES and component.is_host:
        return [x], nests.LEAF, False
    leaves, structure = nests.flatten(x)
    if not component.is_host:
        leaves = list(map(component.adapt, leaves))
    arrays = list(map(_native_array, leaves))
    if not component.is_host:
        on: Any = component
        goes_direct = is_card_to_card(current("A collective"))
        arrays = [adapted(on, array) if goes_direct else np.asarray(array) for array in arrays]
    arrays, is_abstract = (arrays, False) if meter is None else meter.inputs(arrays)
    return arrays, structure, is_abstract


def nest_of(
    arrays: list[Array],
    structure: nests.Structure,
    is_abstract: bool,
    component: Component,
    meter: Meter | None,
) -> Any:
    if meter is not None:
        arrays = meter.outputs(arrays, is_abstract)
    if not component.is_host:
        arrays = list(map(component.for_step, arrays))
    return arrays[0] if structure is nests.LEAF else structure.unflatten(arrays)


def route_through_host(
    component: Component, route: Callable[[Routes, Plan], None], outgoing: Routes, plan: Plan
) -> None:
    """Call `route` with host arrays in place of any blocks that are sent or received into."""
    landings: list[tuple[Block, Array]] = []

    def landing_for(target: Block) -> Array:
        if isinstance(target, np.ndarray):
            return target
        landings.append((target, np.empty(target.shape, target.dtype)))
        return landings[-1][1]

    def host_plan(notes: Any) -> Routes:
        return {source: list(map(landing_for, own)) for source, own in plan(notes).items()}

    route({to: list(map(component.to_host, own)) for to, own in outgoing.items()}, host_plan)
    for target, landing in landings:
        target[...] = component.from_host(landing)


def member(group: Group, position: Any, name: str) -> int:
    index, last = integer(position, name), len(group.ranks) - 1
    if not 0 <= index <= last:
        raise InvalidArgumentError(
            f"{name} must be a position in the group, 0 to {last}, but got {index}."
        )
    return index


def _native_array(leaf: Any) -> Array:
    array = as_array(leaf)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
