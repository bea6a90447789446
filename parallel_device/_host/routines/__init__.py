"""NumPy's functions on large host arrays, on all cores. Each gives NumPy's values and layout.

A routine gets NumPy's own arrays. It takes only the usual forms of its call, and for any other, or
at any error, NumPy does the whole call itself. So none may fail after it has written.
"""

from parallel_device._host.routines import copies, draws, histograms, masks, slabs  # noqa: F401  They register.
