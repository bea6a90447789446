"""An argument that a later NumPy adds is honoured or refused, and never dropped."""

import inspect

import numpy as np
import pytest

import parallel_device as pdev
import parallel_device.numpy as pnp
from parallel_device import errors
from parallel_device._functions import options, registry, table
from parallel_device._functions.names import signature_of
from parallel_device.numpy import _device_side  # noqa: F401  It fills the registry.

WAYS = "creator", "handler", "composite", "rule"
FUNCTIONS = {
    table.describe(fn).canonical: table.describe(fn)
    for fn in [*registry.registered(), *table._table]
    if callable(fn) and fn not in options._PASS_ON
}


@pytest.fixture
def forget(monkeypatch):
    """Makes an option that NumPy has as strange to our code as one that it has yet to get."""

    def clear():
        options.can_take.cache_clear()
        registry._entry_for.cache_clear()

    def forget(fn, option):
        monkeypatch.setitem(options._known, fn, options._known[fn] - {option})
        clear()

    yield forget
    clear()


def test_no_code_gets_a_keyword_that_it_was_not_written_for():
    for function in FUNCTIONS.values():
        for count in range(1, 5):
            entry = registry.entry_for(function, range(count), ["novel"])
            assert not any(getattr(entry, way) for way in WAYS), function.name


def test_code_that_takes_any_keyword_gets_all_that_numpy_has_now():
    """If this fails, see that the code honours the option, and then list it in options.py."""
    for fn, function in FUNCTIONS.items():
        for code in filter(None, (getattr(registry.entry_of(function), way) for way in WAYS)):
            own = signature_of(code).parameters
            if any(p.kind is p.VAR_KEYWORD for p in own.values()):
                numpys = inspect.signature(fn).parameters.values()
                names = [p.name for p in numpys if p.default is not p.empty and p.name not in own]
                assert not options.unknown_options(fn, 0, names), function.name


@pytest.mark.parametrize(
    ("fn", "option", "call"),
    [
        (np.sum, "keepdims", lambda xp, x: xp.sum(x, keepdims=True)),
        (np.sum, "keepdims", lambda xp, x: x.sum(0, None, None, True)),
        (np.diff, "append", lambda xp, x: xp.diff(x, append=1)),
        (np.pad, "constant_values", lambda xp, x: xp.pad(x, 1, constant_values=3)),
    ],
)
def test_numpy_answers_for_a_split_array_and_others_refuse(splitting, forget, fn, option, call):
    whole = np.arange(6.0).reshape(3, 2)
    forget(fn, option)
    np.testing.assert_array_equal(call(pnp, pnp.asarray(whole)), call(np, whole), strict=True)
    with pytest.raises(errors.UnimplementedError, match="with these arguments"):
        call(np, pdev.shard(whole, splitting))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: pnp.arange(len(x), novel=1),
        lambda x: pnp.shares_memory(x, x, novel=1),
        lambda x: pnp.full_like(x, 1, novel=1),
    ],
)
def test_a_keyword_that_numpy_lacks_is_its_own_error(splitting, call):
    with pytest.raises(TypeError, match="novel"):
        call(pnp.ones(5))


@pytest.mark.parametrize(
    ("fn", "option", "loss"),
    [
        (np.sum, "dtype", lambda x: pnp.sum(x, dtype=float)),
        (np.asarray, "copy", lambda x: pnp.asarray(x, copy=True)[0]),
        (np.sort, "stable", lambda x: pnp.sort(x, stable=True)[0]),
        (np.clip, "where", lambda x: pnp.clip(x, 0, 1, where=False)[0]),
    ],
)
def test_a_derivative_is_refused(forget, fn, option, loss):
    forget(fn, option)
    with pytest.raises(errors.UnimplementedError, match=f"with these arguments .*{option}"):
        pdev.grad(loss)(pnp.ones(3))
