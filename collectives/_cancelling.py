"""Giving up one collective or one send. `_rank/cancels.py` says how the ranks agree on that."""

from collections.abc import Callable, Sequence

from parallel_device._rank.cancels import NoticeKind, Turn, Voided
from parallel_device._rank.context import StepContext
from parallel_device._rank.lanes import LaneJob
from parallel_device._rank.layout import Group
from parallel_device._rank.waits import Waiter
from parallel_device.errors import CollectiveCancelledError


def cancel_collective(context: StepContext, job: LaneJob) -> None:
    """Try to cancel a collective. Afterwards, `job.is_cancelled` says how that went."""
    group = job.call.group
    context.layout.refuse_if_alike("Cancelling a collective", group.ranks)
    turn = group.key, job.turn
    if not job.is_done:
        _ask(context, _others(context, group), NoticeKind.ASK, turn, lambda: job.is_done)
    if job.is_cancelled:
        # Each member must hear it from this rank too, or its old report could pass for a deadlock.
        _tell(context, _others(context, group), NoticeKind.VOID, turn)


def abstain(context: StepContext, group: Group) -> None:
    """Under test: cancel the group's next collective, before entering it."""
    waits, context.abstains = context.waits, False
    turn = group.key, waits.entered.get(group.key, 0)
    with waits.mail.lock:
        waits.cancels.abstain(turn)
    _tell(context, _others(context, group), NoticeKind.VOID, turn)


def cancel_send(context: StepContext, to: int, turn: int) -> bool:
    """Ask the receiver to drop a message. Returns False if it has been matched."""
    return _ask(context, [to], NoticeKind.RECALL, (to, turn), lambda: False) == [
        NoticeKind.RECALLED
    ]


def pass_over(context: StepContext, waiter: Waiter, voided: Voided) -> None:
    """Leave a void collective, in the thread that performs it, so that the next starts afresh."""
    context.transport.abandon(waiter, voided.call)
    waiter.cancels.pass_over(voided.call, voided.turn, waiter.mail, context.transport.notify)


def report_cancelled(context: StepContext, name: str, line: str) -> CollectiveCancelledError:
    """Tell the meter of a cancelled call, and return the error to raise for it."""
    if context.meter is not None:
        context.meter.waited(f"cancelled {name}", 0)
    return CollectiveCancelledError(f"{name} at {line} was cancelled.")


def _others(context: StepContext, group: Group) -> list[int]:
    return [rank for rank in group.ranks if rank != context.rank]


def _tell(context: StepContext, ranks: Sequence[int], kind: NoticeKind, turn: Turn) -> None:
    context.waits.cancels.tell(ranks, kind, turn, context.waits.mail, context.transport.notify)


def _ask(
    context: StepContext,
    ranks: Sequence[int],
    kind: NoticeKind,
    turn: Turn,
    is_moot: Callable[[], bool],
) -> list[int]:
    """Ask `ranks`, and wait for their answers. Those come whatever the ranks are doing."""
    waits = context.waits
    answers = waits.cancels.answers[turn] = []
    try:
        _tell(context, ranks, kind, turn)
        context.transport.wait(waits, lambda: is_moot() or len(answers) == len(ranks))
    finally:
        del waits.cancels.answers[turn]
    return answers
