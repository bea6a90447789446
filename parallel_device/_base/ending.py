"""The last moment of a program: running after its exit handlers, and failing its exit status."""

import atexit
import ctypes
import os
from collections.abc import Callable

# A handler for C's `on_exit`, whose argument is C's `exit`. The shell sees only the lowest byte.
_FAIL_IF_ZERO = """
define void @fail_if_zero(i32 %status, ptr %exit) {
  %seen = and i32 %status, 255
  switch i32 %seen, label %keep [i32 0, label %fail]
fail:
  call void %exit(i32 1)
  br label %keep
keep:
  ret void
}
"""


class _CalledWhenDropped:
    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback

    def __del__(self) -> None:
        self._callback()


def after_exit_handlers(callback: Callable[[], None]) -> None:
    """Call `callback` after the last exit handler, when Python lets go of their arguments."""
    atexit.register(id, _CalledWhenDropped(callback))


def fail_exit_status() -> None:
    """Have the process end as it would, but with status 1 in place of 0.

    Python's exit handlers can neither see nor set the status, and `os._exit` would lose what files
    have buffered. C's handlers can do both, but they run once Python has finished.
    """
    libc, leave = ctypes.CDLL(None), os._exit
    try:
        libc.on_exit(_compile_handler(), libc.exit)
    except Exception:  # Only glibc has `on_exit`. Without it, any status becomes 1.
        libc["__cxa_atexit"](libc.exit, ctypes.c_void_p(1), None)
    vars(os)["_exit"] = lambda status: leave(status or 1)  # A forked `Process` ends this way.


def _compile_handler() -> ctypes.c_void_p:
    from llvmlite import binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(_FAIL_IF_ZERO), machine)
    engine.finalize_object()
    address = engine.get_function_address("fail_if_zero")
    engine.detach()  # The code must outlive Python.
    return ctypes.c_void_p(address)
