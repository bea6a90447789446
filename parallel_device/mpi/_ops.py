"""Reduction operations, on buffers and on objects. All apply in rank order."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from parallel_device._base.arrays import Array
from parallel_device.errors import InvalidArgumentError
from parallel_device.mpi import _buffers
from parallel_device.mpi._constants import ERR_OP
from parallel_device.mpi._datatypes import datatype_of
from parallel_device.mpi._errors import BadBuffer, failure, located
from parallel_device.mpi._memory import buffer
from parallel_device.mpi._opaque import Opaque, handle_on, predefine
from parallel_device.mpi._typemaps import Scattered, Typemap


class _Predefined(NamedTuple):
    on_objects: Callable[[Any, Any], Any]
    on_arrays: Callable[[Any, Any], Any] | None = None
    kinds: str = ""  # Of the dtypes that it takes.
    ours: str = ""  # Its name among our own collectives' ops.


class _UsersOp:
    def __init__(self, function: Callable[[Any, Any, Any], Any], is_commutative: bool) -> None:
        self.function, self.is_commutative = function, is_commutative


class Op(Opaque, keyword="op"):
    _target: str | _UsersOp | None  # A predefined one has its name.

    @classmethod
    def Create(cls, function: Callable[[Any, Any, Any], Any], commute: bool = False) -> Self:
        """`function(a, b, datatype)` leaves `a op b` in `b`; for objects, it returns that."""
        return handle_on(cls, _UsersOp(function, bool(commute)))

    def Free(self) -> None:
        if self.is_predefined:
            raise failure(ERR_OP, f"{self} cannot be freed.")
        self._target = None

    def Is_commutative(self) -> bool:
        if isinstance(self._target, _UsersOp):
            return self._target.is_commutative
        return self._target not in ("REPLACE", "NO_OP")

    is_commutative = property(Is_commutative)

    @property
    def is_predefined(self) -> bool:
        return not isinstance(self._target, _UsersOp)

    def Reduce_local(self, inbuf: Any, inoutbuf: Any) -> None:
        (a, typemap), (b, other) = _buffers.one(inbuf, False), _buffers.one(inoutbuf, True)
        if a.size != b.size or typemap is not other:
            raise BadBuffer(located("The buffers need the same count and datatype."))
        _buffers.write(fold_buffers(check_op(self, typemap), [a, _buffers.packed(b)], typemap), b)

    def __call__(self, x: Any, y: Any) -> Any:
        if type(target := self._target) is str:
            return _TABLE[target].on_objects(x, y)
        if not isinstance(target, _UsersOp):
            raise InvalidArgumentError(located("The op is null."))
        return target.function(x, y, None)

    def __repr__(self) -> str:
        return f"MPI.{self._target or 'OP_NULL'}" if self.is_predefined else "a user's op"

    def _reduce_target(self) -> tuple[Any, ...]:
        return handle_on, (type(self), self._target)


def _with_location(is_better: Callable[[Any, Any], Any]) -> _Predefined:
    """An op on pairs of a value and its place. Between equal values the lower place wins."""

    def second_wins(value: Any, place: Any, other: Any, other_place: Any) -> Any:
        return is_better(other, value) | ((other == value) & (other_place < place))

    def on_objects(x: Any, y: Any) -> Any:
        is_second = is_better(y[0], x[0]) or (not is_better(x[0], y[0]) and y[1] < x[1])
        return tuple(y if is_second else x)

    def on_arrays(a: Array, b: Array) -> Array:
        return np.where(second_wins(a["f0"], a["f1"], b["f0"], b["f1"]), b, a)

    return _Predefined(on_objects, on_arrays, "V")


_TABLE = {
    "SUM": _Predefined(operator.add, np.add, "biufc", "sum"),
    "PROD": _Predefined(operator.mul, np.multiply, "biufc", "prod"),
    "MAX": _Predefined(max, np.maximum, "biuf", "max"),
    "MIN": _Predefined(min, np.minimum, "biuf", "min"),
    "LAND": _Predefined(lambda x, y: bool(x and y), np.logical_and, "biuf"),
    "LOR": _Predefined(lambda x, y: bool(x or y), np.logical_or, "biuf"),
    "LXOR": _Predefined(lambda x, y: bool(x) != bool(y), np.logical_xor, "biuf"),
    "BAND": _Predefined(operator.and_, np.bitwise_and, "biu"),
    "BOR": _Predefined(operator.or_, np.bitwise_or, "biu"),
    "BXOR": _Predefined(operator.xor, np.bitwise_xor, "biu"),
    "MAXLOC": _with_location(operator.gt),
    "MINLOC": _with_location(operator.lt),
    "REPLACE": _Predefined(lambda x, y: y),
    "NO_OP": _Predefined(lambda x, y: x),
}
PREDEFINED = {name: predefine(name, Op, name) for name in _TABLE}
PREDEFINED["OP_NULL"] = predefine("OP_NULL", Op)
SUM = PREDEFINED["SUM"]


def check_op(op: Any, typemap: Typemap) -> Op:
    """Check that `op` applies. A user's op is copied, since they may free it during the call."""
    if not isinstance(op, Op):
        raise TypeError(located(f"Expected an MPI.Op, but got {op!r}."))
    if type(target := op._target) is _UsersOp:
        return handle_on(Op, target)
    kinds = _TABLE[target].kinds if type(target) is str and typemap.dtype is not None else ""
    if number_dtype(typemap).kind not in kinds:
        raise failure(ERR_OP, f"{op} does not apply to {typemap}.")
    return op


def our_name(op: Op) -> str:
    return _TABLE[op._target].ours if type(op._target) is str else ""


def number_dtype(typemap: Typemap) -> np.dtype[Any]:
    """The dtype that ops see. Characters, and elements of several kinds, count as bytes."""
    dtype = typemap.dtype
    return np.dtype(np.int8) if dtype is None or dtype.kind == "S" else dtype


def fold_buffers(op: Op, parts: Sequence[Array], typemap: Typemap) -> Array:
    """Combine the packed `parts` in order, and return the result as new packed bytes."""
    if isinstance(op._target, _UsersOp):
        return _fold_by(op._target.function, parts, typemap)
    dtype, on_arrays = number_dtype(typemap), _TABLE[str(op._target)].on_arrays
    assert on_arrays is not None
    total = functools.reduce(on_arrays, [part.view(dtype) for part in parts])
    return np.array(total, dtype).view(np.uint8)


def _fold_by(function: Callable[..., Any], parts: Sequence[Array], typemap: Typemap) -> Array:
    """Fold with a user's function, which expects its operands laid out with their gaps."""
    if not (count := typemap.count_in(parts[-1].size)):
        return parts[-1].copy()
    low, high = typemap.reach(count)
    origin, length = max(-low, 0), max(high, count * typemap.extent)

    def lay_out(part: Array) -> tuple[buffer, Scattered]:
        memory = np.zeros(origin + length, np.uint8)
        (room := Scattered(memory, origin, count, typemap)).fill(part)
        return buffer(memory[origin:]), room

    total, room = lay_out(parts[-1])
    for part in parts[-2::-1]:
        function(lay_out(part)[0], total, datatype_of(typemap))
    return total.view(np.ndarray) if typemap.is_dense else room.copy()
