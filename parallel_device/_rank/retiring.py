"""How the ranks agree to forget a group that all have freed, so that their counts stay few.

To the driver, a rank without a group's count has yet to enter its first collective. So a rank may
drop the count only when no member can wait in that group again:

- A member *retires* a group that it has freed and is in no collective of. It tells the others how
  many of those it has entered.
- It drops its count once it has retired the group, and all the others have with the same count. If
  they disagree, the counts stay, and the driver can still name the deadlock.
- The driver may hold an older report, in which some member waits in the group. Others have then
  heard of more retirements than that report has told of, which shows that it is out of date.
"""

from parallel_device._rank.layout import Group


class Retirements:
    """One rank's side, for one step. Callers hold the mail's lock."""

    def __init__(self, entered: dict[int, int]) -> None:
        self.freed: set[Group] = set()  # Those that this rank has yet to retire.
        self._entered = entered
        self._unheard: dict[tuple[int, int], int] = {}  # Members, by the group's key and count.

    def expect(self, key: int, count: int, members: int) -> None:
        """Add to the notices that are due: one for each other member, or -1 as one arrives."""
        if unheard := self._unheard.pop((key, count), 0) + members:
            self._unheard[key, count] = unheard
        else:
            self._entered.pop(key, None)
