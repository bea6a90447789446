"""Rendered kernels, compiled by the host's C++ compiler and launched as CuPy would launch them."""

import ctypes
import functools
import math
import shutil
import subprocess
import tempfile
import threading
from pathlib import Path

import numpy as np

from parallel_device._kernels import cuda

COMPILER = shutil.which("c++")
_UNARY = """sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh exp exp2 expm1 log log2
log10 log1p cbrt rint fabs floor ceil trunc sqrt""".split()  # noqa: SIM905
_BINARY = "atan2", "hypot", "copysign", "fmod", "pow"
# What CUDA and CuPy declare. The standard headers would take longer to compile than the kernels.
_HEADER = f"""
#define __device__
extern "C" {{
{"".join(f"double {name}(double) noexcept;" for name in _UNARY)}
{"".join(f"double {name}(double, double) noexcept;" for name in _BINARY)}
int ilogb(double) noexcept;
double ldexp(double, int) noexcept;
}}
inline double __longlong_as_double(long long a) {{ return __builtin_bit_cast(double, a); }}
struct float16 {{
  _Float16 held;
  float16(float a) : held(a) {{}}
  operator float() const {{ return held; }}
}};
namespace thrust {{
template <class T> struct complex {{
  T parts[2];
  complex(T re, T im) : parts{{re, im}} {{}}
  T real() const {{ return parts[0]; }}
  T imag() const {{ return parts[1]; }}
}};
}}
"""
_TYPES = cuda._TYPES | {"float16": "float16"}
_TYPES |= {"complex64": "thrust::complex<float>", "complex128": "thrust::complex<double>"}
_SIGNATURE = 'extern "C" void {}(long count, long length, char*** at)'
_functions, _compiling = {}, threading.Lock()


def _parameters(text):
    return [tuple(item.split()) for item in text.split(",")]


def _references(parameters, first, index, prefix):
    return "".join(
        f"{prefix} {_TYPES[kind]}& {name} = *({_TYPES[kind]}*)at[{number}][{index}];\n"
        for number, (kind, name) in enumerate(parameters, first)
    )


class Launcher:
    """Its kernel gets the address of every element of every argument."""

    def __init__(self, in_params, out_params, name, preamble, options):
        assert preamble == cuda.preamble()
        self._inputs, self._outputs = _parameters(in_params), _parameters(out_params)

    def _run(self, count, length, arrays):
        parameters = [*self._inputs, *self._outputs]
        assert [x.dtype.name for x in arrays] == [kind for kind, _ in parameters]
        addresses = []
        for x in arrays:
            steps = (
                own * step
                for own, step in zip(np.indices(x.shape, sparse=True), x.strides, strict=True)
            )
            addresses.append(np.ravel(sum(steps, np.int64(x.ctypes.data))))
        table = np.array([own.ctypes.data for own in addresses])
        with _compiling:
            if self.body not in _functions:
                compile_all([self])
        _functions[self.body](
            ctypes.c_long(count), ctypes.c_long(length), ctypes.c_void_p(table.ctypes.data)
        )


class Elementwise(Launcher):
    def __init__(self, operation, **common):
        super().__init__(**common)
        inputs = _references(self._inputs, 0, "i", "const")
        outputs = _references(self._outputs, len(self._inputs), "i", "")
        self.body = f"for (long i = count; i--;) {{\n{inputs}{outputs}{operation}\n}}"

    def __call__(self, *arrays):
        shape = arrays[-1].shape
        assert all(out.shape == shape for out in arrays[len(self._inputs) :])
        self._run(math.prod(shape), 1, [np.broadcast_to(x, shape) for x in arrays])


class Reduction(Launcher):
    def __init__(self, map_expr, reduce_expr, post_map_expr, identity, reduce_type, **common):
        super().__init__(**common)
        inputs = functools.partial(_references, self._inputs, 0, prefix="const")
        self.body = f"""for (long i = 0; i < count; i++) {{
            {inputs("0")} {reduce_type} a = {identity};
            for (long j = i * length; j < (i + 1) * length; j++) {{
                {inputs("j")} const {reduce_type} b = {map_expr};
                a = {reduce_expr};
            }}
            {_references(self._outputs, len(self._inputs), "i", "")} {post_map_expr};
        }}"""

    def __call__(self, *inputs, axis, keepdims):
        assert keepdims
        inputs = np.broadcast_arrays(*inputs)
        shape = inputs[0].shape
        out = np.empty(
            [1 if own in axis else n for own, n in enumerate(shape)], self._outputs[0][0]
        )
        turned = [np.moveaxis(x, axis, range(-len(axis), 0)) for x in inputs]
        self._run(out.size, math.prod(shape) // out.size, [*turned, out])
        return out


def compile_all(launchers):
    """All at once, which is far quicker. Undefined arithmetic ends the process."""
    functions = (f"{_SIGNATURE.format(f'k{n}')} {{\n{x.body}\n}}" for n, x in enumerate(launchers))
    checks = "-fsanitize=undefined,float-cast-overflow", "-fsanitize-undefined-trap-on-error"
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "kernels.so"
        done = subprocess.run(
            [
                COMPILER,
                "-std=c++17",
                "-ffp-contract=off",
                *checks,
                "-fno-sanitize=null,alignment,pointer-overflow",
                "-shared",
                "-nostdlib",
                "-pipe",
                "-fPIC",
                "-xc++",
                "-",
                "-lm",
                "-lgcc",
                "-o",
                path,
            ],
            input="\n".join([_HEADER, cuda.preamble(), *functions]),
            capture_output=True,
            text=True,
            timeout=100,
        )
        assert not done.returncode, done.stderr[:4000]
        library = ctypes.CDLL(str(path))
    for number, launcher in enumerate(launchers):
        _functions[launcher.body] = library[f"k{number}"]
