"""`numpy.random`. A seed gives NumPy's own numbers, whether they are drawn on the ranks or not."""

import sys as _sys
import types as _types

from numpy import random as _numpys

from parallel_device.numpy._modules import mirror as _mirror
from parallel_device.numpy.random._generators import GLOBAL as _GLOBAL
from parallel_device.numpy.random._generators import Generator as Generator
from parallel_device.numpy.random._generators import RandomState as RandomState
from parallel_device.numpy.random._generators import default_rng as default_rng

__all__ = list(_numpys.__all__)
__dir__ = __all__.copy

# Unlike the method, the function `seed` takes whatever bit generator has been set.
_OWN = {
    name: getattr(_GLOBAL, name) for name in __all__ if hasattr(_GLOBAL, name) and name != "seed"
}
_OWN |= dict.fromkeys(["ranf", "sample"], _GLOBAL.random_sample)
__getattr__ = _mirror(__name__, _OWN)


class _Module(_types.ModuleType):
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """SciPy and scikit-learn take `np.random` for a seed only if it is NumPy's, or this."""
        is_seed = _sys._getframe(1).f_code.co_name == "check_random_state"
        return _numpys.RandomState if is_seed else _types.ModuleType


_sys.modules[__name__].__class__ = _Module
