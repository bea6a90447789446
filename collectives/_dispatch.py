"""The way into a public collective: through a gradient's tape, by a shortcut, or straight."""

import functools
import inspect
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

import numpy as np

from parallel_device._base.arrays import Array
from parallel_device._base.running import running
from parallel_device._rank.cancels import Voided
from parallel_device._rank.context import StepContext
from parallel_device._rank.layout import Group
from parallel_device._rank.transport import Recipe, Repeat
from parallel_device._rank.waits import Waits
from parallel_device.collectives._cancelling import pass_over, report_cancelled

F = TypeVar("F", bound=Callable[..., Any])

_MOST_REPEATS = 512


def intercepted(fn: F) -> F:
    """Mark a call that gradients need to see."""
    signature = inspect.signature(fn)

    @functools.wraps(fn)
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        context = running.context
        if context is None or context.interceptor is None:
            return fn(*args, **kwargs)
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return context.interceptor(fn, dict(bound.arguments))

    return cast(F, dispatch)


def collective(fn: F) -> F:
    """Mark a collective, which gradients see. A repeated call on one array may skip planning."""
    usual = intercepted(fn)

    @functools.wraps(fn)
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        context = running.context
        if context is None or not args or (repeats := context.transport.repeats) is None:
            return usual(*args, **kwargs)
        x = args[0]
        if type(x) is np.ndarray and x.flags.c_contiguous:
            key: Any = fn, x.shape, x.dtype, args[1:], *kwargs.items()
        else:
            key = None if x is not None else (fn, None, None, args[1:], *kwargs.items())
        if key is None or context.interceptor or context.meter or context.on_point or context.jobs:
            return usual(*args, **kwargs)
        try:
            repeat = repeats.get(key)
        except TypeError:
            return fn(*args, **kwargs)
        # A lane may have yet to pass a cancelled turn, whose request nobody needs to take.
        if repeat is not None and not (waits := context.waits).cancels.void:
            try:
                if (result := repeat(waits, x)) is not NotImplemented:
                    return result
            except Voided as voided:
                pass_over(context, waits, voided)
                raise report_cancelled(context, voided.call.kind, waits.line()) from None
        return _call_and_learn(context, repeats, key, x, lambda: fn(*args, **kwargs))

    return cast(F, dispatch)


def followed_by(repeat: Repeat | None, finish: Callable[[Array, Any], Any]) -> Repeat | None:
    """A repeat whose result is what `finish` makes of that one's, and of the input."""
    if repeat is None:
        return None

    def both(waits: Waits, x: Any) -> Any:
        moved = repeat(waits, x)
        return moved if moved is NotImplemented else finish(moved, x)

    return both


def _call_and_learn(
    context: StepContext,
    repeats: dict[Hashable, Repeat | None],
    key: Any,
    x: Any,
    call: Callable[[], Any],
) -> Any:
    """Make a call, and learn a shortcut on its second coming, since many come only once."""
    if key not in repeats:
        if len(repeats) >= _MOST_REPEATS:
            repeats.clear()
        if _is_constant(key[3:]):
            repeats[key] = None
        return call()
    context.recipes = recipes = list[Recipe]()
    try:
        result = call()
        if len(recipes) == 1 and result is None:  # This rank is not the root.
            repeats[key] = followed_by(recipes[0](x, np.empty(0)), lambda nothing, x: None)
        else:
            is_simple = len(recipes) == 1 and type(result) is np.ndarray
            repeats[key] = recipes[0](x, result) if is_simple else None
        return result
    finally:
        context.recipes = None
        recipes.clear()  # They refer to this list, and to the arrays.


def _is_constant(option: Any) -> bool:
    if type(option) is tuple:
        return all(map(_is_constant, option))
    return option is None or isinstance(option, int | str | Group)
