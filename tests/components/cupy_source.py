"""The source that CuPy makes around a rendered kernel, and NVRTC. Neither needs a GPU."""

import re

import numpy as np
import pytest

from parallel_device._kernels import cuda

_ARRAY, _INDEXER, _SCALAR = 1, 2, 3


def source_of(kernel, ufunc, ndims, name):
    """Each input has that many axes, or None if it is a scalar. With a ufunc, it is a reduction."""
    cupy = pytest.importorskip("cupy")
    inside = cupy._core._kernel
    ndim = max([1, *filter(None, ndims)])

    def argument(dtype, is_array=True, ndim=ndim):
        if is_array:
            return inside._ArgInfo(_ARRAY, cupy.ndarray, dtype, ndim, False, True)
        return inside._ArgInfo(_SCALAR, cupy._core._scalar.CScalar, dtype, 0, True, True)

    def indexer(ndim):
        return inside._ArgInfo(_INDEXER, cupy._core._carray.Indexer, None, ndim, True, True)

    pairs = zip(kernel.inputs, ndims, strict=True)
    inputs = [argument(kernel.code[place].dtype, own is not None) for place, own in pairs]
    results = [kernel.code[place].dtype for place in kernel.results]
    if ufunc is None:
        own = cupy.ElementwiseKernel(**cuda.render_elementwise(kernel))
        arguments = *inputs, *map(argument, results), indexer(ndim)
        basics = arguments, inside._TypeMap(()), own.params, own.operation
        return inside._get_elementwise_kernel_code(*basics, name, own.preamble, **own.kwargs)
    own = cupy.ReductionKernel(**cuda.render_reduction(kernel, ufunc))
    arguments = *inputs, argument(results[0], False), argument(results[0], ndim=1)
    arguments += indexer(ndim), indexer(1), argument(np.dtype("int32"), False)
    types = inside._TypeMap((("IndexT", "int32"),))
    texts = own.reduce_type, own.identity, own.map_expr, own.reduce_expr, own.post_map_expr
    source = cupy._core._reduction._ReductionKernel_get_cached_function_code(
        own.nin,
        own.nout,
        own._params,
        arguments,
        types,
        name,
        512,
        *texts,
        own.preamble,
        own.options,
    )
    # So that many can be compiled at once.
    return source.replace("_type_reduce", f"_type_of_{name}") + "\n#undef REDUCE"


def compile_for_h100(sources, target="sm_90"):
    """With CuPy's headers and options. The target "compute_90" gives PTX."""
    return _compile(sources, target, cuda._OPTIONS)[1]


def registers_of(source, options):
    """How many each thread of the kernel takes on an H100."""
    program, _ = _compile([source], "sm_90", (*options, "--ptxas-options=-v"))
    log = pytest.importorskip("cupy").cuda.compiler.nvrtc.getProgramLog(program.ptr)
    return int(re.search(r"Used (\d+) registers", log)[1])


def _compile(sources, target, options):
    cupy = pytest.importorskip("cupy")
    core = cupy._core.core
    headers = "".join(f"#include <{name}>\n" for name in core._cupy_header_list)
    options = *core.assemble_cupy_compiler_options(options), "-ftz=true", f"-arch={target}"
    method = "cubin" if target.startswith("sm") else "ptx"
    program = cupy.cuda.compiler._NVRTCProgram(headers + "\n".join(sources), method=method)
    return program, program.compile((*options, "--device-as-default-execution-space"))[0]
