"""What the driver and the ranks of a job tell each other."""

import signal
import time
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from parallel_device._base.cancellation import CancellationManager
from parallel_device._cli.programs import Invocation
from parallel_device._rank.news import Progress

# A rank that has failed has this long to end while MPI still works. Once the job is stopped, the
# others have as long again before their scripts are interrupted, and then the rest to end.
MOMENT_SECONDS, ENDING_SECONDS = 1.0, 5.0


class Job(NamedTuple):
    program: Invocation
    synchronous_sends: bool
    tags_output: bool
    is_traced: bool


class Failure(NamedTuple):
    """Why a rank or the job failed. They sort so that the least is the root cause."""

    is_ours: bool  # An error of the library's, such as a broken link, may follow from another.
    time: float
    status: int
    text: str


def new_failure(status: int, text: str, is_ours: bool = False) -> Failure:
    return Failure(is_ours, time.time(), status, text)


def exit_failure(rank: int, status: int) -> Failure:
    """The failure of a rank that has exited. A negative status is that of a signal."""
    if status >= 0:
        return new_failure(status % 256 or 1, f"Rank {rank} exited with status {status}.")
    return new_failure(128 - status, f"Rank {rank} was killed: {signal.strsignal(-status)}.")


class Ending(NamedTuple):
    failure: Failure | None
    progress: Progress | None


class RankFailed(Exception):
    """Stops the step when a rank has failed. The rank's `Ending` says why."""


class Ranks(Protocol):
    """The driver's hold on a job's ranks."""

    def run(self, cancellation: CancellationManager, timeout: float | None) -> None:
        """Return once all have finished."""

    def dismiss(self, is_interrupted: bool, has_succeeded: bool) -> list[Ending]:
        """Let them end, or make them."""


def environment(rank: int, size: int, neighbours: Sequence[int]) -> dict[str, str]:
    """The variables in which MPICH's and Open MPI's launchers tell a rank its place."""
    local = neighbours.index(rank), len(neighbours)
    names = {
        ("PMI_RANK", "PMI_SIZE"): (rank, size),
        ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"): (rank, size),
        ("MPI_LOCALRANKID", "MPI_LOCALNRANKS"): local,
        ("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"): local,
    }
    return {name: str(n) for pair, ns in names.items() for name, n in zip(pair, ns, strict=True)}


def in_terms_of_a_job(error: BaseException) -> str:
    text = f"{type(error).__name__}: {error}".partition("\nCall recover")[0]
    for ours, theirs in _WORDS.items():
        text = text.replace(ours, theirs)
    return text


_WORDS = {
    "the step can": "the job can",
    "this step": "their communicator",
    "in the same step": "on the same communicator",
    "the device has": "the job has",
}
