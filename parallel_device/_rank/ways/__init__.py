"""The calls on an adapter that stay on its card. Importing this registers them.

CuPy's own ufuncs, casts and reductions differ from NumPy's without saying so, and are never used:
`arithmetic.py` and `reductions.py` make kernels of those. The other files call the library only
where its source has been read, and say what they guard against.
"""

from parallel_device._rank.ways import arithmetic, formulas, indexing, library, moving, reductions

__all__ = ["arithmetic", "formulas", "indexing", "library", "moving", "reductions"]
