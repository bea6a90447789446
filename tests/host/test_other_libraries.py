"""Other libraries take a host array for what it is, and read a split one rightly or refuse it."""

import contextlib

import numpy
import pytest

import parallel_device as pdev
import parallel_device.numpy as np

pytestmark = pytest.mark.slow


@pytest.fixture(params=["no device", "small", "split"])
def kind(request, devices):
    least = {"small": 2**22, "split": 0}.get(request.param)
    dev, place = devices("threads", 2), contextlib.nullcontext()
    with place if least is None else pdev.default_device(dev, min_shard_bytes=least):
        yield request.param


def test_a_write_by_another_library_arrives_or_is_refused(kind):
    from scipy import ndimage

    out = np.zeros(4)
    refusal = pytest.raises((ValueError, TypeError, RuntimeError))
    with refusal if kind == "split" else contextlib.nullcontext():
        ndimage.maximum_filter1d(np.arange(4.0), 3, output=out)
    assert out.tolist() == ([0] * 4 if kind == "split" else [1, 2, 3, 3])


def test_strides_fit_the_memory_that_a_library_gets(kind):
    column = np.arange(12.0).reshape(3, 2, 2).T[1]
    strided = numpy.lib.stride_tricks.as_strided(column, column.shape, column.strides)
    assert strided.tolist() == column.tolist() and bytes(column) == strided.tobytes()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_pandas_takes_a_mask_for_a_mask(kind):
    import pandas

    series, mask = pandas.Series([5, 6, 7, 8]), np.arange(4) % 2 == 1
    assert series.iloc[mask].tolist() == series[mask].tolist() == [6, 8]
    assert pandas.Series(mask).tolist() == [False, True] * 2


def test_matplotlib_takes_columns_for_data_sets(kind):
    from matplotlib.figure import Figure

    assert len(Figure().add_subplot().boxplot(np.ones((5, 2)))["boxes"]) == 2


def test_numba_takes_the_arrays_and_the_module():
    import numba

    @numba.njit
    def fill(x):
        np.random.seed(1)
        x[:] = np.sqrt(np.arange(len(x))) + np.linalg.norm(np.ones(4)) + 0 * np.random.rand()

    fill(x := np.zeros(2))
    assert x.tolist() == [2, 3]


def test_numba_refuses_a_split_array_and_says_what_to_do(splitting):
    import numba

    with pytest.raises(numba.TypingError, match=r"split array.*Pass x\.numpy\(\)"):
        numba.njit(lambda x: x[0])(np.ones(4))


def test_autograd_differentiates_by_a_host_array():
    import autograd

    assert autograd.grad(lambda x: (x * x).sum())(np.arange(3.0)).tolist() == [0, 2, 4]


def test_scikit_learn_with_dispatch_on_sees_numpys_arrays(monkeypatch):
    import sklearn
    from sklearn.linear_model import LinearRegression, Ridge

    monkeypatch.setenv("SCIPY_ARRAY_API", "1")
    x = np.random.default_rng(0).random((50, 2))
    with sklearn.config_context(array_api_dispatch=True):
        for model in LinearRegression(), Ridge(1e-9, solver="svd"):
            assert model.fit(x, x @ [1, 2]).coef_ == pytest.approx([1, 2])
