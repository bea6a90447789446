"""Abstract arrays: a shape and a dtype, with no data. NumPy calls on them only work those out."""

from __future__ import annotations

import functools
import math
from typing import Any, NoReturn

import numpy as np

from parallel_device._base import nests
from parallel_device._base.arrays import Array, Shape, Simulated, check_dtype, meta_array, value_of
from parallel_device._base.checks import integer
from parallel_device._base.running import running
from parallel_device._functions.description import Family, Function
from parallel_device._functions.in_place import InPlace, check_fits
from parallel_device._functions.names import by_position
from parallel_device._functions.operand import Operand
from parallel_device._functions.table import describe
from parallel_device._simulator import inference
from parallel_device._simulator.memory import Allocation
from parallel_device._simulator.meter import VirtualMeter, virtual_meter
from parallel_device.errors import FailedPreconditionError, InvalidArgumentError


class Abstract(Operand, InPlace, Simulated):
    __slots__ = ("_allocation", "dtype", "itemsize", "nbytes", "ndim", "shape", "size")

    itemsize: int
    nbytes: int

    def __init__(self, shape: Shape, dtype: Any, allocation: Allocation | None = None) -> None:
        self.shape: Shape = shape
        self.dtype: np.dtype[Any] = dtype
        self.ndim, self.size, self.itemsize = len(shape), math.prod(shape), dtype.itemsize
        self.nbytes = self.size * self.itemsize
        self._allocation = allocation

    def numpy(self) -> NoReturn:
        raise FailedPreconditionError(f"{self!r} has a shape and a dtype, but no values to read.")

    _one_array = numpy

    def setflags(self, write: bool | None = None) -> None:
        pass

    def __setitem__(self, index: Any, value: Any) -> None:
        is_mask = isinstance(index, Abstract) and index.dtype == bool
        target = self if is_mask else self[index]
        np.broadcast_to(meta_array(np.shape(value)), target.shape)
        if meter := virtual_meter():
            meter.charge_copy("setitem", target)

    def __repr__(self) -> str:
        return f"abstract({self.shape}, {self.dtype})"

    def _value(self) -> Abstract:
        return self

    def _adopted(self) -> Abstract:
        return self

    def _update(self, ufunc: np.ufunc, other: Any, references: int) -> Any:
        return self._apply(describe(ufunc), (self, other), {"out": self})

    def _meta_array(self) -> Array:
        return meta_array(self.shape, self.dtype)

    def _apply(self, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        out = kwargs.pop("out", None)
        if kwargs and function.family in (Family.PRODUCT, Family.PICK, Family.JOIN):
            args, kwargs = by_position(function.canonical, args, kwargs)
        out = out[0] if isinstance(out, tuple) else out
        args, arrays = inference.with_arrays_for_lists(function, args), []
        for leaf in nests.flatten_arguments(args, kwargs)[0]:
            if isinstance(leaf, (Abstract, np.ndarray)):
                arrays.append(leaf)
            elif isinstance(leaf, Operand) and running.context is not None:
                values = nests.map_leaves(value_of, (args, {**kwargs, "out": out}))
                return self._apply(function, *values)
            elif hasattr(type(leaf), "__array_ufunc__"):
                return NotImplemented  # A tensor or a traced value, which knows what to do with us.
        if function.canonical is np.ufunc.at and not isinstance(args[0], Abstract):
            self.numpy()
        result, is_view = inference.infer(function, args, kwargs)
        if is_view:
            return nests.map_leaves(functools.partial(_view_of, arrays[0]), result)
        is_checked = type(function.call) is np.ufunc and "casting" not in kwargs
        if is_checked and isinstance(out, Abstract):
            check_fits(function.name, result[0] if type(result) is tuple else result, out)
        meter = virtual_meter()
        made = [
            out if isinstance(out, Abstract) else allocate_abstract(like.shape, like.dtype, meter)
            for like in (result if type(result) is tuple else [result])
        ]
        if meter is not None:
            meter.charge_call(function, args, arrays, made)
        return tuple(made) if type(result) is tuple else made[0]


def abstract(shape: Any, dtype: Any = np.float32) -> Any:
    """An array with no data, for a simulator. It works like any other until you ask for a value."""
    lengths = shape if isinstance(shape, tuple | list) else [shape]
    shape = tuple(integer(length, "Each length in shape", at_least=0) for length in lengths)
    dtype = check_dtype(dtype) or np.dtype(float)
    if math.prod(shape) * dtype.itemsize >= 2**63:
        raise InvalidArgumentError(f"An array of shape {shape} would pass 2**63 bytes.")
    return allocate_abstract(shape, dtype, virtual_meter())


def allocate_abstract(shape: Shape, dtype: Any, meter: VirtualMeter | None) -> Abstract:
    """Make an abstract array that takes the memory of the meter's rank, if there is one."""
    array = Abstract(shape, dtype)
    if meter is not None:
        array._allocation = meter.allocate(array)
    return array


def _view_of(source: Any, like: Any) -> Any:
    if not isinstance(like, np.ndarray | np.generic):
        return like
    return Abstract(like.shape, like.dtype, getattr(source, "_allocation", None))
