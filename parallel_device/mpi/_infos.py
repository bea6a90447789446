"""Infos. They keep their hints, which the standard lets every call ignore."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Self

from parallel_device.mpi._constants import ERR_INFO, ERR_INFO_KEY, ERR_INFO_NOKEY
from parallel_device.mpi._errors import failure
from parallel_device.mpi._opaque import Opaque, handle_on, predefine


class _Hints:
    def __init__(self, items: Any = ()) -> None:
        self.values: dict[str, str] = dict(items)


class Info(Opaque, keyword="info"):
    @classmethod
    def Create(cls, items: Any = None) -> Self:
        return handle_on(cls, _Hints(() if items is None else items))

    @classmethod
    def Create_env(cls, args: Any = None) -> Self:
        return cls.Create()

    def Dup(self) -> Self:
        return self.Create(self._values)

    def Free(self) -> None:
        if not self or self == INFO_ENV:
            raise failure(ERR_INFO, "A null or predefined info cannot be freed.")
        self._target = None

    def Get(self, key: str) -> str | None:
        return self._values.get(key)

    def Set(self, key: str, value: str) -> None:
        if not isinstance(key, str) or not isinstance(value, str) or not key:
            raise failure(ERR_INFO_KEY, f"Expected two strings, but got {key!r} and {value!r}.")
        self._values[key] = value

    def Delete(self, key: str) -> None:
        if self._values.pop(key, None) is None:
            raise failure(ERR_INFO_NOKEY, f"The info has no key {key!r}.")

    def Get_nkeys(self) -> int:
        return len(self._values)

    def Get_nthkey(self, n: int) -> str:
        if not 0 <= n < len(self._values):
            raise failure(ERR_INFO_KEY, f"The info has {len(self._values)} keys, and no key {n}.")
        return self.keys()[n]

    def __len__(self) -> int:
        return len(self._visible)

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __getitem__(self, key: str) -> str:
        return self._visible[key]

    def __setitem__(self, key: str, value: str) -> None:
        self.update({key: value})

    def __delitem__(self, key: str) -> None:
        del self._visible[key]

    def get(self, key: str, default: Any = None) -> Any:
        return self._visible.get(key, default)

    def keys(self) -> list[str]:
        return list(self._visible)

    def values(self) -> list[str]:
        return list(self._visible.values())

    def items(self) -> list[tuple[str, str]]:
        return list(self._visible.items())

    def update(self, items: Any = (), **more: str) -> None:
        if not self:
            raise KeyError("The info is null, or has been freed.")
        for key, value in dict(items, **more).items():
            self.Set(key, value)

    def pop(self, key: str, *default: Any) -> Any:
        return self._visible.pop(key, *default)

    def popitem(self) -> tuple[str, str]:
        return self._visible.popitem()

    def copy(self) -> Self:
        return self.Dup() if self else self.__copy__()

    def clear(self) -> None:
        self._visible.clear()

    def _reduce_target(self) -> tuple[Any, ...]:
        return handle_on, (type(self), self._target)

    @property
    def _values(self) -> dict[str, str]:
        if not self:
            raise failure(ERR_INFO, "The info is null, or has been freed.")
        hints: _Hints = self._target
        return hints.values

    @property
    def _visible(self) -> dict[str, str]:
        """The hints, for the methods of a mapping, to which a null info is empty."""
        return self._values if self else {}


INFO_NULL, INFO_ENV = predefine("INFO_NULL", Info), predefine("INFO_ENV", Info, _Hints())
