"""SciPy's special functions, on arrays that may be split.

With `SCIPY_ARRAY_API=1`, `scipy.special` looks for them here before it makes a host copy.
"""

import importlib as _importlib
from typing import Any as _Any

import numpy as _numpy

from parallel_device._functions import description as _description
from parallel_device.numpy import _namespace

# These work element by element, although they are not ufuncs.
_ELEMENTWISE = "multigammaln", "polygamma", "sinc", "zeta"


def __getattr__(name: str) -> _Any:
    found: _Any = None if name.startswith("_") else _scipys(name)
    if isinstance(found, _numpy.ufunc):
        return _namespace.wrap(found)
    if name in _ELEMENTWISE:
        family = _description.Family.ELEMENTWISE
        return _namespace.wrap(found, function=_description.Function(name, found, found, family))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def _scipys(name: str) -> _Any:
    """Without the wrapper that would send the call back here."""
    found = getattr(_importlib.import_module("scipy.special"), name, None)
    return getattr(found, "__wrapped__", found)
