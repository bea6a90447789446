"""The predefined datatypes, each of which is one of NumPy's dtypes."""

from typing import Any

import numpy as np

from parallel_device.mpi import _typemaps
from parallel_device.mpi._constants import ERR_TYPE
from parallel_device.mpi._errors import BadBuffer, failure, located
from parallel_device.mpi._opaque import Opaque
from parallel_device.mpi._typemaps import Typemap

# The first name of each line is what a buffer of that dtype is taken for. "=" joins one's names.
_NAMES = {
    "?": "C_BOOL=BOOL CXX_BOOL",
    "b": "SIGNED_CHAR INT8_T=SINT8_T INTEGER1 LOGICAL1",
    "B": "UNSIGNED_CHAR BYTE PACKED UINT8_T",
    "h": "SHORT=SIGNED_SHORT INT16_T=SINT16_T INTEGER2 LOGICAL2",
    "H": "UNSIGNED_SHORT UINT16_T",
    "i": "INT=SIGNED_INT INT32_T=SINT32_T INTEGER=F_INT INTEGER4 LOGICAL=F_BOOL LOGICAL4",
    "I": "UNSIGNED=UNSIGNED_INT UINT32_T",
    "l": "LONG=SIGNED_LONG",
    "L": "UNSIGNED_LONG",
    "q": "LONG_LONG=SIGNED_LONG_LONG INT64_T=SINT64_T INTEGER8 LOGICAL8 AINT OFFSET COUNT",
    "Q": "UNSIGNED_LONG_LONG UINT64_T",
    "e": "FLOAT16_T REAL2",
    "f": "FLOAT FLOAT32_T REAL=F_FLOAT REAL4",
    "d": "DOUBLE FLOAT64_T DOUBLE_PRECISION=F_DOUBLE REAL8",
    "g": "LONG_DOUBLE",
    "F": "C_FLOAT_COMPLEX=C_COMPLEX CXX_FLOAT_COMPLEX COMPLEX=F_COMPLEX=F_FLOAT_COMPLEX COMPLEX8",
    "D": "C_DOUBLE_COMPLEX CXX_DOUBLE_COMPLEX DOUBLE_COMPLEX=F_DOUBLE_COMPLEX COMPLEX16",
    "G": "C_LONG_DOUBLE_COMPLEX CXX_LONG_DOUBLE_COMPLEX",
    "c": "CHAR CHARACTER",
    "U1": "WCHAR",
    "h,i": "SHORT_INT",
    "i,i": "INT_INT=TWOINT",
    "l,i": "LONG_INT",
    "f,i": "FLOAT_INT",
    "d,i": "DOUBLE_INT",
    "g,i": "LONG_DOUBLE_INT",
}


class TypeHandle(Opaque, keyword="datatype"):
    """As much of `Datatype` as a buffer specification needs. Its target is a `Typemap`."""


def _predefine(name: str, code: str) -> Typemap:
    if fields := np.dtype(code, align=True).fields:
        members = [_typemaps.basic(field[0]) for field in fields.values()]
        typemap = _typemaps.struct([1, 1], [field[1] for field in fields.values()], members)
        typemap.dtype = np.dtype(code)
    else:
        typemap = _typemaps.basic(np.dtype(code))
    typemap.name = f"MPI_{name}"
    typemap.commit()
    return typemap


BY_NAME = {
    name: typemap
    for code, line in _NAMES.items()
    for names in (entry.split("=") for entry in line.split())
    for name, typemap in dict.fromkeys(names, _predefine(names[0], code)).items()
}
BY_CODE = {
    code[0]: BY_NAME[line.split()[0].split("=")[0]]
    for code, line in _NAMES.items()
    if "," not in code
}
BY_CODE |= {"S": BY_CODE["c"], "w": BY_CODE["U"]}
BYTE = BY_NAME["BYTE"]


def of_dtype(dtype: np.dtype[Any]) -> Typemap:
    typemap = BY_CODE.get(dtype.char)
    if typemap is None or not dtype.isnative:
        raise BadBuffer(
            located(f"No datatype stands for {dtype}. Give one, as in [buf, MPI.BYTE].")
        )
    return typemap


def of_code(code: str) -> Typemap:
    try:
        return BY_CODE.get(code) or of_dtype(np.dtype(code))
    except TypeError:
        raise BadBuffer(located(f"{code!r} is not the code of a datatype.")) from None


def typemap_of(datatype: Any) -> Typemap:
    if not isinstance(datatype, TypeHandle):
        raise TypeError(located(f"Expected a datatype, but got {datatype!r}."))
    typemap: Typemap | None = datatype._target
    if typemap is None:
        raise failure(ERR_TYPE, "The datatype is null, or has been freed.")
    return typemap


def check_committed(datatype: Any) -> Typemap:
    """The typemap of a datatype or a code, which must be committed to describe a buffer."""
    typemap = of_code(datatype) if isinstance(datatype, str) else typemap_of(datatype)
    if not typemap.is_committed:
        raise failure(ERR_TYPE, "The datatype has not been committed. Call its Commit first.")
    return typemap
