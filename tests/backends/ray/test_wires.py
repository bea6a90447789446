"""The connections between nodes, the short cuts within one, and what happens without them."""

import collections
import concurrent.futures
import ctypes
import importlib
import os
import socket
import struct
import sys

import numpy as np
import psutil
import pytest
from helpers import assert_usable, in_thread, lists

import parallel_device as pdev
from parallel_device import collectives, errors
from parallel_device._backends.ray.exchange.peer_memory import PeerMemory
from parallel_device._backends.ray.exchange.switchboard import Switchboard
from parallel_device._backends.ray.exchange.teams import Team
from parallel_device._backends.ray.exchange.wires import handshake
from parallel_device._backends.ray.exchange.wires.doorbell import Doorbell
from parallel_device._backends.ray.exchange.wires.shared_memory import Segment
from parallel_device._backends.ray.exchange.wires.tcp import TcpWire
from parallel_device._rank.context import current
from parallel_device._rank.layout import Group

APART = [f"/job:worker/task:{task}/device:CPU:0" for task in range(2)]
SECRET = b"a secret"
SO_ATTACH_FILTER = 26


def own_wire():
    return current("A test").transport._board.peers[1 - pdev.rank()].wire


def wire_and_checksum():
    """The kind of wire, after moving arrays of every class of size over it."""
    other, total = 1 - pdev.rank(), 0.0
    for length in [0, 5, 30_000, 1_500_000] * 3:
        x = np.random.default_rng(pdev.rank()).random((2, length), "float32")
        collectives.send(x, other)
        results = [collectives.recv(other), collectives.all_reduce(x), collectives.all_gather(x, 1)]
        total += sum(float(result[..., ::7].sum()) for result in results)
    return type(own_wire()).__name__, total


@pytest.fixture(scope="module")
def checksums(devices, cluster):
    dev = devices("ray", 2)
    kinds, totals = dev.run(wire_and_checksum)
    assert kinds.item() == "SharedWire"
    return lists(dev, totals)


def assert_linked_by(dev, kind, checksums):
    kinds, totals = dev.run(wire_and_checksum)
    assert (kinds.item(), lists(dev, totals)) == (kind, checksums)


def refuse(*args):
    raise PermissionError


def relink_after(dev, change):
    with pytest.raises(ZeroDivisionError):
        dev.run(lambda: (change(), collectives.barrier(), 1 / 0))


def test_nodes_connect_directly_and_then_listen_no_more(devices, checksums):
    dev = devices("two nodes", 2)
    assert_linked_by(dev, "TcpWire", checksums)
    assert dev.run(lambda: own_wire().socket.getsockname()[0]).item() == "127.0.0.1"
    pid, port = dev.unpack(dev.run(lambda: (os.getpid(), own_wire().socket.getsockname()[1])))[0]
    on_port = [c for c in psutil.Process(int(pid)).net_connections() if c.laddr.port == port]
    assert [connection.status for connection in on_port] == [psutil.CONN_ESTABLISHED]


def test_direct_connections_can_be_declined(cluster, checksums):
    with pdev.ParallelDevice(APART, backend=pdev.Ray(direct=False)) as dev:
        assert_linked_by(dev, "RemoteWire", checksums)


def test_ranks_that_cannot_connect_go_through_ray(cluster, checksums):
    with pdev.ParallelDevice(APART, backend="ray") as dev:
        relink_after(dev, lambda: setattr(handshake.Listener, "__init__", refuse))
        assert_linked_by(dev, "RemoteWire", checksums)


def test_neighbours_fall_back_on_shared_memory_and_then_on_ray(cluster, checksums):
    def forbid_reading():
        if pdev.rank():
            PeerMemory.is_readable = lambda self: False

    with pdev.ParallelDevice(2, backend="ray") as dev:
        relink_after(dev, forbid_reading)
        assert_linked_by(dev, "SharedWire", checksums)
        assert dev.run(lambda: own_wire().memory is None)
        relink_after(dev, lambda: setattr(Segment, "attach", refuse))
        assert_linked_by(dev, "RemoteWire", checksums)


@pytest.mark.parametrize("breaker", [0, 1])
@pytest.mark.parametrize("kind", ["send", "all_reduce", "all_to_all"])
def test_a_link_that_breaks_in_mid_transfer_is_an_error(devices, cluster, kind, breaker):
    def step():
        wire, x, turns = own_wire(), np.ones(4_000_000), iter(range(10**9))

        def pull():
            record = TcpWire.pull(wire)
            if record and next(turns) == 3:
                wire.socket.shutdown(socket.SHUT_RDWR)
            return record

        wire.pull = pull if pdev.rank() == breaker else wire.pull
        if kind != "send":
            return getattr(collectives, kind)(x).sum()
        collectives.recv(1 - breaker) if pdev.rank() == breaker else collectives.send(x, breaker)

    dev = devices("two nodes", 2)
    with pytest.raises(errors.UnavailableError, match=r"rank \d: cannot be reached"):
        dev.run(step)
    assert_usable(dev)


@pytest.mark.parametrize("setting", ["ray", "two nodes"])
def test_repeated_calls_whose_ranks_get_different_things(devices, cluster, setting):
    def step():
        me = pdev.rank()
        for shape, dtype in ((), "f4"), ((2, 3), "i1"), ((70_000,), "c16"):
            for turn in range(4):
                xs = [np.full(shape, turn + rank, dtype) for rank in range(2)]
                got = [collectives.scan(xs[me], "mean"), collectives.reduce(xs[me], root=1)]
                got.append(collectives.gather(xs[me]))
                wanted = [np.mean(xs[: me + 1], 0), np.sum(xs, 0) if me else None]
                wanted.append(None if me else np.concatenate(np.atleast_1d(*xs)))
                for own, other in zip(got, wanted, strict=True):
                    np.testing.assert_array_equal(own, other, strict=True)
        return sum(map(bool, current("A test").transport.repeats.values()))

    dev = devices(setting, 2)
    assert min(lists(dev, dev.run(step))) >= 8  # The large scan takes several rounds.


def test_a_repeated_call_notices_that_a_peers_length_or_call_has_changed(devices, cluster):
    def step():
        for length in [2, 2, 2, 2, 3, 2, 2, 40_000, 40_000, 40_000, 0, 2]:
            x = np.arange(length if pdev.rank() else 2)
            assert collectives.all_gather(x).tolist() == [0, 1, *range(length)]
            assert collectives.broadcast(x if pdev.rank() else None, 1).size == length
        for turn in range(5):
            collectives.all_reduce(np.ones(1 + (turn == 4) * pdev.rank()))

    with pytest.raises(errors.CollectiveMismatchError, match="on collective 28 of"):
        devices("ray", 2).run(step)


@pytest.mark.parametrize("setting", ["ray", "two nodes"])
def test_idle_groups_are_forgotten_and_those_in_use_are_not(devices, cluster, setting):
    def step():
        me, transport = pdev.rank(), current("A test").transport
        for _ in range(3):  # The last is a repeat, which holds on to its team.
            collectives.all_gather(np.zeros(1))
        late = Group(99, (0, 1))
        early = collectives.all_reduce(1, group=late, wait=False) if me else None
        for key in range(100, 1100):
            assert collectives.all_reduce(key, group=Group(key, (0, 1))) == 2 * key
        assert (early.result() if me else collectives.all_reduce(1, group=late)) == 2
        assert collectives.all_gather(np.zeros(1 + me)).size == 3  # Rank 0's repeat gives up.
        return transport._teams.cache_info().currsize, len(transport._board.peers[1 - me].frames)

    dev = devices(setting, 2)
    assert np.max(dev.unpack(dev.run(step, timeout=60))) < 300


def test_a_link_that_falls_silent_with_data_under_way_is_noticed(monkeypatch):
    monkeypatch.setattr("parallel_device._backends.ray.exchange.wires.tcp._SILENT_MILLISECONDS", 0)
    with socket.create_server(("127.0.0.1", 0)) as server:
        ours, theirs = socket.create_connection(server.getsockname()), server.accept()[0]
    with ours, theirs:
        wire, drop_all = TcpWire(ours, 1), ctypes.create_string_buffer(struct.pack("H6x", 6))
        wire.check_for_silence()
        assert wire.fault is None
        program = struct.pack("HP", 1, ctypes.addressof(drop_all))
        theirs.setsockopt(socket.SOL_SOCKET, SO_ATTACH_FILTER, program)
        wire.put(9, 0, b"Anyone?")
        while wire.fault is None:
            wire.check_for_silence()
    assert "has not answered" in wire.fault


def test_a_nests_class_is_looked_for_only_when_it_is_received(devices, cluster, tmp_path):
    (tmp_path / "late_nest.py").write_text("import typing\nclass P(typing.NamedTuple): x: int")

    def make():
        sys.path.append(str(tmp_path))
        return importlib.import_module("late_nest").P(3)

    def step():
        if pdev.rank():
            collectives.send(make(), 0)
        else:
            collectives.probe(1)
            assert make() == collectives.recv(1)

    devices("ray", 2).run(step)


def test_strangers_are_dropped_and_delay_no_one(monkeypatch):
    monkeypatch.setattr(handshake, "CONNECT_SECONDS", None)
    listener = handshake.Listener("127.0.0.1")
    silent, rubbish = (socket.create_connection(listener.address) for _ in range(2))
    rubbish.sendall(b"\x80\x05cos\nsystem\n".ljust(52, b"."))
    listening = in_thread(handshake.connect, 0, SECRET, listener, [1], {})
    assert handshake.connect(1, b"a guess", None, [], {0: listener.address}) == {}
    assert handshake.connect(2, SECRET, None, [], {0: listener.address}) == {}
    dialled = handshake.connect(1, SECRET, None, [], {0: listener.address})
    with dialled[0], listening.result()[1] as accepted, silent, rubbish:
        listener.close()
        assert accepted.getpeername() == dialled[0].getsockname()
        for stranger in silent, rubbish:
            assert len(stranger.makefile("rb").read()) == 16  # Its challenge, and then the end.


def test_a_listener_must_know_the_secret_too():
    with socket.create_server(("127.0.0.1", 0)) as impostor:
        dialling = in_thread(handshake.connect, 1, SECRET, None, [], {0: impostor.getsockname()})
        with impostor.accept()[0] as connection:
            connection.sendall(bytes(16))
            connection.sendall(connection.recv(52, socket.MSG_WAITALL)[-32:])  # Its own proof.
            assert dialling.result() == {}


def test_a_frame_that_comes_as_its_team_forms_is_not_lost():
    """The garbage collector may switch threads while a queue is being made."""
    segment = Segment.attach(address := Segment.create(2), 2)
    os.close(address.fd)
    bell = Doorbell()
    board = Switchboard({1: segment.wire(0, 1, bell)}, bell, segment.flag(0))
    segment.wire(1, 0, bell).put(99, 0, b"frame")
    frames, looks = board.peers[1].frames, []

    def make_queue_slowly():
        frames.default_factory = collections.deque
        looks.append(in_thread(board.look))
        concurrent.futures.wait(looks, timeout=0.1)
        return collections.deque()

    frames.default_factory = make_queue_slowly
    team = Team(board, 99, 0, board.peers, 0)
    looks[0].result()
    bell.close()
    assert team._is_round_over()
