"""autograd's graph nodes, for a trace on the driver.

Where an op involves one of our arrays, they prefer our rule to autograd's, and see to it that each
derivative is the same kind of array as the value that it belongs to.
"""

from typing import Any

import numpy as np
from autograd.core import JVPNode, SparseObject, VJPNode, primitive_jvps, primitive_vjps
from autograd.tracer import getval

from parallel_device._driver.distributed import Distributed
from parallel_device._driver.policy import placement_policy
from parallel_device._gradients.whole.derivatives import JVPS, VJPS
from parallel_device._gradients.whole.spaces import fit_to_space, is_ours, space_of
from parallel_device.errors import UnimplementedError


class ReverseNode(VJPNode):  # type: ignore[misc]
    def __init__(
        self, value: Any, fun: Any, args: Any, kwargs: Any, argnums: Any, parents: Any
    ) -> None:
        if not any(map(is_ours, (value, *args))):
            super().__init__(value, fun, args, kwargs, argnums, parents)
            return
        vjp = _rule(fun, VJPS, primitive_vjps)(argnums, value, args, kwargs)
        spaces = [_space_if_array(args[number]) for number in argnums]
        self.parents, self.vjp = parents, lambda g: map(_fit_if_array, vjp(g), spaces)


class ForwardNode(JVPNode):  # type: ignore[misc]
    def __init__(
        self, value: Any, fun: Any, args: Any, kwargs: Any, argnums: Any, parents: Any
    ) -> None:
        if not any(map(is_ours, (value, *args))):
            super().__init__(value, fun, args, kwargs, argnums, parents)
            return
        jvp = _rule(fun, JVPS, primitive_jvps)
        with placement_policy("silent"):
            g = jvp(argnums, [parent.g for parent in parents], value, args, kwargs)
            self.g = _fit_if_array(g, _space_if_array(value))


def _rule(fun: Any, ours: dict[Any, Any], autograds: dict[Any, Any]) -> Any:
    if (rule := ours.get(fun) or autograds.get(fun)) is None:
        raise UnimplementedError(f"{getattr(fun, '__name__', fun)} has no derivative.")
    return rule


def _space_if_array(value: Any) -> Any:
    is_array = isinstance(getval(value), Distributed | np.ndarray | np.generic | float | complex)
    return space_of(value) if is_array else None


def _fit_if_array(g: Any, space: Any) -> Any:
    return g if space is None or type(getval(g)) is SparseObject else fit_to_space(g, space)
