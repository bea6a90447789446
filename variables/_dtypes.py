"""How a checkpoint writes a dtype down."""

from typing import Any, cast

import numpy as np

from parallel_device.errors import InvalidArgumentError


def describe_dtype(dtype: np.dtype[Any]) -> Any:
    """Describe it as JSON: the `descr` of a .npy header, or else a name or a table of fields."""
    if _is_foreign(dtype):
        return dtype.name
    if has_descr(dtype):
        return descr_of(dtype)
    if dtype.subdtype is not None:
        return {"base": describe_dtype(dtype.base), "shape": dtype.shape}
    fields: list[Any] = [dtype.fields[name] for name in dtype.names]  # type: ignore[index, union-attr]
    titles = [field[2] if len(field) > 2 else None for field in fields]
    if not all(isinstance(title, str | None) for title in titles):
        raise InvalidArgumentError(f"Cannot save {dtype}: the titles of its fields must be text.")
    formats, offsets = [describe_dtype(f[0]) for f in fields], [f[1] for f in fields]
    table = {"names": dtype.names, "formats": formats, "offsets": offsets, "titles": titles}
    return {**table, "itemsize": dtype.itemsize}


def descr_of(dtype: np.dtype[Any]) -> Any:
    """The `descr` for a piece's header, without the dtype's metadata, such as h5py's."""
    stored = dtype if has_descr(dtype) else np.dtype(f"V{dtype.itemsize}")
    return np.lib.format.dtype_to_descr(np.lib.format.drop_metadata(stored))


def has_descr(dtype: np.dtype[Any]) -> bool:
    """Whether a .npy header can describe it. If not, its files hold raw bytes."""
    end = 0
    for name in dtype.base.names or ():
        field, offset, *title = dtype.base.fields[name]  # type: ignore[index]
        if offset < end or not has_descr(field) or not all(isinstance(t, str) for t in title):
            return False
        end = offset + field.itemsize
    return not _is_foreign(dtype.base)


def _is_foreign(dtype: np.dtype[Any]) -> bool:
    """Whether another package defines it, as with bfloat16."""
    return dtype.fields is None and dtype.type.__module__ != "numpy"


def parse_dtype(described: Any) -> np.dtype[Any]:
    if not isinstance(described, dict):
        return np.lib.format.descr_to_dtype(_with_titles(described))
    if "base" in described:
        return np.dtype((parse_dtype(described["base"]), tuple(described["shape"])))
    table: Any = {**described, "formats": list(map(parse_dtype, described["formats"]))}
    return cast(np.dtype[Any], np.dtype(table))


def _with_titles(descr: Any) -> Any:
    """JSON has made lists of the pairs that hold a title and a name."""
    if not isinstance(descr, list):
        return descr
    return [
        (tuple(name) if isinstance(name, list) else name, _with_titles(kind), *shape)
        for name, kind, *shape in descr
    ]
