import numpy as np
import pytest
from helpers import assert_usable, lists, notes

import parallel_device as pdev
from parallel_device import collectives, errors


@pytest.fixture
def outer(dev):
    with pdev.ParallelDevice([dev, "CPU:2"]) as device:
        yield device
    assert_usable(dev)


@pytest.mark.every_backend
def test_ops_reach_the_inner_device(dev, outer):
    x = outer.pack([dev.pack([1.0, 2.0]), 3.0])
    inner, plain = outer.unpack(x * 3)
    assert [lists(dev, inner), plain] == [[3, 6], 9]
    inner, plain = outer.unpack(np.stack([x, outer.replicate(10.0)]).sum() + np.ones(1))
    assert [lists(dev, inner), plain] == [[[12], [13]], [14]]
    assert (x.shape, x.dtype, float(x * 0)) == ((), np.float64, 0)
    assert "ParallelDevice:0: ParallelTensor" in repr(x)


def test_nesting_twice_beside_a_custom_device(dev, outer):
    log = pdev.LoggingDevice()
    with pdev.ParallelDevice([log, outer]) as top:
        first, rest = top.unpack(-top.pack([0, outer.pack([dev.pack([1, 2]), 3])]))
        inner, last = outer.unpack(rest)
    assert [first, lists(dev, inner), last, log.ops] == [0, [-1, -2], -3, ["negative"]]


@pytest.mark.every_backend
def test_an_inner_error_names_both_ranks(dev, outer):
    with pytest.raises(IndexError) as caught:
        outer.pack([dev.pack([np.ones(2), np.ones(1)]), np.ones(2)])[1]
    assert "rank 1 (CPU:1)" in notes(caught.value)
    assert "rank 0 (ParallelDevice:0)" in notes(caught.value)


def test_a_tensor_must_be_the_inner_devices_own(dev, other, outer):
    for values in [[other.device_ids, 1], [1, dev.device_ids]]:
        with pytest.raises(errors.InvalidArgumentError, match="another device"):
            outer.pack(values)
    with pytest.raises(errors.InvalidArgumentError, match="same dtype"):
        outer.pack([dev.device_ids, 1.0])


def test_the_rest_is_refused_with_the_reason(dev, outer):
    x = outer.device_ids
    for use in [
        lambda: outer.run(int),
        lambda: outer.execute("negative", [x]),
        lambda: outer.start_execute("negative", [x]),
        lambda: outer.split(np.ones(4)),
        lambda: collectives.all_reduce(x),
        lambda: pdev.Variable(x),
        lambda: pdev.ParallelDevice([dev], backend="ray"),
        lambda: pdev.ParallelDevice([dev], is_async=True),
    ]:
        with pytest.raises(errors.UnimplementedError, match="ParallelDevice as a component"):
            use()


@pytest.mark.every_backend
def test_the_outer_device_cannot_be_called_from_the_inners_step(dev, outer):
    with pytest.raises(errors.FailedPreconditionError, match="inside its own step"):
        dev.run(lambda: outer.pack([1, 2]))
