"""The library's own promises, under every fault."""

import numpy as np
import pytest
from helpers import assert_usable, make_device

import parallel_device as pdev
from parallel_device import collectives, errors, variables
from parallel_device.collectives import ANY, objects
from parallel_device.testing import sweep

pytestmark = pytest.mark.every_backend


@pytest.fixture
def swept(devices, setting):
    """Ray takes seconds to replace a worker, and other tests show that it does."""
    if setting in ("ray", "two nodes"):
        dev = devices(setting, 2)
        yield dev, sweep(dev, ["error", "cancel"])
    else:
        with make_device(setting, 3) as dev:
            yield dev, sweep(dev, ["error", "cancel", "kill"])


def values_on_survivors(dev, fault, variable):
    dead = fault.rank if fault.kind == "kill" else None
    values = dev.unpack(dev.run(lambda: -1.0 if pdev.rank() == dead else variable.read().mean()))
    return {float(value) for value in values} - {-1}


@pytest.mark.slow
def test_a_step_with_requests_is_atomic_and_leaves_nothing_behind(swept):
    def step(w, salt):
        rank, size = pdev.rank(), pdev.size()
        w.assign(np.full(2, 100.0))
        total = collectives.all_reduce(np.full(600_000, salt), wait=False)
        halo = collectives.recv(ANY, wait=False)
        sent = collectives.send(np.full(600_000, salt), (rank + 1) % size, wait=False)
        shared = objects.broadcast(salt)
        sent.result()
        w.assign(np.full(2, halo.result()[-1] + total.result()[-1] / size + shared))

    dev, faults = swept
    for salt, fault in enumerate(faults, start=1):
        w = pdev.Variable(np.zeros(2), device=dev)
        with fault:
            dev.run(step, w, float(salt))
        assert values_on_survivors(dev, fault, w) == {0 if fault.kind else 3 * salt}
        dev.run(step, w := pdev.Variable(np.zeros(2), device=dev), 0.5)
        assert w.tolist() == [1.5, 1.5]


def state(dev, value):
    whole = pdev.shard(np.full(6, value), dev)
    return {"a": pdev.Variable(np.full(2, value), device=dev), "b": pdev.Variable(whole)}


def test_a_save_that_fails_leaves_the_old_checkpoint_whole(swept, tmp_path):
    dev, faults = swept
    for fault in faults:
        variables.save(tmp_path / "state", state(dev, 1.0))
        files, new = sorted(tmp_path.rglob("*")), state(dev, 2.0)
        with fault:
            variables.save(tmp_path / "state", new)
        variables.restore(tmp_path / "state", restored := state(dev, 0.0))
        assert {*restored["a"].numpy(), *restored["b"].numpy()} == {1 if fault.kind else 2}
        assert (sorted(tmp_path.rglob("*")) == files) == bool(fault.kind)


def test_a_restore_that_fails_changes_no_variable(swept, tmp_path):
    dev, faults = swept
    variables.save(tmp_path / "state", state(dev, 2.0))
    for fault in faults:
        held = state(dev, 1.0)
        with fault:
            variables.restore(tmp_path / "state", held)
        assert values_on_survivors(dev, fault, held["a"]) == {1 if fault.kind else 2}
        if fault.kind == "kill":
            with pytest.raises(errors.DataLossError):
                held["b"].numpy()
        else:
            assert set(held["b"].numpy()) == {1 if fault.kind else 2}
    assert_usable(dev)
