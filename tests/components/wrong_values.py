"""Where CuPy, by its source, silently gives other values than NumPy. These take NumPy's arrays.

Where a GPU may give any of several answers, they give one that is not NumPy's.
"""

import functools

import numpy as np

# Their kernels compare or add singles, and are compiled with -ftz=true.
_FLUSHING = """all any argwhere count_nonzero cumprod cumsum diff flatnonzero max mean min nonzero
prod searchsorted sum unique""".split()  # noqa: SIM905


def _flush(x):
    if not isinstance(x, np.ndarray | np.generic) or x.dtype != np.float32:
        return x
    return np.where(abs(x) < np.finfo(x.dtype).smallest_normal, np.float32(0), x)


def _flushing(fn, *args, **kwargs):
    result = fn(*map(_flush, args), **kwargs)
    return result if "out" in kwargs else _flush(result)


def _floor_divide(a, b, **options):
    is_float = np.result_type(a, b).kind == "f"
    return np.floor(np.divide(a, b), **options) if is_float else np.floor_divide(a, b, **options)


def of_ufunc(ufunc, method):
    fn = getattr(ufunc, method)
    if method == "at":
        return fn
    is_floor = ufunc is np.floor_divide and method == "__call__"
    return functools.partial(_flushing, _floor_divide if is_floor else fn)


def _astype(x, dtype, order="K", casting=None, subok=None, copy=True):
    if casting is not None:
        raise TypeError("casting is not supported yet")
    if x.dtype.kind == "f" and np.dtype(dtype).kind in "iu":  # It saturates.
        x = np.asarray(np.clip(np.nan_to_num(x), np.iinfo(dtype).min, np.iinfo(dtype).max))
    return (x if x.dtype == dtype else _flush(x)).astype(dtype, order, copy=copy)


def _position(fn, x, axis=None, **options):
    """Of several NaNs, the last."""
    if x.dtype.kind != "f" or axis is not None or not np.isnan(x).any():
        return fn(_flush(x), axis, **options)
    return np.flatnonzero(np.isnan(x))[-1]


def _histogram(x, bins=10, range=None, density=False, weights=None):
    """Given the edges, it counts NaN in the first bin. Sums of weights are doubles."""
    x = np.where(np.isnan(x), bins[0], x) if np.ndim(bins) else x
    weights = None if weights is None else weights.astype(np.result_type(weights, np.int64))
    return np.histogram(_flush(x), bins, range, density, weights)


def _sort(fn, a, axis=-1, kind=None):
    if kind not in (None, "stable"):
        raise ValueError("kind can only be None or 'stable'")
    return fn(a, axis, "stable")


def _irfft(a, n=None, axis=-1, norm=None):
    """cuFFT promises nothing unless the first coefficient is real."""
    return np.fft.irfft(a, n, axis, norm) + np.take(a, [0], axis).imag


def _solve(a, b):
    """cuSOLVER's status is not looked at."""
    try:
        return np.linalg.solve(a, b)
    except np.linalg.LinAlgError:
        return np.full(b.shape, np.nan)


def setitem(x, index, value):
    is_view = not any(isinstance(item, np.ndarray) for item in index)
    if isinstance(value, np.ndarray) and np.shares_memory(target := x[index], value):
        is_same = is_view and target.__array_interface__ == value.__array_interface__
        value = value if is_same else np.zeros_like(value)  # The copy races with itself.
    x[index] = value + 0 if type(value) in (float, np.float32, np.float64) else value


_OWN = {np.histogram: _histogram, np.fft.irfft: _irfft, np.linalg.solve: _solve, np.astype: _astype}
_OWN |= {fn: functools.partial(_position, fn) for fn in (np.argmax, np.argmin)}
_OWN |= {fn: functools.partial(_sort, fn) for fn in (np.sort, np.argsort)}
_OWN |= {getattr(np, name): functools.partial(_flushing, getattr(np, name)) for name in _FLUSHING}


def of_function(fn):
    return _OWN.get(fn, fn)


def of_method(name):
    function = None if name == "sort" else getattr(np, name, None)
    return _OWN.get(function, getattr(np.ndarray, name))
