"""`save`, `restore` and `metadata`."""

import functools
import os
import re
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any, Literal, overload

from parallel_device._base.background import await_all
from parallel_device._base.cancellation import CancellationManager
from parallel_device._base.places import local_path, url_of
from parallel_device.errors import InvalidArgumentError
from parallel_device.variables import _background, _manifest
from parallel_device.variables._allowance import Allowance
from parallel_device.variables._folder import Folder
from parallel_device.variables._location import Location
from parallel_device.variables._restoring import Restoring
from parallel_device.variables._saving import Saving
from parallel_device.variables._store import ObjectStore

Where = str | os.PathLike[str]
Options = Mapping[str, Any] | None


@overload
def save(
    path: Where, nest: Any, *, metadata: Any = None, wait: Literal[True] = True,
    storage_options: Options = None, cancellation: CancellationManager | None = None,
    timeout: float | None = None,
) -> str: ...  # fmt: skip
@overload
def save(
    path: Where, nest: Any, *, metadata: Any = None, wait: Literal[False],
    storage_options: Options = None, cancellation: CancellationManager | None = None,
    timeout: float | None = None,
) -> Future[str]: ...  # fmt: skip
def save(
    path: Where,
    nest: Any,
    *,
    metadata: Any = None,
    wait: bool = True,
    storage_options: Options = None,
    cancellation: CancellationManager | None = None,
    timeout: float | None = None,
) -> str | Future[str]:
    """Write a nest of variables as a checkpoint, and return a fingerprint of its contents.

    An older checkpoint at `path` is replaced, and stays whole until the new one is.

    Args:
        path: A folder, or an fsspec URL such as "s3://bucket/run".
        nest: Variables, and arrays of `parallel_device.numpy`.
        metadata: Any JSON, which `variables.metadata` reads back.
        wait: If false, return a future at once, and save the present values while steps go on.
        storage_options: For fsspec, such as credentials. They are never saved or shown.
        cancellation: Ends the save, unless it has begun to replace the older checkpoint.
        timeout: The seconds after which it ends likewise, in the background too.
    """
    allowance = Allowance("save", cancellation, timeout)
    location, saving = _locate(path, storage_options), Saving(nest, metadata, allowance)
    if not wait:
        work = functools.partial(location.write, saving.set_aside(), allowance)
        return _background.start(saving.engine.errands, location.name, work, allowance)
    await_all(_background.saves_to(location.name), allowance.check_earlier_saves)
    return location.write(saving.in_one_step, allowance)


def restore(
    path: Where,
    nest: Any,
    *,
    storage_options: Options = None,
    cancellation: CancellationManager | None = None,
    timeout: float | None = None,
) -> None:
    """Fill a nest of variables from a checkpoint: all of them or, if anything is wrong, none.

    The checkpoint may hold more than the nest asks for. A cancellation or a timeout also leaves
    all as they were.
    """
    allowance = Allowance("restore", cancellation, timeout)
    location, restoring = _locate(path, storage_options, is_read=True), Restoring(nest, allowance)
    await_all(_background.saves_to(location.name), allowance.check_earlier_saves)
    location.read(functools.partial(restoring.read, location), allowance)


def metadata(path: Where, *, storage_options: Options = None) -> Any:
    """What was saved as a checkpoint's `metadata`, or None. It needs no device."""
    location = _locate(path, storage_options, is_read=True)
    await_all(_background.saves_to(location.name))
    decode = functools.partial(_manifest.decode, path=location.name_of(_manifest.NAME))
    return location.read(decode, Allowance("metadata")).metadata


def _locate(path: Any, options: Any, is_read: bool = False) -> Location:
    if not isinstance(path, str | os.PathLike) or path == "":
        got = "''" if isinstance(path, str) else f"a {type(path).__name__}"
        raise InvalidArgumentError(f"path must name a folder, but got {got}.")
    if not isinstance(options, Mapping | None):
        raise InvalidArgumentError(
            f"storage_options must be a dict, not a {type(options).__name__}."
        )
    if (url := url_of(path)) is None:
        return Folder(local_path(path, is_read=is_read).resolve())
    if re.match(r"[\w+.-]+::", url):
        raise InvalidArgumentError("A checkpoint cannot be at a chained URL: a cache may be stale.")
    return ObjectStore(url, {**getattr(path, "storage_options", {}), **(options or {})})
