"""What one rank does to its slot of a variable. `execute` knows the marked ops by name."""

import enum
import weakref
from typing import Any

import numpy as np

from parallel_device._base.arrays import Array, adopt, as_array, check_dtype, has_data
from parallel_device._base.checks import fits, shape_pattern
from parallel_device._driver.registry import built_in
from parallel_device._rank.context import StepContext, current
from parallel_device._rank.layout import GroupSpec
from parallel_device._rank.resource import Resource
from parallel_device.collectives._copies import fingerprint, ranks_that_differ
from parallel_device.errors import DataLossError, FailedPreconditionError, InvalidArgumentError
from parallel_device.variables._casting import cast_exactly, warn_of_rounding


class _State(enum.Enum):
    DESTROYED = enum.auto()


@built_in(outputs=None)
def var_handle(*, shape: Any = None, dtype: Any = None, name: str | None = None) -> Resource:
    """An uninitialised slot. Its first value settles a shape or dtype that is left out."""
    label = "the variable" if name is None else f"variable {name!r}"
    pattern = None if shape is None else shape_pattern(shape, "shape")
    return Resource(label, pattern, check_dtype(dtype), current("var_handle").holdings.generation)


def initialised_handle(initial: Any, *, shape: Any, dtype: Any, name: str | None) -> Resource:
    value = as_array(initial)
    shape, dtype = value.shape if shape is None else shape, value.dtype if dtype is None else dtype
    handle = var_handle(shape=shape, dtype=dtype, name=name)
    assign_variable(handle, initial)
    return handle


@built_in(outputs=1)
def read_variable(handle: Resource) -> Array:
    context = _open(handle, "read")
    if context.holdings.is_lost(handle):
        raise DataLossError(
            f"Cannot read {handle.label}: its value was lost when rank {context.rank} died. "
            f"Assign or restore it first."
        )
    if context.holdings.read(handle) is None:
        raise FailedPreconditionError(
            f"Cannot read {handle.label}: it is uninitialised. Assign it a value first."
        )
    value: Array = context.as_input(context.holdings.borrow_value(handle))
    return value


def value_or_state(handle: Resource) -> Any:
    """Read the variable, or return its state if it is uninitialised or destroyed."""
    held = current("read").holdings.read(handle)
    return held if held is None or held is _State.DESTROYED else read_variable(handle)


def read_copies(handle: Resource, group: GroupSpec) -> Array:
    """Read a block of which each rank in `group` has a copy. Steps may have changed them apart."""
    value, part = read_variable(handle), current("read").holdings.read(handle)
    if has_data(value) and (not handle.hashed or handle.hashed[0]() is not part):
        handle.hashed = weakref.ref(part), fingerprint(value)
    if ranks := ranks_that_differ(has_data(value) and handle.hashed[1], group):
        raise InvalidArgumentError(
            f"Cannot read {handle.label} as one array: {ranks} should hold the same block, but "
            f"they differ. Assign it a whole value, and in steps give those ranks the same "
            f"update, for example with all_reduce."
        )
    return value


@built_in(outputs=0)
def assign_variable(handle: Resource, value: Any) -> None:
    take_over(handle, [value])


def take_over(handle: Resource, holder: list[Any]) -> None:
    """Assign the value in `holder`, without a copy if nothing else refers to it."""
    context = _open(handle, "assign to")
    shape, dtype = _required_type(context, handle)
    holder.append(_cast(handle, context.component.adapt(holder.pop()), dtype))
    if shape is not None and not fits(holder[0].shape, shape):
        raise _wrong_shape(handle, holder[0], shape)
    context.assign(handle, adopt(holder, context.holdings.device_memory))


@built_in(outputs=0)
def assign_add_variable(handle: Resource, delta: Any) -> None:
    _update(handle, np.add, delta)


@built_in(outputs=0)
def assign_sub_variable(handle: Resource, delta: Any) -> None:
    _update(handle, np.subtract, delta)


@built_in(outputs=0)
def destroy_resource(handle: Resource) -> None:
    _check_handle(handle)
    current("destroy_resource").holdings.write(handle, _State.DESTROYED)


def _required_type(
    context: StepContext, handle: Resource
) -> tuple[tuple[int | None, ...] | None, np.dtype[Any] | None]:
    """The shape and dtype that a new value must have, as far as they are settled."""
    shape, dtype, value = handle.value_shape, handle.value_dtype, context.holdings.read(handle)
    if value is not None and not context.holdings.is_lost(handle):
        return value.shape if shape is None else shape, value.dtype
    return shape, dtype


def _update(handle: Resource, ufunc: np.ufunc, delta: Any) -> None:
    old, context = read_variable(handle), current("assign")
    if not context.component.is_host:
        old, delta = context.component.adapt(old), context.component.adapt(delta)
    change = _as_castable(handle, delta, old.dtype)
    if change.ndim and change.shape != old.shape:
        raise _wrong_shape(handle, change, old.shape)
    if old.dtype.kind in "iu" and np.result_type(old.dtype, change.dtype).kind == "f":
        change = cast_exactly(change, old.dtype, handle.label)  # NumPy would go through float64.
    new = cast_exactly(as_array(ufunc(old, change)), old.dtype, handle.label)
    if isinstance(new, np.ndarray):
        new.setflags(write=False)
    context.assign(handle, new)


def _open(handle: Resource, verb: str) -> StepContext:
    _check_handle(handle)
    context = current("A variable op")
    if context.holdings.read(handle) is _State.DESTROYED:
        raise FailedPreconditionError(f"Cannot {verb} {handle.label}: it has been destroyed.")
    return context


def _check_handle(handle: object) -> None:
    if not isinstance(handle, Resource):
        raise InvalidArgumentError(
            f"Expected a variable's handle, from var_handle or Variable.handle, "
            f"but got {type(handle).__name__}."
        )


def _cast(handle: Resource, value: Any, dtype: np.dtype[Any] | None) -> Array:
    if dtype is None:
        return as_array(value)
    return cast_exactly(_as_castable(handle, value, dtype), dtype, handle.label)


def _as_castable(handle: Resource, value: Any, dtype: np.dtype[Any]) -> Array:
    """Return `value` as an array, or raise unless `same_kind` casting lets it become `dtype`."""
    # As in NumPy, a Python number takes the dtype of the array that it meets.
    is_number = type(value) in (int, float) and dtype.kind in "iufc"
    if is_number and np.result_type(dtype, value) == dtype:
        try:
            converted = np.asarray(value, dtype)
        except OverflowError as error:
            raise InvalidArgumentError(f"{value} does not fit {handle.label}: {error}") from error
        if type(value) is int and np.isfinite(converted) and int(converted.real) != value:
            warn_of_rounding(value, dtype, handle.label)
        return converted
    array = as_array(value)
    if not np.can_cast(array.dtype, dtype, "safe" if dtype.kind in "SU" else "same_kind"):
        raise InvalidArgumentError(
            f"A value of dtype {array.dtype} cannot go into {handle.label}, whose dtype is "
            f"{dtype}. Convert it with astype first."
        )
    return array


def _wrong_shape(handle: Resource, value: Array, shape: object) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"A value of shape {value.shape} cannot go into {handle.label}, whose shape is {shape}."
    )
