"""Work on a helper thread, whose outcome the driver can wait for under Ctrl-C.

A `concurrent.futures.Future` will not do: an interrupt can land while its lock is held, and then
the thread that sets the result blocks for ever. Nor will a `queue.SimpleQueue`, for a wait with a
timeout: in Python 3.11, one whose time runs out while its thread is held up waits for ever.
"""

import collections
import queue
import threading
import time
from collections.abc import Callable, Collection
from typing import Generic, Self, TypeVar

T = TypeVar("T")

# Blocked calls wake this often, because not every Ctrl-C interrupts a wait.
TICK_SECONDS = 0.05

CHORE_THREAD = "parallel-device save"

_EPOCH = time.time() - time.perf_counter()


def wall_clock() -> float:
    """The time in seconds, which is comparable between processes, and never goes back."""
    return _EPOCH + time.perf_counter()


class Chore:
    """Work whose thread goes on to run the user's callbacks."""

    is_done = has_called_back = False


def await_all(chores: Collection[Chore], check: Callable[[], None] = lambda: None) -> None:
    """Wait for the chores and their callbacks. While it waits it calls `check`, which may raise.

    A callback waits only for the chores, or two callbacks could wait for each other.
    """
    listed = list(chores)
    is_callback = threading.current_thread().name == CHORE_THREAD
    while not all(chore.is_done if is_callback else chore.has_called_back for chore in listed):
        check()
        time.sleep(TICK_SECONDS / 10)


class Bell:
    """Wakes one sleeper. A ring before the sleep is not lost."""

    def __init__(self) -> None:
        self._silence = threading.Lock()  # Held unless a ring is waiting to be heard.
        self._silence.acquire()

    def ring(self) -> None:
        """Wake the sleeper. This is safe anywhere, even in `__del__` or a signal handler."""
        if self._silence.locked():
            try:
                self._silence.release()
            except RuntimeError:  # Another thread has just rung.
                return

    def sleep(self, timeout: float | None) -> None:
        self._silence.acquire(True, -1 if timeout is None else timeout)


class Inbox(Generic[T]):
    """A queue that any thread may fill, and one thread empties."""

    def __init__(self) -> None:
        self._items: collections.deque[T] = collections.deque()
        self._bell = Bell()

    def __len__(self) -> int:
        return len(self._items)

    def put(self, item: T) -> None:
        # No other thread can run between these lines, so the taker's reference is the only one.
        self._items += (item,)
        del item
        self._bell.ring()

    def get(self, timeout: float) -> T:
        """Take the oldest item. Raises `queue.Empty` if none comes in time."""
        deadline = time.monotonic() + timeout
        while not self._items:
            if (remaining := deadline - time.monotonic()) <= 0:
                raise queue.Empty
            self._bell.sleep(remaining)
        return self._items.popleft()


class Background(Generic[T]):
    def __init__(self, name: str, work: Callable[[], T], *, lingers: bool = False) -> None:
        """With `lingers`, the thread outlives work that succeeds, for as long as the process."""
        self._lingers = lingers
        self._results: list[T] = []
        self._errors: list[BaseException] = []
        self._bell = Bell()
        self.thread = threading.Thread(target=self.perform, args=(work,), name=name, daemon=True)

    def start(self) -> Self:
        self.thread.start()
        return self

    def wait(self) -> None:
        while not self._results and not self._errors:
            self._bell.sleep(TICK_SECONDS)

    def result(self) -> T:
        self.wait()
        if self._errors:
            raise self._errors[0]
        return self._results[0]

    def perform(self, work: Callable[[], T]) -> None:
        """Call `work`, and keep its outcome. The helper thread runs this."""
        try:
            self._results.append(work())
        except BaseException as error:
            self._errors.append(error)
        self._bell.ring()
        if self._results and self._lingers:
            threading.Event().wait()
