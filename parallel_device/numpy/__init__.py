"""NumPy, fused and on all cores or on a named device: `import parallel_device.numpy as np`.

It has every public name and submodule of NumPy. docs/numpy.md says what is fused, and how split
arrays differ. Its arrays also have the members of a `ShardedArray`.
"""

import functools as _functools
from typing import Any as _Any

import numpy as _numpy

from parallel_device.numpy import (
    _array,  # noqa: F401  It gives split arrays their class.
    _conversion,
    _creation,
    _files,
    _grids,
    _inspection,
    _joining,
    _modules,
)
from parallel_device.numpy import special as special
from parallel_device.numpy._ndarray import ndarray as ndarray

__all__ = list(_numpy.__all__)
__version__ = _numpy.__version__
__array_api_version__ = _numpy.__array_api_version__
__array_namespace_info__ = _inspection.Info

mgrid, ogrid = _grids.Grid(_numpy.mgrid), _grids.Grid(_numpy.ogrid)
r_, c_ = _joining.Joiner("r_"), _joining.Joiner("c_")
isscalar, iterable = _numpy.isscalar, _numpy.iterable

_OWN: dict[str, _Any] = {
    name: getattr(module, name)
    for module, names in {
        _conversion: "array asarray asanyarray ascontiguousarray asfortranarray require",
        _creation: "zeros ones empty full arange linspace logspace geomspace eye identity tri",
        _files: "load save",
        _grids: "meshgrid indices fromfunction tril_indices triu_indices",
    }.items()
    for name in names.split()
}
_OWN |= {"asarray_chkfinite": _conversion.asarray_chkfinite, "from_dlpack": _conversion.from_dlpack}
_OWN |= {
    f"{kind}_like": _functools.partial(_creation.like, getattr(_numpy, f"{kind}_like"))
    for kind in ("zeros", "ones", "empty", "full")
}

__getattr__ = _modules.mirror(__name__, _OWN, always_own={"load", "save"})


def __dir__() -> list[str]:
    return [name for name in dir(_numpy) if not name.startswith("_") or name in globals()]
