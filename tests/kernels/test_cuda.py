"""NVRTC takes the rendered CUDA, which gives NumPy's values on the host and on a card."""

import itertools
import re
import warnings

import cupy_source
import gpus
import host_cuda
import numpy as np
import pytest
from programs import Program
from strict import components_of, strict_device

import parallel_device as pdev
from parallel_device._kernels import cuda
from parallel_device._kernels.code import Instruction, cast, identity_of, loop_dtypes, where
from parallel_device._kernels.kernel import Interpreter, kernel_for
from parallel_device._kernels.lowering import lower

pytestmark = pytest.mark.slow
DTYPES = list(map(np.dtype, "?bBhHiIlLefdFD"))
# NumPy's own last bits depend on the processor. All other ops on real numbers must be exact.
ROUNDED = """sin cos tan sinh cosh tanh arcsin arccos arctan arcsinh arccosh arctanh arctan2 exp
exp2 expm1 log log2 log10 log1p cbrt hypot logaddexp power float_power deg2rad rad2deg degrees
radians""".split()  # noqa: SIM905
# So does which of two zeros they choose.
CHOOSING = "maximum", "minimum", "fmax", "fmin", "clip"


@pytest.fixture(autouse=True)
def quietly():
    with warnings.catch_warnings(action="ignore"):
        yield


def edge_values(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        info = np.iinfo(dtype)
        numbers = 0, 1, 2, 7, -1, -7, info.bits - 1, info.bits, info.min, info.max, 2**53 + 1
        return np.array([number % 2**64 for number in numbers], "u8").astype(dtype)
    info = np.finfo(dtype)
    reals = [0, -0.0, 1, -2.5, np.inf, -np.inf, np.nan, 3 * info.smallest_subnormal]
    if dtype.kind == "c":
        return np.array([complex(*pair) for pair in itertools.product(reals[1:7], repeat=2)], dtype)
    more = [0.1, 0.5, -1, 2, 3, 300.7, 1 + 2.0**-11 + 2.0**-30, 65519, 3e9, 1e19, 1e-7]
    return np.array([*reals, *more, info.smallest_normal, info.max], dtype)


def kernel_of_every_op(dtype, chosen=lambda fn: True):
    """It takes two arrays of that dtype, and stores each op of theirs that can be rendered."""
    code = [Instruction(None, (), dtype)] * 2
    calls = [(fn, (0, 1, 1)[: fn.nin]) for fn in sorted(cuda.UFUNCS, key=str)]
    for fn, operands in [*calls, (where, (0, 0, 1))]:
        try:
            *used, result = loop_dtypes(fn, [dtype] * len(operands))
        except TypeError:
            continue
        alone = lower(kernel_for((*code[:2], own := Instruction(fn, operands, result)), (2,)))[0]
        may_raise = fn is np.power and dtype.kind == "i"
        if used[-1] == dtype and cuda.can_render(alone) and chosen(fn) and not may_raise:
            code.append(own)
    code += [Instruction(cast, (0,), other) for other in DTYPES]
    return kernel_for(tuple(code), tuple(range(2, len(code))))


def assert_alike(got, wanted, is_exact, what):
    if is_exact or wanted.dtype.kind not in "fc":
        got, wanted = (
            np.where(x != x, x.dtype.type(0) + np.nan, x) if x.dtype.kind in "fc" else x
            for x in (got, wanted)
        )
        np.testing.assert_array_equal(got, wanted, str(what))
        assert got.tobytes() == wanted.tobytes(), what
    else:
        info = np.finfo(wanted.dtype)
        for part in np.real, np.imag:
            limits = 8 * info.eps, 2 * info.smallest_subnormal
            np.testing.assert_allclose(
                part(got), part(wanted), *map(float, limits), err_msg=str(what)
            )


def run_on_host(kernels, all_inputs, all_outs):
    launchers = [host_cuda.Elementwise(**cuda.render_elementwise(kernel)) for kernel in kernels]
    host_cuda.compile_all(launchers)
    for launcher, inputs, outs in zip(launchers, all_inputs, all_outs, strict=True):
        launcher(*inputs, *outs)


def run_on_card(kernels, all_inputs, all_outs):
    cupy = gpus.real_cupy()
    for kernel, inputs, outs in zip(kernels, all_inputs, all_outs, strict=True):
        own = list(map(cupy.asarray, [*inputs, *outs]))
        cupy.ElementwiseKernel(**cuda.render_elementwise(kernel))(*own)
        for out, block in zip(outs, own[len(inputs) :], strict=True):
            out[...] = block.get()


needs_compiler = pytest.mark.skipif(host_cuda.COMPILER is None, reason="There is no C++ compiler.")


@pytest.mark.parametrize(
    "run",
    [
        pytest.param(run_on_host, marks=needs_compiler),
        pytest.param(run_on_card, marks=pytest.mark.gpu),
    ],
)
def test_every_op_on_every_pair_of_edge_values(run):
    kernels = list(map(kernel_of_every_op, DTYPES))
    assert {own.fn for kernel in kernels for own in kernel.code} > cuda.UFUNCS
    pairs = [np.meshgrid(*[edge_values(dtype)] * 2) for dtype in DTYPES]
    got, wanted = (
        [
            [np.empty(x.shape, k.code[p].dtype) for p in k.results]
            for k, (x, _) in zip(kernels, pairs, strict=True)
        ]
        for _ in range(2)
    )
    run([lower(kernel)[0] for kernel in kernels], pairs, got)
    for kernel, (x, y), *outs in zip(kernels, pairs, got, wanted, strict=True):
        Interpreter(kernel, set()).run([x, y], outs[1])
        for (fn, _, dtype), ours, numpys in zip(kernel.code[2:], *outs, strict=True):
            is_complex_product = x.dtype.kind == "c" and fn not in (
                cast,
                where,
                np.add,
                np.negative,
            )
            is_exact = fn.__name__ not in (*ROUNDED, *CHOOSING) and not is_complex_product
            kept = np.ones(x.shape, bool)
            if fn is cast and x.dtype.kind in "fc" and dtype.kind in "iu":
                kept = abs(x.real) < 2**31  # Beyond, NumPy's own loops disagree with each other.
            assert_alike(ours[kept], numpys[kept], is_exact, (fn.__name__, x.dtype, dtype))


def test_nvrtc_takes_every_op_and_reduction():
    """As far as PTX, since machine code for all the functions takes much longer."""
    calls = [(lower(kernel_of_every_op(np.dtype(char)))[0], None, [2, None]) for char in "?bLdD"]
    for dtype, ufunc in zip("?bIlefdFD", itertools.cycle([np.maximum, np.add, np.multiply])):
        code = Instruction(None, (), np.dtype(dtype)), Instruction(cast, (0,), np.dtype(dtype))
        calls.append((kernel_for(code, (1,)), ufunc, [3]))
    sources = (cupy_source.source_of(*call, f"k{n}") for n, call in enumerate(calls))
    assert cupy_source.compile_for_h100(sources, "compute_90")


def test_a_long_reduction_leaves_registers_for_512_threads():
    dtype, count = np.dtype(complex), 24
    code = [Instruction(None, (), dtype)] * count
    for fn, place in itertools.product([np.divide, np.add], range(count)):
        code.append(Instruction(fn, (len(code) - 1, place), dtype))
    kernel = kernel_for(tuple(code), (len(code) - 1,))
    source = cupy_source.source_of(kernel, np.add, [3] * count, "k")
    options = cuda.render_reduction(kernel, np.add)["options"]
    assert cupy_source.registers_of(source, options) * 512 <= 65_536


def test_no_op_on_singles_is_flushed_to_zero_or_contracted():
    def is_exact(fn):
        return fn.__name__ not in (*ROUNDED, "fmod", "remainder", "floor_divide", "absolute")

    kernels = [lower(kernel_of_every_op(np.dtype(char), is_exact))[0] for char in "efF"]
    double = np.dtype(float)
    code = Instruction(None, (), double), Instruction(np.square, (0,), double)
    kernels.append(kernel_for((*code, Instruction(np.add, (0, 1), double)), (2,)))
    sources = [
        cupy_source.source_of(k, None, [1] * len(k.inputs), f"k{n}") for n, k in enumerate(kernels)
    ]
    ptx = cupy_source.compile_for_h100(sources, "compute_90").decode()
    assert "mul.rn.f32" in ptx and "mul.rn.f64" in ptx
    assert not re.findall(r"\S*\.ftz\S*|fma\.\S*", ptx)


@pytest.fixture(scope="module")
def launches():
    """Those of the random programs, with NumPy's results."""
    found = []
    with strict_device(3) as dev, pdev.default_device(dev, min_shard_bytes=0):
        for component in components_of(dev):
            component.launches = found
        for seed in range(400, 406):
            Program(seed, None).run(25)
    assert any(reduction for _, reduction, _, _ in found)
    return found


def test_nvrtc_takes_the_kernels_of_the_random_programs(launches):
    calls = {
        (kernel, reduction and reduction[0]): [
            x.ndim if isinstance(x, np.ndarray) else None for x in inputs
        ]
        for kernel, reduction, inputs, _ in launches
    }
    assert len(calls) > 30
    sources = (
        cupy_source.source_of(*key, ndims, f"k{n}") for n, (key, ndims) in enumerate(calls.items())
    )
    assert cupy_source.compile_for_h100(sources)


@needs_compiler
def test_the_kernels_of_the_random_programs_give_numpys_values(launches):
    launchers = {
        (kernel, ufunc): host_cuda.Reduction(**cuda.render_reduction(kernel, ufunc))
        if ufunc
        else host_cuda.Elementwise(**cuda.render_elementwise(kernel))
        for kernel, ufunc in {(kernel, own and own[0]) for kernel, own, _, _ in launches}
    }
    host_cuda.compile_all(list(launchers.values()))
    for kernel, reduction, inputs, wanted in launches:
        if reduction is None:
            launchers[kernel, None](*inputs, *(got := list(map(np.empty_like, wanted))))
        else:
            (ufunc, axes), dtype = reduction, wanted[0].dtype
            start = dtype.type(identity_of(ufunc, dtype))
            got = [launchers[kernel, ufunc](*inputs, start, axis=axes, keepdims=True)]
        for ours, numpys in zip(got, wanted, strict=True):
            assert_alike(ours, numpys, False, kernel.code)
