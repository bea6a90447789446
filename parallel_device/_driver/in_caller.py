"""Running work in the thread that asks for it.

That saves waking a thread per rank, but nothing can interrupt the work, and its ranks take turns.
Where the caller can see the parts, pure work then needs no step at all. Anything unusual on that
way, errors included, gives None: a step then does the work, and reports on it properly.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy import ndarray  # Python cannot cache the attributes of `np`, and this path is hot.

from parallel_device._base import nests
from parallel_device._base.arrays import Array, owner, read_only, widest_text
from parallel_device._base.cancellation import NO_LIMITS, Limits
from parallel_device._driver.results import line_up
from parallel_device._rank.component import keep
from parallel_device._rank.handles import Handle, Owner, TensorRecord, record_of, records_in
from parallel_device._rank.news import Outputs

# NumPy handles this many elements in about the time that it takes to wake a thread.
SMALL_ELEMENTS = 32_768
_ARRAYS = ndarray, np.generic
_PLAIN_TYPES = {bool, int, float, complex, str, slice, type, type(None), type(...)}


def may_run_in_caller(
    engine: Owner, operands: Sequence[Any], limits: Limits, most_elements: int = SMALL_ELEMENTS
) -> bool:
    """Whether nobody may want to stop the work, it is small, and it runs no code of the user's."""
    if limits is not NO_LIMITS or engine.timeout is not None or engine.layout.has_custom:
        return False
    for operand in operands:
        if type(operand) in _PLAIN_TYPES:
            continue
        if isinstance(operand, Handle):
            record = record_of(operand)
            if record.largest < 0:
                record.largest = max([part.size for part in record.parts])
            if record.largest > most_elements:
                return False
        elif isinstance(operand, ndarray):
            if operand.size > most_elements or operand.dtype.hasobject:
                return False
        elif callable(operand) and not isinstance(operand, type):
            return False
    return True


def parts_in_caller(
    operands: Sequence[Any], most_elements: int = SMALL_ELEMENTS
) -> tuple[Owner, list[Any], bool] | None:
    """The engine, each operand's values by rank, and whether any of them is in pieces."""
    engine = None
    columns: list[Any] = []
    is_piece = False
    for operand in operands:
        if isinstance(operand, Handle):
            record = record_of(operand)
            engine = engine or record.owner
            if record.generation != engine.stepless_generation or record.owner is not engine:
                return None
            columns.append(record.parts)
            is_piece |= record.is_piece
        elif type(operand) in _PLAIN_TYPES or _is_plain(operand):
            columns.append(itertools.repeat(operand))
        elif type(operand) is ndarray:
            columns.append(_copies(operand))
        else:
            return None
    if engine and may_run_in_caller(engine, operands, NO_LIMITS, most_elements):
        return engine, columns, is_piece
    return None


def compute_without_step(fn: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Call `fn` on each rank's parts in this thread, or return None if that needs a step."""
    if (opened := parts_in_caller(args)) is None:
        return None
    engine, columns, is_piece = opened
    if kwargs:
        if not all(map(_is_plain, kwargs.values())):
            return None
        fn = functools.partial(fn, **kwargs)
    try:
        parts = list(map(fn, *columns))
        if not isinstance(parts[0], _ARRAYS):
            return _wrap_nests(engine, parts, args, is_piece)
        dtype, largest = parts[0].dtype, 0
        for rank, part in enumerate(parts):
            if type(part) is not ndarray:
                part = parts[rank] = np.asarray(part)
            if part.dtype is not dtype and part.dtype != dtype:
                return None
            part.setflags(False)
            largest = size if (size := part.size) > largest else largest
    except Exception:
        return None
    record = TensorRecord(engine, parts, engine.generation, is_piece)
    record.largest = largest
    return None if dtype.hasobject else engine.tensor_type(record)


def _copies(array: Array) -> Iterator[Array]:
    yield from itertools.repeat(read_only(array.copy(order="K")))  # Made only once it is needed.


def _wrap_nests(engine: Owner, results: list[Any], args: Sequence[Any], is_piece: bool) -> Any:
    device_memory = {id(owner(part)) for record in records_in(args) for part in record.parts}
    outputs = [
        Outputs(keep(leaves, device_memory), structure)
        for leaves, structure in map(nests.flatten, results)
    ]
    columns = line_up(outputs, "The result")
    if any(widest_text(parts) is not None for parts in columns):
        return None
    return outputs[0].structure.unflatten(engine.tensor(parts, is_piece) for parts in columns)


def _is_plain(value: Any) -> bool:
    """Whether `value` holds no array and none of the user's code."""
    if type(value) is tuple:
        return all(map(_is_plain, value))
    return type(value) in _PLAIN_TYPES or isinstance(value, np.number | np.bool | np.dtype)
