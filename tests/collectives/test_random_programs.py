"""Random programs of collectives over random groups, against NumPy on one host."""

import numpy as np
import pytest
from helpers import assert_same
from test_collectives import NUMBER_TYPES, OPS, numpy_reduction

import parallel_device as pdev
from parallel_device import collectives

pytestmark = pytest.mark.every_backend

KINDS = ["all_reduce", "reduce_scatter", "all_gather", "all_to_all", "broadcast", "permute", "send"]
KINDS += ["reduce", "scan", "gather", "scatter"]


def random_array(rng, shape, dtype):
    """Small whole numbers, so that results are exact, in any memory layout and byte order."""
    array = rng.integers(0, 4, shape).astype(dtype)
    match rng.integers(4):
        case 0:
            return np.array(array, order="F")
        case 1:
            return np.stack([array, array], axis=-1)[..., 0]
        case 2 if dtype.kind in "iufc":
            return array.astype(dtype.newbyteorder(">"))
    return array


def random_call(rng, size):
    """A collective's name, and each member's input, options and expected result."""
    kind = KINDS[rng.integers(len(KINDS))]
    dtype = NUMBER_TYPES[rng.integers(len(NUMBER_TYPES))]
    shape = list(rng.integers(0, 6, rng.integers(1, 4)))
    if rng.random() < 0.1:
        shape = [3, 50_000][:: rng.choice([1, -1])]  # More than one frame.
    axis, other_axis = (int(a) for a in rng.integers(-len(shape), len(shape), 2))

    def uneven():
        shapes = [shape.copy() for _ in range(size)]
        for own in shapes:
            own[axis] += rng.integers(3) * ("reduce" not in kind and kind != "scan")
        return [random_array(rng, own, dtype) for own in shapes]

    xs, members = uneven(), range(size)
    plain = [x.astype(dtype) for x in xs]
    op, root = OPS[rng.integers(len(OPS))], int(rng.integers(size))

    def on_root(value):
        return [value if member == root else None for member in members]

    match kind:
        case "all_reduce":
            return kind, xs, {"op": op}, [numpy_reduction(op, plain)] * size
        case "reduce_scatter":
            total = numpy_reduction(op, plain)
            return kind, xs, {"op": op, "axis": axis}, np.array_split(total, size, axis)
        case "reduce":
            return kind, xs, {"op": op, "root": root}, on_root(numpy_reduction(op, plain))
        case "scan":
            return kind, xs, {"op": op}, [numpy_reduction(op, plain[: m + 1]) for m in members]
        case "gather":
            return kind, xs, {"root": root, "axis": axis}, on_root(np.concatenate(plain, axis))
        case "scatter":
            return kind, xs, {"root": root, "axis": axis}, np.array_split(plain[root], size, axis)
        case "all_gather":
            return kind, xs, {"axis": axis}, [np.concatenate(plain, axis)] * size
        case "all_to_all":
            pieces = [np.array_split(x, size, other_axis) for x in plain]
            joined = [np.concatenate([p[to] for p in pieces], axis) for to in members]
            return kind, xs, {"split_axis": other_axis, "concat_axis": axis}, joined
        case "broadcast":
            return kind, xs, {"root": root}, [plain[root]] * size
        case "permute":
            source_of = {int(to): int(s) for s, to in enumerate(rng.permutation(size)) if s != root}
            moved = [
                plain[source_of[to]] if to in source_of else plain[to] * False for to in members
            ]
            return kind, xs, {"pairs": [(s, to) for to, s in source_of.items()]}, moved
    return kind, xs, {}, [plain[member - 1] for member in members]


def random_groups(rng):
    """A division of the four ranks, each group with the way to name it."""
    named = [
        (None, [[0, 1, 2, 3]]),
        ("data", [[0, 2], [1, 3]]),
        ("model", [[0, 1], [2, 3]]),
        (("model", "data"), [[0, 2, 1, 3]]),
    ]
    if rng.random() < 0.5:
        spec, groups = named[rng.integers(len(named))]
        return [(spec, ranks) for ranks in groups]
    parts = np.split(rng.permutation(4), [rng.integers(1, 5)])
    return [(part.tolist(), part.tolist()) for part in parts if len(part)]


def run_program(seed):
    """Every rank draws the same program, and plays its own part in it, with or without waiting."""
    rng, own_rng = np.random.default_rng(seed), np.random.default_rng([seed, pdev.rank()])
    checked, requests = [], []

    def check(result, expected, as_nest):
        if expected is None:
            assert result is None
            return
        for leaf in [result["a"][0], result["b"][0]] if as_nest else [result]:
            assert_same(leaf, expected)
            assert leaf.flags.writeable

    for _ in range(50):
        for spec, ranks in random_groups(rng):
            kind, xs, options, expected = random_call(rng, len(ranks))
            as_nest, times = rng.random() < 0.3, rng.choice([1, 4])  # Repeats take a short cut.
            if pdev.rank() not in ranks:
                continue
            me = ranks.index(pdev.rank())
            x = {"b": [xs[me], None], "a": (xs[me],)} if as_nest else xs[me]
            for wait in own_rng.random(times) < 0.9:
                if kind == "send":
                    collectives.send(x, (me + 1) % len(ranks), group=spec)
                    result = collectives.recv((me - 1) % len(ranks), group=spec, wait=bool(wait))
                else:
                    result = getattr(collectives, kind)(x, **options, group=spec, wait=bool(wait))
                if wait:
                    check(result, expected[me], as_nest)
                else:
                    requests.append((result, expected[me], as_nest))
            checked.append(kind)
        while requests and (len(checked) == 50 or own_rng.random() < 0.6):
            request, *about = requests.pop(own_rng.integers(len(requests)))
            check(request.result(), *about)
    return len(checked)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.slow
def test_a_random_program(quad, seed):
    assert int(quad.run(run_program, seed)) == 50
