"""A checkpoint's manifest. docs/checkpoints.md gives the format; all versions stay readable."""

import hashlib
import json
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from parallel_device._base.boxes import Box, Boxes, shape_of
from parallel_device._base.text import shorten
from parallel_device.errors import DataLossError, InvalidArgumentError, UnimplementedError
from parallel_device.variables._dtypes import parse_dtype

NAME = "manifest.json"
FORMAT = "parallel-device checkpoint"
VERSION = 2
# Files are named by us alone, so no key is ever part of a path.
PIECE_NAME = re.compile(r"[0-9a-f]{16}-[0-9]+-[0-9]+\.npy")

Key = tuple[str | int, ...]


class Piece(NamedTuple):
    file: str
    shape: tuple[int, ...]
    offsets: tuple[int, ...]
    bytes: int
    xxh3_128: str

    @property
    def box(self) -> Box:
        return tuple((o, o + n) for o, n in zip(self.offsets, self.shape, strict=True))


class Saved(NamedTuple):
    """One variable in a checkpoint."""

    key: Key
    dtype: Any  # As `describe_dtype` gives it.
    layout: str
    shape: tuple[int, ...] | None
    pieces: list[Piece]


class Manifest(NamedTuple):
    variables: dict[Key, Saved]
    metadata: Any


def dtype_of(saved: Saved, path: str) -> np.dtype[Any]:
    damaged = f"{path} is damaged: its dtype for {show(saved.key)} cannot be right."
    try:
        dtype = parse_dtype(saved.dtype)
    except (TypeError, ValueError, LookupError, OverflowError, SyntaxError) as error:
        if not (isinstance(error, TypeError) and re.search(r"'\w+' not understood", str(error))):
            raise DataLossError(damaged) from error
        raise UnimplementedError(
            f"{path} holds {show(saved.key)} as {saved.dtype!r}, which NumPy does not know. "
            f"Import the package that defines it, such as ml_dtypes."
        ) from error
    too_small = any(math.prod(p.shape) * dtype.itemsize > p.bytes for p in saved.pieces)
    if dtype.hasobject or dtype.shape or too_small:
        raise DataLossError(damaged)
    return dtype


def show(key: Key) -> str:
    return "".join(f"[{part!r}]" for part in key) or "a lone variable"


def sha256(value: object) -> str:
    text = json.dumps(value, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def copy_metadata(metadata: Any) -> Any:
    """Copy the metadata as it will be read back, or raise if it is not JSON."""
    try:
        return json.loads(json.dumps(metadata, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"metadata must be JSON. {error}.") from None


def encode(variables: Sequence[Saved], metadata: Any) -> bytes:
    """Make a manifest, in the oldest version that can hold it, which most releases can read."""
    listed = [{**v._asdict(), "pieces": [p._asdict() for p in v.pieces]} for v in variables]
    manifest = {"format": FORMAT, "version": 1, "variables": listed}
    manifest |= {} if metadata is None else {"version": 2, "metadata": metadata}
    return json.dumps(manifest | {"sha256": _checksum(manifest)}, indent=1).encode()


def decode(data: bytes, path: str) -> Manifest:
    try:
        manifest = _load(data)
        version = manifest["version"]
        if type(version) is int and version > VERSION:
            raise UnimplementedError(
                f"{path} has format version {version}, which is newer than the version {VERSION} "
                f"that this release reads. Upgrade parallel-device."
            )
        if version not in (1, 2) or manifest["sha256"] != _checksum(manifest):
            raise ValueError("it does not match its checksum")
        variables = list(map(_decode_variable, manifest["variables"]))
        files = [piece.file for saved in variables for piece in saved.pieces]
        if len({saved.key for saved in variables}) < len(variables) or len(set(files)) < len(files):
            raise ValueError("it lists a key or a file twice")
        metadata = manifest["metadata"] if version > 1 else None
        return Manifest({saved.key: saved for saved in variables}, metadata)
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise DataLossError(f"{path} is damaged: {cause}.") from error


def is_ours(data: bytes | None) -> bool:
    try:
        return bool(_load(data or b""))
    except (ValueError, RecursionError):
        return False


def _checksum(manifest: dict[str, Any]) -> str:
    listed = manifest["variables"]
    return sha256(listed if manifest["version"] == 1 else [listed, manifest["metadata"]])


def _load(data: bytes) -> dict[str, Any]:
    manifest = json.loads(data) if data else None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise ValueError(f"it is not the manifest of a {FORMAT}")
    return manifest


def _decode_variable(entry: dict[str, Any]) -> Saved:
    pieces = list(map(_decode_piece, entry["pieces"]))
    if not pieces:
        raise ValueError("it lists a variable without data")
    key, layout = entry["key"], entry["layout"]
    if type(key) is not list or not {str, int}.issuperset(map(type, key)):
        raise ValueError(f"{key!r} is not a key")
    shape = None if entry["shape"] is None else _decode_shape(entry["shape"])
    if layout == "per_rank":
        if shape is not None or any(any(piece.offsets) for piece in pieces):
            raise ValueError("it gives per-rank values a place in one array")
    elif (
        shape is None or not _is_tiling(pieces, shape) or (layout == "mirrored" and len(pieces) > 1)
    ):
        raise ValueError(f"its pieces do not make up a {layout} array of shape {shape}")
    return Saved(tuple(key), entry["dtype"], layout, shape, pieces)


def _decode_piece(entry: dict[str, Any]) -> Piece:
    shape, offsets = _decode_shape(entry["shape"]), _decode_shape(entry["offsets"])
    piece = Piece(entry["file"], shape, offsets, entry["bytes"], entry["xxh3_128"])
    if not PIECE_NAME.fullmatch(piece.file):
        raise ValueError(f"it names the file {piece.file!r}, which no checkpoint would hold")
    if type(piece.bytes) is not int or len(offsets) != len(shape):
        raise ValueError(f"its size or offsets for {piece.file} cannot be right")
    return piece


def _is_tiling(pieces: list[Piece], shape: tuple[int, ...]) -> bool:
    for piece in pieces:
        if any(stop > length for (_, stop), length in zip(piece.box, shape, strict=True)):
            return False
    boxes = [piece.box for piece in pieces if math.prod(piece.shape)]
    if sum(math.prod(shape_of(box)) for box in boxes) != math.prod(shape):
        return False
    index = Boxes(boxes or [()])
    return all(len(index.overlaps(box)) == 1 for box in boxes)


def _decode_shape(values: list[Any]) -> tuple[int, ...]:
    if len(values) > 64 or not all(type(value) is int and 0 <= value < 2**63 for value in values):
        raise ValueError(f"{shorten(str(values))} is not a shape")
    return tuple(values)
