"""NumPy, fused and on all cores or on a named device: `import parallel_device.numpy as np`.

It has every public name and submodule of NumPy. docs/numpy.md says what is fused, and how split
arrays differ. Its arrays also have the members of a `ShardedArray`.
"""

import numpy as _numpy

from parallel_device.numpy import _index_tricks, _inspection, _modules, _standard
from parallel_device.numpy import special as special
from parallel_device.numpy._ndarray import ndarray as ndarray

__all__ = list(_numpy.__all__)
__version__ = _numpy.__version__
__array_api_version__ = _numpy.__array_api_version__
__array_namespace_info__ = _inspection.NamespaceInfo

mgrid, ogrid = _index_tricks.IndexGrid(_numpy.mgrid), _index_tricks.IndexGrid(_numpy.ogrid)
r_, c_ = _index_tricks.Joiner("r_"), _index_tricks.Joiner("c_")
finfo, iinfo = map(_standard.taking_arrays, [_numpy.finfo, _numpy.iinfo])
isscalar, iterable = _numpy.isscalar, _numpy.iterable

__getattr__ = _modules.mirror(__name__)


def __dir__() -> list[str]:
    return [name for name in dir(_numpy) if not name.startswith("_") or name in globals()]
