"""What timing decides on a real backend, virtual time decides on a simulator."""

import numpy as np
import pytest

import parallel_device as pdev
from parallel_device import collectives
from parallel_device.collectives import ANY

MACHINE = pdev.Machine(flops=1e12, memory_bytes=1e12, memory_bandwidth=1e11, link_bandwidth=1e9)
DELAYS = [0, 3, 1, 2]


@pytest.fixture
def dev():
    with pdev.ParallelDevice(4, backend=pdev.Simulator(MACHINE)) as dev:
        yield dev


def by_wildcard():
    return [collectives.recv(ANY, status=True)[1].source for _ in range(3)]


def by_probe():
    return [int(collectives.recv(collectives.probe(ANY).source)) for _ in range(3)]


def by_wait_any():
    requests = [collectives.recv(source, wait=False) for source in (1, 2, 3)]
    return [int(requests[collectives.wait_any(requests)].result()) for _ in range(3)]


def by_polling():
    requests, order = {source: collectives.recv(source, wait=False) for source in (1, 2, 3)}, []
    while requests:
        pdev.charge(seconds=0.25)
        order += [int(requests.pop(s).result()) for s in list(requests) if requests[s].done()]
    return order


@pytest.mark.parametrize("collect", [by_wildcard, by_probe, by_wait_any, by_polling])
def test_what_is_sent_first_in_virtual_time_is_received_first(dev, collect):
    def step():
        if pdev.rank() == 0:
            return np.array(collect())
        pdev.charge(seconds=DELAYS[pdev.rank()])
        collectives.send(pdev.rank(), 0)
        return np.zeros(3, int)

    for _ in range(10):
        assert dev.unpack(dev.run(step))[0].tolist() == [2, 3, 1]


@pytest.mark.parametrize("compute", [0.5, 4])
def test_a_request_overlaps_with_compute(dev, compute):
    def step(x, wait):
        request = collectives.all_reduce(x, wait=wait)
        pdev.charge(seconds=compute)
        return request if wait else request.result()

    x, seconds = dev.replicate(pdev.abstract(250_000_000)), {}
    for wait in True, False:
        with pdev.profile(dev) as report:
            dev.run(step, x, wait)
        seconds[wait] = report.seconds
    assert seconds == pytest.approx({True: 1.5 + compute, False: max(1.5, compute)})


def test_polling_what_has_finished_does_not_stop_the_clock(dev):
    def step():
        if pdev.rank():
            pdev.charge(seconds=pdev.rank())
            return collectives.send(1, 0) or 0
        requests = [collectives.recv(source, wait=False) for source in (1, 2, 3)]
        while not all(request.done() for request in requests):
            pass
        return sum(request.result() for request in requests)

    assert dev.unpack(dev.run(step))[0] == 3


@pytest.mark.slow
def test_thousands_of_receives_may_wait_behind_a_wildcard(dev):
    def step():
        if pdev.rank() == 0:
            requests = [collectives.recv(1 if i else ANY, wait=False) for i in range(2000)]
            assert [request.result() for request in requests] == list(range(2000))
        for number in range(2000 if pdev.rank() == 1 else 0):
            collectives.send(number, 0)

    dev.run(step)


def test_the_rooted_calls_take_abstract_arrays(dev):
    def step(x):
        rank, whole = pdev.rank(), collectives.gather(x, root=1)
        total = collectives.reduce(x, root=1)
        assert (whole, total) == (None, None) if rank != 1 else total.shape == x.shape
        return collectives.scatter(whole, root=1), collectives.scan(x)

    with pdev.profile(dev) as report:
        results = dev.run(step, dev.replicate(pdev.abstract((10**6, 1000))))
    assert [result.shape for result in results] == [(10**6, 1000)] * 2
    assert [c.kind for c in report.collectives] == ["gather", "reduce", "scatter", "scan"]
    assert all(c.seconds > 1 for c in report.collectives)
