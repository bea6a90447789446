"""What terms are in one frame, and whether they are inert, without running the program's code."""

from __future__ import annotations

import contextlib
import dis
import functools
import math
import operator
import sys
import types
from collections import namedtuple
from types import CodeType, FrameType
from typing import Any

import numpy as np

from parallel_device._functions.registry import Role
from parallel_device._host.terms import Form, Term, collect


class TrustedFunction:
    """The base of our functions. `role` holds for a call with at most `most_operands`."""

    role, most_operands = Role.UNKNOWN, 0


class NotInertError(Exception):
    """Evaluating a term could run code that is not ours, or write to an array."""


class _Result:
    """Stands for a number, a numeric array or a tuple of those, which only running would give."""


RESULT = _Result()
_Callee = namedtuple("_Callee", "role most_operands")

_NUMBERS: set[Any] = {
    bool,
    int,
    float,
    complex,
    *(np.dtype(char).type for char in "?bhilqBHILQefdgFDG"),
}
# These go by their ids, since hashing or comparing a class runs its metaclass's code.
NUMBER_TYPES = {id(_Result), *map(id, _NUMBERS)}
_ARRAY_TYPES = {id(np.ndarray)}
_OPTION_TYPES = {*map(id, [str, type(None), type(...), *(type(np.dtype(n)) for n in _NUMBERS)])}
_NUMBER_CLASSES = {*map(id, _NUMBERS)}
_KEYWORDS = {"axis", "dtype", "keepdims", "ord", "shift"}
_FUSED = {"+", "-", "*", "/", "//", "%", "**", "<<", ">>", "&", "|", "^", "~", "neg"}
_FUSED |= {"<", "<=", ">", ">=", "==", "!="}
_OF_INDICES: dict[str, Any] = {"+": operator.add, "-": operator.sub, "*": operator.mul}
_OF_INDICES |= {"//": operator.floordiv, "%": operator.mod, "neg": operator.neg}
_ATTRIBUTES = {"T", "mT", "real", "imag", "shape", "size", "ndim"}
_REDUCING = "sum", "mean", "max", "min", "any", "all"
_METHODS = dict.fromkeys(_REDUCING, _Callee(Role.TAKES_PENDING, 1))
_METHODS |= dict.fromkeys(["std", "var", "dot", "copy", "ravel", "cumsum"], _Callee(Role.READS, 1))
_METHODS |= dict.fromkeys(["reshape", "transpose", "swapaxes"], _Callee(Role.READS, 64))
_METHODS |= {"conj": _Callee(Role.READS, 0), "astype": _Callee(Role.GIVES_PENDING, 1)}
_ON_NUMBERS = len, float, int, min, max, math.sqrt, math.exp, math.log, math.sin, math.cos
_BUILT_INS = {id(fn): _Callee(Role.READS, 2) for fn in (*_ON_NUMBERS, *_NUMBERS)}
_BUILT_INS[id(abs)] = _Callee(Role.GIVES_PENDING, 1)
_PLAIN_LOOK_UPS = {
    id(vars(kind).get("__getattribute__")) for kind in (object, types.SimpleNamespace, tuple)
}
_FIELD_TYPES = {id(types.MemberDescriptorType), id(type(_Callee.role))}


class Scope:
    """Works out what terms are, without running the program's code or touching any element."""

    def __init__(self, frame: FrameType, like: Scope | None = None, is_exact: bool = False) -> None:
        """If it `is_exact`, views of arrays are really made."""
        self._frame, self._is_exact = frame, is_exact
        self._locals: Any = like and like._locals
        self._values: dict[Term, Any] = {}
        self.roles: dict[Term, Role] = {}
        self.fusable: list[Term] = []  # The ops that could give their consumers a pending value.

    def value_of(self, term: Term) -> Any:
        """The object that the term gives, or `RESULT` if only running it would tell."""
        if (form := term.form) is Form.CONSTANT:
            return term.detail
        if term in self._values:
            return self._values[term]
        operands = list(map(self.value_of, term.operands))
        if form is Form.OPERATOR:
            value = self._operator(term, operands)
        elif form is Form.SUBSCRIPT:
            value = subscript(operands[0], operands[1], self._is_exact)
        elif form in (Form.LOCAL, Form.GLOBAL, Form.NAME):
            value = self._look_up(form, term.detail)
        elif form in (Form.SLICE, Form.TUPLE):
            value = collect(form, operands)
        elif form is Form.ATTRIBUTE:
            value = _attribute(operands[0], term.detail, self._is_exact)
        elif form is Form.CALL:
            value = self._call(term, *operands)
        elif form is Form.COPY:
            value = self.value_of(term.detail)
        else:
            raise NotInertError
        self._values[term] = value
        return value

    def _operator(self, term: Term, operands: list[Any]) -> Any:
        if not all(map(_is_numeric, operands)):
            raise NotInertError
        sign, is_in_place = term.detail, False
        if sign not in _FUSED and (is_in_place := sign[-1] == "="):
            sign, term.consumer = sign[:-1], None  # It writes, so the expression ends with it.
        if sign in _FUSED:
            role = Role.TAKES_PENDING if is_in_place else Role.GIVES_PENDING
        else:
            role = Role.TAKES_PENDING if term.detail == "@" else Role.READS
        self._note(term, role, term.operands)
        if self._is_exact and sign in _OF_INDICES and all(map(_is_index, operands)):
            with contextlib.suppress(ZeroDivisionError):
                return _OF_INDICES[sign](*map(int, operands))
        return RESULT

    def _call(self, term: Term, callee: Any, *arguments: Any) -> Any:
        is_trusted = issubclass(type(callee), (TrustedFunction, _Callee))
        known = callee if is_trusted else _BUILT_INS.get(id(callee))
        if known is None or known.role is Role.UNKNOWN or not _KEYWORDS.issuperset(term.detail):
            raise NotInertError
        if len(arguments) - len(term.detail) > known.most_operands:
            raise NotInertError
        if not all(map(_is_inert, arguments)):
            raise NotInertError
        is_method = type(callee) is _Callee
        operands = term.operands[0].operands if is_method else term.operands[1:]
        self._note(term, known.role, operands[: len(operands) - len(term.detail) * (not is_method)])
        return RESULT

    def _note(self, term: Term, role: Role, operands: tuple[Term, ...]) -> None:
        self.roles[term] = role
        if role >= Role.TAKES_PENDING:
            self.fusable += [own for own in operands if self.roles.get(own) is Role.GIVES_PENDING]

    def _look_up(self, form: Form, name: str) -> Any:
        frame = self._frame
        if form is not Form.GLOBAL:
            if self._locals is None:
                self._locals = _locals_of(frame)
            if form is Form.NAME and type(self._locals) is not dict:
                raise NotInertError
            if name in self._locals:
                return self._locals[name]
        for names in () if form is Form.LOCAL else (frame.f_globals, frame.f_builtins):
            if type(names) is not dict:
                break
            if name in names:
                return names[name]
        raise NotInertError


def _locals_of(frame: FrameType) -> Any:
    code = frame.f_code
    if not code.co_flags & _IS_FUNCTION:
        # A class's namespace may be any mapping, which before 3.13 even a look would write to.
        if code.co_name != "<module>" or type(names := frame.f_locals) is not dict:
            raise NotInertError
        return names
    if sys.version_info >= (3, 13):
        return frame.f_locals
    if not _SEEING_LOCALS.isdisjoint(code.co_names) and frame.f_lasti >= _first_seeing(code):
        raise NotInertError
    # The frame keeps this snapshot, which would keep arrays alive once their names are rebound.
    snapshot = frame.f_locals
    names = snapshot.copy()
    if sys.gettrace() is sys.getprofile() is None:
        snapshot.clear()
    return names


@functools.lru_cache(maxsize=256)
def _first_seeing(code: CodeType) -> int:
    """The offset before which the function cannot yet have asked for its locals."""
    instructions = list(dis.Bytecode(code))
    named = (each for each in instructions if each.opcode in dis.hasname)
    first = min((each.offset for each in named if each.argval in _SEEING_LOCALS), default=0)
    for each in reversed(instructions):
        if each.opcode in dis.hasjrel and each.offset >= first:
            first = min(first, each.argval)
    return first


# Before 3.13, reading a frame's locals also changes the dict that these give.
_SEEING_LOCALS = {"locals", "vars", "exec", "eval", "f_locals"}
_IS_FUNCTION = next(flag for flag, name in dis.COMPILER_FLAG_NAMES.items() if name == "OPTIMIZED")


def subscript(container: Any, index: Any, is_exact: bool = True) -> Any:
    """`container[index]`, or `RESULT`. It raises if that could run the program's code."""
    kind = type(container)
    if _is_numeric(container) and _is_inert(index):
        if not (is_exact and is_array(container) and _is_basic(index)):
            return RESULT
    elif not (kind is list or kind is tuple or kind is dict) or not (
        _is_index(index) or type(index) is str
    ):
        raise NotInertError
    try:
        found = container[index]
    except (LookupError, TypeError, ValueError, OverflowError):
        raise NotInertError from None
    # An element could be changed by the very assignment whose index it is.
    return RESULT if is_array(container) and not is_array(found) else found


def _attribute(owner: Any, name: str, is_exact: bool) -> Any:
    if _is_numeric(owner):
        if name in _METHODS:
            return _METHODS[name]
        if name not in _ATTRIBUTES:
            raise NotInertError
        return getattr(owner, name) if is_exact and is_array(owner) and name != "mT" else RESULT
    kind = type(owner)
    try:
        if kind is types.ModuleType:
            is_ours = str(vars(owner).get("__name__")).startswith("parallel_device.")
            return getattr(owner, name) if is_ours else vars(owner)[name]
        if kind is type:
            found = _on_class(owner, name, NotInertError)
            if _is_plain(found) and not hasattr(type, name):
                return found
        elif id(_on_class(kind, "__getattribute__")) in _PLAIN_LOOK_UPS:
            found = _on_class(kind, name)
            if _is_plain(found) or id(type(found)) in _FIELD_TYPES:
                return object.__getattribute__(owner, name)
    except (AttributeError, KeyError):
        pass
    raise NotInertError


def _on_class(kind: type, name: str, default: Any = None) -> Any:
    for base in _mro_of(kind):
        if name in (members := _members_of(base)):
            return members[name]
    return default


_mro_of, _members_of = vars(type)["__mro__"].__get__, vars(type)["__dict__"].__get__


def _is_plain(member: Any) -> bool:
    """Whether reading it from a class or an instance runs no code."""
    return _on_class(type(member), "__get__") is None


def is_array(value: Any) -> bool:
    return id(type(value)) in _ARRAY_TYPES and value.dtype.kind in "biufc"


def _is_numeric(value: Any) -> bool:
    return id(type(value)) in NUMBER_TYPES or is_array(value)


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


def trust_arrays_of(kind: type) -> None:
    """Name our class of array. Its subclasses could do anything, and are not trusted."""
    _ARRAY_TYPES.add(id(kind))
