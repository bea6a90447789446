"""The driver's part in a job: it runs the ranks, passes on signals, and says how the job ended."""

import contextlib
import signal
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from parallel_device._api import CancellationManager, ParallelDevice, errors, profile
from parallel_device._cli.looking import run_aside, show_ranks
from parallel_device._cli.mpiexec import streams
from parallel_device._cli.mpiexec.job import (
    Ending,
    Failure,
    Job,
    RankFailed,
    Ranks,
    in_terms_of_a_job,
    new_failure,
)
from parallel_device._cli.mpiexec.silence import watching_for_silence
from parallel_device._cli.mpiexec.supervisor import Processes
from parallel_device._cli.mpiexec.threads import ThreadRanks, limit_exit
from parallel_device._driver.device import usable_engine
from parallel_device._driver.diagnosis import unreceived_messages
from parallel_device._driver.engine import Engine

_PASSED_ON = signal.SIGTERM, signal.SIGHUP, signal.SIGUSR2
_TIMED_OUT = 124  # As the `timeout` command's status.


def run_job(
    dev: ParallelDevice, job: Job, on_ray: bool, timeout: float | None, trace: Path | None
) -> int:
    """Run the job on the device's ranks, print why it failed if it did, and return its status."""
    with streams.connected(dev) if on_ray else contextlib.nullcontext() as taps:
        try:
            ranks = ThreadRanks(dev, job) if taps is None else Processes(dev, job, taps)
        except RankFailed as error:
            outcome = error.args[0]
        else:
            outcome = _run_to_the_end(dev, ranks, timeout, trace)
    if outcome is None:
        return 0
    if outcome.text:
        print(outcome.text, file=sys.stderr)
    if not on_ray:
        limit_exit(outcome.status)
    return int(outcome.status)


def _run_to_the_end(
    dev: ParallelDevice, ranks: Ranks, timeout: float | None, trace: Path | None
) -> Failure | None:
    stopped, is_interrupted = None, False
    try:
        with profile(dev) if trace else contextlib.nullcontext() as report:
            _run(usable_engine(dev, "mpiexec"), ranks, timeout)
    except KeyboardInterrupt as error:
        text = "\n".join([*getattr(error, "__notes__", ()), "Interrupted."])
        stopped, is_interrupted = new_failure(128 + signal.SIGINT, text), True
    except errors.DeadlineExceededError as error:
        late = str(error).partition(", ")[2]
        late = "\n".join([late, *getattr(error, "__notes__", ())])
        stopped = new_failure(_TIMED_OUT, f"The job passed its timeout of {timeout:g} s, {late}")
    except (Exception, SystemExit) as error:
        stopped = new_failure(1, in_terms_of_a_job(error), is_ours=True)
    try:
        endings = ranks.dismiss(is_interrupted, stopped is None)
    except errors.UnavailableError as error:
        return new_failure(1, in_terms_of_a_job(error))
    if failures := [own for own in (stopped, *(each.failure for each in endings)) if own]:
        return stopped if is_interrupted else min(failures)
    _warn_of_unreceived(endings)
    if report and trace:
        report.save_trace(trace)
    return None


def _run(engine: Engine, ranks: Ranks, timeout: float | None) -> None:
    """Watch the ranks until they finish. A signal ends that step, and the next passes it on."""
    signals = ranks.signals if isinstance(ranks, Processes) else None
    deadline = None if timeout is None else time.monotonic() + timeout
    cancellation = CancellationManager()

    def pass_on(number: int, frame: object) -> None:
        signals.append(number)  # type: ignore[union-attr]
        cancellation.cancel()

    def show_then_pass_on() -> None:
        show_ranks(engine)
        if signals is not None:
            pass_on(signal.SIGUSR1, None)

    with (
        _handling(() if signals is None else _PASSED_ON, pass_on),
        _handling([signal.SIGUSR1], lambda number, frame: run_aside(show_then_pass_on)),
        watching_for_silence(engine),
    ):
        while True:
            try:
                return ranks.run(cancellation, deadline and max(deadline - time.monotonic(), 1e-3))
            except errors.CancelledError:
                if not (signals and cancellation.is_cancelled):
                    raise
                cancellation = CancellationManager()


@contextlib.contextmanager
def _handling(numbers: Iterable[int], handler: Callable[[int, object], None]) -> Iterator[None]:
    """Handle those signals for a while. One that is ignored, as under `nohup`, stays so."""
    heeded = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]
    usual = {number: signal.signal(number, handler) for number in heeded}
    try:
        yield
    finally:
        for number, own in usual.items():
            signal.signal(number, own)


def _warn_of_unreceived(endings: list[Ending]) -> None:
    reports = {
        rank: own.progress._replace(may_leave_mail=False)
        for rank, own in enumerate(endings)
        if own.progress is not None
    }
    if (error := unreceived_messages(reports)) is not None:
        print(f"Warning: {in_terms_of_a_job(error).partition(': ')[2]}", file=sys.stderr)
