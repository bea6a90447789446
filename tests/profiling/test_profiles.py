import json
import sys

import numpy as np
import pytest
from helpers import lists

import parallel_device as pdev
from parallel_device import collectives


def step(x, rank_0_waits):
    if pdev.rank() == 1:
        rank_0_waits.wait()
    pdev.charge(seconds=0.2 * pdev.rank())
    return collectives.all_reduce(x)


@pytest.fixture
def report(dev, once_blocked):
    x = dev.replicate(np.ones(1000))
    with pdev.profile(dev) as report, pdev.testing.inject(dev, rank=1, delay=0.2):
        dev.run(step, x + 1, once_blocked(0))
    return report


@pytest.mark.every_backend
def test_collectives_stragglers_and_memory(dev, backend, report):
    [record] = report.collectives
    assert (record.kind, record.ranks, record.nbytes) == ("all_reduce", (0, 1), 8000)
    assert record.source == f"test_profiles.py:{step.__code__.co_firstlineno + 4}"
    assert 0 < record.seconds <= report.communication_seconds[0] < report.seconds
    assert report.compute_seconds[1] >= 0.2
    assert report.waiting_seconds[0] + report.communication_seconds[0] >= 0.2
    if backend == "simulator":  # On a real clock, a pause of rank 0 could outweigh the delay.
        assert report.straggler == 1 and "straggler is rank 1" in str(report)
        assert report.waiting_seconds[0] > report.waiting_seconds[1]
    assert len(report.peak_bytes) == 2 and min(report.peak_bytes) >= 24_000
    assert all(word in str(report) for word in ["CPU:1", "add", record.source])
    dev.run(collectives.barrier)
    assert len(report.collectives) == 1


@pytest.mark.every_backend
def test_a_record_per_call_and_group_with_those_of_sharded_arrays(quad):
    x = pdev.shard(np.ones((4, 4)), quad, pdev.P("data"))
    with pdev.profile(quad) as report:
        total, line = x.sum(), sys._getframe().f_lineno
        x.reshard(None)
    assert float(total) == 16
    assert sorted((r.kind, r.ranks, r.source) for r in report.collectives) == [
        (kind, ranks, f"test_profiles.py:{line + offset}")
        for kind, offset in [("all_gather", 1), ("all_reduce", 0)]
        for ranks in [(0, 2), (1, 3)]
    ]


@pytest.mark.every_backend
def test_messages_and_queued_ops_are_recorded(devices, backend):
    def exchange():
        collectives.send(np.ones(2), 1 - pdev.rank())
        return collectives.recv(1 - pdev.rank())

    lazy = devices(backend, 2, is_async=True, in_flight_limit=16)
    with pdev.profile(lazy) as report:
        x = lazy.run(exchange)
        for _ in range(3):
            x = collectives.all_reduce(x)
    assert [r.kind for r in report.collectives] == ["send"] * 2 + ["all_reduce"] * 3
    assert lists(lazy, x) == [[8, 8]] * 2


def test_results_that_are_kept_count_on_an_asynchronous_device(devices, backend):
    lazy = devices(backend, 2, is_async=True, in_flight_limit=16)
    x = lazy.replicate(np.ones(1000))
    with pdev.profile(lazy) as report:
        kept = [x + turn for turn in range(20)]
    assert min(report.peak_bytes) >= 8000 * (len(kept) + 1)


def test_the_trace_has_a_track_per_rank(report, tmp_path):
    report.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [e["args"]["name"] for e in events if e["ph"] == "M"] == [
        "rank 0 (CPU:0)",
        "rank 1 (CPU:1)",
    ]
    spans = [e for e in events if e["ph"] == "X"]
    assert {e["tid"] for e in spans if e["name"] == "all_reduce"} == {0, 1}
    assert all(e["ts"] >= 0 and e["dur"] >= 0 for e in spans)


@pytest.mark.slow
def test_the_picture_and_the_notebooks_table(devices, tmp_path):
    def sneaky():
        pass

    sneaky.__name__ = "<script>$x^$"
    dev = devices("threads", 2)
    with pdev.profile(dev) as report:
        dev.run(sneaky)
    report.plot(tmp_path / "timeline.png")
    assert (tmp_path / "timeline.png").read_bytes().startswith(b"\x89PNG")
    assert "&lt;script&gt;" in report._repr_html_() and "<script>" not in report._repr_html_()


@pytest.mark.every_backend
def test_a_traces_slices_do_not_overlap_in_whole_nanoseconds(dev, tmp_path):
    x = dev.replicate(np.ones((31, 31)))
    with pdev.profile(dev) as report:
        dev.run(lambda x: [collectives.all_reduce(x @ x) for _ in range(25)], x)
    report.save_trace(tmp_path / "trace.json")
    ends = {}
    for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]:
        if event["ph"] == "X":
            start = round(event["ts"] * 1000)
            assert start >= ends.get(event["tid"], 0)
            ends[event["tid"]] = start + round(event["dur"] * 1000)
    assert len(ends) == 2
