import pytest

from parallel_device._host import ops


@pytest.fixture(autouse=True)
def eager_to_fuse(monkeypatch):
    """So that arrays of a modest size, which are quick to test, take the way of large ones."""
    monkeypatch.setattr(ops, "CHEAP_FROM_BYTES", 0)
