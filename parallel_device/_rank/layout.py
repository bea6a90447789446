"""Which ranks a device has: their names, their mesh, and the groups that they form."""

import functools
import hashlib
import math
import numbers
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from parallel_device._base.checks import at_most, integer
from parallel_device._base.text import shorten
from parallel_device._rank.custom import CustomDevice
from parallel_device.errors import InvalidArgumentError

T = TypeVar("T")

MAX_RANKS = 16_384

_NAME = re.compile(
    r"/?(?:job:(?P<job>[\w-]+)/)?(?:replica:(?P<replica>\d{1,9})/)?(?:task:(?P<task>\d{1,9})/)?"
    r"(?:device:)?(?P<kind>[a-z_]+):(?P<number>\d{1,9})",
    re.IGNORECASE | re.ASCII,
)


class ComponentSpec(NamedTuple):
    name: str
    task: int | None
    is_custom: bool = False
    card: int | None = None  # The number in a GPU's name.


class Placeable:
    """The base of `Component`, of which an instance may take a rank's place in the list."""

    is_host = True  # Whether its blocks are NumPy's arrays.


class Nestable:
    """The base of `ParallelDevice`, which may itself be a component."""

    def replicate(self, value: Any) -> Any:
        raise NotImplementedError


class Group(NamedTuple):
    """Ranks in order. `key` stands for them in every process and is quick to hash."""

    key: int
    ranks: tuple[int, ...]
    space: int = 0  # Messages pass between groups only if they have the same.

    def __hash__(self) -> int:
        return self.key


GroupSpec = str | Sequence[str] | Sequence[int] | Group | None


class Layout:
    """A device's ranks, mesh and groups. Each device has its own, so it tells devices apart."""

    def __init__(self, components: Any, mesh: Mapping[str, int] | None) -> None:
        self.components = _parse_components(components)
        self.has_custom = any(component.is_custom for component in self.components)
        self.has_gpu = any(component.card is not None for component in self.components)
        given = components if isinstance(components, Collection) else [None] * len(self.components)
        are_accelerators = [
            place.card is not None or (isinstance(item, Placeable) and not item.is_host)
            for place, item in zip(self.components, given, strict=True)
        ]
        # If so, only a step may touch the blocks, and only through their component.
        self.has_accelerator = any(are_accelerators)
        self.has_only_accelerators = all(are_accelerators)
        self.names = tuple(component.name for component in self.components)
        self.size = len(self.names)
        self.mesh = _parse_mesh(mesh, self.size)
        self._divisions: dict[Any, tuple[list[Group], dict[int, tuple[Group, int]]]] = {}
        # On a simulator, one rank may stand for all that differ from it only along some axes.
        self.alike: tuple[str, ...] = ()
        self.running: Sequence[int] = range(self.size)
        self.stand_ins: Sequence[int] = self.running  # By rank.

    def make_alike(self, axes: tuple[str, ...]) -> None:
        """Let one rank stand for all that differ from it only along these axes."""
        sets = self.partition(axes) if axes else []
        if alike := tuple(axis for axis in axes if self.mesh[axis] > 1):
            self.alike, self.running = alike, sorted(own.ranks[0] for own in sets)
            self.stand_ins = stand_ins = [0] * self.size
            for own in sets:
                for rank in own.ranks:
                    stand_ins[rank] = own.ranks[0]

    def for_every_rank(self, of_running: list[T]) -> list[T]:
        """Spread the values of the ranks that run to those that they stand for."""
        if not self.alike:
            return of_running
        return list(
            map(dict(zip(self.running, of_running, strict=True)).__getitem__, self.stand_ins)
        )

    def refuse_if_alike(self, what: str, ranks: Iterable[int] | None = None) -> None:
        """Raise if another rank stands in for any of `ranks`, which by default are all."""
        if self.alike and (ranks is None or any(self.stand_ins[r] != r for r in ranks)):
            raise InvalidArgumentError(
                f"{what} would tell apart ranks that this simulator takes to be alike, along "
                f"{', '.join(map(repr, self.alike))}. Use abstract arrays that divide evenly, "
                f"give a group along other axes, or take that axis out of alike."
            )

    def locate(self, rank: int, spec: GroupSpec) -> tuple[Group, int]:
        """The group that `spec` means on `rank`, and that rank's position in it."""
        if type(spec) is Group:
            return spec, spec.ranks.index(rank)
        if not names_axes(spec):
            return self._locate_in_list(rank, spec)
        return self._divide(spec)[1][rank]

    def partition(self, spec: GroupSpec) -> list[Group]:
        """The groups whose members differ only along the mesh axes in `spec`."""
        return self._divide(spec)[0]

    def _divide(self, spec: Any) -> tuple[list[Group], dict[int, tuple[Group, int]]]:
        key = tuple(spec) if type(spec) is list else spec
        if key not in self._divisions:
            groups = self._groups_along(key)
            seats = {rank: (group, i) for group in groups for i, rank in enumerate(group.ranks)}
            self._divisions[key] = groups, seats
        return self._divisions[key]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_divisions": {}}

    def _groups_along(self, spec: Any) -> list[Group]:
        if spec is None:
            return [_group(tuple(range(self.size)))]
        axes = [spec] if isinstance(spec, str) else list(spec)
        for axis in axes:
            if axis not in self.mesh:
                known = f"its mesh is {self.mesh}" if self.mesh else "it was given no mesh"
                raise InvalidArgumentError(f"The device has no mesh axis {axis!r}: {known}.")
        if len(set(axes)) < len(axes):
            raise InvalidArgumentError(f"group names a mesh axis twice: {spec!r}.")
        grid = np.arange(self.size).reshape(tuple(self.mesh.values()))
        inner = [list(self.mesh).index(axis) for axis in axes]
        rows = np.moveaxis(grid, inner, range(-len(inner), 0))
        length = math.prod(self.mesh[axis] for axis in axes)
        return [_group(tuple(row)) for row in rows.reshape(-1, length).tolist()]

    def _locate_in_list(self, rank: int, spec: Any) -> tuple[Group, int]:
        if not isinstance(spec, Iterable) or isinstance(spec, set | frozenset):
            raise InvalidArgumentError(
                f"group must be None, a mesh axis, a tuple of axes or a list of ranks, "
                f"but got {spec!r}."
            )
        members = at_most(spec, self.size)
        ranks = tuple(integer(member, "Each rank in group", at_least=0) for member in members)
        if len(set(ranks)) > self.size:
            problem = f"is too long: the device has {self.size} ranks"
        elif rank not in ranks and len(ranks) <= self.size:
            problem = f"does not include the caller, rank {rank}"
        elif len(set(ranks)) < len(ranks):
            problem = "lists a rank twice"
        elif max(ranks) >= self.size:
            problem = f"lists rank {max(ranks)}, but the device has {self.size} ranks"
        else:
            return _group(ranks), ranks.index(rank)
        raise InvalidArgumentError(f"group {shorten(str(list(ranks)))} {problem}.")


def names_axes(spec: object) -> bool:
    """Whether `spec` puts every rank in a group, as opposed to listing the ranks of one."""
    if spec is None or isinstance(spec, str):
        return True
    return isinstance(spec, tuple | list) and bool(spec) and all(isinstance(a, str) for a in spec)


def digest(value: object) -> int:
    """64 bits that stand for `repr(value)`, the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=8).digest())


@functools.lru_cache(maxsize=1024)
def _group(ranks: tuple[int, ...]) -> Group:
    return Group(digest(ranks), ranks)


def _parse_components(components: Any) -> list[ComponentSpec]:
    if isinstance(components, numbers.Integral) and not isinstance(components, bool):
        _check_count(int(components))
        return [ComponentSpec(f"CPU:{rank}", None) for rank in range(components)]
    if not isinstance(components, Collection) or isinstance(
        components, str | bytes | set | Mapping
    ):
        raise InvalidArgumentError(
            f"components must be a count or a list of names such as ['CPU:0', 'CPU:1'], "
            f"but got {components!r}."
        )
    _check_count(len(components))
    return [_parse_item(item, rank) for rank, item in enumerate(components)]


def _parse_item(item: object, rank: int) -> ComponentSpec:
    name = f"{type(item).__name__}:{rank}"
    if isinstance(item, Placeable):
        return ComponentSpec(name, None)
    if isinstance(item, CustomDevice | Nestable):
        return ComponentSpec(name, None, is_custom=True)
    return _parse_name(item)


def _check_count(count: int) -> None:
    if not 1 <= count <= MAX_RANKS:
        raise InvalidArgumentError(
            f"A device needs at least 1 and at most {MAX_RANKS} components, but got {count}."
        )


def _parse_name(name: object) -> ComponentSpec:
    match = _NAME.fullmatch(name) if isinstance(name, str) else None
    if match is None:
        raise InvalidArgumentError(
            f"Malformed device name {shorten(repr(name))}: "
            f"expected one like 'CPU:1', 'GPU:0' or '/job:worker/task:1/device:CPU:0', "
            f"an instance of a CustomDevice, or a ParallelDevice."
        )
    kind, number = match["kind"].upper(), int(match["number"])
    if kind not in ("CPU", "GPU"):
        raise InvalidArgumentError(f"Unknown kind of device in {name!r}: expected 'CPU' or 'GPU'.")
    place = "".join(f"/{k}:{match[k].lower()}" for k in ("job", "replica", "task") if match[k])
    device = f"{kind}:{number}"
    task = int(match["task"]) if match["task"] else None
    card = number if kind == "GPU" else None
    return ComponentSpec(f"{place}/device:{device}" if place else device, task, card=card)


def _parse_mesh(mesh: Mapping[str, int] | None, size: int) -> dict[str, int]:
    if mesh is None:
        return {}
    if not isinstance(mesh, Mapping) or not all(isinstance(axis, str) for axis in mesh):
        raise InvalidArgumentError(
            f"mesh must map axis names to sizes, as in {{'data': 2, 'model': 2}}, but got {mesh!r}."
        )
    sizes = {axis: integer(mesh[axis], f"Mesh axis {axis!r}", at_least=1) for axis in mesh}
    if (places := math.prod(sizes.values())) != size:
        raise InvalidArgumentError(
            f"The mesh {sizes} has {places} places, but the device has {size} components."
        )
    return sizes
