"""A rank on Ray sees what a thread of the driver would, or the user is told why not."""

import concurrent.futures
import importlib
import logging
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
import textwrap
import types
import warnings

import numpy as np
import pytest
import ray
from helpers import assert_usable, lists, start_python

import parallel_device as pdev
from parallel_device import collectives, errors

pytestmark = pytest.mark.every_backend


@pytest.fixture
def dev(devices, real_backend):
    return devices(real_backend, 2)


@pytest.fixture
def on_ray(devices, cluster):
    return devices("ray", 2)


@pytest.fixture
def two_nodes(devices, cluster):
    return devices("two nodes", 4, mesh={"data": 2, "model": 2})


@pytest.fixture
def write_module(tmp_path, monkeypatch):
    """Writes one of the user's modules, and imports or reloads it."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(name, source):
        (tmp_path / f"{name}.py").write_text(textwrap.dedent(source))
        importlib.invalidate_caches()
        known = sys.modules.get(name)
        return importlib.reload(known) if known else importlib.import_module(name)

    return write


@pytest.fixture
def strictly():
    with warnings.catch_warnings(action="error", category=UserWarning):
        yield


def test_the_folder_and_environment_follow_the_driver(two_nodes, tmp_path, monkeypatch):
    def step():
        return os.getcwd(), os.environ.get("TRAINING_MODE", "unset"), sys.argv[-1]

    before = two_nodes.unpack(two_nodes.run(step))
    with monkeypatch.context() as patch:
        patch.chdir(tmp_path)
        patch.setenv("TRAINING_MODE", "fast")
        patch.setattr(sys, "argv", ["train.py", "--epochs"])
        assert two_nodes.unpack(two_nodes.run(step)) == [(str(tmp_path), "fast", "--epochs")] * 4
    assert two_nodes.unpack(two_nodes.run(step)) == before
    assert before[0] == step()


def test_the_order_of_the_path_follows_the_driver(on_ray, tmp_path, monkeypatch):
    for folder in ["old", "new"]:
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "shadowed.py").write_text(f"WHERE = {folder!r}")
        monkeypatch.syspath_prepend(tmp_path / folder)
        on_ray.run(int)
    assert on_ray.run(lambda: importlib.import_module("shadowed").WHERE).item() == "new"


def test_numpys_settings_hold_in_a_step(dev):
    def step():
        return str(np.array([1 / 3])), np.getbufsize()

    with np.printoptions(precision=2), np.errstate():
        np.setbufsize(1024)
        assert dev.unpack(dev.run(step)) == [("[0.33]", 1024)] * 2
    assert dev.unpack(dev.run(step)) == [step()] * 2


def test_logs_reach_the_drivers_handlers_at_its_levels(dev, caplog):
    def step():
        log = logging.getLogger("training.loop")
        log.debug("hidden")
        log.info("epoch %d", pdev.rank(), extra={"loss": 0.5})
        try:
            raise KeyError("the cause")
        except KeyError:
            logging.exception("failed")
        return log.isEnabledFor(logging.INFO)

    with caplog.at_level(logging.INFO, "training"):
        assert dev.run(step)
    assert sorted(caplog.messages) == ["epoch 0", "epoch 1", "failed", "failed"]
    assert caplog.text.count("KeyError: 'the cause'") == 2
    assert {r.loss for r in caplog.records if r.name == "training.loop"} == {0.5}
    assert not dev.run(step)


def test_stdout_is_a_whole_stream_that_children_share(on_ray, capsys):
    def step():
        sys.stdout.reconfigure(line_buffering=False)
        sys.stdout.buffer.write("é as bytes\n".encode())
        sys.stdout.reconfigure(line_buffering=True)
        subprocess.run(["echo", "from a program"], check=True)
        child = multiprocessing.get_context("fork").Process(target=print, args=["from a fork"])
        child.start()
        child.join()
        print("x" * 2_000_000)

    on_ray.run(step)
    lines = ["é as bytes", "from a program", "from a fork", "x" * 2_000_000]
    assert sorted(capsys.readouterr().out.splitlines()) == sorted(lines * 2)


def squared(x):
    return x * x


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_step_can_have_a_pool_of_processes(on_ray, method):
    def step():
        context = multiprocessing.get_context(method)
        if pdev.rank():
            with context.Pool(1) as pool:
                return pool.map(squared, [2, 3])
        with concurrent.futures.ProcessPoolExecutor(1, context) as executor:
            return list(executor.map(squared, [2, 3]))

    assert on_ray.unpack(on_ray.run(step)) == [[4, 9]] * 2


def test_a_steps_child_cannot_act_as_its_rank(on_ray):
    def child():
        with pytest.raises(errors.FailedPreconditionError, match="forked"):
            collectives.all_reduce(np.arange(3))

    def step():
        collectives.all_reduce(np.arange(3))
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join()
        return process.exitcode, collectives.all_reduce(np.arange(3))[2]

    assert on_ray.unpack(on_ray.run(step)) == [(0, 4)] * 2


@pytest.mark.parametrize(("rank", "start"), [(0, "fork"), (1, "exec")])
def test_a_death_is_seen_although_a_child_lives_on(two_nodes, signal, rank, start):
    never = signal()

    def step():
        if pdev.rank() == rank:
            if start == "exec":
                subprocess.Popen(["head", "-c1", never.path], close_fds=False)
            elif not os.fork():
                never.wait()
            os._exit(1)
        collectives.barrier()

    with pytest.raises(errors.UnavailableError, match=f"rank {rank}"):
        two_nodes.run(step, timeout=30)
    two_nodes.recover()
    assert_usable(two_nodes)


def test_rays_own_objects_can_be_passed_and_captured(on_ray):
    @ray.remote
    class Store:
        def get(self):
            return 100

    @ray.remote
    def doubled(x):
        return 2 * x

    store, captured = Store.remote(), ray.put(10)

    def step(passed):
        return sum(ray.get([passed["ref"], captured, store.get.remote(), doubled.remote(500)]))

    assert int(on_ray.run(step, {"ref": ray.put(1)})) == 1111
    on_ray.register_function("with_refs", step)
    assert int(on_ray.execute("with_refs", [{"ref": ray.put(2)}])[0]) == 1112
    on_ray.remove_function("with_refs")


@pytest.mark.usefixtures("strictly")
def test_a_class_has_one_identity_and_the_drivers_attributes(on_ray, write_module):
    trainer = write_module(
        "trainer",
        """
        import enum
        Mode = enum.Enum("Mode", "TRAIN TEST")
        class Config:
            rate = 1
        def step(check, mode, config):
            return check(mode, config), config.rate
        """,
    )
    layers = write_module(
        "layers",
        """
        import trainer
        def check(mode, config):
            return mode is trainer.Mode.TRAIN and isinstance(config, trainer.Config)
        """,
    )
    trainer.Config.rate = 5
    result = on_ray.run(trainer.step, layers.check, trainer.Mode.TRAIN, trainer.Config())
    assert on_ray.unpack(result) == [(True, 5)] * 2


def test_a_step_may_import_its_own_module(on_ray, write_module):
    late = write_module(
        "late", "class Kind: pass\ndef step(x):\n import late\n return isinstance(x, late.Kind)"
    )
    assert on_ray.run(late.step, late.Kind())


@pytest.mark.filterwarnings("ignore:The step at")
def test_a_class_and_its_module_keep_one_set_of_globals(on_ray, write_module):
    model = write_module(
        "model",
        """
        TABLE = None
        def load():
            global TABLE
            TABLE = 3
        class Net:
            def total(self): return TABLE or -1
        def step(before=int):
            before()
            return Net().total()
        """,
    )
    util = write_module(
        "util", "import model\ndef run():\n model.load()\n return model.Net().total()"
    )
    calls = [(util.run,), (model.step,), (lambda: util.run(),), (model.step, util.run)]
    assert [int(on_ray.run(*call)) for call in calls] == [3, -1, 3, 3]


def test_all_ranks_go_through_a_set_in_one_order(dev):
    assert len(dev.run(lambda: np.array(list(set("abcdefghij")))).numpy()) == 10


@pytest.mark.parametrize("registered", [False, True])
def test_a_module_that_a_step_imports_as_it_runs_is_checked(on_ray, write_module, registered):
    name = f"settings_{registered}"
    scope = {"__name__": "__main__"}
    exec(f"def step():\n import {name}\n return {name}.SCALE", scope)
    write_module(name, "SCALE = 1").SCALE = 5
    on_ray.register_function(name, scope["step"])
    with pytest.warns(UserWarning, match=f"uses {name}.SCALE"):
        on_ray.execute(name if registered else scope["step"], [])


@pytest.mark.usefixtures("strictly")
@pytest.mark.parametrize("change", ["reload", "set", "mutate"])
def test_a_module_that_differs_on_the_workers_is_named_once(on_ray, write_module, change):
    source = "RATES, calls = [1], 0\ndef rate():\n global calls\n calls += 1\n return RATES[0]"
    config = write_module(f"config_to_{change}", source)
    for _ in range(2):
        assert int(on_ray.run(lambda: config.rate())) == 1
    if change == "reload":
        write_module(config.__name__, source + " * 2")
    elif change == "set":
        config.RATES = [2]
    else:
        config.RATES[0] = 2
    with pytest.warns(UserWarning, match=rf"test_parity.py:\d+ uses {config.__name__}") as caught:
        for _ in range(2):
            on_ray.run(lambda: config.rate())
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.usefixtures("strictly")
@pytest.mark.parametrize(
    ("state", "change"),
    [
        (np.random.default_rng(0), lambda state: state.random()),
        (np.random.RandomState(0), lambda state: state.rand()),
        (random.Random(0), lambda state: state.random()),
        (iter(range(9)), next),
        (iter([1, 2, 3]), next),
        ([], lambda state: state.append(1) if pdev.rank() else None),
        (np.zeros(2), lambda state: state.fill(1)),
        (types.SimpleNamespace(inner={}), lambda state: state.inner.update(seen=1)),
    ],
)
def test_state_that_a_step_changes_and_loses_is_named_once(on_ray, state, change):
    def step():
        change(state)

    step.__name__ = f"changing {state!r}"
    on_ray.run(lambda: state is None)
    with pytest.warns(UserWarning, match=r"test_parity.py:\d+ changed state.*Variable") as caught:
        for _ in range(2):
            on_ray.run(step)
    assert len(caught) == 1


def test_empty_arrays_keep_their_byte_order(on_ray):
    x = pdev.shard(np.ones(1, ">m8[s]"), on_ray)
    assert x.dtype == ">m8[s]"
    assert lists(on_ray, x.local.astype(int)) == [[1], []]


@pytest.mark.slow
def test_a_private_cluster_leaves_the_process_alone_and_is_refused_after_a_fork(tmp_path):
    program = """
        import faulthandler, glob, logging, os, random, signal, sys
        import parallel_device as pdev

        def state():
            hooks = sys.excepthook, logging.getLogRecordFactory(), faulthandler.is_enabled()
            handlers = [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)]
            return hooks, handlers, random.getstate(), dict(os.environ), sys.path[0]

        signal.signal(signal.SIGTERM, lambda *_: print("handled", flush=True))
        before = state()
        dev = pdev.ParallelDevice(1, backend="ray")
        assert state() == before
        signal.raise_signal(signal.SIGTERM)
        if not os.fork():
            try:
                pdev.ParallelDevice(1, backend="ray")
            except pdev.errors.FailedPreconditionError as error:
                ranks = int(pdev.ParallelDevice(2).run(pdev.size))
                print("forked" in str(error), ranks, flush=True)
            os._exit(0)
        os.wait()
        print(int(dev.device_ids), len(glob.glob("parallel-device-*")))
        dev.run(lambda: 1 / 0)
    """
    folders = {"TMPDIR": str(tmp_path), "RAY_TMPDIR": tempfile.gettempdir()}
    with start_python(tmp_path, program, RAY_ADDRESS="", **folders) as process:
        try:
            out, err = process.communicate(timeout=100)
        finally:
            process.kill()
    assert out == "handled\nTrue 2\n0 1\n" and "ZeroDivisionError" in err, err
    assert not list(tmp_path.glob("parallel-device-*"))
