"""`x[mask]` is put off, and still is the copy that NumPy makes at that line."""

import inspect

import numpy
import pytest
from helpers import assert_same

import parallel_device as pdev
import parallel_device.numpy as np
from parallel_device import errors

SAMPLE = numpy.array([[3.0, -1, 0, 2], [-4, 5, 0, -2], [1, 1, -3, 7], [0, 2, -5, 4], [6, -6, 1, 0]])


def escape(x):
    inside = abs(x) < 3
    x[inside] = x[inside] ** 2 + (x * 1)[inside]


def equal_masks(x):
    x[(x != 0) & (x < 4)] = 1 / x[(x != 0) & (x < 4)]  # What is left out must not warn.


def update(x):
    x[x < 0] *= -2


def shifted(x):
    high = x[1:] > 0
    x[1:][high] = x[:-1][high] + 1


@pytest.mark.parametrize("work", [escape, equal_masks, update, shifted])
@pytest.mark.every_backend
def test_a_masked_update_joins_the_pending_step(splitting, steps, work, recwarn):
    x, expected = np.array(SAMPLE), SAMPLE.copy()
    steps.clear()
    work(x), work(expected)
    pdev.block_until_ready(x)
    assert steps == ["numpy"] and not recwarn
    assert_same(x.numpy(), expected)


def test_masks_that_only_look_alike_are_told_apart(splitting):
    x, y = np.array(SAMPLE), np.arange(6.0)
    y[y > 2] = y[y < 3] * 2
    assert y.tolist() == [0, 1, 2, 0, 2, 4]
    before = x > 0
    x[0] = x[0, ::-1]
    expected = x.numpy()
    x[x > 0], expected[expected > 0] = x[before] + 1, expected[SAMPLE > 0] + 1
    assert_same(x.numpy(), expected)
    with pytest.raises(ValueError, match="broadcast"):
        x[x > 1] = x[x > 2] + 1


def test_a_masked_mean_makes_no_selection(splitting, steps):
    x = np.array(SAMPLE)
    steps.clear()
    assert x[x > 0].mean() == pytest.approx(SAMPLE[SAMPLE > 0].mean())
    assert x[x < 0].sum() == -21 and "getitem" not in steps
    with pytest.warns(RuntimeWarning):
        assert numpy.isnan(x[x > 9].mean())


@pytest.mark.parametrize(
    "write",
    [
        "x[0, 0] = 9",
        "x[:2] = 9",
        "x += 1",
        "x[mask] = doubled",
        "x[[0, 1]] = 9",
        "x.reshape(-1)[:] = 9",
        "np.add(x, 1, out=x, where=mask)",
        "np.add.at(x, 0, 1)",
        "mask[...] = True",
        "chosen += 1; chosen = x[mask]",
        "x.shape = 20",
    ],
)
def test_a_later_write_does_not_reach_it(splitting, write):
    x = np.array(SAMPLE)
    mask = x > 0
    chosen = x[mask]
    scope = {"np": np, "x": x, "mask": mask, "chosen": chosen, "doubled": chosen * 2}
    exec(write, scope)
    assert_same(scope["chosen"].numpy(), SAMPLE[SAMPLE > 0])
    assert_same(scope["doubled"].numpy(), SAMPLE[SAMPLE > 0] * 2)


def test_one_that_is_named_as_it_is_assigned_keeps_its_values(splitting):
    x = np.arange(5.0)
    x[x > 2] = (kept := x[x > 2] + 1)
    assert x.tolist() == [0, 1, 2, 4, 5] and kept.tolist() == [4, 5]


def test_a_warning_names_the_line_of_the_op_and_obeys_its_errstate(splitting):
    x = np.arange(4.0)
    with np.errstate(divide="ignore"):
        quiet = 1 / x[x < 2]
    x[x < 2] = quiet
    line = inspect.currentframe().f_lineno + 1
    loud = np.sqrt(-x[x == 3])
    with pytest.warns(RuntimeWarning, match="invalid value encountered in sqrt") as caught:
        x[x == 3] = loud
        pdev.block_until_ready(x)
    assert [(warning.filename, warning.lineno) for warning in caught] == [(__file__, line)]


def test_it_is_lost_with_its_source_which_can_still_be_refilled(splitting):
    x = np.arange(6.0) + 1
    with pytest.raises(RuntimeError, match="boom"), pytest.MonkeyPatch.context() as patch:
        chosen = x[x > 2]
        patch.setattr("parallel_device._sharding.fusion.tape.run_programs", fail)
        pdev.block_until_ready(x)
    x[...] = 1
    splitting.async_wait()
    assert x.sum() == 6 and "unreadable" in repr(chosen)
    with pytest.raises(errors.DataLossError, match="boom"):
        len(chosen)


def test_steps_can_see_a_small_one_and_it_outlives_the_device():
    with pdev.ParallelDevice(2) as dev, pdev.default_device(dev, min_shard_bytes=100):
        x = np.arange(100.0)
        captured = x[x < 2]
        assert dev.unpack(dev.run(lambda: captured.sum())) == [1, 1]
        unseen = x[x > 97] + 1
    assert unseen.tolist() == [99, 100]


def started(dev, fn):
    dev.start_execute(fn, [])
    return dev.join()[0]


STEPS = {
    "execute": lambda dev, fn: dev.execute(fn, [])[0],
    "start_execute": started,
    "local": lambda dev, fn: dev.run(lambda kept: kept.get(), dev.local(fn)),
}


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("way", STEPS)
@pytest.mark.every_backend
def test_any_step_can_capture_a_small_one(devices, real_backend, way, is_async):
    dev = devices(real_backend, 2, is_async=is_async)
    with pdev.default_device(dev, min_shard_bytes=100):
        x = np.arange(100.0)
        captured = x[x < 3]
        assert dev.unpack(STEPS[way](dev, lambda: captured.sum())) == [3, 3]


def test_it_is_refused_at_its_line_until_a_started_step_is_joined(splitting):
    x = np.arange(4.0)
    mask = x > 1
    splitting.start_execute("add", [1, 2])
    with pytest.raises(errors.FailedPreconditionError, match="must join"):
        x[mask]
    splitting.join()
    assert x[mask].tolist() == [2, 3]


def test_one_of_abstract_values_hinders_nothing_else(devices):
    x = np.asarray(pdev.shard(pdev.abstract((2**20,)), devices("simulator", 2)))
    chosen = x[x > 0]
    x[:2] = 1
    with pytest.raises(errors.FailedPreconditionError, match="depends on"):
        len(chosen)


def test_a_fused_warning_names_its_own_op(splitting):
    x, narrow = np.zeros(4), np.zeros(4, "f4")
    with pytest.warns(RuntimeWarning) as caught:
        narrow[x == 0] = x[x == 0] + 1e300
        x[x == 0] = kept = (x[x == 0] - 0) / x[x == 0] + 1
        pdev.block_until_ready([x, narrow, kept])
    messages = ["overflow encountered in cast", "invalid value encountered in divide"]
    assert [str(warning.message) for warning in caught] == messages


def test_it_compares_with_what_is_no_number(splitting):
    x = np.arange(3.0)
    assert (x[x > 0] == numpy.datetime64(1, "s")).tolist() == [False, False]


def fail(*args):
    raise RuntimeError("boom")


def test_a_masked_update_from_arrays_that_are_broadcast(splitting):
    def run(module):
        x, row = module.zeros((6, 2)), module.arange(2.0) + 1
        rows, mask = module.broadcast_to(row, x.shape), module.broadcast_to(row > 1, x.shape)
        x[x < 1] = x[x < 1] + rows[x < 1]
        x[mask] = x[mask] * rows[mask]
        return x.tolist()

    assert run(np) == run(numpy)
