"""Many queued ops as one op, so that they cost one step.

The ops are pure, apart from their writes to variables, and a failed step keeps none of those. So
if a batch fails, its ops can be run again one by one, to find the first that fails.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from parallel_device._base import nests
from parallel_device._base.arrays import as_array
from parallel_device._driver.queue.queued import Promise, Queued
from parallel_device._rank.commands import Run
from parallel_device._rank.context import current
from parallel_device._rank.handles import Handle
from parallel_device._rank.layout import digest
from parallel_device.errors import InvalidArgumentError

# The function; the structure of its arguments; the registers that hold them; the structure of its
# result; the first register for that; and the registers to clear afterwards.
_Instruction = tuple[Callable[..., Any], Any, list[int], nests.Structure, int, list[int]]

_ARRAYS = Handle, np.ndarray, Promise


class _Bytecode:
    """A batch's ops. It is no nest, so nothing searches it for tensors, which go beside it."""

    def __init__(self) -> None:
        self.instructions: list[_Instruction] = []
        self.registers: list[Any] = []  # Constants, and None for everything else.
        self.array_registers: list[int] = []
        self.kept: list[int] = []


def combine(batch: Sequence[Queued], ranks: int) -> tuple[Run, list[Promise]]:
    """Make one command of the batch, and list the promises that its outputs fulfil."""
    code, arrays = _Bytecode(), []
    registers = code.registers
    register_of: dict[int, int] = {}  # By the id of a promise, tensor or host array.
    last_use: dict[Promise, list[int]] = {}
    uses: dict[Promise, int] = {}
    own: list[dict[int, Any]] = [{} for _ in range(ranks)]
    structures: dict[Any, Any] = {}  # Equal ones are shared, so that they are pickled once.
    for queued in batch:
        inputs: list[int] = []
        cleared: list[int] = []
        for leaf in queued.leaves:
            register = register_of.get(id(leaf))
            if register is None:
                register = len(registers)
                if isinstance(leaf, _ARRAYS):
                    register_of[id(leaf)] = register
                    code.array_registers.append(register)
                    arrays.append(leaf.result() if type(leaf) is Promise else leaf)
                    leaf = None
                registers.append(leaf)
            elif type(leaf) is Promise and leaf in uses:
                last_use[leaf] = cleared
                uses[leaf] += 1
            inputs.append(register)
        if queued.per_rank is not None:
            for values, value in zip(own, queued.per_rank, strict=True):
                values[len(code.instructions)] = value
        arguments = queued.arguments
        arguments = None if arguments is None else structures.setdefault(arguments, arguments)
        instruction = queued.fn, arguments, inputs, queued.structure, len(registers), cleared
        code.instructions.append(instruction)
        for promise in queued.outputs:
            register_of[id(promise)], last_use[promise], uses[promise] = len(registers), cleared, 0
            registers.append(None)
    kept = []
    for promise, readers in uses.items():
        is_kept = promise.has_other_readers(readers)
        (code.kept if is_kept else last_use[promise]).append(register_of[id(promise)])
        if is_kept:
            kept.append(promise)
    per_rank = own if own[0] else None
    args: list[Any] = [code, arrays] if per_rank else [{}, code, arrays]
    return Run("a batch of ops", _run, args, per_rank=per_rank), kept


def _run(own: dict[int, Any], code: _Bytecode, arrays: list[Any]) -> Any:
    waits, registers, dtypes = current("A batch").waits, list(code.registers), []
    for register, array in zip(code.array_registers, arrays, strict=True):
        registers[register] = array
    load, ufunc, ndarray = registers.__getitem__, np.ufunc, np.ndarray
    for index, (fn, arguments, inputs, expected, first, cleared) in enumerate(code.instructions):
        if waits.cancelled:
            waits.check_cancelled()
        if index in own:
            result = fn(own[index])
        elif arguments is None:
            result = fn(*map(load, inputs))
        else:
            args, kwargs = arguments.unflatten(map(load, inputs))
            result = fn(*args, **kwargs)
        if type(fn) is ufunc and type(result) is ndarray and not result.dtype.hasobject:
            registers[first] = result
            result.setflags(write=False)
        else:
            dtypes += _store(result, expected, registers, first)
        for register in cleared:
            registers[register] = None
    # The ranks must agree on the key, so this checks the dtypes even of outputs that nobody reads.
    return {digest(dtypes): list(map(load, code.kept))}


def _store(result: Any, expected: nests.Structure, registers: list[Any], first: int) -> list[str]:
    leaves, structure = nests.flatten(result)
    if structure != expected:
        raise InvalidArgumentError("An op made other outputs than expected.")
    registers[first : first + len(leaves)] = arrays = list(map(as_array, leaves))
    for array in arrays:
        array.setflags(write=False)
    return [array.dtype.str for array in arrays]
