import ctypes

import numpy as np
import pytest
from helpers import assert_usable, in_thread, notes

import parallel_device as pdev
from parallel_device import collectives, errors
from parallel_device.testing import inject, schedule, sweep

FAILURES = {"error": RuntimeError, "cancel": errors.CancelledError, "kill": errors.UnavailableError}
FAILURES["cancel_one"] = errors.CollectiveCancelledError


def step(w):
    w.assign_add(collectives.all_reduce(1.0))
    if pdev.rank():
        collectives.send(0, 0)
    else:
        collectives.recv(1)


def line(offset):
    return f"test_sweep.py:{step.__code__.co_firstlineno + offset}"


def sweep_step(dev, *args, **options):
    """Where each fault struck. Each must have had its effect."""
    seen = []
    for fault in sweep(dev, *args, **options):
        w = pdev.Variable(0.0, device=dev)
        with fault:
            dev.run(step, w)
        assert isinstance(fault.error, FAILURES.get(fault.kind, type(None)))
        assert fault.fired == (fault.kind is not None)
        if fault.kind != "kill":
            assert float(w) == (0 if fault.error else 2)
        seen.append((fault.kind, fault.rank, fault.source))
    assert_usable(dev)
    return seen


@pytest.mark.every_backend
def test_every_kind_strikes_every_point_of_every_rank(dev, backend):
    kinds = ["error", "cancel", "kill", "delay"]
    if backend == "ray":  # It takes seconds to replace a worker. Other tests kill one in a call.
        kinds.remove("kill")
    seen = sweep_step(dev, kinds) if backend == "ray" else sweep_step(dev)
    end = seen[3][2]
    points = [(0, line(1)), (0, line(5)), (0, end), (1, line(1)), (1, line(3)), (1, end)]
    assert seen == [(None, None, None)] + [(kind, *point) for kind in kinds for point in points]
    assert end.startswith("test_sweep.py:") and end > line(5)
    assert sweep_step(dev, ["kill"], only="kill-1-2")[1:] == [("kill", 1, end)]


@pytest.mark.every_backend
def test_the_step_and_the_group_go_on_after_each_cancelled_collective(devices, setting):
    def attempt(call, *args):
        try:
            return int(np.sum(call(*args)))
        except errors.CollectiveCancelledError:
            return -1

    def carry_on():
        sums = [attempt(collectives.all_reduce, np.ones(n)) for n in (1, 1, 600_000)]
        request = collectives.all_gather(np.ones(2), wait=False)
        return np.array([*sums, attempt(request.result), attempt(collectives.broadcast, 5)])

    dev, seen = devices(setting, 2), []
    for fault in sweep(dev, ["cancel_one"]):
        with fault:
            seen.append(dev.run(carry_on, timeout=60).numpy())
    assert np.array_equal(seen, np.where(np.vstack([[0] * 5, *[np.eye(5)] * 2]), -1, seen[0]))
    assert seen[0].tolist() == [2, 2, 1_200_000, 4, 5]
    assert sweep_step(dev, ["cancel_one"])[1:] == [("cancel_one", r, line(1)) for r in range(2)]


def test_small_ops_are_steps_and_reads_are_not(dev):
    x, count = dev.device_ids, 0
    for fault in sweep(dev, ["cancel"]):
        with fault:
            dev.unpack(x + 1)
        count += bool(fault.error)
    assert count == 2


def test_on_an_asynchronous_device_the_block_waits_for_its_ops(devices, backend):
    dev = devices(backend, 2, is_async=True)
    for fault in sweep(dev, ["error", "cancel"]):
        w = pdev.Variable(0, device=dev)
        with fault:
            w.assign_add(1)
        assert int(w) == (fault.kind is None) == (fault.error is None)


def test_another_failure_passes_and_names_the_fault_which_then_runs_alone(dev):
    def fragile():
        try:
            collectives.barrier()
        except RuntimeError:
            if pdev.rank():
                raise KeyError("Oh.") from None
            raise

    def run(**options):
        for fault in sweep(dev, ["error"], **options):
            tried.append(fault.rank)
            with fault:
                dev.run(fragile)

    for options, expected in [({}, [None, 0, 0, 1]), ({"only": "error-1-0"}, [None, 1])]:
        tried = []
        with pytest.raises(KeyError) as caught:
            run(**options)
        assert tried == expected
        assert "error on rank 1, at the call at test_sweep.py" in notes(caught.value)
        assert 'only="error-1-0"' in notes(caught.value)


def test_a_cancel_of_the_users_own_is_not_absorbed(dev):
    with pytest.raises(errors.CancelledError, match="mine"):
        for fault in sweep(dev, ["cancel"]):
            with fault:
                try:
                    dev.run(int)
                except errors.CancelledError:
                    raise errors.CancelledError("mine") from None


def test_outside_pytest_a_sweep_says_where_it_stopped(dev, monkeypatch, capsys):
    monkeypatch.delenv("PYTEST_CURRENT_TEST")
    with pytest.raises(AssertionError):
        for fault in sweep(dev, ["cancel"]):
            with fault:
                dev.run(int)
            assert fault.rank != 1
    assert "cancel on rank 1, at the end of the step" in capsys.readouterr().err


def test_misuse_is_named(dev):
    for kinds in ["error", [], ["crash"], [["error"]], None]:
        with pytest.raises(errors.InvalidArgumentError, match="kinds must"):
            sweep(dev, kinds)
    with pytest.raises(errors.FailedPreconditionError, match="`with fault:`"):
        list(sweep(dev))

    def run(program, **options):
        for fault in sweep(dev, **options):
            with fault:
                program(fault)

    with pytest.raises(errors.FailedPreconditionError, match="ran no step"):
        run(id)
    with pytest.raises(errors.FailedPreconditionError, match="did not fire"):
        run(lambda fault: dev.run(int if fault.kind else collectives.barrier))
    with pytest.raises(errors.InvalidArgumentError, match="It has error-0-0"):
        run(lambda fault: dev.run(int), only="x")


@pytest.mark.every_backend
def test_inject_can_cancel_and_says_whether_it_fired(dev):
    def catches():
        with pytest.raises(errors.CancelledError):
            collectives.barrier()

    with inject(dev, rank=1, at=1, cancel=True) as fault:
        dev.run(collectives.barrier)
        assert not fault.fired
        with pytest.raises(errors.CancelledError, match="injected on rank 1"):
            dev.run(catches)
        assert fault.fired
        assert_usable(dev)
    with pytest.warns(UserWarning, match="never fired.* entered 1 coll") as warned:  # noqa: SIM117
        with inject(dev, rank=0, at=1, delay=0) as fault:
            dev.run(collectives.barrier)
    assert not fault.fired and warned[0].filename == __file__


def test_a_step_that_was_left_unjoined_earlier_does_not_silence_that_warning():
    with pdev.ParallelDevice(2) as dev:
        in_thread(dev.start_execute, "add", [1, 2]).result()
        with pytest.warns(UserWarning, match="never fired"), inject(dev, rank=0, delay=0):
            dev.run(int)


@pytest.mark.parametrize("way", ["argument", "captured", "variable", "host", "shard_map"])
@pytest.mark.every_backend
def test_a_write_behind_numpys_back_fails_the_step(dev, way):
    x, w = dev.pack([np.zeros(3), np.ones(3)]), pdev.Variable(np.zeros(3), device=dev)
    whole = pdev.shard(np.zeros(4), dev)

    def poke(array):
        ctypes.memset(array.ctypes.data, 1, 1)
        return array

    run = {
        "argument": lambda: dev.run(poke, x),
        "captured": lambda: dev.run(lambda: poke(np.asarray(x))),
        "variable": lambda: dev.run(lambda: w.assign(poke(w.read()))),
        "host": lambda: dev.run(poke, np.zeros(3)),
        "shard_map": lambda: pdev.shard_map(poke, whole.spec, whole.spec)(whole),
    }[way]
    with pytest.raises(errors.FailedPreconditionError, match="read-only input"):  # noqa: SIM117
        with next(sweep(dev)):
            run()


def test_a_sweep_works_under_a_schedule(devices):
    dev, orders = devices("threads", 3), set()

    def collect():
        if pdev.rank():
            return collectives.send(pdev.rank(), 0)
        orders.add(tuple(int(collectives.recv(collectives.ANY)) for _ in range(2)))

    for seed in range(8):
        for fault in sweep(dev, ["error", "cancel"]):
            with fault, schedule(dev, seed):
                dev.run(collect)
            assert (fault.error is None) == (fault.kind is None)
    assert orders == {(1, 2), (2, 1)}
