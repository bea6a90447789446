"""One small network, trained in four parallel layouts. Each is checked against one device.

Every `*_loss` gives a rank's share of the loss, since `grad` differentiates the sum over the ranks.
"""

import itertools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import autograd.numpy as np
import numpy
from _options import open_device, parser
from sklearn.datasets import load_digits

import parallel_device as pdev
from parallel_device import P, collectives

Array = numpy.ndarray
Weights = dict[str, Array]
Loss = Callable[[Weights, Array, Array], float]

STEPS, LEARNING_RATE, EXAMPLES = 10, 0.5, 256
RANKS, WIDTH, MICRO_BATCHES = 4, 64, 4
EVERY_RANK = 0  # As a spec: the first axis, split over all the ranks.

random = numpy.random.default_rng(0)
PLAIN = {"w1": random.normal(0, 0.2, (64, WIDTH)), "w2": random.normal(0, 0.2, (WIDTH, 10))}
# Four layers for the pipeline, or four experts: one per rank.
STACKED = {"w": random.normal(0, 0.2, (RANKS, 64, 64))}
ROUTER = random.normal(size=(64, RANKS))


def cross_entropy(logits: Array, labels: Array) -> float:
    log_totals = np.log(np.sum(np.exp(logits), axis=1))
    return np.sum(log_totals - np.sum(logits * np.eye(10)[labels], axis=1)) / EXAMPLES


def plain_loss(weights: Weights, images: Array, labels: Array) -> float:
    return cross_entropy(np.tanh(images @ weights["w1"]) @ weights["w2"], labels)


def fully_sharded_loss(shards: Weights, images: Array, labels: Array) -> float:
    """FSDP: gather the weights to use them. The derivative of that is a reduce-scatter."""
    return plain_loss(collectives.all_gather(shards), images, labels)


def tensor_parallel_loss(weights: Weights, images: Array, labels: Array) -> float:
    """Examples are split along "data", and the hidden units along "model"."""
    partial = np.tanh(images @ weights["w1"]) @ weights["w2"]
    logits = collectives.all_reduce(partial, group="model")
    return cross_entropy(logits, labels) / pdev.size("model")  # Each of those ranks has all of it.


def deep_loss(weights: Weights, images: Array, labels: Array) -> float:
    for layer in range(RANKS):
        images = np.tanh(images @ weights["w"][layer])
    return cross_entropy(images[:, :10], labels)


def pipeline_loss(weights: Weights, images: Array, labels: Array) -> float:
    """Each rank is one layer. At every tick it works on a micro-batch, and passes it on."""
    stage, forward = pdev.rank(), list(itertools.pairwise(range(RANKS)))
    batches, answers = numpy.split(images, MICRO_BATCHES), numpy.split(labels, MICRO_BATCHES)
    loss, carried = 0.0, numpy.zeros_like(batches[0])
    for tick in range(MICRO_BATCHES + RANKS - 1):
        if 0 <= (batch := tick - stage) < MICRO_BATCHES:
            carried = np.tanh((carried if stage else batches[batch]) @ weights["w"][0])
            if stage == RANKS - 1:
                loss = loss + cross_entropy(carried[:, :10], answers[batch])
        carried = collectives.permute(carried, forward)
    return loss


def experts_loss(weights: Weights, images: Array, labels: Array) -> float:
    chosen = (images @ ROUTER).argmax(axis=1)
    outputs = (np.tanh(images[chosen == e] @ weights["w"][e]) for e in range(RANKS))
    return sum(cross_entropy(y[:, :10], labels[chosen == e]) for e, y in enumerate(outputs))


def expert_parallel_loss(weights: Weights, images: Array, labels: Array) -> float:
    """Each rank is one expert. Examples go to theirs, however many that is, and come back."""
    chosen = (images @ ROUTER).argmax(axis=1)
    order, sent = numpy.argsort(chosen), numpy.bincount(chosen, minlength=RANKS)
    arrived = collectives.all_to_all(images[order], counts=sent)
    outputs = np.tanh(arrived @ weights["w"][0])
    returned = collectives.all_to_all(outputs, counts=collectives.all_to_all(sent))
    return cross_entropy(returned[:, :10], labels[order])


class Layout(NamedTuple):
    loss: Loss
    one_device_loss: Loss
    weights: Weights
    weight_specs: Any
    data_spec: Any
    copies_along: str | None = None  # The mesh axis along which ranks hold the same weights.


LAYOUTS = {
    "fully sharded": Layout(fully_sharded_loss, plain_loss, PLAIN, EVERY_RANK, EVERY_RANK),
    "tensor-parallel": Layout(
        tensor_parallel_loss,
        plain_loss,
        PLAIN,
        {"w1": P(None, "model"), "w2": P("model")},
        P("data"),
        "data",
    ),
    "pipeline": Layout(pipeline_loss, deep_loss, STACKED, EVERY_RANK, None),
    "mixture of experts": Layout(
        expert_parallel_loss, experts_loss, STACKED, EVERY_RANK, EVERY_RANK
    ),
}


def descend(
    loss: Loss, weights: Weights, images: Array, labels: Array, copies_along: str | None = None
) -> tuple[Weights, Array]:
    """Returns the trained weights, and this rank's share of the first and last loss."""
    losses = []
    for _ in range(STEPS):
        value, gradients = pdev.value_and_grad(loss)(weights, images, labels)
        if copies_along:  # Gradients of replicated weights are not summed for us.
            gradients = collectives.all_reduce(gradients, group=copies_along)
        weights = {name: weights[name] - LEARNING_RATE * gradients[name] for name in weights}
        losses.append(value)
    return weights, numpy.array([losses[0], losses[-1]])


def check(dev: pdev.ParallelDevice, name: str) -> None:
    layout = LAYOUTS[name]
    images, labels = (values[:EXAMPLES] for values in load_digits(return_X_y=True))
    images = images / 16

    def train(weights: Weights, data: list[Array]) -> tuple[Weights, Array]:
        trained, losses = descend(layout.loss, weights, *data, layout.copies_along)
        return trained, collectives.all_reduce(losses)

    specs = layout.weight_specs
    data = [pdev.shard(values, dev, layout.data_spec) for values in (images, labels)]
    train_sharded = pdev.shard_map(train, (specs, layout.data_spec), (specs, None))
    trained, losses = train_sharded(layout.weights, data)
    expected, _ = descend(layout.one_device_loss, layout.weights, images, labels)
    gap = max(abs(trained[key].numpy() - expected[key]).max() for key in expected)
    print(f"{name:18}  loss {losses[0]:.3f} -> {losses[1]:.3f}, within {gap:.0e} of one device")
    if not gap < 1e-9:
        sys.exit("That is more than rounding explains.")


def main() -> None:
    args = parser(__doc__).parse_args()
    if args.devices != RANKS:
        sys.exit(f"These layouts are written for {RANKS} devices.")
    with open_device(args, mesh={"data": 2, "model": 2}) as dev:
        for name in LAYOUTS:
            check(dev, name)


if __name__ == "__main__":
    main()
