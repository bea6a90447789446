"""The wording that error messages share. It stays short however many ranks there are."""

import functools
import os
import sys
from collections.abc import Iterable, Mapping
from types import FrameType

_MOST_LISTED = 6
_NOT_THE_USERS = {"parallel_device", "numpy", "autograd", "optree"}
_NOT_THE_USERS |= {"contextlib", "importlib", "threading"}
_basename = functools.lru_cache(maxsize=256)(os.path.basename)


def name_ranks(ranks: Iterable[int]) -> str:
    """List ranks in few words, such as "rank 0, rank 2 to rank 999"."""
    runs: list[list[int]] = []
    for rank in sorted(ranks):
        if runs and runs[-1][-1] == rank - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    listed = ", ".join(
        f"rank {run[0]} to rank {run[-1]}" if len(run) > 4 else ", ".join(f"rank {r}" for r in run)
        for run in runs[:_MOST_LISTED]
    )
    rest = sum(map(len, runs[_MOST_LISTED:]))
    return f"{listed} and {rest} more" if rest else listed


def rank_table(texts: Mapping[int, str]) -> str:
    """One indented line for each distinct text, after the ranks that it applies to."""
    ranks_by_text: dict[str, list[int]] = {}
    for rank in sorted(texts):
        ranks_by_text.setdefault(texts[rank], []).append(rank)
    rows = list(ranks_by_text.items())
    labels = {text: name_ranks(ranks) + ":" for text, ranks in rows[:_MOST_LISTED]}
    width = max(map(len, labels.values()))
    lines = [f"  {label:{width}} {text}" for text, label in labels.items()]
    if rest := sum(len(ranks) for _, ranks in rows[_MOST_LISTED:]):
        lines.append(f"  ... and {rest} more")
    return "\n".join(lines)


def add_note(error: BaseException, note: str) -> None:
    """Add a note to an error, unless it has that one. This works on a frozen dataclass too."""
    notes = vars(error).setdefault("__notes__", [])
    if note not in notes:
        notes.append(note)


def shorten(text: str, width: int = 120) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."


def user_frame(skip: int = 0) -> tuple[FrameType | None, int]:
    """The innermost frame of the user's code, and its `stacklevel` as seen from the caller.

    Looking at a frame takes a while, so `skip` those that are sure to be ours.
    """
    frame: FrameType | None = sys._getframe(level := skip + 1)
    while frame is not None and _is_plumbing(frame.f_globals.get("__name__")):
        frame, level = frame.f_back, level + 1
    return frame, level


def user_line(skip: int = 1) -> str:
    """The `file:line` of the user's code that led here, or "" if this thread runs none."""
    frame, _ = user_frame(skip + 1)
    return "" if frame is None else f"{_basename(frame.f_code.co_filename)}:{frame.f_lineno}"


@functools.lru_cache(maxsize=1024)
def _is_plumbing(module: object) -> bool:
    return str(module).partition(".")[0] in _NOT_THE_USERS


def show_seconds(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:.{2 if seconds * scale < 10 else 1}f} {unit}" if seconds else "0"


def show_bytes(nbytes: float) -> str:
    power = min(max(int(nbytes).bit_length() - 1, 0) // 10, 4)
    unit = ["B", "KiB", "MiB", "GiB", "TiB"][power]
    return f"{nbytes / 1024**power:.{1 if power else 0}f} {unit}"
