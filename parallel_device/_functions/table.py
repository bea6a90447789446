"""The one table of NumPy's functions. Eager ops, the queue, sharding and the simulator read it.

To teach them all a function, add it to the row of its family. One that is missing still runs on
tensors and replicated arrays, as a pure function of no family whose outputs cannot be counted.
"""

import dataclasses
import operator
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from numpy import fft, linalg

from parallel_device._functions.description import Family, Function
from parallel_device._functions.names import is_ufunc_method, name_of, numpy_function

_table: dict[Any, Function] = {}


def _row(
    family: Family, *functions: Callable[..., Any], outputs: int | None = 1, mutates: bool = False
) -> None:
    _table.update({f: Function(name_of(f), f, f, family, outputs, mutates) for f in functions})


# fmt: off
_row(Family.ELEMENTWISE, np.angle, np.clip, np.fix, np.full_like, np.imag, np.isclose, np.iscomplex,
     np.isneginf, np.isposinf, np.isreal, np.nan_to_num, np.round, np.sinc, np.where)
_row(Family.CONVERSION, np.astype, np.copy, np.empty_like, np.ones_like, np.zeros_like)
_row(Family.TRANSPOSE, np.matrix_transpose, np.moveaxis, np.rollaxis, np.swapaxes, np.transpose)
_row(Family.RESHAPE, np.expand_dims, np.ndarray.flatten, np.ravel, np.reshape, np.squeeze)
_row(Family.RESHAPE, np.atleast_1d, np.atleast_2d, outputs=None)
_row(Family.VIEW, np.broadcast_to, np.diagonal, np.flip, np.ndarray.view, np.real,
     np.fliplr, np.flipud, np.rot90, linalg.matrix_transpose)
_row(Family.VIEW, np.array_split, np.split, np.dsplit, np.hsplit, np.vsplit, np.unstack,
     np.broadcast_arrays, outputs=None)
_row(Family.REDUCTION, np.all, np.any, np.argmax, np.argmin, np.count_nonzero, np.max, np.mean,
     np.median, np.min, np.nanargmax, np.nanargmin, np.nanmax, np.nanmean, np.nanmedian, np.nanmin,
     np.nanprod, np.nanstd, np.nansum, np.nanvar, np.prod, np.ptp, np.std, np.sum, np.var,
     np.ufunc.reduce, linalg.norm)
_row(Family.SCAN, np.cumprod, np.cumsum, np.nancumprod, np.nancumsum)
_row(Family.SORT, np.argsort, np.sort)
_row(Family.ALONG_AXIS, np.argpartition, np.cumulative_prod, np.cumulative_sum, np.delete,
     np.nanpercentile, np.nanquantile, np.packbits, np.partition, np.percentile, np.quantile,
     np.trapezoid, np.ufunc.accumulate, np.unpackbits, np.unwrap)
_row(Family.ALONG_AXIS, np.average, np.gradient, outputs=None)
_row(Family.FOURIER, fft.fft, fft.fft2, fft.fftn, fft.fftshift, fft.hfft, fft.ifft, fft.ifft2,
     fft.ifftn, fft.ifftshift, fft.ihfft, fft.irfft, fft.irfft2, fft.irfftn, fft.rfft, fft.rfft2,
     fft.rfftn)
_row(Family.JOIN, np.concatenate, np.hstack, np.repeat, np.stack, np.tile, np.vstack)
_row(Family.PICK, np.take, np.take_along_axis, operator.getitem)
_row(Family.PRODUCT, np.dot, np.einsum, np.inner, np.matmul, np.outer, np.tensordot)
_row(Family.LINALG, linalg.cholesky, linalg.cond, linalg.det, linalg.eigvals, linalg.eigvalsh,
     linalg.inv, linalg.matrix_power, linalg.matrix_rank, linalg.multi_dot, linalg.pinv,
     linalg.solve, linalg.svdvals, linalg.tensorinv, linalg.tensorsolve)
_row(Family.LINALG, linalg.eig, linalg.eigh, linalg.lstsq, linalg.qr, linalg.slogdet, linalg.svd,
     outputs=None)
_row(Family.SHAPE_QUERY, np.ndim, np.shape, outputs=None)
_row(Family.DTYPE_QUERY, np.can_cast, np.common_type, np.iscomplexobj, np.isrealobj, np.result_type,
     outputs=None)
_row(Family.EXPORT, np.array2string, np.save, np.savetxt, np.savez, np.savez_compressed,
     outputs=None)
_row(Family.OTHER, np.allclose, np.append, np.array_equal, np.choose, np.column_stack, np.compress,
     np.convolve, np.cross, np.diag, np.diff, np.insert, np.isin, np.kron, np.pad, np.roll,
     np.searchsorted, np.trace, np.tril, np.triu, np.ufunc.outer, np.ufunc.reduceat, np.vdot)
_row(Family.OTHER, np.copyto, np.fill_diagonal, np.place, np.put, np.put_along_axis, np.putmask,
     np.ufunc.at, outputs=0, mutates=True)
_ALIASES: dict[Any, Any] = {np.amax: np.max, np.amin: np.min, np.around: np.round,
    linalg.matmul: np.matmul, linalg.tensordot: np.tensordot, linalg.vecdot: np.vecdot}
# fmt: on

_WHERE_TRUE = Function("where", np.where, np.nonzero)
_by_name = {function.name: function for function in _table.values()}


def describe(fn: Any, arguments: int | None = None) -> Function:
    """What is known of `fn`, when it is called with that many arguments."""
    if fn is np.where and arguments == 1:
        return _WHERE_TRUE
    if type(fn).__hash__ is not None and (known := _table.get(fn)):
        return known
    if isinstance(fn, np.ufunc):
        family = Family.OTHER if fn.signature else Family.ELEMENTWISE
        return Function(fn.__name__, fn, fn, family, fn.nout)
    if is_ufunc_method(fn):
        method = _table[getattr(np.ufunc, fn.__name__)].via(fn, name_of(fn))
        return dataclasses.replace(method, outputs=method.outputs and fn.__self__.nout)
    return Function(name_of(fn), fn, fn if isinstance(fn, Hashable) else None)


def describe_named(name: str, arguments: int) -> Function | None:
    """Describe the function of a name such as "linalg.norm", even if a mock has wrapped it."""
    if (fn := numpy_function(name)) is None:
        return None
    return describe(_by_name[name].call if name in _by_name else fn, arguments).via(fn)


_table |= {fn: describe(fn) for fn in vars(np).values() if isinstance(fn, np.ufunc)}
_table |= {alias: _table[fn].via(alias, name_of(alias)) for alias, fn in _ALIASES.items()}
