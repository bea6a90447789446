"""Nests: dicts, lists, tuples and named tuples of values. Dicts match by key, never by order."""

import collections
import enum
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import numpy as np
import optree

Structure = optree.PyTreeSpec

_CONTAINERS = (tuple, list, dict, collections.deque)
LEAF: Structure = optree.treespec_leaf()


class Sealed(Sequence[Any]):
    """A sequence that counts as one leaf, so that nothing searches it for tensors."""

    def __init__(self, items: Sequence[Any]) -> None:
        self._items = items

    def __getitem__(self, index: Any) -> Any:
        return self._items[index]

    def __len__(self) -> int:
        return len(self._items)


def flatten(nest: Any) -> tuple[list[Any], Structure]:
    """The leaves and the structure, in an order that does not depend on how a dict was filled."""
    if type(nest) is np.ndarray or not (nest is None or issubclass(type(nest), _CONTAINERS)):
        return [nest], LEAF
    leaves, structure = optree.tree_flatten(nest, is_leaf=_is_irregular_dict)
    if any(isinstance(leaf, dict) for leaf in leaves):
        return flatten(structure.unflatten(map(_regular, leaves)))
    return leaves, structure


def leaves_of(nest: Any) -> list[Any]:
    return optree.tree_leaves(nest)


def flatten_arguments(args: Any, kwargs: Mapping[str, Any]) -> tuple[list[Any], Structure | None]:
    """Flatten a call's arguments. The structure is None if they are leaves, as they mostly are."""
    if not kwargs:
        for arg in args:
            if isinstance(arg, _CONTAINERS):
                break
        else:
            return list(args), None
    arguments: Any = args, kwargs or {}
    return optree.tree_flatten(arguments)


def unflatten_arguments(leaves: list[Any], structure: Structure | None) -> Any:
    return (leaves, {}) if structure is None else structure.unflatten(leaves)


@functools.cache
def of_count(count: int) -> Structure:
    """The structure of that many outputs: nothing, a value, or a tuple."""
    return LEAF if count == 1 else flatten((0,) * count or None)[1]


def of_outputs(count: int | None) -> Structure | None:
    """As `of_count`, but None if the count is not known."""
    return None if count is None else of_count(count)


def map_leaves(
    function: Callable[[Any], Any], nest: Any, is_leaf: Callable[[Any], bool] | None = None
) -> Any:
    """Apply `function` to each leaf. If that changes none, return `nest` itself."""
    if nest is not None and not issubclass(type(nest), _CONTAINERS):
        return function(nest)
    leaves, structure = optree.tree_flatten(nest, is_leaf)
    mapped = list(map(function, leaves))
    return nest if all(map(operator.is_, mapped, leaves)) else structure.unflatten(mapped)


def paths(structure: Structure) -> list[str]:
    """How to reach each leaf, such as "['layers'][0]"."""
    return [accessor.codify("") for accessor in structure.accessors()]


def outline(structure: Structure) -> str:
    """The nest with a star for each leaf, such as "{'a': *, 'b': [*, *]}"."""
    return repr(structure).removeprefix("PyTreeSpec(").removesuffix(")")


def opaque_keys(structure: Structure) -> list[Any]:
    """The keys that are compared by value, but whose repr may not show all of that value."""
    keys = {id(key): key for path in structure.paths() for key in path}.values()
    return [key for key in keys if _is_opaque(key)]


def _is_opaque(key: Any) -> bool:
    if isinstance(key, tuple):
        return any(map(_is_opaque, key)) and all(map(_compares_by_value, key))
    return _compares_by_value(key) and type(key).__module__ not in ("builtins", "numpy")


def _compares_by_value(key: Any) -> bool:
    return cast(Any, type(key)).__eq__ is not object.__eq__ and not isinstance(key, enum.Enum)


def _is_irregular_dict(value: object) -> bool:
    """Whether it is a dict that optree cannot sort: a subclass, or one with keys such as enums."""
    if type(value) is not dict:
        return isinstance(value, dict)
    return not set(map(type, value)) <= {str, int} and list(value) != list(_regular(value))


def _regular(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    is_sortable = set(map(type, value)) <= {str, int}
    return {key: value[key] for key in (value if is_sortable else sorted(value, key=repr))}
