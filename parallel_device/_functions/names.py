"""From NumPy's functions to their names and arguments, and back."""

import contextlib
import functools
import inspect
import math
import types
from collections.abc import Callable
from typing import Any

import numpy as np

signature_of = functools.cache(inspect.signature)

# These run compilers and tests, or load libraries.
_NOT_FOR_ARRAYS = "numpy.f2py.", "numpy.testing.", "numpy.ctypeslib.", "numpy.distutils."


def is_ufunc_method(fn: object) -> bool:
    return isinstance(getattr(fn, "__self__", None), np.ufunc)


def is_numpys(fn: object) -> bool:
    package = str(getattr(fn, "__module__", "")).partition(".")[0]
    return package == "numpy" or isinstance(fn, np.ufunc) or is_ufunc_method(fn)


def own_name(fn: object) -> str:
    return getattr(fn, "__name__", None) or type(fn).__name__


def name_of(fn: Any) -> str:
    """A function's name. For NumPy's, that is its path from `np`, such as "linalg.norm"."""
    name = own_name(fn)
    if is_ufunc_method(fn):
        return f"{fn.__self__.__name__}.{name}"
    module = str(getattr(fn, "__module__", ""))
    return f"{module.removeprefix('numpy.')}.{name}" if module.startswith("numpy.") else name


def numpy_function(name: str) -> Callable[..., Any] | None:
    """The public function that is reached from `np` by a name such as "linalg.norm"."""
    found: Any = np
    for part in name.split("."):
        parent, found = found, None if part.startswith("_") else getattr(found, part, None)
        if isinstance(found, types.ModuleType):
            path = f"{found.__name__}."
            if not path.startswith("numpy.") or path.startswith(_NOT_FOR_ARRAYS):
                return None
        elif isinstance(parent, types.ModuleType) and not _offers(parent, part):
            return None
    return found if callable(found) and found is not np.test else None


def _offers(module: types.ModuleType, name: str) -> bool:
    listed = getattr(module, "__all__", None)
    return is_numpys(getattr(module, name, None)) if listed is None else name in listed


@functools.lru_cache(maxsize=1024)
def place_of_out(fn: Any) -> float:
    """How many positional arguments come before `out`. It is infinite if that cannot be one."""
    if isinstance(fn, np.ufunc):
        return fn.nin
    with contextlib.suppress(ValueError, TypeError):
        named = signature_of(fn).parameters
        if (out := named.get("out")) and out.kind <= out.POSITIONAL_OR_KEYWORD:
            return list(named).index("out")
    return math.inf


def by_position(fn: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The same call with all that is required by position, and with no default spelt out."""
    bound = signature_of(fn).bind(*args, **kwargs)
    required = 0
    for name, parameter in bound.signature.parameters.items():
        given, usual = bound.arguments.get(name, parameter), parameter.default
        required += usual is parameter.empty and parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
        is_usual = given is usual or (type(given) is type(usual) is str and given == usual)
        if is_usual and parameter.kind is not parameter.POSITIONAL_ONLY:
            del bound.arguments[name]
    count = max(len(args), required)
    optional = zip(list(bound.arguments)[count:], bound.args[count:], strict=False)
    return bound.args[:count], dict(optional) | bound.kwargs


def named_arguments(fn: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Every argument of that call, defaults included."""
    bound = signature_of(fn).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.arguments
