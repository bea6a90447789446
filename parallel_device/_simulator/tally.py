"""The tally of a fused function: all its arithmetic, and only the bytes that go in and out."""

from collections.abc import Iterable
from typing import Any, cast

from parallel_device._simulator.costs import Work, rate_of
from parallel_device._simulator.machine import Machine
from parallel_device._simulator.memory import Allocation


class FusedTally:
    def __init__(self, machine: Machine, inputs: Iterable[Any]) -> None:
        self._machine = machine
        self.scratch = cast(Allocation, object())  # What its arrays have in place of memory.
        self.work = 1.0  # The share of their FLOPs that ops really do, at present.
        self._flops = self._ufunc_seconds = self._declared_bytes = 0.0
        self._inputs = {id(array): array for array in inputs}
        self._given = set(map(_memory_of, self._inputs.values()))
        self._captured: dict[int, Any] = {}
        self._dtype: Any = None

    def add(self, work: Work, arrays: Iterable[Any]) -> None:
        """Count one op, which read `arrays`. Those that the function captured count as inputs."""
        self._flops += self.work * work.flops
        self._ufunc_seconds += self.work * work.ufunc_seconds
        self._dtype = self._dtype or work.dtype
        for array in arrays:
            memory = _memory_of(array)
            if memory not in self._given and memory not in (id(self.scratch), id(None)):
                known = self._captured.get(memory, array)
                self._captured[memory] = array if array.nbytes >= known.nbytes else known

    def declare(self, flops: float, nbytes: float) -> None:
        self._flops += self.work * flops
        self._declared_bytes += nbytes

    def total(self, outputs: Iterable[Any]) -> Work:
        """The kernel's work, in its quickest floating input's dtype, whatever NumPy widens."""
        inputs = [*self._inputs.values(), *self._captured.values()]
        dtypes = [array.dtype for array in inputs if array.ndim and array.dtype.kind not in "biu"]
        dtype = max(dtypes or [self._dtype], key=lambda dtype: rate_of(self._machine, dtype))
        nbytes = self._declared_bytes + sum(array.nbytes for array in (*inputs, *outputs))
        return Work(self._flops, nbytes, dtype, self._ufunc_seconds)


def _memory_of(array: Any) -> int:
    return id(getattr(array, "_allocation", None))
