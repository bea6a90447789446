"""Derivatives on the driver of losses of whole arrays, against autograd's on the host."""

import tracemalloc

import autograd
import autograd.numpy as anp
import numpy as np
import pytest

import parallel_device as pdev
import parallel_device.numpy as pnp
from parallel_device import P, collectives, errors

pytestmark = pytest.mark.filterwarnings("error")


def mlp(xp, x, w, labels):
    logits = xp.tanh(x * w) @ xp.outer(w, w)
    logits = logits - logits.max(axis=1, keepdims=True)
    logs = logits - xp.log(xp.sum(xp.exp(logits), axis=1, keepdims=True))
    return -logs[xp.arange(len(x)), labels].mean()


def stencil(xp, x, w, labels):
    return xp.sum((x[1:, 1:] - x[:-1, 1:] * w[1:]) ** 2) + xp.sum(xp.diff(x, axis=1) ** 2) * x[0, 1]


LOSSES = {
    "least squares": lambda xp, x, w, y: xp.mean((x @ w - y) ** 2),
    "logistic": lambda xp, x, w, y: xp.sum(xp.logaddexp(0, -y * xp.dot(x, w))) + w @ w,
    "mlp": mlp,
    "stencil": stencil,
    "norms": lambda xp, x, w, y: xp.linalg.norm(x * w) + xp.linalg.norm(x, 3, axis=1).sum(),
    "kinks": lambda xp, x, w, y: xp.sum(
        xp.where(x > 0, x * w, x**2) + xp.maximum(x, w) * xp.clip(x, -0.5, None) + abs(x)
    ),
    "joins": lambda xp, x, w, y: (
        xp.sum(xp.concatenate([x, w[None], x**2]) ** 3) + xp.sum(xp.stack([x, x * w]) ** 2)
    ),
    "shapes": lambda xp, x, w, y: xp.sum(xp.sin(x.T.reshape(-1)) * xp.ravel(x + w)),
    "einsum": lambda xp, x, w, y: xp.einsum("ij,ik,k->", x, x, w) + xp.einsum("ij->j", x) @ w,
    "moments": lambda xp, x, w, y: xp.sum(x.std(axis=0) * w) + xp.var(x) + xp.min(x * w),
    "picks": lambda xp, x, w, y: xp.sum(x[x > 0] ** 3) + xp.sum(x[y] ** 2 * w) + x[[0, 0], 1].sum(),
}


def problem(rows):
    rng = np.random.default_rng(0)
    return rng.normal(size=(rows, 4)), rng.normal(size=4), rng.integers(0, 2, rows)


def host(x):
    return x.numpy() if hasattr(x, "numpy") else x


def check(got, wanted, like=None):
    np.testing.assert_allclose(host(got), wanted, rtol=1e-8, atol=1e-10)
    if like is not None:
        assert type(got) is type(like) and got.dtype == like.dtype
        assert getattr(got, "spec", None) == getattr(like, "spec", None)


def check_derivatives(loss, reference, args, second=False):
    plain = tuple(map(host, args))
    value, wanted = autograd.value_and_grad(lambda args: reference(*args))(plain)
    got, gradients = pdev.value_and_grad(loss, (0, 1))(*args)
    check(got, value)
    for gradient, each, like in zip(gradients, wanted, args, strict=True):
        check(gradient, each, like)
    check(pdev.jvp(loss, args, plain)[1], sum(map(np.vdot, wanted, plain)))
    if second:
        curved = autograd.grad(lambda x: anp.sum(autograd.grad(reference)(x, plain[1]) * plain[0]))
        wanted, (x, w) = curved(plain[0]), args
        check(pdev.jvp(lambda x: pdev.grad(loss)(x, w), (x,), (x,))[1], wanted, x)
        check(pdev.grad(lambda v: anp.sum(pdev.grad(loss)(v, w) * x))(x), wanted, x)


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("kind", ["split", "small", "sharded", "empty blocks", "mesh"])
def test_everyday_losses(devices, name, kind):
    dev = devices("threads", 4, mesh={"a": 2, "b": 2}) if kind == "mesh" else devices("threads", 3)
    x, w, y = problem(2 if kind == "empty blocks" else 7)
    with pdev.default_device(dev, min_shard_bytes=0 if kind == "split" else 2**20):
        if kind in ("split", "small"):
            xp, args, labels = pnp, (pnp.asarray(x), pnp.asarray(w)), pnp.asarray(y)
        elif kind == "mesh":
            args = pdev.shard(x, dev, P("b", "a")), pdev.shard(w, dev, P("b"))
            xp, labels = anp, y
        else:
            xp, args, labels = anp if kind == "sharded" else pnp, (pdev.shard(x, dev), w), y
        check_derivatives(
            lambda x, w: LOSSES[name](xp, x, w, labels),
            lambda x, w: LOSSES[name](anp, x, w, y),
            args,
            second=kind in ("split", "sharded") and name in ("mlp", "stencil", "einsum"),
        )


@pytest.mark.slow
@pytest.mark.parametrize("name", LOSSES)
def test_nothing_is_gathered(devices, name, monkeypatch):
    monkeypatch.setattr("parallel_device.numpy._gathering.QUIET_BYTES", 16_000)
    x, w, y = problem(4000)
    with pdev.default_device(devices("threads", 2), min_shard_bytes=4000):
        x, y = pnp.asarray(x), pnp.asarray(y)
        for xp in (pnp, anp):
            loss = lambda x, w: LOSSES[name](xp, x, w, y)  # noqa: B023, E731
            assert pdev.grad(loss, (0, 1))(x, w)[0].spec == 0
            pdev.jvp(loss, (x, w), (x, w))


@pytest.mark.every_backend
def test_the_driver_makes_no_whole_array(splitting, backend):
    x = pnp.ones((500_000, 4))
    w = np.arange(4.0)
    gradient = pdev.grad(lambda x: pnp.sum(pnp.where(x > 0, x, 0)[1:] @ w) + x.mean() * x.size)
    gradient(x[:10])
    tracemalloc.start()
    try:
        assert gradient(x)[1].tolist() == [1, 2, 3, 4]
        assert backend != "ray" or tracemalloc.get_traced_memory()[1] < x.nbytes / 8
    finally:
        tracemalloc.stop()


def test_captured_arrays_and_host_arguments(dev):
    x, w, y = problem(7)
    wanted = autograd.grad(lambda w: anp.sum((x @ w - y) ** 2 * w[0]))(w)
    sharded = pdev.shard(x, dev)
    for data in (sharded, pnp.asarray(sharded)):
        check(pdev.grad(lambda w: ((data @ w - y) ** 2 * w[0]).sum())(w), wanted, w)  # noqa: B023
        check(pdev.grad(lambda scale: (data * scale).sum())(2.0), x.sum())  # noqa: B023


@pytest.mark.every_backend
def test_shard_map_and_reshard(dev):
    def body(x, w, scale):
        total = collectives.all_reduce(pnp.dot(pnp.sin(x), w).sum())
        return {"rows": (x * total * scale)[pdev.rank() :], "total": total, "count": 3}

    def loss(x, w):
        specs = {"rows": 0, "total": None, "count": None}
        out = pdev.shard_map(body, (0, None, None), specs)(x.reshard(1) * 2, w, w[0])
        return anp.sum(out["rows"] ** 2) + out["total"] * out["count"]

    def reference(x, w):
        total = anp.sum(anp.sin(2 * x) @ w)
        return anp.sum((2 * x[[0, 1, 2, 4]] * total * w[0]) ** 2) + total * 3

    x, w, _ = problem(5)
    check_derivatives(loss, reference, (pdev.shard(x, dev, 1), w), second=True)
    with pdev.default_device(dev, min_shard_bytes=0):
        check_derivatives(loss, reference, (pnp.asarray(x).reshard(1), pnp.asarray(w)))


def test_shard_map_on_a_mesh(devices):
    dev = devices("threads", 4, mesh={"a": 2, "b": 2})
    product = pdev.shard_map(
        lambda x, w: collectives.all_reduce(x @ w, group="b"), (P("a", "b"), P("b")), P("a")
    )
    x, w, _ = problem(5)
    check_derivatives(
        lambda x, w: anp.sum(product(x, pdev.shard(w, dev, None)) ** 3),
        lambda x, w: anp.sum((x @ w) ** 3),
        (pdev.shard(x, dev, P(None, "a")), w),
        second=True,
    )


def test_shard_map_with_a_traced_keyword(devices):
    scale = pdev.shard_map(lambda x, by: x * anp.sum(by), 0, 0)
    x = pdev.shard(np.arange(4.0), devices("threads", 2))
    assert pdev.grad(lambda x: scale(x, by=x).sum())(x).tolist() == [12] * 4


def test_a_mapped_function_must_repeat_itself(devices):
    rng = np.random.default_rng(0)
    noisy = pdev.shard_map(lambda x: x * rng.normal(size=x.shape), 0, 0)
    with pytest.raises(errors.InvalidArgumentError, match="called again"):
        pdev.grad(lambda x: noisy(x).sum())(pdev.shard(np.ones(6), devices("threads", 2)))


def test_functions_that_autograd_lacks(devices):
    def loss(x):
        picked = pnp.take_along_axis(pnp.flip(x, 0), np.array([[1], [0], [1]]), 1)
        bounded = x.clip(max=x[0, 0]).transpose(-1, 0).copy().mT
        spread = pnp.where(x > 0, x[1], pnp.full_like(x, x[2, 1])) / pnp.linalg.norm(x[0], np.inf)
        norms = pnp.linalg.norm(x, 1, 1, keepdims=True) * pnp.linalg.vector_norm(x)
        rest = pnp.average(x, 1, [1, 2, 3, 4]) @ pnp.sort(x.take(2, 1)) + pnp.pad(x, 1).var()
        return pnp.vdot(bounded * picked, spread * norms) + rest + pnp.array([x[0], x[1]]).prod()

    x, step = problem(3)[0], 1e-6 * np.eye(12).reshape(12, 3, 4)
    wanted = np.reshape([(loss(x + e) - loss(x - e)) / 2e-6 for e in step], x.shape)
    with pdev.default_device(devices("threads", 2), min_shard_bytes=0):
        np.testing.assert_allclose(pdev.grad(loss)(pnp.asarray(x)).numpy(), wanted, rtol=1e-5)
        assert pdev.jvp(loss, (pnp.asarray(x),), (x,))[1] == pytest.approx(np.vdot(wanted, x))


LESS_USUAL = {
    "vecdot": lambda x: pnp.vecdot(x[:, :3], x[:, 0], axis=0),
    "take": lambda x: pnp.take(x, [True, False, True], 0) + pnp.take(x, (0, 1, 1, 5)),
    "repeat": lambda x: pnp.repeat(x, 2, -1),
    "tile": lambda x: pnp.tile(x.reshape(2, 6), 2),
    "einsum": lambda x: pnp.einsum("ij,k->k", x[:, :1], x[0]),
    "average": lambda x: pnp.average(pnp.stack([x, x * x]), (2, 1), x.T**2),
    "norm": lambda x: pnp.linalg.vector_norm(x, axis=(0,), ord=3),
    "std": lambda x: pnp.std(x, 1, ddof=1),
}


@pytest.mark.parametrize("name", LESS_USUAL)
def test_less_usual_arguments(devices, name):
    def loss(x):
        y = LESS_USUAL[name](x).ravel()
        return pnp.sum(pnp.sin(y + np.arange(y.size)))

    x, direction = np.random.default_rng(0).normal(size=(2, 3, 4))
    slope = (loss(x + 1e-6 * direction) - loss(x - 1e-6 * direction)) / 2e-6
    with pdev.default_device(devices("threads", 2), min_shard_bytes=0):
        for own in x, pnp.array(x):
            assert np.vdot(host(pdev.grad(loss)(own)), direction) == pytest.approx(slope)
            assert pdev.jvp(loss, (own,), (direction,))[1] == pytest.approx(slope)


@pytest.mark.parametrize(
    "loss",
    [
        lambda x: pnp.max(x, None, None, False, 9),
        lambda x: pnp.sum(x, None, None, None, False, 0, np.eye(2, dtype=bool)),
        lambda x: pnp.diff(x, prepend=1).sum(),
        lambda x: pnp.reshape(x.T, -1, order="A")[1],
    ],
)
def test_arguments_that_no_rule_knows_are_refused(loss):
    x = pnp.ones((2, 2))
    for derivative in pdev.grad(loss), lambda x: pdev.jvp(loss, (x,), (x,)):
        with pytest.raises(errors.UnimplementedError, match="no derivative"):
            derivative(x)


def test_has_aux(dev):
    def loss(x):
        return anp.sum(x**2), {"twice": 2 * x}

    x = pdev.shard(np.arange(3, dtype="f4"), dev)
    (value, aux), gradient = pdev.value_and_grad(loss, has_aux=True)(x)
    check(value, 5, x.sum())
    check(aux["twice"], [0, 2, 4], x)
    check(gradient, [0, 2, 4], x)
    gradient, aux = pdev.grad(loss, has_aux=True)(dev.pack([1.0, 2.0]))
    assert dev.unpack(gradient) == dev.unpack(aux["twice"]) == [2, 4]
    assert pdev.grad(lambda x: pdev.grad(loss, has_aux=True)(x)[1]["twice"])(1.0) == 2
    with pytest.raises(errors.InvalidArgumentError, match="pair"):
        pdev.grad(anp.sum, has_aux=True)(x)


@pytest.mark.parametrize("min_shard_bytes", [0, 2**20])
def test_writes(devices, min_shard_bytes):
    def through_an_alias(x):
        y = alias = x * x
        y *= x
        return alias.sum()

    def under_a_view(x):
        view = x[1:]
        x += x
        return view.sum()

    with pdev.default_device(devices("threads", 2), min_shard_bytes=min_shard_bytes):
        x = pnp.arange(3.0)
        first, second = pdev.grad(lambda a, b: through_an_alias(a + b), (0, 1))(x, 0 * x)
        first += 1
        assert (first.tolist(), second.tolist()) == ([1, 4, 13], [0, 3, 12])
        for write in [
            under_a_view,
            lambda x: x[1:].__iadd__(1),
            lambda x: x.__setitem__(0, 1),
            lambda x: pnp.zeros(3).__iadd__(x),
            lambda x: pnp.zeros(3).__setitem__(slice(None), x),
            lambda x: pnp.zeros(3).__setitem__(0, x.sum()),
            lambda x: pnp.add.at(x, [0], 1),
            lambda x: pnp.exp(x, out=x),
            lambda x: pnp.exp(x, x),
        ]:
            with pytest.raises((errors.UnimplementedError, ValueError, TypeError), match="traced"):
                pdev.grad(write)(x)
        assert x.tolist() == [0, 1, 2]


@pytest.mark.parametrize("make", [np.array, pnp.array])
def test_a_product_has_derivatives_at_zero(splitting, make):
    x = make([[2, 0, 3], [0, 0, 5], [1, 2, 4]], "float32")
    gradient = pdev.grad(lambda x: anp.sum(anp.prod(x, axis=1)))
    assert gradient(x).tolist() == [[0, 6, 0], [0, 0, 0], [8, 4, 2]]
    assert gradient(x).dtype == "float32"
    second = pdev.grad(lambda x: anp.sum(gradient(x)[:, 0]))(x)
    assert second.tolist() == [[0, 3, 0], [0, 5, 0], [0, 4, 2]]
    assert pdev.jvp(lambda x: anp.prod(x, 1), (x,), (x * 0 + 1,))[1].tolist() == [6, 0, 14]
    with pytest.raises(errors.UnimplementedError, match="third derivative"):
        pdev.grad(lambda x: anp.sum(pdev.grad(lambda x: gradient(x)[1, 2])(x)))(x)
