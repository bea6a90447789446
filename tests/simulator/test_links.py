"""Rates by dtype, links that transfers share, and NCCL's algorithms."""

import ml_dtypes
import numpy as np
import pytest
from simulating import MIB, floats, seconds_of, simulated

import parallel_device as pdev
from parallel_device import collectives, errors

ONE = 10 * MIB / 1e10  # The time of 10 MiB on a link.


@pytest.mark.parametrize("make", [pdev.abstract, np.ones], ids=["abstract", "real"])
def test_a_product_runs_at_its_inputs_rate(make):
    with simulated(1, flops={"default": 1e9, "bfloat16": 8e9}) as dev:
        x, wide = (dev.replicate(make((64, 64), dtype)) for dtype in (ml_dtypes.bfloat16, "f4"))
        assert seconds_of(dev, lambda: x @ x) == pytest.approx(2 * 64**3 / 8e9)
        assert seconds_of(dev, lambda: x @ wide) == pytest.approx(2 * 64**3 / 1e9)
        assert seconds_of(dev, lambda: pdev.charge(flops=8e9, dtype="bfloat16")) == pytest.approx(1)
    with pytest.raises(errors.InvalidArgumentError, match="not a dtype"):
        pdev.charge(flops=1, dtype="quick")


def test_costly_ufuncs_partial_overlap_and_a_steps_start():
    x, traffic = floats(40 * MIB), 80 * MIB / 1e11
    figures = {"ufuncs": {"tanh": {"float32": 1e9}}, "memory_overlap": 0.75, "step_seconds": 0.5}
    with simulated(1, **figures) as dev:
        assert seconds_of(dev, np.tanh, x) == pytest.approx(0.5 + x.size / 1e9 + traffic / 4)
        assert seconds_of(dev, np.exp, x) == pytest.approx(0.5 + traffic + x.size / 1e12 / 4)


def fan_out():
    if pdev.rank():
        collectives.recv(0)
    else:
        [collectives.send(floats(10 * MIB), to) for to in (1, 2, 3)]


def fan_in():
    if pdev.rank():
        collectives.send(floats(10 * MIB), 0)
    else:
        [collectives.recv(collectives.ANY) for _ in range(3)]


def swap():
    collectives.send(floats(10 * MIB), pdev.rank() ^ 1)
    collectives.recv(pdev.rank() ^ 1)


def two_groups():
    requests = [collectives.all_reduce(floats(10 * MIB), group=g, wait=False) for g in "ab"]
    [request.result() for request in requests]


def behind_compute():
    request = collectives.all_reduce(floats(10 * MIB), group="a", wait=False)
    pdev.charge(seconds=1.5 * ONE)
    collectives.all_reduce(floats(10 * MIB), group="b")
    request.result()


@pytest.mark.parametrize(
    "program, times", [(fan_out, 3), (fan_in, 3), (swap, 1), (two_groups, 2), (behind_compute, 2.5)]
)
def test_transfers_that_share_a_link_share_its_bandwidth(program, times):
    with simulated(4, {"a": 2, "b": 2}) as dev:
        assert seconds_of(dev, program) == pytest.approx(times * ONE)


def test_links_within_and_between_nodes_work_at_once():
    with simulated(4, {"a": 2, "b": 2}, devices_per_node=2, network_bandwidth=1e10) as dev:
        assert seconds_of(dev, two_groups) == pytest.approx(ONE)


def test_nccls_algorithms():
    figures = {"algorithms": "nccl", "devices_per_node": 4, "network_bandwidth": 1e9}
    figures |= {"link_latency": 1e-6, "network_latency": 1e-5, "network_share": 0.5}
    figures |= {"eager_share": 0.5, "bulk_seconds": 1e-4, "switch_bandwidth": 2e10}
    with simulated(8, {"node": 2, "local": 4}, **figures) as dev:
        for call, nbytes, seconds in [
            (collectives.all_gather, MIB, 16e-6 + 1e-4 + 7 * MIB / 2e9),
            (collectives.all_gather, 64, 16e-6 + 7 * 64 / 1e9),
            (collectives.all_reduce, MIB, 26e-6 + 1e-4 + MIB / 2e9),
            (lambda x: collectives.all_reduce(x, group="local"), 8 * MIB, 106e-6 + 10 * MIB / 2e10),
        ]:
            assert seconds_of(dev, call, floats(nbytes)) == pytest.approx(seconds)
