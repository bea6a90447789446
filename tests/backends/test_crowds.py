"""Very many ranks in one process, which take turns at a gate."""

import gc

import pytest

import parallel_device as pdev
from parallel_device import collectives
from parallel_device._backends.threads.gate import FEW_RANKS, Gate, GatedSleeper
from parallel_device._simulator.order import EarliestFirst
from parallel_device.errors import DeadlockError


@pytest.mark.parametrize("is_watched", [False, True])
def test_patience_follows_the_last_wait(is_watched):
    gate = Gate(FEW_RANKS + 1)
    gate.open()
    gate.enter()
    sleeper = GatedSleeper(gate)
    sleeper = EarliestFirst().watch(sleeper, 0) if is_watched else sleeper
    assert sleeper.patience(100) == 100
    sleeper.sleep(0.002)
    assert sleeper.patience(100) > 100.002
    sleeper.sleep(0.002)
    assert sleeper.patience(0.0001) == 0
    assert sleeper.patience(100) == 100


@pytest.mark.parametrize("is_simulated", [False, True])
def test_a_deadlock_is_found_among_them(is_simulated):
    def step():
        for _ in range(3):
            collectives.barrier()
        if pdev.rank() != 7:
            collectives.barrier()

    backend = pdev.Simulator("h100") if is_simulated else "threads"
    with pdev.ParallelDevice(2 * FEW_RANKS, backend=backend) as dev:
        with pytest.raises(DeadlockError, match="ank 7"):
            dev.run(step)
        assert dev.unpack(dev.run(pdev.rank)) == list(range(2 * FEW_RANKS))


@pytest.mark.parametrize("order", [1, -1])
def test_steps_that_overlap_leave_the_collector_as_it_was(order):
    usual, gates = gc.get_threshold(), [Gate(100), Gate(200)]
    assert gc.get_threshold() != usual
    for gate in gates[::order]:
        gate.open()
    assert gc.get_threshold() == usual
