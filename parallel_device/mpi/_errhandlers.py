"""Error handlers. Programs save and restore them, but an error here is always an exception."""

from parallel_device.mpi._opaque import Opaque, predefine


class Errhandler(Opaque, keyword="errhandler"):
    def Free(self) -> None:
        Opaque.free(self)


ERRHANDLER_NULL = predefine("ERRHANDLER_NULL", Errhandler)
ERRORS_RETURN, ERRORS_ABORT, ERRORS_ARE_FATAL = (
    predefine(name, Errhandler, name)
    for name in ("ERRORS_RETURN", "ERRORS_ABORT", "ERRORS_ARE_FATAL")
)
