import itertools
import warnings

import autograd.numpy as anp
import numpy as np
import pytest
from expressions import EXPRESSIONS, MESH, random_array, random_spec
from helpers import assert_usable
from simulating import MIB, floats, seconds_of, simulated

import parallel_device as pdev
from parallel_device import collectives, errors

# nccl-tests all-reduce on four H100s, from github.com/waynehacking8/nccl-collectives-bench (MIT).
NCCL_MICROSECONDS = {
    10: 23.28,
    16: 25.49,
    20: 26.76,
    22: 43.43,
    24: 101.86,
    26: 329.39,
    28: 1186.22,
    30: 4532.51,
    33: 35187.6,
}


@pytest.mark.parametrize("make", [pdev.abstract, np.ones], ids=["abstract", "real"])
@pytest.mark.slow
def test_compute_follows_the_roofline(make):
    with simulated(1, launch_seconds=1e-6) as dev:
        a, half = (dev.replicate(make((256, 256), dtype)) for dtype in ("float32", "float16"))
        for op, seconds in [
            (lambda: a @ a, 2 * 256**3 / 1e12),
            (lambda: a.dot(a), 2 * 256**3 / 1e12),
            (lambda: np.einsum("ij,jk", half, half), 2 * 256**3 / 4e12),
            (lambda: np.einsum("ij,kl,jk,->il", a, a, a, 2, optimize=True), 4 * 256**3 / 1e12),
            (lambda: a.var(0), 4 * 257 * 256 / 1e11),
            (lambda: a + a, 3 * 4 * 256**2 / 1e11),
            (lambda: a.astype("float32"), 2 * 4 * 256**2 / 1e11),
            (lambda: a.sum(axis=0), 4 * 257 * 256 / 1e11),
        ]:
            with pdev.profile(dev) as eager:
                op()
            assert eager.seconds == pytest.approx(1e-6 + seconds)
            assert seconds_of(dev, op) == pytest.approx(1e-6 + seconds)
        assert seconds_of(dev, lambda: a.T[1:, None]) == 0


@pytest.mark.parametrize("make", [pdev.abstract, np.ones], ids=["abstract", "real"])
def test_in_place_operators_keep_their_dtype_and_take_no_memory(make):
    def step(x):
        y = x.astype("float16")
        y += x
        y @= x
        with pytest.raises(TypeError):
            y *= 1j
        with pytest.raises(ValueError):
            y += x[None]
        return y

    with simulated(1) as dev:
        x = dev.replicate(make((256, 256), "float32"))
        with pdev.profile(dev) as report:
            assert dev.run(step, x).dtype == np.float16
    assert report.peak_bytes == [6 * 256**2]
    assert report.seconds > 2 * 256**3 / 4e12


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x[:, :1] + (1, 2, 3),
        lambda x: x[:, :1] * range(5),
        lambda x: np.outer(x, (1, 2)),
        lambda x: x @ [1, 2, 3, 4],
        lambda x: np.triu(x[0]),
        lambda x: np.sum(a=x, axis=1),
        lambda x: np.stack(arrays=[x, x]),
        lambda x: np.concatenate([x, x], None),
        lambda x: np.concatenate((x, np.ones((3, 1))), axis=-1),
        lambda x: np.repeat(x, [1, 0, 3], 0),
        lambda x: x.repeat(2),
    ],
)
def test_less_usual_calls_on_abstract_arrays(call):
    actual, expected = call(pdev.abstract((3, 4))), call(np.ones((3, 4), "float32"))
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)


def test_rearranging_a_huge_abstract_array_visits_no_element():
    x = pdev.abstract((10**8, 10**6))
    assert np.concatenate([x, np.repeat(x, 2, 1)], 1).shape == (10**8, 3 * 10**6)


def test_charge_declares_what_cannot_be_seen(devices):
    def step():
        np.ones((50, 50)) @ np.ones((50, 50))
        pdev.charge(flops=1e12, nbytes=1e9, seconds=2)

    with simulated(1) as dev:
        assert seconds_of(dev, step) == pytest.approx(3)
        dev.run(lambda: pdev.charge(seconds=np.float32(100)))
        assert seconds_of(dev, lambda: pdev.charge(seconds=1e-6)) == pytest.approx(1e-6)
    assert seconds_of(devices("threads", 2), lambda: pdev.charge(seconds=1000)) < 100
    with pytest.raises(errors.InvalidArgumentError, match="flops"):
        pdev.charge(flops=-1)


@pytest.mark.parametrize("ranks", [2, 5, 8])
@pytest.mark.slow
def test_collectives_cost_what_the_closed_forms_say(ranks):
    whole, share, hop = 40 * MIB / 1e10, (ranks - 1) / ranks, 1e-6
    with simulated(ranks, link_latency=hop, collective_launch_seconds=1e-5) as dev:
        for collective, seconds in [
            (collectives.all_reduce, 2 * (ranks - 1) * hop + 2 * share * whole),
            (collectives.reduce_scatter, (ranks - 1) * hop + share * whole),
            (collectives.all_gather, (ranks - 1) * (hop + whole)),
            (collectives.all_to_all, hop + share * whole),
            (collectives.broadcast, (ranks - 1) * hop + whole),
            (lambda x: collectives.permute(x, [(0, 1)]), hop + whole),
        ]:
            assert seconds_of(dev, collective, floats(40 * MIB)) == pytest.approx(1e-5 + seconds)


def test_small_buffers_take_the_tree_and_nodes_a_hierarchy():
    with simulated(64, link_latency=1e-6) as dev:
        assert seconds_of(dev, collectives.barrier) == pytest.approx(2 * 6e-6)
    with simulated(16, {"node": 2, "local": 8}, devices_per_node=8, network_bandwidth=1e9) as dev:
        within = 2 * 7 / 8 * MIB / 1e10
        local = seconds_of(dev, lambda x: collectives.all_reduce(x, group="local"), floats(MIB))
        assert local == pytest.approx(within)
        assert seconds_of(dev, collectives.all_reduce, floats(MIB)) == pytest.approx(
            within + MIB / 8 / 1e9
        )


@pytest.mark.parametrize(("stages", "batches"), [(4, 8), (3, 1)])
def test_the_pipeline_bubble(stages, batches):
    def stage():
        for _ in range(batches):
            if pdev.rank():
                collectives.recv(pdev.rank() - 1)
            pdev.charge(seconds=1)
            if pdev.rank() < stages - 1:
                collectives.send((), pdev.rank() + 1)

    with simulated(stages) as dev, pdev.profile(dev) as report:
        dev.run(stage)
    for waited in report.waiting_seconds:
        assert waited / report.seconds == pytest.approx((stages - 1) / (batches + stages - 1))


@pytest.mark.slow
def test_the_h100_preset_predicts_times_that_it_was_not_fitted_to(devices):
    dev = devices("simulator", 4, mesh=MESH)
    ratios = [
        seconds_of(dev, collectives.all_reduce, floats(2**power)) * 1e6 / measured
        for power, measured in NCCL_MICROSECONDS.items()
    ]
    assert np.median(np.abs(np.subtract(ratios, 1))) < 0.15


def test_a_stall_costs_virtual_time_and_runs_repeat():
    def program():
        with (
            simulated(3) as dev,
            pdev.profile(dev) as report,
            pdev.testing.inject(dev, rank=1, at=1, delay=3600),
        ):
            dev.run(lambda x: [collectives.all_reduce(x * x) for _ in range(3)], np.ones(10))
        return report

    first, second = program(), program()
    assert first.seconds == pytest.approx(3600) and first.straggler == 1
    assert (first.seconds, first.collectives, str(first)) == (
        second.seconds,
        second.collectives,
        str(second),
    )


@pytest.mark.parametrize("make", [pdev.abstract, np.ones], ids=["abstract", "real"])
def test_the_memory_limit(make):
    def step(x, copies):
        for _ in range(10):
            x + 1  # Freed at once.
        kept = [x[::-1] * 2 for _ in range(copies * pdev.rank())]
        return len(kept)

    with simulated(2, memory_bytes=4.5 * MIB) as dev:
        x = dev.replicate(make(MIB, "int8"))
        with pdev.profile(dev) as report:
            dev.run(step, x, 3)
        assert report.peak_bytes == [2 * MIB, 4 * MIB]
        line = f"test_simulator.py:{step.__code__.co_firstlineno + 3}"
        with pytest.raises(
            errors.ResourceExhaustedError, match=f"rank 1 is out of memory at {line}"
        ) as caught:
            dev.run(step, x, 4)
        assert str(caught.value).count(f"1.0 MiB  int8[1048576] from {line}") == 3
        del x, caught
        assert_usable(dev)


@pytest.mark.slow
def test_abstract_arrays_get_numpys_shapes_and_dtypes(devices):
    dev, compared = devices("simulator", 4, mesh=MESH), 0
    for seed in range(600):
        rng = np.random.default_rng(seed)
        shape = rng.integers(1, 6, rng.integers(1, 4))
        hosts = [random_array(rng, shape) for _ in range(2)]
        arrays = [pdev.abstract(x.shape, x.dtype) for x in hosts]
        if seed % 2:
            arrays = [pdev.shard(x, dev, random_spec(rng, x.ndim, MESH)) for x in arrays]
        expression = EXPRESSIONS[seed // 2 % len(EXPRESSIONS)]
        try:
            with warnings.catch_warnings(action="ignore"):
                expected = np.asarray(expression(np.random.default_rng(seed), *hosts))
        except (ValueError, TypeError, IndexError):
            continue
        try:
            actual = expression(np.random.default_rng(seed), *arrays)
        except (errors.UnimplementedError, errors.FailedPreconditionError):
            continue  # The shape depends on the values, or there is no rule.
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), seed
        compared += 1
    assert compared > 400


def test_abstract_training_with_variables_gradients_and_messages():
    def loss(weights, x):
        w = collectives.all_gather(weights)
        hidden = anp.tanh(anp.dot(x, w) + 1)[:, ::2] ** 2
        return anp.mean(anp.concatenate([hidden, anp.maximum(x @ w, 0)], axis=1))

    def step(x):
        value, gradient = pdev.value_and_grad(loss)(w.read(), x)
        w.assign_sub(0.1 * gradient)
        collectives.send(gradient, (pdev.rank() + 1) % 4)
        mixed = collectives.broadcast(None if pdev.rank() else collectives.recv(3))
        return value, mixed, pdev.rank() and collectives.recv(pdev.rank() - 1).ndim

    with simulated(4, memory_bytes=1e12) as dev:
        w = pdev.Variable(dev.split(pdev.abstract((40_000, 30_000))))
        with pdev.profile(dev) as report:
            value, mixed, _ = dev.run(step, dev.replicate(pdev.abstract((64, 40_000))))
        assert (value.shape, mixed.shape, mixed.dtype) == ((), (10_000, 30_000), np.float32)
        kinds = [kind for kind, _ in itertools.groupby(r.kind for r in report.collectives)]
        assert kinds == ["all_gather", "reduce_scatter", "send", "broadcast"]
        assert min(report.compute_seconds) > 4 * 2 * 64 * 40_000 * 30_000 / 1e12
        assert "abstract((), float32)" in repr(value)
        for read in [
            lambda: float(value),
            lambda: dev.unpack(w),
            lambda: dev.run(lambda: 1 if w.sum() > 0 else 0),
        ]:
            with pytest.raises(errors.FailedPreconditionError, match="no values"):
                read()


@pytest.mark.parametrize(
    "loss",
    [
        anp.sum,
        anp.max,
        lambda x: anp.einsum("ij,ij", x, x),
        lambda x: anp.sum(collectives.all_reduce(x[:5], "max")),
    ],
)
def test_the_gradient_of_a_huge_abstract_array_takes_little_more_than_its_own_size(loss):
    with simulated(1, memory_bytes=4.1 * 2e11) as dev:
        gradient = pdev.grad(loss)(dev.replicate(pdev.abstract((10**6, 10**5), "float16")))
        assert (gradient.shape, gradient.dtype) == ((10**6, 10**5), np.float16)


@pytest.mark.every_backend
def test_abstract_arrays_need_a_simulator(devices, real_backend):
    dev = devices(real_backend, 2)
    for place in [
        dev.replicate,
        dev.split,
        lambda x: dev.run(lambda: x),
        lambda x: dev.device_ids + x,
    ]:
        with pytest.raises(errors.InvalidArgumentError, match="Simulator"):
            place(pdev.abstract(2))


def test_abstract_arrays_can_be_given_by_keyword():
    x = pdev.abstract((3, 2))
    assert (np.dot(x, b=x.T).shape, np.take(x, indices=[0], axis=1).shape) == ((3, 3), (3, 1))
