"""Where arrays go, and how they come back."""

import os
import pickle
import signal
import threading
import warnings

import numpy
import pytest
from helpers import assert_same, in_thread, lists, make_device

import parallel_device as pdev
import parallel_device.numpy as np
from parallel_device import errors
from parallel_device._kernels.threads import pool
from parallel_device._sharding.fusion import execution


def test_arrays_are_split_only_on_a_named_device_and_only_if_large(dev):
    large, small = np.zeros((1024, 1024)), np.zeros(10)
    assert (large.spec, small.spec) == (None, None)
    assert len(large.device) == pool.size and small.device is large.device
    assert np.ones((1024, 1024), device=large.device).spec is None
    with pdev.default_device(dev):
        column, row = np.ones((1024, 1)), np.ones(1024)
        assert (np.zeros((1024, 1024)).spec, (large + 1).spec, np.exp(large).spec) == (
            0,
            None,
            None,
        )
    assert isinstance(row, numpy.ndarray) and row[1:].copy().device is dev
    assert (column * row).spec == large.to_device(dev).spec == 0


def test_the_block_or_the_argument_chooses_the_device(splitting, other):
    x, y = np.arange(5), np.ones(4, device=other)
    assert (x.device, y.device, (y * 2).device) == (splitting, other, other)
    assert x.local.shapes == [(3,), (2,)]
    assert in_thread(lambda: np.arange(5).spec).result() is None
    with pytest.raises(errors.InvalidArgumentError, match="different devices"):
        x[:4] + y
    assert (x[:4] + y.to_device(splitting)).tolist() == [1, 2, 3, 4]


@pytest.mark.every_backend
def test_inside_a_step_it_is_plain_numpy(splitting):
    with pdev.default_device(splitting):
        small = np.arange(3.0)

    def step():
        made = np.sqrt(np.ones(3)) * small
        return numpy.asarray(made), type(np.zeros(2)) is numpy.ndarray

    values, is_plain = splitting.run(step)
    assert lists(splitting, values) == [[0, 1, 2]] * 2 and lists(splitting, is_plain) == [True] * 2
    split = np.ones(4)
    for use in [lambda: splitting.run(np.sum, split), lambda: splitting.run(lambda: split + 1)]:
        with pytest.raises(errors.InvalidArgumentError, match="shard_map"):
            use()
    assert pdev.shard_map(np.negative, 0, 0)(split).tolist() == [-1] * 4


def test_both_kinds_of_array_print_and_pickle_by_value(splitting):
    whole = numpy.arange(6000.0).reshape(3, 50, 40)
    x, sharded = np.array(whole), pdev.shard(whole, splitting, 1)
    assert (repr(x), str(x.T), str(sharded)) == (repr(whole), str(whole.T), str(whole))
    assert repr(whole) in repr(sharded)
    copies = pickle.loads(pickle.dumps([x, sharded]))
    assert list(map(type, copies)) == [type(x), pdev.ShardedArray] and copies[1].spec == 1
    for copy in copies:
        assert_same(copy.numpy(), whole)


@pytest.mark.filterwarnings("error")
def test_only_a_large_gather_that_nobody_asked_for_warns(devices):
    x = np.ones(2**21, device=devices("threads", 2))
    assert x.numpy().sum() == numpy.asarray(x[1:]).sum() + 1
    for gather, name in [(np.histogramdd, "histogramdd"), (numpy.asarray, "__array__")]:
        line = rf"{name}.* at {os.path.basename(__file__)}:\d+ .* 16.0 MiB"
        with pytest.warns(errors.GatherWarning, match=line) as caught:
            assert len(gather(x))
        assert [warning.filename for warning in caught] == [__file__]


def test_a_copy_that_stands_for_a_view_is_read_only(splitting):
    x = np.zeros((2, 3))
    views = numpy.asarray(x), numpy.from_dlpack(x), np.lib.stride_tricks.as_strided(x)
    for view in (*views, np.ma.getdata(x), x.getfield("i4")):
        with pytest.raises(ValueError, match="read-only"):
            view[0] = 1
    numpy.array(x)[0] = x.numpy()[0] = numpy.asarray(x, "f4")[0] = 1
    with pytest.raises(BufferError):
        numpy.from_dlpack(x, copy=False)
    with pytest.raises(ValueError, match="read-only"):
        np.nditer(x, op_flags=["readwrite"])


def test_what_shows_a_buffer_or_repeats_an_element_stays_in_the_driver(splitting, tmp_path):
    buffer, mapped = bytearray(8), np.memmap(tmp_path / "x", "u1", "w+", shape=8)
    np.frombuffer(buffer, "u1")[:], np.asarray(mapped)[:] = 1, 2
    assert (buffer[0], mapped[0], np.array(mapped).spec) == (1, 2, 0)
    assert np.broadcast_to(0.5, (9, 9)).strides == (0, 0)


@pytest.mark.parametrize("is_pending", [False, True])
def test_a_small_result_outlives_its_device(real_backend, is_pending):
    with pdev.default_device(dev := make_device(real_backend, 2), min_shard_bytes=1000):
        x = np.ones((100, 4))
        sums = x.sum(axis=0)
        table = sums.reshape(2, 2)
    if not is_pending:
        table[0] = 100
    dev.close()
    sums[-1] += 1
    assert (table * 2).tolist() == [[200, 200], [200, 202]]
    with pytest.raises(errors.FailedPreconditionError, match="closed"):
        x.sum()


def test_nothing_is_deferred_while_warnings_are_errors(splitting):
    x = np.full(4, -1.0)
    with warnings.catch_warnings(action="error"), pytest.raises(RuntimeWarning):
        np.sqrt(x)


def test_a_first_ctrl_c_lets_the_batch_finish(devices, monkeypatch):
    run = execution._run_task

    def interrupting(context, *args):
        if not context.rank:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        run(context, *args)

    with pdev.default_device(devices("threads", 2), min_shard_bytes=0):
        x = pdev.block_until_ready(np.zeros(4))
        x[1:] += 1
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(execution, "_run_task", interrupting)
            x.tolist()
    assert x.tolist() == [0, 1, 1, 1]


def test_a_small_view_of_a_split_array_can_be_copied_by_a_reshape(devices):
    with pdev.default_device(devices("threads", 2), min_shard_bytes=100):
        corner = np.arange(40.0).reshape(8, 5)[:2, :2]
        assert corner.reshape(4).tolist() == corner.flatten().tolist() == [0, 1, 5, 6]
