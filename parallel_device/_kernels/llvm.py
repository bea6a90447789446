"""The renderer for LLVM: cheap instructions as one loop, which is called as NumPy's own are.

It has only the ops that give NumPy's very bits. `exp`, `sin`, complex products and their kin are
left to NumPy's loops.
"""

from __future__ import annotations

import enum
import functools
from typing import Any

import numpy as np

from parallel_device._base.arrays import DType
from parallel_device._kernels.code import Code, cast, where


class Access(enum.Enum):
    """How a loop gets from one element of an argument to the next."""

    ADJACENT = enum.auto()
    REPEATED = enum.auto()
    STRIDED = enum.auto()


def _binary(opcode: str) -> str:
    return f"{{r}} = {opcode} {{t}} {{0}}, {{1}}"


def _comparison(of_floats: str, of_integers: str) -> dict[str, str]:
    signs = ("", "") if of_integers in ("eq", "ne") else ("s", "u")
    signed, unsigned = (_binary(f"icmp {sign}{of_integers}") for sign in signs)
    return {"f": _binary(f"fcmp {of_floats}"), "i": signed, "bu": unsigned}


def _extreme(order: str) -> dict[str, str]:
    choice = "\n{r} = select i1 {r}.c, {t} {0}, {t} {1}"
    texts = {
        "i": f"{{r}}.c = icmp s{order} {{t}} {{0}}, {{1}}" + choice,
        "bu": f"{{r}}.c = icmp u{order} {{t}} {{0}}, {{1}}" + choice,
    }
    if np.signbit(np.maximum(0.0, -0.0)):  # On x86, the second of two equal operands wins.
        texts["f"] = (
            f"{{r}}.o = fcmp o{order} {{t}} {{0}}, {{1}}\n"
            "{r}.n = fcmp uno {t} {0}, {0}\n{r}.c = or i1 {r}.o, {r}.n" + choice
        )
    return texts


# For each ufunc: its text, by the kinds of dtype that it is right for. The fields are the result,
# the operands' type, and the operands.
_OPS: dict[Any, dict[str, str]] = {
    np.add: {"fc": _binary("fadd"), "iu": _binary("add"), "b": _binary("or")},
    np.subtract: {"fc": _binary("fsub"), "iu": _binary("sub")},
    np.multiply: {"f": _binary("fmul"), "iu": _binary("mul"), "b": _binary("and")},
    np.divide: {"f": _binary("fdiv")},
    np.square: {"f": "{r} = fmul {t} {0}, {0}", "iu": "{r} = mul {t} {0}, {0}"},
    np.reciprocal: {"f": "{r} = fdiv {t} 1.0, {0}"},
    np.negative: {"fc": "{r} = fneg {t} {0}", "iu": "{r} = sub {t} 0, {0}"},
    np.sqrt: {"f": "{r} = call {t} @llvm.sqrt({t} {0})"},
    np.absolute: {
        "f": "{r} = call {t} @llvm.fabs({t} {0})",
        "i": "{r} = call {t} @llvm.abs({t} {0}, i1 false)",
    },
    np.isnan: {"f": "{r} = fcmp uno {t} {0}, {0}"},
    np.maximum: _extreme("gt"),
    np.minimum: _extreme("lt"),
    np.less: _comparison("olt", "lt"),
    np.less_equal: _comparison("ole", "le"),
    np.greater: _comparison("ogt", "gt"),
    np.greater_equal: _comparison("oge", "ge"),
    np.equal: _comparison("oeq", "eq"),
    np.not_equal: _comparison("une", "ne"),
    np.bitwise_and: {"biu": _binary("and")},
    np.bitwise_or: {"biu": _binary("or")},
    np.bitwise_xor: {"biu": _binary("xor")},
    np.invert: {"biu": "{r} = xor {t} {0}, -1"},
    np.logical_and: {"b": _binary("and")},
    np.logical_or: {"b": _binary("or")},
    np.logical_xor: {"b": _binary("xor")},
    np.logical_not: {"b": "{r} = xor i1 {0}, true"},
}
CHEAP_OPS = frozenset({*_OPS, cast, where})
_LOOP = """\
define internal void @body(i64 %n{parameters}) {{
start:
{before}
br label %element
element:
%i = phi i64 [ 0, %start ], [ %i.next, %element ]
{inside}
%i.next = add nuw nsw i64 %i, 1
%goes_on = icmp slt i64 %i.next, %n
br i1 %goes_on, label %element, label %done
done:
ret void
}}
define i32 @loop(ptr %context, ptr %pointers, ptr %lengths, ptr %strides, ptr %data) {{
%n = load i64, ptr %lengths
{unpacking}
call void @body(i64 %n{arguments})
ret i32 0
}}
"""


def can_render(code: Code, place: int) -> bool:
    """Whether a loop can hold this instruction, whose operands must need no cast."""
    return _text_of(code, place) is not None


@functools.lru_cache(maxsize=1024)
def render(code: Code, results: tuple[int, ...], accesses: tuple[Access, ...]) -> str:
    """Write a module whose `loop` takes the code's inputs, then its results, by `accesses`."""
    inputs = [place for place, instruction in enumerate(code) if instruction.fn is None]
    before: list[str] = []
    inside: list[str] = []
    for number, (place, access) in enumerate(zip(inputs, accesses, strict=False)):
        lines = before if access is Access.REPEATED else inside
        lines.append(_address(number, code[place].dtype, access))
        lines.append(_load(f"%v{place}", number, code[place].dtype))
    for place, (fn, operands, _) in enumerate(code):
        if fn is not None:
            text, kind = str(_text_of(code, place)), _type_of(code[operands[-1]].dtype)
            inside.append(text.format(*(f"%v{own}" for own in operands), r=f"%v{place}", t=kind))
    for number, place in enumerate(results, start=len(inputs)):
        inside.append(_address(number, code[place].dtype, accesses[number]))
        inside.append(_store(f"%v{place}", number, code[place].dtype))
    numbers = range(len(accesses))
    unpacking = (
        f"%{name}{n}.at = getelementptr {kind}, ptr %{table}, i64 {n}\n"
        f"%{name}{n} = load {kind}, ptr %{name}{n}.at"
        for n in numbers
        for name, kind, table in [("p", "ptr", "pointers"), ("s", "i64", "strides")]
    )
    return _LOOP.format(
        parameters="".join(f", ptr noalias %p{n}, i64 %s{n}" for n in numbers),
        arguments="".join(f", ptr %p{n}, i64 %s{n}" for n in numbers),
        before="\n".join(before),
        inside="\n".join(inside),
        unpacking="\n".join(unpacking),
    )


def _text_of(code: Code, place: int) -> str | None:
    fn, operands, dtype = code[place]
    given = [code[operand].dtype for operand in operands]
    if fn is cast:
        return _cast(given[0], dtype)
    if fn is where:
        return "{r} = select i1 {0}, {t} {1}, {t} {2}"
    texts = (text for kinds, text in _OPS.get(fn, {}).items() if given[0].kind in kinds)
    return next(texts, None) if len(set(given)) == 1 else None


def _cast(source: DType, target: DType) -> str | None:
    """The text of a cast. None where NumPy's depends on the processor, as from float to integer."""
    kinds, kind = source.kind + target.kind, _type_of(target)
    if kinds in ("fi", "fu") or (source.kind == "c" != target.kind):
        return None
    if target.kind == "c" != source.kind:
        part = np.finfo(target).dtype
        return str(_cast(source, part)).replace("{r}", "{r}.re") + (
            f"\n{{r}} = insertelement {kind} zeroinitializer, {_type_of(part)} {{r}}.re, i32 0"
        )
    if kind == _type_of(source):
        opcode = "bitcast"
    elif target.kind == "b":
        comparison = "fcmp une" if source.kind == "f" else "icmp ne"
        return f"{{r}} = {comparison} {{t}} {{0}}, zeroinitializer"
    elif source.kind in "fc":
        opcode = "fpext" if target.itemsize > source.itemsize else "fptrunc"
    elif target.kind == "f":
        opcode = "sitofp" if source.kind == "i" else "uitofp"
    elif target.itemsize < source.itemsize:
        opcode = "trunc"
    else:
        opcode = "sext" if source.kind == "i" else "zext"
    return f"{{r}} = {opcode} {{t}} {{0}} to {kind}"


def _type_of(dtype: DType) -> str:
    if dtype.kind in "biu":
        return "i1" if dtype.kind == "b" else f"i{8 * dtype.itemsize}"
    real = "float" if dtype.char in "fF" else "double"
    return real if dtype.kind == "f" else f"<2 x {real}>"


def _address(number: int, dtype: DType, access: Access) -> str:
    if access is Access.STRIDED:
        offset = f"%o{number} = mul nsw i64 %i, %s{number}"
        return f"{offset}\n%a{number} = getelementptr i8, ptr %p{number}, i64 %o{number}"
    index = "%i" if access is Access.ADJACENT else "0"
    return (
        f"%a{number} = getelementptr inbounds [{dtype.itemsize} x i8], ptr %p{number}, i64 {index}"
    )


def _load(value: str, number: int, dtype: DType) -> str:
    if dtype.kind == "b":
        return f"{value}.b = load i8, ptr %a{number}\n{value} = icmp ne i8 {value}.b, 0"
    return f"{value} = load {_type_of(dtype)}, ptr %a{number}, align 1"


def _store(value: str, number: int, dtype: DType) -> str:
    if dtype.kind == "b":
        return f"%b{number} = zext i1 {value} to i8\nstore i8 %b{number}, ptr %a{number}"
    return f"store {_type_of(dtype)} {value}, ptr %a{number}, align 1"
