"""From our host arrays to NumPy's own, and back. Neither way copies."""

from __future__ import annotations

from typing import Any

import numpy as np

from parallel_device._base.arrays import Hosted
from parallel_device._host.expressions import evaluate
from parallel_device._host.index_hooks import LEAST_INDEX, index_hooks

_PLAIN = np.ndarray


def to_plain(x: Any) -> Any:
    """One of our arrays, or a pending value, as NumPy's own. Anything else stays as it is."""
    return x.view(_PLAIN) if isinstance(x, Hosted) else evaluate(x)


def to_hosted(result: Any) -> Any:
    """What NumPy returned, with our arrays for its own."""
    if (kind := type(result)) is _PLAIN:
        if result.size >= LEAST_INDEX and result.dtype.kind in "bi":
            index_hooks.install()
        return result.view(Hosted._public)
    if kind is tuple or kind is list:
        return kind(map(to_hosted, result)) if _has_arrays(result) else result
    if isinstance(result, tuple) and hasattr(result, "_make") and _has_arrays(result):
        return result._make(map(to_hosted, result))
    return result


def _has_arrays(items: Any) -> bool:
    """NumPy's long lists hold one kind of thing."""
    return any(isinstance(item, (_PLAIN, list, tuple)) for item in items[:8])
