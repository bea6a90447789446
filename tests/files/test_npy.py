import io
import os
import pty
import sys
import tracemalloc
from pathlib import Path

import numpy
import pytest
from helpers import assert_same

import parallel_device as pdev
import parallel_device.numpy as np
from parallel_device import errors
from parallel_device._sharding.files.flat import NamedFile

WHOLE = numpy.arange(600.0).reshape(30, 20)
ARRAYS = {
    "rows": WHOLE,
    "fortran": numpy.asfortranarray(WHOLE.reshape(10, 3, 20)),
    "big-endian": WHOLE.astype(">i4"),
    "wide": numpy.arange(6000).astype("M8[s]").reshape(2, -1)[:, :1100].copy(),
    "records": numpy.array([(1, "é")] * 7, [("n", "<i2"), ("s", "U3")]),
    "empty": numpy.zeros((0, 3)),
    "scalar": numpy.array(2.5),
}


def as_numpy_saves(array):
    numpy.save(file := io.BytesIO(), array)
    return file.getvalue()


@pytest.mark.parametrize("name", ARRAYS)
@pytest.mark.every_backend
def test_the_ranks_read_and_write_numpys_own_bytes(splitting, tmp_path, through_driver, name):
    array = ARRAYS[name]
    numpy.save(tmp_path / "an old file", array)
    x = np.load(tmp_path / "an old file.npy")
    assert_same(x.numpy(), array)
    assert x.flags.fnc == array.flags.fnc
    np.save(tmp_path / "ours", x)
    numpy.save(str(tmp_path / "theirs.npy"), arr=x)
    for saved in "ours.npy", "theirs.npy":
        assert (tmp_path / saved).read_bytes() == as_numpy_saves(array)
    assert len(through_driver) == (name == "scalar")


@pytest.mark.every_backend
def test_views_pending_writes_and_meshes_are_saved(quad, tmp_path):
    path = tmp_path / "x.npy"
    for spec in pdev.P("data", "model"), pdev.P(None, "model"), None:
        np.save(path, pdev.shard(WHOLE, quad, spec))
        assert path.read_bytes() == as_numpy_saves(WHOLE)
    with pdev.default_device(quad, min_shard_bytes=0):
        x = np.load(path)
        x[3] += 1
        np.save(path, x[::-3, 1:].T)
        assert_same(numpy.load(path), x.numpy()[::-3, 1:].T)
        assert x.sum() == WHOLE.sum() + 20


def test_open_files_hold_several_arrays(splitting):
    file, arrays = io.BytesIO(), [WHOLE, WHOLE.T, numpy.array([{}, None])]
    for array in arrays:
        np.save(file, np.asarray(array))
    assert file.getvalue() == b"".join(map(as_numpy_saves, arrays))
    file.seek(0)
    for array in arrays:
        assert np.load(file, allow_pickle=True).tolist() == array.tolist()
    with pytest.raises(EOFError):
        np.load(file)


@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
def test_the_rest_of_load_and_save(tmp_path):
    path = tmp_path / "x.npy"
    np.savez(tmp_path / "x.npz", a=np.asarray(WHOLE))
    with np.load(tmp_path / "x.npz") as archive:
        assert_same(archive["a"], WHOLE)
    np.save(path, [1, None])
    with pytest.raises(ValueError, match="allow_pickle"):
        np.load(path)
    np.save(path, records := numpy.ones(3, [("温度", "f4")]))
    assert_same(np.load(path).numpy(), records)
    assert type(np.load(path, mmap_mode="r")) is numpy.memmap
    with pytest.raises(ValueError, match="encoding"):
        np.load(path, encoding="utf-8")


def test_bad_files_are_clear_errors(splitting, tmp_path):
    path = tmp_path / "x.npy"
    with pytest.raises(FileNotFoundError, match=r"x\.npy"):
        np.load(path)
    with pytest.raises(FileNotFoundError, match=r"nowhere/x\.npy"):
        np.save(tmp_path / "nowhere" / "x", np.ones(4))
    path.write_bytes(data := as_numpy_saves(WHOLE)[:-1])
    for file in path, io.BytesIO(data):
        with pytest.raises(ValueError, match="is truncated") as caught:
            np.load(file)
        assert isinstance(caught.value, errors.DataLossError)
    path.write_bytes(data[:30])
    with pytest.raises(ValueError, match="header"):
        np.load(path)


def test_a_failed_save_leaves_the_old_file(devices, tmp_path, monkeypatch):
    path, write = tmp_path / "x.npy", NamedFile.write
    numpy.save(path, WHOLE)

    def fill_the_disk(self, box, values):
        if box[0][1] == len(WHOLE):
            raise OSError(28, "No space left on device")
        write(self, box, values)

    monkeypatch.setattr(NamedFile, "write", fill_the_disk)
    with pytest.raises(OSError, match=r"No space.*x\.npy"):
        np.save(path, pdev.shard(-WHOLE, devices("threads", 2)))
    with pytest.raises(ValueError, match="allow_pickle"):
        np.save(path, [None], allow_pickle=False)
    assert os.listdir(tmp_path) == ["x.npy"] and path.read_bytes() == as_numpy_saves(WHOLE)


def test_a_save_keeps_links_and_permissions(tmp_path):
    path, link = tmp_path / "x.npy", tmp_path / "link.npy"
    path.touch(0o600)
    link.symlink_to(path)
    np.save(link, WHOLE)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600
    assert_same(numpy.load(path), WHOLE)


def test_padding_is_saved_as_zeros(splitting, tmp_path):
    records = numpy.full(64, 255, "u1").view(numpy.dtype("i1,i8", align=True))
    np.save(tmp_path / "x", np.asarray(records))
    assert (tmp_path / "x.npy").read_bytes().endswith((b"\xff" + bytes(7) + b"\xff" * 8) * 4)


def test_a_url_is_refused_without_its_secrets(splitting, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (path := Path("s3://me:hush@bucket/x.npy")).parent.mkdir(parents=True)
    with pdev.profile(splitting) as report:
        x = np.ones(4)
    for call in np.load, report.save_trace, *(lambda p, x=x: np.save(p, x) for x in (x, [1])):
        for place in path, "https://bucket/x.npy?sig=hush":
            with pytest.raises(FileNotFoundError, match="URL") as caught:
                call(place)
            assert "hush" not in str(caught.value)
    assert not os.listdir(path.parent)


@pytest.mark.parametrize("backend", ["ray"], indirect=True)
def test_the_driver_holds_little_of_an_open_file(splitting, tmp_path, monkeypatch):
    monkeypatch.undo()
    x = pdev.block_until_ready(np.arange(2.0**21))
    tracemalloc.start()
    try:
        with (tmp_path / "x.npy").open("w+b") as file:
            np.save(file, x)
            file.seek(0)
            loaded = np.load(file)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < x.nbytes / 4 and (loaded == x).all()


@pytest.mark.parametrize("is_terminal", [True, False])
def test_only_a_terminal_gets_progress(devices, tmp_path, monkeypatch, is_terminal):
    monkeypatch.setattr("parallel_device._base.progress._QUIET_SECONDS", 0)
    monkeypatch.setenv("TERM", "xterm")
    screen, stderr = pty.openpty() if is_terminal else os.pipe()
    with open(stderr, "w") as stream, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stream)
        with pdev.default_device(devices("threads", 2), min_shard_bytes=0):
            np.save(tmp_path / "x", np.asarray(WHOLE))
            np.load(tmp_path / "x.npy")
        print("end", end="", file=stream, flush=True)
        shown = ""
        while not shown.endswith("end"):
            shown += os.read(screen, 4096).decode()
    os.close(screen)
    if is_terminal:
        assert "% of 4.7 KiB" in shown and "writing x.npy" in shown and "reading x.npy" in shown
        assert shown.endswith("\r\x1b[Kend")
    else:
        assert shown == "end"
