import numpy as np
import pytest
from helpers import assert_same, assert_usable, kill, lists, make_device

import parallel_device as pdev
from parallel_device import errors
from parallel_device.testing import sweep

pytestmark = pytest.mark.every_backend

MESH = {"data": 2, "model": 2}
MATRIX = np.arange(15.0).reshape(5, 3)


@pytest.fixture(params=["threads", "simulator"])
def mortal(request):
    with make_device(request.param, 4, mesh=MESH) as dev:
        yield dev


def sharded(dev, value, *spec):
    return pdev.Variable(pdev.shard(value, dev, pdev.P(*spec)))


def test_what_has_a_copy_is_refilled_and_nothing_else(quad):
    values = {
        "large": np.arange(1_000_000.0),
        "columns": np.asfortranarray(MATRIX.astype(">f4")),
        "text": np.array(["a", "bc"]),
        "nan": np.array(np.nan),
    }
    state = {name: pdev.Variable(value, device=quad) for name, value in values.items()}
    state["rows"], values["rows"] = sharded(quad, MATRIX, "model"), MATRIX
    state["thin"], values["thin"] = sharded(quad, np.ones(1), ("data", "model")), np.ones(1)
    blank, unnamed = pdev.Variable(device=quad), pdev.Variable(1, device=quad)
    kill(quad, 1)
    assert quad.recover(heal=[state, blank, state["nan"]]) == [1]
    for name, value in values.items():
        assert_same(state[name].numpy(), value)
    assert lists(quad, quad.run(lambda: state["columns"].read().flags.f_contiguous)) == [True] * 4
    with pytest.raises(errors.FailedPreconditionError, match="uninitialised"):
        blank.read()
    with pytest.raises(errors.DataLossError):
        unnamed.read()
    assert quad.recover(heal=unnamed) == [] and lists(quad, unnamed) == [1] * 4


@pytest.mark.parametrize(
    "make, cause",
    [
        (lambda dev: pdev.Variable(dev.device_ids, name="ids"), "'ids': rank 0 and rank 2 hold"),
        (lambda dev: sharded(dev, MATRIX, "data", "model"), r"no copy of its block \[0:3, 2:3\]"),
        (lambda dev: pdev.Variable(dev.split(np.ones(5))), "differ in shape"),
    ],
)
def test_nothing_is_invented(mortal, make, cause):
    state = {"good": pdev.Variable(1, device=mortal), "wrong": make(mortal)}
    kill(mortal, 1)
    with pytest.raises(errors.DataLossError, match=rf"heal\['wrong'\].*{cause}"):
        mortal.recover(heal=state)
    with pytest.raises(errors.DataLossError):
        state["good"].read()
    assert_usable(mortal)


def test_the_last_copy_is_enough_and_no_less(mortal):
    w = pdev.Variable(MATRIX, device=mortal)
    for rank in range(3):
        kill(mortal, rank)
        mortal.recover()
    mortal.recover(heal=w)
    assert_same(w.numpy(), MATRIX)
    for rank in range(4):
        kill(mortal, rank)
        mortal.recover()
    with pytest.raises(errors.DataLossError, match="no copy of it is left"):
        mortal.recover(heal=w)


def test_a_second_fault_leaves_a_state_to_try_again_from(mortal):
    seen = set()
    for fault in sweep(mortal, ["error", "cancel", "kill"]):
        state = [pdev.Variable(MATRIX, device=mortal), sharded(mortal, MATRIX, "model")]
        kill(mortal, 1)
        with fault:
            mortal.recover(heal=state)
        if loses_the_other_copy := fault.kind == "kill" and fault.rank == 3:
            with pytest.raises(errors.DataLossError, match=r"heal\[1\]"):
                mortal.recover(heal=state)
            state.pop()
        mortal.recover(heal=state)
        assert all(np.array_equal(variable.numpy(), MATRIX) for variable in state)
        seen.add((fault.kind, loses_the_other_copy))
    assert len(seen) == 5


def test_an_asynchronous_device_heals():
    with pdev.ParallelDevice(3, is_async=True) as dev:
        w, ids = pdev.Variable(1, device=dev), pdev.Variable(dev.device_ids)
        w += 1
        kill(dev, 0)
        with pytest.raises(errors.DataLossError):
            dev.recover(heal=ids)
        dev.recover(heal=w)
        assert lists(dev, w) == [2, 2, 2]


def test_abstract_values_heal_in_simulated_time():
    with make_device("simulator", 2) as dev:
        w = pdev.Variable(dev.replicate(pdev.abstract((2**30,), np.float32)))
        kill(dev, 1)
        with pdev.profile(dev) as report:
            dev.recover(heal=w)
        assert w.read().shapes == [(2**30,)] * 2 and report.seconds > 2**32 / 1e12


def test_a_bad_nest_is_refused_before_anything_is_replaced(mortal, devices):
    kill(mortal, 2)
    with pytest.raises(errors.InvalidArgumentError, match=r"heal\['x'\] is a float"):
        mortal.recover(heal={"x": 1.0})
    with pytest.raises(errors.InvalidArgumentError, match="another device"):
        mortal.recover(heal=pdev.Variable(1, device=devices("threads", 2)))
    assert mortal.recover() == [2]
