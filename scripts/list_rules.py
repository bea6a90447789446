"""Rewrites the table in docs/numpy.md that says which of NumPy's functions gather."""

import re
from pathlib import Path

import numpy

import parallel_device.numpy._device_side  # noqa: F401  It fills the registry.
from parallel_device._functions.registry import Way, ways_of
from parallel_device._functions.table import describe

NUMPY = "2.4."
PAGE = Path(__file__).parents[1] / "docs" / "numpy.md"
TABLE = re.compile(r"(?<=<!-- scripts/list_rules.py writes this table. -->\n)(\|.*\n)*")


def gathers(fn):
    return ways_of(describe(fn)) == [Way.GATHER]


def table():
    rows = ["| Module | Functions with a rule | Functions that gather |", "|---|--:|---|"]
    for module in numpy, numpy.linalg, numpy.fft:
        named = {name: getattr(module, name) for name in sorted(module.__all__)}
        # These are the ones that take arrays.
        kinds = numpy.ufunc, type(numpy.sum)
        functions = {name: fn for name, fn in named.items() if isinstance(fn, kinds)}
        gathering = [f"`{name}`" for name, fn in functions.items() if gathers(fn)]
        count = len(functions) - len(gathering)
        rows.append(f"| `{module.__name__}` | {count} | {', '.join(gathering) or 'None'} |")
    return "".join(f"{row}\n" for row in rows)


if __name__ == "__main__":
    PAGE.write_text(TABLE.sub(lambda match: table(), PAGE.read_text()))
