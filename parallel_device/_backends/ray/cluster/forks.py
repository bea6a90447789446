"""Refusing Ray in a forked child, where its first call would hang."""

import os
import sys

from parallel_device.errors import FailedPreconditionError


class _Ancestry:
    """Notes a fork under Ray, which then says that it runs, although its threads are gone."""

    has_dead_ray = False

    def after_fork(self) -> None:
        # Ray's own `is_initialized` takes a lock, which a thread of the parent may have held.
        worker = getattr(sys.modules.get("ray._private.worker"), "global_worker", None)
        self.has_dead_ray = getattr(worker, "mode", None) is not None


_ancestry = _Ancestry()
os.register_at_fork(after_in_child=_ancestry.after_fork)


def check_not_forked() -> None:
    if _ancestry.has_dead_ray:
        raise FailedPreconditionError(
            "This process was forked from one that uses Ray, so it cannot use Ray itself. "
            "Start it with multiprocessing.get_context('spawn'), or use the threads backend."
        )
