"""How an exception from the user's code reaches the driver."""

import dataclasses
import threading
import traceback

import pytest
from helpers import assert_usable, notes

import parallel_device as pdev
from parallel_device import collectives, errors

pytestmark = pytest.mark.every_backend


class NoMessage(Exception):
    def __init__(self):
        super().__init__("takes no message")


class Formatted(Exception):
    def __init__(self, code):
        super().__init__(f"failed with {code}")
        self.code = code


class HoldsLock(Exception):
    def __init__(self):
        super().__init__("holds a lock", threading.Lock())
        self.lock = threading.Lock()

    def __str__(self):
        return f"locked: {self.lock.locked()}"


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    detail: str


def fail_on_rank_1(make):
    if pdev.rank() == 1:
        raise make()
    collectives.barrier()


@pytest.mark.parametrize(
    ("make", "kind"),
    [
        (NoMessage, NoMessage),
        (HoldsLock, HoldsLock),
        (lambda: Formatted(7), Formatted),
        (lambda: Frozen("cold"), Frozen),
        (lambda: KeyError("key"), KeyError),
        (lambda: FileNotFoundError(2, "No such file", "data.npy"), FileNotFoundError),
        (lambda: SystemExit(3), SystemExit),
        (lambda: StopIteration("early"), StopIteration),
        (lambda: errors.CancelledError("the user's own"), errors.CancelledError),
    ],
)
def test_it_keeps_its_type_message_rank_and_traceback(dev, make, kind):
    with pytest.raises(kind) as caught:
        dev.run(fail_on_rank_1, make)
    assert type(caught.value).__name__ == kind.__name__
    assert str(caught.value) == str(make())
    assert "rank 1 (CPU:1)" in notes(caught.value)
    shown = "".join(traceback.format_exception(caught.value))
    assert "test_exceptions.py" in shown and "in fail_on_rank_1\n" in shown
    assert_usable(dev)


def test_attributes_survive_and_the_class_is_left_alone(dev):
    constructor = Formatted.__init__
    with pytest.raises(Formatted) as caught:
        dev.run(fail_on_rank_1, lambda: Formatted(7))
    assert caught.value.code == 7
    assert Formatted.__init__ is constructor


def test_a_class_that_cannot_be_pickled_keeps_its_name(dev):
    def make():
        return type("Homemade", (ValueError,), {"lock": threading.Lock()})("made on the rank")

    with pytest.raises(ValueError, match="made on the rank") as caught:
        dev.run(fail_on_rank_1, make)
    assert type(caught.value).__name__ == "Homemade"


def test_the_root_cause_wins_over_what_the_cancellation_caused(dev):
    def step():
        try:
            fail_on_rank_1(lambda: KeyError("root"))
        except errors.CancelledError as error:
            raise RuntimeError("a consequence") from error

    with pytest.raises(KeyError):
        dev.run(step)


def test_among_root_causes_the_lowest_rank_wins(dev, unhurried, signal):
    rank_1_is_raising = signal()

    def step():
        if pdev.rank() == 0:
            rank_1_is_raising.wait()
        rank_1_is_raising.set()
        raise ValueError(f"from {pdev.rank()}")

    with pytest.raises(ValueError, match="from 0"):
        dev.run(step)
