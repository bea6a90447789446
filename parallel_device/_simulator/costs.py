"""What a kernel costs: its launch, its arithmetic and its bytes."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from parallel_device._functions.description import Family, Function
from parallel_device._functions.labels import einsum_labels, label_lengths
from parallel_device._simulator.machine import Machine

_MOST_ORDERS = 120  # All there are for five operands.


class Work(NamedTuple):
    flops: float
    nbytes: float
    dtype: Any
    ufunc_seconds: float = 0  # For a function that is more than one operation on each element.


def work_of(machine: Machine, function: Function, args: Any, arrays: Any, results: Any) -> Work:
    """The work of a NumPy call that read `arrays` and wrote `results`."""
    result = results[0]
    if function.family is Family.PICK:  # It reads only what it picks.
        return Work(0, 2 * result.nbytes, result.dtype)
    flops, read = _count_flops(function, args, arrays, result), sum([a.nbytes for a in arrays])
    if function.family is Family.PRODUCT or function.canonical is np.vecdot:
        # NumPy widens a product of bfloat16, and an accelerator does not.
        dtype = _promoted(*[a.dtype for a in arrays if a.ndim] or [result.dtype])
        return Work(flops, read + result.size * min(dtype.itemsize, result.itemsize), dtype)
    dtype = result.dtype if result.dtype.kind != "b" else arrays[0].dtype
    rates = machine.ufuncs and machine.ufuncs.get(getattr(function.canonical, "__name__", ""))
    ufunc_seconds = result.size / rates.get(_name_of(dtype), math.inf) if rates else 0
    return Work(flops, read + sum([r.nbytes for r in results]), dtype, ufunc_seconds)


def kernel_seconds(machine: Machine, work: Work, is_fused: bool = False) -> float:
    arithmetic = max(work.flops / rate_of(machine, work.dtype), work.ufunc_seconds)
    traffic = work.nbytes / machine.memory_bandwidth
    overlap = machine.fused_overlap if is_fused else machine.memory_overlap
    busy = max(arithmetic, traffic) + (1 - overlap) * min(arithmetic, traffic)
    return machine.launch_seconds + (busy / machine.fused_share if is_fused else busy)


def rate_of(machine: Machine, dtype: Any) -> float:
    return machine.flops.get(_name_of(dtype)) or machine.flops["default"]


def _count_flops(
    function: Function, args: Sequence[Any], arrays: Sequence[Any], result: Any
) -> float:
    """Count a call's operations, where a multiplication and an addition are two."""
    first, fn, family = arrays[0], function.canonical, function.family
    if fn in (np.matmul, np.dot, np.inner, np.vecdot) and len(arrays) > 1 and first.ndim:
        flops = 2.0 * result.size * first.shape[-1]
    elif fn is np.tensordot and len(arrays) > 1:
        flops = 2 * math.sqrt(float(first.size) * arrays[1].size * result.size)
    elif fn is np.einsum and isinstance(args[0], str):
        flops = _einsum_flops(args[0], tuple(getattr(arg, "shape", ()) for arg in args[1:]))
    elif family is Family.LINALG and first.ndim > 1:
        flops = 2.0 * first.size * min(first.shape[-2:])
    elif family in (Family.FOURIER, Family.SORT) or fn is np.lexsort:
        passes = math.log2(max((2, *first.shape)))
        flops = first.size * passes * (5 if family is Family.FOURIER else 1)
    else:
        flops = max(result.size, first.size)
    return float(flops) * (4 if first.dtype.kind == "c" else 1)


@functools.cache
def _promoted(*dtypes: np.dtype[Any]) -> np.dtype[Any]:
    with contextlib.suppress(TypeError):
        return np.result_type(*dtypes)
    return np.dtype(np.float32)  # As for float16 with bfloat16.


@functools.cache  # `dtype.name` is slow.
def _name_of(dtype: Any) -> str:
    return str(np.dtype(dtype).name)


@functools.lru_cache(maxsize=256)  # Every rank asks the same.
def _einsum_flops(subscripts: str, shapes: tuple[tuple[int, ...], ...]) -> float:
    """Count the operations of contracting two operands at a time, in the best order."""
    labels, output = einsum_labels(subscripts, list(map(len, shapes)))
    lengths = label_lengths(labels, shapes)

    def from_the_left(order: Sequence[list[Any]]) -> float:
        flops, carried = 0.0, set(order[0] if order else ())
        for index, own in enumerate(order[1:], start=2):
            carried |= set(own)
            flops += 2.0 * math.prod(lengths[label] for label in carried)
            carried &= {*output, *itertools.chain(*order[index:])}
        return flops

    orders = itertools.islice(itertools.permutations(filter(None, labels)), _MOST_ORDERS)
    return min(map(from_the_left, orders)) or float(max(map(math.prod, shapes)))
