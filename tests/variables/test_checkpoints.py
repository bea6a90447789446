import collections
import contextlib
import errno
import itertools
import json
import os
import resource
import shutil
import signal as posix_signal
from pathlib import Path

import h5py
import ml_dtypes
import numpy as np
import pytest
from helpers import assert_same, assert_usable, finish, in_thread, kill, lists, start_python
from ml_dtypes import bfloat16

import parallel_device as pdev
from parallel_device import errors
from parallel_device.variables import _manifest, restore, save

VERSION_1 = Path(__file__).parent / "fixtures" / "checkpoint_v1"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "runs" / "checkpoint"


@pytest.fixture
def state(dev):
    return {"ids": pdev.Variable(dev.device_ids), "w": pdev.Variable(np.arange(300.0), device=dev)}


@pytest.fixture
def refused(dev, state, path):
    """Saves `state` and changes it. Returns a check that a restore fails and changes nothing."""
    save(path, state)
    for variable in state.values():
        variable += 5

    def check(kind, match, nest=state):
        with pytest.raises(kind, match=match):
            restore(path, nest)
        assert (lists(dev, state["ids"]), float(state["w"][0])) == ([5, 6], 5)

    return check


def pieces(path):
    return sorted(path.glob("*.npy"))


def edit_manifest(path, change):
    """Changes the manifest and mends its checksum, as someone who meant to would."""
    manifest = json.loads((path / "manifest.json").read_text())
    change(manifest)
    manifest["sha256"] = _manifest.sha256(manifest["variables"])
    (path / "manifest.json").write_text(json.dumps(manifest))


@pytest.mark.every_backend
def test_per_rank_values_come_back_and_mirrored_ones_are_written_once(dev, state, path, refused):
    restore(str(path), state)
    assert lists(dev, state["ids"]) == [0, 1]
    assert_same(state["w"].numpy(), np.arange(300.0))
    assert [np.load(file).size for file in pieces(path)] == [1, 1, 300]


def test_saved_on_four_ray_workers_restored_on_three_threads(cluster, devices, path):
    four, three = devices("two nodes", 4, mesh={"data": 2, "model": 2}), devices("threads", 3)
    saved = {"w": pdev.Variable(np.eye(3), device=four), "ids": pdev.Variable(four.device_ids)}
    save(path, saved)
    w, ids = pdev.Variable(device=three), pdev.Variable(device=three)
    with pytest.raises(errors.InvalidArgumentError, match=r"\['ids'\].* 4 ranks.* on 3"):
        restore(path, {"w": w, "ids": ids})
    restore(path, {"w": w})
    assert_same(w.numpy(), np.eye(3))


@pytest.mark.every_backend
def test_any_array_and_any_key(dev, path):
    point = collections.namedtuple("Point", "x y")
    values = {
        "../../escape": np.arange(6, dtype=">i2").reshape(2, 3).T,
        "/": np.array([1.5, np.nan], ml_dtypes.bfloat16),
        "": np.array([(1, [2.5, 3])], "i1,(2,)f8"),
        "nul\0 \udc80 名前\n": np.array(["text"]),
        "x" * 5000: np.zeros((0, 2)),
        "1": np.array("2020-01-01", "M8[D]"),
        1: np.asfortranarray(np.arange(400_000.0).reshape(2, -1)),
    }
    nest = {key: pdev.Variable(value, device=dev) for key, value in values.items()}
    blank = {key: pdev.Variable(device=dev) for key in reversed(values)}
    uneven, blank_uneven = pdev.Variable(dev.split(np.arange(3))), pdev.Variable(device=dev)
    save(path, [nest, point(x=uneven, y=None)])
    restore(path, (blank, {"x": blank_uneven}))
    for key, value in values.items():
        assert_same(blank[key].numpy(), value)
    assert lists(dev, blank_uneven) == [[0, 1], [2]]
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.every_backend
def test_the_fingerprint_depends_on_contents_and_layout_alone(dev, devices, tmp_path):
    names = (tmp_path / str(number) for number in itertools.count())

    def fingerprint(device, value, key="w"):
        return save(next(names), {key: pdev.Variable(value, device=device)})

    matrix, threads = np.arange(6.0).reshape(2, 3), devices("threads", 2)
    same = {fingerprint(dev, matrix), fingerprint(devices("threads", 3), np.asfortranarray(matrix))}
    assert len(same) == 1
    assert fingerprint(dev, dev.device_ids) == fingerprint(threads, threads.device_ids)
    others = [
        matrix + 1,
        matrix.reshape(3, 2),
        matrix.view("i8"),
        dev.device_ids,
        1 - dev.device_ids,
    ]
    assert len({*same, fingerprint(dev, matrix, "v"), *(fingerprint(dev, v) for v in others)}) == 7


@pytest.mark.every_backend
def test_version_1_still_opens(dev):
    nest = {"layers": [{"w": pdev.Variable(device=dev)}], "seed": pdev.Variable(device=dev)}
    nest["half"] = pdev.Variable(device=dev)
    restore(VERSION_1, nest)
    assert_same(nest["layers"][0]["w"].numpy(), np.float32([[0, 1, 2], [3, 4, 5]]))
    assert_same(nest["half"].numpy(), np.array([0.5, -2], ml_dtypes.bfloat16))
    assert lists(dev, nest["seed"]) == [[10, 11], [12]]


@pytest.mark.every_backend
def test_a_damaged_piece_is_named(path, refused):
    for file in pieces(path):
        good = file.read_bytes()
        flipped = [good[:at] + bytes([good[at] ^ 4]) + good[at + 1 :] for at in (20, len(good) - 1)]
        for bad in [good[:-1], good + b"\0", b"", *flipped]:
            file.write_bytes(bad)
            refused(errors.DataLossError, file.name)
        file.unlink()
        refused(errors.DataLossError, file.name)
        file.write_bytes(good)


def test_a_damaged_manifest_is_named(path, refused):
    file = path / "manifest.json"
    good = file.read_bytes()
    rng = np.random.default_rng(0)
    for at in rng.integers(good.index(b'"variables"'), len(good), 30):
        file.write_bytes(good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :])
        refused(errors.DataLossError, "manifest.json")
    for bad in [good[:100], b"", b"[]", b"[" * 100_000]:
        file.write_bytes(bad)
        refused(errors.DataLossError, "manifest.json")


def test_what_is_missing_or_does_not_fit_is_named(dev, state, path, refused):
    short = pdev.Variable(np.zeros(3), device=dev)
    refused(errors.NotFoundError, r"lacks \['x'\].*holds \['ids'\]", {**state, "x": short})
    refused(errors.InvalidArgumentError, r"\['w'\].*\(300,\).*\(3,\)", {**state, "w": short})
    refused(errors.InvalidArgumentError, r"ndarray at \['x'\]", {**state, "x": np.ones(1)})
    edit_manifest(path, lambda manifest: manifest.update(version=3))
    refused(errors.UnimplementedError, "version 3, which is newer")
    shutil.rmtree(path)
    refused(errors.NotFoundError, "no checkpoint")


def test_a_manifest_cannot_reach_outside_or_load_objects(path, refused):
    last = pieces(path)[-1]
    outside = last.rename(path.parent / last.name)
    last.symlink_to("/dev/zero")
    refused(errors.DataLossError, "not a plain file")
    edit_manifest(path, lambda manifest: manifest["variables"][1].update(dtype="|O"))
    refused(errors.DataLossError, "dtype")
    for name in [f"../{last.name}", str(outside)]:
        edit_manifest(path, lambda m, name=name: m["variables"][1]["pieces"][0].update(file=name))
        refused(errors.DataLossError, "no checkpoint would hold")


def test_saving_again_replaces_only_our_own_files(state, path):
    path.mkdir(parents=True)
    save(path, state)
    (path / "notes.npy").write_text("the user's")
    save(path, {"w": state["w"]})
    assert len(list(path.iterdir())) == 3
    assert (path / "notes.npy").read_text() == "the user's"


@pytest.mark.parametrize("name", ["thesis.tex", "manifest.json"])
def test_save_refuses_what_is_not_a_checkpoint(state, tmp_path, name):
    (tmp_path / name).write_text("{}")
    for target in [tmp_path, tmp_path / name]:
        with pytest.raises(errors.FailedPreconditionError, match="not a checkpoint"):
            save(target, state)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [(name, "{}")]


@pytest.mark.every_backend
def test_bad_arguments_to_save_leave_no_folder(dev, other, state, path):
    for nest, cause in [
        ({}, "at least one"),
        ({1.5: state["w"]}, "text or integers"),
        ([state["w"], pdev.Variable(1, device=other)], "another device"),
        ({"late": pdev.Variable(device=dev)}, r"\['late'\].*uninitialised"),
    ]:
        with pytest.raises(errors.ParallelDeviceError, match=cause):
            save(path, nest)
    with pytest.raises(errors.FailedPreconditionError, match="inside its own step"):
        dev.run(save, path, state)
    assert list(path.parent.iterdir()) == []


@contextlib.contextmanager
def room_for(dev, nbytes):
    """The ranks' writes fail past this size, as they do on a full disk."""
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    dev.run(resource.setrlimit, resource.RLIMIT_FSIZE, (nbytes, usual[1]))
    try:
        yield
    finally:
        dev.run(resource.setrlimit, resource.RLIMIT_FSIZE, usual)


@pytest.mark.every_backend
def test_a_full_disk_keeps_the_old_checkpoint(dev, state, path, refused):
    before = set(path.iterdir())
    large = pdev.Variable(np.ones(2_000_000), device=dev)
    with room_for(dev, 10_000_000), pytest.raises(OSError, match=r"\.npy") as caught:
        save(path, {**state, "large": large})
    assert caught.value.errno == errno.EFBIG
    assert set(path.iterdir()) == before
    restore(path, state)
    assert lists(dev, state["ids"]) == [0, 1]


@pytest.mark.parametrize("replacing", [True, False])
@pytest.mark.slow
def test_a_process_killed_at_any_point_of_a_save_leaves_a_whole_checkpoint(tmp_path, replacing):
    program = f"""
        import itertools, os, sys
        import parallel_device as pdev

        def save(path, value):
            with pdev.ParallelDevice(2) as dev:
                nest = [pdev.Variable(value, device=dev), pdev.Variable(dev.device_ids + value)]
                pdev.variables.save(path, nest)

        def die_at(point, calls=itertools.count()):
            def hook(event, args):
                if (event == "open" or event.startswith("os.")) and next(calls) == point:
                    os.kill(os.getpid(), {posix_signal.SIGKILL})
            sys.addaudithook(hook)

        save("warm-up", 0)
        for point in itertools.count():
            if {replacing}:
                save(f"{{point}}/checkpoint", 10)
            if not os.fork():
                die_at(point)
                save(f"{{point}}/checkpoint", 20)
                os._exit(0)
            if os.wait()[1] == 0:
                break
        print(point + 1)
    """
    outcomes = []
    with pdev.ParallelDevice(2) as dev:
        nest = [pdev.Variable(0, device=dev), pdev.Variable(0, device=dev)]
        for point in range(int(finish(start_python(tmp_path, program)))):
            path = tmp_path / str(point) / "checkpoint"
            outcomes.append(path.exists() and (restore(path, nest) or str(dev.unpack(nest))))
            save(path, nest[0])  # The next save clears up whatever was left.
            assert len(list(path.parent.rglob("*"))) == 3
    old, new = (str([[np.array(v), np.array(v + r)] for r in range(2)]) for v in (10, 20))
    assert len(outcomes) > 10
    assert set(outcomes) == {old if replacing else False, new}


def test_saves_and_restores_of_one_folder_take_turns(devices, path):
    def work(size):
        dev = devices("threads", size)
        nest = [pdev.Variable(size, device=dev), pdev.Variable(size, device=dev)]
        for _ in range(10):
            save(path, nest)
            restore(path, nest)
            assert int(nest[0]) == int(nest[1])

    for outcome in [in_thread(work, size) for size in (1, 2, 3)]:
        outcome.result()
    assert len(pieces(path)) == 2


def test_workers_that_cannot_see_the_folder_say_so(cluster, devices, path):
    dev = devices("ray", 2)
    variable = pdev.Variable(1, device=dev)
    save(path, variable)

    def hide_files(hidden):
        if pdev.rank() == 1:
            Path.exists = (lambda self: False) if hidden else (lambda self: os.path.exists(self))

    dev.run(hide_files, True)
    try:
        for action in [save, restore]:
            with pytest.raises(errors.FailedPreconditionError, match="does not share"):
                action(path, variable)
    finally:
        dev.run(hide_files, False)
    restore(path, variable)


@pytest.mark.every_backend
def test_restore_brings_back_what_a_dead_worker_held(dev, state, path):
    save(path, state)
    kill(dev, 0)
    dev.recover()
    with pytest.raises(errors.DataLossError, match="rank 0"):
        save(path, state)
    restore(path, state)
    assert lists(dev, state["ids"]) == [0, 1]
    assert_usable(dev)


def test_threads_share_one_copy_of_a_mirrored_value(devices, path):
    dev = devices("threads", 4)
    variable = pdev.Variable(np.arange(1000.0), device=dev)
    save(path, variable)
    restore(path, variable)
    assert len(set(lists(dev, dev.run(lambda: variable.read().ctypes.data)))) == 1
    variable += dev.device_ids
    assert lists(dev, variable[1]) == [1, 2, 3, 4]


@pytest.mark.parametrize(
    "dtype",
    [
        [(("a title", "a"), "i4")],
        [("温度", "f4", (2,))],
        [("a", "i4"), ("b", [("c", bfloat16, (2,))])],
        np.dtype("i1,f8", align=True),
        np.dtype("i1,i2,f4")[["f2", "f0"]],
        np.longdouble,
        [("value", "f8"), ("state", h5py.enum_dtype({"on": 1}, "i1"), (2,))],
    ],
    ids=str,
)
@pytest.mark.filterwarnings("error::UserWarning")
def test_whatever_is_saved_can_be_restored(devices, tmp_path, dtype):
    dev = devices("threads", 2)

    def with_other_padding():
        array = np.full(3 * np.dtype(dtype).itemsize, pdev.rank(), np.uint8).view(dtype)
        array[...] = 1
        return array

    save(tmp_path / "c", pdev.Variable(dev.run(with_other_padding)))
    restore(tmp_path / "c", fresh := pdev.Variable(device=devices("threads", 3)))
    assert fresh.dtype == dtype and (fresh.numpy() == np.ones(3, dtype)).all()
    [piece] = (tmp_path / "c").glob("*.npy")
    assert np.load(piece).shape == (3,)


def test_a_folder_of_links_restores(dev, tmp_path):
    save(tmp_path / "blobs", pdev.Variable(7, device=dev))
    (tmp_path / "snapshot").mkdir()
    for file in (tmp_path / "blobs").iterdir():
        (tmp_path / "snapshot" / file.name).symlink_to(file)
    restore(tmp_path / "snapshot", fresh := pdev.Variable(device=dev))
    assert int(fresh) == 7


@pytest.mark.parametrize(
    "change",
    [
        lambda v, listed: v["pieces"][1].update(offsets=[0, 0]),
        lambda v, listed: v["pieces"][1].update(offsets=[2]),
        lambda v, listed: v["pieces"][1].update(file=v["pieces"][0]["file"]),
        lambda v, listed: v["pieces"][0].update(bytes=float("inf")),
        lambda v, listed: [v.update(shape=[8, 1]), *(p.update(shape=[4, 1]) for p in v["pieces"])],
        lambda v, listed: v.update(dtype="<i8"),
        lambda v, listed: v.update(dtype="V0"),
        lambda v, listed: v.update(dtype=[7]),
        lambda v, listed: v.update(layout="per_rank"),
        lambda v, listed: v.update(layout="mirrored"),
        lambda v, listed: v.update(key=[[]]),
        lambda v, listed: listed.append(v),
    ],
)
def test_a_manifest_that_contradicts_itself_or_its_files(devices, tmp_path, change):
    dev = devices("threads", 2)
    save(tmp_path / "c", pdev.Variable(pdev.shard(np.ones((4, 2)), dev)))
    edit_manifest(tmp_path / "c", lambda m: change(m["variables"][0], m["variables"]))
    with pytest.raises(errors.DataLossError):
        restore(tmp_path / "c", pdev.Variable(device=dev))
