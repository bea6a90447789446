"""`numpy.fft`, on arrays that may be split."""

from numpy import fft as _numpys

from parallel_device.numpy import _grids
from parallel_device.numpy._modules import mirror as _mirror

__all__ = list(_numpys.__all__)
__getattr__ = _mirror(__name__, {"fftfreq": _grids.fftfreq, "rfftfreq": _grids.rfftfreq})
__dir__ = __all__.copy
