import threading

import autograd
import autograd.extend
import autograd.numpy as anp
import ml_dtypes
import numpy as np
import pytest
from helpers import assert_usable, in_thread, lists, make_device

import parallel_device as pdev
from parallel_device import collectives, errors


def uneven(x):
    return x[: 1 + pdev.rank() % 3]


def or_zero(result):
    return np.zeros(1) if result is None else result


def pipeline(x):
    """Only rank 0 feeds its argument in, and only rank 3 uses what comes out."""
    h = x if pdev.rank() == 0 else np.zeros((4, 3))
    for _ in range(3):
        h = anp.tanh(collectives.permute(h, [(0, 1), (1, 2), (2, 3)]))
    return h if pdev.rank() == 3 else np.zeros(1)


def used_in_another_order(x):
    a, b = collectives.all_reduce(x), collectives.all_gather(x[0] ** 2)
    return anp.sum(a) * b if pdev.rank() % 2 else anp.sum(b) * a


PROGRAMS = {
    **{op: lambda x, op=op: collectives.all_reduce(x, op) for op in ["sum", "mean", "prod", "max"]},
    "min over data": lambda x: collectives.reduce_scatter(x, "min", 1, group="data"),
    "reduce_scatter": lambda x: collectives.reduce_scatter(x, "mean", axis=-1),
    "all_gather": lambda x: collectives.all_gather(x, 1, group=[3, 1, 2, 0]),
    "uneven all_gather": lambda x: collectives.all_gather(uneven(x)),
    "scalar all_gather": lambda x: collectives.all_gather(x[0, 0], group="model"),
    "all_to_all": lambda x: collectives.all_to_all(uneven(x), 1, 0),
    "counts": lambda x: collectives.all_to_all(x, counts=np.roll([2, 0, 1, 1], pdev.rank() // 2)),
    "broadcast": lambda x: collectives.broadcast(x if pdev.rank() in (0, 2) else None, root=2),
    "permute": lambda x: collectives.permute(uneven(x), [(0, 1), (0, 2), (2, 0)]),
    "gather": lambda x: or_zero(collectives.gather(uneven(x), root=1)),
    "reduce": lambda x: or_zero(collectives.reduce(x, "prod", root=1, group="data")),
    "scatter": lambda x: collectives.scatter(x if pdev.rank() == 3 else None, root=3, axis=1),
    **{f"scan of {op}": lambda x, op=op: collectives.scan(x, op) for op in ["sum", "mean", "max"]},
    "request": lambda x: collectives.all_reduce(x**2, wait=False).result(),
    "nest": lambda x: (
        (r := collectives.all_reduce({"x": x, "n": 1, "c": 2.0}))["x"] / int(r["n"]) * r["c"]
    ),
    "constant": lambda x: x * float(collectives.all_reduce(1.0)),
    "pipeline": pipeline,
    "order": used_in_another_order,
}


def check_against_finite_differences(program):
    rng = np.random.default_rng(pdev.rank())
    x, direction = rng.normal(size=(2, 4, 3))

    def loss(x):
        return anp.sum(anp.sin(program(x) + pdev.rank()))

    def slope_of(fn):
        return (fn(x + 1e-6 * direction) - fn(x - 1e-6 * direction)) / 2e-6

    def along(fn):
        return lambda x: anp.sum(fn(x) * direction)

    def tangent_of(fn):
        return lambda x: pdev.jvp(fn, (x,), (direction,))[1]

    value, gradient = pdev.value_and_grad(loss)(x)
    assert value == loss(x)
    close = {"rtol": 1e-5, "atol": 1e-6}
    total_slope = collectives.all_reduce(slope_of(loss))
    assert abs(total_slope) > 1e-3
    np.testing.assert_allclose(
        collectives.all_reduce(np.sum(gradient * direction)), total_slope, **close
    )
    np.testing.assert_allclose(tangent_of(loss)(x), slope_of(loss), **close)
    curvature = slope_of(pdev.grad(loss))
    np.testing.assert_allclose(pdev.grad(along(pdev.grad(loss)))(x), curvature, **close)
    np.testing.assert_allclose(tangent_of(pdev.grad(loss))(x), curvature, **close)
    np.testing.assert_allclose(pdev.grad(tangent_of(loss))(x), curvature, **close)
    second = tangent_of(tangent_of(loss))(x)
    np.testing.assert_allclose(second, slope_of(tangent_of(loss)), **close)
    return True


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.slow
def test_first_and_second_derivatives(devices, backend, name):
    dev = devices(backend, 4, mesh={"data": 2, "model": 2})
    assert dev.run(check_against_finite_differences, PROGRAMS[name])


def test_a_replicated_loss_counts_once_per_rank(dev):
    x = dev.pack([1.0, 2.0])
    value, gradient = pdev.value_and_grad(lambda x: collectives.all_reduce(x**2))(x)
    assert (float(value), lists(dev, gradient)) == (5, [4, 8])
    assert lists(dev, pdev.grad(lambda x: collectives.all_reduce(x**2) / pdev.size())(x)) == [2, 4]


@pytest.mark.every_backend
def test_nests_argnums_and_captured_values_from_the_driver(dev):
    scale, v = dev.pack([2.0, 3.0]), pdev.Variable(10.0, device=dev)

    def loss(offset, params):
        return anp.sum(params["w"] * scale) * v + params["unused"][0] * 0 + offset

    params = dev.replicate({"w": np.ones(2, "float32"), "unused": [1.0]})
    by_offset, by_params = pdev.grad(loss, (0, 1))(1.0, params)
    assert (float(by_offset), by_params["w"].dtype) == (1, np.float32)
    assert lists(dev, by_params["w"]) == [[20, 20], [30, 30]]
    value, tangent = pdev.jvp(
        lambda x: {"y": collectives.all_reduce(x**2)}, [scale], [scale * 0 + 1]
    )
    assert (float(value["y"]), float(tangent["y"])) == (13, 10)


@pytest.mark.every_backend
def test_primitives_keep_their_derivatives_on_the_way_to_a_worker(dev):
    sin, cube = anp.sin, autograd.extend.primitive(lambda x: x**3)
    autograd.extend.defvjp(cube, lambda ans, x: lambda g: 3 * x**2 * g)
    assert float(pdev.grad(lambda x: cube(x + 2) + sin(x))(dev.replicate(0.0))) == 13


def test_bfloat16_collectives_are_differentiated(dev):
    def loss(x):
        return anp.sum(collectives.all_gather(x.astype(ml_dtypes.bfloat16)).astype("float32"))

    assert pdev.grad(loss)(dev.replicate(np.ones(2, "float32"))).tolist() == [2, 2]


@pytest.mark.parametrize("inner_grad", [pdev.grad, autograd.grad])
def test_nested_derivatives_are_right_while_another_thread_traces(inner_grad):
    entered, leave = threading.Event(), threading.Event()

    def waits(x):
        entered.set()
        leave.wait()
        return x

    def outer(x):
        leave.set()
        other.result()
        return x * inner_grad(lambda y: x * y)(5.0)

    other = in_thread(pdev.grad(waits), 1.0)
    entered.wait()
    assert pdev.grad(outer)(3.0) == 6


def test_what_cannot_be_differentiated_is_refused(dev):
    x = dev.replicate(np.ones(2))
    for call, kind, cause in [
        (lambda: pdev.grad(anp.sum)(pdev.Variable(x)), errors.UnimplementedError, r"read\(\)"),
        (
            lambda: pdev.grad(anp.dot)(pdev.shard(np.ones(2), dev), x),
            errors.InvalidArgumentError,
            "shard_map",
        ),
        (
            lambda: pdev.grad(lambda x: collectives.send(x, 0))(x),
            errors.UnimplementedError,
            "permute",
        ),
        (
            lambda: pdev.grad(lambda x: anp.sum(autograd.checkpoint(collectives.all_reduce)(x)))(x),
            errors.UnimplementedError,
            "checkpoint",
        ),
        (lambda: pdev.grad(anp.sin)(x), errors.InvalidArgumentError, "scalar"),
        (lambda: pdev.grad(anp.sum)(dev.device_ids), errors.InvalidArgumentError, "int64"),
        (lambda: pdev.grad(anp.sum, 1)(x), errors.InvalidArgumentError, "argnum"),
        (lambda: pdev.jvp(anp.sum, (x,), (x[:1],)), errors.InvalidArgumentError, "tangents"),
    ]:
        with pytest.raises(kind, match=cause):
            call()
    assert_usable(dev)


def test_a_captured_tensor_needs_an_argument_on_the_device(devices):
    dev = devices("threads", 2)
    x = dev.pack([1.0, 2.0])
    gradient = pdev.grad(lambda w: w * x)
    with pytest.raises(errors.InvalidArgumentError) as caught:
        gradient(3.0)
    assert "dev.replicate" in caught.value.__notes__[-1]
    assert dev.unpack(gradient(dev.replicate(3.0))) == [1, 2]


@pytest.mark.every_backend
def test_a_traced_value_outside_our_grad_is_explained(dev):
    def escaping(x):
        kept = []
        pdev.grad(lambda w: kept.append(w * x) or kept[0])(2.0)
        return kept[0]

    def with_autograds_own(x):
        return autograd.jacobian(lambda x: collectives.all_reduce(x * x))(x)

    for step in [escaping, with_autograds_own]:
        with pytest.raises(errors.InvalidArgumentError, match=r"traced value.*pdev\.grad.*getval"):
            dev.run(step, dev.replicate(1.0))


def test_each_leaf_gets_a_gradient_of_its_own():
    first, second, unused = pdev.grad(lambda w: (w[0] + w[1]).sum())([np.ones(2)] * 3)
    first *= 5
    assert [first.tolist(), second.tolist(), unused.tolist()] == [[5, 5], [1, 1], [0, 0]]


@pytest.mark.parametrize("backend", ["ray"], indirect=True)
def test_a_new_worker_can_take_a_derivative_before_anything_else(backend):
    with make_device(backend, 1) as dev:
        assert dev.unpack(dev.run(pdev.grad(lambda x: x * x), 2.0)) == [4]
