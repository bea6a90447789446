"""Measure this machine with `parallel-device bench`, then predict a run that was not measured."""

import tempfile

import _training
from _timing import microseconds

import parallel_device as pdev
from parallel_device._cli import main as command


def main() -> None:
    for backend in ["threads", "ray"]:
        with tempfile.TemporaryDirectory() as folder:
            path = f"{folder}/here.toml"
            command(["bench", "--backend", backend, "--max-bytes", "4", "--machine", path])
            simulator = pdev.Simulator(path)
        with pdev.ParallelDevice(2, backend=simulator) as dev:
            model, x = _training.place(dev)
            with pdev.profile(dev) as report:
                dev.run(_training.step, model, x)
        with pdev.ParallelDevice(2, backend=backend) as dev:
            real = microseconds(_training.checked_step(dev), _training.REPEATS) / 1e3
        predicted = report.seconds * 1e3
        print(f"A training step: {predicted:.1f} ms predicted, {real:.1f} ms real\n")


if __name__ == "__main__":
    main()
