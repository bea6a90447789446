"""`fused`: a function that the simulator counts as one kernel."""

from __future__ import annotations

import functools
import math
import numbers
import types
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

from parallel_device._base import nests
from parallel_device._base.arrays import Simulated, value_of
from parallel_device._base.running import running
from parallel_device._base.traced import tracing
from parallel_device._driver.distributed import Distributed
from parallel_device._driver.engine import engine_of
from parallel_device._functions.names import own_name
from parallel_device._rank.commands import UsersRun
from parallel_device._rank.handles import Handle
from parallel_device._simulator.meter import VirtualMeter, virtual_meter
from parallel_device._simulator.tally import FusedTally
from parallel_device.errors import InvalidArgumentError

F = TypeVar("F", bound=Callable[..., Any])


def fused(fn: F, *, work: float = 1.0) -> F:
    """`fn`, which a simulator counts as one kernel. On a real backend it is just `fn`.

    The kernel does `work` times its FLOPs, such as 0.5 for causal attention, and moves and stores
    only its inputs and outputs. Its derivative is another kernel, which first recomputes it.
    """
    if not callable(fn):
        raise InvalidArgumentError(f"Only a function can be fused, but got {fn!r}.")
    if not isinstance(work, numbers.Real) or not 0 <= work < math.inf:
        raise InvalidArgumentError(f"work must be a number, zero or more, but got {work!r}.")
    return cast(F, _Fused(fn, float(work)))


class _Fused:
    def __init__(self, fn: Callable[..., Any], work: float) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._work, self._name = fn, work, own_name(fn)

    def __get__(self, instance: object, owner: object = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if running.context is None and (engine := _simulator_of(args, kwargs)):
            return engine.run(UsersRun(self._name, self, args, kwargs))
        if (meter := virtual_meter()) is None:
            return self._fn(*args, **kwargs)
        leaves, structure = nests.flatten_arguments(args, kwargs)

        def on_leaves(*values: Any) -> Any:
            args, kwargs = nests.unflatten_arguments(list(values), structure)
            return self._fn(*args, **kwargs)

        call = functools.partial(_call_as_kernel, meter, self._name, self._work)
        if tracing.under_way:
            from parallel_device._simulator.fused_derivative import call_traced

            return call_traced(call, on_leaves, leaves)
        return call(on_leaves, leaves)


def _call_as_kernel(meter: VirtualMeter, name: str, work: float, fn: Any, leaves: list[Any]) -> Any:
    """Call `fn`, and charge for all of it as one kernel. One inside another becomes part of it."""
    outer, line = meter.tally, meter.line
    meter.tally = tally = outer or FusedTally(meter.machine, _arrays_in(leaves))
    usual, tally.work = tally.work, tally.work * work
    try:
        result = fn(*leaves)
    finally:
        meter.tally, meter.line, tally.work = outer, line, usual
    if outer is None:
        made = [a for a in _arrays_in(result) if getattr(a, "_allocation", None) is tally.scratch]
        for array in made:
            array._allocation = meter.allocate(array)
        meter.charge_for(name, tally.total(made), is_fused=True)
    return result


def _arrays_in(nest: Any) -> list[Any]:
    found = {}
    for leaf in nests.leaves_of(nest):
        while type(leaf).__module__.startswith("autograd."):
            leaf = leaf._value
        if isinstance(leaf := value_of(leaf), np.ndarray | Simulated):
            found[id(leaf)] = leaf
    return list(found.values())


def _simulator_of(*arguments: Any) -> Any:
    """The engine of the simulator whose tensors these are, on which the call is then one step."""
    leaves = nests.leaves_of(arguments)
    if not tracing.under_way and not any(isinstance(leaf, Distributed) for leaf in leaves):
        for engine in (engine_of(leaf) for leaf in leaves if isinstance(leaf, Handle)):
            return engine if engine.backend.bytes_held() is not None else None
    return None
