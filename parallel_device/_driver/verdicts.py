"""The wording of mismatches and deadlocks."""

import functools
from collections.abc import Collection, Mapping, Sequence

from parallel_device._base.text import name_ranks, rank_table, shorten
from parallel_device._rank.news import ANY, Call, Channel, MpiLine, Pattern, Wait
from parallel_device.errors import CollectiveMismatchError, DeadlockError

_MOST_LEAVES = _MOST_PER_RANK = 3
_MPI_ADVICE = {
    "mismatch": "Every rank of a communicator must call the same collectives in the same order, "
    "with the same root and op. Reductions also need the same count and datatype.",
    "buffering": "MPI may keep a send waiting until its receive is posted, so no program can "
    "rely on buffering. Post an Irecv first, or use Sendrecv.",
    "pairing": "Every rank of a communicator must call each of its collectives, and each receive "
    "needs a send with the same tag and communicator.",
}

Unmatched = Mapping[Channel, tuple[int, str]]  # How many are left, and the line of the last.


def deadlock(
    hopes: Mapping[int, Sequence[tuple[Wait, list[int]]]],
    returned: Collection[int],
    unmatched: Unmatched,
) -> DeadlockError:
    """Word a deadlock. `hopes` are each rank's waits, with the ranks that will never end them."""
    name = functools.cache(name_ranks)
    rows = dict.fromkeys(returned, "has returned")
    for rank, waits in hopes.items():
        texts = []
        for (on, _, line, _), ranks in waits[:_MOST_PER_RANK]:
            which = "any of " if isinstance(on, Pattern) and len(ranks) > 1 else ""
            texts.append(f"for {which}{name(tuple(ranks))} in {_describe_wait(on, line)} at {line}")
        rows[rank] = f"waits {_some_of(texts, len(waits), ', or ')}"
    left = f"These messages wait unmatched:\n{_messages(unmatched)}\n" if unmatched else ""
    advice = (
        "Every rank of a group must call each of its collectives, and each recv needs a send."
        if returned
        else "The waits form a cycle: order the calls so that one of these ranks can go first."
    )
    in_mpi = [wait.on for own in hopes.values() for wait, _ in own if type(wait.line) is MpiLine]
    if in_mpi and (returned or unmatched):
        kinds = {type(on) for on in in_mpi} if not returned else {Call}
        causes = ["pairing"] * (kinds != {Channel}) + ["buffering"] * (Channel in kinds)
        advice = " ".join(_MPI_ADVICE[cause] for cause in causes)
    return DeadlockError(f"the step can never finish.\n{rank_table(rows)}\n{left}{advice}")


def never_received(unmatched: Unmatched) -> CollectiveMismatchError:
    return CollectiveMismatchError(
        f"a message was never received.\n{_messages(unmatched)}\n"
        f"Each send needs a recv with the same tag, in the same step."
    )


def mismatch(waits: Mapping[int, Wait], absent: dict[int, str]) -> CollectiveMismatchError:
    calls = {rank: wait.on for rank, wait in waits.items() if isinstance(wait.on, Call)}
    distinct = list({call.digest: call for call in calls.values()}.values())
    first = distinct[0]
    paths = {path for call in distinct for path in call.leaves}
    disputed = {path for path in paths if len({call.leaves.get(path) for call in distinct}) > 1}
    rows = {
        r: f"{_describe(c, waits[r].line, disputed)} at {waits[r].line}" for r, c in calls.items()
    }
    if any(isinstance(wait.line, MpiLine) for wait in waits.values()):
        advice = _MPI_ADVICE["mismatch"]
    elif any(call.kind != first.kind for call in distinct):
        advice = "Every rank of a group must call the same collectives in the same order."
    elif any(call.options != first.options for call in distinct):
        advice = f"{first.kind} needs the same options on every rank."
    elif len({call.outline for call in distinct} - {"None"}) > 1:
        advice = f"{first.kind} needs the same nest on every rank."
    elif len({call.dtypes for call in distinct} - {()}) > 1:
        advice = f"{first.kind} needs the same dtype on every rank."
    else:
        advice = first.advice
    turn = next(iter(waits.values())).turn
    return CollectiveMismatchError(
        f"the ranks disagree on collective {turn} of this step.\n"
        f"{rank_table(rows | absent)}\n{advice}"
    )


def _describe(call: Call, line: str, disputed: Collection[str] = ()) -> str:
    """Write a call, such as `all_reduce(float32[3], op="sum")`, with disputed leaves first."""
    if call.outline == "()":
        value = ""
    elif "" in call.leaves:
        value = call.leaves[""]
    else:
        paths = sorted(call.leaves, key=lambda path: path not in disputed)
        shown = [f"{shorten(path, 60)}: {call.leaves[path]}" for path in paths[:_MOST_LEAVES]]
        if len(paths) > _MOST_LEAVES:
            shown.append(f"{len(paths) - _MOST_LEAVES} more")
        value = shorten(call.outline, 40) + (f" with {', '.join(shown)}" if shown else "")
    return f"{getattr(line, 'call', call.kind)}({', '.join(filter(None, [value, call.options]))})"


def _describe_wait(on: Call | Pattern | Channel, line: str) -> str:
    if isinstance(on, Call):
        return _describe(on, line)
    tag = shorten(repr(on.tag), 40)
    if isinstance(line, MpiLine):
        return f"{line.call}(tag={'ANY_TAG' if on.tag is ANY else tag})"
    return f"recv(tag={tag})" if isinstance(on, Pattern) else f"send(tag={tag}, synchronous=True)"


def _messages(unmatched: Unmatched) -> str:
    by_sender: dict[int, list[str]] = {}
    for (source, to, tag, _), (count, line) in unmatched.items():
        name = getattr(line, "call", "send")
        text = f"{name}(tag={shorten(repr(tag), 40)}) to rank {to} at {line}"
        by_sender.setdefault(source, []).append(text + f", and {count - 1} before" * (count > 1))
    return rank_table(
        {rank: _some_of(own[:_MOST_PER_RANK], len(own), "; ") for rank, own in by_sender.items()}
    )


def _some_of(texts: list[str], total: int, separator: str) -> str:
    return separator.join(texts + [f"{total - len(texts)} more"] * (total > len(texts)))
