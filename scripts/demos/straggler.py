"""Train a linear model while one rank stalls now and then: first waiting for it, then not.

A rank that has waited too long cancels that round's all-reduce. All skip the same rounds, so their
weights stay equal, and the others go on to the next batch while the slow one catches up.
"""

import sys
import time

import numpy as np
from _options import open_device, parser

import parallel_device as pdev
from parallel_device import collectives, errors

FEATURES, BATCH, RATE = 20, 64, 0.1
TRUTH = np.linspace(-1, 1, FEATURES)
WORK_SECONDS, STALL_SECONDS, PATIENCE_SECONDS = 0.02, 0.25, 0.02
STALL_EVERY = 15


def mean_if_in_time(gradient: np.ndarray, patience: float | None) -> np.ndarray | None:
    request = collectives.all_reduce(gradient, "mean", wait=False)
    try:
        try:
            return request.result(timeout=patience)
        except errors.DeadlineExceededError:
            request.cancel()
            return request.result()  # If all had come after all, it is there.
    except errors.CollectiveCancelledError:
        return None


def train(w: pdev.Variable, rounds: int, patience: float | None) -> int:
    """Returns how many rounds were skipped."""
    rng, skipped, is_behind = np.random.default_rng(pdev.rank()), 0, False
    for number in range(rounds):
        x = rng.normal(size=(BATCH, FEATURES))
        gradient = x.T @ (x @ (w.read() - TRUTH)) / BATCH
        # Sleep stands for loading a batch. A rank that is behind drops batches to catch up.
        stalls = number % STALL_EVERY == 3 and pdev.rank() == number // STALL_EVERY % pdev.size()
        time.sleep(STALL_SECONDS if stalls else WORK_SECONDS * (not is_behind))
        mean = mean_if_in_time(gradient, patience)
        is_behind = mean is None and (stalls or is_behind)
        if mean is None:
            skipped += 1
        else:
            w.assign_sub(RATE * mean)
    return skipped


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--rounds", type=int, default=120)
    args, seconds = options.parse_args(), []
    with open_device(args) as dev:
        for name, patience in ("Waiting", None), ("Skipping", PATIENCE_SECONDS):
            w, began = pdev.Variable(np.zeros(FEATURES), device=dev), time.perf_counter()
            skipped = int(dev.run(train, w, args.rounds, patience))
            seconds.append(time.perf_counter() - began)
            first, *others = dev.unpack(w)
            if not all(np.array_equal(first, own) for own in others):
                sys.exit("The ranks' weights differ.")
            error = np.abs(first - TRUTH).max()
            print(f"{name}: {seconds[-1]:.2f} s, {skipped} rounds skipped, error {error:.1e}")
    print(f"The ranks' weights are equal. Skipping saved {seconds[0] - seconds[1]:.2f} s.")


if __name__ == "__main__":
    main()
