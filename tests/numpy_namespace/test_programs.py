"""Random programs of views, writes and reads give what NumPy gives."""

import pytest
from expressions import MESH
from programs import Program
from strict import strict_device

import parallel_device as pdev
from parallel_device._sharding.fusion import execution


def run(dev, mesh, seeds, monkeypatch):
    for seed in seeds:
        monkeypatch.setitem(execution.BLOCK_BYTES, "threads", [32, 100, 2**20][seed % 3])
        with pdev.default_device(dev, min_shard_bytes=100 if seed % 5 == 4 else 0):
            Program(seed, mesh).run(25)


@pytest.mark.parametrize("seeds", [range(10), pytest.param(range(10, 50), marks=pytest.mark.slow)])
def test_on_uneven_and_empty_blocks(devices, seeds, monkeypatch):
    run(devices("threads", 3), None, seeds, monkeypatch)


@pytest.mark.slow
@pytest.mark.every_backend
def test_on_a_mesh(quad, setting, monkeypatch):
    run(quad, MESH, range(100, 120 if setting == "threads" else 102), monkeypatch)


@pytest.mark.slow
def test_with_compiled_loops(devices, monkeypatch, compiled):
    run(devices("threads", 3), None, range(200, 206), monkeypatch)
    assert sum(compiled) > 10


def test_on_an_asynchronous_device_and_on_custom_devices(monkeypatch):
    with pdev.ParallelDevice(2, is_async=True) as dev:
        run(dev, None, range(300, 303), monkeypatch)
    with pdev.ParallelDevice([pdev.LoggingDevice(), pdev.LoggingDevice()]) as dev:
        run(dev, None, range(303, 306), monkeypatch)


@pytest.mark.parametrize(
    "seeds", [range(400, 406), pytest.param(range(406, 430), marks=pytest.mark.slow)]
)
def test_on_an_accelerator(seeds, monkeypatch):
    with strict_device(3) as dev:
        run(dev, None, seeds, monkeypatch)
