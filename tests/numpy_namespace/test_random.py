"""A seed gives NumPy's own numbers, at any size and in any layout."""

import contextlib
import copy
import inspect
import pickle

import numpy as np
import pytest
from helpers import assert_same, make_device

import parallel_device as pdev
import parallel_device.numpy as pnp
from parallel_device.errors import ResourceExhaustedError
from parallel_device.numpy import random
from parallel_device.numpy.random import RandomState, default_rng

LIMIT, N = 500, 3001
RAMP = np.linspace(1, 2, N)
WEIGHTS = RAMP / RAMP.sum()
# What is not here gets 2 for each parameter that it needs.
ARGUMENTS = {
    "binomial": (9, 0.3),
    "choice": ([3, 5, 8],),
    "dirichlet": ([1, 2, 3],),
    "geometric": (0.3,),
    "logseries": (0.3,),
    "multinomial": (9, [0.2, 0.3, 0.5]),
    "multivariate_hypergeometric": ([4, 5, 6], 7),
    "multivariate_normal": ([1, 5], [[2, 1], [1, 3]]),
    "negative_binomial": (9, 0.3),
    "triangular": (0, 1, 3),
}
SAMPLERS = [
    (make, name)
    for make, kind in [("default_rng", np.random.Generator), ("RandomState", np.random.RandomState)]
    for name, method in inspect.getmembers(kind, inspect.isroutine)
    if name[0] != "_"
    and name != "random_integers"
    and "size" in inspect.signature(method).parameters
]


pytestmark = pytest.mark.filterwarnings("error::parallel_device.errors.GatherWarning")


@pytest.fixture
def low_limits(monkeypatch):
    """Thousands of elements then go the way of millions. Ray's workers would not see this."""
    monkeypatch.setattr(random._ranks, "_CHUNK", 128)
    monkeypatch.setattr("parallel_device.numpy._gathering.QUIET_BYTES", 8 * LIMIT + 1)


@pytest.fixture
def split(devices):
    with pdev.default_device(devices("threads", 3), min_shard_bytes=0) as dev:
        yield dev


@pytest.fixture
def everywhere(devices, low_limits):
    """Checks that a call with a module gives NumPy's result, with no device and in two layouts."""

    def check(fn):
        expected = fn(np)
        for dev in None, devices("threads", 3), devices("threads", 4, mesh={"data": 2, "model": 2}):
            with pdev.default_device(dev, min_shard_bytes=0) if dev else contextlib.nullcontext():
                result = fn(pnp)
            assert (result.spec is None) == (dev is None)
            assert_same(result.numpy(), expected)

    return check


def arguments_for(method):
    needed = [p for p in inspect.signature(method).parameters.values() if p.default is p.empty]
    return ARGUMENTS.get(method.__name__, [2] * len(needed))


def test_small_draws_are_numpys(split):
    for make, name in SAMPLERS:
        ours, numpys = (getattr(getattr(module, make)(7), name) for module in (random, np.random))
        args = arguments_for(numpys)
        assert_same(ours(*args, size=(2, 3)).numpy(), numpys(*args, size=(2, 3)))
        one, expected = ours(*args), numpys(*args)
        assert hasattr(one, "spec") if np.ndim(expected) else type(one) is type(expected)
        assert np.array_equal(one, expected)


@pytest.mark.parametrize(("make", "name"), SAMPLERS)
def test_a_large_draw_and_the_next_are_numpys(everywhere, make, name):
    def second_draw(module):
        method = getattr(getattr(module.random, make)(7), name)
        first = method(*arguments_for(method), size=(3, 333))
        return module.stack([first, method(*arguments_for(method), size=(3, 333))])

    everywhere(second_draw)


@pytest.mark.parametrize("dtype", ["?", "u1", "i2", "i4", "u8"])
def test_integers_of_any_width_are_numpys(everywhere, dtype):
    everywhere(lambda m: m.random.default_rng(0).integers(0, 2, N, dtype))
    everywhere(lambda m: m.random.Generator(m.random.Philox(1)).integers(0, 2, (N, 1), dtype))


@pytest.mark.parametrize("bits", [np.random.PCG64, np.random.PCG64DXSM])
@pytest.mark.parametrize("shape", [(1,), (2,), (N,), (301, 7), (2, 2001), (3, 5, 201), (1, N)])
def test_uniform_bits_and_the_state_after_them_are_numpys(split, low_limits, bits, shape):
    ours, numpys = random.Generator(bits(1)), np.random.Generator(bits(1))
    high = np.arange(1.0, 1 + np.prod(shape)).reshape(shape)
    for call in [
        lambda rng, put: rng.random(shape, np.float32),
        lambda rng, put: rng.random(shape),
        lambda rng, put: rng.random(shape, "float32"),
        lambda rng, put: rng.uniform(-1, put(high)),
        lambda rng, put: rng.uniform(put(-high[..., :1]), put(high[0]), shape),
        lambda rng, put: rng.random(out=put(np.zeros(shape, order="F"))),
    ]:
        assert_same(call(ours, pnp.asarray).numpy(), call(numpys, np.asarray))
        assert ours.bit_generator.state == numpys.bit_generator.state


def test_split_parameters_line_up_with_the_result(everywhere):
    means = 100 * np.arange(N)
    everywhere(lambda m: m.random.default_rng(0).normal(m.asarray(means), RAMP))
    everywhere(lambda m: m.random.default_rng(0).normal(m.asarray(means), RAMP, (2, N)))
    everywhere(lambda m: m.random.RandomState(0).poisson(m.asarray(means)[:, None], (N, 2)))


MISTAKES = [
    lambda rng, put: rng.normal(0, -1, N),
    lambda rng, put: rng.normal(0, put(1.9 - RAMP)),
    lambda rng, put: rng.normal(put(RAMP), size=N + 1),
    lambda rng, put: rng.normal(put(RAMP[None]), size=N),
    lambda rng, put: rng.normal(size=N, spread=1),
    lambda rng, put: rng.uniform(0, put(np.where(RAMP > 1.9, np.inf, 1))),
    lambda rng, put: rng.random(-N),
    lambda rng, put: rng.random(N * 1.0),
    lambda rng, put: rng.random(N, int),
    lambda rng, put: rng.random(out=put(RAMP.astype("f4"))),
    lambda rng, put: rng.random(out=put(RAMP)[::2]),
    lambda rng, put: rng.random(3, out=put(RAMP)),
    lambda rng, put: rng.integers(0, 300, N, "u1"),
    lambda rng, put: rng.dirichlet([1, -1], N),
    lambda rng, put: rng.multivariate_normal([0, 0], np.eye(3), N),
    lambda rng, put: rng.choice(N, N + 1, replace=False),
    lambda rng, put: rng.choice(N, 2, p=put(RAMP)),
    lambda rng, put: rng.choice(N + 1, 2, p=put(WEIGHTS)),
    lambda rng, put: rng.choice(0, N),
    lambda rng, put: rng.choice(2.5, N),
    lambda rng, put: rng.permutation(put(RAMP), axis=1),
    lambda rng, put: rng.permuted(put(RAMP), out=put(RAMP[1:])),
    lambda rng, put: rng.permuted(put(RAMP), out=put(RAMP.astype(int))),
    lambda rng, put: rng.shuffle(np.broadcast_to(put(RAMP), (2, N))),
]


@pytest.mark.parametrize("call", MISTAKES)
def test_a_mistake_raises_as_in_numpy_and_changes_no_state(split, call):
    with pytest.raises((ValueError, TypeError, OverflowError)) as expected:
        call(np.random.default_rng(0), np.array)
    rng = default_rng(0)
    with pytest.raises(expected.type):
        call(rng, pnp.asarray)
    assert rng.bit_generator.state == np.random.PCG64(0).state


def test_an_array_beyond_the_memory_is_refused(split):
    with pytest.raises(ResourceExhaustedError):
        default_rng(0).normal(size=(10**7, 10**7))


def shuffled(rng, x, **axis):
    view = x[::-1]
    rng.shuffle(x, **axis)
    return view


@pytest.mark.parametrize("rows", [6, 400])
def test_orderings_are_numpys(split, low_limits, rows):
    table = np.arange(rows * 5).reshape(rows, 5)
    calls = [
        lambda m, x: m.default_rng(0).permutation(x, axis=1),
        lambda m, x: m.RandomState(0).permutation(x),
        lambda m, x: shuffled(m.default_rng(0), x),
        lambda m, x: shuffled(m.default_rng(0), x, axis=-1),
        lambda m, x: shuffled(m.RandomState(0), x[:, 1]),
        lambda m, x: m.default_rng(0).choice(x, (2, 2), replace=False),
        lambda m, x: m.default_rng(0).choice(x, axis=1, p=[0.1, 0.2, 0.3, 0.4, 0]),
        lambda m, x: m.default_rng(0).permuted(x[:6].T),
        lambda m, x: m.default_rng(0).permuted(x[:6], axis=1, out=x[:6]),
    ]
    for call in calls:
        assert_same(call(random, pnp.array(table)).numpy(), call(np.random, table.copy()))


def test_lists_and_numpys_arrays_are_shuffled_in_place():
    for items in list(range(9)), np.arange(9):
        default_rng(0).shuffle(items)
        assert list(items) == list(np.random.default_rng(0).permutation(9))


def test_large_permutations_and_choices_are_numpys(everywhere):
    everywhere(lambda m: m.random.default_rng(0).permutation(N))
    everywhere(lambda m: shuffled(m.random.RandomState(0), m.arange(N)))
    everywhere(lambda m: m.random.default_rng(0).choice(5 * N, N, replace=False))
    everywhere(lambda m: m.random.default_rng(0).choice(m.arange(N), N, False, WEIGHTS))
    everywhere(lambda m: m.random.RandomState(0).choice(m.arange(N), (2, N), p=WEIGHTS))


def test_the_legacy_functions_share_numpys_state():
    before = np.random.get_state()
    random.seed(pnp.array([3, 4]))
    state, expected = random.get_state(), np.random.RandomState([3, 4])
    assert [random.randn(), np.random.randn()] == [expected.randn(), expected.randn()]
    assert_same(random.rand(2, 3).numpy(), expected.rand(2, 3))
    random.set_state(state)
    assert random.ranf() == np.random.RandomState([3, 4]).rand()
    np.random.set_state(before)


@pytest.mark.parametrize("make", [default_rng, RandomState])
def test_copies_go_on_alike(make):
    rng = make(0)
    rng.normal()  # A RandomState keeps the second of a pair.
    copies = copy.deepcopy(rng), pickle.loads(pickle.dumps(rng))
    expected = rng.normal(size=3).numpy()
    for other in copies:
        assert_same(np.asarray(other.normal(size=3)), expected)
    assert type(copies[0]) is type(rng) and b"parallel" not in pickle.dumps(
        [rng, pnp.sin, random.rand]
    )


def test_generators_pass_for_numpys():
    assert pnp.random is random and random.PCG64 is np.random.PCG64
    rng, numpys = default_rng(0), np.random.default_rng(0)
    assert isinstance(rng, np.random.Generator) and isinstance(numpys, random.Generator)
    assert default_rng(rng) is rng and default_rng(numpys).bit_generator is numpys.bit_generator
    assert_same(rng.spawn(2)[1].random(3).numpy(), numpys.spawn(2)[1].random(3))


@pytest.mark.slow
def test_other_libraries_get_numpys_arrays(split):
    from scipy import stats
    from sklearn import cluster, model_selection

    points = np.random.default_rng(0).random((40, 2))
    for call in [
        lambda m: stats.norm.rvs(size=5, random_state=m.default_rng(0)),
        lambda m: m.seed(0) or np.asarray(stats.norm.rvs(size=5, random_state=m)),
        lambda m: model_selection.train_test_split(points, random_state=m.RandomState(0))[0],
        lambda m: cluster.MiniBatchKMeans(2, random_state=m.RandomState(0)).fit_predict(points),
    ]:
        assert_same(call(random), call(np.random))


@pytest.mark.every_backend
def test_in_a_step_it_is_numpy(dev):
    rand = random.rand

    def step():
        drawn = [default_rng(0).random(2), RandomState(0).permutation(2), rand(2)]
        return all(type(x) is np.ndarray for x in drawn)

    assert all(dev.unpack(dev.run(step)))


@pytest.mark.slow
@pytest.mark.every_backend
def test_millions_on_every_backend(dev):
    n = 2**20 + 1
    with pdev.default_device(dev):
        rng = default_rng(0)
        uniform = rng.random(n)
        normal = rng.normal(uniform)
    numpys = np.random.default_rng(0)
    assert_same(normal.numpy(), numpys.normal(numpys.random(n)))
    assert normal.spec == 0 and rng.bit_generator.state == numpys.bit_generator.state


@pytest.mark.slow
def test_no_rank_gets_the_whole_array(low_limits):
    n = 2**16
    with make_device("simulator", 16) as dev, pdev.default_device(dev, min_shard_bytes=0):
        rng = default_rng(0)
        for call in lambda: rng.gamma(rng.random((2, n // 2))), lambda: rng.normal(size=n):
            with pdev.profile(dev) as report:
                pdev.block_until_ready(call())
            assert 0 < max(report.peak_bytes) < 0.75 * 8 * n
