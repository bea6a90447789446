"""A wait with a timeout must end, however long its thread is held up on the way."""

import queue
import signal
import threading
import time

import pytest

from parallel_device._base.background import Bell, Inbox


def take(inbox, timeout):
    with pytest.raises(queue.Empty):
        inbox.get(timeout)


@pytest.mark.timeout(30)
@pytest.mark.parametrize(("kind", "wait"), [(Bell, Bell.sleep), (Inbox, take)])
def test_a_wait_ends_though_its_time_ran_out_in_a_signal_handler(kind, wait):
    seconds, main = 0.05, threading.get_ident()
    usual = signal.signal(signal.SIGUSR1, lambda *args: time.sleep(seconds))
    sender = threading.Timer(seconds / 2, signal.pthread_kill, (main, signal.SIGUSR1))
    sender.start()
    try:
        wait(kind(), seconds)
    finally:
        sender.join()
        signal.signal(signal.SIGUSR1, usual)


@pytest.mark.timeout(30)
def test_rings_before_the_sleep_count_once():
    bell = Bell()
    bell.ring()
    bell.ring()
    bell.sleep(None)
    sleeper = threading.Thread(target=bell.sleep, args=(None,))
    sleeper.start()
    sleeper.join(0.01)
    assert sleeper.is_alive()
    bell.ring()
    sleeper.join()
