"""The face of a NumPy array, for things that stand for one: tensors and variables.

Every operator, method and NumPy function ends in `_apply(function, args, kwargs)`.
"""

from __future__ import annotations

import abc
import functools
import math
import operator
from collections.abc import Callable, Collection, Iterator
from typing import Any, NoReturn, Self, cast

import numpy as np

from parallel_device._base import nests
from parallel_device._base.arrays import Array, Proxy, value_of
from parallel_device._functions.description import Family, Function
from parallel_device._functions.names import signature_of
from parallel_device._functions.table import describe
from parallel_device.errors import InvalidArgumentError

Method = Callable[..., Any]

_GETITEM = describe(operator.getitem)


def _unary(ufunc: np.ufunc) -> Method:
    function = describe(ufunc)
    return lambda self: self._apply(function, (self,), {})


def _both_ways(ufunc: np.ufunc, call: Method | None = None) -> tuple[Method, Method]:
    """Make an operator and its reflection. `call` is given where NumPy does more than the ufunc."""
    function = describe(ufunc).via(call or ufunc)

    def method(self: Operand, other: Any) -> Any:
        if getattr(other, "__array_ufunc__", True) is None:
            return NotImplemented
        return self._apply(function, (self, other), {})

    return method, lambda self, other: self._apply(function, (other, self), {})


def _binary(ufunc: np.ufunc, call: Method | None = None) -> Method:
    return _both_ways(ufunc, call)[0]


def _call_method(name: str, value: Any, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(value, name)(*args, **kwargs)


def _method(name: str) -> Method:
    like = describe(getattr(np, name, None) or getattr(np.ndarray, name))
    function = like.via(functools.partial(_call_method, name), name)
    return lambda self, /, *args, **kwargs: self._apply(function, (self, *args), kwargs)


def _attribute(name: str, like: Method) -> Any:
    function = describe(like).via(operator.attrgetter(name))
    return property(lambda self: self._apply(function, (self,), {}))


def _mutator(name: str) -> Method:
    return lambda self, /, *args, **kwargs: refuse_mutation(name)


def refuse_mutation(what: str) -> NoReturn:
    raise InvalidArgumentError(
        f"{what} would change an array in place, but tensors are immutable and their inputs "
        f"read-only. Use the result of an op instead, or a Variable and its assign."
    )


def check_pure(function: Function, kwargs: dict[str, Any]) -> None:
    if kwargs.get("out") is not None:
        refuse_mutation(f"{function.name} with out=")
    if function.mutates:
        refuse_mutation(function.name)


def apply_to_values(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Make a call inside a step, where it is plain NumPy on this rank's arrays."""
    if function.canonical is np.ufunc.at and isinstance(args[0], Operand):
        refuse_mutation("ufunc.at")  # It writes even to a read-only array.
    args, kwargs = nests.map_leaves(value_of, (args, kwargs))
    return function.call(*args, **kwargs)


def leave_to(operand: Operand, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    """Let another kind of operand deal with a call."""
    return operand._apply(function, args, kwargs)  # noqa: SLF001


class Operand(Proxy):
    __slots__ = ()

    def _apply(self, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def numpy(self) -> Array:
        raise NotImplementedError

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        fn = ufunc if method == "__call__" else getattr(ufunc, method)
        return self._apply(describe(fn), args, kwargs)

    def __array_function__(
        self, fn: Method, types: Collection[type], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        function = describe(fn, len(args))
        if function.family is Family.SHAPE_QUERY:
            return getattr(self, fn.__name__)
        if function.family in (Family.DTYPE_QUERY, Family.EXPORT):
            convert = np.asarray if function.family is Family.EXPORT else _with_same_dtype
            values = dict(zip(kwargs, _each_operand(kwargs.values(), convert), strict=True))
            return fn(*_each_operand(args, convert), **values)
        if not args:  # As in np.sum(a=x).
            bound = signature_of(fn).bind(**kwargs)
            args, kwargs = bound.args, bound.kwargs
        return self._apply(function, args, kwargs)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._one_array(), dtype, copy=copy)

    def _one_array(self) -> Array:
        value = self._value()
        array: Array = value.numpy() if isinstance(value, Operand) else value
        return array

    def __bool__(self) -> bool:
        return bool(self._one_array())

    def __int__(self) -> int:
        return int(self._one_array())

    def __float__(self) -> float:
        return float(self._one_array())

    def __complex__(self) -> complex:
        return complex(self._one_array())

    def __round__(self, ndigits: int | None = None) -> Any:
        scalar: Any = self._one_array()[()]
        return round(scalar, ndigits)

    def __index__(self) -> int:
        return operator.index(self._one_array())

    def __format__(self, spec: str) -> str:
        return format(self._one_array(), spec) if spec else str(self)

    def __contains__(self, value: Any) -> bool:
        return bool((self == value).any())

    def item(self, *index: Any) -> Any:
        return self._one_array().item(*index)

    def tobytes(self, order: Any = "C") -> bytes:
        return self._one_array().tobytes(order)

    @property
    def itemsize(self) -> int:
        return int(cast(Any, self).dtype.itemsize)

    @property
    def nbytes(self) -> Any:
        size = cast(Any, self).size
        return None if size is None else size * self.itemsize

    def tolist(self) -> Any:
        return self._one_array().tolist()

    def __len__(self) -> int:
        shape = self._value().shape
        if not shape:
            raise TypeError("len() of a 0-d value")
        if shape[0] is None:
            raise InvalidArgumentError("The components differ in length; see .shapes.")
        return int(shape[0])

    def __iter__(self) -> Iterator[Any]:
        value = self._value()
        return (value[index] for index in range(len(value)))

    def __getitem__(self, index: Any) -> Any:
        return self._apply(_GETITEM, (self, index), {})

    def __hash__(self) -> int:
        return id(self)

    __add__, __radd__ = _both_ways(np.add)
    __sub__, __rsub__ = _both_ways(np.subtract)
    __mul__, __rmul__ = _both_ways(np.multiply)
    __matmul__, __rmatmul__ = _both_ways(np.matmul)
    __truediv__, __rtruediv__ = _both_ways(np.divide)
    __floordiv__, __rfloordiv__ = _both_ways(np.floor_divide)
    __mod__, __rmod__ = _both_ways(np.remainder)
    __divmod__, __rdivmod__ = _both_ways(np.divmod)
    __pow__, __rpow__ = _both_ways(np.power, operator.pow)
    __lshift__, __rlshift__ = _both_ways(np.left_shift)
    __rshift__, __rrshift__ = _both_ways(np.right_shift)
    __and__, __rand__ = _both_ways(np.bitwise_and)
    __or__, __ror__ = _both_ways(np.bitwise_or)
    __xor__, __rxor__ = _both_ways(np.bitwise_xor)
    __eq__: Method = _binary(np.equal, operator.eq)
    __ne__: Method = _binary(np.not_equal, operator.ne)
    __lt__, __le__ = _binary(np.less), _binary(np.less_equal)
    __gt__, __ge__ = _binary(np.greater), _binary(np.greater_equal)
    __neg__, __pos__ = _unary(np.negative), _unary(np.positive)
    __abs__, __invert__ = _unary(np.absolute), _unary(np.invert)

    T, mT = _attribute("T", np.transpose), _attribute("mT", np.matrix_transpose)
    real, imag = _attribute("real", np.real), _attribute("imag", np.imag)

    all, any, sum, prod = map(_method, ["all", "any", "sum", "prod"])
    mean, std, var, trace = map(_method, ["mean", "std", "var", "trace"])
    min, max, argmin, argmax = map(_method, ["min", "max", "argmin", "argmax"])
    cumsum, cumprod, dot, clip = map(_method, ["cumsum", "cumprod", "dot", "clip"])
    argsort, argpartition, searchsorted = map(_method, ["argsort", "argpartition", "searchsorted"])
    astype, view, copy, round = map(_method, ["astype", "view", "copy", "round"])
    conj, conjugate, nonzero = map(_method, ["conj", "conjugate", "nonzero"])
    reshape, ravel, flatten, squeeze = map(_method, ["reshape", "ravel", "flatten", "squeeze"])
    transpose, swapaxes, diagonal = map(_method, ["transpose", "swapaxes", "diagonal"])
    take, repeat, choose = map(_method, ["take", "repeat", "choose"])

    def compress(self, condition: Any, *args: Any, **kwargs: Any) -> Any:
        return self._apply(describe(np.compress), (condition, self, *args), kwargs)

    sort, partition, fill, put = map(_mutator, [".sort()", ".partition()", ".fill()", ".put()"])
    resize, __setitem__ = map(_mutator, [".resize()", "Item assignment"])


# From NumPy 2.5 an array matches a sequence pattern, though it is no `Sequence`. Registering with
# an abstract class is the only way in which Python gives a class that flag.
_MATCHES_SEQUENCES = 1 << 5
if np.ndarray.__flags__ & _MATCHES_SEQUENCES:
    abc.ABCMeta("Matched", (), {"__abc_tpflags__": _MATCHES_SEQUENCES}).register(Operand)


class Value(Operand):
    """An operand that never changes, and so can stand for its own copies."""

    __slots__ = ()

    @property
    def shape(self) -> tuple[Any, ...]:
        raise NotImplementedError

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Any:
        return math.prod(self.shape)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self


def _each_operand(values: Collection[Any], convert: Callable[[Operand], Any]) -> list[Any]:
    return [convert(value) if isinstance(value, Operand) else value for value in values]


def _with_same_dtype(operand: Operand) -> Array:
    return np.empty(0, cast(Any, operand).dtype)
