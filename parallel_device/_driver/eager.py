"""Eager ops: one NumPy call, applied to each component."""

from typing import Any

from parallel_device._base import nests
from parallel_device._base.arrays import Simulated, value_of
from parallel_device._base.running import running
from parallel_device._driver.distributed import Distributed
from parallel_device._driver.in_caller import compute_without_step
from parallel_device._driver.policy import check_placement, chosen, placement_policy
from parallel_device._driver.results import ANYTHING, PIECES
from parallel_device._functions.description import Function
from parallel_device._functions.operand import Operand, apply_to_values, check_pure, leave_to
from parallel_device._rank.commands import Compute
from parallel_device._rank.handles import Handle, record_of
from parallel_device.errors import InvalidArgumentError


def apply(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a NumPy function on each component of the tensors among its arguments."""
    if running.context is not None:
        return apply_to_values(function, args, kwargs)
    if chosen.policy != "silent":
        check_placement(function, args, kwargs)
    if kwargs or function.mutates:
        check_pure(function, kwargs)
    if (result := compute_without_step(function.call, args, kwargs)) is not None:
        return result
    name, expected = function.name, ANYTHING
    engine: Any = None
    for leaf in nests.flatten_arguments(args, kwargs)[0]:
        if isinstance(leaf, Handle):
            record = record_of(leaf)
            if record.is_resource():
                raise InvalidArgumentError(
                    f"{name} cannot take a variable's handle; read it first."
                )
            engine = engine or record.owner
            expected = PIECES if record.is_piece else expected
        elif isinstance(leaf, Operand) and not isinstance(leaf, Simulated):
            if not isinstance(leaf, Distributed):
                return apply_unchecked(function, *nests.map_leaves(value_of, (args, kwargs)))
            with placement_policy("silent"):
                return leave_to(leaf, function, args, kwargs)
    if engine is None:
        raise InvalidArgumentError(f"{name} can take tensors only in lists, tuples and dicts.")
    command = Compute(name, function.call, args, kwargs, None, nests.of_outputs(function.outputs))
    return engine.run(command, expected)


def apply_unchecked(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """As `apply`, once the placement policy has had its say."""
    if chosen.policy == "silent":
        return apply(function, args, kwargs)
    with placement_policy("silent"):
        return apply(function, args, kwargs)
