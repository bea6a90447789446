"""Sorting, searching, reductions and statistics, on arrays too large for the fuzzer's paths."""

import numpy as np
import pytest
from draws.ordering import METHODS
from expressions import MESH

import parallel_device as pdev
from parallel_device import P
from parallel_device._base import nests

N = 2**15
RNG = np.random.default_rng(0)
REALS = RNG.normal(size=N)
TIES = np.round(REALS, 1)
GAPS = np.where(RNG.random(N) < 0.3, np.nan, TIES)
WHOLES = RNG.integers(N, size=N)
TALL = REALS.reshape(-1, 8)

# An array, and a call on it. Its other arrays derive from that one.
CALLS = {
    "argsort": (REALS, np.argsort),
    "argsort of ties and NaNs": (GAPS, lambda x: np.argsort(x, stable=True)),
    "argsort of two rows": (TIES.reshape(-1, 2), lambda x: np.argsort(x, 0, stable=True)),
    "argpartition": (REALS, lambda x: np.argpartition(x, -5)[-5]),
    "median": (TALL, np.median),
    "median of NaNs": (GAPS, lambda x: (np.median(x), np.nanmedian(x))),
    "quantiles of two columns": (GAPS.reshape(-1, 2), lambda x: np.nanpercentile(x, [1, 75], 0)),
    "unique": (WHOLES, lambda x: np.unique(x, True, True, True)),
    "unique of ties and NaNs": (GAPS, lambda x: np.unique(x, True, True, True)),
    "unique rows": (WHOLES.reshape(-1, 4) % 5, lambda x: np.unique(x, True, True, True, axis=0)),
    "few queries": (np.sort(GAPS), lambda x: np.searchsorted(x, [0, np.nan], "right")),
    "small table": (GAPS, lambda x: np.searchsorted([-1, 0, 1], x)),
    "large table": (np.sort(GAPS), lambda x: np.searchsorted(x, x[::-3])),
    "large table, right": (np.sort(GAPS), lambda x: np.searchsorted(x, x[::-3], "right")),
    "sorter": (TIES, lambda x: np.searchsorted(x, 0.5, sorter=np.argsort(x))),
    "falling bins": (np.sort(TIES)[::-1], lambda x: np.digitize(x[::5], x)),
    "interp": (REALS, lambda x: np.interp(x, [-1, 0, 2], x[:3], left=9)),
    "isin": (WHOLES, lambda x: np.isin(x[::4], x[1::4], invert=True)),
    "few in many": (WHOLES, lambda x: np.isin(np.arange(20), x)),
    "where": (WHOLES, lambda x: np.maximum.reduce(x, where=x % 7 == 0, initial=-1)),
    "initial": (WHOLES, lambda x: np.bitwise_xor.reduce(x, where=x > 9, initial=5)),
    "logaddexp": (REALS, lambda x: (np.logaddexp.reduce(x), np.logaddexp.accumulate(x))),
    "accumulate past empty blocks": (REALS, lambda x: np.maximum.accumulate(x[N - 3000 :])),
    "var": (TALL, lambda x: np.var(x, 0, where=x > 0, mean=x[:1], correction=1)),
    "cov": (TALL, lambda x: np.cov(x, rowvar=False, aweights=abs(x[:, 0]))),
    "corrcoef": (TALL, lambda x: np.corrcoef(x, x[:, 0] ** 2, rowvar=False)),
    "histogram": (REALS, lambda x: np.histogram(x, 7)),
    "histogram2d": (TALL, lambda x: np.histogram2d(x[:, 0], x[:, 1], (3, 4), density=True)),
}


def check(results, expected):
    for ours, numpys in zip(*map(nests.leaves_of, (results, expected)), strict=True):
        np.testing.assert_allclose(ours.numpy(), numpys, 1e-9, strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_no_rank_gets_the_whole_array(sixteen, name):
    whole, call = CALLS[name]
    x = pdev.shard(whole, sixteen)
    with pdev.profile(sixteen) as report:
        results = call(x)
    assert max(report.peak_bytes) < 0.75 * whole.nbytes
    check(results, call(whole))


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_the_same_calls_on_a_mesh(devices, name):
    whole, call = CALLS[name]
    spec = P(("model", "data")) if whole.ndim == 1 else P("model", "data")
    check(call(pdev.shard(whole, devices("threads", 4, mesh=MESH), spec)), call(whole))


@pytest.mark.slow
@pytest.mark.every_backend
def test_calls_with_steps_of_their_own_on_each_backend(dev):
    for name in ["median", "unique rows", "sorter", "interp", "where", "logaddexp", "histogram2d"]:
        whole, call = CALLS[name]
        check(call(pdev.shard(whole[:4000], dev)), call(whole[:4000]))


@pytest.mark.parametrize("method", METHODS)
def test_each_method_of_quantile(devices, method):
    q = np.arange(41) / 40
    for whole in [REALS[:10], WHOLES[:7], np.array([np.inf, 3, 1, 2])]:
        x = pdev.shard(whole, devices("threads", 3))
        with np.errstate(invalid="ignore"):
            check(np.quantile(x, q, method=method), np.quantile(whole, q, method=method))


def test_strings_and_dates_are_ordered(devices):
    for whole in [WHOLES[:50].astype("U2"), GAPS[:50].astype("M8[D]")]:
        x = pdev.shard(whole, devices("threads", 3))
        ours, numpys = ([np.argsort(a, stable=True), *np.unique_counts(a)] for a in (x, whole))
        for pair in zip(ours, numpys, strict=True):
            np.testing.assert_array_equal(*pair, strict=True)


def test_mistakes_in_large_arguments_are_found(devices):
    x = pdev.shard(REALS, devices("threads", 3))
    for mistake in [
        lambda: np.digitize(x, x),
        lambda: np.partition(x, N),
        lambda: np.searchsorted(x, 0, sorter=np.argsort(x) - 1),
        lambda: np.max(x, where=x > 0),
        lambda: np.histogram(np.where(x > 3, np.nan, x)),
    ]:
        with pytest.raises(ValueError):
            mistake()
