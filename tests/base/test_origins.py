"""Asking whose a file is never fails."""

import sys

from parallel_device._base.origins import is_installed


def test_entries_of_the_path_that_python_ignores(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", [*sys.path, None])
    assert not is_installed(str(tmp_path / "program.py"))


def test_a_working_directory_that_has_been_deleted(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", ["", *sys.path])
    monkeypatch.chdir(tmp_path)
    tmp_path.rmdir()
    assert not is_installed(str(tmp_path / "program.py"))
