"""Running rows of published measurements on the simulator. prediction.py has the columns."""

import contextlib
import csv
import dataclasses
import functools
import math
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import _pipeline
import numpy as np
from _training_run import BadColumn, Run
from _transformer import attention

import parallel_device as pdev
from parallel_device import collectives

KINDS = "steps", "collectives", "kernels"
Cells = dict[str, str]


class Point(NamedTuple):
    groups: list[str]  # The first is the broadest.
    is_held_back: bool
    predicted: float
    measured: float


class Row(NamedTuple):
    number: int
    predict: Callable[[], _pipeline.Prediction]
    measured: dict[str, tuple[list[str], float]]  # By the prediction's field.

    def compare(self) -> Iterator[Point]:
        """The presets are fitted to the odd rows alone."""
        prediction = self.predict() if self.measured else None
        for field, (groups, value) in self.measured.items():
            yield Point(groups, self.number % 2 == 0, getattr(prediction, field), value)


def read(kind: str, path: Path, with_measurements: bool) -> list[Row]:
    """Every row is checked before any is run."""
    parse, rows = {"steps": _step, "collectives": _collective, "kernels": _kernel}[kind], []
    with path.open(newline="", encoding="utf-8-sig", errors="replace") as file:
        table = csv.DictReader(file, skipinitialspace=True, restval="")
        try:
            table.fieldnames = [name.strip().lower() for name in table.fieldnames or ()]
            for cells in table:
                if not any(cells.values()):
                    continue
                predict, columns = parse(cells)
                measured = {
                    field: (groups, _number(cells, column) * unit)
                    for field, (groups, column, unit) in columns.items()
                    if with_measurements and cells.get(column, "").strip()
                }
                rows.append(Row(len(rows) + 1, predict, measured))
        except (ValueError, csv.Error) as error:
            raise ValueError(f"{path}, row {len(rows) + 1}: {error}.") from None
    return rows


def _step(cells: Cells) -> tuple[Any, dict[str, Any]]:
    predict = functools.partial(_pipeline.predict, Run.from_row(cells), _machine(cells))
    groups = ["Training steps", f"  {cells.get('series', '')}"][: 1 + bool(cells.get("series"))]
    memory = ["Peak memory"], "peak_gib", 2**30
    return predict, {"seconds": (groups, "step_s", 1), "peak_bytes": memory}


def _collective(cells: Cells) -> tuple[Any, dict[str, Any]]:
    ranks, per_node, nbytes = (int(_number(cells, c)) for c in ("gpus", "gpus_per_node", "bytes"))
    machine, op = dataclasses.replace(_machine(cells), devices_per_node=per_node), cells.get("op")
    if op not in ("send_recv", "all_reduce", "all_gather", "reduce_scatter", "all_to_all"):
        raise BadColumn("op", f"is {op!r}, which is no collective")

    def step() -> None:
        x = pdev.abstract(nbytes // ranks * (1 if op == "all_gather" else ranks), np.int8)
        if op == "send_recv":
            collectives.recv(0) if pdev.rank() else collectives.send(x, 1)
        else:
            getattr(collectives, op)(x)

    groups = ["Between nodes", "  from 1 GiB"][: 1 + (nbytes >= 2**30)]
    groups = groups if ranks > per_node else ["Collectives on one node"]
    predict = functools.partial(_simulate, machine, ranks, step, is_alike=op != "send_recv")
    return predict, {"seconds": (groups, "time_us", 1e-6)}


def _kernel(cells: Cells) -> tuple[Any, dict[str, Any]]:
    if cells.get("op") == "matmul":
        m, n, k = (int(_number(cells, column)) for column in "mnk")
        group, fn, shapes = "Products", np.matmul, [(m, k), (k, n)]
    elif cells.get("op") == "causal_attention_forward":
        columns = "batch", "seq", "heads", "kv_heads", "head_dim"
        batch, length, heads, keys, size = (int(_number(cells, column)) for column in columns)
        group, shapes = (
            "Fused causal attention",
            [(batch, keys, n, length, size) for n in (heads // keys, 1, 1)],
        )
        fn = pdev.fused(lambda q, k, v: attention(q, k, v).astype(q.dtype), work=0.5)
    else:
        return None, {}
    operands = [pdev.abstract(shape, cells.get("dtype")) for shape in shapes]
    predict = functools.partial(_simulate, _machine(cells), 1, lambda: fn(*operands))
    return predict, {"seconds": ([group], "time_us", 1e-6)}


def _simulate(machine: pdev.Machine, ranks: int, step: Any, is_alike: bool = False) -> Any:
    backend = pdev.Simulator(machine, alike=["all"] * is_alike)
    with pdev.ParallelDevice(ranks, backend=backend, mesh={"all": ranks}) as dev:
        return _pipeline.measure(dev, step)


def _machine(cells: Cells) -> pdev.Machine:
    if (gpu := cells.get("gpu", "").strip().lower()) not in ("a100", "h100", "h200"):
        raise BadColumn("gpu", f"must be a100, h100 or h200, not {gpu!r}")
    machine, column = pdev.Simulator(gpu).machine, "nic_gbit_per_gpu"
    if not cells.get(column, "").strip():
        return machine
    if not 0.1 <= (gigabits := _number(cells, column)) <= 1e5:
        raise BadColumn(column, f"must be from 0.1 to 100000, not {gigabits:g}")
    return dataclasses.replace(machine, network_bandwidth=gigabits * 1e9 / 8)


def _number(cells: Cells, column: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < (value := float(cells.get(column, ""))) < math.inf:
            return value
    raise BadColumn(column, f"must be a positive number, not {cells.get(column, '')!r}")


def table_of(points: list[Point]) -> str:
    errors: dict[str, dict[str, tuple[list[float], list[float]]]] = {}
    for groups, is_held_back, predicted, measured in points:
        for group in groups:
            halves = errors.setdefault(groups[0], {}).setdefault(group, ([], []))
            halves[is_held_back].append(abs(predicted / measured - 1))
    lines = [f"{'Median error':26}{'odd rows':>14}{'even rows':>14}{'all':>14}"]
    for group, (odd, even) in (item for family in errors.values() for item in family.items()):
        cells = (
            f"{statistics.median(e):.1%} ({len(e)})" if e else "" for e in (odd, even, odd + even)
        )
        lines.append(f"{group:26}" + "".join(f"{cell:>14}" for cell in cells))
    return "\n".join(lines) if points else "The files hold no measurements to compare with."


def plot(points: list[Point], path: str) -> None:
    """The rows that were held back."""
    from matplotlib.figure import Figure

    families = list(dict.fromkeys(point.groups[0] for point in points))
    columns = max(min(len(families), 3), 1)
    rows = max(math.ceil(len(families) / columns), 1)
    figure = Figure(figsize=(3.2 * columns, 3.1 * rows), dpi=100, layout="constrained")
    for index, family in enumerate(families, start=1):
        axes = figure.add_subplot(rows, columns, index)
        scale, unit = (2**-30, "GiB") if family == "Peak memory" else (1, "s")
        own = [point for point in points if point.groups[0] == family and point.is_held_back]
        labels = list(dict.fromkeys(point.groups[-1] for point in own))
        for label in labels:
            pairs = scale * np.array(
                [(p.measured, p.predicted) for p in own if p.groups[-1] == label]
            )
            axes.loglog(*pairs.T, ".", label=label.strip().replace("$", r"\$"))
        ends = [min(*axes.get_xlim(), *axes.get_ylim()), max(*axes.get_xlim(), *axes.get_ylim())]
        axes.plot(ends, ends, color="grey", linewidth=0.5)
        axes.set(title=family, xlabel=f"measured, {unit}", ylabel=f"predicted, {unit}")
        axes.tick_params(which="minor", labelbottom=False, labelleft=False)
        if len(labels) > 1:
            axes.legend(fontsize=7)
    figure.savefig(path)
