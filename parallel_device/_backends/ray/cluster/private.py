"""The settings that keep a private cluster lean, on loopback, and away from outside addresses."""

import contextlib
import functools
import os
import shutil
import site
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from ray._private import ray_constants

from parallel_device._base.blas import core_count
from parallel_device._base.ending import after_exit_handlers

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
    with on_loopback(), _environment(settings):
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
def on_loopback() -> Iterator[None]:
    # Despite its name, the first switch decides on Linux too whether Ray uses the outward address.
    # Ray reads both on import, so the driver's copies are set by hand.
    switches = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}
    copies = with_constants(ENABLE_RAY_CLUSTER=False, RAY_ENABLE_UV_RUN_RUNTIME_ENV=False)
    with copies, _environment(switches):
        yield


@contextlib.contextmanager
def with_constants(**values: bool) -> Iterator[None]:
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
