"""Checkpoints at URLs: in memory for the protocol, and on an S3 server of our own."""

import datetime
import itertools
import logging
import os
import traceback
import uuid
from pathlib import Path

import fsspec
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from helpers import assert_same, finish, in_thread, lists, start_python

import parallel_device as pdev
from parallel_device import errors
from parallel_device.variables import metadata, restore, save

SECRET = "made-up-secret"


class Hooked(MemoryFileSystem):
    """Calls `before` ahead of each request that the driver makes."""

    protocol, before = "hooked", None

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("hooked://"))

    for name in "ls", "cat_file", "pipe_file", "rm_file":

        def method(self, *args, name=name, **kwargs):
            if Hooked.before:
                Hooked.before()
            return getattr(MemoryFileSystem, name)(self, *args, **kwargs)

        locals()[name] = method


fsspec.register_implementation("hooked", Hooked)


@pytest.fixture
def at_request(monkeypatch):
    """Has `action` happen ahead of that request. Returns a list that tells whether it did."""

    def arrange(number, action, for_good=False):
        count, happened = itertools.count(), []

        def before():
            if next(count) == number or (happened and for_good):
                happened.append(True)
                action()

        monkeypatch.setattr(Hooked, "before", before)
        return happened

    return arrange


def save_pair(url, value, **options):
    with pdev.ParallelDevice(2) as dev:
        return save(url, [pdev.Variable(value, device=dev) for _ in range(2)], **options)


def pair_at(url, **options):
    with pdev.ParallelDevice(2) as dev:
        restore(url, nest := [pdev.Variable(device=dev) for _ in range(2)], **options)
        assert int(nest[0]) == int(nest[1])
        return int(nest[0])


def count_of(url, **options):
    fs, path = fsspec.url_to_fs(url, use_listings_cache=False, **options)
    return len(fs.ls(path))


def new_url(protocol="hooked"):
    return f"{protocol}://bucket/{uuid.uuid4()}"


def test_a_writer_cut_off_at_any_point_leaves_a_whole_checkpoint(at_request):
    def die():
        raise SystemExit

    seen, leaks = [], 0
    for number in itertools.count():
        save_pair(url := new_url(), 1)
        happened = at_request(number, die, for_good=True)
        try:
            save_pair(url, 2)
        except SystemExit:
            Hooked.before = None
        if not happened:
            break
        seen.append(pair_at(url))
        save_pair(url, 3)
        leaks += count_of(url) > 3
    assert seen == sorted(seen) and {*seen} == {1, 2}
    assert leaks <= 3  # Those between the claim and the manifest.


def test_a_save_at_any_point_of_another(at_request):
    seen = set()
    for number in itertools.count():
        Hooked.before = None
        save_pair(url := new_url(), 1)
        happened = at_request(number, lambda url=url: save_pair(url, 3))
        save_pair(url, 2)
        if not happened:
            break
        seen.add(pair_at(url))
        save_pair(url, 4)
        assert count_of(url) == 3
    assert seen == {2, 3}


def test_a_commit_that_the_client_repeats_late_leaves_a_whole_checkpoint(monkeypatch):
    url, put = new_url("memory"), MemoryFileSystem.pipe_file

    def put_twice(self, path, data):
        put(self, path, data)
        if path.endswith("manifest.json"):
            monkeypatch.undo()
            save_pair(url, 2)
            put(self, path, data)

    monkeypatch.setattr(MemoryFileSystem, "pipe_file", put_twice)
    save_pair(url, 1)
    assert pair_at(url) == 1 and count_of(url) == 3


def test_an_old_claim_is_cleared_up():
    fs, url = fsspec.filesystem("memory"), new_url("memory")
    for token in "a" * 16, "b" * 16:
        fs.pipe({f"{url}/{token}.commit": b"", f"{url}/{token}-0-0.npy": b""})
    fs.store[fs.info(f"{url}/{token}.commit")["name"]].modified -= datetime.timedelta(days=2)
    save_pair(url, 1)
    assert count_of(url) == 5 and fs.exists(f"{url}/{'a' * 16}-0-0.npy")


def test_a_reader_whose_files_are_removed_reads_the_new_ones(monkeypatch):
    save_pair(url := new_url(), 1)
    read = MemoryFileSystem.cat_file

    def read_then_replace(self, path):
        monkeypatch.undo()
        manifest = read(self, path)
        save_pair(url, 2)
        return manifest

    monkeypatch.setattr(MemoryFileSystem, "cat_file", read_then_replace)
    assert pair_at(url) == 2


def test_ranks_read_one_file_at_once(devices):
    dev, values = devices("threads", 4), np.arange(1_000_000.0)
    save(url := new_url("memory"), pdev.Variable(values, device=dev))
    restore(url, rows := pdev.Variable(pdev.shard(0 * values, dev)))
    assert_same(rows.numpy(), values)


def test_only_a_checkpoint_is_replaced():
    fs, url = fsspec.filesystem("memory"), new_url("memory")
    with pytest.raises(errors.NotFoundError, match="no checkpoint at memory://"):
        pair_at(url)
    fs.pipe_file(f"{url}/thesis.tex", b"mine")
    for target in url, f"{url}/thesis.tex":
        with pytest.raises(errors.FailedPreconditionError, match="not a checkpoint"):
            save_pair(target, 1)
    assert count_of(url) == 1


def test_other_kinds_of_url(tmp_path):
    save_pair(f"file://{tmp_path}", 1)
    assert pair_at(tmp_path) == 1
    with pytest.raises(errors.InvalidArgumentError, match=r"unknown://host.*not known") as caught:
        save_pair(f"unknown://me:{SECRET}/2@host/run", 1)
    assert SECRET not in str(caught.value)
    with pytest.raises(errors.InvalidArgumentError, match="chained"):
        save_pair("simplecache::memory://run", 1)


def test_file_urls_name_the_folder_that_they_spell(tmp_path):
    save_pair((folder := tmp_path / "é 100% #1").as_uri(), 1)
    path = folder.as_uri().removeprefix("file://")
    for place in folder, f"FILE://localhost{path}", f"file:{path}", f"file://{folder}":
        assert pair_at(place) == 1
    folder.rename(tmp_path / "a%20b")
    assert pair_at(f"file://{tmp_path}/a%20b") == 1
    with pytest.raises(errors.InvalidArgumentError, match="another host"):
        save_pair("file://elsewhere/run", 1)


def test_a_url_never_becomes_a_local_folder(tmp_path, monkeypatch):
    class Cloudy:
        def __fspath__(self):
            return "cache"

        def __str__(self):
            return url

    monkeypatch.chdir(tmp_path)
    mangled, url = Path(f"gs://me:{SECRET}@bucket/run"), new_url("memory")
    for place in mangled, str(mangled), mangled.resolve(), f"runs/{url}", Path("file://host/x"):
        with pytest.raises(errors.InvalidArgumentError, match="pass the URL as text") as caught:
            save_pair(place, 1)
        assert SECRET not in str(caught.value)
    save_pair(Cloudy(), 2)
    assert pair_at(url) == 2 and not os.listdir()
    save_pair("./gs:/run", 3)
    save_pair("best:/12:30", 4)
    assert pair_at(Path("gs://run")) == 3 and pair_at("best:/12:30") == 4


@pytest.mark.parametrize(
    "rest",
    ["me:a@{}@host/x", "{}@host/x", "me:{}/?#@host", "host/x?a=1&sig={}", "h:80/?sig=@{}", "x#{}"],
)
def test_no_error_holds_a_secret(monkeypatch, rest):
    def refuse(self, path):
        raise PermissionError(f"{path.upper()}, hush%2Fhush and https://other/?signed=hush")

    url, options = "memory://" + rest.format("hush-hush"), {"headers": {"token": "hush/hush"}}
    for kind in errors.NotFoundError, PermissionError:
        with pytest.raises(kind, match="memory://") as caught:
            metadata(url, storage_options=options)
        assert "hush" not in repr(caught.value).lower() and caught.value.__context__ is None
        monkeypatch.setattr(MemoryFileSystem, "info", refuse)
    with pytest.raises(errors.InvalidArgumentError, match=r"got a bytes\.$"):
        metadata(url.encode())


def test_workers_that_cannot_reach_the_store_say_so(cluster, devices):
    with pytest.raises(errors.FailedPreconditionError, match="every process can reach"):
        save(new_url("memory"), pdev.Variable(1, device=devices("ray", 2)))


@pytest.fixture(scope="session")
def s3():
    """The options for a server on loopback. With them no client looks for a metadata service."""
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    (server := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
    options = {
        "key": "made-up-key",
        "secret": SECRET,
        "client_kwargs": {"region_name": "eu-west-1"},
    }
    options["endpoint_url"] = f"http://localhost:{server.get_host_and_port()[1]}"
    fsspec.filesystem("s3", **options).mkdir("bucket")
    yield options
    server.stop()


@pytest.mark.slow
@pytest.mark.every_backend
def test_s3_and_a_folder_hold_the_same_files(s3, devices, real_backend, tmp_path):
    dev, url, large = devices(real_backend, 2), new_url("s3") + " [1]", np.arange(2_500_000.0)
    state = {"w": pdev.Variable(large, device=dev), "ids": pdev.Variable(dev.device_ids)}
    state["rows"] = pdev.Variable(pdev.shard(np.arange(7), dev))
    fingerprint = save(url, state, metadata=[1], wait=False, storage_options=s3).result(100)
    fs = fsspec.filesystem("s3", use_listings_cache=False, **s3)
    for name in fs.ls(url):
        fs.get_file(name, tmp_path / os.path.basename(name))
    assert SECRET not in (tmp_path / "manifest.json").read_text()
    assert metadata(url, storage_options=s3) == [1] == metadata(tmp_path)
    restore(tmp_path, state)
    assert save(tmp_path, state) == fingerprint
    fs.put(f"{tmp_path}/", copied := new_url("s3"), recursive=True)
    restore(copied, blank := {key: pdev.Variable(device=dev) for key in state}, storage_options=s3)
    assert_same(blank["w"].numpy(), large)
    assert lists(dev, blank["ids"]) == [0, 1]
    save(url, blank["ids"], storage_options=s3)
    assert count_of(url, **s3) == 3


@pytest.mark.slow
def test_writers_and_readers_at_once_on_s3(s3):
    save_pair(url := new_url("s3"), 0, storage_options=s3)

    def work(value):
        for _ in range(3):
            save_pair(url, value, storage_options=s3)
            assert pair_at(url, storage_options=s3) in (1, 2, 3)

    for outcome in [in_thread(work, value) for value in (1, 2, 3)]:
        outcome.result(100)


@pytest.mark.slow
def test_a_save_to_s3_outlasts_the_program(s3, tmp_path):
    program = f"""
        import parallel_device as pdev
        nest = [pdev.Variable(6, device=pdev.ParallelDevice(2))] * 2
        pdev.variables.save("s3://bucket/last", nest, wait=False, storage_options={s3})
    """
    finish(start_python(tmp_path, program))
    assert pair_at("s3://bucket/last", storage_options=s3) == 6


@pytest.mark.slow
@pytest.mark.parametrize(
    "url, change",
    [("s3://absent/run", {}), ("s3://bucket/run", {"endpoint_url": f"not a url {SECRET}"})],
)
def test_errors_name_the_url_and_no_option(s3, url, change):
    with pytest.raises((OSError, errors.InvalidArgumentError), match=url) as caught:
        save_pair(url, 1, storage_options=s3 | change)
    shown = "".join(traceback.format_exception(caught.value))
    assert not any(word in shown for word in (SECRET, "made-up-key", "localhost"))
