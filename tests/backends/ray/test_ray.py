"""What only the Ray backend does."""

import contextlib
import functools
import http.server
import json
import os
import socket
import sys
import tempfile
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest
import ray
from helpers import assert_usable, finish, in_thread, lists, ray_credentials, start_python

import parallel_device as pdev
from parallel_device import errors

pytestmark = pytest.mark.usefixtures("cluster")


@pytest.fixture
def dev(devices):
    return devices("ray", 2)


def node_ids(dev):
    return lists(dev, dev.run(lambda: ray.get_runtime_context().get_node_id()))


def segment_modes():
    files = [fd for fd in Path("/proc/self/fd").iterdir() if "parallel-device" in str(fd.resolve())]
    return {fd.stat().st_mode & 0o777 for fd in files if "memfd" in str(fd.resolve())}


def test_ranks_are_packed_on_one_node_and_share_private_memory(dev):
    assert len(set(node_ids(dev))) == 1
    assert len({os.getpid(), *lists(dev, dev.run(os.getpid))}) == 3
    assert dev.run(lambda: segment_modes() == {0o600})


def test_task_picks_the_node_and_spread_uses_both(devices):
    a, b, c, d = node_ids(devices("two nodes", 4, mesh={"data": 2, "model": 2}))
    assert a == c != b == d
    with pdev.ParallelDevice(2, backend=pdev.Ray(placement="spread")) as spread:
        assert set(node_ids(spread)) == {a, b}
    with pytest.raises(errors.InvalidArgumentError, match="has 2 nodes"):
        pdev.ParallelDevice(["/job:worker/task:2/device:CPU:0"], backend="ray")


def test_an_unpicklable_closure_is_refused_at_once(dev):
    lock = threading.Lock()
    for send in [
        dev.run,
        lambda fn: dev.register_function("f", fn),
        lambda fn: dev.start_execute(fn, []),
    ]:
        with pytest.raises(errors.InvalidArgumentError, match=r"cannot be pickled.*lock"):
            send(lambda: lock.locked())
    assert_usable(dev)


def test_a_registered_function_is_sent_once(dev):
    class Counted:
        pickled = 0

        def __reduce__(self):
            Counted.pickled += 1
            return int, (5,)

    value = Counted()
    dev.register_function("five", lambda: value)
    assert [int(dev.execute("five", [])[0]) for _ in range(3)] == [5, 5, 5]
    assert Counted.pickled == 1
    dev.remove_function("five")


def test_workers_import_from_the_drivers_path(dev, tmp_path, monkeypatch):
    source = "import threading\nLOCK = threading.Lock()\ndef answer():\n    with LOCK: return 42"
    (tmp_path / "late_module.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    from late_module import answer

    assert int(dev.run(answer)) == 42


def test_submodules_that_a_function_reaches_are_imported(dev, tmp_path, monkeypatch):
    (tmp_path / "outer_package" / "inner").mkdir(parents=True)
    (tmp_path / "outer_package" / "__init__.py").touch()
    (tmp_path / "outer_package" / "inner" / "leaf.py").write_text("VALUE = 7")
    monkeypatch.syspath_prepend(tmp_path)
    program = """import outer_package.inner.leaf
def step(scale=2, *, offset=1):
    return [outer_package.inner.leaf.VALUE * scale + offset + step.extra for _ in "a"][0]
step.extra = 100"""
    namespace = {"__name__": "__main__"}
    exec(program, namespace)
    assert int(dev.run(namespace["step"])) == 115


def test_a_cached_function_travels(dev):
    @functools.cache
    def fibonacci(n):
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    assert int(dev.run(lambda: fibonacci(80))) == fibonacci(80)


@pytest.mark.filterwarnings("ignore:The step at")
def test_a_users_package_keeps_its_globals_and_is_not_run_again(dev, tmp_path, monkeypatch):
    (tmp_path / "training").mkdir()
    (tmp_path / "training" / "state.py").write_text(
        "VALUE = 0\nread = lambda: VALUE\ndef write():\n    global VALUE\n    VALUE = 5"
    )
    (tmp_path / "training" / "__init__.py").write_text(
        """import collections, sys
from parallel_device import collectives
from training.state import read, write
Box = collections.namedtuple("Box", "value")
def step():
    write()
    return collectives.broadcast(Box(read())).value, "training" in sys.modules"""
    )
    monkeypatch.syspath_prepend(tmp_path)
    from training import step

    assert dev.unpack(dev.run(step)) == [(5, False)] * 2


@pytest.mark.parametrize("length", [10_000, 100_000, 1_000_000])
def test_host_arrays_of_any_size_arrive_as_they_were_and_read_only(dev, length):
    arrays = [np.arange(length) + offset for offset in range(3)]
    packed = dev.pack([arrays, arrays[::-1]])
    seen = dev.run(lambda xs: [(x.sum(), x.flags.writeable) for x in xs], arrays)
    assert not dev.run(lambda: arrays[0].flags.writeable)
    totals = [x.sum() for x in arrays]
    arrays[0][:] = 0
    assert dev.unpack(seen) == [[(total, False) for total in totals]] * 2
    assert dev.unpack([tensor.sum() for tensor in packed]) == [totals, totals[::-1]]


def test_output_arrives_while_the_step_runs(dev, signal, monkeypatch):
    printed = signal()

    class Terminal:
        def write(self, text):
            if "progress" in text:
                printed.set()

        def flush(self):
            pass

    monkeypatch.setattr(sys, "stdout", Terminal())
    dev.run(lambda: print("progress") or printed.wait())
    assert printed.is_set()


def test_missing_resources_are_named_and_nothing_stays_reserved():
    def reservations():
        return {
            key for key, g in ray.util.placement_group_table().items() if g["state"] != "REMOVED"
        }

    before = reservations()
    with pytest.raises(errors.ResourceExhaustedError, match="need 2 GPU, but the cluster has 0"):
        pdev.ParallelDevice(2, backend=pdev.Ray(resources={"GPU": 1}, startup_timeout=0.5))
    assert reservations() == before


def test_another_address_is_refused_while_connected():
    with pytest.raises(errors.FailedPreconditionError, match=r"ray\.shutdown"):
        pdev.ParallelDevice(1, backend=pdev.Ray(address="127.0.0.1:1"))


def test_ray_address_is_used_and_that_cluster_is_left_running(cluster, dev, tmp_path):
    with socket.socket() as nobody_listens:
        nobody_listens.bind(("127.0.0.1", 0))
        dead_address = f"127.0.0.1:{nobody_listens.getsockname()[1]}"
        program = f"""
            import ray
            import parallel_device as pdev

            try:
                pdev.ParallelDevice(1, backend=pdev.Ray(address="{dead_address}"))
            except pdev.errors.UnavailableError:
                print("unavailable")
            dev = pdev.ParallelDevice(1, backend="ray")
            print(len(ray.nodes()), int(dev.device_ids))
            ray.shutdown()
            try:
                dev.device_ids
            except pdev.errors.UnavailableError:
                print("unavailable", ray.is_initialized())
        """
        process = start_python(tmp_path, program, RAY_ADDRESS=cluster.address, **ray_credentials())
        assert finish(process) == f"unavailable\n{len(ray.nodes())} 0\nunavailable False\n"
    assert_usable(dev)


class RecordingProxy(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        self.send_error(404)

    do_PUT = do_POST = do_CONNECT = do_GET


def test_a_private_cluster_stays_on_loopback_and_dies_with_its_driver(tmp_path):
    program = """
        import json, os, threading
        import ray  # Imported first, so it has already read its settings.
        import parallel_device as pdev

        def step():
            return os.environ["HOME"], pdev.collectives.all_gather(os.getpid())

        made = []
        make = lambda: made.append(pdev.ParallelDevice(3, backend="ray"))
        starter = threading.Thread(target=make)
        starter.start()
        starter.join()
        home, pids = made[0].run(step)
        print(json.dumps([os.environ["HOME"], home.item(), pids.tolist()]), flush=True)
        made[0].run(lambda: print("stuck") or threading.Event().wait())
    """
    home = tmp_path / "home"
    home.mkdir()
    segments = set(Path("/dev/shm").iterdir())
    # Any HTTP request that the cluster makes comes here, and goes no further.
    with http.server.HTTPServer(("127.0.0.1", 0), RecordingProxy) as proxy:
        proxy.requests = []
        in_thread(proxy.serve_forever)
        url = f"http://127.0.0.1:{proxy.server_port}"
        settings = {"http_proxy": url, "https_proxy": url, "no_proxy": "127.0.0.1,localhost"}
        # A killed driver cannot remove its temporary home. Ray's sockets need a shorter path.
        settings |= {"TMPDIR": str(tmp_path), "RAY_TMPDIR": tempfile.gettempdir()}
        with start_python(tmp_path, program, HOME=str(home), **settings) as driver:
            try:
                drivers_home, workers_home, pids = json.loads(driver.stdout.readline())
                workers = list(map(psutil.Process, pids))
                assert driver.stdout.readline() == "stuck\n"
                processes = psutil.Process(driver.pid).children(recursive=True)
                addresses = {
                    address.ip.removeprefix("::ffff:")
                    for process in [psutil.Process(driver.pid), *processes]
                    for connection in open_connections(process)
                    for address in filter(None, [connection.laddr, connection.raddr])
                }
            finally:
                driver.kill()
        proxy.shutdown()
    assert addresses == {"127.0.0.1"}
    assert proxy.requests == []
    assert drivers_home == workers_home == str(home)
    assert list(home.iterdir()) == []
    assert len(workers) == 3
    assert psutil.wait_procs(workers, timeout=30)[1] == []
    for process in processes:  # Ray's own agents would go on calling their head for a minute.
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    assert set(Path("/dev/shm").iterdir()) <= segments


def open_connections(process):
    try:
        return process.net_connections()
    except (psutil.NoSuchProcess, psutil.AccessDenied):  # Ray ends idle workers when it likes.
        return []
