"""The command line's grammar and help."""

import argparse
import math
import re
from pathlib import Path
from typing import Any

from parallel_device._backends.ray.options import PLACEMENTS
from parallel_device._cli import bench
from parallel_device._kernels.threads import pool

_LARGEST_BYTES = 2**36
_WHERE = "where the ranks run (default %(default)s)"
_MACHINE = "for the simulator: a preset or a file (default h100)"
_ADDRESS = "a running Ray cluster, as host:port"


def make_parser() -> argparse.ArgumentParser:
    about = "Run NumPy and mpi4py programs on many devices."
    parser = argparse.ArgumentParser(prog="parallel-device", description=about)
    commands = parser.add_subparsers(required=True, dest="command", metavar="{run,mpiexec,bench}")
    script = {"nargs": argparse.REMAINDER, "metavar": "SCRIPT [ARG ...]", "help": "the program"}

    def command(name: str, about: str, usage: str | None = None) -> Any:
        usage = usage and f"%(prog)s [OPTION ...] {usage} [ARG ...]"
        return commands.add_parser(name, help=about, description=about, usage=usage).add_argument

    about = "Run a NumPy program, unedited, on all cores or on a device of your choice."
    add = command("run", about, "SCRIPT")
    add("--backend", choices=["threads", "ray", "simulator"], default="threads", help=_WHERE)
    count = "how many threads or ranks (default OMP_NUM_THREADS, or one per core)"
    count += ", or names such as GPU:0,GPU:1"
    add("--devices", type=count_or_names, default=pool.size, help=count)
    add("--address", help=_ADDRESS)
    add("--machine", default="h100", help=_MACHINE)
    add("--profile", action="store_true", help="print each line's time and way to standard error")
    add("script", **script)

    about = "Run an mpi4py program, with no MPI installed, and name its deadlocks."
    add = command("mpiexec", about, "[python [FLAG ...]] (SCRIPT | -m MODULE | -c CODE)")
    add("-n", "-np", dest="devices", type=int, default=1, metavar="N", help="how many ranks")
    add("--backend", choices=["ray", "threads", "simulator"], default="ray", help=_WHERE)
    add("--address", help=_ADDRESS)
    add("--machine", default="h100", help=_MACHINE)
    add("--placement", choices=PLACEMENTS, help="how Ray puts the ranks on nodes (default pack)")
    add("--cpus-per-rank", type=_amount, metavar="N", help="what each reserves on Ray (default 1)")
    add("--gpus-per-rank", type=_amount, metavar="N", help="likewise; it may be a fraction")
    add("--timeout", type=_seconds, metavar="SECONDS", help="end a job that takes longer")
    add("--tag-output", action="store_true", help="begin each line with its rank")
    add("--synchronous-sends", action="store_true", help="make each send wait for its receive")
    add("--trace", type=Path, metavar="FILE", help="save a profile's trace of the job")
    add("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, in place of a script")
    add("script", **script)

    add = command("bench", "Time a collective at a range of sizes, and check its results.")
    which = "what to time (default %(default)s)"
    add("--collective", choices=bench.COLLECTIVES, default="all_reduce", help=which)
    add("--backend", choices=["threads", "ray"], default="threads", help=_WHERE)
    add("--devices", type=int, default=2, help="how many ranks (default 2)")
    add("--address", help=_ADDRESS)
    add("--placement", choices=PLACEMENTS, help="on Ray; spread measures the links between nodes")
    add("--min-bytes", type=_size, default=4, help="of one rank's input, such as 64K (default 4)")
    add("--max-bytes", type=_size, default="64M", help="sizes go up by fours to this (default 64M)")
    add("--json", action="store_true", help="print JSON, in bytes and seconds")
    add("--machine", type=Path, metavar="FILE", help="also write a machine file for the simulator")
    return parser


def count_or_names(text: str) -> int | list[str]:
    if ":" in text:
        return [name.strip() for name in text.split(",")]
    try:
        return int(text)
    except ValueError:
        problem = f"{text!r} is neither a count nor names such as GPU:0,GPU:1"
        raise argparse.ArgumentTypeError(problem) from None


def _amount(text: str) -> float:
    if not re.fullmatch(r"\d*\.?\d+(e-?\d+)?", text) or math.isinf(float(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of zero or more")
    return float(text)


def _seconds(text: str) -> float:
    if not (seconds := _amount(text)):
        raise argparse.ArgumentTypeError("it must be more than zero")
    return seconds


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,12}) ?([kmg]?)i?b?", text, re.IGNORECASE)
    nbytes = int(match[1]) * 1024 ** " kmg".index(match[2].lower() or " ") if match else 0
    if not 4 <= nbytes <= _LARGEST_BYTES:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size from 4 to 64G, in whole units")
    return nbytes - nbytes % 4  # Whole float32 values.
