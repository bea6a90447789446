"""Each program has a bug unless it `is_fixed`, and the tools must find just those."""

import contextlib
import ctypes
import functools
import threading

import numpy as np
import pytest

import parallel_device as pdev
from parallel_device import collectives, errors, variables
from parallel_device.collectives import ANY
from parallel_device.testing import schedule, sweep

BUGS = {}


def planted(symptom, match=None):
    return lambda program: BUGS.setdefault(program.__name__, (program, symptom, match))


def under_schedules(dev, program):
    for seed in range(30):
        with schedule(dev, seed):
            dev.run(program)


@planted(AssertionError)
def update_split_over_two_steps(dev, is_fixed, folder):
    for fault in sweep(dev, ["error"]):
        a, b = (pdev.Variable(5, device=dev) for _ in range(2))
        with fault:
            if is_fixed:
                dev.run(lambda a, b: (a.assign_sub(1), b.assign_add(1)), a, b)
            else:
                a.assign_sub(1)
                b.assign_add(1)
        assert int(a) + int(b) == 10


@planted(AssertionError)
def checkpoint_that_can_be_torn(dev, is_fixed, folder):
    state = {name: pdev.Variable(0, device=dev) for name in ("weights", "step")}
    parts = {"all": state} if is_fixed else state
    for count, fault in enumerate(sweep(dev, ["cancel"])):
        dev.run(lambda count: [v.assign(count) for v in state.values()], count)
        with fault:
            for name, part in parts.items():
                variables.save(folder / name, part)
        for name, part in parts.items():
            variables.restore(folder / name, part)
        assert int(state["weights"]) == int(state["step"])


@planted(AssertionError)
def cancel_swallowed_by_the_driver(dev, is_fixed, folder):
    for fault in sweep(dev, ["cancel"]):
        w, done = pdev.Variable(0, device=dev), 0
        with fault:
            with contextlib.suppress(() if is_fixed else errors.ParallelDeviceError):
                dev.run(lambda w: w.assign_add(1), w)
            done += 1
        assert int(w) == done


@planted(errors.FailedPreconditionError, "went on catching its CancelledError")
def cancel_swallowed_by_a_retry_loop(dev, is_fixed, folder):
    def step():
        while True:
            with contextlib.suppress(OSError if is_fixed else Exception):
                return collectives.all_reduce(1)

    for fault in sweep(dev, ["cancel"]):
        with fault:
            dev.run(step)


@planted(errors.FailedPreconditionError, "went on catching its CancelledError")
def cancel_swallowed_by_a_retry_loop_that_backs_off(dev, is_fixed, folder):
    def step():
        for attempt in range(4):
            with contextlib.suppress(OSError if is_fixed else Exception):
                return collectives.all_reduce(1)
            is_over.wait(60 * (attempt == 3))

    is_over = threading.Event()
    try:
        for fault in sweep(dev, ["cancel"]):
            with fault:
                dev.run(step)
    finally:
        is_over.set()


@planted(errors.DeadlockError)
def collective_skipped_after_an_error(dev, is_fixed, folder):
    def step():
        with contextlib.suppress(() if is_fixed else RuntimeError):
            collectives.barrier()

    for fault in sweep(dev, ["error"]):
        with fault:
            dev.run(step)


@planted(AssertionError)
def side_effect_repeated_by_a_retry(dev, is_fixed, folder):
    def step(log):
        if pdev.rank() == 0:
            with open(log, "w" if is_fixed else "a") as file:
                file.write("epoch 1\n")
        collectives.barrier()

    for count, fault in enumerate(sweep(dev, ["error"])):
        with fault:
            dev.run(step, log := folder / f"log-{count}")
        if fault.error:
            dev.run(step, log)
        assert log.read_text() == "epoch 1\n"


@planted(errors.DataLossError)
def recovery_that_forgets_a_variable(dev, is_fixed, folder):
    for fault in sweep(dev, ["kill"]):
        w, momentum = (pdev.Variable(1.0, device=dev) for _ in range(2))
        variables.save(folder / "state", state := [w, momentum][: 1 + is_fixed])
        with fault:
            dev.run(collectives.barrier)
        variables.restore(folder / "state", state)
        assert float(w + momentum) == 2


@planted(errors.FailedPreconditionError, "read-only input")
def write_behind_numpys_back(dev, is_fixed, folder):
    counts = dev.replicate(np.zeros(4))

    def step():
        own = np.array(counts, copy=is_fixed)
        ctypes.memset(own.ctypes.data, 1, 1)

    under_schedules(dev, step)


@planted(AssertionError)
def wildcard_race(dev, is_fixed, folder):
    def step():
        if pdev.rank():
            collectives.send(pdev.rank(), 0)
        else:
            assert [collectives.recv(source if is_fixed else ANY) for source in (1, 2)] == [1, 2]

    under_schedules(dev, step)


@planted(AssertionError)
def wildcard_that_takes_the_next_rounds_message(dev, is_fixed, folder):
    def step():
        for round_ in range(2):
            tag = round_ * is_fixed
            if pdev.rank():
                collectives.send(round_, 0, tag=tag)
            else:
                assert [collectives.recv(ANY, tag=tag) for _ in range(2)] == [round_] * 2

    under_schedules(dev, step)


@planted(errors.DeadlockError)
def wildcard_that_steals_a_named_message(dev, is_fixed, folder):
    def step():
        if pdev.rank():
            collectives.send(0, 0)
        else:
            for source in (2, ANY) if is_fixed else (ANY, 2):
                collectives.recv(source)

    under_schedules(dev, step)


@planted(errors.DeadlockError, "synchronous")
def reliance_on_buffering(dev, is_fixed, folder):
    send = functools.partial(collectives.send, synchronous=True)

    def step():
        right, left = (pdev.rank() + 1) % 3, (pdev.rank() - 1) % 3
        if is_fixed:
            halo = collectives.recv(left, wait=False)
            return send(1, right) or halo.result()
        return send(1, right) or collectives.recv(left)

    under_schedules(dev, step)


@planted(AssertionError)
def poll_taken_for_an_answer(dev, is_fixed, folder):
    def step():
        if pdev.rank() == 1:
            collectives.send(0, 0)
        elif pdev.rank() == 0:
            assert collectives.probe(1, block=is_fixed)
            collectives.recv(1)

    under_schedules(dev, step)


@planted(FileNotFoundError)
def news_sent_before_the_file_is_written(dev, is_fixed, folder):
    def step():
        write, tell = (folder / "data").touch, functools.partial(collectives.send, 0, 1)
        if pdev.rank() == 0:
            for action in (write, tell) if is_fixed else (tell, write):
                action()
        elif pdev.rank() == 1:
            collectives.recv(0)
            (folder / "data").unlink()

    under_schedules(dev, step)


@pytest.mark.parametrize("name", BUGS)
def test_the_bug_is_found(name, tmp_path):
    program, symptom, match = BUGS[name]
    with pdev.ParallelDevice(3) as dev, pytest.raises(symptom, match=match):
        program(dev, False, tmp_path)


@pytest.mark.parametrize("name", BUGS)
def test_the_corrected_program_passes(name, tmp_path):
    with pdev.ParallelDevice(3) as dev:
        assert BUGS[name][0](dev, True, tmp_path) is None
