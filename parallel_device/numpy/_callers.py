"""Whose code is calling, for the cases in which another library needs an answer of its own."""

import dis
from types import FrameType

from parallel_device._base.origins import is_installed

_GO_BY_CLASS = "numpy.polynomial.", "numpy.lib.recfunctions", "numpy.ma.testutils"


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def is_library(frame: FrameType) -> bool:
    return is_installed(frame.f_code.co_filename)


def is_asked_for_a_mask(frame: FrameType) -> bool:
    """Whether pandas is asking if an index is a mask. Told no, it would take it for positions."""
    askers = frame.f_back, frame.f_back and frame.f_back.f_back
    return any(own and own.f_code.co_name == "is_bool_indexer" for own in askers)


def is_asked_for_numpys_class(frame: FrameType) -> bool:
    """Whether code of NumPy's is asking that would take any other class for a scalar or a list."""
    return str(frame.f_globals.get("__name__")).startswith(_GO_BY_CLASS)


def is_shuffling(frame: FrameType) -> bool:
    """Whether an assignment comes from a compiled `shuffle`, which takes rows for copies."""
    code = frame.f_code
    return "shuffle" in code.co_names and "CALL" in dis.opname[code.co_code[frame.f_lasti]]
