"""`mpi4py.util.dtlib`: from NumPy's dtypes to datatypes and back, records included."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from parallel_device.mpi._basic_types import of_dtype, typemap_of
from parallel_device.mpi._constants import ORDER_C
from parallel_device.mpi._datatypes import Datatype, datatype_of
from parallel_device.mpi._errors import BadBuffer, located

__all__ = ["from_numpy_dtype", "to_numpy_dtype"]

# mpi4py's tests set this to None, to see the descriptions from which the dtypes are made.
_np_dtype: Any = np.dtype


def from_numpy_dtype(dtype: Any) -> Datatype:
    """A new datatype, which the caller may free. That of a record or an array needs `Commit`."""
    if _np_dtype is None:
        raise RuntimeError("from_numpy_dtype needs NumPy.")
    dtype = _np_dtype(dtype)
    if dtype.hasobject:
        raise BadBuffer(located(f"No datatype stands for {dtype}, which holds objects."))
    datatype = _from(dtype)
    return datatype.Dup() if datatype.is_predefined else datatype


def to_numpy_dtype(datatype: Datatype) -> Any:
    if not datatype:
        raise BadBuffer(located("No dtype stands for a null datatype."))
    description = _describe(datatype)
    return description if _np_dtype is None else _np_dtype(description)


def _from(dtype: np.dtype[Any]) -> Datatype:
    if dtype.names is not None:
        fields = [dtype.fields[name] for name in dtype.names]  # type: ignore[index]
        offsets, members = [field[1] for field in fields], [_from(field[0]) for field in fields]
        record = Datatype.Create_struct([1] * len(fields), offsets, members)
        return record.Create_resized(0, dtype.itemsize)
    if dtype.subdtype is not None:
        item, shape = _from(dtype.subdtype[0]), dtype.subdtype[1]
        if len(shape) == 1:
            return item.Create_contiguous(shape[0])
        return item.Create_subarray(shape, shape, [0] * len(shape))
    basic = datatype_of(of_dtype(dtype))
    length = dtype.itemsize // basic.size  # Of a string.
    return basic if length == 1 else basic.Create_contiguous(length)


def _describe(datatype: Datatype) -> Any:
    """Describe a datatype in the terms that `np.dtype` takes."""
    old, combiner, given = datatype.decode()
    if combiner == "NAMED":
        return _describe_named(datatype)
    if combiner == "DUP":
        return _describe(old)
    if combiner == "CONTIGUOUS":
        return _describe(old), (given["count"],)
    if combiner == "SUBARRAY" and given["sizes"] == given["subsizes"]:
        return _describe(old), tuple(given["sizes"][:: 1 if given["order"] == ORDER_C else -1])
    if combiner == "RESIZED" and not given["lb"]:
        inner, extent = _describe(old), given["extent"]
        if isinstance(inner, dict) and extent >= old.true_ub:
            return {
                **inner,
                "itemsize": extent,
                "aligned": inner["aligned"] and not extent % typemap_of(old).alignment,
            }
        if extent == old.extent:
            return inner
    if combiner == "STRUCT":
        return _record(datatype, given["datatypes"], given["blocklengths"], given["displacements"])
    if "VECTOR" in combiner or "INDEXED" in combiner:
        unit = 1 if combiner.startswith("H") else old.extent
        starts = given.get("displacements")
        if starts is None:
            starts = [block * given["stride"] for block in range(given["count"])]
        lengths = given.get("blocklengths") or [given.get("blocklength")] * len(starts)
        return _record(datatype, [old] * len(starts), lengths, [start * unit for start in starts])
    raise BadBuffer(located(f"No dtype stands for {datatype}."))


def _describe_named(datatype: Datatype) -> Any:
    dtype = typemap_of(datatype).dtype
    assert dtype is not None
    if dtype.names is None:
        return datatype.typestr if dtype.kind == "U" else dtype.char
    formats = [dtype[name].char for name in dtype.names]
    return {"names": dtype.names, "formats": formats, "aligned": True}


def _record(
    whole: Datatype, members: Sequence[Datatype], lengths: Sequence[Any], offsets: Sequence[int]
) -> dict[str, Any]:
    if min(offsets, default=0) < 0:
        raise BadBuffer(located(f"No dtype stands for {whole}, which has a negative offset."))
    formats = list(map(_describe, members))
    alignments = [typemap_of(member).alignment for member in members]
    itemsize = whole.extent if whole.extent >= whole.true_ub else whole.ub
    is_aligned = (
        all(map(_is_aligned, formats))
        and not any(offset % each for offset, each in zip(offsets, alignments, strict=True))
        and not itemsize % max(alignments, default=1)
    )
    return {
        "names": [f"f{index}" for index in range(len(members))],
        "formats": [f if n == 1 else (f, (n,)) for f, n in zip(formats, lengths, strict=True)],
        "offsets": list(offsets),
        "itemsize": itemsize,
        "aligned": is_aligned,
    }


def _is_aligned(description: Any) -> bool:
    if isinstance(description, tuple):
        return _is_aligned(description[0])
    return isinstance(description, str) or description["aligned"]
