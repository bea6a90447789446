"""Wildcards, probes, synchronous sends and objects."""

import dataclasses
import re
import threading

import numpy as np
import pytest
from helpers import assert_usable, lists

import parallel_device as pdev
from parallel_device import collectives, errors
from parallel_device._rank import mail
from parallel_device.collectives import ANY, objects

pytestmark = pytest.mark.every_backend


def test_a_master_hands_out_work_to_whoever_is_free(quad):
    def step():
        if pdev.rank():
            objects.send(None, 0, tag="ready")
            while (job := objects.recv(0, tag=ANY, status=True))[1].tag != "stop":
                objects.send((job[0], job[0] ** 2), 0, tag="answer")
            return 0
        jobs, answers, working = list(range(20)), {}, 3
        while working:
            answer, status = objects.recv(ANY, tag=ANY, status=True)
            answers.update([answer] if status.tag == "answer" else [])
            working -= not jobs
            objects.send(jobs and jobs[-1], status.source, tag="job" if jobs else "stop")
            del jobs[-1:]
        return sum(answers[job] for job in range(20))

    assert lists(quad, quad.run(step)) == [2470, 0, 0, 0]


def test_one_senders_messages_never_overtake_each_other(quad):
    lengths = [1, 700_000, 2, 10_000, 0, 3]

    def step():
        if pdev.rank():
            for turn, length in enumerate(lengths):
                collectives.send(np.full(length, turn), 0, tag=-turn)
            return True
        seen = {1: [], 2: [], 3: []}
        for _ in range(3 * len(lengths)):
            value, status = collectives.recv(ANY, tag=ANY, status=True)
            assert (value == -status.tag).all()
            assert status.nbytes == value.nbytes
            seen[status.source].append(value.size)
        return all(own == lengths for own in seen.values())

    assert quad.run(step)


def test_a_wildcard_keeps_to_its_group_and_counts_positions_in_it(quad):
    def step():
        if pdev.rank() in (1, 2):
            collectives.send(pdev.rank(), 0)
        collectives.barrier()
        if pdev.rank() == 0:
            value, status = collectives.recv(ANY, status=True, group=[0, 2])
            assert (value, status.source, collectives.recv(ANY)) == (2, 1, 1)

    quad.run(step)


def test_a_probe_leaves_the_message(quad):
    def step():
        if pdev.rank() == 0:
            assert collectives.probe(ANY, tag=ANY, block=False) is None
        collectives.barrier()
        if pdev.rank() == 1:
            collectives.send(np.zeros(5, np.int16), 0, tag="a")
        if pdev.rank() == 0:
            while collectives.probe(1, tag="a", block=False) is None:
                pass
            assert collectives.probe(ANY, tag=ANY) == (1, "a", 10)
            assert collectives.probe(1, block=False) is None
            assert collectives.recv(1, tag="a").shape == (5,)

    quad.run(step)


@pytest.mark.parametrize("length", [1, 100_000, 1_000_000])
def test_only_a_synchronous_send_waits_for_its_receiver(quad, signal, once_blocked, length):
    sent, returned, is_waiting = signal(), signal(), once_blocked(0)

    def step():
        x = np.arange(length)
        if pdev.rank() == 0:
            collectives.send(x, 1), collectives.send(x, 2)
            x += 1
            sent.set()
            collectives.send(x, 1, synchronous=True)
            returned.set()
        if pdev.rank() in (1, 2):
            sent.wait()
            assert np.array_equal(collectives.recv(0), x)
        if pdev.rank() == 1:
            is_waiting.wait()
            assert not returned.is_set()
            assert np.array_equal(collectives.recv(0), x + 1)

    quad.run(step)


@pytest.mark.parametrize(
    ("step", "shown"),
    [
        (lambda rank: collectives.recv(ANY), r"waits for any of rank 0, .* in recv\(tag=0\) at"),
        (lambda rank: rank or collectives.probe(ANY, tag=ANY), r"recv\(tag=ANY\).*has returned"),
        (
            lambda rank: (collectives.send(1, rank ^ 1, synchronous=True), collectives.recv(ANY)),
            r"rank 0: waits for rank 1 in send\(tag=0, synchronous=True\) at test_messages.py",
        ),
        (
            lambda rank: (collectives.send(1, rank ^ 1, tag=7), collectives.recv(rank ^ 1, tag=8)),
            r"wait unmatched:\n  rank 0: send\(tag=7\) to rank 1 at test_messages.py:\d+\n",
        ),
    ],
)
def test_deadlocks_are_named(quad, unhurried, step, shown):
    with pytest.raises(errors.DeadlockError) as deadlock:
        quad.run(lambda: step(pdev.rank()) and None)
    assert re.search(shown, str(deadlock.value), re.DOTALL)
    assert_usable(quad)


def test_a_wildcard_is_not_deadlocked_while_one_sender_may_yet_come(quad, once_blocked):
    others_wait = once_blocked(0, 1, 2)

    def step():
        if pdev.rank() == 3:
            others_wait.wait()
        else:
            collectives.recv(ANY)
        if pdev.rank() != 2:
            collectives.send(1, (pdev.rank() + 1) % 4)

    quad.run(step)


@pytest.mark.parametrize("length", [1, 2**20])
@pytest.mark.parametrize("receiver_returns", [False, True])
def test_unreceived_messages_are_bounded(quad, length, receiver_returns):
    def set_bound(nbytes):
        mail.MOST_UNRECEIVED_BYTES = nbytes

    def step():
        while pdev.rank() == 1:
            collectives.send(np.zeros(length), 0)
        receiver_returns or collectives.barrier()

    usual = mail.MOST_UNRECEIVED_BYTES
    quad.run(set_bound, 2**20)
    try:
        with pytest.raises(errors.ResourceExhaustedError, match=r"Rank 1 cannot send .* 1.0 MiB"):
            quad.run(step)
    finally:
        quad.run(set_bound, usual)


def test_objects_are_copied_and_keep_their_classes(quad):
    @dataclasses.dataclass
    class Note:
        words: list
        array: np.ndarray

    def step(x):
        me = pdev.rank()
        own = Note([me] * 50_000 ** (me == 2), x)
        notes = objects.all_gather(own)
        assert [note.words[0] for note in notes] == [0, 1, 2, 3]
        assert all(type(note) is Note and note.array.flags.writeable for note in notes)
        notes[me].words.clear()
        assert objects.broadcast(own if me == 2 else None, 2).words == [2] * 50_000
        assert objects.gather({me}, 1) == ([{0}, {1}, {2}, {3}] if me == 1 else None)
        assert objects.scatter("ab" if me > 1 else None, 1, group="data") == "ab"[me // 2]
        objects.send(lambda: me, (me + 1) % 4)
        return objects.recv((me - 1) % 4)()

    assert lists(quad, quad.run(step, np.ones(10_000))) == [3, 0, 1, 2]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: objects.all_gather(threading.Lock()), "this lock, because it cannot be pickled"),
        (lambda: objects.scatter([1, 2]), "needs 4 objects on its root"),
        (lambda: objects.gather(1, root=4), "0 to 3, but got 4"),
        (lambda: objects.broadcast(1) if pdev.rank() else collectives.broadcast(1), "disagree"),
        (lambda: collectives.send(1, ANY), "to must be an integer, but got ANY"),
        (lambda: collectives.send(1, 0, tag=ANY), "tag must be an integer, but got ANY"),
        (lambda: collectives.recv(True), "source must be an integer"),
        (lambda: collectives.recv([0]), "source must be an integer"),
        (lambda: collectives.scatter(1.0), "axis 0 is out of range"),
        (lambda: collectives.reduce(1, root=pdev.rank()), "same options"),
        (lambda: collectives.gather(np.ones((1, pdev.rank()))), "only along its axis"),
        (lambda: collectives.wait_any([]), "one or more requests"),
        (lambda: collectives.wait_any([1]), "one or more requests"),
    ],
)
def test_bad_arguments_are_named(quad, call, cause):
    with pytest.raises(errors.InvalidArgumentError, match=cause):
        quad.run(call)
    assert_usable(quad)
