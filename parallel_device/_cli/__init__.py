"""The `parallel-device` command."""

from collections.abc import Sequence


def main(argv: Sequence[str] | None = None) -> int:
    # Each rank of a job imports this package too, and needs little of it.
    from parallel_device._cli import command

    return command.main(argv)
