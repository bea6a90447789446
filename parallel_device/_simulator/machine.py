"""A machine is data. docs/simulator.md lists the keys; a file that works must work for ever."""

from __future__ import annotations

import dataclasses
import difflib
import json
import math
import numbers
import os
import sys
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from parallel_device._base.checks import integer
from parallel_device._base.text import shorten
from parallel_device.errors import InvalidArgumentError, NotFoundError

_PRESETS = Path(__file__).parent / "presets"
_NUMBERS = "?" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"]
_DTYPES = sorted({np.dtype(code).name for code in _NUMBERS})
_DTYPES += ["bfloat16", "float8_e4m3fn", "float8_e5m2"]
# Below these, a rate is surely in gigabytes or teraflops, and above this a time in microseconds.
_SLOWEST_RATE, _LEAST_MEMORY, _LONGEST_DELAY = 1e5, 1024, 1.0
_DELAYS = ["launch_seconds", "collective_launch_seconds", "link_latency", "network_latency"]
_DELAYS += ["step_seconds", "bulk_seconds"]
_SHARES = ["fused_share", "sustained_share", "network_share", "eager_share"]
_SHARES += ["memory_overlap", "fused_overlap"]
_ALGORITHMS = ["ideal", "nccl"]
_DEFAULTS: dict[str, Any] = {"name": "machine", "devices_per_node": None, "sources": {}}
_DEFAULTS |= {"switch_bandwidth": None, "algorithms": "ideal", "ufuncs": {}}
_DEFAULTS |= dict.fromkeys(_DELAYS, 0) | dict.fromkeys(_SHARES, 1)


@dataclasses.dataclass(frozen=True, init=False)
class Machine:
    """Identical devices, in nodes. Units are bytes, seconds and operations per second.

    Only `flops`, `memory_bytes`, `memory_bandwidth` and `link_bandwidth` are required. The keywords
    are those of a machine file, which docs/simulator.md lists.
    """

    name: str
    flops: Mapping[str, float]
    memory_bytes: float
    memory_bandwidth: float
    launch_seconds: float
    collective_launch_seconds: float
    devices_per_node: int | None
    link_bandwidth: float
    link_latency: float
    network_bandwidth: float
    network_latency: float
    ufuncs: Mapping[str, Mapping[str, float]]
    memory_overlap: float
    fused_overlap: float
    fused_share: float
    sustained_share: float
    step_seconds: float
    algorithms: str
    network_share: float
    eager_share: float
    bulk_seconds: float
    switch_bandwidth: float | None
    sources: Mapping[str, str]

    def __init__(self, /, **figures: Any) -> None:
        for key in figures:
            _check_known(key, _KEYS, "key")
        required = ["flops", "memory_bytes", "memory_bandwidth", "link_bandwidth"]
        required += ["network_bandwidth"] * (figures.get("devices_per_node") is not None)
        if missing := [key for key in required if key not in figures]:
            raise InvalidArgumentError(f"A machine needs {', '.join(missing)}.")
        defaults = {**_DEFAULTS, "network_bandwidth": figures["link_bandwidth"]}
        vars(self).update({key: _check_figure(key, (defaults | figures)[key]) for key in _KEYS})

    def sustained(self) -> Machine:
        """The same after minutes at full load, as in training, once power has capped its clocks."""
        flops = {dtype: rate * self.sustained_share for dtype, rate in self.flops.items()}
        return dataclasses.replace(self, flops=flops, sustained_share=1)

    def __hash__(self) -> int:
        return hash((self.name, self.link_bandwidth, self.memory_bytes))


_KEYS = [field.name for field in dataclasses.fields(Machine)]


def load(machine: str | os.PathLike[str]) -> Machine:
    """A preset by its name, or a TOML file."""
    presets = {path.stem: path for path in sorted(_PRESETS.glob("*.toml"))}
    path = presets.get(machine.lower()) if isinstance(machine, str) else None
    path = path or Path(os.path.expanduser(machine))
    if not os.path.isfile(path):
        raise NotFoundError(
            f"{str(machine)!r} is neither a preset ({', '.join(presets)}) nor a file."
        )
    try:
        return Machine(**{"name": path.stem, **tomllib.loads(path.read_text("utf-8-sig"))})
    except (ValueError, OSError, RecursionError) as error:
        raise InvalidArgumentError(f"{path}: {shorten(str(error), 300)}") from error


def to_toml(machine: Machine) -> str:
    def section(table: Mapping[str, Any]) -> str:
        return "".join(
            f"{key} = {value:.6e}\n" if isinstance(value, float) else f"{key} = {_literal(value)}\n"
            for key, value in table.items()
            if value is not None and not isinstance(value, Mapping)
        )

    ufuncs = {f"ufuncs.{name}": rates for name, rates in machine.ufuncs.items()}
    named = {"flops": machine.flops, **ufuncs, "sources": machine.sources}
    tables = [f"[{name}]\n{section(table)}" for name, table in named.items()]
    return "\n".join([section(vars(machine)), *tables])


def _literal(value: str | int) -> str:
    return json.dumps(value, ensure_ascii=False)  # TOML has no surrogate pairs.


def _check_figure(key: str, value: Any) -> Any:
    if key in _DELAYS:
        return _check_amount(value, key, 0, "seconds", _LONGEST_DELAY)
    if key in _SHARES:
        return _check_amount(value, key, 0 if key.endswith("overlap") else 0.001, "", 1)
    if key == "algorithms":
        _check_known(value, _ALGORITHMS, "kind of algorithms")
    if key == "ufuncs":
        return _check_ufuncs(value)
    if key == "switch_bandwidth" and value is None:
        return None
    if key.endswith("bandwidth"):
        return _check_amount(value, key, _SLOWEST_RATE, "bytes per second")
    if key == "memory_bytes":
        return _check_amount(value, key, _LEAST_MEMORY, "bytes")
    if key == "devices_per_node":
        return None if value is None else integer(value, key, at_least=1)
    if key == "flops":
        return _check_flops(value)
    return _check_sources(value) if key == "sources" else str(value)


def _check_flops(given: Any) -> dict[str, float]:
    table = given if isinstance(given, Mapping) else {"default": given}
    if not table:
        raise InvalidArgumentError("flops needs at least one dtype, or default.")
    rates = {}
    for key, rate in table.items():
        if key in _KEYS:
            raise InvalidArgumentError(f"{key} is inside [flops]. Move it above the tables.")
        _check_known(key, ["default", *_DTYPES], "dtype in flops")
        rates[key] = _check_amount(rate, f"flops.{key}", _SLOWEST_RATE, "operations per second")
    return {"default": min(rates.values()), **rates}


def _check_ufuncs(table: Any) -> dict[str, dict[str, float]]:
    if not isinstance(table, Mapping) or not all(isinstance(t, Mapping) for t in table.values()):
        raise InvalidArgumentError("ufuncs needs a table of rates by dtype for each function.")
    known = sorted({fn.__name__ for fn in vars(np).values() if isinstance(fn, np.ufunc)})
    for name, rates in table.items():
        _check_known(name, known, "ufunc")
        for dtype, rate in rates.items():
            _check_known(dtype, _DTYPES, f"dtype in ufuncs.{name}")
            _check_amount(rate, f"ufuncs.{name}.{dtype}", _SLOWEST_RATE, "elements per second")
    return {name: {dtype: float(n) for dtype, n in rates.items()} for name, rates in table.items()}


def _check_sources(table: Any) -> dict[str, str]:
    if not isinstance(table, Mapping):
        raise InvalidArgumentError("sources must be a table from keys to text.")
    for key, source in table.items():
        _check_known(key, _KEYS, "key in sources")
        if not isinstance(source, str):
            raise InvalidArgumentError(f"{key} is a number in [sources]. Move it above the tables.")
    return dict(table)


def _check_amount(value: Any, key: str, least: float, unit: str, most: float = math.inf) -> float:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number or not least <= value <= most or sys.float_info.max < value < math.inf:
        limits = f"at least {least:g}" if most == math.inf else f"from {least:g} to {most:g}"
        number = f"a number of {unit}" if unit else "a share"
        raise InvalidArgumentError(
            f"{key} must be {number}, {limits}, but got {shorten(repr(value))}."
        )
    return float(value)


def _check_known(key: Any, known: list[str], what: str) -> None:
    if key not in known:
        close = difflib.get_close_matches(str(key).lower(), known, n=1)
        hint = f"Did you mean {close[0]!r}?" if close else f"There are: {', '.join(known)}."
        raise InvalidArgumentError(f"Unknown {what} {key!r}. {hint}")
