"""Connecting the driver to a cluster, or starting a private one that stays on loopback."""

import contextlib
import functools
import ipaddress
import logging
import os
import shutil
import site
import socket
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import ray
from ray._private import ray_constants

from parallel_device._backends.ray.cluster.manners import leaving_the_process_alone
from parallel_device._base.background import Background
from parallel_device._base.blas import core_count
from parallel_device._base.ending import after_exit_handlers
from parallel_device._base.locks import new_lock
from parallel_device._base.signals import HeldSignals
from parallel_device.errors import FailedPreconditionError, InvalidArgumentError, UnavailableError

# The CPUs that a private cluster claims to have. Each rank takes one, and may share a core.
PRIVATE_CPUS = max(64, 4 * core_count())
LEAN_CONFIG = {
    # Otherwise Ray starts an idle worker for each of those CPUs.
    "enable_worker_prestart": False,
    "prestart_worker_first_driver": False,
    "num_workers_soft_limit": core_count(),
    # Statistics on Ray's own timers add to what an idle worker does.
    "event_stats": False,
}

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
            _constants(RAY_DISABLE_FAILURE_SIGNAL_HANDLER=True),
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


@contextlib.contextmanager
def private_environment() -> Iterator[dict[str, str]]:
    """Ray processes started in this block listen on loopback and contact nothing outside.

    Yields the variables that give workers the user's own HOME back.
    """
    home, own_token = Path.home(), Path.home() / ".ray" / "auth_token"
    token = own_token if own_token.exists() else _decoy_home() / ".ray" / "auth_token"
    settings = {
        "HOME": str(_decoy_home()),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_USAGE_STATS_ENABLED": "0",
    }
    if not os.environ.keys() & {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"}:
        settings["RAY_AUTH_TOKEN_PATH"] = str(token)
    with _on_loopback(), _environment(settings):
        yield {"HOME": str(home)}


@functools.cache
def _decoy_home() -> Path:
    """Make a HOME whose config keeps a head from asking the cloud metadata addresses."""
    home = Path(tempfile.mkdtemp(prefix="parallel-device-"))
    # It must outlast the head, which one of Ray's exit handlers ends.
    after_exit_handlers(functools.partial(_remove_if_ours, home, os.getpid()))
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    (home / ".ray").mkdir()
    (home / ".ray" / "auth_token").write_text(os.urandom(32).hex())
    return home


def _remove_if_ours(home: Path, pid: int) -> None:
    if os.getpid() == pid:
        shutil.rmtree(home, ignore_errors=True)


@contextlib.contextmanager
def _on_loopback() -> Iterator[None]:
    # Despite its name, the first switch decides on Linux too whether Ray uses the outward address.
    # Ray reads both on import, so the driver's copies are set by hand.
    switches = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}
    copies = _constants(ENABLE_RAY_CLUSTER=False, RAY_ENABLE_UV_RUN_RUNTIME_ENV=False)
    with copies, _environment(switches):
        yield


@contextlib.contextmanager
def _constants(**values: bool) -> Iterator[None]:
    before = {name: getattr(ray_constants, name) for name in values}
    try:
        vars(ray_constants).update(values)
        yield
    finally:
        vars(ray_constants).update(before)


@contextlib.contextmanager
def _environment(settings: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in settings if name in os.environ}
    try:
        os.environ.update(settings)
        yield
    finally:
        for name in settings:
            os.environ.pop(name, None)
        os.environ.update(before)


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
        with _on_loopback() if is_loopback else contextlib.nullcontext():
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
