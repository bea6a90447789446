"""The simulator's error: against files of published measurements or, with none, on this machine.

Each CSV file has a column gpu, and perhaps nic_gbit_per_gpu. The measurements come last:

  steps        the fields of Run, in scripts/demos/_training_run.py; step_s, peak_gib
  collectives  gpus, gpus_per_node, op, bytes (of the whole buffer); time_us
  kernels      dtype and op, which is matmul (with m, n, k) or causal_attention_forward
               (with batch, seq, heads, kv_heads, head_dim); time_us
"""

import argparse
import json
import statistics
import sys
from pathlib import Path

import _published
import _training

import parallel_device as pdev
from parallel_device._cli.bench import median_seconds
from parallel_device._cli.calibrate import measure_machine

TURNS = 5


def predict_this_machine() -> None:
    """Measure it as `bench --machine` does, and then predict a step that played no part in that."""
    for backend in ["threads", "ray"]:
        errors = []
        with pdev.ParallelDevice(2, backend=backend) as dev:
            real_step = _training.checked_step(dev)
            for _ in range(TURNS):
                predicted = simulated_seconds(measure_machine(dev, backend))
                real = median_seconds(real_step, _training.REPEATS)
                errors.append(predicted / real - 1)
                print(f"{backend}: {predicted * 1e3:.1f} ms predicted, {real * 1e3:.1f} ms real")
        print(f"{backend}: the median error is {statistics.median(map(abs, errors)):.0%}\n")


def simulated_seconds(machine: pdev.Machine) -> float:
    with pdev.ParallelDevice(2, backend=pdev.Simulator(machine)) as dev:
        model, x = _training.place(dev)
        with pdev.profile(dev) as report:
            dev.run(_training.step, model, x)
    return report.seconds


def main() -> None:
    options = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for kind in _published.KINDS:
        options.add_argument(f"--{kind}", type=Path, metavar="FILE", help=f"a CSV file of {kind}")
    options.add_argument("--json", action="store_true", help="print each step's prediction")
    options.add_argument("--plot", metavar="FILE", help="draw predicted against measured")
    args = options.parse_args()
    files = {kind: path for kind in _published.KINDS if (path := vars(args)[kind])}
    if (args.json and list(files) != ["steps"]) or (args.plot and not files):
        options.error("--json needs --steps alone, and --plot needs a file of measurements")
    if not files:
        predict_this_machine()
        return
    try:
        tables = {kind: _published.read(kind, path, not args.json) for kind, path in files.items()}
    except (ValueError, OSError) as error:
        sys.exit(str(error))
    if args.json:
        print(json.dumps([row.predict()._asdict() for row in tables["steps"]], indent=1))
        return
    points = [point for rows in tables.values() for row in rows for point in row.compare()]
    print(_published.table_of(points))
    if args.plot:
        _published.plot(points, args.plot)


if __name__ == "__main__":
    main()
