"""A group that all its members have freed is forgotten, and deadlocks are found as before."""

import pytest
from helpers import assert_usable, lists

import parallel_device as pdev
from parallel_device import collectives, errors
from parallel_device._rank.context import current
from parallel_device._rank.layout import Group, digest
from parallel_device.collectives import _freeing

pytestmark = pytest.mark.every_backend


def new_group(name):
    return Group(key := digest(name), (0, 1), key)


def free(group):
    _freeing.free_group(current("free"), group)


def is_counted(group):
    return group.key in current("is_counted").waits.entered


def hear_all_notices():
    """They stay in order with messages."""
    collectives.send(0, 1 - pdev.rank())
    collectives.recv(1 - pdev.rank())


@pytest.fixture(autouse=True)
def retiring_at_once(dev):
    def set_most(count):
        _freeing.MOST_FREED = count

    usual = _freeing.MOST_FREED
    dev.run(set_most, 0)
    yield
    dev.run(set_most, usual)
    assert_usable(dev)


def test_the_counts_do_not_grow(dev):
    def step():
        for number in range(50):
            collectives.barrier(group=(group := new_group(number)))
            free(group)
        hear_all_notices()
        return len(current("step").waits.entered)

    assert lists(dev, dev.run(step)) == [0, 0]


def test_a_group_is_kept_while_a_request_is_open(dev):
    def step():
        total = collectives.all_reduce(1, group=(group := new_group("first")), wait=False)
        free(group)
        hear_all_notices()
        assert is_counted(group) and total.result() == 2
        free(new_group("second"))
        hear_all_notices()
        return is_counted(group)

    assert not dev.run(step)


def test_an_old_report_of_a_forgotten_group_is_no_deadlock(dev, once_blocked, once_reports_show):
    first_waits, faults = once_blocked(0), []
    second_has_returned = once_reports_show(
        lambda graph, fault: faults.append(fault) or 1 in graph._returned
    )

    def step():
        pdev.rank() and first_waits.wait()
        collectives.barrier(group=(group := new_group("brief")))
        free(group)
        if pdev.rank():
            collectives.recv(0)
            assert not is_counted(group)
        else:
            collectives.send(0, 1)
            second_has_returned.wait()

    dev.run(step)
    assert not any(faults)


def test_a_collective_that_a_member_has_freed_its_way_past_is_a_deadlock(dev):
    def step():
        collectives.barrier(group=(group := new_group("uneven")))
        pdev.rank() and collectives.barrier(group=group)
        free(group)

    with pytest.raises(errors.DeadlockError, match="rank 1: waits for rank 0 in barrier"):
        dev.run(step)
