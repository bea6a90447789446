"""No pending value reaches code that is not ours, whatever the expression and its consumer."""

import collections
import functools
import gc
import operator
import random
import sys
import types
import weakref
from unittest import mock

import numpy
import pytest

import parallel_device.numpy as np
from parallel_device._host import expressions
from parallel_device._host.ops import Pending

SHAPE = 260, 260

LEAVES = [
    *["a", "b", "a[::-1]", "b.T", "a[0]", "b[:, k : k + 1]", "plain", "2", "0.5", "scalar"],
    *["box.a", "slots.a", "pair.a", "Constants.a", "table['a']", "row[k - 1]", "a[k, 2]"],
    # Each of these runs the program's own code, which looks at the arrays and then changes them.
    *["meddle()", "box.meddling", "lazy['a']", "a[Index()]", "np.multiply(b, 0.5, b)"],
]
FORMS = [
    *["{} + {}", "{} - {}", "{} * {}", "{} / ({} * {} + 1)", "-{}", "abs({})", "{} ** 2"] * 2,
    *["np.sin({})", "np.maximum({}, {})", "np.where({} > {}, {}, 1)", "np.clip({}, 0, 2)"],
    *["({} + a).astype('f4')", "({} * a).max(axis=0)", "np.min({} + a)", "np.roll({} + a, 1, 0)"],
    *["({} if k else {})", "(k and {})", "sum([{}, {}])", "spy({})", "(lambda: {})()"],
    *[
        "operator.add({}, {})",
        "functools.reduce(np.add, [{}, {}])",
        "(objects * ({} + a).max())[0]",
    ],
    *["(spy + {})", "({} + a) * spy", "(subclass + {})", "(objects + 1)[0] * {}", "spy[{}]"],
]
CONSUMERS = [
    *["out = {}", "out = [{}]", "out = ({},)", "out = dict(x={})", "spy.x = {}", "spy[0] = {}"],
    *["row[1] = {}", "table['x'] = {}", "objects[1] = {}", "out = '%.0s' % ({},)"],
    *["c[...] = {}", "c[:, :] = {}", "a[:] = {}", "a[::-1] = {}", "b.T[...] = {}", "plain[:] = {}"],
    *["c[...] = b[...] = {}", "c[:], out = {}, c + 1", "c[Index() :] = {}", "box.meddling[:] = {}"],
    *[
        "c += {}",
        "a -= {}",
        "plain += {}",
        "b[:] *= {}",
        "box.a += {}",
        "spy += {}",
        "scalar += {}",
    ],
    *[
        "np.add({}, 1, out=c)",
        "out = (named := {}) + named",
        "out = spy < {} < spy",
        "ints[:] = 3 > {}",
    ],
    *["out = [{} for _ in 'xy']", "out = next({} for _ in 'x')", "subclass[:] = {}", "row += [{}]"],
    *["table['a'] = {}", "row[0] = {}", "table['a'][:] = {}"],
]
ARRAYS = "a", "b", "c", "plain", "ints", "subclass"
SCOPES = {
    "module": "{0}",
    "function": "def run({1}):\n    out = None\n    {0}\n    return out\nout = run({1})",
    "closure": "def run({1}):\n    def inner():\n        nonlocal {1}\n        out = None\n"
    "        {0}\n        return out\n    return inner()\nout = run({1})",
}


def world(module, seen):
    """The names that a statement may use. Whatever foreign code is given goes to `seen`."""
    rng = numpy.random.default_rng(0)
    a, b, c = (module.array(rng.random(SHAPE)) for _ in range(3))

    def meddle(*given):
        for x in (*given, a, b, c):
            assert type(x) is not Pending
            seen.append(numpy.array(x) if isinstance(x, numpy.ndarray) else None)
        numpy.asarray(a)[::2] += 1
        return b

    class Spy:
        __array_ufunc__ = None
        __call__ = __add__ = __rmul__ = __getitem__ = __lt__ = __iadd__ = staticmethod(meddle)
        __setitem__ = __setattr__ = staticmethod(meddle)

        def __gt__(self, other):
            return meddle(other) is b

        __lt__ = __gt__

    class Subclass(module.ndarray):
        def __add__(self, other):
            return meddle(other)

        def __setitem__(self, index, value):
            meddle(value)

    class Slots:
        __slots__ = ("a",)

    class Box(types.SimpleNamespace):
        meddling = property(lambda self: meddle())

    class Lazy(dict):
        __getitem__ = staticmethod(meddle)

    class Index:
        def __index__(self):
            return meddle().ndim - 2

    (slots := Slots()).a = a
    objects = numpy.empty(2, object)
    objects[0], objects[1] = a, b
    return {
        "a": a,
        "b": b,
        "c": c,
        "plain": rng.random(SHAPE),
        "ints": module.zeros(SHAPE, int),
        "subclass": numpy.ones(SHAPE).view(Subclass),
        "scalar": numpy.float64(3),
        "k": 1,
        "box": Box(a=a),
        "slots": slots,
        "pair": collections.namedtuple("Pair", "a")(b),
        "Constants": type("Constants", (), {"a": a}),
        "table": {"a": a},
        "row": [b, None],
        "lazy": Lazy(a=a),
        "objects": objects,
        "spy": Spy(),
        "meddle": meddle,
        "Index": Index,
        "np": module,
        "operator": operator,
        "functools": functools,
    }


def expression(rng, depth):
    if not depth or rng.random() < 0.2:
        return rng.choice(LEAVES[: rng.choice([2, 17, 17, len(LEAVES)])])
    form = rng.choice(FORMS[: rng.choice([14, 22, len(FORMS)])])
    return f"({form.format(*(expression(rng, depth - 1) for _ in range(3)))})"


def outcome(source, module):
    names = world(module, seen := [])
    names["out"] = None
    with numpy.errstate(all="ignore"):
        try:
            exec(source, names)
        except (TypeError, ValueError) as error:
            names["out"] = type(error).__name__
    found = [names[name] for name in (*ARRAYS, "out", "row", "table")]
    return leaves([*found, list(names["objects"]), seen])


def leaves(nest):
    if isinstance(nest, dict | list | tuple):
        return [x for item in (nest.values() if type(nest) is dict else nest) for x in leaves(item)]
    assert type(nest) is not Pending
    return [numpy.asarray(nest)]


@pytest.mark.parametrize("scope", SCOPES)
@pytest.mark.parametrize("seeds", [range(40), pytest.param(range(40, 500), marks=pytest.mark.slow)])
def test_a_statement_does_what_it_does_with_numpy(scope, seeds, passes):
    for seed in seeds:
        rng = random.Random(f"{scope} {seed}")
        statement = CONSUMERS[seed % len(CONSUMERS)].format(expression(rng, 3))
        source = SCOPES[scope].format(statement, "a, b, c, k, plain, box, spy, scalar, row")
        for ours, numpys in zip(outcome(source, np), outcome(source, numpy), strict=True):
            assert (ours.shape, ours.dtype) == (numpys.shape, numpys.dtype), statement
            assert ours.tobytes() == numpys.tobytes(), statement
    assert sum(length > 1 for length in passes) > len(seeds) / 5


@pytest.fixture
def passes(monkeypatch):
    """How many ops each pass has, from now on."""
    lengths, run = [], expressions.run_kernel

    def counting(kernel, *args, **kwargs):
        lengths.append(len(kernel.places))
        return run(kernel, *args, **kwargs)

    monkeypatch.setattr(expressions, "run_kernel", counting)
    return lengths


@pytest.mark.parametrize("scope", SCOPES)
@pytest.mark.parametrize(
    ("statement", "ops"),
    [
        ("c[k:-k] = (a[: -k - 1] + a[k + 1 :]) / 2", 2),
        ("c[1:] += scalar * a[1:] - np.exp(-b[:-1] ** 2)", 6),
        ("out = box.a * slots.a + pair.a * Constants.a - table['a'] * row[0]", 5),
        ("out = np.where((a > 0.5) & (b < a[k, k]), abs(a - b), a.max())", 6),
        ("plain -= (a * len(b) + plain).astype('f4')", 4),
        ("np.sqrt(a * a + b * b, c)", None),
    ],
)
def test_an_ordinary_statement_is_one_pass(scope, statement, ops, passes):
    names = world(np, [])
    names["box"] = types.SimpleNamespace(a=names["a"])
    exec(SCOPES[scope].format(statement, "a, b, c, k, plain, box, spy, scalar, row"), names)
    assert passes == ([ops] if ops else [3, 1])


def test_a_look_at_the_frame_keeps_no_array_alive_and_leaves_locals_alone():
    def rebinding(x):
        x, gone = x * 2 + 1, weakref.ref(x)
        return gone()

    def listing(x):
        return [name for name in locals() if (x * 2 + 1).size]

    def looping(x):
        for name in locals():
            y = name, (x * 2 + 1)[0, 0]
        return y

    gc.disable()
    try:
        kept = rebinding(np.ones(SHAPE))
    finally:
        gc.enable()
    assert kept is None
    assert "x" in listing(np.ones(SHAPE)) and looping(np.ones(SHAPE))[1] == 3


def test_a_run_that_failed_does_not_vouch_for_the_next():
    errors, seen = [], []
    spy = type("Spy", (), {"__mul__": lambda self, other: seen.append(other)})()
    for a, b, c in (np.ones(SHAPE), np.ones(3), 1), (1, np.ones(SHAPE), spy):
        try:
            c * (a * 2 + b)
        except ValueError as error:
            errors.append(error)
    assert len(errors) == 1 and type(seen[0]) is np.ndarray


def test_a_tracer_that_is_running_loses_no_variable():
    def work(x, k):
        y = x * k + 1
        return y[0, 0] + k

    def trace(frame, event, argument):
        return trace if "k" in frame.f_locals else None

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        assert work(np.ones(SHAPE), 2) == 5
    finally:
        sys.settrace(before)


def test_a_value_that_escapes_acts_as_an_array(monkeypatch):
    monkeypatch.setattr("parallel_device._host.ops.permit_to_wait", lambda frame: mock.Mock())
    escaped = np.ones(SHAPE) * 2
    monkeypatch.undo()
    assert type(escaped) is Pending and len(escaped) == 260 and escaped.T[3, 4] == 2
    escaped[0] = 5
    assert (escaped + 1)[0, 0] == 6 and numpy.asarray(escaped).max() == escaped.max() == 5
