"""Patches that ranks on threads make at once."""

import contextlib
import io
import os
import sys
import types
from unittest import mock

import pytest

import parallel_device as pdev
from parallel_device import collectives
from parallel_device._plugin.patches import undone_afterwards

thing = types.SimpleNamespace(value=0, other=0, call=lambda x: x)
table = {"value": 0}


def state():
    return dict(vars(thing)), dict(table), os.environ.get("PATCHED"), os.getcwd(), sys.stdout


@contextlib.contextmanager
def monkeying(method, *args):
    with pytest.MonkeyPatch.context() as patch:
        getattr(patch, method)(*args)
        yield


PATCHES = {
    "patch": (lambda: mock.patch(f"{__name__}.thing.value", 1), lambda: thing.value),
    "create": (lambda: mock.patch.object(thing, "new", 1, create=True), lambda: thing.new),
    "autospec": (lambda: mock.patch.object(thing, "call", autospec=True), lambda: thing.call(0)),
    "multiple": (lambda: mock.patch.multiple(thing, value=1, other=1), lambda: thing.other),
    "dict": (lambda: mock.patch.dict(os.environ, PATCHED="1"), lambda: os.environ["PATCHED"]),
    "clear": (lambda: mock.patch.dict(table, new=1, clear=True), lambda: table == {"new": 1}),
    "setattr": (lambda: monkeying("setattr", thing, "value", 1), lambda: thing.value),
    "setenv": (lambda: monkeying("setenv", "PATCHED", "1"), lambda: os.environ["PATCHED"]),
    "delitem": (lambda: monkeying("delitem", table, "value"), lambda: not table),
    "chdir": (lambda: monkeying("chdir", "/"), lambda: os.getcwd() == "/"),
}


def in_rank_order(action):
    for turn in range(pdev.size()):
        if turn == pdev.rank():
            action()
        collectives.barrier()


@pytest.mark.parametrize("name", PATCHES)
def test_a_patch_lasts_until_the_last_rank_ends_it(devices, name):
    (make, is_patched), before = PATCHES[name], state()

    def body():
        def end():
            assert is_patched()
            stack.close()

        stack = contextlib.ExitStack()
        in_rank_order(lambda: stack.enter_context(make()))
        in_rank_order(end)
        assert state() == before

    with undone_afterwards():
        devices("threads", 3).run(body)
    assert state() == before


@pytest.fixture
def unchanged():
    before = state()[:-1]
    yield
    mock.patch.stopall()
    assert state()[:-1] == before


@pytest.mark.spmd(ranks=3, schedules=5)
@mock.patch.dict(table, decorated=1)
@mock.patch.object(thing, "call")
def test_no_patch_outlives_a_test_or_a_seed(call, unchanged, monkeypatch):
    assert thing.value == 0 and "written" not in table and type(sys.stdout) is not io.StringIO
    collectives.barrier()
    table["written"] = 1
    mock.patch.object(thing, "value", 1).start()
    monkeypatch.delattr(thing, "other")
    with contextlib.redirect_stdout(io.StringIO()):
        collectives.barrier()
    assert table["decorated"] and isinstance(thing.call, mock.Mock)
