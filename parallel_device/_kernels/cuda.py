"""The renderer for CUDA: a plain kernel as the text that CuPy's launchers put inside their loops.

The arithmetic is in `cuda.cuh`. The text has only names from the tables here, and numbers.
"""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import numpy as np

from parallel_device._base.arrays import DType
from parallel_device._kernels.code import CLIP, Code, cast, where
from parallel_device._kernels.kernel import Kernel
from parallel_device._kernels.lowering import from_parts, imaginary_part

# Otherwise `a * b + c` would be rounded once, where NumPy rounds twice.
_OPTIONS = ("--fmad=false",)
# CuPy reduces in groups of 512 threads, which CUDA refuses to start if each has over 128 registers.
# Short code is far from that, and NVRTC would take the limit as leave to use more.
_LIMIT_OF_REGISTERS, _LONGEST_UNLIMITED = "--maxrregcount=128", 8
# A half is held in a float, and rounded after each op, as NumPy does it.
_TYPES = {
    "bool": "bool",
    "int8": "signed char",
    "int16": "short",
    "int32": "int",
    "int64": "long long",
    "uint8": "unsigned char",
    "uint16": "unsigned short",
    "uint32": "unsigned int",
    "uint64": "unsigned long long",
    "float16": "float",
    "float32": "float",
    "float64": "double",
    "complex64": "pd::Complex<float>",
    "complex128": "pd::Complex<double>",
}


def _from_header(kinds: str, names: str) -> dict[Any, dict[str, str]]:
    """Ufuncs for which `cuda.cuh` has a function of the same name."""
    return {getattr(np, name): {kinds: f"pd::{name}({{all}})"} for name in names.split()}


def _in_double(expression: str) -> dict[str, str]:
    """Compute an expression in doubles. CUDA's functions of floats would lose small numbers."""
    wide = expression.format("pd::to<double>({0})", "pd::to<double>({1})")
    return {"f": f"pd::to<{{t}}>({wide})"}


_FROM_LIBRARY = "sin cos tan sinh cosh tanh exp2 expm1 log log2 log10 log1p cbrt rint fabs"
_INVERSES = "sin cos tan sinh cosh tanh"
# For each op: its text, by the kinds of dtype that it is right for. The fields are the operands,
# all of them, and the result's type.
_OPS: dict[Any, dict[str, str]] = {
    **_from_header("biufc", "add multiply equal not_equal absolute isnan isinf isfinite"),
    **_from_header("iufc", "subtract negative"),
    **_from_header("biuf", "less less_equal maximum minimum fmax fmin"),
    **_from_header("iuf", "floor_divide remainder fmod power sign"),
    **_from_header("iu", "left_shift right_shift"),
    **_from_header("fc", "divide exp"),
    **_from_header("f", "sqrt heaviside"),
    **{getattr(np, name): _in_double(f"::{name}({{0}})") for name in _FROM_LIBRARY.split()},
    **{getattr(np, f"arc{name}"): _in_double(f"::a{name}({{0}})") for name in _INVERSES.split()},
    **{
        ufunc: {"biu": "{0}", **_in_double(f"::{ufunc.__name__}({{0}})")}
        for ufunc in (np.floor, np.ceil, np.trunc)
    },
    **dict.fromkeys([np.deg2rad, np.radians], _in_double("{0} * (pd::pi / 180)")),
    **dict.fromkeys([np.rad2deg, np.degrees], _in_double("{0} * (180 / pd::pi)")),
    np.arctan2: _in_double("::atan2({0}, {1})"),
    np.hypot: _in_double("::hypot({0}, {1})"),
    np.copysign: _in_double("::copysign({0}, {1})"),
    np.logaddexp: _in_double("pd::logaddexp({0}, {1})"),
    np.float_power: {"f": "pd::power({all})"},
    np.signbit: _in_double("::copysign(1.0, {0}) < 0"),
    np.square: {"iufc": "pd::multiply({0}, {0})"},
    np.reciprocal: {"f": "pd::divide(pd::to<{t}>(1), {0})"},
    np.positive: {"iufc": "{0}"},
    np.conjugate: {"iuf": "{0}", "c": "{t}{{{0}.re, pd::negative({0}.im)}}"},
    np.greater: {"biuf": "pd::less({1}, {0})"},
    np.greater_equal: {"biuf": "pd::less_equal({1}, {0})"},
    np.bitwise_and: {"biu": "{0} & {1}"},
    np.bitwise_or: {"biu": "{0} | {1}"},
    np.bitwise_xor: {"biu": "{0} ^ {1}"},
    np.invert: {"b": "!{0}", "iu": "~{0}"},
    np.logical_and: {"biufc": "pd::to<bool>({0}) && pd::to<bool>({1})"},
    np.logical_or: {"biufc": "pd::to<bool>({0}) || pd::to<bool>({1})"},
    np.logical_xor: {"biufc": "pd::to<bool>({0}) != pd::to<bool>({1})"},
    np.logical_not: {"biufc": "!pd::to<bool>({0})"},
    CLIP: {"biuf": "pd::minimum(pd::maximum({0}, {1}), {2})"},
    imaginary_part: {"c": "{0}.im"},
    from_parts: {"f": "{t}{{{0}, {1}}}"},
}
UFUNCS = frozenset(op for op in _OPS if isinstance(op, np.ufunc))


@functools.lru_cache(maxsize=1024)
def can_render(kernel: Kernel, reduction: np.ufunc | None = None) -> bool:
    """Whether there is text for this plain kernel, and for that reduction of its one result."""
    code = kernel.code
    if not all(dtype.isnative and dtype.name in _TYPES for _, _, dtype in code):
        return False
    if reduction is not None and _text_of(reduction, code[kernel.results[0]].dtype) is None:
        return False
    return all(_expression(code, place) is not None for place in kernel.places)


def render_elementwise(kernel: Kernel) -> dict[str, Any]:
    """The arguments of a `cupy.ElementwiseKernel`, which takes the inputs and then the outputs."""
    dtypes = [kernel.code[place].dtype for place in kernel.results]
    # Every load comes before any store, since an output may be an input.
    stores = (f"pd::store(y{n}, v{place});" for n, place in enumerate(kernel.results))
    return {
        "in_params": _inputs(kernel),
        "out_params": ", ".join(f"{dtype.name} y{n}" for n, dtype in enumerate(dtypes)),
        "operation": "\n".join([*_statements(kernel), *stores]),
        "name": "fused",
        "preamble": preamble(),
        "options": _OPTIONS,
    }


def render_reduction(kernel: Kernel, ufunc: np.ufunc) -> dict[str, Any]:
    """The arguments of a `cupy.ReductionKernel`, which takes the inputs and then the identity.

    With a second input, CuPy never hands the work to CUB, whose headers take seconds to compile.
    """
    [result] = kernel.results
    dtype = kernel.code[result].dtype
    kind, is_long = _TYPES[dtype.name], len(kernel.code) > _LONGEST_UNLIMITED
    return {
        "in_params": f"{_inputs(kernel)}, {dtype.name} start",
        "out_params": f"{dtype.name} y0",
        "map_expr": "\n".join(["[&] {", *_statements(kernel), f"return v{result};", "}()"]),
        "reduce_expr": str(_text_of(ufunc, dtype)).format("a", "b", all="a, b", t=kind),
        "post_map_expr": "pd::store(y0, a)",
        "identity": "pd::load(start)",
        "reduce_type": kind,
        "name": "fused_reduction",
        "preamble": preamble(),
        "options": (*_OPTIONS, _LIMIT_OF_REGISTERS) if is_long else _OPTIONS,
    }


@functools.cache
def preamble() -> str:
    return Path(__file__).with_name("cuda.cuh").read_text()


def _inputs(kernel: Kernel) -> str:
    return ", ".join(f"{kernel.code[place].dtype.name} x{place}" for place in kernel.inputs)


def _statements(kernel: Kernel) -> list[str]:
    code = kernel.code
    values = {place: f"pd::load(x{place})" for place in kernel.inputs}
    values |= {place: str(_expression(code, place)) for place in kernel.places}
    return [f"const {_TYPES[code[p].dtype.name]} v{p} = {text};" for p, text in values.items()]


def _expression(code: Code, place: int) -> str | None:
    fn, operands, dtype = code[place]
    given, names = [code[own].dtype for own in operands], [f"v{own}" for own in operands]
    if fn is where:
        return "{} ? {} : {}".format(*names)
    if fn is cast:  # By way of a float, a half would be rounded twice.
        text: str | None = "pd::to<double>({0})" if dtype.char == "e" else "pd::to<{t}>({0})"
    else:
        text = _text_of(fn, given[0]) if len(set(given)) == 1 else None
    if text is None:
        return None
    text = text.format(*names, all=", ".join(names), t=_TYPES[dtype.name])
    return f"pd::round_to_half({text})" if dtype.char == "e" else text


def _text_of(fn: Any, dtype: DType) -> str | None:
    return next((text for kinds, text in _OPS.get(fn, {}).items() if dtype.kind in kinds), None)
