"""Train a small network, data-parallel, and check it against the same training on one device.

The data is the UCI set of handwritten digits (Alpaydin and Kaynak), as scikit-learn ships it.
"""

import sys
from typing import NamedTuple

import numpy as np
from _options import open_device, parser
from sklearn.datasets import load_digits

import parallel_device as pdev
from parallel_device import collectives

EPOCHS = 30
BATCH = 64
HIDDEN = 64
LEARNING_RATE = 0.3
HELD_OUT = 360

Weights = dict[str, np.ndarray]


class Digits(NamedTuple):
    images: np.ndarray
    labels: np.ndarray


def load() -> tuple[Digits, Digits]:
    """The training digits and the held-out ones."""
    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    training, held_out = (
        Digits(images[rows] / 16, labels[rows]) for rows in (order[HELD_OUT:], order[:HELD_OUT])
    )
    return training, held_out


def initial_weights() -> Weights:
    rng = np.random.default_rng(1)
    return {
        "w1": rng.normal(0, 64**-0.5, (64, HIDDEN)),
        "b1": np.zeros(HIDDEN),
        "w2": rng.normal(0, HIDDEN**-0.5, (HIDDEN, 10)),
        "b2": np.zeros(10),
    }


def forward(weights: Weights, images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    hidden = np.tanh(images @ weights["w1"] + weights["b1"])
    return hidden, hidden @ weights["w2"] + weights["b2"]


def loss_and_gradients(
    weights: Weights, images: np.ndarray, labels: np.ndarray
) -> tuple[float, Weights]:
    """The cross-entropy and its gradients, summed over the images."""
    hidden, logits = forward(weights, images)
    probabilities = np.exp(logits - logits.max(axis=1, keepdims=True))
    probabilities /= probabilities.sum(axis=1, keepdims=True)
    is_label = labels[:, None] == np.arange(10, like=labels)  # `like` makes it on their device.
    d_logits = probabilities - is_label
    d_hidden = d_logits @ weights["w2"].T * (1 - hidden**2)
    loss = -np.log(probabilities[is_label]).sum()
    return loss, {
        "w1": images.T @ d_hidden,
        "b1": d_hidden.sum(axis=0),
        "w2": hidden.T @ d_logits,
        "b2": d_logits.sum(axis=0),
    }


def train_epoch(
    model: dict[str, pdev.Variable], shard: Digits, rows: np.ndarray, total: int, epoch: int
) -> np.ndarray:
    """Runs on every rank. All draw the same batches, and each takes the rows that it holds."""
    order = np.random.default_rng([2, epoch]).permutation(total)
    epoch_loss = 0.0
    for batch in np.array_split(order, total // BATCH):
        mine = np.isin(rows, np.asarray(batch, like=rows))
        weights = {name: variable.read() for name, variable in model.items()}
        loss, gradients = collectives.all_reduce(
            loss_and_gradients(weights, shard.images[mine], shard.labels[mine])
        )
        for name, variable in model.items():
            variable.assign_sub(LEARNING_RATE / len(batch) * gradients[name])
        epoch_loss += loss
    return epoch_loss / total


class Trainer:
    def __init__(self, dev: pdev.ParallelDevice, digits: Digits) -> None:
        self.dev = dev
        self.digits = digits
        self.model = {
            name: pdev.Variable(value, device=dev, name=name)
            for name, value in initial_weights().items()
        }
        self.place_data()

    def place_data(self) -> None:
        self.shards = Digits(*map(self.dev.split, self.digits))
        self.rows = self.dev.split(np.arange(len(self.digits.labels)))

    def epoch(self, epoch: int) -> float:
        total = len(self.digits.labels)
        return float(self.dev.run(train_epoch, self.model, self.shards, self.rows, total, epoch))

    def weights(self) -> Weights:
        return {name: variable.numpy() for name, variable in self.model.items()}


def accuracy(weights: Weights, digits: Digits) -> float:
    return float(np.mean(forward(weights, digits.images)[1].argmax(axis=1) == digits.labels))


def check_against_one_device(weights: Weights, training: Digits) -> None:
    with pdev.ParallelDevice(1) as one:
        trainer = Trainer(one, training)
        for epoch in range(1, EPOCHS + 1):
            trainer.epoch(epoch)
        gap = max(np.abs(value - weights[name]).max() for name, value in trainer.weights().items())

    print(f"Largest difference from the weights trained on one device: {gap:.1e}")
    if not gap < 1e-9:
        sys.exit("That is more than rounding explains.")


def main() -> None:
    args = parser(__doc__, takes_gpus=True).parse_args()
    training, held_out = load()
    with open_device(args) as dev:
        trainer = Trainer(dev, training)
        for epoch in range(1, EPOCHS + 1):
            loss = trainer.epoch(epoch)
            if epoch == 1 or epoch % 5 == 0:
                score = accuracy(trainer.weights(), held_out)
                print(
                    f"epoch {epoch:2}  loss {loss:.4f}  held-out accuracy {score:.1%}", flush=True
                )
        weights = trainer.weights()

    check_against_one_device(weights, training)
    if accuracy(weights, held_out) < 0.95:
        sys.exit("The held-out accuracy is under 95%.")


if __name__ == "__main__":
    main()
