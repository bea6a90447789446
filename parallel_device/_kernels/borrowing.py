"""Borrowing OpenBLAS's threads. After a product they spin, and would take half of our cores."""

from __future__ import annotations

import array
import ctypes
import functools
import time
from typing import Any

from threadpoolctl import ThreadpoolController

from parallel_device._kernels.threads import is_only_thread

_SPIN_SECONDS = 0.1


class _Lender:
    """Lends OpenBLAS's threads to a compiled job, for as long as they are spinning anyway."""

    def __init__(self) -> None:
        self._spins_until = 0.0

    def note_product(self) -> None:
        """Record that a call may just have woken the threads."""
        self._spins_until = time.monotonic() + _SPIN_SECONDS

    def run(self, function: int, job: int, shares: int) -> bool:
        """Have the threads call `function` with the job and a share each. False if they cannot."""
        # With no other thread, nothing can fork or change their number meanwhile.
        if time.monotonic() > self._spins_until or not is_only_thread():
            return False
        if (library := _numpys_openblas()) is None or library.get_num_threads() < shares:
            return False
        pairs = array.array("q", [word for share in range(shares) for word in (job, share)])
        addresses = map(ctypes.c_void_p, (function, pairs.buffer_info()[0]))
        library.dynlib.gotoblas_pthread(shares, *addresses, 2 * pairs.itemsize)
        return True


blas_lender = _Lender()


@functools.cache
def _numpys_openblas() -> Any:
    """Find the OpenBLAS of NumPy's wheels, which is known to have `gotoblas_pthread`."""
    found = ThreadpoolController().select(internal_api="openblas").lib_controllers
    for library in found:
        is_known = "numpy.libs" in library.filepath and library.threading_layer == "pthreads"
        if is_known and hasattr(library.dynlib, "gotoblas_pthread"):
            return library
    return None
