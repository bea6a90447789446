"""From bytecode to terms: the expression around each op of a function."""

from __future__ import annotations

import dis
import enum
import sys
from types import CodeType, FrameType
from typing import Any


class Form(enum.Enum):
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


class Term:
    """A value on Python's stack. Between its first instruction and its last, only its own run."""

    __slots__ = ("consumer", "detail", "form", "operands")

    def __init__(self, form: Form, detail: Any = None, *operands: Term) -> None:
        self.form, self.detail, self.operands = form, detail, operands
        self.consumer: Term | None = None
        for operand in operands:
            operand.consumer = self


_IGNORED = {"NOP", "EXTENDED_ARG", "PRECALL", "KW_NAMES"}
_LOADS = {"LOAD_GLOBAL": Form.GLOBAL, "LOAD_NAME": Form.NAME, "LOAD_DEREF": Form.LOCAL}
_LOADS |= {f"LOAD_FAST{suffix}": Form.LOCAL for suffix in ("", "_CHECK", "_BORROW")}
_DOUBLE_LOADS = {"LOAD_FAST_LOAD_FAST", "LOAD_FAST_BORROW_LOAD_FAST_BORROW"}
_INDEXING = "BINARY_OP", "[]"
_UNARY = {"UNARY_NEGATIVE": "neg", "UNARY_INVERT": "~"}
_MOST_CODES = 2048
_terms: dict[int, tuple[dict[int, Term], CodeType]] = {}


def term_at(frame: FrameType) -> Term | None:
    if (known := _terms.get(id(code := frame.f_code))) is None:
        if len(_terms) >= _MOST_CODES:
            _terms.clear()
        known = _terms[id(code)] = _Reader(code).terms, code
    return known[0].get(frame.f_lasti)


class _Reader:
    """Follows the stack through a code object. `terms` are its ops, by their offsets."""

    def __init__(self, code: CodeType) -> None:
        self.terms: dict[int, Term] = {}
        self._stack: list[Term] = []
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
                    if term.form in (Form.OPERATOR, Form.CALL):
                        self.terms.update(dict.fromkeys(range(start, end, 2), term))
                start = end

    def _read(self, instruction: dis.Instruction) -> Term | None:
        name, value, count = instruction.opname, instruction.argval, instruction.arg or 0
        if name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            return Term(Form.CONSTANT, value)
        if name in _LOADS:
            if name == "LOAD_GLOBAL" and count & 1:
                self._stack.append(Term(Form.NULL))
            return Term(_LOADS[name], value)
        if name in _DOUBLE_LOADS:
            self._stack.append(Term(Form.LOCAL, value[0]))
            return Term(Form.LOCAL, value[1])
        if name == "PUSH_NULL":
            return Term(Form.NULL)
        if name == "COPY" and count <= len(self._stack):
            return Term(Form.COPY, self._stack[-count])
        if name in ("LOAD_ATTR", "LOAD_METHOD"):
            term = Term(Form.ATTRIBUTE, value, *self._pop(1))
            if name == "LOAD_METHOD" or (sys.version_info >= (3, 12) and count & 1):
                self._stack.append(Term(Form.NULL))
            return term
        if name in ("BUILD_SLICE", "BUILD_TUPLE"):
            return _collection(Form[name.removeprefix("BUILD_")], self._pop(count))
        if name in ("BINARY_SLICE", "STORE_SLICE"):
            self._stack.append(_collection(Form.SLICE, self._pop(2)))
        if name in ("BINARY_SUBSCR", "BINARY_SLICE") or (name, instruction.argrepr) == _INDEXING:
            return Term(Form.SUBSCRIPT, None, *self._pop(2))
        if name in ("BINARY_OP", "COMPARE_OP"):
            return Term(Form.OPERATOR, instruction.argrepr, *self._pop(2))
        if name in _UNARY:
            return Term(Form.OPERATOR, _UNARY[name], *self._pop(1))
        if name in ("CALL", "CALL_KW"):
            return self._call(
                count, self._pop(1)[0].detail if name == "CALL_KW" else self._keywords
            )
        if name in ("STORE_SUBSCR", "STORE_SLICE"):
            Term(Form.STORE, None, *self._pop(3))
        self._stack.clear()  # What lies there may not be used until after other code has run.
        return Term(Form.LOCAL, value[1]) if name == "STORE_FAST_LOAD_FAST" else None

    def _call(self, count: int, keywords: Any) -> Term:
        self._keywords, arguments = (), self._pop(count)
        callee = [term for term in self._pop(2) if term.form is not Form.NULL]
        if len(callee) != 1 or type(keywords) is not tuple:
            return Term(Form.OPAQUE)
        return Term(Form.CALL, keywords, *callee, *arguments)

    def _pop(self, count: int) -> list[Term]:
        popped = [self._stack.pop() if self._stack else Term(Form.OPAQUE) for _ in range(count)]
        return popped[::-1]


def _collection(form: Form, items: list[Term]) -> Term:
    if all(item.form is Form.CONSTANT for item in items):
        return Term(Form.CONSTANT, collect(form, [item.detail for item in items]))
    return Term(form, None, *items)


def collect(form: Form, values: list[Any]) -> Any:
    return slice(*values) if form is Form.SLICE else tuple(values)
