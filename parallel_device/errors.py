"""The errors that the library itself raises. An error from your own code keeps its type."""

from collections.abc import Iterable, Sequence

__all__ = [
    "AlreadyExistsError",
    "CancelledError",
    "CollectiveCancelledError",
    "CollectiveMismatchError",
    "DataLossError",
    "DeadlineExceededError",
    "DeadlockError",
    "FailedPreconditionError",
    "GatherWarning",
    "InvalidArgumentError",
    "NotFoundError",
    "ParallelDeviceError",
    "ResourceExhaustedError",
    "UnavailableError",
    "UnimplementedError",
]


class ParallelDeviceError(Exception):
    """The base of every error here. `code` is the name of the matching gRPC status."""

    code = "UNKNOWN"


class InvalidArgumentError(ParallelDeviceError, ValueError):
    """An argument is wrong, whatever the state of the device."""

    code = "INVALID_ARGUMENT"


class FailedPreconditionError(ParallelDeviceError):
    """The call cannot be made here or now: on a closed device, say, or outside a step."""

    code = "FAILED_PRECONDITION"


class NotFoundError(ParallelDeviceError):
    """Nothing goes by the given name."""

    code = "NOT_FOUND"


class AlreadyExistsError(ParallelDeviceError):
    """The given name is taken."""

    code = "ALREADY_EXISTS"


class CancelledError(ParallelDeviceError):
    """The step was cancelled."""

    code = "CANCELLED"


class DeadlineExceededError(ParallelDeviceError, TimeoutError):
    """The step, or a wait for a request, outlasted its timeout."""

    code = "DEADLINE_EXCEEDED"


class UnavailableError(ParallelDeviceError):
    """A worker has died, or the cluster cannot be reached. `ranks` are those known to be lost."""

    code = "UNAVAILABLE"

    def __init__(self, *args: object, ranks: Iterable[int] = ()) -> None:
        super().__init__(*args)
        self.ranks = sorted(ranks)


class DataLossError(ParallelDeviceError):
    """The data is gone or damaged."""

    code = "DATA_LOSS"


class ResourceExhaustedError(ParallelDeviceError, MemoryError):
    """There is too little of something, such as a cluster's CPUs.

    From `recover`, `ranks` are all those that are dead.
    """

    code = "RESOURCE_EXHAUSTED"
    ranks: Sequence[int] = ()


class UnimplementedError(ParallelDeviceError, NotImplementedError):
    """The operation is not supported."""

    code = "UNIMPLEMENTED"


class CollectiveCancelledError(CancelledError):
    """One collective or message was cancelled. It may be caught, and the step then goes on."""


class CollectiveMismatchError(InvalidArgumentError):
    """The ranks disagree on a collective, or a message was never received."""


class DeadlockError(FailedPreconditionError):
    """Some ranks wait for something that can no longer happen."""


class GatherWarning(UserWarning):
    """A large split array was brought to the driver, although nobody asked for that."""
