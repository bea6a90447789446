"""Compiled kernels give NumPy's bits and NumPy's errors, and their cache cannot harm them."""

import itertools
import os
import warnings

import numpy as np
import pytest

from parallel_device._kernels import cache, llvm
from parallel_device._kernels.code import Instruction, cast, loop_dtypes, where
from parallel_device._kernels.compiler import _Compiler
from parallel_device._kernels.kernel import kernel_for
from parallel_device._kernels.running import run_kernel

DTYPES = list(map(np.dtype, "?bHiLfdFD"))
UFUNCS = sorted(llvm.CHEAP_OPS - {cast, where}, key=lambda ufunc: ufunc.__name__)


def edge_values(dtype):
    if dtype.kind in "fc":
        reals = [0, -0.0, 1, -2.5, 1e-30, 3e38, np.inf, -np.inf, np.nan]
        return np.array(reals + [1j, 2 - 3j] * (dtype.kind == "c"), dtype)
    extremes = [] if dtype.kind == "b" else [np.iinfo(dtype).min, np.iinfo(dtype).max]
    return np.array([0, 1, 3, *extremes], dtype)


def check(calls, inputs, **options):
    """Run these `(fn, operands, dtype)`, all of whose values are kept, beside NumPy."""
    code, values = [Instruction(None, (), x.dtype) for x in inputs], list(inputs)
    shape, expected = np.broadcast_shapes(*(x.shape for x in inputs)), set()
    for fn, operands, dtype in calls:
        given = [values[place] for place in operands]
        dtype = dtype or loop_dtypes(fn, [x.dtype for x in given])[-1]
        with warnings.catch_warnings(record=True, action="always") as caught:
            values.append(fn(*given, out=np.empty(shape, dtype)))
        expected |= {(len(code), str(each.message)) for each in caught}
        code.append(Instruction(fn, operands, dtype))
    wanted = values[len(inputs) :]
    outs = list(map(np.empty_like, wanted))
    kernel = kernel_for(tuple(code), tuple(range(len(inputs), len(code))))
    assert run_kernel(kernel, inputs, outs, **options) == expected
    for call, *pair in zip(calls, outs, wanted, strict=True):
        ours, numpys = (np.where(x != x, np.nan, x) if x.dtype.kind in "fc" else x for x in pair)
        assert ours.tobytes() == numpys.tobytes(), call


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("errors", ["warn", "ignore"])
def test_every_op_on_every_pair_of_edge_values(dtype, errors, compiled):
    """With errors ignored, no tile falls back to NumPy's own loops."""
    inputs = list(np.array(list(itertools.product(edge_values(dtype), repeat=2))).T.copy())
    fitting = [ufunc for ufunc in UFUNCS if any(loop[0] == dtype.char for loop in ufunc.types)]
    calls = [(ufunc, (0, 1)[: ufunc.nin], None) for ufunc in fitting]
    kinds = {"f": "bfc", "c": "c"}.get(dtype.kind, "biufc")
    calls += [(cast, (0,), other) for other in DTYPES if other.kind in kinds]
    with np.errstate(all=errors, under="ignore"):
        check(
            [*calls, (where, (0, 0, 1), None)] if dtype.kind != "c" else calls,
            inputs,
            modes=np.geterr(),
        )
    assert compiled == [True]


@pytest.mark.parametrize("shape", [(70_001,), (5000, 3), (300, 301), (7, 50, 2, 90), (1, 1)])
def test_any_layout_on_several_threads(shape, compiled):
    rng = np.random.default_rng(0)
    turned = rng.random(shape[::-1], "f4").T
    gaps = rng.random([2 * n + 1 for n in shape])[(slice(-2, None, -2),) * len(shape)]
    row, number = rng.integers(0, 9, shape[-1], "i2"), np.array(0.5)
    calls = [(np.add, (0, 1), None), (np.power, (4, 2), None), (np.subtract, (5, 3), None)]
    check([*calls, (np.sqrt, (6,), None)], [turned, gaps, row, number], threads=2)
    assert compiled == [True]


def test_an_operand_that_is_not_chosen_still_reports_its_error(compiled):
    real, x = np.dtype(float), np.arange(5000.0)
    code = [Instruction(None, (), real), Instruction(np.reciprocal, (0,), real)]
    kernel = kernel_for((*code, Instruction(where, (0, 1, 0), real)), (2,))
    errors = run_kernel(kernel, [x], [x], in_place=True)
    assert errors == {(1, "divide by zero encountered in reciprocal")} and compiled == [True]
    assert x[[0, 2, 4000]].tolist() == [0, 0.5, 1 / 4000]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "parallel-device"


def is_ready(text, may_compile):
    """In a compiler that has seen nothing yet."""
    compiler = _Compiler()
    compiler._start = lambda: None
    compiler.functions_of(text, may_compile)
    compiler.finish()
    return compiler.functions_of(text, may_compile) is not None


def test_code_comes_from_the_cache_unless_that_is_damaged_or_shared(folder):
    text = "define i32 @loop() { ret i32 0 }"
    assert not is_ready(text, False) and is_ready(text, True) and is_ready(text, False)
    folder.chmod(0o777)
    assert not is_ready(text, False) and is_ready(text, True)
    folder.chmod(0o700)
    [path] = folder.iterdir()
    path.write_bytes(path.read_bytes()[:-1])
    assert not is_ready(text, False) and is_ready(text, True) and is_ready(text, False)
    assert not is_ready("This does not compile.", True)


def test_a_full_cache_drops_the_oldest(folder, monkeypatch):
    monkeypatch.setattr(cache, "_MOST_FILES", 4)
    for number in range(5):
        cache.store(str(number), b"code")
        os.utime(folder / str(number), (number, number))
    assert sorted(os.listdir(folder)) == ["2", "3", "4"]
