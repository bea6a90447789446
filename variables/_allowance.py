"""One timeout and one cancellation for all the steps and waits of a save or a restore."""

import math
import time
from collections.abc import Callable
from typing import Any, TypeVar

from parallel_device._base.background import TICK_SECONDS, Background
from parallel_device._base.cancellation import NO_LIMITS, Limits, cancellation_error, checked_limits
from parallel_device.errors import DeadlineExceededError

T = TypeVar("T")


class Allowance:
    def __init__(self, name: str, cancellation: Any = None, timeout: Any = None) -> None:
        self._name, self._limits = name, checked_limits(cancellation, timeout)
        timeout = self._limits.timeout
        self.is_limited, self.has_timeout = self._limits is not NO_LIMITS, timeout is not None
        self._deadline = math.inf if timeout is None else time.monotonic() + timeout

    def check(self, doing: str) -> None:
        cancellation, timeout = self._limits
        if cancellation is not None and cancellation.is_cancelled:
            raise cancellation_error(self._name, cancellation)
        if time.monotonic() >= self._deadline:
            raise DeadlineExceededError(
                f"{self._name} passed its timeout of {timeout:g} s, {doing}."
            )

    def check_earlier_saves(self) -> None:
        self.check("waiting for an earlier save to that place")

    def for_step(self) -> Limits:
        """Return the limits for a step: the cancellation, and the time that is left."""
        self.check("before the ranks could begin")
        if not self.has_timeout:
            return self._limits
        return self._limits._replace(timeout=max(self._deadline - time.monotonic(), 0))

    def wait_for(self, work: Callable[[], T]) -> T:
        """Run the ranks' work outside a step. It cannot be stopped, so a limit abandons it."""
        if not self.is_limited:
            return work()
        self.check("before the ranks could begin")
        helper = Background("parallel-device errand", work).start()
        while helper.thread.is_alive():
            self.check("waiting for the ranks")
            helper.thread.join(TICK_SECONDS)
        return helper.result()
