"""`save(wait=False)`, metadata, and arrays in a checkpoint."""

import fcntl
import json
import os
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_same, finish, in_thread, kill, lists, make_device, start_python

import parallel_device as pdev
import parallel_device.numpy as pnp
from parallel_device import errors
from parallel_device.variables import metadata, restore, save

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture
def hold(tmp_path):
    """Keeps any save to `tmp_path` from starting, until it is called."""
    descriptor = os.open(tmp_path, os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    yield lambda: fcntl.flock(descriptor, fcntl.LOCK_UN)
    os.close(descriptor)


def value_at(path):
    with pdev.ParallelDevice(1) as dev:
        restore(path, w := pdev.Variable(device=dev))
        return w.numpy().tolist()


@pytest.mark.every_backend
def test_it_saves_that_moment_while_steps_go_on(dev, tmp_path, tmp_path_factory, hold):
    state = [pdev.Variable(dev.device_ids), pdev.Variable(pdev.shard(np.arange(5), dev))]
    fingerprint, notes = save(tmp_path_factory.mktemp("other"), state), {"step": 1}
    future = save(tmp_path, state, metadata=notes, wait=False)
    notes["step"] = 2
    dev.run(lambda: [variable.assign_add(10) for variable in state])
    assert not future.done() and not future.cancel()
    hold()
    assert future.result(60) == fingerprint and metadata(tmp_path) == {"step": 1}
    restore(tmp_path, state)
    assert lists(dev, state[0]) == [0, 1] and state[1].numpy().tolist() == [0, 1, 2, 3, 4]


@pytest.mark.every_backend
def test_it_ends_during_a_step_that_waits_for_it(dev, tmp_path, signal, request):
    save(tmp_path, pdev.Variable(2, device=dev))
    hold, began, saved = request.getfixturevalue("hold"), signal(), signal()
    future = save(tmp_path, pdev.Variable(3, device=dev), wait=False)
    dev.start_execute(lambda: began.set() or saved.wait(), [])
    began.wait()
    hold()
    future.result(60)
    saved.set()
    dev.join()
    assert value_at(tmp_path) == 3


@pytest.mark.every_backend
def test_calls_on_one_place_take_effect_in_order(dev, tmp_path, hold):
    futures = [save(tmp_path, pdev.Variable(n, device=dev), wait=False) for n in range(8)]
    reading = in_thread(value_at, tmp_path)
    hold()
    assert reading.result(60) == 7 and all(future.done() for future in futures)


@pytest.mark.every_backend
def test_a_failure_comes_through_the_future(dev, tmp_path):
    (tmp_path / "thesis.tex").touch()
    future = save(tmp_path, pdev.Variable(1, device=dev), wait=False)
    assert isinstance(future.exception(60), errors.FailedPreconditionError)
    apart = pdev.Variable(pdev.shard(np.zeros(2), dev, None))
    dev.run(lambda: apart.assign_add(pdev.rank()))
    with pytest.raises(errors.InvalidArgumentError, match="same block differ"):
        save(tmp_path / "new", apart, wait=False).result(60)
    assert os.listdir(tmp_path) == ["thesis.tex"]


def test_a_lost_worker_fails_it_and_keeps_the_old_checkpoint(cluster, devices, tmp_path, request):
    dev = devices("ray", 2)
    save(tmp_path, pdev.Variable(1, device=dev))
    release = request.getfixturevalue("hold")
    future = save(tmp_path, pdev.Variable(2, device=dev), wait=False)
    kill(dev, 1)
    dev.recover()
    release()
    assert future.exception(60).ranks == [1] and value_at(tmp_path) == 1


@pytest.mark.parametrize("leave", [lambda dev: dev.close(), lambda dev: dev.resize(2)[0].close()])
def test_closing_waits_for_it(real_backend, tmp_path, hold, leave):
    dev = make_device(real_backend, 1)
    future = save(tmp_path, pdev.Variable(5, device=dev), wait=False)
    leaving = in_thread(lambda: leave(dev) or future.done())
    with pytest.raises(TimeoutError):
        leaving.result(0.2)
    hold()
    assert leaving.result(60) and value_at(tmp_path) == 5


@pytest.mark.slow
def test_leaving_the_program_waits_for_it_and_fails_if_it_has(tmp_path):
    program = """
        import atexit
        atexit.register(print, "an earlier handler")
        import numpy as np, parallel_device as pdev
        w = pdev.Variable(np.ones(20_000_000), device=pdev.ParallelDevice(2))
        for path in "good", "program.py":
            pdev.variables.save(path, w, metadata=1, wait=False).add_done_callback(print)
        (log := open("log", "w")).write("buffered")
    """
    out, err = (process := start_python(tmp_path, program)).communicate(timeout=100)
    assert out.count("finished") == 2 and err.count("program.py failed: FailedPrecondition") == 1
    assert process.returncode == 1 and out.endswith("an earlier handler\n")
    assert metadata(tmp_path / "good") == 1 and (tmp_path / "log").read_text() == "buffered"


@pytest.mark.slow
def test_the_status_is_that_of_the_process_whose_failure_stayed_unseen(tmp_path):
    program = """
        import atexit, multiprocessing
        atexit.register(lambda: future.exception())
        import parallel_device as pdev

        def fail():
            w = pdev.Variable(1, device=pdev.ParallelDevice(1))
            return pdev.variables.save("program.py", w, wait=False)

        future = fail()
        while not future.done():
            pass
        for work in int, fail:
            (child := multiprocessing.get_context("fork").Process(target=work)).start()
            child.join()
            print(child.exitcode)
    """
    assert finish(start_python(tmp_path, program)).split() == ["0", "1"]


def test_metadata_is_json_and_is_checked(devices, tmp_path):
    w, notes = pdev.Variable(1, device=devices("threads", 2)), {"名前": [1.5, None, "\udc80"]}
    assert save(tmp_path, w) == save(tmp_path / "noted", w, metadata=notes)
    assert metadata(tmp_path) is None and metadata(tmp_path / "noted") == notes
    for bad in {"w": np.ones(1)}, float("nan"), {1, 2}:
        with pytest.raises(errors.InvalidArgumentError, match="metadata must be JSON"):
            save(tmp_path, w, metadata=bad)
    file = tmp_path / "noted" / "manifest.json"
    file.write_text(file.read_text().replace("1.5", "2.5"))
    with pytest.raises(errors.DataLossError, match="checksum"):
        metadata(file.parent)
    with pytest.raises(errors.NotFoundError):
        metadata(tmp_path / "absent")
    assert json.loads((tmp_path / "manifest.json").read_text())["version"] == 1


def test_each_version_opens():
    assert metadata(FIXTURES / "checkpoint_v1") is None
    assert metadata(FIXTURES / "checkpoint_v2") == {"step": 12}
    assert value_at(FIXTURES / "checkpoint_v2") == [0, 1, 2]


@pytest.mark.every_backend
def test_arrays_are_saved_as_they_were_and_restored_in_place(dev, tmp_path, hold):
    with pdev.default_device(dev, min_shard_bytes=100):
        u, small = pnp.arange(40.0).reshape(8, 5) + 0, pnp.arange(3)
    nest = {"u": u, "view": u[::-2, 1], "small": small, "w": pdev.Variable(1, device=dev)}
    future, row = save(tmp_path, nest, wait=False), u[2]
    u[1:] += 100
    small += 100
    hold()
    future.result(60)
    restore(tmp_path, nest)
    assert_same(u.numpy(), np.arange(40.0).reshape(8, 5))
    assert small.tolist() == [0, 1, 2] and row.tolist() == [10, 11, 12, 13, 14]
    u[0] = -1
    with pytest.raises(errors.InvalidArgumentError, match=r"\['small'\].*shape \(3,\)"):
        restore(tmp_path, {"u": u, "small": small[:2]})
    with pytest.raises(errors.InvalidArgumentError, match=r"\['u'\].*read-only"):
        restore(tmp_path, {"u": pdev.shard(u, dev)})
    assert u[0, 0] == -1


def test_an_array_that_was_lost_is_restored(tmp_path):
    with pdev.ParallelDevice(2) as dev, pdev.default_device(dev, min_shard_bytes=0):
        save(tmp_path, u := pnp.arange(6.0))
        kill(dev, 1)
        dev.recover()
        restore(tmp_path, u)
        assert u.sum() == 15


@pytest.mark.parametrize("damage", [None, 0.1, 0.9])
def test_ranks_of_a_node_share_the_reading(cluster, devices, tmp_path, damage):
    dev = devices("two nodes", 4, mesh={"data": 2, "model": 2})
    save(tmp_path, w := pdev.Variable(values := np.arange(1_100_001.0), device=dev))
    w.assign_add(1)
    if damage:
        with next(tmp_path.glob("*.npy")).open("r+b") as file:
            file.seek(int(damage * values.nbytes))
            file.write(b"damage")
        with pytest.raises(errors.DataLossError, match="checksum"):
            restore(tmp_path, w)
    else:
        restore(tmp_path, w)
    assert_same(w.numpy(), values + bool(damage))
