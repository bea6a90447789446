"""Gradients of code written with `autograd.numpy`, collectives included.

In a step, each rank gets the derivative of the sum over all ranks of the function's result, with
respect to its own argument. On the driver, a function of whole arrays has its plain derivative.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from parallel_device._base import nests
from parallel_device._base.checks import integer
from parallel_device._base.running import running
from parallel_device._base.text import add_note
from parallel_device._driver.distributed import Distributed, refuse_distributed
from parallel_device._driver.engine import engine_of
from parallel_device._rank.commands import UsersRun
from parallel_device._rank.handles import Handle
from parallel_device.errors import InvalidArgumentError, ParallelDeviceError, UnimplementedError
from parallel_device.variables import Variable

_ON_THE_DRIVER = (
    "No argument is a tensor, so this was differentiated on the driver. To use tensors or "
    "collectives, place an argument with dev.replicate, or differentiate inside dev.run."
)
# What NumPy and Python say when one of autograd's own boxes meets an assignment.
_SIGNS_OF_A_WRITE = "array element with a sequence", "not 'ArrayBox'", "support item assignment"
_NO_WRITES = (
    "A traced value cannot be assigned to, or stored in an array or a float. Build a new array, "
    "with np.where, np.concatenate, np.stack or np.pad."
)


def grad(
    fn: Callable[..., Any], argnum: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """The gradient of the scalar `fn` with respect to argument `argnum`, an array or a nest.

    On sharded arrays and `ndarray`s it is the plain derivative, laid out like the argument. Inside
    a step, or on tensors, gradients of replicated arguments are not summed for you, and a loss that
    is replicated on N ranks must be divided by N.

    With `has_aux`, `fn` returns `(loss, aux)`, and the result is `(gradient, aux)`.
    """
    return _Gradient(fn, argnum, has_aux, with_value=False)


def value_and_grad(
    fn: Callable[..., Any], argnum: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """Like `grad`, but the function returns what `fn` does, on this rank, and the gradient."""
    return _Gradient(fn, argnum, has_aux, with_value=True)


def jvp(fn: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    """`fn(*primals)`, and how it changes as every rank's primals move along their `tangents`."""
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise InvalidArgumentError("jvp needs tuples of primals and tangents, one per argument.")
    _check_differentiable(primals)
    return _dispatch(_Forward(fn), tuple(primals), tuple(tangents))


class _Transform:
    """A derivative of `fn`, which can travel to the ranks. `differentiate` works in this thread."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        if not callable(fn):
            raise InvalidArgumentError(f"Only a function can be differentiated, but got {fn!r}.")
        self._fn = fn
        self.__name__ = f"derivative of {getattr(fn, '__name__', 'a function')}"
        self.__module__ = getattr(fn, "__module__", None) or __name__  # It decides how fn travels.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.differentiate(*args, **kwargs)

    def differentiate(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError


class _Gradient(_Transform):
    def __init__(
        self, fn: Callable[..., Any], argnum: Any, has_aux: bool, with_value: bool
    ) -> None:
        super().__init__(fn)
        self._is_single = not isinstance(argnum, tuple | list)
        self._argnums = [integer(n, "argnum") for n in ([argnum] if self._is_single else argnum)]
        self._has_aux, self._with_value = has_aux, with_value

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not all(-len(args) <= number < len(args) for number in self._argnums):
            raise InvalidArgumentError(f"argnum is {self._argnums}, but got {len(args)} arguments.")
        _check_differentiable([args[number] for number in self._argnums])
        return _dispatch(self, *args, **kwargs)

    def differentiate(self, *args: Any, **kwargs: Any) -> Any:
        from parallel_device._gradients.tracing import reverse

        def of_chosen(chosen: Sequence[Any]) -> Any:
            merged = list(args)
            for number, value in zip(self._argnums, chosen, strict=True):
                merged[number] = value
            return self._fn(*merged, **kwargs)

        chosen = tuple(args[number] for number in self._argnums)
        value, aux, gradients = reverse(of_chosen, chosen, self._has_aux)
        gradient = gradients[0] if self._is_single else gradients
        if self._has_aux:
            return ((value, aux), gradient) if self._with_value else (gradient, aux)
        return (value, gradient) if self._with_value else gradient


class _Forward(_Transform):
    def differentiate(self, *args: Any, **kwargs: Any) -> Any:
        from parallel_device._gradients.tracing import forward

        return forward(lambda primals: self._fn(*primals), *args)


def _dispatch(transform: _Transform, *args: Any, **kwargs: Any) -> Any:
    """Differentiate on the ranks if an argument is a tensor, and otherwise in this thread."""
    if running.context is not None:
        return transform.differentiate(*args, **kwargs)
    leaves = nests.leaves_of((args, kwargs))
    is_global = any(isinstance(leaf, Distributed) for leaf in leaves)
    for leaf in leaves:
        if is_global and isinstance(leaf, Handle):
            refuse_distributed()
        if not is_global and isinstance(leaf, Handle | Variable):
            engine = engine_of(leaf.handle if isinstance(leaf, Variable) else leaf)
            return engine.run(UsersRun(transform.__name__, transform, args, kwargs))
    try:
        return transform.differentiate(*args, **kwargs)
    except (ParallelDeviceError, TypeError, ValueError) as error:
        if any(sign in str(error) for sign in _SIGNS_OF_A_WRITE):
            add_note(error, _NO_WRITES)
        elif not is_global and isinstance(error, ParallelDeviceError | TypeError):
            add_note(error, _ON_THE_DRIVER)
        raise


def _check_differentiable(nest: Any) -> None:
    for leaf in nests.leaves_of(nest):
        if isinstance(leaf, Variable):
            raise UnimplementedError(
                "Cannot differentiate with respect to a Variable. Pass its read()."
            )
