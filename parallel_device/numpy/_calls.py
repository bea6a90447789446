"""The way of a call on a named device: on the host, deferred, by a rule, or on a gathered copy."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from parallel_device._base import nests
from parallel_device._base.arrays import (
    NO_OBJECTS,
    SCALARS,
    Array,
    Hosted,
    host_value_of,
    is_array_like,
    value_of,
)
from parallel_device._base.running import running
from parallel_device._base.traced import tracing
from parallel_device._base.watch import Outcome, watched
from parallel_device._driver.device import device_of
from parallel_device._driver.policy import placement_policy
from parallel_device._functions.description import VIEW_FAMILIES, Family, Function
from parallel_device._functions.names import is_ufunc_method, signature_of
from parallel_device._functions.operand import Operand, leave_to
from parallel_device._functions.registry import entry_for, entry_of
from parallel_device._sharding.array import ShardedArray, tiled_of
from parallel_device._sharding.dispatch import apply_rule
from parallel_device._sharding.placement import Placement, default_placement
from parallel_device._sharding.tiled import Tiled
from parallel_device.errors import InvalidArgumentError, UnimplementedError
from parallel_device.numpy._arguments import (
    ATOMS,
    is_plain_tuple,
    only_reads,
    with_lists_stacked,
    without_out,
    without_overwriting,
)
from parallel_device.numpy._gathering import gathered
from parallel_device.numpy._growth import may_broadcast_large, outgrows, with_seed_split
from parallel_device.numpy._in_driver import (
    call_from_users_line,
    call_in_driver,
    from_numpy,
    needs_driver,
)
from parallel_device.numpy._orders import in_numpys_order
from parallel_device.numpy._placing import (
    Bound,
    SplitBase,
    as_host_array,
    copied,
    from_tiled,
    is_selection,
    is_split,
    lazy_snapshot,
    placement_of,
    small_value,
    stays_split,
    tape_of,
)

# These stand for any function that is given `out`, or an `x[mask]` that has yet to be made.
WITH_OUT, ON_SELECTIONS = object(), object()

_GIVE_BOOL = np.allclose, np.array_equal, np.array_equiv
_MAY_BE_VIEWS = np.real_if_close, np.trim_zeros


def apply(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Make a call on a named device. On small plain arguments, it goes straight to NumPy."""
    plain, first, count = [], None, 0
    for arg in args:
        if type(arg) in ATOMS or is_plain_tuple(arg):
            plain.append(arg)
        elif (host := _at_hand(function, args, arg)) is not None:
            plain.append(host)
            count += 1
            if first is None or type(first) is Hosted._public:
                first = arg
        else:
            return _apply_to_nests(function, args, kwargs)
    if kwargs and not all(type(v) in ATOMS or is_plain_tuple(v) for v in kwargs.values()):
        return _apply_to_nests(function, args, kwargs)
    if kwargs or len(args) > 3:
        plain, kwargs = without_overwriting(function, plain, kwargs)
    placement = default_placement() if first is None else placement_of(first)
    may_be_large = count > 1 and may_broadcast_large(function, plain, placement)
    if may_be_large or outgrows(function, plain, kwargs, placement):
        return _apply_to_nests(function, args, kwargs)
    result = call_from_users_line(function.call, plain, kwargs)
    return result if type(result) in SCALARS else from_numpy(result, args, plain, placement)


def _at_hand(function: Function, args: tuple[Any, ...], x: Any) -> Array | None:
    """A plain array that the call may use for `x`, if there is one to be had without a step."""
    if isinstance(x, Hosted):
        return x.view(np.ndarray)
    is_split_here = is_split(x) and not x._selection and running.context is None
    is_readable = is_split_here and only_reads(function, args, x)
    return small_value(x) if is_readable else None


def _handler_of(key: object) -> Any:
    return entry_of(Function("", apply, key)).handler


def as_ours(leaf: Any) -> Any:
    """A sharded array or variable as a split array that does not write through."""
    is_other = isinstance(leaf, Operand) and not isinstance(leaf, SplitBase)
    if not is_other or not isinstance(value := value_of(leaf), ShardedArray | SplitBase):
        return leaf
    if isinstance(value, SplitBase):  # It is `x.flat`.
        return value
    tiled = tiled_of(value)
    return from_tiled(tiled, Placement.on(device_of(tiled.engine)))


def placement_among(leaves: Sequence[Any]) -> Placement:
    """The placement of the split arrays, or else of the host arrays, or else the default."""
    split = list(filter(is_split, leaves))
    if any(tape_of(x) is not split[0]._memory.family.tape for x in split):
        raise InvalidArgumentError(
            "These arrays are on different devices, which cannot be mixed. Use .to_device on one."
        )
    ours = (
        split
        or [x for x in leaves if isinstance(x, Bound)]
        or [x for x in leaves if isinstance(x, Hosted)]
    )
    return placement_of(ours[0]) if ours else default_placement()


def call_in_step(fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call NumPy's own function on plain arrays, as our module does inside a step."""
    args, kwargs = nests.map_leaves(
        lambda x: value_of(x) if isinstance(x, SplitBase) else host_value_of(x), (args, kwargs)
    )
    if is_ufunc_method(fn):  # It may have been bound before `at` got its guard.
        fn = getattr(fn.__self__, fn.__name__)
    return fn(*args, **kwargs)


def _apply_to_nests(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Make a call with any arguments: on the ranks if they can and should, or else by NumPy."""
    if running.context is not None:
        return call_in_step(function.call, args, kwargs)
    if tracing.under_way and tracing.tracer.sees(args, kwargs):
        return tracing.tracer.call(function.canonical, args, kwargs, ndarrays=True)
    if any(map(is_selection, args)):
        result = _handler_of(ON_SELECTIONS)(function, *args, **kwargs)
        if result is not NotImplemented:
            return result
    leaves = nests.flatten_arguments(args, kwargs)[0]
    leaves = [leaf for leaf in leaves if type(leaf) not in ATOMS]
    if any(isinstance(leaf, Operand) and not isinstance(leaf, SplitBase) for leaf in leaves):
        ours = nests.map_leaves(as_ours, pair := (args, kwargs))
        if ours is not pair:
            return _apply_to_nests(function, *ours)
    placement = placement_among(leaves)
    grows = bool(args) and outgrows(function, args, kwargs, placement)
    grows &= not placement.is_closed
    if grows or any(map(is_split, leaves)) or may_broadcast_large(function, args, placement):
        result = _apply_on_ranks(function, args, kwargs, leaves, placement, grows)
        if result is not NotImplemented:
            return bool(result) if function.canonical in _GIVE_BOOL else result
    return call_in_driver(function, args, kwargs, leaves, placement)


def _apply_on_ranks(
    function: Function, args: Any, kwargs: Any, leaves: list[Any], placement: Placement, grows: bool
) -> Any:
    """Try the function's handler, and then its composite or rule. NotImplemented if none serves."""
    if not args:  # As in np.sum(a=x).
        bound = signature_of(function.call).bind(**kwargs)
        args, kwargs = bound.args, bound.kwargs
    args, kwargs, out = without_out(function, args, kwargs)
    if out is not None:
        return _handler_of(WITH_OUT)(function, out, *args, **kwargs)
    entry = entry_of(function)
    own = entry_for(function, args, kwargs).handler
    if (own or entry.composite or entry.rule) and (stacked := with_lists_stacked(function, args)):
        return apply(function, stacked, kwargs)
    if function.family in VIEW_FAMILIES and function.outputs == 1 and not is_split(args[0]):
        return NotImplemented  # Only an option, such as the shape, is split.
    if own is not None and (result := own(function, *args, **kwargs)) is not NotImplemented:
        return result
    # For a view, a gathered copy would not do, however small.
    is_view = function.family is Family.VIEW or function.canonical in _MAY_BE_VIEWS
    is_large = any(
        is_split(x) and (is_view or stays_split(x.shape, x.dtype, placement)) for x in leaves
    )
    if not is_large and not grows:
        return NotImplemented
    if function.mutates or needs_driver(function, nests.flatten_arguments(args, kwargs)[0]):
        return NotImplemented
    args = args if is_large else with_seed_split(function, args, placement)
    with _giving_up_where_ranks_cannot(), placement_policy("silent"):
        if entry.composite:
            result = apply_rule(function, args, kwargs)
            result = nests.map_leaves(functools.partial(_from_plain, placement), result)
        else:
            result = apply_by_rule(function, args, kwargs, placement)
        return in_numpys_order(function, args, kwargs, result)
    return NotImplemented


@contextlib.contextmanager
def _giving_up_where_ranks_cannot() -> Iterator[None]:
    """Leave the block if a rule lacks an option or finds Python objects, so that NumPy can try."""
    try:
        yield
    except (UnimplementedError, InvalidArgumentError) as error:
        if isinstance(error, InvalidArgumentError) and NO_OBJECTS not in str(error):
            raise


@watched(Outcome.ON_RANKS)
def apply_by_rule(
    function: Function, args: Any, kwargs: dict[str, Any], placement: Placement
) -> Any:
    """Call the function's rule, with `Tiled` arrays for split ones in both directions."""
    is_fresh = _is_fresh(function, args)
    tiled: dict[int, Tiled] = {}

    def for_rule(leaf: Any) -> Any:
        if is_split(leaf):
            if id(leaf) not in tiled:
                tape_of(leaf).make_room()
                tiled[id(leaf)] = lazy_snapshot(leaf, may_be_kept=not is_fresh)
            return tiled[id(leaf)]
        return np.asarray(gathered(leaf)) if is_array_like(leaf) else host_value_of(leaf)

    args, kwargs = nests.map_leaves(for_rule, (args, kwargs))
    result = leave_to(next(iter(tiled.values())), function, args, kwargs)
    return nests.map_leaves(functools.partial(_from_rule, function, placement, is_fresh), result)


def _is_fresh(function: Function, args: Any) -> bool:
    """Whether the result is sure not to show an operand's memory."""
    if function.canonical is operator.getitem:
        return any(getattr(leaf, "ndim", 0) for leaf in nests.leaves_of(args[1]))
    is_ufunc = isinstance(function.call, np.ufunc)
    return is_ufunc or entry_of(function).is_fresh or function.family is Family.REDUCTION


def _from_rule(function: Function, placement: Placement, is_fresh: bool, leaf: Any) -> Any:
    if not isinstance(leaf, Tiled):
        return _from_plain(placement, leaf)
    if stays_split(leaf.shape, leaf.dtype, placement):
        return from_tiled(leaf, placement, is_private=is_fresh)
    array = leaf.numpy()
    is_scalar = not array.ndim and function.canonical is not np.tensordot
    return array[()] if is_scalar else as_host_array(array, placement)


def _from_plain(placement: Placement, leaf: Any) -> Any:
    return copied(leaf, placement) if type(leaf) is np.ndarray else leaf
