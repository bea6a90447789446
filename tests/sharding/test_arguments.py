"""Every parameter of every rule, drawn from NumPy's own signature and compared with NumPy.

A rule may refuse a call as unimplemented. Otherwise it gives NumPy's result, or NumPy's exception.
"""

import inspect
import operator
import re
import warnings

import numpy as np
import pytest
from draws import Draw, Operand, choice, indexing, named, ordering, structure
from expressions import MESH, random_spec

import parallel_device as pdev
import parallel_device.numpy as pnp
from parallel_device import errors
from parallel_device._functions import registry, table

UFUNCS = [np.add, np.multiply, np.maximum, np.fmin, np.subtract, np.logical_and, np.bitwise_or]
UFUNCS += [np.negative, np.divmod, np.less, np.modf, np.power, np.logical_or, np.minimum]


# How to draw each parameter after the first, by its name or by its function's and its own.
PARAMETERS = {
    **named("axis axes axis1 axis2 source destination start", Draw.axes),
    **named("keepdims copy subok density returned deg equal_nan stable", Draw.flag),
    **named("overwrite_input include_initial descending", Draw.flag),
    **named("n minlength decimals edge_order count ddof correction", Draw.count),
    **named("b B x y x2 a2 a_min a_max min max fill_value prepend append weights", Draw.value),
    **named("dx mean rtol atol period discont", Draw.value),
    **named("indices obj repeats kth shift", Draw.indices),
    **named("nan posinf neginf", lambda draw: draw.pick(2.5, draw.array())),
    "dtype": Draw.dtype,
    "shape": Draw.new_shape,
    "where": lambda draw: draw.pick(True, draw.other("bool")),
    "where.condition": Draw.first,
    "initial": choice(0, 1, 2.5, None),
    "out": choice(None),
    "order": choice("C", "F", "A", "K", None, "f", "x"),
    "kind": choice(None, "stable", "quicksort", "introselect", "x"),
    "casting": choice("no", "safe", "same_kind", "unsafe"),
    "mode": choice("raise", "wrap", "clip"),
    "method": choice("linear", "nearest", "inverted_cdf", "x"),
    "norm": choice(None, "ortho", "forward", "x"),
    "ord": choice(None, 0, 1, 2, -1, -2, 3, np.inf, -np.inf, "fro", "nuc", "x"),
    "q": lambda draw: draw.pick(0.5, [0.25, 1], [[0.5], [0]], 200, draw.array((2,), "bool")),
    "s": choice(None, (2,), (3, 2)),
    "bins": lambda draw: draw.pick(3, [0, 1, 5], 0, [2, 1], "auto", draw.array((3,), "int64")),
    "range": choice(None, (0, 2), (2, 0)),
    "bitorder": choice("big", "little", "x"),
    "device": choice(None, "cpu", "x"),
    "optimize": choice(False),  # With True, NumPy itself accepts and computes other things.
    "signature": choice(None),
    "func1d": choice(np.sum, np.cumsum, lambda v: max(v.sum().real, 0), lambda v: v[v > 1]),
    "arr": Draw.first,
    "tensordot.axes": lambda draw: draw.pick(0, 1, 2, (draw.axis(), draw.axis()), ([0], [0], [0])),
    "transpose.axes": lambda draw: draw.pick(None, draw.rng.permutation(len(draw.shape)), (0, 0)),
    "getitem.a": lambda draw: draw.array(form="sharded"),
    "getitem.b": Draw.index,
    "matmul.x2": lambda draw: draw.array(draw.pick(draw.shape[-1:], (draw.shape[-1], 3), (2,))),
    "bincount.x": lambda draw: draw.array(draw.shape[:1], draw.pick("int8", "uint8", "float32")),
    "bincount.weights": lambda draw: draw.array(draw.pick(draw.shape[:1], draw.shape)),
    "unpackbits.a": lambda draw: draw.array(dtype="uint8", form="sharded"),
    "take_along_axis.indices": lambda draw: draw.array(dtype=draw.pick("int64", "int8", "bool")),
    # NumPy casts an array-like of floats here, although it refuses an array of them.
    **named("repeat.repeats delete.obj", lambda draw: draw.pick(draw.other("int64"), 2, -1)),
    "take.indices": lambda draw: draw.pick(draw.other("int64", -2), 1, 9, [0.5], np.ones(1)),
    **indexing.PARAMETERS,
    **ordering.PARAMETERS,
    **structure.PARAMETERS,
}
FIRSTS = {**named("arrays tup", Draw.arrays), "func1d": PARAMETERS["func1d"]}
STARRED = {
    "operands": Draw.subscripts,
    "arys": Draw.pair,
    "varargs": lambda draw: draw.pick([], [2.0], [draw.other("float64")], [1.0, 2.0]),
    "args": lambda draw: [],
}


def functions():
    def has_rule(fn):
        entry = registry.entry_of(table.describe(fn))
        return entry.rule or entry.composite

    named = {f for f in [*table._table, *registry.registered()] if callable(f)}
    plain = [f for f in named if not isinstance(f, np.ufunc) and not inspect.ismethoddescriptor(f)]
    methods = [getattr(u, m) for u in UFUNCS[:7] for m in ("reduce", "accumulate", "outer")]
    found = [
        *plain,
        *UFUNCS,
        *methods,
        np.matmul,
        np.concatenate,
        operator.getitem,
        np.where,
        np.dot,
        np.empty_like,
    ]
    dispatched = [f for f in [*named, *found] if f in found or type(f) is type(np.sum)]
    return {table.describe(fn).name: fn for fn in dispatched if has_rule(fn)}


FUNCTIONS = functions()


def draw_call(name, draw):
    parameters = list(inspect.signature(FUNCTIONS[name]).parameters.values())
    optional = [p for p in parameters if p.default is not p.empty]
    args, kwargs, by_position = [], {}, True
    for place, p in enumerate(parameters):
        if p.kind is p.VAR_POSITIONAL:
            args += STARRED[p.name](draw) if by_position else []
        elif p.kind is p.VAR_KEYWORD:
            kwargs |= (
                {"dtype": draw.dtype()} if draw.rng.random() < 0.2 and p.name == "kwargs" else {}
            )
        else:
            make = PARAMETERS.get(f"{name}.{p.name}")
            make = make or (PARAMETERS[p.name] if place else FIRSTS.get(p.name, Draw.first))
            is_needed = (
                p.default is p.empty
                or p.kind is p.POSITIONAL_ONLY
                or (p.name == "axis" and name != "matmul")
            )
            is_given = p.default is p.empty or (is_needed and draw.rng.random() < 0.9)
            if not is_given and draw.rng.random() > 1.2 / (len(optional) + 1):
                by_position = False
                continue
            by_position &= p.kind is not p.KEYWORD_ONLY
            by_position &= p.kind is p.POSITIONAL_ONLY or draw.rng.random() < 0.8
            if by_position:
                args.append(make(draw))
            elif p.kind is not p.POSITIONAL_ONLY:
                kwargs[p.name] = make(draw)
    return args, kwargs


def outcome(fn, args, kwargs, shard=None):
    def given(value):
        if type(value) in (list, tuple):
            return type(value)(map(given, value))
        return value.given(shard) if isinstance(value, Operand) else value

    try:
        result = fn(*given(args), **{name: given(value) for name, value in kwargs.items()})
        return [np.asarray(x) for x in (result if isinstance(result, tuple | list) else [result])]
    except Exception as error:
        return error


def difference(got, wanted, is_defined):
    if isinstance(got, errors.UnimplementedError) or re.search("read-only", repr(got)):
        return None
    if re.search("ArrayLike|avoid creating a copy", repr(wanted)):  # We may do more than NumPy.
        return None
    if isinstance(wanted, Exception) or isinstance(got, Exception):
        # Of several mistakes, we need not find the same one first.
        kinds = ValueError, TypeError, IndexError, ZeroDivisionError, OverflowError
        is_alike = isinstance(got, kinds) and isinstance(wanted, Exception)
        return None if is_alike or type(got) is type(wanted) else f"{got!r} instead of {wanted!r}"
    if [(x.shape, x.dtype) for x in got] != [(x.shape, x.dtype) for x in wanted]:
        return f"{got!r} instead of {wanted!r}"
    for ours, numpys in zip(got, wanted, strict=True):
        tolerance = 1e-2 if "16" in ours.dtype.name else 1e-4
        if is_defined and not np.allclose(ours, numpys, tolerance, tolerance, True):
            return f"{ours!r} instead of {numpys!r}"


def differences(dev, mesh, name, seeds):
    """Returns those, and how many calls gave a result. Odd seeds try `ndarray`s."""
    found, results = [], 0
    for seed in seeds:
        draw = Draw([seed, *name.encode()])
        args, kwargs = draw_call(name, draw)
        specs = []

        def shard(x, draw=draw, specs=specs, is_ndarray=seed % 2):
            specs.append(random_spec(draw.rng, x.ndim, mesh))
            sharded = pdev.shard(x, dev, specs[-1])
            with pdev.default_device(dev, min_shard_bytes=0):
                return pnp.asarray(sharded) if is_ndarray else sharded

        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            got = outcome(FUNCTIONS[name], args, kwargs, shard)
            wanted = outcome(FUNCTIONS[name], args, kwargs)
            is_masked = isinstance(FUNCTIONS[name], np.ufunc) and "where" in kwargs
            if problem := difference(got, wanted, name != "empty_like" and not is_masked):
                found.append(f"{name} {seed}: {problem}\n  for {args} {kwargs} {specs}")
        results += not isinstance(got, Exception)
    return found, results


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(FUNCTIONS))
def test_a_rule_gives_what_numpy_gives_or_refuses(devices, name):
    found, results = differences(devices("threads", 4, mesh=MESH), MESH, name, range(24))
    assert not found, "\n".join(found)
    assert results
