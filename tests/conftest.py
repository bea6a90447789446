"""One Ray cluster of two nodes serves the whole run, and so do the devices on it.

The fixtures `backend`, `real_backend` and `setting`, and those built on them, such as `dev`, `quad`
and `splitting`, give threads. A test or a module marked `every_backend` is repeated for each of
their `BACKENDS`. Mark what a backend must deliver, one representative test of each higher feature,
and any test that asserts something about Ray or the simulator. To name the backends yourself, use
`parametrize("backend", [...], indirect=True)` instead.
"""

import gc
import itertools
import math
import os
import sys
from signal import SIGINT, default_int_handler
from signal import signal as set_handler
from unittest import mock

import numpy
import pytest
from helpers import Signal, make_device, ray_credentials

import parallel_device as pdev
from parallel_device._driver.diagnosis import WaitGraph
from parallel_device._driver.engine import Engine
from parallel_device._kernels import running
from parallel_device._kernels.compiler import compiler
from parallel_device._kernels.runtime import runtime

pytest_plugins = ["pytester"]
sys.path.append(os.path.join(sys.prefix, "cupy"))  # Where `scripts/test` puts it.
# SciPy reads this once, as it is imported. Left on, it would have even small arrays split.
with mock.patch.dict(os.environ, SCIPY_ARRAY_API="1"):
    import scipy.special  # noqa: F401

BACKENDS = {
    "backend": ["threads", "ray", "simulator"],
    "real_backend": ["threads", "ray"],
    "setting": ["threads", "ray", "two nodes", "simulator"],
}


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("every_backend"):
        for name, choices in BACKENDS.items():
            if name in metafunc.fixturenames:
                metafunc.parametrize(name, choices, indirect=True)


def _has_param(item, *names):
    params = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return any(isinstance(param, str) and param in names for param in params)


def _needs_cluster(item):
    return "cluster" in item.fixturenames or _has_param(item, "ray", "two nodes")


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    """Of a test that runs on every backend, the quick run keeps only the one on threads."""
    for item in items:
        if _needs_cluster(item) or _has_param(item, "simulator"):
            item.add_marker("slow")
    yield
    items.sort(key=_needs_cluster)  # Even an idle cluster slows the other tests, so it starts last.


def pytest_collection_finish():
    gc.freeze()  # Or each profile and each collection would go through all the imported libraries.
    os.environ.pop("SCIPY_ARRAY_API", None)  # A demo sets it as it is imported.


@pytest.fixture(scope="session", autouse=True)
def ctrl_c_works():
    """A shell starts its background jobs with Ctrl-C ignored."""
    set_handler(SIGINT, default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Compiled loops go here, and not into the user's folder."""
    with mock.patch.dict(os.environ, XDG_CACHE_HOME=str(tmp_path_factory.mktemp("cache"))):
        yield


@pytest.fixture(scope="session", autouse=True)
def quick_processes():
    settings = {
        # Without bytecode, each worker and each command would compile our source anew.
        "PYTHONDONTWRITEBYTECODE": "",
        # Ray gives its workers a low priority, at which any other busy process starves them.
        "RAY_worker_niceness": "0",
    }
    with mock.patch.dict(os.environ, settings):
        yield


@pytest.fixture
def compiled(monkeypatch):
    """Every kernel is compiled before its first run. Gives whether each run then was."""
    runs, run = [], runtime.run
    monkeypatch.setattr("parallel_device._kernels.runtime.HOT_SECONDS", 0)
    monkeypatch.setattr(running, "SMALL", 1)

    def run_once_ready(*args):
        for _ in range(3):  # To compile the runtime, to load it, and for the loops of a plan.
            if runtime._copy is not None:
                runtime._plan(args[0], [*map(numpy.asarray, args[1]), *args[2]], args[3])
            else:
                runtime._load()
            compiler.finish()
        runs.append(run(*args))
        return runs[-1]

    monkeypatch.setattr(compiler, "_start", lambda: None)
    monkeypatch.setattr(runtime, "run", run_once_ready)
    return runs


@pytest.fixture
def interpreted(monkeypatch):
    """No kernel is compiled."""
    monkeypatch.setattr(runtime, "run", lambda *args: False)


@pytest.fixture(scope="session")
def cluster():
    from _two_nodes import two_nodes

    with two_nodes() as running:
        yield running


@pytest.fixture
def joining(request, monkeypatch):
    """A test on Ray has its programs join the cluster, which is quicker than starting their own."""
    if _needs_cluster(request.node):
        address = request.getfixturevalue("cluster").address
        for name, value in {"RAY_ADDRESS": address, **ray_credentials()}.items():
            monkeypatch.setenv(name, value)


def _chosen(request):
    name = getattr(request, "param", "threads")
    if name not in ("threads", "simulator"):
        request.getfixturevalue("cluster")
    return name


@pytest.fixture(scope="session")
def backend(request):
    return _chosen(request)


@pytest.fixture(scope="session")
def real_backend(request):
    return _chosen(request)


@pytest.fixture(scope="session")
def setting(request):
    return _chosen(request)


@pytest.fixture(scope="session")
def devices():
    """Returns a device that other tests share. Leave it usable."""
    made = {}

    def shared(setting, size, **options):
        key = setting, size, repr(options)
        if key not in made:
            made[key] = make_device(setting, size, **options)
        return made[key]

    yield shared
    for device in made.values():
        device.close()


@pytest.fixture
def dev(devices, backend):
    return devices(backend, 2)


@pytest.fixture
def splitting(dev):
    """`dev`, over which `parallel_device.numpy` splits every array."""
    with pdev.default_device(dev, min_shard_bytes=0):
        yield dev


@pytest.fixture
def steps(monkeypatch):
    """The names of those that run from now on."""
    names, run = [], Engine.run
    monkeypatch.setattr(Engine, "run", lambda *a: names.append(a[1].name) or run(*a))
    return names


@pytest.fixture
def other(devices, backend):
    """A second device on the same backend."""
    return devices(backend, 2, mesh={"other": 2})


@pytest.fixture(scope="module")
def sixteen():
    """Simulated ranks, which count their memory."""
    with make_device("simulator", 16) as dev:
        yield dev


@pytest.fixture
def quad(devices, setting):
    """Four ranks on a 2 x 2 mesh. On two nodes, ranks 0 and 2 share one."""
    return devices(setting, 4, mesh={"data": 2, "model": 2})


@pytest.fixture
def signal(tmp_path):
    """Makes events that work across processes. All are set at the end, to free any stuck rank."""
    names, made = itertools.count(), []

    def make():
        path = tmp_path / f"signal-{next(names)}"
        os.mkfifo(path)
        made.append((Signal(path), os.open(path, os.O_RDWR)))
        return made[-1][0]

    yield make
    for event, descriptor in made:
        event.set()
        os.close(descriptor)


@pytest.fixture
def unhurried(monkeypatch):
    """The driver gives up on no rank, so its error does not depend on the machine's load."""
    monkeypatch.setattr("parallel_device._driver.step.CATCH_UP_SECONDS", math.inf)
    monkeypatch.setattr("parallel_device._driver.step.GRACE_SECONDS", 60)


@pytest.fixture
def once_reports_show(signal, monkeypatch):
    """Makes a signal that is set when `holds(graph, fault)`, as the driver examines the waits."""

    def make(holds):
        seen, find_fault = signal(), WaitGraph.fault

        def watch(graph):
            fault = find_fault(graph)
            if holds(graph, fault):
                seen.set()
            return fault

        monkeypatch.setattr(WaitGraph, "fault", watch)
        return seen

    return make


@pytest.fixture
def once_blocked(once_reports_show):
    """Makes a signal that is set when the driver has heard that just these ranks are waiting."""
    return lambda *ranks: once_reports_show(lambda graph, fault: graph.blocked() == set(ranks))


@pytest.fixture
def fault_found(once_reports_show):
    """A signal that is set when the driver has found a mismatch or a deadlock."""
    return once_reports_show(lambda graph, fault: fault is not None)
