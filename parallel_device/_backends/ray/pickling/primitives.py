"""Sending an autograd primitive to a worker. A plain copy would arrive without its derivatives."""

import functools
import importlib
import sys
from typing import Any

from autograd.core import primitive_jvps, primitive_vjps
from autograd.tracer import primitive


@functools.lru_cache(maxsize=256)
def _find_name(fn: Any) -> tuple[str, str] | None:
    for module_name, module in list(sys.modules.items()):
        if module_name.partition(".")[0] == "autograd":
            for name, value in vars(module).items():
                if value is fn:
                    return module_name, name
    return None


def reduce_primitive(fn: Any) -> tuple[Any, ...]:
    if home := _find_name(fn):
        return _autograds_own, home
    rules = primitive_vjps.get(fn), primitive_jvps.get(fn)
    return primitive, (fn.fun,), rules, None, None, _define


def _autograds_own(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def _define(fn: Any, rules: tuple[Any, Any]) -> None:
    for table, rule in zip((primitive_vjps, primitive_jvps), rules, strict=True):
        if rule is not None:
            table[fn] = rule
