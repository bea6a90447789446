"""`Generator` and `RandomState`: subclasses of NumPy's, so that other libraries take them.

Each passes its calls to a plain one that has the same state, because NumPy's methods call each
other, and need NumPy's arrays back.
"""

from __future__ import annotations

import copy
import functools
import inspect
import math
from types import FrameType
from typing import Any

import numpy as np

from parallel_device._base.arrays import SIMPLE_TYPES, Proxy, Split
from parallel_device._base.lifetime import this_process
from parallel_device._base.running import running
from parallel_device._functions.registry import entry_of
from parallel_device._functions.table import describe
from parallel_device._host.calls import LEAST_FOR_A_ROUTINE, numpys_own, try_routine
from parallel_device._host.relays import callers_frame
from parallel_device.numpy._callers import is_library
from parallel_device.numpy._gathering import gathered
from parallel_device.numpy._namespace import device_side, involves_device

_ORDERINGS = {"choice", "permutation", "permuted", "shuffle"}
_PUBLIC = "parallel_device.numpy.random"
_WITH_LENGTHS = {"rand": "random_sample", "randn": "standard_normal"}


def _drawing_method(numpys: Any) -> Any:
    """Make our form of one of a generator's methods that draw."""
    name, signature = numpys.__name__, inspect.signature(numpys)
    _, *parameters = signature.parameters.values()
    names = [parameter.name for parameter in parameters]
    known, needed = set(names), {p.name for p in parameters if p.default is p.empty}
    place = names.index("size") if "size" in names else 0
    by_numpy = numpys_own(function := describe(numpys))
    routine = functools.partial(own, function) if (own := entry_of(function).routine) else None

    @functools.wraps(numpys)
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        parent = self._plain
        if not kwargs and (
            not args or (len(args) <= place and SIMPLE_TYPES.issuperset(map(type, args)))
        ):
            return numpys(parent, *args)
        if running.context is not None:
            return _draw_in_step(numpys, parent, args, kwargs)
        if not involves_device(args, kwargs):
            size = kwargs.get("size", args[place : place + 1])
            if routine is not None and _count(size) >= LEAST_FOR_A_ROUTINE:
                drawn = try_routine(routine, (parent, *args), kwargs)
                if drawn is not NotImplemented:
                    return drawn
            return by_numpy((parent, *args), kwargs, callers_frame())
        if _wants_numpys(callers_frame(), args, kwargs):
            return numpys(parent, *args, **kwargs)
        if name in _WITH_LENGTHS and not kwargs:
            return device_side().sample(parent, _WITH_LENGTHS[name], args)
        given = dict(zip(names, args, strict=False), **kwargs)
        if len(given) < len(args) + len(kwargs) or not needed <= given.keys() <= known:
            signature.bind(parent, *args, **kwargs)  # It raises, but is too slow for every call.
        if name in _ORDERINGS:
            return device_side().ORDERINGS[name](parent, **given)
        return device_side().sample(parent, name, **given)

    method.__module__ = _PUBLIC  # So that it pickles.
    return method


def _count(size: Any) -> int:
    """The elements in a size, which may be nested. Anything odd is left to NumPy."""
    return math.prod(map(_count, size)) if type(size) is tuple else size if type(size) is int else 0


def _state_method(numpys: Any) -> Any:
    """Make our form of a `RandomState` method that gives no array of samples."""

    @functools.wraps(numpys)
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if this_process.may_use_devices:
            args, kwargs = device_side().with_leaves_gathered((args, kwargs))
        return numpys(self._plain, *args, **kwargs)

    method.__module__ = _PUBLIC  # So that it pickles.
    return method


def _methods_for(numpys: type) -> dict[str, Any]:
    public = {name: x for name, x in vars(numpys).items() if name[0] != "_" and callable(x)}
    return {
        name: _drawing_method(method)
        for name, method in public.items()
        if name in {*_ORDERINGS, *_WITH_LENGTHS} or "size" in inspect.signature(method).parameters
    }


def _draw_in_step(numpys: Any, parent: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return numpys(parent, *map(gathered, args), **{key: gathered(x) for key, x in kwargs.items()})


def _plain_seed(seed: Any) -> Any:
    return np.asarray(seed) if isinstance(seed, Proxy) else gathered(seed)


def _wants_numpys(caller: FrameType, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether an installed library is drawing, which may hand the result to compiled code."""
    is_foreign = caller.f_globals.get("np") is np and is_library(caller)
    return is_foreign and not any(isinstance(x, Split) for x in (*args, *kwargs.values()))


class _OrNumpys(type):
    def __instancecheck__(cls, instance: object) -> bool:
        """In a program whose import has changed, other libraries' generators are still such."""
        if cls is Generator or cls is RandomState:
            return isinstance(instance, cls.__mro__[1])
        return super().__instancecheck__(instance)


class Generator(np.random.Generator, metaclass=_OrNumpys):
    """NumPy's `Generator`, which gives our arrays, with the same numbers."""

    __module__ = _PUBLIC

    locals().update(_methods_for(np.random.Generator))

    def __init__(self, bit_generator: Any) -> None:
        super().__init__(bit_generator)
        self._plain = np.random.Generator(bit_generator)

    def __reduce__(self) -> Any:
        return self._plain.__reduce__()

    def __deepcopy__(self, memo: dict[int, Any]) -> Generator:
        return Generator(copy.deepcopy(self.bit_generator, memo))


class RandomState(np.random.RandomState, metaclass=_OrNumpys):
    """NumPy's `RandomState`, which gives our arrays, with the same numbers."""

    __module__ = _PUBLIC

    locals().update(_methods_for(np.random.RandomState))
    locals().update(
        (name, _state_method(getattr(np.random.RandomState, name)))
        for name in ("bytes", "seed", "get_state", "set_state", "__getstate__", "__setstate__")
    )

    def __init__(self, seed: Any = None) -> None:
        self._plain = np.random.RandomState(_plain_seed(seed))
        super().__init__(self._plain._bit_generator)

    def __reduce__(self) -> Any:
        return self._plain.__reduce__()

    def __deepcopy__(self, memo: dict[int, Any]) -> RandomState:
        other = RandomState(copy.deepcopy(self._plain._bit_generator, memo))
        other.set_state(self.get_state(legacy=False))
        return other


class _Global(RandomState):
    """NumPy's own, so that one seed serves this module and other libraries."""

    def __init__(self) -> None:
        super().__init__(0)
        self._plain = np.random.mtrand._rand

    def __reduce__(self) -> Any:
        return "GLOBAL"  # A step on Ray that names one of its methods gets the worker's.


GLOBAL = _Global()


def default_rng(seed: Any = None) -> Any:
    """As NumPy's. A generator of NumPy's gives one of ours that shares its state."""
    if issubclass(type(seed), Generator):
        return seed
    plain = np.random.default_rng(_plain_seed(seed))
    return plain if running.context is not None else Generator(plain.bit_generator)
