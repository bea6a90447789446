"""Freeing a group that was made for a while, as MPI's communicators are."""

from parallel_device._rank.context import StepContext
from parallel_device._rank.layout import Group

# Forgetting a group takes a notice to each member. Few programs free this many, so few send any.
MOST_FREED = 1024


def free_group(context: StepContext, group: Group) -> None:
    """Promise to begin no more collectives of `group`. `_rank/retiring.py` says what follows."""
    waits = context.waits
    with waits.mail.lock:
        freed = waits.cancels.retirements.freed
        if group.key in waits.entered:
            freed.add(group)
        idle = freed - _groups_in_use(context) if len(freed) > MOST_FREED else set()
        freed -= idle
    for retired in idle:
        waits.cancels.retire(retired, waits.mail, context.transport.notify)


def _groups_in_use(context: StepContext) -> set[Group]:
    """Those in which the rank has a request, or another of its threads is blocked."""
    threads = context.waits.crew.members().values() if context.waits.crew else ()
    blocking = filter(None, (waits.collective() for waits in threads if waits))
    return {job.call.group for job in list(context.jobs)} | {call.group for call, _ in blocking}
