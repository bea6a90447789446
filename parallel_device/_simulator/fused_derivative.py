"""A fused function as one of autograd's primitives, which keeps only its inputs."""

from collections.abc import Callable, Sequence
from typing import Any

from autograd.builtins import tuple as traced_tuple
from autograd.core import VJPNode, make_vjp
from autograd.extend import defvjp_argnums, primitive
from autograd.tracer import isbox

from parallel_device._base import nests
from parallel_device._rank.context import current

Call = Callable[[Callable[..., Any], list[Any]], Any]  # Runs a function on leaves, as a kernel.


class _NotAPrimitive(BaseException):
    """The function communicates, or uses a traced value that is not among its arguments."""


def call_traced(call: Call, fn: Callable[..., Any], leaves: list[Any]) -> Any:
    """Call a fused function in a trace. If it cannot be a primitive, only its forward is fused."""
    if not any(map(isbox, leaves)) or not all(map(_is_reverse, leaves)):
        return call(fn, leaves)
    flat = _FlatKernel(call, fn)
    try:
        results = _apply(flat, *leaves)
    except _NotAPrimitive:
        return call(fn, leaves)
    outputs, flat.outputs = flat.outputs, []
    for index, at in enumerate(flat.inexact):
        outputs[at] = results[index]
    return flat.structure.unflatten(outputs)


def _is_reverse(value: Any) -> bool:
    return not isbox(value) or (type(value._node) is VJPNode and _is_reverse(value._value))


class _FlatKernel:
    """The function, from leaves to a tuple of its floating-point outputs."""

    def __init__(self, call: Call, fn: Callable[..., Any]) -> None:
        self.call, self.fn = call, fn

    def first(self, *leaves: Any) -> tuple[Any, ...]:
        """Run it for the forward pass, and keep all its outputs and their structure."""

        def refuse(*_: Any) -> None:
            raise _NotAPrimitive

        context = current("fused")
        usual, context.interceptor = context.interceptor, refuse
        try:
            self.outputs, self.structure = nests.flatten(self.fn(*leaves))
        finally:
            context.interceptor = usual
        if any(map(isbox, self.outputs)):
            raise _NotAPrimitive
        kinds = [getattr(getattr(leaf, "dtype", None), "kind", "i") for leaf in self.outputs]
        self.inexact = [at for at, kind in enumerate(kinds) if kind in "fcV"]
        return tuple(self.outputs[at] for at in self.inexact)

    def again(self, leaves: Sequence[Any]) -> Any:
        """Run it on traced leaves, for the backward pass."""
        outputs = nests.flatten(self.fn(*leaves))[0]
        return traced_tuple([outputs[at] for at in self.inexact])


@primitive  # type: ignore[untyped-decorator]
def _apply(flat: _FlatKernel, *leaves: Any) -> Any:
    return flat.call(flat.first, list(leaves))


def _apply_vjp(argnums: Any, ans: Any, args: Any, kwargs: Any) -> Callable[[Any], Any]:
    (flat, *leaves), count = args, len(ans)
    chosen = [number - 1 for number in argnums]

    def pull_back(*values: Any) -> list[Any]:
        given = list(values[count:])

        def of_chosen(traced: Any) -> Any:
            merged = dict(enumerate(given)) | {at: traced[i] for i, at in enumerate(chosen)}
            return flat.again(list(merged.values()))

        vjp, _ = make_vjp(of_chosen, traced_tuple([given[at] for at in chosen]))
        found = vjp(traced_tuple(values[:count]))
        return [found[index] for index in range(len(chosen))]

    return lambda g: call_traced(flat.call, pull_back, [*(g[i] for i in range(count)), *leaves])


defvjp_argnums(_apply, _apply_vjp)
