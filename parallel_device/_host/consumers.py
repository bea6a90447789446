"""Whether the result of an op may stay pending. This file alone decides that.

It may if its consumer is sure to be ours, and no other code can run first. The caller's bytecode
gives the expression around the op, and the caller's frame says what each name in it means. The
expression is *inert* if all of it works on numbers and numeric arrays, with NumPy's operators and
functions, and writes to nothing. Any instruction, name or object that is not known here ends it.
"""

from __future__ import annotations

import contextlib
import dis
import enum
import functools
import math
import operator
import sys
import types
import weakref
from collections import namedtuple
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

import numpy as np

from parallel_device._base.arrays import Array


class Role(enum.IntEnum):
    """What an op can be trusted with, given inert operands. Each role includes those before it."""

    UNKNOWN = enum.auto()
    READS = enum.auto()  # It writes to nothing, and runs only NumPy's code and ours.
    TAKES_PENDING = enum.auto()
    GIVES_PENDING = enum.auto()


class TrustedFunction:
    """The base of our functions. `role` holds for a call with at most `most_operands`."""

    role, most_operands = Role.UNKNOWN, 0


class Permit:
    """One run of one inert expression. It lasts as long as any of its pending values."""

    __slots__ = ("__weakref__", "_frame", "_offset", "_pending")

    def __init__(self, frame: FrameType, pending: set[_Term]) -> None:
        self._frame, self._offset, self._pending = id(frame), frame.f_lasti, pending

    def revoke(self) -> None:
        """The run may not go on, and a traceback may keep its values alive into the next."""
        self._pending = set()

    def advance(self, frame: FrameType, term: _Term) -> bool:
        """Move on to this term, if it is a later one of the same run whose value may be pending."""
        is_later = id(frame) == self._frame and frame.f_lasti > self._offset
        if is_later := is_later and term in self._pending:
            self._offset = frame.f_lasti
        return is_later


def may_fuse(frame: FrameType) -> bool:
    """Whether the value that `frame` is now computing goes straight into another op or a view."""
    return (term := _term_at(frame)) is not None and term.consumer is not None


def permit_to_wait(frame: FrameType) -> Permit | None:
    """Not None if the value that `frame` is now computing may stay pending."""
    global _latest
    if (term := _term_at(frame)) is None or term.consumer is None:
        return None
    if (permit := _latest()) is not None and permit.advance(frame, term):
        return permit
    if term.consumer.form is _Form.STORE:
        return None
    scope, pending = _Scope(frame), set()
    with contextlib.suppress(_NotInertError):
        outer: _Term | None = term
        while outer is not None and outer.form is not _Form.STORE:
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
    if (term := _term_at(frame)) is None or (store := term.consumer) is None:
        return None
    if store.form is not _Form.STORE or store.operands[0] is not term:
        return None
    scope = _Scope(frame)
    with contextlib.suppress(_NotInertError):
        scope.value_of(term)
        if scope.roles[term] is Role.GIVES_PENDING:
            exact = _Scope(frame, scope, is_exact=True)
            container, index = map(exact.value_of, store.operands[1:])
            view = _subscript(container, index) if _is_array(container) else None
            return view if _is_array(view) else None
    return None


def masked_assignment(frame: FrameType) -> tuple[Array, Any] | None:
    """`x` and the number, if `frame` is sure to be computing the mask of `x[mask] = number`."""
    if (term := _term_at(frame)) is None or (store := term.consumer) is None:
        return None
    if store.form is not _Form.STORE or store.operands[2] is not term:
        return None
    scope = _Scope(frame)
    with contextlib.suppress(_NotInertError):
        scope.value_of(term)
        exact = _Scope(frame, scope, is_exact=True)
        value, container = map(exact.value_of, store.operands[:2])
        is_number = value is not _RESULT and id(type(value)) in _NUMBER_TYPES
        if scope.roles[term] is Role.GIVES_PENDING and is_number and _is_array(container):
            return container, value
    return None


def asks_for_an_array(frame: FrameType) -> bool:
    """Whether the call that `frame` is making has `out=...`, which NumPy hides from our hook."""
    if ... not in frame.f_code.co_consts or (term := _term_at(frame)) is None:
        return False
    keywords = zip(term.detail[::-1], term.operands[::-1], strict=False)
    return any(name == "out" and value.detail is ... for name, value in keywords)


def trust_arrays_of(kind: type) -> None:
    """Name our class of array. Its subclasses could do anything, and are not trusted."""
    _ARRAY_TYPES.add(id(kind))


_latest: Callable[[], Permit | None] = lambda: None  # noqa: E731


# From bytecode to terms


class _Form(enum.Enum):
    OPAQUE = enum.auto()
    NULL = enum.auto()  # It lies beside a function on the stack.
    CONSTANT = enum.auto()
    LOCAL = enum.auto()
    GLOBAL = enum.auto()
    NAME = enum.auto()  # In a module or a class, where it may be either.
    COPY = enum.auto()
    ATTRIBUTE = enum.auto()
    SUBSCRIPT = enum.auto()
    SLICE = enum.auto()
    TUPLE = enum.auto()
    OPERATOR = enum.auto()
    CALL = enum.auto()
    STORE = enum.auto()  # Its operands are the value, the container and the index.


class _Term:
    """A value on Python's stack. Between its first instruction and its last, only its own run."""

    __slots__ = ("consumer", "detail", "form", "operands")

    def __init__(self, form: _Form, detail: Any = None, *operands: _Term) -> None:
        self.form, self.detail, self.operands = form, detail, operands
        self.consumer: _Term | None = None
        for operand in operands:
            operand.consumer = self


_IGNORED = {"NOP", "EXTENDED_ARG", "PRECALL", "KW_NAMES"}
_LOADS = {"LOAD_GLOBAL": _Form.GLOBAL, "LOAD_NAME": _Form.NAME, "LOAD_DEREF": _Form.LOCAL}
_LOADS |= {f"LOAD_FAST{suffix}": _Form.LOCAL for suffix in ("", "_CHECK", "_BORROW")}
_DOUBLE_LOADS = {"LOAD_FAST_LOAD_FAST", "LOAD_FAST_BORROW_LOAD_FAST_BORROW"}
_INDEXING = "BINARY_OP", "[]"
_UNARY = {"UNARY_NEGATIVE": "neg", "UNARY_INVERT": "~"}
# Before 3.13, reading a frame's locals also changes the dict that these give.
_SEEING_LOCALS = {"locals", "vars", "exec", "eval", "f_locals"}
_MOST_CODES = 2048
_terms: dict[int, tuple[dict[int, _Term], CodeType]] = {}


def _term_at(frame: FrameType) -> _Term | None:
    if (known := _terms.get(id(code := frame.f_code))) is None:
        if len(_terms) >= _MOST_CODES:
            _terms.clear()
        known = _terms[id(code)] = _Reader(code).terms, code
    return known[0].get(frame.f_lasti)


class _Reader:
    """Follows the stack through a code object. `terms` are its ops, by their offsets."""

    def __init__(self, code: CodeType) -> None:
        self.terms: dict[int, _Term] = {}
        self._stack: list[_Term] = []
        self._keywords: tuple[str, ...] = ()
        instructions = list(dis.Bytecode(code))
        start, ends = 0, [*(each.offset for each in instructions[1:]), len(code.co_code)]
        for instruction, end in zip(instructions, ends, strict=True):
            if instruction.is_jump_target:
                self._stack.clear()
            if instruction.opname == "KW_NAMES":
                self._keywords = code.co_consts[instruction.arg or 0]
            if instruction.opname not in _IGNORED:
                if (term := self._read(instruction)) is not None:
                    self._stack.append(term)
                    # During a call, the frame may point at its PRECALL, or into its cache.
                    if term.form in (_Form.OPERATOR, _Form.CALL):
                        self.terms.update(dict.fromkeys(range(start, end, 2), term))
                start = end

    def _read(self, instruction: dis.Instruction) -> _Term | None:
        name, value, count = instruction.opname, instruction.argval, instruction.arg or 0
        if name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            return _Term(_Form.CONSTANT, value)
        if name in _LOADS:
            if name == "LOAD_GLOBAL" and count & 1:
                self._stack.append(_Term(_Form.NULL))
            return _Term(_LOADS[name], value)
        if name in _DOUBLE_LOADS:
            self._stack.append(_Term(_Form.LOCAL, value[0]))
            return _Term(_Form.LOCAL, value[1])
        if name == "PUSH_NULL":
            return _Term(_Form.NULL)
        if name == "COPY" and count <= len(self._stack):
            return _Term(_Form.COPY, self._stack[-count])
        if name in ("LOAD_ATTR", "LOAD_METHOD"):
            term = _Term(_Form.ATTRIBUTE, value, *self._pop(1))
            if name == "LOAD_METHOD" or (sys.version_info >= (3, 12) and count & 1):
                self._stack.append(_Term(_Form.NULL))
            return term
        if name in ("BUILD_SLICE", "BUILD_TUPLE"):
            return _collection(_Form[name.removeprefix("BUILD_")], self._pop(count))
        if name in ("BINARY_SLICE", "STORE_SLICE"):
            self._stack.append(_collection(_Form.SLICE, self._pop(2)))
        if name in ("BINARY_SUBSCR", "BINARY_SLICE") or (name, instruction.argrepr) == _INDEXING:
            return _Term(_Form.SUBSCRIPT, None, *self._pop(2))
        if name in ("BINARY_OP", "COMPARE_OP"):
            return _Term(_Form.OPERATOR, instruction.argrepr, *self._pop(2))
        if name in _UNARY:
            return _Term(_Form.OPERATOR, _UNARY[name], *self._pop(1))
        if name in ("CALL", "CALL_KW"):
            return self._call(
                count, self._pop(1)[0].detail if name == "CALL_KW" else self._keywords
            )
        if name in ("STORE_SUBSCR", "STORE_SLICE"):
            _Term(_Form.STORE, None, *self._pop(3))
        self._stack.clear()  # What lies there may not be used until after other code has run.
        return _Term(_Form.LOCAL, value[1]) if name == "STORE_FAST_LOAD_FAST" else None

    def _call(self, count: int, keywords: Any) -> _Term:
        self._keywords, arguments = (), self._pop(count)
        callee = [term for term in self._pop(2) if term.form is not _Form.NULL]
        if len(callee) != 1 or type(keywords) is not tuple:
            return _Term(_Form.OPAQUE)
        return _Term(_Form.CALL, keywords, *callee, *arguments)

    def _pop(self, count: int) -> list[_Term]:
        popped = [self._stack.pop() if self._stack else _Term(_Form.OPAQUE) for _ in range(count)]
        return popped[::-1]


def _collection(form: _Form, items: list[_Term]) -> _Term:
    if all(item.form is _Form.CONSTANT for item in items):
        return _Term(_Form.CONSTANT, _collect(form, [item.detail for item in items]))
    return _Term(form, None, *items)


def _collect(form: _Form, values: list[Any]) -> Any:
    return slice(*values) if form is _Form.SLICE else tuple(values)


# From terms to what they are in one frame


class _NotInertError(Exception):
    """Evaluating a term could run code that is not ours, or write to an array."""


class _Result:
    """Stands for a number, a numeric array or a tuple of those, which only running would give."""


_RESULT = _Result()
_Method = namedtuple("_Method", "role most_operands")

_NUMBERS: set[Any] = {
    bool,
    int,
    float,
    complex,
    *(np.dtype(char).type for char in "?bhilqBHILQefdgFDG"),
}
# These go by their ids, since hashing or comparing a class runs its metaclass's code.
_NUMBER_TYPES = {id(_Result), *map(id, _NUMBERS)}
_ARRAY_TYPES = {id(np.ndarray)}
_OPTION_TYPES = {*map(id, [str, type(None), type(...), *(type(np.dtype(n)) for n in _NUMBERS)])}
_NUMBER_CLASSES = {*map(id, _NUMBERS)}
_KEYWORDS = {"axis", "dtype", "keepdims", "ord", "shift"}
_FUSED = {"+", "-", "*", "/", "//", "%", "**", "<<", ">>", "&", "|", "^", "~", "neg"}
_FUSED |= {"<", "<=", ">", ">=", "==", "!="}
_OF_INDICES: dict[str, Any] = {"+": operator.add, "-": operator.sub, "*": operator.mul}
_OF_INDICES |= {"//": operator.floordiv, "%": operator.mod, "neg": operator.neg}
_ATTRIBUTES = {"T", "mT", "real", "imag", "shape", "size", "ndim"}
_METHODS = dict.fromkeys(
    ["sum", "mean", "max", "min", "any", "all"], _Method(Role.TAKES_PENDING, 1)
)
_METHODS |= dict.fromkeys(["std", "var", "dot", "copy", "ravel", "cumsum"], _Method(Role.READS, 1))
_METHODS |= dict.fromkeys(["reshape", "transpose", "swapaxes"], _Method(Role.READS, 64))
_METHODS |= {"conj": _Method(Role.READS, 0), "astype": _Method(Role.GIVES_PENDING, 1)}
_ON_NUMBERS = len, float, int, min, max, math.sqrt, math.exp, math.log, math.sin, math.cos
_BUILT_INS = {id(fn): _Method(Role.READS, 2) for fn in (*_ON_NUMBERS, *_NUMBERS)}
_BUILT_INS[id(abs)] = _Method(Role.GIVES_PENDING, 1)
_PLAIN_LOOK_UPS = {
    id(vars(kind).get("__getattribute__")) for kind in (object, types.SimpleNamespace, tuple)
}
_FIELD_TYPES = {id(types.MemberDescriptorType), id(type(_Method.role))}


class _Scope:
    """Works out what terms are, without running the program's code or touching any element."""

    def __init__(
        self, frame: FrameType, like: _Scope | None = None, is_exact: bool = False
    ) -> None:
        """If it `is_exact`, views of arrays are really made."""
        self._frame, self._is_exact = frame, is_exact
        self._locals: Any = like and like._locals
        self._values: dict[_Term, Any] = {}
        self.roles: dict[_Term, Role] = {}
        self.fusable: list[_Term] = []  # The ops that could give their consumers a pending value.

    def value_of(self, term: _Term) -> Any:
        """The very object, or `_RESULT`."""
        if (form := term.form) is _Form.CONSTANT:
            return term.detail
        if term in self._values:
            return self._values[term]
        operands = list(map(self.value_of, term.operands))
        if form is _Form.OPERATOR:
            value = self._operator(term, operands)
        elif form is _Form.SUBSCRIPT:
            value = _subscript(operands[0], operands[1], self._is_exact)
        elif form in (_Form.LOCAL, _Form.GLOBAL, _Form.NAME):
            value = self._look_up(form, term.detail)
        elif form in (_Form.SLICE, _Form.TUPLE):
            value = _collect(form, operands)
        elif form is _Form.ATTRIBUTE:
            value = _attribute(operands[0], term.detail, self._is_exact)
        elif form is _Form.CALL:
            value = self._call(term, *operands)
        elif form is _Form.COPY:
            value = self.value_of(term.detail)
        else:
            raise _NotInertError
        self._values[term] = value
        return value

    def _operator(self, term: _Term, operands: list[Any]) -> Any:
        if not all(map(_is_numeric, operands)):
            raise _NotInertError
        sign, is_in_place = term.detail, False
        if sign not in _FUSED and (is_in_place := sign[-1] == "="):
            sign, term.consumer = sign[:-1], None  # It writes, so the expression ends with it.
        role = Role.TAKES_PENDING if is_in_place else Role.GIVES_PENDING
        self._note(term, role if sign in _FUSED else Role.READS, term.operands)
        if self._is_exact and sign in _OF_INDICES and all(map(_is_index, operands)):
            with contextlib.suppress(ZeroDivisionError):
                return _OF_INDICES[sign](*map(int, operands))
        return _RESULT

    def _call(self, term: _Term, callee: Any, *arguments: Any) -> Any:
        is_trusted = issubclass(type(callee), (TrustedFunction, _Method))
        known = callee if is_trusted else _BUILT_INS.get(id(callee))
        if known is None or known.role is Role.UNKNOWN or not _KEYWORDS.issuperset(term.detail):
            raise _NotInertError
        if len(arguments) - len(term.detail) > known.most_operands:
            raise _NotInertError
        if not all(map(_is_inert, arguments)):
            raise _NotInertError
        is_method = type(callee) is _Method
        operands = term.operands[0].operands if is_method else term.operands[1:]
        self._note(term, known.role, operands[: len(operands) - len(term.detail) * (not is_method)])
        return _RESULT

    def _note(self, term: _Term, role: Role, operands: tuple[_Term, ...]) -> None:
        self.roles[term] = role
        if role >= Role.TAKES_PENDING:
            self.fusable += [own for own in operands if self.roles.get(own) is Role.GIVES_PENDING]

    def _look_up(self, form: _Form, name: str) -> Any:
        frame = self._frame
        if form is not _Form.GLOBAL:
            if self._locals is None:
                self._locals = _locals_of(frame)
            if form is _Form.NAME and type(self._locals) is not dict:
                raise _NotInertError
            if name in self._locals:
                return self._locals[name]
        for names in () if form is _Form.LOCAL else (frame.f_globals, frame.f_builtins):
            if type(names) is not dict:
                break
            if name in names:
                return names[name]
        raise _NotInertError


def _locals_of(frame: FrameType) -> Any:
    code = frame.f_code
    if not code.co_flags & _IS_FUNCTION:
        # A class's namespace may be any mapping, which before 3.13 even a look would write to.
        if code.co_name != "<module>" or type(names := frame.f_locals) is not dict:
            raise _NotInertError
        return names
    if sys.version_info >= (3, 13):
        return frame.f_locals
    if not _SEEING_LOCALS.isdisjoint(code.co_names) and frame.f_lasti >= _first_seeing(code):
        raise _NotInertError
    # The frame keeps this snapshot, which would keep arrays alive once their names are rebound.
    snapshot = frame.f_locals
    names = snapshot.copy()
    if sys.gettrace() is sys.getprofile() is None:
        snapshot.clear()
    return names


@functools.lru_cache(maxsize=256)
def _first_seeing(code: CodeType) -> int:
    """Before this offset, the function cannot yet have asked for its locals."""
    instructions = list(dis.Bytecode(code))
    named = (each for each in instructions if each.opcode in dis.hasname)
    first = min((each.offset for each in named if each.argval in _SEEING_LOCALS), default=0)
    for each in reversed(instructions):
        if each.opcode in dis.hasjrel and each.offset >= first:
            first = min(first, each.argval)
    return first


_IS_FUNCTION = next(flag for flag, name in dis.COMPILER_FLAG_NAMES.items() if name == "OPTIMIZED")


def _subscript(container: Any, index: Any, is_exact: bool = True) -> Any:
    kind = type(container)
    if _is_numeric(container) and _is_inert(index):
        if not (is_exact and _is_array(container) and _is_basic(index)):
            return _RESULT
    elif not (kind is list or kind is tuple or kind is dict) or not (
        _is_index(index) or type(index) is str
    ):
        raise _NotInertError
    try:
        found = container[index]
    except (LookupError, TypeError, ValueError, OverflowError):
        raise _NotInertError from None
    # An element could be changed by the very assignment whose index it is.
    return _RESULT if _is_array(container) and not _is_array(found) else found


def _attribute(owner: Any, name: str, is_exact: bool) -> Any:
    if _is_numeric(owner):
        if name in _METHODS:
            return _METHODS[name]
        if name not in _ATTRIBUTES:
            raise _NotInertError
        return getattr(owner, name) if is_exact and _is_array(owner) and name != "mT" else _RESULT
    kind = type(owner)
    try:
        if kind is types.ModuleType:
            is_ours = str(vars(owner).get("__name__")).startswith("parallel_device.")
            return getattr(owner, name) if is_ours else vars(owner)[name]
        if kind is type:
            if _is_plain(found := _on_class(owner, name, _NotInertError)) and not hasattr(
                type, name
            ):
                return found
        elif id(_on_class(kind, "__getattribute__")) in _PLAIN_LOOK_UPS:
            found = _on_class(kind, name)
            if _is_plain(found) or id(type(found)) in _FIELD_TYPES:
                return object.__getattribute__(owner, name)
    except (AttributeError, KeyError):
        pass
    raise _NotInertError


def _on_class(kind: type, name: str, default: Any = None) -> Any:
    for base in _mro_of(kind):
        if name in (members := _members_of(base)):
            return members[name]
    return default


_mro_of, _members_of = vars(type)["__mro__"].__get__, vars(type)["__dict__"].__get__


def _is_plain(member: Any) -> bool:
    """Whether reading it from a class or an instance runs no code."""
    return _on_class(type(member), "__get__") is None


def _is_array(value: Any) -> bool:
    return id(type(value)) in _ARRAY_TYPES and value.dtype.kind in "biufc"


def _is_numeric(value: Any) -> bool:
    return id(type(value)) in _NUMBER_TYPES or _is_array(value)


def _is_index(value: Any) -> bool:
    return type(value) is int or type(value) is np.intp


def _is_inert(value: Any) -> bool:
    """Whether NumPy can take it as an argument or an index without running other code."""
    if (kind := type(value)) is slice:
        return _is_inert(value.start) and _is_inert(value.stop) and _is_inert(value.step)
    if kind is tuple:
        return len(value) <= 64 and all(map(_is_inert, value))
    return id(kind) in _OPTION_TYPES or _is_numeric(value) or id(value) in _NUMBER_CLASSES


def _is_basic(index: Any) -> bool:
    """Whether it is known in full, and gives a view or an element."""
    if type(index) is tuple:
        return all(map(_is_basic, index))
    if type(index) is slice:
        return all(own is None or _is_index(own) for own in (index.start, index.stop, index.step))
    return index is None or index is ... or _is_index(index)
