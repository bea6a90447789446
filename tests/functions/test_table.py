"""One description of each NumPy function serves every layer."""

import numpy as np
import pytest
from helpers import assert_same, lists

import parallel_device as pdev
from parallel_device import errors
from parallel_device._functions import table
from parallel_device._functions.description import Family


def test_functions_that_share_a_name_are_told_apart():
    with pdev.ParallelDevice(2, is_async=True) as dev:
        parts = dev.execute(np.strings.partition, [dev.replicate(np.array(["a-b"])), "-"])
        assert [part.tolist() for part in parts] == [["a"], ["-"], ["b"]]
        assert len(np.divmod.outer(dev.device_ids, 2)) == 2


@pytest.mark.parametrize("op", [np.add.at, "add.at"])
def test_a_function_that_mutates_is_refused_however_it_is_given(dev, op):
    x = dev.replicate(np.zeros(2))
    with pytest.raises(errors.InvalidArgumentError, match="immutable"):
        dev.execute(op, [x, 0, 1])
    assert lists(dev, x) == [[0, 0], [0, 0]]


def test_one_row_teaches_every_layer_a_function(devices, monkeypatch):
    whole, abstract = np.arange(6.0).reshape(3, 2), pdev.abstract((3, 2))
    x = pdev.shard(whole, devices("threads", 2))
    monkeypatch.setattr(table, "_table", dict(table._table))
    del table._table[np.sinc]
    for array in [x, abstract]:
        with pytest.raises(errors.UnimplementedError, match="sinc"):
            np.sinc(array)
    table._row(Family.ELEMENTWISE, np.sinc)
    assert_same(np.sinc(x).numpy(), np.sinc(whole))
    assert np.sinc(abstract).shape == (3, 2)


def test_a_pattern_matches_what_it_would_in_numpy(dev):
    def first(x):
        match x:
            case [one, _]:
                return float(one)

    assert first(pdev.shard(np.ones(2), dev)) == first(np.ones(2))
