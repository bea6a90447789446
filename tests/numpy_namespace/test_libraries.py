"""scikit-learn, SciPy, xarray and einops give NumPy's values, on arrays that stay split."""

import contextlib

import numpy
import pytest
import sklearn
import xarray
from libraries import COPIED, EINOPS, NAMES, SCIPY, SKLEARN, XARRAY, samples

import parallel_device as pdev
import parallel_device.numpy as np
from parallel_device.errors import GatherWarning

ROWS = 300
LEAST = 2000  # Split from here up are the arrays with an element for each row, and few others.
ARRAYS = samples(ROWS)

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore", "error::parallel_device.errors.GatherWarning"),
]


@pytest.fixture(autouse=True)
def dispatching(monkeypatch):
    monkeypatch.setattr("parallel_device.numpy._gathering.QUIET_BYTES", LEAST)
    monkeypatch.setenv("SCIPY_ARRAY_API", "1")
    with sklearn.config_context(array_api_dispatch=True):
        yield


def arrays_in(result):
    if hasattr(result, "pvalue"):
        result = result.statistic, result.pvalue
    if isinstance(result, tuple | list):
        return [array for item in result for array in arrays_in(item)]
    result = result.data if isinstance(result, xarray.DataArray) else result
    return [result.numpy() if hasattr(result, "numpy") else numpy.asarray(result)]


def check(line, dev, least=LEAST, is_default=True):
    wanted = eval(line, NAMES | {name: array.copy() for name, array in ARRAYS.items()})
    with pdev.default_device(dev, min_shard_bytes=least):
        ours = {name: np.asarray(array) for name, array in ARRAYS.items()}
    with (
        pdev.default_device(dev, min_shard_bytes=least) if is_default else contextlib.nullcontext()
    ):
        got = eval(line, NAMES | ours)
    for pair in zip(arrays_in(got), arrays_in(wanted), strict=True):
        numpy.testing.assert_allclose(*pair, 1e-6, 1e-8, strict=True)


@pytest.mark.parametrize("line", SKLEARN + SCIPY + XARRAY + EINOPS)
def test_a_call_gives_numpys_values_with_no_gather(devices, line):
    check(line, devices("threads", 2))


@pytest.mark.parametrize("line", COPIED)
def test_a_library_that_takes_a_host_copy_is_named(devices, line):
    with pytest.warns(GatherWarning, match=COPIED[line]):
        check(line, devices("threads", 2))


@pytest.mark.parametrize("is_default", [True, False])
def test_with_every_array_split_and_on_a_device_that_is_not_the_default(devices, is_default):
    line = "RidgeCV().fit(X, y).predict(X), PCA(2).fit_transform(X), stats.pearsonr(y, z)"
    check(line, devices("threads", 3), 0, is_default)


@pytest.mark.every_backend
def test_on_every_backend(dev):
    check("Ridge(solver='svd').fit(X, y).coef_, special.erf(y), special.zeta(w + 1)", dev)
    check("fft.rfft(y)", dev)


def test_a_program_still_gets_numpys_scalars_once_a_library_has_had_arrays(splitting):
    x = np.arange(9.0)
    assert NAMES["stats"].sem(x).__array_namespace__() is np
    scalars = x[1], x.sum(), np.mean(x), x @ x, np.sqrt(x.max()), next(iter(x))
    assert set(map(type, scalars)) == {numpy.float64}


@pytest.mark.parametrize("least", [0, LEAST])
def test_what_the_standard_adds_to_numpy(devices, least):
    with pdev.default_device(devices("threads", 3), min_shard_bytes=least):
        x = np.asarray([[7, 300, 7, 1, 300]], "uint16")
        assert np.sort(x, descending=True).tolist() == [[300, 300, 7, 7, 1]]
        assert np.argsort(x, descending=True, stable=True).tolist() == [[1, 4, 0, 2, 3]]
        assert np.argsort(x, None, descending=True, stable=True).tolist() == [1, 4, 0, 2, 3]
        assert np.clip(x, 8).tolist() == [[8, 300, 8, 8, 300]]
        assert np.unique_values(x).tolist() == [1, 7, 300]
