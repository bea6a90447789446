"""The one registry of what the layers can do with each NumPy function.

Code is registered where it is written, by a decorator that names functions or whole families. A
function's own entry comes before its family's. `ways_of` says which way a call will take.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

from parallel_device._functions.description import Function
from parallel_device._functions.options import can_take

Code = Callable[..., Any]
F = TypeVar("F", bound=Code)


class Way(enum.Enum):
    """How a call on a named device is made. It takes the first way that has its options."""

    CREATOR = "makes a new array, on the default device"
    HANDLER = "records nodes, or makes a view, for split arrays"
    COMPOSITE = "calls other NumPy functions on the arrays as they are"
    RULE = "works on the blocks"
    GATHER = "lets NumPy work on a copy in the driver"


class Role(enum.IntEnum):
    """What a host expression may trust an op with. Each role includes those before it."""

    UNKNOWN = enum.auto()
    READS = enum.auto()  # On numbers, it writes to nothing, and runs only NumPy's code and ours.
    TAKES_PENDING = enum.auto()
    GIVES_PENDING = enum.auto()


@dataclasses.dataclass(frozen=True)
class Entry:
    """Our code for one function, and the facts that decide when to use it."""

    # For forms of the call that NumPy lacks. It takes our function first, and may give None.
    extension: Code | None = None

    # With no device named

    host: Code | None = None  # Given the `Function`, it makes the `HostCall` that stands for it.
    # For large arrays, on all cores. It takes the `Function` first, and may be NotImplemented.
    routine: Code | None = None
    role: Role = Role.UNKNOWN
    # With at most this many arguments, a call has no `out`, and gives a new array or a scalar.
    most_plain_operands: int = -1
    is_made_of_ufuncs: bool = False  # NumPy's own code then gains from being given our arrays.
    is_conversion: bool = False  # It gives one of our arrays even for NumPy's own, as a view of it.

    # On a named device

    creator: Code | None = None  # It takes the function's own arguments.
    # These three take the `Function` first. A handler may return NotImplemented.
    handler: Code | None = None
    composite: Code | None = None
    rule: Code | None = None
    # About how many elements the result has, if small arguments can give a large one. Else 0.
    size: Code | None = None
    is_fresh: bool = False  # Whether the rule's result is sure not to show an operand's memory.
    shape: Code | None = None  # The result's, for a simulator's arrays that have no values.


_fields: dict[object, dict[str, Any]] = {}


def register(*functions: object, **fields: Any) -> None:
    """Set these fields of `Entry` for each of the functions or families."""
    for function in functions:
        _fields.setdefault(function, {}).update(fields)
    _entry.cache_clear()
    _entry_for.cache_clear()


def _decorator_for(field: str) -> Callable[..., Callable[[F], F]]:
    def for_functions(*functions: object, **others: Any) -> Callable[[F], F]:
        def add(code: F) -> F:
            register(*functions, **{field: code}, **others)
            return code

        return add

    return for_functions


extension = _decorator_for("extension")
host = _decorator_for("host")
routine = _decorator_for("routine")
creator = _decorator_for("creator")
handler = _decorator_for("handler")
composite = _decorator_for("composite")
rule = _decorator_for("rule")
shape_rule = _decorator_for("shape")


def entry_of(function: Function) -> Entry:
    return _entry(function.canonical, function.family)


def entry_for(function: Function, args: Sequence[Any], keywords: Collection[str]) -> Entry:
    """The function's entry, without the code that cannot take these arguments."""
    return _entry_for(function.canonical, function.family, len(args), tuple(keywords))


def ways_of(function: Function) -> list[Way]:
    """The ways open to a call on a named device whose arrays, or whose result, are large."""
    entry = entry_of(function)
    if entry.creator is not None:
        return [Way.CREATOR]
    return [way for way in Way if way is Way.GATHER or getattr(entry, way.name.lower())]


def registered() -> list[object]:
    """The functions and families that have an entry of their own."""
    return list(_fields)


@functools.lru_cache(maxsize=2048)
def _entry(canonical: object, family: object) -> Entry:
    own, shared = _fields.get(canonical, {}), _fields.get(family, {})
    if "composite" in own:
        shared = shared | {"rule": None}
    elif "rule" in own:
        shared = shared | {"composite": None}
    return Entry(**shared | own)


@functools.lru_cache(maxsize=4096)
def _entry_for(canonical: object, family: object, count: int, keywords: tuple[str, ...]) -> Entry:
    entry = _entry(canonical, family)
    lacking: dict[str, Any] = {}
    for field in "creator", "handler", "composite", "rule":
        code, leading = getattr(entry, field), int(field != "creator")
        if code is not None and not can_take(code, canonical, count, keywords, leading):
            lacking[field] = None
    return dataclasses.replace(entry, **lacking)
