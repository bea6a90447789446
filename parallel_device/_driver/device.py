"""`ParallelDevice`: the public calls. They check their arguments and give the engine commands."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from typing import Any, Self, TypeVar

import numpy as np

from parallel_device._backends.interface import BackendOptions
from parallel_device._backends.ray import references
from parallel_device._base import nests, notebook
from parallel_device._base.arrays import (
    Array,
    Simulated,
    as_array,
    cut,
    even_lengths,
    host_value_of,
    value_of,
)
from parallel_device._base.cancellation import CancellationManager, checked_limits
from parallel_device._base.checks import at_most, axis_of, can_concatenate, integer
from parallel_device._base.text import rank_table, shorten
from parallel_device._driver import mending
from parallel_device._driver.engine import Engine
from parallel_device._driver.local import Local
from parallel_device._driver.nested import Inner
from parallel_device._driver.opening import start_backend
from parallel_device._driver.policy import check_placement
from parallel_device._driver.queue.engine import AsyncEngine
from parallel_device._driver.registry import Registry
from parallel_device._driver.results import PIECES, Expected, line_up, shape_patterns
from parallel_device._driver.tensor import ParallelTensor, check_holds_arrays, fetch
from parallel_device._functions.names import own_name
from parallel_device._functions.operand import Operand, check_pure
from parallel_device._rank.commands import (
    Command,
    Compute,
    CopyOff,
    CopyOn,
    Stream,
    UsersRun,
    identity,
)
from parallel_device._rank.custom import CustomDevice
from parallel_device._rank.handles import record_of, records_in
from parallel_device._rank.layout import Layout, Nestable
from parallel_device._rank.news import Outputs
from parallel_device.errors import InvalidArgumentError, UnimplementedError

T = TypeVar("T")
OpSpec = str | Callable[..., Any]


class ParallelDevice(Nestable):
    """Several devices, numbered by rank, that run the same NumPy code on their own data.

    Args:
        components: How many ranks, or for each a name such as "CPU:1" or "GPU:0", a
            `CustomDevice`, or another `ParallelDevice`.
        backend: "threads", "ray", a `Ray` with options, or a `Simulator`.
        mesh: Named axes and their sizes, which the ranks fill in row-major order.
        is_async: Whether ops return at once, and run in the background.
        in_flight_limit: How many of them may be unfinished before the caller is held back.
        timeout: The seconds that a step may take, unless its call says otherwise.
    """

    def __init__(
        self,
        components: int | Sequence[str | CustomDevice | ParallelDevice],
        *,
        backend: str | BackendOptions = "threads",
        mesh: Mapping[str, int] | None = None,
        is_async: bool = False,
        in_flight_limit: int = 1024,
        timeout: float | None = None,
    ) -> None:
        layout = Layout(components, mesh)
        timeout = checked_limits(timeout=timeout).timeout
        limit = integer(in_flight_limit, "in_flight_limit", at_least=1)
        given = dict(enumerate(components)) if isinstance(components, Iterable) else {}
        self._inner = {
            rank: usable_engine(item, "A component")
            for rank, item in given.items()
            if isinstance(item, ParallelDevice)
        }
        if self._inner and (is_async or backend != "threads"):
            raise UnimplementedError(
                "A device with a ParallelDevice as a component must be synchronous and on threads, "
                "since its ranks drive the inner devices. Those may be on Ray, or asynchronous."
            )
        opened = start_backend(backend, layout, given)
        try:
            basics = layout, opened, timeout, ParallelTensor
            engine = AsyncEngine(*basics, in_flight_limit=limit) if is_async else Engine(*basics)
            engine.nested = list(self._inner.values())
            self._attach(engine)
            engine.hold_backend()
        except BaseException:
            opened.close()
            raise

    @property
    def components(self) -> tuple[str, ...]:
        """Each rank's name."""
        return self._engine.layout.names

    @property
    def device_ids(self) -> ParallelTensor:
        """A tensor that holds each rank's number."""
        ids: ParallelTensor = self.pack(range(len(self)))
        return ids

    def __len__(self) -> int:
        return self._engine.layout.size

    def pack(self, values: Iterable[Any]) -> Any:
        """Copy one value or nest to each rank. Shapes may differ between ranks; dtypes may not.

        A Ray `ObjectRef` stands for its value, which the rank fetches itself.
        """
        self._engine.check_usable()
        if not isinstance(values, Iterable) or isinstance(values, Mapping | str | set | Operand):
            raise InvalidArgumentError(
                f"pack needs a list with one value per rank, but got {type(values).__name__}."
            )
        per_rank = at_most(values, len(self))
        if len(per_rank) != len(self):
            count = len(values) if isinstance(values, Sized) else len(per_rank)
            given = "more" if count > len(self) and not isinstance(values, Sized) else count
            raise InvalidArgumentError(
                f"pack needs {len(self)} values, one per rank, but got {given}."
            )
        per_rank = [
            nests.map_leaves(functools.partial(self._check_packable, rank), nest)
            for rank, nest in enumerate(per_rank)
        ]
        if any(map(references.is_reference, nests.leaves_of(per_rank))):
            self._engine.refuse_if_nested("pack of Ray's objects")
            return self._engine.run(Stream("pack", references.fetch, (), per_rank))
        outputs = [Outputs(*nests.flatten(nest)) for nest in per_rank]
        line_up(outputs, "The values given to pack")
        return self._engine.run(CopyOn("pack", outputs[0].structure, per_rank=per_rank))

    def replicate(self, value: Any) -> Any:
        """Copy the same value or nest to every rank."""
        self._engine.check_usable()
        nest = nests.map_leaves(host_array, value)
        return self._engine.run(CopyOn("replicate", nests.flatten(nest)[1], args=(nest,)))

    def split(self, array: Any, axis: int = 0) -> ParallelTensor:
        """Copy one `np.array_split` piece of `array` to each rank."""
        self._engine.check_usable()
        self._engine.refuse_if_nested("split")
        array = host_array(array)
        axis = axis_of(array.shape, axis)
        pieces = cut(array, even_lengths(array.shape[axis], len(self)), axis)
        command = CopyOn("split", nests.LEAF, per_rank=pieces)
        tensor: ParallelTensor = self._engine.run(command, PIECES)
        return tensor

    def unpack(self, tensor: Any) -> list[Any]:
        """Each rank's array, or nest of arrays: writable copies. A nested device gives tensors."""
        self._engine.check_usable()
        tensors = nests.map_leaves(lambda leaf: _tensor_on(self._engine, leaf, "unpack"), tensor)
        per_rank = self._engine.run(CopyOff(identity, (tensors,)))
        return [nests.map_leaves(_writable_copy, nest) for nest in per_rank]

    def concatenate(self, tensor: ParallelTensor, axis: int = 0) -> Array:
        """The components joined into one array: the opposite of `split`."""
        self._engine.check_usable()
        self._engine.refuse_if_nested("concatenate")
        tensor = _tensor_on(self._engine, tensor, "concatenate")
        shapes = tensor.shapes
        axis = axis_of(shapes[0], axis)
        if not can_concatenate(shapes, axis):
            raise InvalidArgumentError(
                f"concatenate needs shapes that differ only along axis {axis}.\n"
                f"{rank_table(dict(enumerate(map(str, shapes))))}"
            )
        return np.concatenate(fetch(tensor), axis, dtype=tensor.dtype)

    def run(
        self,
        fn: Callable[..., Any],
        *args: Any,
        cancellation: CancellationManager | None = None,
        timeout: float | None = None,
    ) -> Any:
        """Call `fn` on every rank at once, and return its results as a tensor or nest of them.

        Tensors, passed or captured, act as that rank's read-only array; other arguments go to
        every rank. If any rank fails, all are cancelled, no variable changes, and the root cause
        is raised.
        """
        if not callable(fn):
            raise InvalidArgumentError(f"run needs a function, but got {fn!r}.")
        self._engine.refuse_if_nested("run")
        limits = checked_limits(cancellation, timeout)
        return self._engine.run(UsersRun(own_name(fn), fn, args), limits=limits)

    def execute(
        self,
        op: OpSpec,
        inputs: Sequence[Any],
        attrs: Mapping[str, Any] | None = None,
        *,
        expected_max_outputs: int | None = None,
        cancellation: CancellationManager | None = None,
        timeout: float | None = None,
    ) -> list[ParallelTensor]:
        """Call `op(*inputs, **attrs)` on every rank, and return a flat list of its outputs.

        `op` is a NumPy function's name, a registered name, or a callable.
        """
        command, expected = self._plan(op, inputs, attrs, expected_max_outputs)
        outputs = self._engine.run(command, expected, checked_limits(cancellation, timeout))
        return nests.leaves_of(outputs)

    def start_execute(
        self,
        op: OpSpec,
        inputs: Sequence[Any],
        attrs: Mapping[str, Any] | None = None,
        *,
        expected_max_outputs: int | None = None,
        cancellation: CancellationManager | None = None,
    ) -> None:
        """Start what `execute` would, and return at once. This thread's next call is `join`."""
        command, expected = self._plan(op, inputs, attrs, expected_max_outputs)
        # The caller is free to change its arrays as soon as this returns.
        args, kwargs = nests.map_leaves(_snapshot, (command.args, command.kwargs))
        snapshot = UsersRun(command.name, command.fn, args, kwargs, structure=command.structure)
        self._engine.start(snapshot, expected, checked_limits(cancellation))

    def join(
        self, expected_output_shapes: Sequence[Any] | None = None, *, timeout: float | None = None
    ) -> list[ParallelTensor]:
        """Wait for this thread's `start_execute`, and return what `execute` would.

        If shapes are given, one per output, the outputs must fit them; None is any length.
        """
        return nests.leaves_of(self._engine.join(shape_patterns(expected_output_shapes), timeout))

    def register_function(self, name: str, fn: Callable[..., Any]) -> None:
        """Let `execute` call `fn` by name. On Ray it is sent once, as it is now."""
        self._engine.check_usable()
        self._engine.refuse_if_nested("register_function")
        self._functions.register(name, fn, self._engine.backend)

    def remove_function(self, name: str) -> None:
        """Forget a function that `register_function` has named."""
        self._engine.check_usable()
        self._functions.remove(name)

    def async_wait(self) -> None:
        """Wait for all the ops issued so far, and raise the first error among them."""
        self._engine.wait()

    def clear_error(self) -> None:
        """Wait for all the ops so far, and forget any error, so that the device takes ops again."""
        self._engine.clear_error()

    def stacks(self) -> list[str]:
        """Where each rank is now, as text. Any thread may ask, and a running step goes on.

        For a rank that is idle, dead or silent for two seconds, the text says that.
        """
        return [sighting.text() for sighting in self._engine.sightings().values()]

    def local(
        self,
        factory: Callable[[], T],
        *,
        snapshot: Callable[[T], Any] | None = None,
        restore: Callable[[T, Any], object] | None = None,
    ) -> Local[T]:
        """Keep what `factory` makes on each rank, such as a model, for steps to `get`.

        After a failed step it is put back by `restore(obj, snapshot(obj))`, or else is lost.
        """
        return Local(usable_engine(self, "local"), factory, snapshot, restore)

    def recover(self, heal: Any = None) -> list[int]:
        """Replace dead workers, and return their ranks.

        The variables in the nest `heal` are refilled from the other ranks, which must agree.
        Whatever else the dead held raises `DataLossError` until it is assigned.
        """
        self._engine.check_usable()
        kept = mending.kept(self._engine, heal, "heal")
        replaced = self._engine.recover()
        kept.heal()
        return replaced

    def resize(
        self, count: int, keep: Any = None, *, mesh: Mapping[str, int] | None = None
    ) -> tuple[ParallelDevice, Any]:
        """Close this device, and return one of `count` ranks with the variables in `keep` on it.

        The living workers move over. As for `heal`, their copies of a variable must agree. If it
        fails or is interrupted, this device is as it was.
        """
        return mending.resize(usable_engine(self, "resize"), count, keep, mesh, device_of)

    def close(self) -> None:
        """Cancel any running step, and free the threads, actors and shared memory."""
        self.__exit__(None)

    def __enter__(self) -> Self:
        self._engine.check_usable()
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self._engine.before_closing(finishes_work=not any(exception[:1]))
        finally:
            self._engine.close()

    def __repr__(self) -> str:
        names = self.components
        listed = list(names) if len(names) <= 8 else f"[{names[0]!r}, ..., {names[-1]!r}]"
        return f"ParallelDevice({listed})"

    def _repr_html_(self) -> str:
        mesh = self._engine.layout.mesh
        facts = {"ranks": len(self), "mesh": mesh or None, "closed": self._engine.closed or None}
        picture = notebook.picture_of_ranks(list(mesh.values()) or [len(self)])
        return notebook.card("ParallelDevice", facts, repr(self), picture)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self  # A copy of a model has variables of its own, on the same device.

    def __getstate__(self) -> dict[str, Any]:
        # A function sent to Ray may have captured its device. Only a stand-in engine travels.
        return {"_engine": self._engine}

    def _attach(self, engine: Engine) -> None:
        self._engine, self._functions = engine, Registry()
        engine.device = weakref.ref(self)

    def _check_packable(self, rank: int, leaf: Any) -> Any:
        if rank in self._inner and isinstance(leaf, Operand):
            return Inner(_tensor_on(self._inner[rank], leaf, "pack"))
        return leaf if references.is_reference(leaf) else host_array(leaf)

    def _plan(
        self, op: OpSpec, inputs: Sequence[Any], attrs: Any, max_outputs: int | None
    ) -> tuple[Command, Expected]:
        self._engine.check_usable()
        self._engine.refuse_if_nested("execute")
        if not isinstance(inputs, list | tuple):
            raise InvalidArgumentError(f"inputs must be a list, but got {type(inputs).__name__}.")
        if attrs is not None and not isinstance(attrs, Mapping):
            raise InvalidArgumentError(f"attrs must be a dict of keywords, but got {attrs!r}.")
        if max_outputs is not None:
            max_outputs = integer(max_outputs, "expected_max_outputs", at_least=0)
        args, kwargs = tuple(inputs), dict(attrs or {})
        function, is_numpy = self._functions.find(op, len(args))
        if is_numpy:
            check_pure(function, kwargs)
            check_placement(function, args, kwargs)
            args, kwargs = nests.map_leaves(value_of, (args, kwargs))
        is_piece = is_numpy and any(record.is_piece for record in records_in((args, kwargs)))
        kind = Compute if isinstance(function.call, np.ufunc) else UsersRun
        command = kind(
            function.name, function.call, args, kwargs, structure=nests.of_outputs(function.outputs)
        )
        return command, Expected(is_piece, max_outputs)


def usable_engine(dev: object, caller: str) -> Engine:
    """The engine behind a device. Raises unless this thread may begin a step there."""
    if not isinstance(dev, ParallelDevice):
        raise InvalidArgumentError(
            f"{caller} needs a ParallelDevice, but got {shorten(repr(dev))}."
        )
    engine = dev._engine  # noqa: SLF001
    engine.check_usable()
    return engine


def device_of(engine: Engine) -> ParallelDevice:
    """The user's device or, if only tensors have kept its engine open, a new one."""
    device: ParallelDevice | None = engine.device()
    if device is None:
        device = ParallelDevice.__new__(ParallelDevice)
        device._inner = {}  # noqa: SLF001
        device._attach(engine)  # noqa: SLF001
    return device


def take_engine(dev: ParallelDevice) -> Engine | None:
    """Leave `dev` as if closed and return its engine, unless that may still have work under way."""
    engine = dev._engine  # noqa: SLF001
    if not engine.is_idle():
        return None
    with ParallelDevice(len(dev)) as stand_in:
        dev._attach(stand_in._engine)  # noqa: SLF001
    engine.device = lambda: None
    return engine


def is_closed(dev: ParallelDevice) -> bool:
    return dev._engine.closed  # noqa: SLF001


def _tensor_on(engine: Engine, leaf: Any, caller: str) -> ParallelTensor:
    tensor = value_of(leaf)
    if not isinstance(tensor, ParallelTensor):
        raise InvalidArgumentError(f"{caller} needs tensors, but got {type(leaf).__name__}.")
    record_of(tensor).check_on(engine.layout)
    check_holds_arrays(tensor)
    return tensor


def host_array(value: Any) -> Array:
    """Convert a value to an array, and refuse one that is already on a device."""
    value = host_value_of(value)
    if isinstance(value, Operand) and not isinstance(value, Simulated):
        raise InvalidArgumentError(
            f"Expected a host value, but got a {type(value).__name__}, which is already on this or "
            f"another device. Use its device's unpack to get the arrays."
        )
    return as_array(value)


def _writable_copy(leaf: Any) -> Any:
    return leaf if isinstance(leaf, ParallelTensor) else np.array(leaf)


def _snapshot(leaf: Any) -> Any:
    return np.array(leaf, order="K") if isinstance(leaf, np.ndarray) else leaf
