"""Every distribution, on a named device: on the ranks if it is large, and can be cut into runs."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from parallel_device._base import nests
from parallel_device._base.arrays import SIMPLE_TYPES, Shape
from parallel_device._sharding.placement import Placement, default_placement, using_placement
from parallel_device.numpy._calls import as_ours, placement_among
from parallel_device.numpy._conversion import asarray
from parallel_device.numpy._gathering import gathered
from parallel_device.numpy._placing import (
    OURS,
    adopt_result,
    as_host_array,
    is_large,
    is_split,
    open_placement,
)
from parallel_device.numpy.random._ranks import Draw, draw_on_ranks

_OPTIONS = {"dtype", "endpoint", "method"}  # Any other parameter takes arrays.
# Where one sample is a vector: the parameter that is as long.
_VECTORS = {"dirichlet": "alpha", "multinomial": "pvals"}


def sample(parent: Any, name: str, /, size: Any = None, out: Any = None, **given: Any) -> Any:
    """Draw by the method of that name of `parent`, which is one of NumPy's own generators."""
    if out is not None:
        return _sample_into(out, parent, name, size, given)
    if not _can_be_cut(name, given):
        return draw_in_driver(parent, name, size=size, **given)
    is_simple = SIMPLE_TYPES.issuperset(map(type, given.values()))
    if is_simple and _is_little(size, placement := default_placement()):
        result = getattr(parent, name)(**given, size=size)
        return as_host_array(result, placement) if type(result) is np.ndarray else result
    given = {key: x if key in _OPTIONS else as_parameter(x) for key, x in given.items()}
    vector = given.get(_VECTORS.get(name, ""))
    arrays = {
        key: x
        for key, x in given.items()
        if key not in _OPTIONS and np.ndim(x) > 0 and x is not vector
    }
    shapes = [x.shape for x in arrays.values()]
    shape = np.broadcast_shapes(*shapes) if size is None else _check_size(size)
    item, placement = () if vector is None else np.shape(vector), _placement_for(*given.values())
    is_vector_of_arrays = vector is not None and (len(item) != 1 or arrays)
    is_worth_ranks = is_large(shape + item, np.dtype(float), placement) and 0 not in shape + item
    if is_vector_of_arrays or not is_worth_ranks:
        return draw_in_driver(parent, name, size=size, **given)
    if np.broadcast_shapes(shape, *shapes) != shape:
        raise ValueError(f"Output size {shape} is not compatible with the inputs' shapes {shapes}.")
    options = {key: gathered(x, name) for key, x in given.items() if key not in arrays}
    # NumPy shows the dtype, and most mistakes. The ranks find those further on in an array.
    firsts = {key: gathered(x[(0,) * (x.ndim - 1)][:1]) for key, x in arrays.items()}
    trial = getattr(type(parent)(np.random.PCG64(0)), name)
    dtype = trial(**options, **firsts, size=1).dtype
    return draw_on_ranks(Draw(parent, name, options, arrays, shape, item, dtype), placement)


def _can_be_cut(name: str, given: dict[str, Any]) -> bool:
    """Whether two draws give what one would. Narrow integers share a word within a call."""
    is_narrow = np.dtype(given.get("dtype", float)).itemsize < 4
    return not is_narrow and not name.startswith(("multivariate_", "random_integers"))


def draw_in_driver(parent: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    placement = placement_among([*args, *kwargs.values()])
    kwargs = {key: gathered(x, name) for key, x in kwargs.items()}
    result = getattr(parent, name)(*[gathered(x, name) for x in args], **kwargs)
    return adopt_result(result, placement)


def as_parameter(x: Any) -> Any:
    """A parameter as an array, ours or NumPy's. Scalars stay, since NumPy treats them specially."""
    if x is None or np.isscalar(x) or isinstance(x := as_ours(x), OURS):
        return x
    is_nest = isinstance(x, list | tuple) and x and not np.isscalar(x[0])
    return asarray(x) if is_nest and any(map(is_split, nests.leaves_of(x))) else np.asarray(x)


def _check_size(size: Any) -> Shape:
    """The size as a shape. A bad one raises NumPy's own error."""
    shape: Shape = np.empty(gathered(size), "V0").shape
    return shape


def _placement_for(*operands: Any) -> Placement:
    placement = placement_among(operands)
    return open_placement(placement) if any(isinstance(x, OURS) for x in operands) else placement


def _is_little(size: Any, placement: Placement) -> bool:
    """Whether it is plain to see that the result stays in the driver."""
    lengths = () if size is None else size if type(size) is tuple else (size,)
    if not {int}.issuperset(map(type, lengths)):
        return False
    return 8 * math.prod(lengths) < placement.min_bytes


def _sample_into(out: Any, parent: Any, name: str, size: Any, given: dict[str, Any]) -> Any:
    if not is_split(out):
        plain = {key: gathered(x, name) for key, x in given.items()}
        getattr(parent, name)(**plain, size=size, out=gathered(out))
        return out
    target: Any = out
    # NumPy fills it in the order of its memory, unless a parameter has to line up with it.
    may_turn = not np.ndim(given.get("shape", 0))
    target = target.T if may_turn and target.flags.fnc else target
    if not (target.flags.c_contiguous and target.flags.writeable):
        raise ValueError("Supplied output array must be contiguous and writable.")
    if out.dtype != (dtype := np.dtype(given.get("dtype", float))):
        raise TypeError(f"Supplied output array has the wrong type: {out.dtype}, not {dtype}.")
    if size is not None and _check_size(size) != out.shape:
        raise ValueError("size must match out.shape when used together")
    with using_placement(out._placement):
        target[...] = sample(parent, name, size=target.shape, **given)
    return out
