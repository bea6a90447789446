"""Connecting the driver to a cluster, or starting a private one."""

import contextlib
import ipaddress
import logging
import os
import socket
import threading
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

import ray

from parallel_device._backends.ray.cluster.manners import leaving_the_process_alone
from parallel_device._backends.ray.cluster.private import (
    LEAN_CONFIG,
    PRIVATE_CPUS,
    on_loopback,
    private_environment,
    with_constants,
)
from parallel_device._base.background import Background
from parallel_device._base.locks import new_lock
from parallel_device._base.signals import HeldSignals
from parallel_device.errors import FailedPreconditionError, InvalidArgumentError, UnavailableError

_lock = new_lock()
_private_sessions: set[str] = set()


class Connection:
    """The driver's present connection to Ray. It ends with `ray.shutdown()`."""

    def __init__(self) -> None:
        self.id = _connection_id()
        self.is_private = self.id[0] in _private_sessions

    def is_open(self) -> bool:
        """Whether Ray is still up. Ask before any call, or Ray starts a cluster of its own."""
        return ray.is_initialized() and _connection_id() == self.id

    def check(self) -> None:
        if not self.is_open():
            raise UnavailableError("Ray has been shut down, and this device's workers with it.")


def connect(address: str | None, timeout: float) -> Connection:
    with _lock:
        if ray.is_initialized():
            _check_connected_to(address)
            return Connection()
        address = address or os.environ.get("RAY_ADDRESS") or "local"
        with (
            HeldSignals(lets_repeats_through=True),  # Nothing can shut down a half-started Ray.
            leaving_the_process_alone(),
            with_constants(RAY_DISABLE_FAILURE_SIGNAL_HANDLER=True),
        ):
            if address == "local":
                _start_private()
            else:
                _join(address, timeout)
        return Connection()


def _start_private() -> None:
    """Start a cluster that lasts until the program exits or calls `ray.shutdown()`."""
    with private_environment() as worker_environment:
        _from_lasting_thread(
            lambda: ray.init(
                "local",
                num_cpus=PRIVATE_CPUS,
                include_dashboard=False,
                logging_level=logging.WARNING,
                runtime_env={"env_vars": worker_environment},
                _system_config=dict(LEAN_CONFIG),
            )
        )
    _private_sessions.add(_connection_id()[0])


def _from_lasting_thread(start: Callable[[], Any]) -> None:
    """Call `start` on a thread that never ends, since Ray's processes would die with it."""
    if threading.current_thread() is threading.main_thread():
        start()
    else:
        Background("parent of Ray", start, lingers=True).start().result()


def _join(address: str, timeout: float) -> None:
    try:
        is_loopback = False
        if address != "auto":
            # Ray would retry an address where nothing listens for many minutes.
            with socket.create_connection(_host_and_port(address), min(timeout, 60) or 1) as probe:
                is_loopback = ipaddress.ip_address(probe.getpeername()[0]).is_loopback
        with on_loopback() if is_loopback else contextlib.nullcontext():
            ray.init(address, logging_level=logging.WARNING)
    except (OSError, ray.exceptions.RayError) as error:
        raise UnavailableError(f"Cannot join the Ray cluster at {address}: {error}") from error


def _check_connected_to(address: str | None) -> None:
    if address in (None, "auto") or (address == "local" and Connection().is_private):
        return
    present = ray.get_runtime_context().gcs_address
    # One head has many host names, so only another port is sure to be another cluster.
    if address == "local" or _host_and_port(address)[1] != _host_and_port(present)[1]:
        raise FailedPreconditionError(
            f"The program is connected to the Ray cluster at {present}, so it cannot use "
            f"{address}. Call ray.shutdown() first."
        )


def _host_and_port(address: Any) -> tuple[str, int]:
    with contextlib.suppress(ValueError):
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port and not parts.path:
            return parts.hostname, parts.port
    raise InvalidArgumentError(
        f"A Ray address must be 'host:port', 'auto' or 'local', but got {address!r}."
    )


def _connection_id() -> tuple[str, str]:
    context = ray.get_runtime_context()
    return context.get_session_name(), context.get_job_id()
