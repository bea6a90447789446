"""k-means and PCA on the digits. Each has one body, for an ndarray and a ShardedArray alike."""

import sys

import numpy as np
from _options import open_device, parser
from sklearn.datasets import load_digits

import parallel_device as pdev

Array = np.ndarray | pdev.ShardedArray


def kmeans(points: Array, centres: Array, rounds: int) -> tuple[Array, Array]:
    """The centres after some rounds of Lloyd's algorithm, and each point's cluster."""
    for _ in range(rounds):
        labels = ((centres**2).sum(axis=1) - 2 * (points @ centres.T)).argmin(axis=1)
        members = (labels[:, None] == np.arange(len(centres))).astype(points.dtype)
        centres = members.T @ points / np.maximum(members.sum(axis=0), 1)[:, None]
    return centres, labels


def pca(points: Array, components: int) -> tuple[Array, Array]:
    """The points along their main axes, and the share of the variance that each axis explains."""
    centred = points - points.mean(axis=0)
    variances, axes = np.linalg.eigh(centred.T @ centred)
    return centred @ axes[:, ::-1][:, :components], variances[::-1][:components] / variances.sum()


def main() -> None:
    args = parser(__doc__).parse_args()
    images, _ = load_digits(return_X_y=True)
    start = images[:10] + np.random.default_rng(0).random((10, 64))  # No point is half way.
    with open_device(args) as dev:
        sharded = pdev.shard(images, dev)
        print(sharded)
        centres, labels = kmeans(sharded, start, rounds=10)
        print("k-means: clusters of", np.bincount(labels).numpy())
        projected, explained = pca(sharded, 2)
        print("PCA: two axes explain", f"{explained.sum():.1%}", "of the variance")
        agree = [
            np.allclose(centres, kmeans(images, start, rounds=10)[0]),
            np.allclose(abs(projected), abs(pca(images, 2)[0])),  # An axis may point either way.
        ]
        if not all(agree):
            sys.exit("The results differ from NumPy's on the whole array.")
    print("Both match NumPy on the whole array.")


if __name__ == "__main__":
    main()
