"""Teaching autograd about tracked and abstract arrays."""

from typing import Any

import numpy as np
from autograd.core import VSpace, primitive_vjps
from autograd.extend import defvjp_argnums
from autograd.numpy import numpy_wrapper
from autograd.numpy.numpy_boxes import ArrayBox
from autograd.numpy.numpy_vspaces import ArrayVSpace
from autograd.tracer import getval

from parallel_device._base.arrays import Shape, meta_array
from parallel_device._functions.description import Family
from parallel_device._functions.table import describe
from parallel_device._simulator.abstract import Abstract, allocate_abstract
from parallel_device._simulator.meter import virtual_meter
from parallel_device._simulator.tracked import Tracked


class _AbstractSpace(ArrayVSpace):  # type: ignore[misc]
    def __init__(self, value: Abstract) -> None:
        self.shape, self.dtype = value.shape, value.dtype
        self.iscomplex = value.dtype.kind == "c"

    def zeros(self) -> Abstract:
        """Take no memory. autograd starts each sum from zeros, which a real framework would not."""
        return Abstract(self.shape, self.dtype)

    ones = zeros

    def _mut_add(self, x: Any, y: Any) -> Any:
        is_unused = isinstance(x, Abstract) and x._allocation is None
        if is_unused and isinstance(y, Abstract) and y.shape == x.shape:
            return y
        return np.add(x, y, out=x)


def _spare_abstract_arrays(name: str) -> None:
    """Replace autograd's rule for abstract arrays, where it asks for values or makes a real one."""
    primitive = getattr(numpy_wrapper, f"_primitive_{name}", getattr(numpy_wrapper, name))
    usual, function = primitive_vjps[primitive], describe(getattr(np, name))

    def make_vjp(argnums: Any, ans: Any, args: Any, kwargs: Any) -> Any:
        if not isinstance(getval(ans), Abstract):
            return usual(argnums, ans, args, kwargs)
        values = list(map(getval, args))
        # As in a real framework, a product keeps its operands for the backward pass.
        arrays = [x for x in values if hasattr(x, "nbytes")]
        if function.family is not Family.PRODUCT:
            arrays = [Abstract(x.shape, x.dtype) for x in arrays]
        result = Abstract(ans.shape, ans.dtype)
        shapes = [(np.shape(values[number]), np.result_type(values[number])) for number in argnums]
        outlines = [
            x if isinstance(x, str) else meta_array(getattr(x, "shape", ())) for x in values
        ]

        def gradient(shape: Shape, dtype: Any) -> Abstract:
            if meter := virtual_meter():  # Each gradient is as much work as the forward op.
                meter.charge_call(function, outlines, arrays, [result])
            return allocate_abstract(shape, dtype, meter)

        return lambda g: [gradient(*like) for like in shapes]

    defvjp_argnums(primitive, make_vjp)


ArrayBox.register(Tracked)
ArrayBox.register(Abstract)
VSpace.register(Tracked, VSpace.mappings[np.ndarray])
VSpace.register(Abstract, _AbstractSpace)
for _name in "dot tensordot einsum sum mean var std max min amax amin".split():  # noqa: SIM905
    _spare_abstract_arrays(_name)
