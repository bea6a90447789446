"""The command line that the demos share: where to run, and on how many devices."""

import argparse
import sys

import parallel_device as pdev
from parallel_device._cli.options import count_or_names


def parser(
    description: str, *, backend: str = "ray", devices: int = 4, takes_gpus: bool = False
) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--backend", choices=["ray", "threads"], default=backend)
    kind, about = (count_or_names, ", or names such as GPU:0,GPU:0") if takes_gpus else (int, "")
    options.add_argument("--devices", type=kind, default=devices, help=f"how many ranks{about}")
    options.add_argument("--address", help="a running Ray cluster, as host:port")
    return options


def open_device(
    args: argparse.Namespace, mesh: dict[str, int] | None = None, placement: str = "pack"
) -> pdev.ParallelDevice:
    if args.address and args.backend != "ray":
        sys.exit("--address needs --backend ray.")
    count = args.devices if isinstance(args.devices, int) else len(args.devices)
    print(f"Starting {count} devices on {args.backend} ...", flush=True)
    try:
        ray = pdev.Ray(address=args.address, placement=placement)
        backend = ray if args.backend == "ray" else args.backend
        return pdev.ParallelDevice(args.devices, backend=backend, mesh=mesh)
    except pdev.errors.ParallelDeviceError as error:
        sys.exit(f"{type(error).__name__}: {error}")
