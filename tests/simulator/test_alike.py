import math

import autograd.numpy as anp
import numpy as np
import pytest

import parallel_device as pdev
from parallel_device import collectives, errors
from parallel_device.collectives import objects

ALIKE = "data", "model"


def device(mesh, alike=ALIKE):
    backend = pdev.Simulator("h100", alike=alike)
    return pdev.ParallelDevice(math.prod(mesh.values()), backend=backend, mesh=mesh)


@pytest.fixture(scope="module")
def few():
    with device({"pipe": 2, "data": 2, "model": 3}) as dev:
        yield dev


def program(w, x):
    def loss(w):
        whole = collectives.all_gather(w, group="data")
        return anp.sum(collectives.all_reduce(x[:, : len(whole)] @ whole, group="model"))

    stage, ring = pdev.rank("pipe"), pdev.size("data")
    if stage:
        collectives.recv(stage - 1, group="pipe")
    request = collectives.reduce_scatter(x, group=ALIKE, wait=False)
    gradient = pdev.grad(loss)(w)
    pdev.charge(seconds=1e-4 * stage)
    collectives.permute(x, [(n, (n + 1) % ring) for n in range(ring)], group="data")
    collectives.broadcast(collectives.all_to_all(x, group="data"), root=1, group="model")
    if stage + 1 < pdev.size("pipe"):
        collectives.send(x, stage + 1, group="pipe")
    return collectives.all_gather(request.result()), gradient


@pytest.mark.parametrize(
    "mesh", [{"pipe": 2, "data": 4, "model": 4}, {"data": 6, "pipe": 2, "model": 2}]
)
@pytest.mark.slow
def test_it_predicts_what_all_the_ranks_would(mesh):
    outcomes = []
    for alike in (), ALIKE:
        with device(mesh, alike) as dev:
            w, x = dev.replicate([pdev.abstract((64, 512)), pdev.abstract((4800, 1024))])
            with pdev.profile(dev) as report:
                shapes = [result.shapes for result in dev.run(program, w, x)]
        outcomes.append((report.seconds, report.peak_bytes, report.compute_seconds, shapes))
    assert outcomes[1] == (
        pytest.approx(outcomes[0][0]),
        outcomes[0][1],
        pytest.approx(outcomes[0][2]),
        outcomes[0][3],
    )


def test_a_group_stands_for_those_that_cross_a_nodes_edge():
    seconds = []
    for alike in (), ALIKE:
        with device({"data": 4, "model": 3}, alike) as dev, pdev.profile(dev) as report:
            dev.run(lambda: collectives.all_reduce(pdev.abstract(2**24), group="model"))
        seconds.append(report.seconds)
    assert seconds[0] == seconds[1]


@pytest.mark.slow
def test_the_largest_device_with_a_sharded_array_and_its_report(tmp_path):
    with device({"data": 2048, "model": 8}) as dev:
        x = pdev.shard(pdev.abstract((2**24, 1024)), dev, pdev.P("data"))
        with pdev.profile(dev) as report:
            assert (x.T @ x).shape == (1024, 1024)
    assert len(report.peak_bytes) == 16_384 and len(report.collectives[0].ranks) == 2048
    assert "16383 more" in str(report)
    report.save_trace(tmp_path / "trace.json")


def test_real_values_are_right_where_the_ranks_agree(few):
    def step():
        large = collectives.all_reduce(np.ones(100_000), group="model")[-1]
        gathered = collectives.all_gather(pdev.rank("pipe"))
        return large, gathered, collectives.broadcast(pdev.rank("pipe"), root=8)

    for large, gathered, chosen in few.unpack(few.run(step)):
        assert (large, gathered.tolist(), chosen) == (3, [0] * 6 + [1] * 6, 1)


def test_a_deadlock_is_still_found(few):
    with pytest.raises(errors.DeadlockError, match="rank 0: has returned\n  rank 6: waits"):
        few.run(lambda: pdev.rank("pipe") and collectives.barrier())
    with pytest.raises(errors.CollectiveMismatchError):
        few.run(lambda: collectives.all_reduce(np.ones(1 + pdev.rank("pipe"))))


@pytest.mark.parametrize(
    "use",
    [
        lambda dev: dev.run(pdev.rank),
        lambda dev: dev.run(pdev.rank, "model"),
        lambda dev: dev.device_ids,
        lambda dev: dev.split(pdev.abstract(13)),
        lambda dev: pdev.shard(np.ones(12), dev),
        lambda dev: pdev.shard(np.ones(12), dev, None).reshard(0),
        lambda dev: dev.run(collectives.reduce_scatter, np.arange(12)),
        lambda dev: dev.run(collectives.reduce_scatter, pdev.abstract(13)),
        lambda dev: dev.run(collectives.all_to_all, pdev.abstract(13)),
        lambda dev: dev.run(collectives.gather, pdev.abstract(1)),
        lambda dev: dev.run(objects.all_gather, 1),
        lambda dev: dev.run(collectives.send, 1, 1),
        lambda dev: dev.run(collectives.recv, collectives.ANY),
        lambda dev: dev.run(
            lambda: collectives.barrier(group=[0, 7] if not pdev.rank("pipe") else [6])
        ),
        lambda dev: pdev.variables.save("never", pdev.Variable(1, device=dev)),
        lambda dev: dev.resize(2),
    ],
)
def test_what_would_tell_the_ranks_apart_is_refused(few, use):
    with pytest.raises(errors.InvalidArgumentError, match="alike, along 'data', 'model'"):
        use(few)


def test_bad_axes_are_named():
    with pytest.raises(errors.InvalidArgumentError, match="no mesh axis 'model'"):
        device({"data": 2})
    with pytest.raises(errors.InvalidArgumentError, match="must name mesh axes"):
        pdev.Simulator("h100", alike=[0])
