"""`Variable`: a handle, and the ops on it, from the driver or inside a step."""

from __future__ import annotations

import functools
import html
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np

from parallel_device._base import nests
from parallel_device._base.arrays import Array, Hosted, as_array, check_dtype, value_of
from parallel_device._base.checks import fits, shape_pattern
from parallel_device._base.running import running
from parallel_device._driver import eager
from parallel_device._driver.device import ParallelDevice, usable_engine
from parallel_device._driver.distributed import Distributed, Template, placement_of, take_apart
from parallel_device._driver.engine import Engine, engine_of
from parallel_device._driver.registry import built_ins
from parallel_device._driver.tensor import ParallelTensor
from parallel_device._functions.operand import Operand
from parallel_device._rank.commands import Compute, Run
from parallel_device._rank.context import refuse_inside_step
from parallel_device._rank.handles import Handle, record_of
from parallel_device._rank.resource import Resource
from parallel_device.errors import InvalidArgumentError, ParallelDeviceError
from parallel_device.variables import _ops


class VariableRecord(NamedTuple):
    engine: Engine
    handle: Any  # A tensor. On a Ray worker, unpickling puts that rank's resource here.
    name: str | None
    template: Template | None  # If it is sharded.


class Variable(Operand):
    """One mutable slot per rank. In arithmetic it acts as its value.

    Steps are atomic: if one fails, every variable keeps the value that it had before.

    Args:
        initial: A host value for every rank, a tensor with each rank's own, or a sharded array,
            whose layout is kept. Without one, the variable cannot be read until it is assigned.
        device: Needed unless `initial` is a tensor.
        shape: What every value must fit; None in it is any length. By default, the first value's.
        dtype: What every value is cast to. By default, the first value's.
        name: For error messages.
    """

    __slots__ = ("__weakref__", "_record")

    _apply = staticmethod(eager.apply)

    def __init__(
        self,
        initial: Any = None,
        *,
        device: ParallelDevice | None = None,
        shape: Any = None,
        dtype: Any = None,
        name: str | None = None,
    ) -> None:
        engine = None if device is None else usable_engine(device, "Variable")
        initial, template = value_of(initial), None
        is_at_home = isinstance(initial, Hosted) and engine in (None, placement_of(initial))
        if is_at_home or isinstance(initial, Distributed):
            initial, template = take_apart(initial)
            if shape is not None and not fits(template.shape, shape_pattern(shape, "shape")):
                raise InvalidArgumentError(f"The value has shape {template.shape}, not {shape}.")
            shape = None
        if engine is None and not isinstance(initial, Handle):
            raise InvalidArgumentError(
                "A Variable needs a device: pass device=dev, or a tensor as its initial value. "
                "It is made on the driver, not inside a step."
            )
        engine = engine or engine_of(initial)
        engine.refuse_if_nested("Variable")
        attrs = {"shape": shape, "dtype": check_dtype(dtype), "name": name}
        if initial is None:
            command = Compute("var_handle", _ops.var_handle, (), attrs)
        else:
            command = Compute("Variable", _ops.initialised_handle, (_one_value(initial),), attrs)
        self._record = VariableRecord(engine, engine.run(command), name, template)

    @property
    def name(self) -> str | None:
        return self._record.name

    @property
    def handle(self) -> ParallelTensor:
        """What the variable ops of `execute` take as their first input."""
        handle: ParallelTensor = self._record.handle
        return handle

    @property
    def shape(self) -> tuple[int | None, ...]:
        if self._record.template is not None and running.context is None:
            return self._record.template.shape
        shapes = {resource.value_shape for resource in self._resources()}
        if len(shapes) == 1 and (shape := shapes.pop()) is not None and None not in shape:
            return shape
        current_shape: tuple[int | None, ...] = self.read().shape
        return current_shape

    @property
    def dtype(self) -> np.dtype[Any]:
        dtype = self._resources()[0].value_dtype
        return np.dtype(self.read().dtype if dtype is None else dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Any:
        return self.read().size

    def read(self) -> Any:
        """A snapshot: a tensor or sharded array on the driver; this rank's array inside a step."""
        engine, handle, _, template = self._record
        if template is None or running.context:
            return self._run_op(_ops.read_variable)
        if template.copies == () or isinstance(handle, Resource):
            return template.wrap(self._run_op(_ops.read_variable))
        read = functools.partial(_ops.read_copies, group=template.copies)
        return template.wrap(
            engine.run(Run("read_variable", read, (handle,), structure=nests.LEAF))
        )

    def numpy(self) -> Array:
        """A copy of the one value that all ranks hold. Raises if they differ."""
        value, context = self.read(), running.context
        return np.array(value if context is None else context.component.adapt(value))

    def assign(self, value: Any) -> None:
        """Replace the value. Inside a step, this lasts only if the step succeeds."""
        self._run_op(_ops.assign_variable, value)

    def assign_add(self, delta: Any) -> None:
        """Add an array of the variable's shape, or a scalar."""
        self._run_op(_ops.assign_add_variable, delta)

    def assign_sub(self, delta: Any) -> None:
        """Subtract an array of the variable's shape, or a scalar."""
        self._run_op(_ops.assign_sub_variable, delta)

    def destroy(self) -> None:
        """Free the value now. The variable can no longer be read or assigned."""
        self._run_op(_ops.destroy_resource)

    def __iadd__(self, delta: Any) -> Self:  # type: ignore[misc]
        self.assign_add(delta)
        return self

    def __isub__(self, delta: Any) -> Self:  # type: ignore[misc]
        self.assign_sub(delta)
        return self

    def _refuse_in_place(self, other: Any) -> NoReturn:
        raise InvalidArgumentError(
            "Of the in-place operators, a Variable has only += and -=. "
            "Use assign, as in v.assign(v * 2)."
        )

    __imul__ = __itruediv__ = __ifloordiv__ = __imod__ = __ipow__ = __imatmul__ = _refuse_in_place
    __iand__ = __ior__ = __ixor__ = __ilshift__ = __irshift__ = _refuse_in_place

    def __copy__(self) -> Variable:
        """A new variable that starts from this one's value."""
        return Variable(self, name=self._record.name)

    def __deepcopy__(self, memo: object) -> Variable:
        return self.__copy__()

    def __repr__(self) -> str:
        named = "" if self._record.name is None else f"name={self._record.name!r}, "
        try:
            return f"Variable({named}{self.read()!r})"
        except Exception as error:
            return f"Variable({named}unreadable: {error})"

    def _repr_html_(self) -> str | None:
        try:
            value: str = self.read()._repr_html_()
        except ParallelDeviceError:
            return None  # The notebook then shows `repr`, which says why.
        return f"<p><b>Variable</b> {html.escape(self.name or '')}</p>{value}"

    def _value(self) -> Any:
        return self.read()

    def _resources(self) -> list[Resource]:
        handle, context = self._record.handle, running.context
        return [context.holdings.borrow(handle)] if context else list(record_of(handle).parts)

    def _run_op(self, fn: Callable[..., Any], *values: Any) -> Any:
        engine, handle, _, _ = self._record
        if running.context is not None:
            return fn(running.context.holdings.borrow(handle), *values)
        args = handle, *(self._split_value(_one_value(value), fn) for value in values)
        if isinstance(handle, Resource):
            refuse_inside_step()  # This is a thread that a step on Ray has started.
        structure = nests.of_outputs(built_ins[fn.__name__].outputs)
        return engine.run(Compute(fn.__name__, fn, args, structure=structure))

    def _split_value(self, value: Any, fn: Callable[..., Any]) -> Any:
        """Split a value for a whole sharded variable into the ranks' blocks."""
        engine, _, _, template = self._record
        if template is None or isinstance(value, Handle):
            return value
        if np.shape(value) == template.shape:
            return template.fit(engine, value)
        if np.ndim(value) or fn is _ops.assign_variable:
            raise InvalidArgumentError(
                f"A value of shape {np.shape(value)} cannot go into a variable of shape "
                f"{template.shape}."
            )
        return take_apart(value)[0] if isinstance(value, Distributed) else value


variable_record: Callable[[Variable], VariableRecord] = operator.attrgetter("_record")


def variable_of(record: VariableRecord) -> Variable:
    variable = Variable.__new__(Variable)
    variable._record = record  # noqa: SLF001
    return variable


def _one_value(value: Any) -> Any:
    """Make `value` one array or tensor, so that a list is not taken for a nest."""
    value = value_of(value)
    is_ready = isinstance(value, Handle | Distributed) or type(value) in (int, float)
    return value if is_ready else as_array(value)
