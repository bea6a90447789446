"""Host arrays: NumPy's own arrays, on which each expression is fused and runs on all cores.

One invariant rules this layer: whenever code that is not ours runs, every host array's memory
holds NumPy's values. C code reads that memory without calling any hook.
"""
