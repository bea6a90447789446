"""Replacing a file, and what killed and live saves leave beside it."""

import errno
import os

import pytest

from parallel_device._base import drafts
from parallel_device._base.disk import replace_file


def put(path, text):
    replace_file(path, lambda draft: draft.write_text(text))


def fail_with(number):
    def fail(*args):
        raise OSError(number, os.strerror(number))

    return fail


def test_hard_links_see_a_save_but_not_one_that_lacks_room(tmp_path, monkeypatch):
    put(path := tmp_path / "x", "the first")
    (link := tmp_path / "link").hardlink_to(path)
    put(path, "second")
    monkeypatch.setattr(os, "posix_fallocate", fail_with(errno.ENOSPC), raising=False)
    with pytest.raises(OSError, match="No space"):
        put(path, "the third and longest")
    assert link.read_text() == "second" and sorted(os.listdir(tmp_path)) == ["link", "x"]


@pytest.mark.parametrize("obstacle", ["a mount point", "a read-only folder"])
def test_a_file_that_cannot_be_renamed_over_is_written(tmp_path, monkeypatch, obstacle):
    put(path := tmp_path / "x", "old")
    monkeypatch.setattr(os, "replace", fail_with(errno.EBUSY))
    monkeypatch.setattr(os, "access", lambda *_: obstacle == "a mount point")
    before, folders = path.stat(), []
    replace_file(path, lambda draft: folders.append(draft.parent) or draft.write_text("new"))
    assert path.read_text() == "new" and os.path.samestat(before, path.stat())
    assert (folders == [tmp_path]) == (obstacle == "a mount point")


def test_the_owner_and_mode_stay_and_the_time_moves(tmp_path):
    put(path := tmp_path / "x", "old")
    owner = (os.getuid() or 1234, os.getgid() or 1234)
    os.chown(path, *owner)
    os.utime(path, (0, 0))
    path.chmod(0o664)
    put(path, "new")
    status = path.stat()
    assert (status.st_uid, status.st_gid) == owner and status.st_mode & 0o777 == 0o664
    assert status.st_mtime > 0


def test_a_save_removes_the_drafts_of_killed_saves_and_no_others(tmp_path, monkeypatch):
    with monkeypatch.context() as killed:
        killed.setattr(drafts, "_remove", lambda claimed: None)
        with drafts.draft_beside(tmp_path / "step 1") as left:
            (left / "pieces").mkdir(parents=True)
    assert left.exists()
    with drafts.draft_beside(tmp_path / "step 2") as live:
        live.touch()
        put(tmp_path / "step 2", "another")
        assert live.exists() and not left.exists()
    assert os.listdir(tmp_path) == ["step 2"]
