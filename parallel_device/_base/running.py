"""Whether this thread is in a step. Code that needs no device asks that too."""

import threading
from typing import Any


class _Running(threading.local):
    context: Any = None  # The rank's `StepContext`.


running = _Running()
