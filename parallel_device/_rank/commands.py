"""What the driver asks of the ranks. The same on every backend.

A command is what the caller asked for, and `Settings` are what the engine decided about its step.
"""

import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from parallel_device._base.nests import Structure
from parallel_device._base.numpy_settings import NumpySettings
from parallel_device._rank.trials import Trial


def identity(value: Any) -> Any:
    return value


class Command:
    """Each rank calls `fn(*args, **kwargs)`. Here are the defaults for fields that a kind lacks."""

    name: str
    fn: Callable[..., Any]
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = types.MappingProxyType({})
    # If given, each rank gets its own item, and no other, as its first argument.
    per_rank: Sequence[Any] | None = None
    # The result's structure, if it is known beforehand. Such a command is pure but for its writes
    # to variables, and an asynchronous device queues it.
    structure: Structure | None = None
    # Whether the result goes to the driver as it is, instead of staying on the ranks as tensors.
    fetches: bool = False
    only_reads = False  # As does any that fetches. Its failure then holds up no later op.
    # Our own code may write to the inputs that nothing else shows.
    runs_users_code = False


@dataclass(frozen=True)
class Execute(Command):
    """What custom devices see as an op. The other kinds only copy."""

    name: str
    fn: Callable[..., Any]
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    per_rank: Sequence[Any] | None = None
    structure: Structure | None = None


class Run(Execute):
    """Any function. It may call collectives, and take any time."""


class UsersRun(Run):
    """A run of a function that the user gave."""

    runs_users_code = True


class RunWithNotes(Run):
    """A run whose ranks also send the driver the `note` that they leave in their context."""


class RunProgram(RunWithNotes):
    """Many ops at once. A custom device is shown each of them, and not the command."""


class Compute(Execute):
    """A function of NumPy's or ours that needs no other rank, and is quick on small arrays."""


@dataclass(frozen=True)
class CopyOn(Command):
    """Make tensors of a nest of host arrays: the one in `args`, or each rank's own."""

    name: str
    structure: Structure
    args: Sequence[Any] = ()
    per_rank: Sequence[Any] | None = None

    fn = staticmethod(identity)


@dataclass(frozen=True)
class CopyOff(Command):
    """Bring the driver what `fn` makes of each rank's arrays."""

    fn: Callable[..., Any]
    args: Sequence[Any]

    name = "unpack"
    fetches = True


@dataclass(frozen=True)
class Stream(Command):
    """A long copy, through files or in instalments, that should linger in no buffer on its way."""

    name: str
    fn: Callable[..., Any]
    args: Sequence[Any]
    per_rank: Sequence[Any] | None = None
    fetches: bool = False
    only_reads: bool = False


class Settings(NamedTuple):
    in_caller: bool  # Whether a rank runs it in the thread that delivers it, and not in its own.
    line: str
    numpy: NumpySettings
    timeout: float | None
    trial: Trial | None
    is_profiled: bool
