"""A signal handler's exception never leaves one of our locks held."""

import signal

import pytest

from parallel_device._base import locks


class AlarmError(Exception):
    pass


def ring(*_):
    raise AlarmError


@pytest.mark.parametrize("make", [locks.new_lock, locks.new_reentrant_lock])
def test_a_real_signal_at_any_moment(make):
    """On Python 3.14, nearly half of these would leave a plain lock held."""
    usual = signal.signal(signal.SIGVTALRM, ring)
    try:
        for _ in range(20):
            lock = make()
            with pytest.raises(AlarmError):
                signal.setitimer(signal.ITIMER_VIRTUAL, 1e-4)
                while True:
                    with lock:
                        pass
            with pytest.raises(RuntimeError):
                lock.release()
    finally:
        signal.signal(signal.SIGVTALRM, usual)
