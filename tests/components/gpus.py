"""Fixtures that give a test the real `cupy` and a card, or else the fake."""

import functools
import importlib.util
import sys
from pathlib import Path

import host_cuda
import pytest
import strict

FAKE = Path(__file__).with_name("fake")


@functools.cache
def _fake_cupy():
    spec = importlib.util.spec_from_file_location("cupy", FAKE / "cupy.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def real_cupy():
    module = pytest.importorskip("cupy")
    if not module.is_available():
        pytest.skip("There is no GPU.")
    return module


def use_fake_cupy(monkeypatch):
    """Ray's workers find it too, since they get the driver's path."""
    if host_cuda.COMPILER is None:
        pytest.skip("There is no C++ compiler.")
    monkeypatch.setattr(strict, "watcher", strict.watcher)
    monkeypatch.setitem(sys.modules, "cupy", module := _fake_cupy())
    monkeypatch.syspath_prepend(FAKE)
    strict.watcher = module.watcher
    return module


@pytest.fixture(
    params=[
        pytest.param("fake", marks=pytest.mark.slow),
        pytest.param("real", marks=pytest.mark.gpu),
    ]
)
def cupy(request, monkeypatch):
    return real_cupy() if request.param == "real" else use_fake_cupy(monkeypatch)
