"""Pickling a step. The module of the user's function travels by value, if it can."""

import contextlib
import functools
from typing import Any, NamedTuple

from parallel_device._backends.ray.pickling import users_code
from parallel_device._backends.ray.pickling.identity import is_imported_by
from parallel_device._backends.ray.pickling.pickler import Pickled, Pickler
from parallel_device._rank.handles import Handle
from parallel_device._rank.layout import Layout
from parallel_device.errors import InvalidArgumentError


class PickledStep(NamedTuple):
    pickled: Pickled
    handles: list[Handle]
    uses_modules: bool  # Whether the workers will import any of the user's.
    by_value: str  # The module that travels with it, if any.


def pickle_for_step(
    value: Any, fn: object, layout: Layout, is_lasting: bool = False, in_band_bytes: float = 0
) -> PickledStep:
    """Pickle `value`, which includes the user's `fn`, or say why that cannot be done."""

    def attempt(by_value: str = "") -> PickledStep:
        # If another of the step's modules imports this one, a second pickle makes them share it.
        for shared in "", by_value:
            pickler = Pickler(layout, is_lasting, in_band_bytes)
            pickler.shared = shared
            pickled, used = pickler.dumps(value), {*pickler.imports, *pickler.late_imports}
            if shared or not (by_value and used and is_imported_by(by_value, used)):
                break
        return PickledStep(pickled, pickler.handles, bool(used), by_value)

    if (module := users_code.users_module(fn)) is not None:
        # A module may hold a lock, say. Then the workers import it, and get one of their own.
        with contextlib.suppress(Exception):
            return users_code.by_value(module, functools.partial(attempt, module.__name__))
    try:
        return attempt()
    except InvalidArgumentError:
        raise
    except Exception as error:
        raise InvalidArgumentError(
            f"Cannot send {getattr(fn, '__name__', fn)} to the Ray workers, because it or "
            f"something that it captures or is given cannot be pickled: {error}"
        ) from error
