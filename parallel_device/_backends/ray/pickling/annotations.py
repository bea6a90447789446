"""Annotations that Python evaluates only when asked, as it does all from 3.14.

They may name what only a type checker imports. Those that cannot be evaluated travel as text.
"""

import contextlib
import functools
import sys
import typing
from collections.abc import Callable
from typing import Any

# By type, for what annotations are made of. Each may return NotImplemented.
REDUCERS: dict[type, Callable[[Any], Any]] = {}

if sys.version_info >= (3, 14):
    from annotationlib import Format, ForwardRef, call_evaluate_function, get_annotations

    def annotations_of(definition: Any) -> dict[str, Any]:
        try:
            return get_annotations(definition)
        except Exception:
            return get_annotations(definition, format=Format.STRING)

    def add_annotations(cls: type, members: dict[str, Any]) -> None:
        """cloudpickle leaves a class's out, unless something has asked for them."""
        if annotations := annotations_of(cls):
            members["__annotations_cache__"] = annotations

    def _value_as_text(alias: Any) -> str:
        return str(call_evaluate_function(alias.evaluate_value, Format.STRING))

    def _reduce_reference(reference: Any) -> Any:
        """It holds all the globals of its module, which would travel with it."""
        make = functools.partial(ForwardRef, module=reference.__forward_module__)
        return make, (reference.__forward_arg__,)

    REDUCERS[ForwardRef] = _reduce_reference
else:

    def annotations_of(definition: Any) -> dict[str, Any]:
        return dict(definition.__annotations__)

    def add_annotations(cls: type, members: dict[str, Any]) -> None:
        """They are among its members."""

    def _value_as_text(alias: Any) -> str:
        with contextlib.suppress(NameError):
            return repr(alias.__value__)
        return "object"


def _reduce_variable(variable: Any) -> Any:
    with contextlib.suppress(NameError):
        variable.__bound__, variable.__constraints__  # noqa: B018
        return NotImplemented
    return typing.TypeVar, (variable.__name__,)


def _reduce_alias(alias: Any) -> Any:
    """Pickle a type alias by value, unless a worker can import it by name."""
    if alias.__module__ != "__main__" and _is_global(alias):
        return NotImplemented
    return _alias, (type(alias), alias.__name__, _value_as_text(alias), alias.__type_params__)


def _is_global(alias: Any) -> bool:
    return getattr(sys.modules.get(alias.__module__), alias.__name__, None) is alias


def _alias(kind: type, name: str, value: str, parameters: tuple[Any, ...]) -> Any:
    return kind(name, value, type_params=parameters)


if sys.version_info >= (3, 12):
    REDUCERS |= {typing.TypeVar: _reduce_variable, typing.TypeAliasType: _reduce_alias}
