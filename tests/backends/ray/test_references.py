"""`pack` of Ray's object references."""

import numpy as np
import pytest
import ray
from helpers import assert_usable, lists, make_device

from parallel_device import errors

pytestmark = pytest.mark.every_backend


@ray.remote(num_cpus=0, max_retries=0)
def call(fn, *args):
    return fn(*args)


def test_each_rank_fetches_its_own(cluster, dev):
    refs = [call.remote(lambda n: {"x": np.full(n, n)}, n) for n in (2, 1_000_000)]
    packed = dev.pack(refs)
    del refs
    assert packed["x"].shapes == [(2,), (1_000_000,)]
    assert lists(dev, packed["x"].max()) == [2, 1_000_000]
    assert lists(dev, dev.pack([[ray.put(1), 2], [3, ray.put(4)]])[1]) == [2, 4]


def test_what_is_wrong_with_an_object_is_named(cluster, dev):
    good = ray.put(np.ones(2))
    with pytest.raises(ZeroDivisionError) as caught:
        dev.pack([good, call.remote(lambda: 1 / 0)])
    assert "rank 1" in caught.value.__notes__[-1]
    with pytest.raises(errors.InvalidArgumentError, match="same dtype"):
        dev.pack([good, ray.put(np.ones(2, int))])
    with pytest.raises(errors.InvalidArgumentError, match="no Python objects"):
        dev.pack([good, ray.put(object())])
    assert_usable(dev)


def test_the_devices_timeout_ends_a_wait_for_a_task(cluster, signal):
    never = signal()
    with make_device("threads", 1, timeout=0.2) as dev, pytest.raises(errors.DeadlineExceededError):
        dev.pack([call.remote(lambda path=never.path: open(path).read(1))])  # noqa: SIM115
