"""The array API standard's way to ask a namespace about its devices and dtypes."""

from typing import Any

import numpy as np

from parallel_device.numpy._namespace import device_side


class NamespaceInfo:
    def __init__(self) -> None:
        self._numpys: Any = np.__array_namespace_info__()

    def capabilities(self) -> Any:
        return self._numpys.capabilities()

    def default_device(self) -> Any:
        return device_side().default_device()

    def devices(self) -> Any:
        """A list or a tuple, by the version of the standard that NumPy follows."""
        return type(self._numpys.devices())([self.default_device()])

    def default_dtypes(self, *, device: Any = None) -> Any:
        return self._numpys.default_dtypes()

    def dtypes(self, *, device: Any = None, kind: Any = None) -> Any:
        return self._numpys.dtypes(kind=kind)
