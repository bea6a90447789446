"""Which arguments our code for a NumPy function may be given.

Code gets those that its signature names. Through `*args` and `**kwargs` it gets only those listed
here, which it was written for. So one that a later NumPy adds never reaches code that would drop
it: the call takes another way, and in the end NumPy answers it, or it is refused.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
from numpy import fft, linalg
from numpy.lib.stride_tricks import sliding_window_view

from parallel_device._functions.names import signature_of

_known: dict[object, frozenset[str]] = {}


def _row(options: str, *functions: object) -> None:
    """The optional parameters of these functions, and of the methods that stand for them."""
    _known.update(dict.fromkeys(functions, frozenset(options.split())))


_OF_UFUNCS = "out where casting order dtype subok signature"
_OF_REDUCTIONS = "axis dtype out keepdims initial where"
_OF_TEXT = "max_line_width precision suppress_small"
# Any other keyword of these is for the user's own function.
_PASS_ON = np.apply_along_axis, np.fromfunction

# fmt: off
_row(f"{_OF_UFUNCS} axes axis keepdims", np.ufunc)
_row(_OF_UFUNCS, np.ufunc.outer)
_row(f"{_OF_UFUNCS} a_min a_max min max", np.clip)
_row("out", np.dot, np.fix, np.isneginf, np.isposinf, np.outer)
_row("decimals out", np.round)
_row("deg", np.angle)
_row("x y", np.where)
_row("rtol atol equal_nan", np.allclose, np.isclose)
_row("copy nan posinf neginf", np.nan_to_num)
_row("dtype order subok shape device", np.empty_like, np.full_like, np.ones_like, np.zeros_like)
_row("dtype order subok copy ndmin ndmax like device", np.array, np.asanyarray, np.asarray,
     np.ascontiguousarray, np.copy)
_row("order casting subok copy device", np.astype)
_row("start stop step dtype like device", np.arange)
_row("dtype like", np.fromfunction)
_row("copy sparse indexing", np.meshgrid)
_row("axes", np.transpose)
_row("start", np.rollaxis)
_row("axis", np.size, np.squeeze)
_row("order copy", np.ndarray.flatten, np.ravel, np.reshape)
_row("subok", np.broadcast_arrays)
_row("offset axis1 axis2", np.diagonal, linalg.diagonal)
_row("axis subok writeable", sliding_window_view)
_row(_OF_REDUCTIONS, np.all, np.any, np.argmax, np.argmin, np.max, np.mean, np.min, np.nanmax,
     np.nanmin, np.nanprod, np.nansum, np.prod, np.sum, np.ufunc.reduce)
_row(f"{_OF_REDUCTIONS} ddof mean correction", np.std, np.var)
_row("axis out overwrite_input keepdims", np.median)
_row("ord axis keepdims", linalg.norm)
_row("axis dtype out", np.cumprod, np.cumsum)
_row("axis kind order stable descending", np.argsort, np.sort)
_row("axis kind order", np.argpartition, np.partition)
_row("side sorter", np.searchsorted)
_row("axis out mode", np.take)
_row("left right period", np.interp)
_row("n axis prepend append", np.diff)
_row("axis edge_order", np.gradient)
_row("discont axis period", np.unwrap)
_row("axis count bitorder", np.packbits, np.unpackbits)
_row("axis out dtype casting", np.concatenate, np.hstack, np.stack, np.vstack)
_row("mode constant_values end_values reflect_type stat_length", np.pad)
_row("out optimize dtype order casting", np.einsum)
_row("n axis norm out", fft.fft, fft.ifft, fft.irfft, fft.rfft)
_row("s axes norm out", fft.fft2, fft.fftn, fft.ifft2, fft.ifftn, fft.irfft2, fft.irfftn,
     fft.rfft2, fft.rfftn)
_row("upper", linalg.cholesky)
_row("UPLO", linalg.eigh, linalg.eigvalsh)
_row("p", linalg.cond)
_row("rcond hermitian rtol", linalg.pinv)
_row("casting", np.can_cast)
_row("max_work", np.may_share_memory, np.shares_memory)
_row("mmap_mode allow_pickle fix_imports encoding max_header_size", np.load, np.save)
_row(_OF_TEXT, np.array_repr, np.array_str)
_row(f"{_OF_TEXT} separator prefix suffix formatter threshold edgeitems sign floatmode legacy",
     np.array2string)
# fmt: on


def unknown_options(fn: Any, count: int, keywords: Collection[str]) -> list[str]:
    """The optional arguments that are not listed, in a call with `count` positional ones."""
    if isinstance(fn, np.ufunc):
        return [name for name in keywords if name not in _known[np.ufunc]]
    if str(getattr(fn, "__module__", "")).startswith("scipy."):
        return []  # Its special functions are elementwise, and each block gets all the arguments.
    parameters: list[inspect.Parameter] = []
    with contextlib.suppress(TypeError, ValueError):  # It has no signature.
        parameters = [p for p in signature_of(fn).parameters.values() if not _is_open(p)]
    if fn in _PASS_ON:
        keywords = [p.name for p in parameters if p.name in keywords]
    by_place = [p.name for p in parameters if p.kind is not p.KEYWORD_ONLY][:count]
    known = {p.name for p in parameters if p.default is p.empty}.union(_known.get(fn, ()))
    return [name for name in (*by_place, *keywords) if name not in known]


@functools.lru_cache(maxsize=4096)
def can_take(
    code: Callable[..., Any], fn: Any, count: int, keywords: tuple[str, ...], leading: int = 0
) -> bool:
    """Whether `code` can take such a call of `fn`, after `leading` arguments of our own."""
    signature = signature_of(code)
    try:
        signature.bind(*range(leading + count), **dict.fromkeys(keywords))
    except TypeError:
        return False
    named = [p.name for p in signature.parameters.values() if not _is_open(p)]
    is_closed = len(named) == len(signature.parameters)
    return is_closed or set(named).issuperset(unknown_options(fn, count, keywords))


def _is_open(parameter: inspect.Parameter) -> bool:
    return parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
