import sys
import weakref

import numpy as np
import pytest
from helpers import assert_usable, in_thread, lists, notes

import parallel_device as pdev
from parallel_device import collectives, errors

pytestmark = pytest.mark.every_backend


@pytest.fixture
def lazy(devices, backend):
    device = devices(backend, 2, is_async=True, in_flight_limit=16)
    yield device
    device.clear_error()
    assert_usable(device)


@pytest.fixture
def hold(signal):
    """Keeps a device busy from another thread, so that ops pile up. Returns the way to let go."""

    def start(device):
        running, go = signal(), signal()
        step = in_thread(device.run, lambda: running.set() or go.wait())
        running.wait()
        return lambda: go.set() or step.result()

    return start


def test_ops_return_at_once_and_see_host_values_as_they_were(lazy, hold):
    v, host, offsets = pdev.Variable(np.zeros(2), device=lazy), np.ones(2), [1, 2]
    release = hold(lazy)
    x = lazy.pack([host, host]) + host + offsets + lazy.replicate(host)
    v.assign_add(collectives.all_reduce(x))
    quotient, remainder = divmod(v.read().sum(), 4)
    first = x[: (length := np.array(1))]
    host += 100
    offsets[0] = length[()] = 100
    release()
    assert first.shape == (1,)
    assert (quotient.shape, float(quotient), float(remainder)) == ((), 4, 2)


def test_ops_start_without_a_read(signal):
    executed = signal()

    class Telling(pdev.CustomDevice):
        def execute(self, op):
            executed.set()
            return op.run()

    with pdev.ParallelDevice([Telling()], is_async=True) as dev:
        dev.replicate(1) + 1
        executed.wait()


def test_queued_ops_share_steps(lazy, hold):
    x = lazy.device_ids
    release = hold(lazy)
    steps = lazy._engine.backend.steps
    for _ in range(15):
        x = x + 1
    release()
    lazy.async_wait()
    assert lazy._engine.backend.steps - steps <= 3
    assert lists(lazy, x) == [15, 16]


def test_a_driver_that_runs_ahead_is_held_back(lazy, hold, signal, monkeypatch):
    x, issued, held_back = lazy.device_ids, [], signal()
    release = hold(lazy)
    wait = lazy._engine.wait_until
    monkeypatch.setattr(lazy._engine, "wait_until", lambda ready: held_back.set() or wait(ready))
    driver = in_thread(lambda: [issued.append(x + turn) for turn in range(100)])
    held_back.wait()
    assert len(issued) == 16
    release()
    driver.result()
    assert lists(lazy, issued[-1]) == [99, 100]


def test_the_first_error_sticks(lazy, hold):
    v, uneven = pdev.Variable(0, device=lazy), lazy.pack([np.ones(3), np.ones(2)])
    release = hold(lazy)
    v += 1
    good = uneven * 2
    bad, line = good[2], sys._getframe().f_lineno
    v += 10
    discarded = good + 1
    release()
    for read in [lazy.async_wait, good.numpy, lambda: lazy.run(int), (good + 1).numpy, v.numpy]:
        with pytest.raises(IndexError) as caught:
            read()
        assert "rank 1" in notes(caught.value)
        assert notes(caught.value).count(f"issued at test_async.py:{line}") == 1
    lazy.clear_error()
    assert (int(v), lists(lazy, good.sum())) == (1, [6, 4])
    for use in [bad.numpy, lambda: discarded.shape, lambda: bad + 1, lambda: lazy.run(abs, bad)]:
        with pytest.raises(IndexError):
            use()
    lazy.async_wait()


def test_a_failed_run_sticks_too(lazy):
    for step in [lambda: lazy.run(lambda: 1 / 0), lazy.async_wait]:
        with pytest.raises(ZeroDivisionError):
            step()


def test_a_run_can_time_out_or_be_cancelled_behind_the_queue(lazy, hold):
    release, manager = hold(lazy), pdev.CancellationManager()
    lazy.replicate(1)
    manager.cancel()
    with pytest.raises(errors.DeadlineExceededError, match="earlier ops"):
        lazy.run(int, timeout=0.01)
    with pytest.raises(errors.CancelledError):
        lazy.run(int, cancellation=manager)
    [cancelled] = lazy.execute("add", [1, 2], cancellation=manager)
    release()
    with pytest.raises(errors.CancelledError):
        cancelled.numpy()


def test_a_death_sticks_until_recover(lazy):
    with pdev.testing.inject(lazy, rank=1, at=1, kill=True):
        totals = [collectives.all_reduce(lazy.device_ids) for _ in range(3)]
    with pytest.raises(errors.UnavailableError, match="rank 1"):
        lazy.async_wait()
    lazy.recover()
    with pytest.raises(errors.DataLossError):
        totals[0].numpy()
    assert_usable(lazy)


def test_a_batch_frees_what_nobody_will_read(hold, monkeypatch):
    with pdev.ParallelDevice(1, is_async=True) as dev:
        made, most_alive = [], []

        def step(x):
            most_alive.append(sum(ref() is not None for ref in made))
            result = x + 1
            made.append(weakref.ref(result))
            return result

        monkeypatch.setattr(np, "cumsum", step)
        x = dev.replicate(np.zeros(3))
        release = hold(dev)
        for _ in range(50):
            [x] = dev.execute("cumsum", [x])
        release()
        assert x.tolist() == [50] * 3
    assert max(most_alive) <= 2


def test_closing_drops_the_queue(hold):
    dev = pdev.ParallelDevice(1, is_async=True)
    hold(dev)
    x = dev.replicate(1) + 1
    dev.close()
    with pytest.raises(errors.ParallelDeviceError, match="closed"):
        _ = x.shape


STEPS = [
    lambda dev, v, a, b: a + b,
    lambda dev, v, a, b: np.maximum(a, b) * 0.5,
    lambda dev, v, a, b: np.sqrt(a),
    lambda dev, v, a, b: np.sort(a)[::-1],
    lambda dev, v, a, b: a - b.mean(),
    lambda dev, v, a, b: np.split(a, [1])[1],
    lambda dev, v, a, b: np.concatenate([a, np.ones(1)])[-3:],
    lambda dev, v, a, b: np.real(np.linalg.solve(np.outer(a, a), a)),
    lambda dev, v, a, b: dev.pack([np.arange(3.0), -np.ones(3)]),
    lambda dev, v, a, b: dev.split(np.arange(5.0)),
    lambda dev, v, a, b: collectives.all_reduce({"a": a, "b": b})["b"],
    lambda dev, v, a, b: collectives.all_gather(a)[1:4],
    lambda dev, v, a, b: dev.run(lambda: v.assign_sub(a) or a),
    lambda dev, v, a, b: v.assign_add(a) or v.read(),
    lambda dev, v, a, b: v.assign(a) or b,
    lambda dev, v, a, b: v + a,
]


def outcome_of_program(dev, seed):
    rng, error = np.random.default_rng(seed), None
    v = pdev.Variable(np.ones(3), device=dev)
    pool = [dev.replicate(np.arange(1.0, 4))] * 2
    readable = {}
    # Odd seeds keep to the steps that seldom fail, and so run long.
    steps = [STEPS[i] for i in (0, 1, 3, 4, 6, 10, 11, 13, 14, 15)] if seed % 2 else STEPS
    try:
        with np.errstate(invalid="raise"):
            for turn in range(40):
                a, b = (pool[index] for index in rng.integers(2, size=2))
                pool[rng.integers(2)] = result = steps[rng.integers(len(steps))](dev, v, a, b)
                if rng.random() < 0.2:
                    readable[turn] = result
        dev.async_wait()
    except (ValueError, ArithmeticError) as raised:
        error = type(raised), str(raised).split(" at ")[0]
    dev.clear_error()
    values = {}
    for turn, tensor in readable.items():
        try:
            values[turn] = lists(dev, tensor)
        except (ValueError, ArithmeticError):
            break
    return error, lists(dev, v), values


@pytest.mark.slow
def test_random_programs_do_the_same_in_both_modes(dev, lazy, backend):
    failures, count = 0, 10 if backend == "ray" else 30
    for seed in range(count):
        expected = outcome_of_program(dev, seed)
        assert outcome_of_program(lazy, seed) == expected
        failures += expected[0] is not None
    assert count / 6 < failures < 5 * count / 6


def test_a_huge_limit_works():
    with pdev.ParallelDevice(2, is_async=True, in_flight_limit=2**70) as dev:
        assert lists(dev, dev.pack(["a", "bb"]) + "c") == ["ac", "bbc"]
