"""Checkpoints in folders that others lock, or whose file system lacks something."""

import errno
import fcntl
import os
import stat
import threading

import pytest
from helpers import in_thread

import parallel_device as pdev
from parallel_device.variables import _locking, _pieces, metadata, restore, save


def save_number(path, number):
    with pdev.ParallelDevice(1) as dev:
        save(path, pdev.Variable(number, device=dev), metadata=number)


def number_at(path):
    with pdev.ParallelDevice(1) as dev:
        restore(path, w := pdev.Variable(device=dev))
        assert int(w) == metadata(path)
        return int(w)


@pytest.fixture
def locked(tmp_path):
    fcntl.flock(descriptor := os.open(tmp_path, os.O_RDONLY), fcntl.LOCK_EX)
    yield descriptor
    os.close(descriptor)


def test_a_lock_on_the_parent_holds_up_nothing(tmp_path, locked):
    for number in 1, 2:
        in_thread(save_number, tmp_path / "run", number).result(60)
    assert number_at(tmp_path / "run") == 2


def test_a_lock_that_was_handed_down_holds_up_nothing(tmp_path, locked):
    os.set_inheritable(locked, True)
    in_thread(save_number, tmp_path, 1).result(60)
    assert in_thread(number_at, tmp_path).result(60) == 1


def test_a_wait_for_the_folders_own_lock_is_announced(tmp_path, locked, monkeypatch):
    said = []

    def hear(text, file):
        said.append(text)
        fcntl.flock(locked, fcntl.LOCK_UN)

    monkeypatch.setattr(_locking, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(_locking, "print", hear, raising=False)
    in_thread(save_number, tmp_path, 1).result(60)
    assert len(said) == 1 and f"lock on {tmp_path}" in said[0]


def refuse(monkeypatch, module, name, number, only_folders=True):
    usual = getattr(module, name)

    def call(file, *args):
        if not only_folders or (isinstance(file, int) and stat.S_ISDIR(os.fstat(file).st_mode)):
            raise OSError(number, os.strerror(number))
        usual(file, *args)

    monkeypatch.setattr(module, name, call)


def test_a_folder_need_not_sync_but_a_failing_disk_is_an_error(tmp_path, monkeypatch):
    refuse(monkeypatch, os, "fsync", errno.ENOTSUP)
    save_number(tmp_path / "run", 1)
    refuse(monkeypatch, os, "fsync", errno.EIO)
    with pytest.raises(OSError, match="Input/output"):
        save_number(tmp_path / "run", 2)
    assert number_at(tmp_path / "run") == 1


@pytest.mark.parametrize("has_file_locks", [True, False])
@pytest.mark.parametrize("name", ["", "new"])
def test_saves_that_cannot_take_turns_spare_each_other(tmp_path, monkeypatch, name, has_file_locks):
    path, write = tmp_path / name, _pieces.write
    has_written, may_go_on = threading.Event(), threading.Event()

    def write_and_stall(*args):
        piece = write(*args)
        if not has_written.is_set():
            has_written.set()
            assert may_go_on.wait(60)
        return piece

    refuse(monkeypatch, fcntl, "flock", errno.ENOLCK, only_folders=has_file_locks)
    monkeypatch.setattr(_pieces, "write", write_and_stall)
    slow = in_thread(save_number, path, 1)
    assert has_written.wait(60)
    save_number(path, 2)
    assert number_at(path) == 2
    may_go_on.set()
    slow.result(60)
    assert number_at(path) == 1 and len(list(tmp_path.rglob("*"))) == 2 + bool(name)
