"""What the driver looks at before it sends a command: its operands, and where it came from."""

import functools
from typing import Any, NamedTuple

import numpy as np

from parallel_device._base import nests
from parallel_device._base.numpy_settings import NumpySettings
from parallel_device._driver.distributed import Distributed, refuse_distributed
from parallel_device._rank.commands import Command
from parallel_device._rank.handles import Handle, record_of
from parallel_device._rank.layout import Layout
from parallel_device.errors import InvalidArgumentError


class CallerState(NamedTuple):
    """The state of the thread that issued a command, for when another thread runs it."""

    line: str
    numpy: NumpySettings


def check_operands(command: Command, layout: Layout) -> list[Any]:
    """List a command's operands, once they are ready, and refuse any that a step cannot take."""
    leaves = nests.flatten_arguments(command.args, command.kwargs)[0]
    if command.per_rank is not None:
        leaves += nests.leaves_of(command.per_rank)
    if isinstance(command.fn, functools.partial):
        leaves += nests.flatten_arguments(command.fn.args, command.fn.keywords)[0]
    for leaf in leaves:
        if isinstance(leaf, Handle):
            record_of(leaf).check_on(layout)
            record_of(leaf).wait()
        elif isinstance(leaf, Distributed):
            refuse_distributed()
        elif "numpy.random" in type(leaf).__module__ and isinstance(
            leaf, np.random.Generator | np.random.RandomState | np.random.BitGenerator
        ):
            raise InvalidArgumentError(
                f"A NumPy {type(leaf).__name__} cannot be an argument: threads would share it and "
                f"Ray would copy it. Make one in the step, with "
                f"np.random.default_rng([seed, pdev.rank()])."
            )
    return leaves
