"""What `flags` gives for an array whose real ones would not be NumPy's."""

from __future__ import annotations

from typing import Any

import numpy as np

_SHOWN = "C_CONTIGUOUS", "F_CONTIGUOUS", "OWNDATA", "WRITEABLE", "ALIGNED", "WRITEBACKIFCOPY"
_SETTERS = {"writeable": "write", "aligned": "align", "writebackifcopy": "uic"}
_KEYS = {key: name for name in _SETTERS for key in (name.upper(), name[0].upper())}
_KEYS |= {"W": "writeable", "X": "writebackifcopy"}
_OWNDATA_BIT = 4


class Flags:
    """The flags of a plain array of the same layout, but it owns its data if it has no base."""

    __slots__ = ("_array", "_numpys")

    def __init__(self, array: Any, numpys: Any) -> None:
        object.__setattr__(self, "_array", array)
        object.__setattr__(self, "_numpys", numpys)

    @property
    def owndata(self) -> bool:
        return self._array.base is None

    @property
    def num(self) -> int:
        return int(self._numpys.num & ~_OWNDATA_BIT | _OWNDATA_BIT * self.owndata)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._numpys, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _SETTERS:
            self._array.setflags(**{_SETTERS[name]: value})
        if name not in _SETTERS or isinstance(self._array, np.ndarray):
            setattr(self._numpys, name, value)

    def __getitem__(self, key: str) -> Any:
        return self.owndata if key in ("O", "OWNDATA") else self._numpys[key]

    def __setitem__(self, key: str, value: Any) -> None:
        if (name := _KEYS.get(key)) is None:
            raise KeyError("Unknown flag")
        setattr(self, name, value)

    def __eq__(self, other: object) -> bool:
        return self.num == getattr(other, "num", None)

    def __repr__(self) -> str:
        return "".join(f"  {name} : {self[name]}\n" for name in _SHOWN)
