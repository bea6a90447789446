"""How the layers below `_gradients` hand it the calls that involve a traced value."""

from collections.abc import Callable
from typing import Any, Protocol


class Tracer(Protocol):
    def sees(self, *nest: Any) -> bool:
        """Whether any leaf is traced."""

    def call(self, fn: Callable[..., Any], args: Any, kwargs: Any, ndarrays: bool = False) -> Any:
        """Trace a NumPy function. With `ndarrays`, it gives those of `parallel_device.numpy`."""

    def shard_map(self, mapped: Any, fn: Any, args: Any, kwargs: Any, tilers: Any) -> Any:
        """Trace `mapped`, which wraps `fn`. `tilers` make each leaf's tiling."""


class Tracing:
    """The traces under way. Callers test `under_way` first, so other calls pay no more."""

    tracer: Tracer

    def __init__(self) -> None:
        self.under_way: set[int] = set()  # The levels of the traces, in any thread.


tracing = Tracing()
