"""Whether the result of an op may stay pending. This file alone decides that.

It may if its consumer is sure to be ours, and no other code can run first. The caller's bytecode
gives the expression around the op, and the caller's frame says what each name in it means. The
expression is *inert* if all of it works on numbers and numeric arrays, with NumPy's operators and
functions, and writes to nothing. Any instruction, name or object that is not known here ends it.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

from parallel_device._base.arrays import Array
from parallel_device._functions.registry import Role
from parallel_device._host.scopes import (
    NUMBER_TYPES,
    RESULT,
    NotInertError,
    Scope,
    is_array,
    subscript,
)
from parallel_device._host.terms import Form, Term, term_at


class Permit:
    """One run of one inert expression. It lasts as long as any of its pending values."""

    __slots__ = ("__weakref__", "_frame", "_offset", "_pending")

    def __init__(self, frame: FrameType, pending: set[Term]) -> None:
        self._frame, self._offset, self._pending = id(frame), frame.f_lasti, pending

    def revoke(self) -> None:
        """The run may not go on, and a traceback may keep its values alive into the next."""
        self._pending = set()

    def advance(self, frame: FrameType, term: Term) -> bool:
        """Move on to this term, if it is a later one of the same run whose value may be pending."""
        is_later = id(frame) == self._frame and frame.f_lasti > self._offset
        if is_later := is_later and term in self._pending:
            self._offset = frame.f_lasti
        return is_later


def may_fuse(frame: FrameType) -> bool:
    """Whether the value that `frame` is now computing goes straight into another op or a view."""
    return (term := term_at(frame)) is not None and term.consumer is not None


def permit_to_wait(frame: FrameType) -> Permit | None:
    """The permit for the value that `frame` is now computing to stay pending, if it may."""
    global _latest
    if (term := term_at(frame)) is None or term.consumer is None:
        return None
    if (permit := _latest()) is not None and permit.advance(frame, term):
        return permit
    if term.consumer.form is Form.STORE:
        return None
    scope, pending = Scope(frame), set()
    with contextlib.suppress(NotInertError):
        outer: Term | None = term
        while outer is not None and outer.form is not Form.STORE:
            scope.value_of(outer)
            pending.update(scope.fusable)
            outer = outer.consumer
    if term not in pending:
        return None
    _latest = weakref.ref(permit := Permit(frame, pending))
    return permit


def assignment_target(frame: FrameType) -> Array | None:
    """The view to which the value that `frame` is now computing will be assigned, if that is sure.

    The value can then be computed straight into it, and NumPy's assignment finds nothing to copy.
    """
    with contextlib.suppress(NotInertError):
        if (others := _rest_of_store(frame, 0)) is not None:
            view = subscript(others[0], others[1]) if is_array(others[0]) else None
            return view if is_array(view) else None
    return None


def masked_assignment(frame: FrameType) -> tuple[Array, Any] | None:
    """`x` and the number, if `frame` is sure to be computing the mask of `x[mask] = number`."""
    with contextlib.suppress(NotInertError):
        if (others := _rest_of_store(frame, 2)) is not None:
            value, container = others
            is_number = value is not RESULT and id(type(value)) in NUMBER_TYPES
            return (container, value) if is_number and is_array(container) else None
    return None


def _rest_of_store(frame: FrameType, place: int) -> list[Any] | None:
    """If the op that `frame` is running gives that operand of an assignment: the other two."""
    if (term := term_at(frame)) is None or (store := term.consumer) is None:
        return None
    if store.form is not Form.STORE or store.operands[place] is not term:
        return None
    (scope := Scope(frame)).value_of(term)
    if scope.roles[term] is not Role.GIVES_PENDING:
        return None
    exact = Scope(frame, scope, is_exact=True)
    return [exact.value_of(own) for own in store.operands if own is not term]


def asks_for_an_array(frame: FrameType) -> bool:
    """Whether the call that `frame` is making has `out=...`, which NumPy hides from our hook."""
    if ... not in frame.f_code.co_consts or (term := term_at(frame)) is None:
        return False
    keywords = zip(term.detail[::-1], term.operands[::-1], strict=False)
    return any(name == "out" and value.detail is ... for name, value in keywords)


_latest: Callable[[], Permit | None] = lambda: None  # noqa: E731
