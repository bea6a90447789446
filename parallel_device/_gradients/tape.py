"""How a rank records its collectives while it differentiates. `rules.py` has their derivatives."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from autograd.extend import defjvp_argnums, defvjp_argnums, primitive, vspace
from autograd.tracer import getval, isbox

from parallel_device._base import nests
from parallel_device._gradients.bundles import item, items
from parallel_device._gradients.dtypes import cast_like, is_inexact
from parallel_device._gradients.rules import (
    COMPOSED,
    TRANSPOSES,
    Contribution,
    RecordedCall,
    reduce_nonlinearly,
)
from parallel_device._rank.context import current
from parallel_device.collectives._entry import share_quietly
from parallel_device.collectives._requests import finished
from parallel_device.errors import UnimplementedError


class CollectiveTape:
    """Intercepts a rank's collectives while it differentiates, and chains them by a token."""

    def __init__(self) -> None:
        self.token: Any = 0.0
        self.levels: set[int] = set()  # Of the traces that the token is in.

    def __call__(self, fn: Callable[..., Any], options: dict[str, Any]) -> Any:
        if "x" not in options:
            return fn(**options)
        leaves, structure = nests.flatten(options.pop("x"))
        if not self.levels.issuperset(level for leaf in leaves for level in _levels(leaf)):
            raise UnimplementedError(
                f"{fn.__name__} cannot be differentiated by autograd's own grad or checkpoint. "
                f"Use pdev.grad, value_and_grad or jvp."
            )
        if fn.__name__ == "send":
            if any(map(isbox, leaves)):
                raise UnimplementedError("send cannot be differentiated. Use permute, which can.")
            return fn(structure.unflatten(leaves), **options)
        wait = options.pop("wait", True)
        result = self._record(fn, leaves, structure, options)
        return result if wait else finished(current("grad"), fn.__name__, result)

    def _record(
        self, fn: Any, leaves: list[Any], structure: nests.Structure, options: dict[str, Any]
    ) -> Any:
        """Run a collective, and put it in the trace if any member's input is traced."""
        is_traced = any(map(isbox, leaves))
        if "pairs" in options:
            options["pairs"] = list(options["pairs"])
        counts = options.get("counts")
        shapes = [np.shape(getval(leaf)) for leaf in leaves]
        own = Contribution(is_traced, shapes, None if counts is None else list(map(int, counts)))
        kind = f"{fn.__name__} inside grad"
        members = share_quietly(current("grad"), own, options["group"], kind)
        if not any(member.is_traced for member in members):
            return fn(structure.unflatten(leaves), **options)
        if composed := COMPOSED.get(fn.__name__):
            return composed(structure.unflatten(leaves), **options)
        if options.get("op", "sum") not in ("sum", "mean"):
            return reduce_nonlinearly(fn, leaves, structure, options)
        call = RecordedCall(self, fn, structure, options, list(members))
        token, self.token = self.token, 0.0
        token, *results = items(_linear(token, call, *leaves))
        self.token = token + self.token  # Forward mode may have put more collectives on it.
        for index, result in zip(call.traced, results, strict=True):
            call.outputs[index] = result
        outputs, call.outputs = call.outputs, []
        return call.result.unflatten(outputs)


def _levels(value: Any) -> Iterator[int]:
    while isbox(value):
        yield value._trace
        value = value._value  # noqa: SLF001


@primitive  # type: ignore[untyped-decorator]
def _linear(token: Any, call: RecordedCall, *leaves: Any) -> tuple[Any, ...]:
    """Run a linear collective as one of autograd's primitives. The token passes through it."""
    result = call.fn(call.structure.unflatten(leaves), **call.options)
    call.outputs, call.result = nests.flatten(result)
    call.traced = [index for index, output in enumerate(call.outputs) if is_inexact(output)]
    return token, *(call.outputs[index] for index in call.traced)


def _linear_vjp(argnums: Any, ans: Any, args: Any, kwargs: Any) -> Callable[[Any], Any]:
    call, spaces = args[1], {number: vspace(args[number]) for number in argnums}

    def backward(g: Any) -> list[Any]:
        token, *outputs = getval(ans)
        made = enumerate(zip(call.traced, outputs, strict=True), start=1)
        cotangents = {index: cast_like(g.of(at, output), output) for at, (index, output) in made}
        transposed = TRANSPOSES[call.fn.__name__](call, cotangents)
        found = {0: g.of(0, token), **{index + 2: value for index, value in transposed.items()}}
        return [found[number] if number in found else spaces[number].zeros() for number in argnums]

    return backward


def _linear_jvp(argnums: Any, gs: Any, ans: Any, args: Any, kwargs: Any) -> Any:
    call, given = args[1], dict(zip(argnums, gs, strict=True))
    tangents = [
        cast_like(given[number], leaf) if number in given else np.zeros_like(getval(leaf))
        for number, leaf in enumerate(args[2:], start=2)
    ]
    call.tape.token = call.tape.token + item(ans, 0)
    result = call.tape(call.fn, {"x": call.structure.unflatten(tangents), **call.options})
    moved = nests.flatten(result)[0]
    return given.get(0, 0.0), *(moved[index] for index in call.traced)


defvjp_argnums(_linear, _linear_vjp)
defjvp_argnums(_linear, _linear_jvp)
