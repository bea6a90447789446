"""NumPy's meaning for another library's arrays, so that our code on blocks is written only once.

A call stays on the accelerator only if a way has been registered for it, and that way accepts its
arguments. Any other is made by NumPy on host copies, which also gives NumPy's error for a real
mistake. Users' steps get the library's own arrays instead.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, Protocol, TypeVar

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from parallel_device._base import nests
from parallel_device._base.arrays import Adapted, Array, Block, DType, Shape
from parallel_device._base.running import running
from parallel_device._kernels.kernel import Kernel

F = TypeVar("F", bound=Callable[..., Any])

# A way declines with one of these, and so does the library, for want of a keyword or a dtype.
_REFUSALS = TypeError, ValueError, NotImplementedError, AttributeError
_BASIC_ITEMS = frozenset({slice, int, type(None), type(...)})
# These write to their first argument.
_MUTATORS = {"setitem", "at", "copyto", "put", "putmask", "place", "put_along_axis"}
_MUTATORS |= {"fill_diagonal", ".sort", ".partition", ".fill", ".put"}

# By NumPy's function, by an array's method such as ".sum", or by a ufunc's such as "reduce".
WAYS: dict[Any, Callable[..., Any]] = {}


class Card(Protocol):
    """What an adapter and the ways need of an `Accelerator`, which explains these."""

    xp: Any

    def activated(self) -> contextlib.AbstractContextManager[Any]: ...
    def supports(self, dtype: DType) -> bool: ...
    def empty(self, shape: Shape, dtype: DType) -> Any: ...
    def upload(self, array: Array) -> Block: ...
    def to_host(self, block: Block) -> Array: ...
    def transfer(self, source: Adapter, target: Block) -> None: ...
    def note_fallback(self, name: str, nbytes: int) -> None: ...
    def try_kernel(self, kernel: Kernel, inputs: Sequence[Any], outs: Sequence[Any]) -> bool: ...
    def try_reduction(
        self, kernel: Kernel, inputs: Sequence[Any], shape: Shape, ufunc: np.ufunc, axes: Shape
    ) -> Any: ...


def way(*calls: Any) -> Callable[[F], F]:
    """Register a function that takes the `Card`, and then the arguments of any of these calls.

    Its arrays are all adapters of that card. For a ufunc's method it gets the ufunc before them.
    """

    def register(function: F) -> F:
        WAYS.update(dict.fromkeys(calls, function))
        return function

    return register


def decline() -> NoReturn:
    """Leave the call to NumPy, on the host."""
    raise NotImplementedError


def is_basic(index: Any) -> bool:
    """Whether an index is sure to give a view."""
    return _BASIC_ITEMS.issuperset(map(type, index if type(index) is tuple else (index,)))


def adapted(on: Card, leaf: Any) -> Any:
    """Wrap any array as an adapter of that card, and copy it there if it lies elsewhere.

    Other values pass, and so do arrays of a dtype that the card lacks.
    """
    if type(leaf) is Adapter:
        if leaf.card is on:
            return leaf
        own = on.empty(leaf.shape, leaf.dtype)
        on.transfer(leaf, own.block)
        return own
    if isinstance(leaf, np.ndarray):
        return Adapter(on, on.upload(leaf)) if on.supports(leaf.dtype) else leaf
    return Adapter(on, leaf) if isinstance(leaf, on.xp.ndarray) else leaf


def bare(leaf: Any) -> Any:
    """Unwrap an adapter to the library's own array. Other values pass."""
    return leaf.block if type(leaf) is Adapter else leaf


def _of_block(name: str) -> Any:
    return property(operator.attrgetter(f"block.{name}"))


def _complex_part(name: str) -> Any:
    def get(self: Adapter) -> Any:
        return self._call(f".{name}", operator.attrgetter(name), self)

    return property(get, lambda self, value: operator.setitem(get(self), ..., value))


class Adapter(Adapted, NDArrayOperatorsMixin):
    """A block that acts as an ndarray. `np.asarray` of it is a copy on the host."""

    __slots__ = ("block", "card")

    shape, dtype, ndim, size = map(_of_block, ["shape", "dtype", "ndim", "size"])
    nbytes, itemsize, strides, flags = map(_of_block, ["nbytes", "itemsize", "strides", "flags"])
    real, imag = map(_complex_part, ["real", "imag"])

    def __init__(self, card: Card, block: Block) -> None:
        self.card, self.block = card, block

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.card.to_host(self.block), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        if any(map(_is_traced, args)):
            return NotImplemented
        fn = ufunc if method == "__call__" else getattr(ufunc, method)
        own = WAYS.get(fn)
        if own is None and method in WAYS:
            own = functools.partial(_with_ufunc, WAYS[method], ufunc)
        return self._dispatch(fn.__name__, own, fn, args, kwargs)

    def __array_function__(self, fn: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return self._dispatch(fn.__name__, WAYS.get(fn), fn, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        if callable(getattr(np.ndarray, name)):
            return functools.partial(self._call, f".{name}", functools.partial(_method, name), self)
        return self._call(f".{name}", operator.attrgetter(name), self)

    # A pass takes many views, so these three go straight to the block.
    def __getitem__(self, index: Any) -> Any:
        if is_basic(index):
            return Adapter(self.card, self.block[index])
        return self._call("getitem", operator.getitem, self, index)

    def transpose(self, *axes: Any) -> Adapter:
        return Adapter(self.card, self.block.transpose(*axes))

    def reshape(self, *shape: Any, **options: Any) -> Any:
        if len(shape) == 1 and type(shape[0]) is tuple and shape[0] == self.shape and not options:
            return self
        on_host = functools.partial(_method, "reshape")
        return self._call(".reshape", on_host, self, *shape, **options)

    def __setitem__(self, index: Any, value: Any) -> None:
        is_foreign = type(value) is Adapter and value.card is not self.card
        if is_foreign and index is ... and (value.shape, value.dtype) == (self.shape, self.dtype):
            self.card.transfer(value, self.block)
        else:
            self._call("setitem", operator.setitem, self, index, value)

    def setflags(self, write: bool) -> None:
        """Do nothing, since blocks have no read-only flag."""

    # With these operators NumPy does more than call the ufunc.
    def __eq__(self, other: Any) -> Any:
        return self._operate("equal", operator.eq, other)

    def __ne__(self, other: Any) -> Any:
        return self._operate("not_equal", operator.ne, other)

    def __pow__(self, other: Any) -> Any:
        return self._operate("power", operator.pow, other)

    def __len__(self) -> int:
        return len(self.block)

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __bool__(self) -> bool:
        return bool(np.asarray(self))

    def __int__(self) -> int:
        return int(np.asarray(self))

    def __float__(self) -> float:
        return float(np.asarray(self))

    def __complex__(self) -> complex:
        return complex(np.asarray(self))

    def __index__(self) -> int:
        if self.ndim:  # NumPy tries this first on any index, so it must not copy.
            raise TypeError("Only a 0-d array can be an index.")
        return operator.index(np.asarray(self))

    def __repr__(self) -> str:
        return repr(self.block)

    def _adopted(self) -> Adapter:
        block, context = self.block, running.context
        # A small view is copied, so that it does not keep a large block alive.
        is_small_view = block.base is not None and 2 * block.nbytes < block.base.nbytes
        may_be_written = context is not None and context.holdings.runs_users_code
        return self.copy(order="K") if may_be_written or is_small_view else self

    def _writable(self) -> Adapter:
        return self

    def _operate(self, name: str, fn: Callable[..., Any], other: Any) -> Any:
        return NotImplemented if _is_traced(other) else self._call(name, fn, self, other)

    def _call(self, name: str, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self._dispatch(name, WAYS.get(name), fn, args, kwargs)

    def _dispatch(self, name: str, own: Any, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Make a call by its `own` way if that takes it, and otherwise by `fn` on the host."""
        on = self.card
        targets = nests.leaves_of((kwargs.get("out"), args[0] if name in _MUTATORS else None))
        leaves, structure = nests.flatten_arguments(args, kwargs)
        are_targets_here = all(type(x) is Adapter and x.card is on for x in targets)
        if own is not None and are_targets_here and not any(map(self._needs_host, leaves)):
            with on.activated(), contextlib.suppress(*_REFUSALS):
                on_card = [adapted(on, leaf) for leaf in leaves]
                args, kwargs = nests.unflatten_arguments(on_card, structure)
                return own(on, *args, **kwargs)
        return _call_on_host(on, name.removeprefix("."), fn, leaves, structure, targets)

    def _needs_host(self, leaf: Any) -> bool:
        if isinstance(leaf, np.ndarray | np.generic):
            return not self.card.supports(leaf.dtype)
        return callable(leaf) and not isinstance(leaf, type)  # A callback expects NumPy's arrays.


def _call_on_host(
    on: Card, name: str, fn: Any, leaves: list[Any], structure: Any, targets: Sequence[Any]
) -> Any:
    """Call NumPy on host copies of the blocks, and copy back those that it wrote to."""
    blocks = {id(x): Adapter(on, x) for x in leaves if isinstance(x, on.xp.ndarray)}
    blocks |= {id(x): x for x in leaves if type(x) is Adapter}
    on.note_fallback(name, sum(block.nbytes for block in blocks.values()))
    copies = {key: np.asarray(block) for key, block in blocks.items()}
    args, kwargs = nests.unflatten_arguments([copies.get(id(x), x) for x in leaves], structure)
    result = fn(*args, **kwargs)
    # NumPy returns what it wrote to, which shows an `out` by position, or `copy=False`.
    returned = set(map(id, nests.leaves_of(result)))
    originals = {id(copy): blocks[key] for key, copy in copies.items() if id(copy) in returned}
    originals |= {id(copies.get(id(target), target)): target for target in targets}
    for key, copy in copies.items():
        if id(copy) in originals:
            blocks[key][...] = copy

    def as_result(leaf: Any) -> Any:
        if id(leaf) in originals:
            return originals[id(leaf)]
        is_array = type(leaf) is np.ndarray or isinstance(leaf, np.number)
        return adapted(on, np.asarray(leaf)) if is_array and on.supports(leaf.dtype) else leaf

    return nests.map_leaves(as_result, result)


def _is_traced(value: Any) -> bool:
    return type(value).__module__.startswith("autograd.")


def _with_ufunc(own: Any, ufunc: np.ufunc, on: Card, /, *args: Any, **kwargs: Any) -> Any:
    return own(on, ufunc, *args, **kwargs)


def _method(name: str, array: Any, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(array, name)(*args, **kwargs)
