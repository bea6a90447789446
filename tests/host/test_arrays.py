"""A host array is NumPy's own: its memory, its class, its warnings and its failures."""

import abc
import copy
import importlib
import itertools
import multiprocessing
import pickle
import signal
import subprocess
import sys
import threading
import warnings
from pathlib import Path

import numpy
import pytest
from helpers import assert_same, finish, interrupt_at, start_python

import parallel_device as pdev
import parallel_device.numpy as np
from parallel_device._host import memory
from parallel_device._kernels import kernel
from parallel_device._kernels.threads import pool

SIDE = 768
SAMPLE = numpy.random.default_rng(0).normal(size=(SIDE, SIDE))


@pytest.fixture(params=["interpreted", "compiled"])
def either_way(request):
    request.getfixturevalue(request.param)


def test_asarray_copies_nothing_in_either_direction(tmp_path):
    plain, buffer = numpy.zeros(3), bytearray(8)
    mapped = numpy.memmap(tmp_path / "x", "u1", "w+", shape=2**23)
    ours = np.asarray(plain)
    ours[0], numpy.asarray(ours)[1], memoryview(ours)[2] = 1, 2, 3
    np.frombuffer(buffer, "u1")[0], np.asarray(mapped)[-1] = 4, 5
    assert [*plain, buffer[0], mapped[-1]] == [1, 2, 3, 4, 5] and np.asarray(ours) is ours


@pytest.mark.parametrize("size", [6, 2**20])
def test_a_result_owns_its_memory_as_numpys_does(size):
    x = np.arange(size) + 1
    assert x.base is None and x.flags.owndata and x[1:].base is np.reshape(x, (2, -1)).base is x
    assert not x[1:].flags.owndata and sys.getsizeof(x) > x.nbytes
    view = x[1:]
    with pytest.raises(ValueError, match="referenced"):
        x.resize(3)
    del view
    x.resize(size + 1)
    assert x[-2:].tolist() == [size, 0]
    x.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        x += 1


def test_the_class_stands_for_numpys():
    plain, ours = numpy.ones(2), np.ones(2)
    assert isinstance(plain, np.ndarray) and isinstance(ours, numpy.ndarray)
    assert type(plain) == np.ndarray and {numpy.ndarray: 1}[type(ours)]  # noqa: E721
    assert repr(ours) == np.array_repr(ours) == repr(plain) and type(ours.sum()) is numpy.float64
    assert b"parallel_device" not in pickle.dumps([ours, type(ours), ours[::-1]])
    assert type(copy.deepcopy(ours)) is np.ndarray and np.array(3.0).var() == 0


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_a_subclass_behaves_as_one_of_numpys():
    class Tagged(np.ndarray, abc.ABC):
        def __array_ufunc__(self, ufunc, method, *args, **kwargs):
            args = [x.view(np.ndarray) if isinstance(x, Tagged) else x for x in args]
            return super().__array_ufunc__(ufunc, method, *args, **kwargs).view(Tagged)

    class Field(np.ndarray):
        def __add__(self, other):
            return np.ndarray.__add__(self, other)

    ours = np.ones(2**17)
    for kind in Tagged, Field:
        results = ours * ours.view(kind), ours.view(kind) + ours, np.sin(ours.view(kind))
        assert set(map(type, results)) == {kind} and not isinstance(ours, kind)
    assert (np.eye(2) * np.asmatrix(np.ones((2, 2)))).sum() == 4
    assert (ours + np.ma.masked_less(np.arange(2**17), 1)).mask[0]


@pytest.mark.parametrize(
    "text",
    [
        "x.T * 2 + 1",
        "x.T * x + x.T",
        "x + x.T * 2",
        "z * np.exp(z)",
        "np.clip(2.0, x.astype('f4'), 3)",
        "(x[::-1, ::2] > 0) * x[:, :1]",
        "x[:, :1] * x[:1] - 1",
        "np.where(x.T > 0, x.T, 0).astype('f4') ** -1",
        "np.exp(x.reshape(64, 96, 96).transpose(1, 2, 0)) ** 3",
        "(x + 1j) * (x.T - 2j) / 3",
        "(x * 9).astype('i1') // 2 * np.uint8(200) + True",
        "np.clip(x * 1e3, -7, 300).astype(int) ** 2 % 7",
    ],
)
def test_results_have_numpys_bits_dtype_and_order(text, either_way):
    with numpy.errstate(all="ignore"):
        ours, numpys = (
            eval(text, {"np": m, "x": m.array(SAMPLE), "z": m.array(SAMPLE + 1j * SAMPLE.T)})
            for m in (np, numpy)
        )
    assert (type(ours), ours.dtype, ours.strides) == (np.ndarray, numpys.dtype, numpys.strides)
    assert ours.tobytes() == numpys.tobytes()


@pytest.mark.parametrize(
    "statement",
    [
        "x[1:] = x[:-1] * 2 + x[1:]",
        "x[1:] += x[:-1] * 2",
        "x -= x[0] * 2",
        "x[:] = x.T + 1",
        "x[:, ::2] = x[:, 1::2] ** 2 - x[:, ::2]",
        "np.multiply(x, x + 1, x)",
        "np.lib.stride_tricks.as_strided(x, strides=(8, 8))[:] = x * 2 + 1",
    ],
)
def test_a_write_that_overlaps_its_operands(statement, either_way):
    ours, numpys = np.array(SAMPLE), SAMPLE.copy()
    exec(statement, {"np": np, "x": ours}), exec(statement, {"np": numpy, "x": numpys})
    assert_same(ours.numpy(), numpys)


def test_two_maps_of_one_file_overlap_unseen(tmp_path):
    numpy.arange(2.0**18).tofile(path := tmp_path / "x")
    first, second = (np.asarray(numpy.memmap(path, float)) for _ in range(2))
    first[1:] = second[:-1] * 1 + 0
    assert first[-1] == 2**18 - 2


@pytest.mark.parametrize("axis", [None, 0, 1, (0, 2), -1])
@pytest.mark.parametrize("name", ["sum", "mean", "max", "any", "std"])
def test_reductions_do_not_depend_on_the_threads_or_on_fusion(name, axis, monkeypatch):
    cube = SAMPLE.reshape(96, 32, 192).transpose(1, 0, 2).astype("f4")
    x, results = np.asarray(cube), []
    for threads in 1, 3:
        monkeypatch.setattr(pool, "size", threads)
        results += [eval(f"np.{name}(x * x, axis)"), getattr(x * x, name)(axis)]
    wanted = getattr(cube * cube, name)(axis)
    numpy.testing.assert_allclose(results[0], wanted, rtol=1e-4, strict=True)
    assert len({(x.tobytes(), x.strides) for x in results}) == 1
    assert results[0].strides == wanted.strides


@pytest.mark.parametrize("size", [3, SIDE**2])
def test_warnings_are_numpys_and_name_their_lines(size, either_way):
    source = "y = np.where(x > 0,\n1 / x,\nnp.log(x - 1)) * np.inf\nx /= x\nx[:1].astype(int)"
    found = []
    for module in np, numpy:
        with warnings.catch_warnings(record=True, action="always") as caught:
            exec(compile(source, "job.py", "exec"), {"np": module, "x": module.arange(size * 1.0)})
        found.append([(str(each.message), each.filename, each.lineno) for each in caught])
    assert found[0] == found[1] and len(found[0]) == 5


@pytest.mark.parametrize(
    "strict", [lambda: warnings.catch_warnings(action="error"), lambda: np.errstate(all="raise")]
)
def test_an_error_in_an_expression_leaves_its_target_alone(strict):
    x, y = np.ones((SIDE, SIDE)), np.zeros((SIDE, SIDE))
    with strict(), pytest.raises((RuntimeWarning, FloatingPointError)):
        x[:] = x / y + 1
    with pytest.raises(OverflowError):
        x += x.astype("u1") * 2 + 300
    with pytest.raises(ValueError, match="negative"):
        x[:] = x.astype(int) ** (y.astype(int) - 1) + 1
    assert x.min() == x.max() == 1


@pytest.mark.slow
def test_ctrl_c_anywhere_finds_a_statement_done_or_not_begun(either_way):
    outcomes = set()
    for point in itertools.count(step=3):
        x = np.ones((SIDE // 2, SIDE))
        with interrupt_at(point) as hit:
            x += x * 2 + 1
        outcomes.add((x.min(), x.max()))
        if not hit:
            break
    assert outcomes == {(1, 1), (4, 4)}


def test_a_signal_handler_never_sees_half_a_write(interpreted, monkeypatch):
    x, seen, run = np.zeros((SIDE, SIDE)), [], kernel.Interpreter.run

    def signalling(*args):
        run(*args)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    monkeypatch.setattr(kernel.Interpreter, "run", signalling)
    before = signal.signal(signal.SIGUSR1, lambda *_: seen.append(numpy.asarray(x).min()))
    try:
        x += 1
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert seen and set(seen) == {1}


@pytest.mark.slow
def test_holding_signals_spares_an_extensions_handler_and_a_forked_child(tmp_path):
    source = """
import faulthandler, os, signal, sys, threading
from parallel_device._base.signals import HeldSignals

def fork():
    if not (child := os.fork()):
        os._exit(signal.getsignal(signal.SIGUSR1) is print)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)

signal.signal(signal.SIGUSR1, print)
faulthandler.register(signal.SIGUSR1, sys.stdout)
with HeldSignals():
    (thread := threading.Thread(target=fork)).start()
    thread.join()
signal.raise_signal(signal.SIGUSR1)
"""
    assert finish(start_python(tmp_path, source)).startswith("1\nCurrent thread")


def test_memory_is_used_again_only_once_nothing_shows_it(monkeypatch):
    monkeypatch.setattr(memory, "_freed", {})
    x = np.ones(2**18)
    shown = [memoryview(x + 1), numpy.asarray(x + 1)[5:], numpy.from_dlpack(x + 1), (x + 1).flat]
    addresses = {(x * turn).ctypes.data for turn in range(5)}
    assert [each[0] for each in shown] == [2] * 4 and len(addresses) == 1


def test_several_threads_compute_at_once(compiled):
    def work(k):
        x = np.full((SIDE, SIDE), k)
        for _ in range(20):
            x += x * 0 + 1
        totals[k] = x.sum()

    totals = {}
    threads = [threading.Thread(target=work, args=[k]) for k in range(4)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert totals == {k: (k + 20) * SIDE**2 for k in range(4)}


def test_a_forked_child_has_the_arrays_and_threads_of_its_own():
    x = np.ones((SIDE, SIDE)) * 2
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(int(x.__iadd__(x * x).sum() / x.size))
    )
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child.start()
    child.join()
    assert child.exitcode == 6


@pytest.mark.slow
def test_arrays_work_to_the_very_end_of_a_process(tmp_path):
    source = """
import atexit
import parallel_device.numpy as np

class Last:
    def __del__(self, print=print):
        self.x += self.x * 2
        print(self.x.sum())

last = Last()
last.x = np.ones(2**20) * np.ones(1).sum()
atexit.register(np.add, last.x, 1, last.x)
"""
    assert finish(start_python(tmp_path, source)) == f"{6.0 * 2**20}\n"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_every_public_submodule_can_be_imported():
    # `walk_packages` would import `numpy.distutils`, which breaks the root logger.
    site = Path(numpy.__file__).parents[1]
    paths = (path.relative_to(site).with_suffix("") for path in site.glob("numpy/**/*.py"))
    found = (".".join(path.parts).removesuffix(".__init__") for path in paths)
    skipped = "._", ".tests", "conftest", "distutils", "f2py.", ".core", "matlib"
    names = [name for name in found if not any(part in name for part in skipped)]
    for name in [*names, "numpy.emath"]:
        assert dir(importlib.import_module(f"parallel_device.{name}"))
    assert len(names) > 30 and np.lib.stride_tricks.as_strided(np.ones(1)).spec is None
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("parallel_device.numpy.nothing")


def test_the_rest_of_the_library_takes_host_arrays(tmp_path):
    x = np.arange(6.0)
    variable = pdev.Variable(x)
    pdev.variables.save(tmp_path / "saved", {"x": x, "v": variable})
    x[:] = 0
    pdev.variables.restore(tmp_path / "saved", {"x": x, "v": variable})
    assert x.tolist() == variable.numpy().tolist() == x.reshard(0).tolist() == list(range(6))
    gradient = pdev.grad(lambda x: np.sum(x * x.copy()))(x)
    assert type(gradient) is np.ndarray and gradient.tolist() == (2 * x).tolist()


def test_the_limits_of_an_arrays_dtype():
    assert np.finfo(np.ones(1, "f4")) == np.finfo(dtype="f4") == numpy.finfo("f4")
    assert np.iinfo(np.ones((), "i1")).max == 127 and isinstance(numpy.iinfo(int), np.iinfo)


def test_a_function_that_asks_for_its_locals_keeps_them_as_they_were():
    def run(x):
        names = locals()
        later = x * 2 + 1
        return later, sorted(names)

    assert run(np.ones(10**5))[1] == ["x"]


@pytest.mark.slow
def test_a_program_that_names_no_device_imports_none(tmp_path):
    program = """if True:
        import atexit, sys
        import parallel_device as pdev, parallel_device.numpy as np

        x = pdev.block_until_ready(np.roll(np.random.default_rng(0).random(10**6), 1) * 2)
        np.save("first", x)
        print(np.load("first.npy").shape, "parallel_device._driver" in sys.modules)
        atexit.register(np.save, "last", x)
    """
    command = [sys.executable, "-c", program]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert (done.stdout, done.stderr) == ("(1000000,) False\n", "")
    assert (tmp_path / "last.npy").exists()


def test_a_truncated_file_is_lost_data(tmp_path):
    np.save(path := tmp_path / "x.npy", np.ones(100))
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(pdev.errors.DataLossError, match=r"x\.npy is truncated"):
        np.load(path)


@pytest.mark.filterwarnings("error")
def test_resizing_keeps_a_foreign_byte_order_without_a_warning():
    x = np.arange(3, dtype=">i4")
    x.resize(4, refcheck=False)
    assert (x.dtype, x.tolist()) == (">i4", [0, 1, 2, 0])
