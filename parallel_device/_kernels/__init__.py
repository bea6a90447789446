"""Kernels: elementwise programs, which NumPy's ufuncs interpret until they have been compiled."""
