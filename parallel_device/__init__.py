"""Run NumPy on many devices, with collectives that never hang."""

import importlib
from typing import TYPE_CHECKING

# A program with the changed import needs no device, and pytest imports this file for every project.
if TYPE_CHECKING:
    from parallel_device._api import *  # noqa: F403
    from parallel_device._api import __all__ as __all__
else:

    def __getattr__(name):
        if name in ("collectives", "errors", "numpy", "testing", "variables"):
            return importlib.import_module(f"{__name__}.{name}")
        if name == "block_until_ready":
            return importlib.import_module(f"{__name__}.numpy._ready").block_until_ready
        if name == "__all__" or not name.startswith("_"):
            api = importlib.import_module(f"{__name__}._api")
            for key in "__all__", *api.__all__:
                globals().setdefault(key, getattr(api, key))
        if name not in globals():
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals()[name]

    def __dir__():
        return __getattr__("__all__")
