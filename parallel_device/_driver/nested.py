"""A component that is a whole `ParallelDevice`."""

from collections.abc import Callable
from typing import Any

from parallel_device._base import nests
from parallel_device._base.running import running
from parallel_device._rank.commands import Command
from parallel_device._rank.component import Component, map_arguments
from parallel_device._rank.handles import Handle, record_of
from parallel_device._rank.holdings import Holdings
from parallel_device._rank.news import Outputs


class Inner:
    """A part that is a tensor of a nested device."""

    size = 0  # Its memory is the inner device's.

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor

    @property
    def shape(self) -> Any:
        return self.tensor.shape

    @property
    def dtype(self) -> Any:
        return self.tensor.dtype


class NestedComponent(Component):
    """A rank whose thread acts as the driver of an inner device."""

    def __init__(self, replicate: Callable[[Any], Any]) -> None:
        self._replicate = replicate

    def cast(self, part: Inner, dtype: Any) -> Inner:
        return Inner(part.tensor.astype(dtype))

    def call(self, holdings: Holdings, command: Command, own: tuple[Any, ...]) -> Any:
        def as_input(leaf: Any) -> Any:
            part = holdings.borrow(leaf)
            return part.tensor if isinstance(part, Inner) else part

        args, kwargs = map_arguments(as_input, command, own)
        context, running.context = running.context, None
        try:
            result = command.fn(*args, **kwargs)
            if command.fetches:
                return result
            leaves, structure = nests.flatten(result)
            tensors = [
                leaf if isinstance(leaf, Handle) else self._replicate(leaf) for leaf in leaves
            ]
            for tensor in tensors:
                record_of(tensor).wait()
            return Outputs(list(map(Inner, tensors)), structure)
        finally:
            running.context = context
