"""What each subcommand does with its options."""

import argparse
import json
import os
import signal
import sys
import types
from collections.abc import Iterable, Iterator, Sequence
from os.path import isdir, isfile

import parallel_device as pdev
from parallel_device._base.checks import integer
from parallel_device._base.lines import is_cut_off
from parallel_device._cli import bench, calibrate
from parallel_device._cli.imports import change_numpy_imports
from parallel_device._cli.looking import show_program_on_request
from parallel_device._cli.options import make_parser
from parallel_device._cli.programs import Invocation, call_excepthook, read_program
from parallel_device._kernels.threads import pool
from parallel_device._sharding.placement import set_process_default
from parallel_device._simulator.machine import to_toml


def main(argv: Sequence[str] | None = None) -> int:
    try:
        try:
            return _main(argv)
        finally:
            sys.stdout.flush()
    except BrokenPipeError as error:
        if not is_cut_off(error):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Or the exit would try to flush again.
        return 128 + signal.SIGPIPE


def _main(argv: Sequence[str] | None) -> int:
    parser = make_parser()
    args = parser.parse_args(argv)
    for option in ("address", "placement", "cpus_per_rank", "gpus_per_rank"):
        if vars(args).get(option) is not None and args.backend != "ray":
            parser.error(f"--{option.replace('_', '-')} needs --backend ray")
    if args.command == "run":
        return _run(parser, args)
    if args.command == "mpiexec":
        return _mpiexec(parser, args)
    if args.min_bytes > args.max_bytes:
        parser.error("--min-bytes is more than --max-bytes")
    if args.machine and (args.devices < 2 or isdir(args.machine) or not isdir(args.machine.parent)):
        parser.error("--machine needs two or more devices, and a file name in a folder that exists")
    try:
        return _bench(args)
    except (pdev.errors.ParallelDeviceError, OSError, MemoryError) as error:
        return _report_failure(error)


def _report_failure(error: Exception) -> int:
    if is_cut_off(error):
        raise error
    print(f"{type(error).__name__}: {error}", file=sys.stderr)
    return 1


def _open_device(args: argparse.Namespace) -> pdev.ParallelDevice:
    backend = args.backend
    if backend == "ray":
        amounts = {kind: vars(args).get(f"{kind.lower()}s_per_rank") for kind in ("CPU", "GPU")}
        resources = {kind: amount for kind, amount in amounts.items() if amount is not None}
        placement = vars(args).get("placement") or "pack"
        backend = pdev.Ray(address=args.address, placement=placement, resources=resources)
    elif backend == "simulator":
        backend = pdev.Simulator(args.machine)
    return pdev.ParallelDevice(args.devices, backend=backend)


def _run(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    if not args.script or not isfile(args.script[0]):
        parser.error(f"there is no script {args.script[0]!r}" if args.script else "name a script")
    show_program_on_request()
    try:
        # So many threads share the driver's memory, and then no array is split.
        if args.backend == "threads" and isinstance(args.devices, int):
            pool.size = integer(args.devices, "--devices", at_least=1)
        else:  # The device closes at exit, since the script's threads may outlast its end.
            set_process_default(_open_device(args))
    except pdev.errors.ParallelDeviceError as error:
        return _report_failure(error)
    change_numpy_imports()
    if not args.profile:
        return _run_script(*args.script)
    try:
        with pdev.profile() as report:
            return _run_script(*args.script)
    finally:
        print(report, file=sys.stderr)


def _run_script(path: str, *arguments: str) -> int:
    # It stays `__main__`, since its threads and exit handlers may pickle what it defines.
    sys.modules["__main__"] = main = types.ModuleType("__main__")
    (program := Invocation("", path, arguments)).enter()
    try:
        program.run(main)
    except Exception as error:
        if is_cut_off(error):
            raise
        call_excepthook(error)
        return 1
    return 0


def _mpiexec(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    from parallel_device._cli.mpiexec.driver import run_job
    from parallel_device._cli.mpiexec.job import Job

    try:
        program = read_program(args.script if args.module is None else ["-m", *args.module])
    except ValueError as error:
        parser.error(str(error))
    if args.trace and (isdir(args.trace) or not isdir(args.trace.parent)):
        parser.error("--trace needs a file name in a folder that exists")
    flags = list(program.flags)
    if args.backend != "ray" and flags and sys.orig_argv[2 : 2 + len(flags)] != flags:
        # The ranks are threads of this interpreter, so it is the one that needs the flags.
        code = "import sys, parallel_device._cli as cli; sys.exit(cli.main())"
        os.execv(sys.executable, [sys.executable, "-P", *flags, "-c", code, *sys.argv[1:]])
    job = Job(program, args.synchronous_sends, args.tag_output, bool(args.trace))
    show_program_on_request()  # Or the signal would end the launcher while its ranks start.
    try:
        with _open_device(args) as dev:
            trace = args.trace and args.trace.absolute()
            return run_job(dev, job, args.backend == "ray", args.timeout, trace)
    except pdev.errors.ParallelDeviceError as error:
        return _report_failure(error)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 128 + signal.SIGINT


def _bench(args: argparse.Namespace) -> int:
    with _open_device(args) as dev:
        rows = (bench.measure(dev, args.collective, nbytes) for nbytes in _sizes(args))
        measured = _print_json(args, rows) if args.json else _print_table(args, rows)
        if args.machine:
            machine = calibrate.measure_machine(dev, args.machine.stem)
            args.machine.write_text(to_toml(machine), "utf-8")
    return int(any(row.wrong for row in measured))


def _sizes(args: argparse.Namespace) -> Iterator[int]:
    """The sizes to time: both ends, and steps of four between them."""
    nbytes = args.min_bytes
    while nbytes < args.max_bytes:
        yield nbytes
        nbytes *= 4
    yield args.max_bytes


def _print_table(args: argparse.Namespace, rows: Iterable[bench.Row]) -> list[bench.Row]:
    print(f"{args.collective} of float32 on {args.devices} devices, {args.backend}")
    print("size, bytes      time, us  algbw, GB/s  busbw, GB/s  wrong values", flush=True)
    printed = []
    for row in rows:
        rates = f"{row.algorithm_bandwidth / 1e9:12.3f} {row.bus_bandwidth / 1e9:12.3f}"
        print(f"{row.nbytes:11} {row.seconds * 1e6:13.1f} {rates} {row.wrong:13}", flush=True)
        printed.append(row)
    return printed


def _print_json(args: argparse.Namespace, rows: Iterable[bench.Row]) -> list[bench.Row]:
    printed = list(rows)
    about = {key: vars(args)[key] for key in ("collective", "backend", "devices")}
    print(json.dumps({**about, "results": [row._asdict() for row in printed]}, indent=1))
    return printed
