"""Carrying what a worker prints, warns and logs to the driver, along with the step's news.

Ray's own forwarding comes late, merges lines that look alike, and may be switched off.
"""

import collections
import contextlib
import functools
import logging
import os
import sys
import warnings
from typing import Any, NamedTuple

import numpy as np

from parallel_device._backends.ray.parity.advice import Advice
from parallel_device._backends.ray.pickling.exceptions import PortableError
from parallel_device._backends.ray.workers.streams import CapturedStream
from parallel_device._base.text import user_frame


class _Printed(NamedTuple):
    stream: str
    text: str


class _Warned(NamedTuple):
    warning: PortableError
    filename: str
    lineno: int


class _Logged(NamedTuple):
    logger: str  # The first whose handlers have yet to see it.
    attributes: dict[str, Any]


Output = list[_Printed | _Warned | _Logged | Advice]

_PLAIN = type(None), bool, int, float, str


class OutputRecorder(logging.Handler):
    """Takes over this process's `sys.stdout`, `sys.stderr`, display of warnings and logs."""

    def __init__(self) -> None:
        super().__init__()
        self._streams = {name: CapturedStream(name) for name in ("stdout", "stderr")}
        self._items: collections.deque[Any] = collections.deque()
        self._warned: set[object] = set()
        self._pid, self._show_warning = os.getpid(), warnings.showwarning
        warnings.showwarning = self._record_warning
        warnings.simplefilter("always")  # It is for the driver's filters to decide.
        logging.lastResort = self

    def forward_logs(self, has_root_handler: bool) -> None:
        """Be a root handler only if the driver has one, so that a step's `basicConfig` works."""
        (logging.root.addHandler if has_root_handler else logging.root.removeHandler)(self)

    def advise(self, advice: list[Advice]) -> None:
        self._items.extend(advice)

    def take(self, whole_lines: bool) -> Output:
        self._warned = set()
        output: Output = [self._items.popleft() for _ in range(len(self._items))]
        for name, stream in self._streams.items():
            if text := stream.take(whole_lines):
                output.append(_Printed(name, text))
        return output

    def emit(self, record: logging.LogRecord) -> None:
        try:
            if os.getpid() != self._pid:  # A step's own child can only print.
                print(self.format(record), file=sys.stderr)
                return
            self.format(record)  # This fills in the message, and the text of any exception.
            attributes = {name: _plain(value) for name, value in vars(record).items()}
            attributes |= {"msg": record.message, "args": None, "exc_info": None}
            self._items.append(_Logged(_first_without_handlers(record.name), attributes))
        except Exception:
            self.handleError(record)

    def _record_warning(
        self, message: Any, category: type[Warning], filename: str, lineno: int, *_: Any, **__: Any
    ) -> None:
        if os.getpid() != self._pid:
            self._show_warning(message, category, filename, lineno)
        elif (key := (category, str(message), filename, lineno)) not in self._warned:
            self._warned.add(key)
            warning = message if isinstance(message, Warning) else category(message)
            self._items.append(_Warned(PortableError(warning), filename, lineno))


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray) and not value.ndim:
        value = value.item()
    return value if type(value) in _PLAIN else str(value)


def _first_without_handlers(name: str) -> str:
    """Name the first logger above those whose handlers have already had the record here."""
    logger = logging.getLogger(name)
    while (parent := logger.parent) is not None:
        if not all(isinstance(handler, logging.NullHandler) for handler in logger.handlers):
            name = parent.name
        logger = parent
    return name


class OutputPlayer:
    """Prints, warns and logs on the driver."""

    def __init__(self) -> None:
        self._warned: dict[Any, Any] = {}
        self._advised: set[object] = set()

    def replay(self, output: Output) -> Warning | None:
        """Show the output. Returns the first warning that the filters turn into an error."""
        raised = None
        for item in output:
            try:
                self._replay(item)
            except Warning as error:
                raised = raised or error
        return raised

    def _replay(self, item: Any) -> None:
        if isinstance(item, _Printed):
            with contextlib.suppress(BrokenPipeError):
                print(item.text, end="", file=getattr(sys, item.stream), flush=True)
        elif isinstance(item, _Logged):
            logging.getLogger(item.logger).handle(logging.makeLogRecord(item.attributes))
        elif isinstance(item, _Warned):
            warning: Any = item.warning.rebuild()
            where = item.filename, item.lineno, _module_name(item.filename)
            registry = self._warned.setdefault(where, {})
            warnings.warn_explicit(warning, type(warning), *where, registry)
        elif item.topic not in self._advised:
            warnings.warn(item.text, UserWarning, stacklevel=user_frame()[1])
            self._advised.add(item.topic)


@functools.lru_cache(maxsize=256)
def _module_name(filename: str) -> str:
    """Find the name of the module in that file, which warning filters match on."""
    for name, module in list(sys.modules.items()):
        if getattr(module, "__dict__", {}).get("__file__") == filename:
            return name
    return "__main__"
