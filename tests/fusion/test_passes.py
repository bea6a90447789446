"""What is put off runs as few steps and passes, and still answers to the user's lines."""

import inspect
import itertools
import json
import tracemalloc

import numpy
import pytest
from helpers import assert_same, make_device

import parallel_device as pdev
import parallel_device.numpy as np
from parallel_device import errors
from parallel_device._sharding.fusion import execution, tape


def next_line():
    return inspect.currentframe().f_back.f_lineno + 1


def smooth(u):
    u[1:-1, 1:-1] = (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]) / 4


@pytest.fixture
def pair(devices):
    with pdev.default_device(dev := devices("threads", 2), min_shard_bytes=0):
        yield dev


def peak_of(work):
    tracemalloc.start()
    try:
        pdev.block_until_ready(work())
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_many_statements_and_their_scalar_take_one_step(splitting, steps):
    u, expected = np.eye(12), numpy.eye(12)
    for _ in range(10):
        smooth(u), smooth(expected)
    assert u.max() == expected.max() and steps == ["numpy"]


@pytest.mark.every_backend
def test_a_periodic_stencil_is_one_pass_for_which_only_edges_move(splitting, steps):
    expected = numpy.arange(120.0).reshape(12, 10) ** 2
    u = pdev.block_until_ready(np.array(expected))
    steps.clear()
    with pdev.profile(splitting) as report:
        u = np.roll(u, 1, 0) + np.roll(u, (-1, 3), (0, 1)) - u
    assert steps == ["numpy"] and [record.nbytes for record in report.collectives] == [2 * 10 * 8]
    assert_same(
        u.numpy(), numpy.roll(expected, 1, 0) + numpy.roll(expected, (-1, 3), (0, 1)) - expected
    )


def test_many_rolls_do_not_cut_one_pass_into_crumbs(pair, monkeypatch):
    counts, sweep = [], execution._Runner._store
    monkeypatch.setattr(
        execution._Runner, "_store", lambda *a: counts.append(len(a[2])) or sweep(*a)
    )
    x = np.ones((20, 20, 20))
    assert sum(np.roll(x, (n, n, n), (0, 1, 2)) for n in range(1, 20)).max() == 19
    assert max(counts) < 200


def test_a_loop_over_rows_soon_needs_no_steps(devices, steps):
    with pdev.default_device(devices("threads", 2), min_shard_bytes=1000):
        x = np.ones((400, 8))
        for row in range(1, 400):
            x[row] = x[row - 1] + 2 * x[row]
    assert x[-1, 0] == 799 and steps == ["numpy"]


def test_only_halos_move(splitting):
    u = pdev.block_until_ready(np.ones((40, 10)))
    with pdev.profile(splitting) as report:
        smooth(u)
    assert [record.nbytes for record in report.collectives] == [8 * 8]


def test_no_temporary_is_as_large_as_the_array(pair, monkeypatch, interpreted):
    monkeypatch.setitem(execution.BLOCK_BYTES, "threads", 2**14)
    monkeypatch.setattr("parallel_device._kernels.running.BLOCK_BYTES", 2**14)
    x = pdev.block_until_ready(np.arange(2.0**18)[:, None] * np.ones(4))
    assert peak_of(lambda: smooth(x) or x) < 0.1 * x.nbytes
    assert peak_of(lambda: x.__iadd__(x * x)) < 0.1 * x.nbytes
    assert peak_of(lambda: (abs(x - 1) * x).sum()) < 0.1 * x.nbytes
    assert peak_of(lambda: (x - x.mean(axis=0)) / x.std(axis=0)) < 1.1 * x.nbytes
    assert peak_of(lambda: (x - x.mean()) / x.std()) < 1.1 * x.nbytes


def test_what_is_pending_is_bounded(pair, steps, monkeypatch):
    x = np.zeros(4)
    for _ in range(1100):
        x = x + 1
    assert steps == ["numpy"] and x.sum() == 4400
    monkeypatch.setattr(tape, "_MOST_BYTES_KEPT", 1)
    host = numpy.ones(2**17)

    def add_up():
        total = np.zeros(2**17)
        for _ in range(20):
            total = total + np.array(host)
        return total

    assert peak_of(add_up) < 6 * host.nbytes


def test_a_reduced_array_is_still_there_afterwards(pair):
    x = np.arange(6.0)
    y = x * 2
    assert y.sum() == 30
    x[:3] = 0
    assert y.max() == 10 and y.tolist() == [0, 2, 4, 6, 8, 10]


@pytest.mark.every_backend
def test_a_warning_names_the_line_that_issued_the_op(splitting):
    x = np.arange(4.0)
    with np.errstate(divide="ignore"):
        quiet = 1 / x
    line = next_line()
    loud = np.sqrt(x - 2)
    result = loud + quiet
    with pytest.warns(RuntimeWarning, match="invalid value encountered in sqrt") as caught:
        pdev.block_until_ready(result)
    assert [(warning.filename, warning.lineno) for warning in caught] == [(__file__, line)]


@pytest.mark.every_backend
def test_an_error_that_values_cause_is_raised_at_once_and_changes_nothing(splitting):
    x, counts = np.arange(4.0), np.arange(4)
    with pytest.raises(FloatingPointError), np.errstate(divide="raise"):
        x /= 0 * x + x[::-1]
    with pytest.raises(ValueError, match="negative"):
        counts **= counts - 1
    assert x.tolist() == counts.tolist() == [0, 1, 2, 3]


def test_a_profile_has_each_line_and_the_simulator_one_kernel(devices, tmp_path):
    with pdev.default_device(dev := devices("simulator", 2), min_shard_bytes=0):
        x = np.ones(2**20)
        with pdev.profile(dev) as single:
            kept = [x * 2]
        with pdev.profile(dev) as fused:
            line = next_line()
            y = x * 2 + x
            kept += [y := y * y - 1]
    assert fused.seconds == pytest.approx(single.seconds, rel=0.01)  # But for its few FLOPs.
    fused.save_trace(tmp_path / "trace")
    events = json.loads((tmp_path / "trace").read_text())["traceEvents"]
    lines = {event["args"]["source"] for event in events if event.get("cat") == "compute"}
    assert lines == {f"test_passes.py:{line}", f"test_passes.py:{line + 1}"}


def test_abstract_arrays_take_the_time_and_no_memory(devices):
    dev = devices("simulator", 2)
    u = np.asarray(pdev.shard(pdev.abstract((40_000, 40_000)), dev))
    with pdev.profile(dev) as report:
        smooth(u)
    assert report.seconds > u.nbytes / 2 / 4e12 and len(report.collectives) == 1


def test_a_timeout_ends_a_pass_between_its_blocks(monkeypatch):
    monkeypatch.setitem(execution.BLOCK_BYTES, "threads", 8)
    monkeypatch.setattr("parallel_device._driver.step.GRACE_SECONDS", 600)  # None is abandoned.
    dev = make_device("threads", 2, timeout=0.2)
    with dev, pdev.default_device(dev), pytest.raises(errors.DeadlineExceededError):
        np.sin(np.arange(30_000.0)[:, None] * np.arange(30_000.0)).sum()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_compiled_loops_are_exact(pair, compiled):
    integers = "(a * b + 1 > a) * (abs(a) - -b**2) + np.maximum(a ^ b, ~a) * ((a <= b) | (a == 3))"
    floats = "np.where(a != b, np.minimum(a, b) * 0.5, -a) + np.sqrt(abs(b)) / 3 - np.maximum(a, b)"
    cases = [(integers, dtype) for dtype in ("int8", "int64", "uint64")]
    for text, dtype in [*cases, (floats, "float32"), (floats, "float64")]:
        if text is integers:
            values = [0, 1, 3, numpy.iinfo(dtype).min, numpy.iinfo(dtype).max]
        else:
            values = [0, 1, -3, 1e-30, 1e30, *[numpy.nan, numpy.inf] * (dtype == "float64")]
        a, b = numpy.array(list(itertools.product(values, values)), dtype).T.copy()
        got = eval(text, {"np": np, "a": np.array(a), "b": np.array(b)})
        assert_same(got.numpy(), eval(text, {"np": numpy, "a": a, "b": b}))


@pytest.mark.slow
def test_a_compiled_loop_in_place_warns_as_numpy_does(pair, compiled):
    x = pdev.block_until_ready(np.arange(6.0))
    with pytest.warns(RuntimeWarning, match="divide by zero encountered in divide"):
        x[1:] += 2 / (x[1:] - 4)
        assert x[3:].tolist() == [1, numpy.inf, 7]


def test_a_signal_handler_cannot_run_a_batch_twice(pair, monkeypatch):
    x, plan, refusals = pdev.block_until_ready(np.zeros(4)), tape.Schedule, []

    def interrupted(*args):
        with pytest.raises(errors.FailedPreconditionError) as refusal:
            x.sum()
        refusals.append(refusal)
        return plan(*args)

    x[1:] += 1
    monkeypatch.setattr(tape, "Schedule", interrupted)
    assert x.tolist() == [0, 1, 1, 1] and len(refusals) == 1
